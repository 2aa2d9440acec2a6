"""Which findings are shrunk and get a search for a remedy.

The cost is estimated and never timed, so that a busy machine writes the same report as an idle one.
"""

from collections.abc import Iterable, Iterator

_SECONDS_PER_FINDING = 0.2
_BYTES_PER_SECOND = 20e6


def within_budget(sizes: Iterable[int], seconds: float) -> Iterator[bool]:
    """Whether any budget is left for each finding. `sizes` has their cases' bytes, most important first."""
    for size in sizes:
        yield seconds > 0
        seconds -= _SECONDS_PER_FINDING + size / _BYTES_PER_SECOND
