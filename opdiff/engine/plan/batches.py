"""Cutting a plan into batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from opdiff.cases import Case

# Long beside the cost of a task even if the programs are cached, and under ten seconds to lose in a crash.
_MOST_PROGRAMS = 96
_MOST_CASES = 1024
_MOST_BYTES = 24 << 20


def cut(cases: Sequence[Case], workers: int, size_of: Callable[[Case], int]) -> Iterator[tuple[Case, ...]]:
    """A program's cases stay together. Batches shrink towards the end, so that all workers end together."""
    groups = (group for _, group in groupby(cases, key=lambda case: case.program))
    programs = [part for group in groups for part in _within_memory(group, size_of)]
    batch: list[Case] = []
    count = size = 0
    for at, program in enumerate(programs):
        share = max((len(programs) - at + count) // (3 * workers), 2)
        added = sum(map(size_of, program))
        if batch and (
            count >= min(share, _MOST_PROGRAMS)
            or len(batch) + len(program) > _MOST_CASES
            or size + added > _MOST_BYTES
        ):
            yield tuple(batch)
            batch, count, size = [], 0, 0
        batch += program
        count, size = count + 1, size + added
    if batch:
        yield tuple(batch)


def _within_memory(cases: Iterable[Case], size_of: Callable[[Case], int]) -> Iterator[list[Case]]:
    """Split the cases of one program if they are large. A model's layers share programs but not weights."""
    part: list[Case] = []
    size = 0
    for case in cases:
        if part and (size + size_of(case) > 4 * _MOST_BYTES or len(part) == _MOST_CASES):
            yield part
            part, size = [], 0
        part.append(case)
        size += size_of(case)
    yield part
