"""The index in `cache_dir`."""

import importlib.metadata
import importlib.util
import pickle
from contextlib import suppress
from pathlib import Path

from opdiff.cache import Content, cache_folder, entry_path, read_checked, write_checked
from opdiff.engine.index.data import Index
from opdiff.identity import build
from opdiff.loading import is_installed
from opdiff.settings import Settings

# Which ops and dtypes exist depends on these.
_LIBRARIES = ("jax", "jaxlib", "ml_dtypes", "numpy")


def stored_index(settings: Settings) -> Index | None:
    with suppress(OSError, ValueError):  # One that is missing or damaged is made again.
        if path := _path(settings):
            return pickle.loads(read_checked(path))
    return None


def store_index(settings: Settings, index: Index) -> None:
    with suppress(OSError):  # A full disk must not fail the run.
        if path := _path(settings):
            write_checked(path, pickle.dumps(index))


def _path(settings: Settings) -> Path | None:
    """None if the catalogue can change while no version does."""
    try:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    except importlib.metadata.PackageNotFoundError:
        return None
    if settings.plugins or not settings.cache_dir or "dev" in versions["jax"] or _is_jax_a_checkout():
        return None
    return entry_path(cache_folder(settings.cache_dir, Content.INDEX, {"opdiff": build(), **versions}), "")


def _is_jax_a_checkout() -> bool:
    """One on `PYTHONPATH` hides the installed JAX, whose version then says nothing."""
    found = importlib.util.find_spec("jax")
    return bool(found and found.origin and not is_installed(found.origin))
