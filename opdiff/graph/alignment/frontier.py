"""Where the port's values stop being the original's, on the way to the first wrong element of its outputs."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Role, Trace, is_float
from opdiff.graph.alignment.elements import MOST_ELEMENTS, Elements, ordinary
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.pairing import Pair
from opdiff.graph.alignment.search import WINDOW
from opdiff.graph.values import TOLERANCE, is_distinctive, numbers, scale_of

_BEHIND = 6
"""A wrong mask or position leaves right numbers for a while, so this many steps before are suspect too."""
_MOST_IN_A_TRIAL = 1024
"""A trial looks up only so many of a value's numbers. One that seems to help is held to all outputs."""
_GOOD_PART = 1 / 3
"""A smaller share of a value's numbers may be the original's by an accident of algebra."""
_IN_PARTS = 4
"""After a chain of this many values that only match as parts, no whole value can stand in for the port's."""


class Frontier:
    def __init__(self, matching: Matching, pairs: Sequence[Pair]) -> None:
        """`pairs` are outputs that differ."""
        self.matching, self.pairs = matching, pairs
        self.port, self.original = port, original = matching.port, matching.original
        self.source, self.their_source, self.pair, self.first_wrong = min(
            map(self._first_wrong, pairs), key=lambda one: one[:2]
        )
        """The node on each side that computes the first wrong elements, their outputs, and which they are."""
        theirs = [
            at
            for at in original.ancestors([self.their_source])
            if original.nodes[at].counts and not original.nodes[at].op.only_copies
        ]
        if sum(original.nodes[at].value.size for at in theirs) > MOST_ELEMENTS:
            theirs = [at for at in theirs if at not in matching.covered]
        self._elements, self._is_right = Elements(original, theirs), dict[int, bool]({self.source: False})
        self._matched, self._depths = set(matching.matches), list(matching.depth)
        self.relevant = port.ancestors([self.source])
        self._our_counts = Counter(port.site_of(at) for at in self.relevant)
        self._their_counts = Counter(original.site_of(at) for at in theirs)
        stretch = port.ancestors([self.source], lambda at: not self.is_right(at))
        stretch = [at for at in stretch if not port.nodes[at].is_inner]
        self.last_right = [at for at in stretch if self.is_right(at)]
        self.depths: dict[int, int] = {}
        """For each node between those and the source, its longest chain of wrong values."""
        for at in (at for at in stretch if not self.is_right(at)):
            before = max((self.depths.get(one, 0) for one in port.nodes[at].inputs), default=0)
            self.depths[at] = before + self._is_new(at)
        most = WINDOW if self.depths[self.source] > 3 * WINDOW else 3 * WINDOW
        self.window = [at for at, depth in self.depths.items() if depth <= most]
        """The first of those, in which two ways to write one thing would have met again."""

    def wrong(self, pair: Pair) -> Array:
        ours, theirs = map(numbers, pair.aligned(self.port.wide_outputs, self.original.wide_outputs))
        return ~np.isclose(ours, theirs, TOLERANCE, TOLERANCE * scale_of(theirs), equal_nan=True)

    def _first_wrong(self, pair: Pair) -> tuple[int, int, Pair, Array]:
        port, original = self.port, self.original
        sources = [
            {at: _sources(trace, trace.ends[at])}
            for trace, at in ((port, pair.ours), (original, pair.theirs))
        ]
        ours, theirs = pair.aligned(*sources)
        wrong = self.wrong(pair)
        wrong = np.array(wrong if wrong.any() else ~wrong)
        wrong &= ours == ours[wrong].min()
        wrong &= theirs == theirs[wrong].min()
        return int(ours[wrong][0]), int(theirs[wrong][0]), pair, wrong

    def is_right(self, at: int) -> bool:
        if at not in self._is_right:
            value = self.port.nodes[at].value
            self._is_right[at] = self._is_new(at) and (
                at in self._matched or (self._is_in_original(at, value) and not self._has_other_twin(value))
            )
        return self._is_right[at]

    def _has_other_twin(self, value: Array) -> bool:
        """Whether the value that shares most numbers with it has its size, and others in some places."""
        overlaps = self._elements.overlaps(value) if value.size <= _MOST_IN_A_TRIAL else ()
        if not (best := max(overlaps, key=lambda one: one.ours.size, default=None)):
            return False
        twin = self.original.nodes[best.node].value
        return twin.size == value.size and best.ours.size < max(
            ordinary(one)[0].size for one in (value, twin)
        )

    def _is_in_original(self, at: int, value: Array, most: int = MOST_ELEMENTS) -> bool:
        """It must be a part of the original's values, or hold them for each row that the original runs."""
        is_part, held = self._elements.shared_with(value, most)
        theirs = Counter(self.original.site_of(one) for one in held)
        rounds = self._our_counts[self.port.site_of(at)]
        return is_part or any(count >= self._their_counts[line] // rounds for line, count in theirs.items())

    def would_be_right(self, at: int, value: Array) -> bool:
        return self._is_in_original(at, value, _MOST_IN_A_TRIAL) or (
            (at in self._matched or not self._elements.is_complete) and bool(self.matching.find(value))
        )

    def is_their_choice(self, at: int) -> bool:
        """Whether the original has these very integers, or this mask or its negation."""
        ours = self.port.nodes[at].value
        forms = [] if is_float(ours) else [ours, ~ours] if ours.dtype == bool else [ours]
        return any(one.astype(np.int64).tobytes() in self._their_choices for one in forms)

    @cached_property
    def _their_choices(self) -> set[bytes]:
        return {
            one.value.astype(np.int64).tobytes() for one in self.original.nodes if not is_float(one.value)
        }

    @cached_property
    def first_partly_right(self) -> int | None:
        """The first wrong value of which the original has a good part, as after a missing clamp or mask.

        A value of which it has nothing may just be another way to the same result.
        """
        shares = (
            (at, self._elements.share_of(self.port.nodes[at].value)) for at in self.window if self._is_new(at)
        )
        return next((at for at, share in shares if share >= _GOOD_PART), None)

    def _is_new(self, at: int) -> bool:
        """A rotation by the angle 0, say, only repeats an operand, and is neither right nor wrong."""
        node = self.port.nodes[at]
        return node.is_new and not any(np.array_equal(node.value, one) for one in self.port.operands(at))

    @property
    def has_parts(self) -> bool:
        return any(at not in self._matched for at in self.last_right)

    @property
    def is_in_parts(self) -> bool:
        """Whether the two programs work on different parts of the data, as a cache or a padded batch does."""
        return any(self._depths[at] >= _IN_PARTS for at in self.last_right)

    @cached_property
    def suspects(self) -> list[int]:
        """The window, and what lies just before it."""
        steps = dict.fromkeys(self.window, 0)
        for at in reversed(self.relevant):
            node = self.port.nodes[at]
            if at in steps and (behind := steps[at] + (node.is_new and at not in self.depths)) <= _BEHIND:
                steps |= {one: min(steps.get(one, behind), behind) for one in node.inputs}
        return sorted(steps)

    @cached_property
    def data(self) -> set[int]:
        """The nodes that depend on a weight or an input, as a mask or a table of positions does not."""
        found: set[int] = set()
        for at in self.relevant:
            node = self.port.nodes[at]
            is_given = (
                node.role is Role.ARGUMENT
                and node.name
                and node.value.ndim > 1
                and is_distinctive(node.value)
            )
            if is_given or (is_float(node.value) and not found.isdisjoint(node.inputs)):
                found.add(at)
        return found

    @cached_property
    def cleared(self) -> set[int]:
        """The nodes that have led to right data."""
        return set(self.port.ancestors([at for at in self.last_right if at in self.data]))

    @cached_property
    def their_lines(self) -> set[str]:
        return {node.place.line for node in self.original.nodes}

    def their_next(self) -> int | None:
        """The original's first value on the way to that element which follows the last right ones."""
        original, port = self.original, self.port
        starts = [
            one.node for at in self.last_right[-1:] for one in self._elements.overlaps(port.nodes[at].value)
        ]
        ours = Elements(port, [at for at in self.suspects if port.nodes[at].is_new])
        later = (at for at in original.ancestors([self.their_source]) if at > max(starts, default=-1))
        return next(
            (
                at
                for at in later
                if original.nodes[at].is_new and not any(ours.shared_with(original.nodes[at].value))
            ),
            None,
        )


def _sources(trace: Trace, end: int) -> Array:
    """For each element of a node, the node that computed it. They are pushed through its moves."""

    def is_move(at: int) -> bool:
        node = trace.nodes[at]
        return node.role is Role.MOVE and is_float(node.value) and node.value.dtype.kind != "c"

    sources: dict[int, Array] = {}
    for at in trace.ancestors([end], is_move):
        node, operands = trace.nodes[at], [sources.get(one) for one in trace.nodes[at].inputs]
        is_pushed = is_move(at) and all(is_float(trace.nodes[one].value) for one in node.inputs)
        sources[at] = node.wide(*operands).real if is_pushed else np.broadcast_to(float(at), node.value.shape)  # type: ignore[arg-type]
    return sources[end]
