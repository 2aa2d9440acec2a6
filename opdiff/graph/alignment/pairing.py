"""Which arrays of one program are which of the other's, among their arguments or their outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opdiff.cases import Array
from opdiff.graph.alignment.layouts import Layout, layout_of, pieces
from opdiff.graph.values import CornerIndex

Arrays = Sequence[Array] | Mapping[int, Array]
Part = tuple[Any, ...]
WHOLE: Part = (...,)


@dataclass(frozen=True)
class Pair:
    ours: int
    theirs: int
    layout: Layout
    our_part: Part = WHOLE
    their_part: Part = WHOLE

    def aligned(self, ours: Arrays, theirs: Arrays) -> tuple[Array, Array]:
        """The two arrays in our shape, from any two lists of arrays like those that were paired."""
        part = ours[self.ours][self.our_part]
        return part, self.layout.arranged(theirs[self.theirs][self.their_part], part.shape)


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    our_rest: dict[int, int]
    """For each array that is not all paired, how many of its elements are not."""
    their_rest: dict[int, int]


def pair(
    ours: Sequence[Array],
    theirs: Sequence[Array],
    slacks: Sequence[float] | None = None,
    first: Iterable[tuple[int, int]] = (),
) -> Pairing:
    """Pair each element at most once: first whole arrays, then the pieces of fused and stacked ones.

    `slacks` has the absolute error that each of ours may have. The pairs in `first` are tried first.
    """
    slacks = slacks or [0.0] * len(ours)
    found = Pairing(
        [], *({at: one.size for at, one in enumerate(side) if one.size} for side in (ours, theirs))
    )

    def take(our: int, their: int, our_part: Part = WHOLE, their_part: Part = WHOLE) -> bool:
        part = ours[our][our_part]
        if min(found.our_rest.get(our, 0), found.their_rest.get(their, 0)) < part.size:
            return False
        if not (layout := layout_of(part, theirs[their][their_part], slacks[our])):
            return False
        found.pairs.append(Pair(our, their, layout, our_part, their_part))
        for rest, at in ((found.our_rest, our), (found.their_rest, their)):
            rest[at] -= part.size
            if not rest[at]:
                del rest[at]
        return True

    for our, their in first:
        if ours[our].size == theirs[their].size > 0:
            take(our, their)
    index = CornerIndex(theirs)
    for our in list(found.our_rest):
        any(take(our, their) for their in index.find(ours[our], slacks[our]))
    for our, part in _pieces(ours, found.our_rest, theirs, found.their_rest):
        any(take(our, their, our_part=part) for their in index.find(ours[our][part], slacks[our]))
    index, slack = CornerIndex(ours), max(slacks, default=0.0)
    for their, part in _pieces(theirs, found.their_rest, ours, found.our_rest):
        any(take(our, their, their_part=part) for our in index.find(theirs[their][part], slack))
    return found


def _pieces(
    large: Sequence[Array], large_rest: dict[int, int], small: Sequence[Array], small_rest: dict[int, int]
) -> Iterator[tuple[int, Part]]:
    """Of the sizes that the other side has left, and no finer than it has arrays for."""
    for at in list(large_rest):
        for size in sorted({small[other].size for other in small_rest}, reverse=True):
            if size < large[at].size <= 4 * size * len(small):
                yield from ((at, part) for part in pieces(large[at].shape, size) if at in large_rest)
