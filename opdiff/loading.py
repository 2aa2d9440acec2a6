"""Importing large libraries, and the user's own modules."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_INSTALLED = ("site-packages", "dist-packages")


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
