"""JAX's own cache of compiled programs, for code that calls `jax.jit` itself, as a user's model does.

Its key is the lowered program with the compiler's options, so it never outlives an edit. But JAX writes an
entry in place and with no checksum. So JAX gets a private folder, and between runs that is one checked file.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from opdiff.cache import entry_path, recall, remember
from opdiff.runners.program import configured
from opdiff.scratch import scratch_folder

_MOST_BYTES = 1 << 26
"""Of one user's programs. Each edit adds some, and the oldest go."""
_OPTIONS = {
    "jax_enable_compilation_cache": True,
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_persistent_cache_min_entry_size_bytes": -1,
    "jax_persistent_cache_enable_xla_caches": "none",
    "jax_compilation_cache_max_size": -1,
    "jax_raise_persistent_cache_errors": False,
}


@contextmanager
def jit_cache(folder: Path, user: str) -> Iterator[None]:
    """`folder` is for one CPU, device, version and set of flags. `user` names whose programs these are."""
    path = entry_path(folder, user)
    with scratch_folder() as private:
        old = _unpacked(path, private)
        with _cache_options({**_OPTIONS, "jax_compilation_cache_dir": str(private)}):
            # JAX opens its folder with the first program. After that, the user's code cannot redirect it.
            jax.jit(lambda: 0).lower().compile()
            yield
        with suppress(OSError):  # A full disk must not fail the run.
            if new := [one for one in private.glob("*-cache") if one.name not in old]:
                _pack(path, [*new, *(private / name for name in old)])


def uncached() -> AbstractContextManager[None]:
    """For a program that holds large constants, which take longer to store than to compile."""
    return configured({"jax_persistent_cache_min_compile_time_secs": float("inf")})


@contextmanager
def _cache_options(options: dict[str, object]) -> Iterator[None]:
    try:
        with configured(options):
            compilation_cache.reset_cache()
            yield
    finally:
        compilation_cache.reset_cache()


def _unpacked(path: Path, folder: Path) -> list[str]:
    """The names of the entries, the newest first. A file that is missing or damaged has none."""
    entries: dict[str, bytes] = recall(path) or {}
    for name, data in entries.items():
        try:
            (folder / name).write_bytes(data)
        except OSError:  # On a full disk, it is compiled again.
            (folder / name).unlink(missing_ok=True)
    return [name for name in entries if (folder / name).exists()]


def _pack(path: Path, files: list[Path]) -> None:
    entries, room = {}, _MOST_BYTES
    for file in files:
        if (size := file.stat().st_size) <= room:
            entries[file.name], room = file.read_bytes(), room - size
    remember(path, entries)
