"""Find which line or operator gives a different number, which side is wrong, and on what input."""

import importlib
from typing import TYPE_CHECKING, Any

from opdiff.errors import Refusal, Unfinished

if TYPE_CHECKING:
    from opdiff import testing
    from opdiff.api import StoredCase, StoredCases, open_dump, run
    from opdiff.explaining import explain
    from opdiff.report.showing import show

__version__ = "0.2.0"
__all__ = [
    "Refusal",
    "StoredCase",
    "StoredCases",
    "Unfinished",
    "explain",
    "open_dump",
    "run",
    "show",
    "testing",
]
_HOMES = {"explain": "opdiff.explaining", "show": "opdiff.report.showing"}


def __getattr__(name: str) -> Any:
    """Late, because every worker and every refusal imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'opdiff' has no attribute {name!r}")
    if name == "testing":
        return importlib.import_module("opdiff.testing")
    return getattr(importlib.import_module(_HOMES.get(name, "opdiff.api")), name)
