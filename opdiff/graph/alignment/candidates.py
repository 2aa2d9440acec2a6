"""The original's values that are worth trying in place of the port's, the likeliest first."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Role, Trace, is_float
from opdiff.graph.alignment.layouts import layouts, spread
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.values import MASKED, agree, is_distinctive, sample, similarity

_NEAR = 8
"""The largest sum of two ranks that is tried before all others."""
_ALIKE = 0.5
_MOST_LAYOUTS = 6
Site = tuple[object, ...]


@dataclass(frozen=True)
class Substitution:
    ours: int
    theirs: int
    value: Array
    """The original's value, in the port's layout."""
    readers: tuple[int, ...] | None = None
    """The nodes that get it, if ours is right in itself and only some of its uses are wrong."""


def site_of(matching: Matching, ours: int, theirs: int) -> Site:
    """A key that is the same for a pair of nodes in each layer of a model."""
    mine, other = matching.port.nodes[ours], matching.original.nodes[theirs]
    return mine.op.name, mine.place.stack, other.op.name, other.place.stack


def ranks_of(trace: Trace, places: Sequence[int], matched: Container[int]) -> dict[int, float]:
    """How far each node is from the last matched values. What is not computed comes just before its use."""
    depth: dict[int, float] = {}
    for at in places:
        node = trace.nodes[at]
        before = max((depth.get(earlier, 0) for earlier in node.inputs), default=0)
        depth[at] = 0 if at in matched else before + node.counts
    ranks: dict[int, float] = {}
    for at in reversed(places):
        uses = [ranks[later] for later in trace.consumers[at] if later in ranks and later not in matched]
        is_own = at not in matched and trace.nodes[at].counts
        ranks[at] = depth[at] if is_own or not uses else min(uses) - 0.01
    return ranks


@dataclass(frozen=True)
class Candidates:
    matching: Matching
    our_ranks: dict[int, float]
    their_ranks: dict[int, float]
    known: Mapping[Site, int]
    """The sites of earlier substitutions, each with the length of the unmatched chain that ended there."""

    def is_known(self, ours: int, theirs: int) -> bool:
        """After a longer chain, the same site would swallow a second mistake that lies before it."""
        return self.matching.depth[ours] <= self.known.get(site_of(self.matching, ours, theirs), -1)

    def among(self, ours: Sequence[int], theirs: Sequence[int]) -> Iterator[Substitution]:
        """Within each group of pairs, the values that look alike come first."""
        seen: set[tuple[int, bytes]] = set()
        for group in self._groups(self._pairs(ours, theirs)):
            unlike = []
            for our, their in group:
                for likeness, value in self._arrangements(our, their):
                    key = our, (sample(value) if is_distinctive(value) else value).tobytes()
                    if key in seen:
                        continue
                    seen.add(key)
                    if likeness >= _ALIKE:
                        yield self._substitution(our, their, value)
                    else:
                        unlike.append(self._substitution(our, their, value))
            yield from unlike

    def are_unpaired(self, ours: int, theirs: int) -> bool:
        """Whether both hold arguments that the other side lacks."""
        port, original, arguments = self.matching.port, self.matching.original, self.matching.arguments
        return port.origin(ours) in arguments.our_rest and original.origin(theirs) in arguments.their_rest

    def _distance(self, ours: int, theirs: int) -> float:
        return self.our_ranks[ours] + self.their_ranks[theirs]

    def _pairs(self, ours: Sequence[int], theirs: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs of one size, except that a mask or an index may be broadcast. The nearest come first."""
        port, original = self.matching.port, self.matching.original
        by_size = defaultdict(list)
        for at in theirs:
            by_size[original.nodes[at].value.size].append(at)
        masks = [at for at in theirs if _mask_of(original.nodes[at].value) is not None]
        pairs = set()
        for our in ours:
            node = port.nodes[our]
            if node.role is not Role.LITERAL and node.value.size and not node.is_inner:
                others = by_size[node.value.size] + ([] if is_distinctive(node.value) else masks)
                pairs |= {(our, their) for their in others if self._may_correspond(our, their)}
        return sorted(pairs, key=lambda pair: (self._distance(*pair), pair))

    def _may_correspond(self, ours: int, theirs: int) -> bool:
        """A matched argument only stands for an argument. Anything else could be corrected at its use too."""
        node = self.matching.port.nodes[ours]
        is_matched_argument = node.role is Role.ARGUMENT and node.name and ours in self.matching.matches
        return not is_matched_argument or self.matching.original.is_argument(theirs)

    def _groups(self, pairs: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
        """The pairs at a known site, arguments that lack a partner, what is near, and the rest."""
        computed = [pair for pair in pairs if self.matching.port.nodes[pair[0]].inputs]
        known = [pair for pair in computed if self.is_known(*pair)]
        unpaired = [pair for pair in pairs if self.are_unpaired(*pair) and self._distance(*pair) <= 2 * _NEAR]
        near = [pair for pair in pairs if self._distance(*pair) <= _NEAR]
        return [known[:4], unpaired, near, pairs[len(near) :]]

    def _arrangements(self, ours: int, theirs: int) -> Iterator[tuple[float, Array]]:
        """Their value in each likely layout of ours that differs from ours, with how alike the two are."""
        mine, other = self.matching.port.nodes[ours].value, self.matching.original.nodes[theirs].value
        for likeness, value in (
            *self._laid_out(ours, other),
            *((0.0, one) for one in _broadcast(mine, other)),
        ):
            looks_same = np.allclose(sample(value), sample(mine), 1e-9, 0, equal_nan=True)
            if not (looks_same and agree(mine, value, tolerance=1e-12)):
                yield likeness, value if is_float(mine) else value.astype(mine.dtype)

    def _laid_out(self, ours: int, other: Array) -> list[tuple[float, Array]]:
        port = self.matching.port
        mine = port.nodes[ours].value
        if other.size != mine.size or _kind_of(other) != _kind_of(mine):
            return []
        scored = [(similarity(*one.views(mine, other)), one) for one in layouts(mine.shape, other.shape)]
        scored.sort(key=lambda one: -one[0])
        # Numbers that are right in themselves can only be wrong in their layout, so each is tried.
        has_right_numbers = port.origin(ours) in self.matching.matches or port.is_argument(ours)
        is_clear = scored[0][0] >= _ALIKE and not has_right_numbers and mine.size > 16
        return [
            (score, one.arranged(other, mine.shape))
            for score, one in scored[: 1 if is_clear else _MOST_LAYOUTS]
        ]

    def _substitution(self, ours: int, theirs: int, value: Array) -> Substitution:
        matches = self.matching.matches
        readers = tuple(
            at for at in self.matching.port.consumers[ours] if at in self.our_ranks and at not in matches
        )
        return Substitution(ours, theirs, value, readers if ours in matches else None)


def _kind_of(array: Array) -> type:
    if is_float(array):
        return complex if array.dtype.kind == "c" else float
    return bool if array.dtype == bool else int


def _broadcast(mine: Array, other: Array) -> list[Array]:
    """Their mask or index in the shape of ours."""
    if is_distinctive(mine) or (mask := _mask_of(other)) is None:
        return []
    if mine.dtype == bool and mask.dtype == bool:
        forms = [mask, ~mask]
    else:
        forms = [other] if is_float(other) == is_float(mine) and other.dtype.kind != "c" else []
    options = [one for form in forms for one in spread(form, mine.shape)]
    # A mask that is right but for its sense is used wrongly, further on.
    return [] if any(np.array_equal(one, mine) for one in options) else options


def _mask_of(value: Array) -> Array | None:
    """Integers and booleans as they are, and where a float is masked out. None for any other value."""
    if not is_float(value):
        return value if value.size else None
    return value <= MASKED if value.dtype.kind != "c" and (sample(value) <= MASKED).any() else None
