"""Importing large libraries, and the user's own modules."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INSTALLED = ("site-packages", "dist-packages")
_NUMERICAL = re.compile(
    r"(site|dist)-packages/(jax|jaxlib|flax|equinox|optax|haiku|chex|jaxtyping|torch|numpy|scipy|einops|opt_einsum)/"
)


@contextmanager
def uncollected() -> Iterator[None]:
    """Without the garbage collector, which would walk a large library again and again.

    Only for the start of one of opdiff's own processes, since what is made here is never collected.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def is_installed(file: str) -> bool:
    return any(folder in file for folder in _INSTALLED)


def is_numerical_library(file: str) -> bool:
    """Any other installed package, such as one of models, counts as the user's code."""
    return bool(_NUMERICAL.search(file))


def import_first_from(folder: str) -> None:
    """As for a script. A port and its original may each have a `utils.py`, so the other's is forgotten."""
    sys.path[:] = [folder, *(one for one in sys.path if one != folder)]
    hidden = set()
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if file and not (is_installed(file) or top in (*sys.stdlib_module_names, "opdiff", "__main__")):
            stem = Path(folder, *name.split("."))
            own = [one for one in (stem.with_suffix(".py"), stem / "__init__.py") if one.is_file()]
            hidden |= {top} if own and Path(file).resolve() not in map(Path.resolve, own) else set()
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]
