"""The part of each program between the last matched values and a substitution."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Change, Role, TracedNode
from opdiff.graph.alignment.candidates import Substitution
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.values import MASKED, TOLERANCE, agree, is_distinctive, numbers

_MOST_NODES = 2000


class Explanation(NamedTuple):
    node: int
    """The node whose line has to change."""
    reason: str
    """A key of `report.mistakes.SENTENCES`, which takes the `facts`."""
    facts: dict[str, Any]


@dataclass(frozen=True)
class Segment:
    matching: Matching
    ours: list[int]
    """The port's nodes in order, from the matched values that it reads to its end."""
    theirs: list[int]
    wanted: Array
    """What its end should hold."""

    @classmethod
    def before(cls, matching: Matching, found: Substitution) -> Self:
        ours = matching.port.ancestors([found.ours], lambda at: at not in matching.matches, _MOST_NODES)
        theirs = matching.original.ancestors(
            [found.theirs], lambda at: at not in matching.covered, _MOST_NODES
        )
        return cls(matching, ours, theirs, found.value)

    @property
    def end(self) -> int:
        return self.ours[-1]

    @property
    def value(self) -> Array:
        return self.matching.port.nodes[self.end].value

    @property
    def unmatched(self) -> dict[int, TracedNode]:
        return {at: self.matching.port.nodes[at] for at in self.ours if at not in self.matching.matches}

    @property
    def their_unmatched(self) -> dict[int, TracedNode]:
        return {at: self.matching.original.nodes[at] for at in self.theirs if at not in self.matching.covered}

    def factor(self) -> float | None:
        """The number that turns its value into the wanted one, if any does."""
        ours, theirs = numbers(self.value), numbers(self.wanted)
        place = np.nan_to_num(np.abs(ours) * (ours > MASKED), posinf=0).argmax()
        factor = theirs.flat[place] / ours.flat[place]
        return (
            float(factor) if ours.size > 2 and np.isfinite(factor) and agree(ours * factor, theirs) else None
        )

    def agrees_with(self, changes: Mapping[int, Change], tolerance: float = TOLERANCE) -> bool:
        """Whether these changes make it agree. Each remedy is tried in this way."""
        return agree(self.with_changes(changes), self.wanted, tolerance=tolerance)

    @property
    def first(self) -> int:
        """The first new value on the longest way to its end: one that is computed, or a part of another."""
        nodes, unmatched, at = self.matching.port.nodes, self.unmatched, self.end

        def is_new(one: int) -> bool:
            is_part = nodes[one].op.name in ("slice", "split") and not self.matching.port.is_argument(one)
            return nodes[one].counts or (is_part and is_distinctive(nodes[one].value))

        has_new, has_data = dict[int, bool](), dict.fromkeys(set(self.ours) - set(unmatched), True)
        for one, node in unmatched.items():
            has_new[one] = is_new(one) or any(has_new.get(earlier) for earlier in node.inputs)
            has_data[one] = any(has_data.get(earlier) for earlier in node.inputs)

        def priority(one: int) -> tuple[bool, bool, int]:
            """Tables and indices are seldom built alike, so a way through the data says more."""
            return has_data[one], nodes[one].value.size >= nodes[at].value.size, self.matching.depth[one]

        while earlier := [one for one in nodes[at].inputs if has_new.get(one)]:
            at = max(earlier, key=priority)
        return at

    def extended(self, steps: int) -> Self:
        """The segment with this many more computed steps before its end, whether they match or not."""
        port, ours = self.matching.port, self.ours
        for _ in range(steps):
            starts = [one for at in ours for one in port.nodes[at].inputs]
            ours = sorted(
                {
                    *ours,
                    *port.ancestors(
                        starts,
                        lambda at: port.nodes[at].role is Role.MOVE and at not in self.matching.matches,
                    ),
                }
            )
        return replace(self, ours=ours)

    def with_changes(self, changes: Mapping[int, Change]) -> Array:
        """The value at its end, with these changes."""
        return dict(self.matching.port.rerun(changes, self.ours)).get(self.end, self.value)
