"""The part of each program between the last matched values and a substitution."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from opdiff.cases import Array
from opdiff.port.candidates import Substitution
from opdiff.port.matching import Matching
from opdiff.port.trace import Node, Role
from opdiff.port.values import TOLERANCE, agree, is_telling

_MOST_NODES = 2000


class Explanation(NamedTuple):
    node: int
    """Whose line has to change."""
    reason: str
    """A key of `report.slips.SENTENCES`, which takes the `facts`."""
    facts: dict[str, Any]


def constant(value: Array) -> Callable[..., Array]:
    """A change that gives a node this value."""
    return lambda *_: value


@dataclass(frozen=True)
class Stretch:
    matching: Matching
    ours: list[int]
    """In order, from the matched values that it reads to its end."""
    theirs: list[int]
    wanted: Array
    """What its end should hold."""

    @classmethod
    def before(cls, matching: Matching, found: Substitution) -> Self:
        ours = matching.port.ancestors([found.ours], lambda at: at not in matching.twins, _MOST_NODES)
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
    def unmatched(self) -> dict[int, Node]:
        return {at: self.matching.port.nodes[at] for at in self.ours if at not in self.matching.twins}

    @property
    def their_unmatched(self) -> dict[int, Node]:
        return {at: self.matching.original.nodes[at] for at in self.theirs if at not in self.matching.covered}

    def agrees_with(self, changes: Mapping[int, Callable[..., Array]], tolerance: float = TOLERANCE) -> bool:
        """Whether these changes would mend it."""
        return agree(self.with_changes(changes), self.wanted, tolerance=tolerance)

    @property
    def first(self) -> int:
        """The first new value on the longest way to its end: one that is computed, or a part of another."""
        nodes, unmatched, at = self.matching.port.nodes, self.unmatched, self.end

        def is_new(one: int) -> bool:
            is_part = nodes[one].op in ("slice", "split") and not self.matching.port.is_argument(one)
            return nodes[one].counts or (is_part and is_telling(nodes[one].value))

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
        """With this many computed steps before its end, whether they match or not."""
        port, ours = self.matching.port, self.ours
        for _ in range(steps):
            starts = [one for at in ours for one in port.nodes[at].inputs]
            ours = sorted(
                {
                    *ours,
                    *port.ancestors(
                        starts, lambda at: port.nodes[at].role is Role.MOVE and at not in self.matching.twins
                    ),
                }
            )
        return replace(self, ours=ours)

    def with_changes(self, changes: Mapping[int, Callable[..., Array]]) -> Array:
        """The value at its end, if these nodes were these functions of their inputs."""
        port = self.matching.port
        values: dict[int, Array] = {}
        for at in self.ours:
            node = port.nodes[at]
            if at in changes or any(one in values for one in node.inputs):
                operands = (values.get(one, port.nodes[one].value) for one in node.inputs)
                values[at] = changes.get(at, port.steps[at])(*operands)
        return values.get(self.end, self.value)
