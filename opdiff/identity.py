"""Which opdiff this is."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import opdiff


def digest_of(sources: Iterable[Path]) -> str:
    return hashlib.sha256("".join(path.read_text("utf-8") for path in sources).encode()).hexdigest()[:8]


@cache
def build() -> str:
    """The version and a digest of the source, because two commits can share a version number."""
    package = Path(opdiff.__file__).parent
    # `conf` lies inside the package in a wheel and beside it in a checkout.
    sources = sorted(path for path in package.rglob("*.py") if path.parent != package / "conf")
    return f"{opdiff.__version__}+{digest_of(sources)}"
