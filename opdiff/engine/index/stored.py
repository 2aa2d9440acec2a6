"""The index in `cache_dir`."""

import importlib.metadata
import importlib.util
from pathlib import Path

from opdiff.cache import Content, cache_folder, entry_path, recall
from opdiff.engine.index.data import Index
from opdiff.identity import build
from opdiff.loading import is_installed
from opdiff.settings import Settings

# Which ops and dtypes exist depends on these.
_LIBRARIES = ("jax", "jaxlib", "ml_dtypes", "numpy")


def stored_index(settings: Settings) -> Index | None:
    return recall(path) if (path := index_path(settings)) else None


def index_path(settings: Settings) -> Path | None:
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
