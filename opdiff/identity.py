"""Which opdiff this is."""

import hashlib
from functools import cache
from pathlib import Path

import opdiff


@cache
def _source_digest(*packages: str) -> str:
    """Of these packages of opdiff, or of all."""
    root = Path(opdiff.__file__).parent
    sources = sorted(path for package in packages or [""] for path in (root / package).rglob("*.py"))
    return hashlib.sha256("".join(path.read_text("utf-8") for path in sources).encode()).hexdigest()[:8]


def build() -> str:
    """The version and a digest of the source, because two commits can share a version number."""
    return f"{opdiff.__version__}+{_source_digest()}"


def programs_digest() -> str:
    """Of the part of the source that makes the programs of built-in ops."""
    return _source_digest("cases", "ops", "runners")
