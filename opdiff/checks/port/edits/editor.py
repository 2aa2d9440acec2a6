"""What every kind of edit needs: the ways to compute an edited node, and the values in its scope."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Role, Trace, is_float, widened

Values = Callable[[int], Array]
"""It gives a node's value in the edited run."""
Rule = Callable[[int, Values], Array]
"""It computes an edited node."""

_IN_SCOPE = 60
"""A value that a line could have named is among so many nodes before it."""


class Edit(NamedTuple):
    reason: str
    """A key of `report.mistakes.SENTENCES`, which takes the `facts`."""
    facts: Mapping[str, Any]
    rule: Rule
    is_by_round: bool = False
    """Whether it may hold for one round alone, as an offset does that grows with the position."""
    blames: int | None = None
    """The node whose line is at fault, if that is not the edited one."""
    operand: int | None = None
    """Which operand it replaces. A line that made that for nothing else is the one at fault."""


class Editor:
    def __init__(self, port: Trace, original: Trace) -> None:
        self.port, self.nodes, self.original = port, port.nodes, original

    def operands(self, at: int, values: Values) -> list[Array]:
        return [values(one) for one in self.nodes[at].inputs]

    def of_operands(self, function: Callable[..., Any]) -> Rule:
        return lambda at, values: function(*map(widened, self.operands(at, values)))

    def of_result(self, function: Callable[[Array], Any]) -> Rule:
        return lambda at, values: function(widened(self.nodes[at].wide(*self.operands(at, values))))

    def of_operand(self, which: int, function: Callable[[Array, int, Values], Any]) -> Rule:
        def rule(at: int, values: Values) -> Array:
            operands = self.operands(at, values)
            old = operands[which]
            operands[which] = fitted(function(widened(old), at, values), old)
            return self.nodes[at].wide(*operands)

        return rule

    def with_setting(self, name: str, value: Any, at: int, values: Values) -> Array:
        node = self.nodes[at]
        return node.op.with_params(**{name: value}).widest(self.operands(at, values))[node.result]

    @cached_property
    def instances(self) -> dict[Any, list[int]]:
        found = defaultdict(list)
        for at, site in enumerate(self.port.sites):
            found[site].append(at)
        return found

    @cached_property
    def arguments(self) -> list[int]:
        return [at for at, node in enumerate(self.nodes) if node.role is Role.ARGUMENT][:_IN_SCOPE]

    def in_scope(self, at: int) -> Iterator[tuple[int, Callable[[int, Values], Array]]]:
        """Recent values and small arguments, each with the way to find its like in another round."""
        recent = [one for one in range(at - 1, max(at - _IN_SCOPE, 0) - 1, -1) if self.nodes[one].value.size]
        seen: set[Any] = set()
        for one in (*recent, *(one for one in self.arguments if one < at - _IN_SCOPE)):
            node, instances = self.nodes[one], self.instances[self.port.sites[one]]
            if (
                node.role is not Role.LITERAL
                and (key := (self.port.origin(one), node.value.shape, node.value.strides)) not in seen
            ):
                seen.add(key)
                back = bisect_left(instances, at) - instances.index(one)
                yield one, partial(_earlier, instances, back)

    @cached_property
    def their_integers(self) -> set[int]:
        literals = (
            one.value for one in self.original.nodes if one.role is Role.LITERAL and one.value.size == 1
        )
        given = [one for node in self.original.nodes for one in node.op.params.values() if type(one) is int]
        return {*[*dict.fromkeys([*(one.item() for one in literals if one.dtype.kind == "i"), *given])][:16]}


def fitted(value: Any, like: Array) -> Array:
    """It raises ValueError if the value cannot take that one's place."""
    return np.broadcast_to(
        np.asarray(value, None if is_float(like) and is_float(value) else widened(like).dtype), like.shape
    )


def _earlier(instances: Sequence[int], back: int, at: int, values: Values) -> Array:
    return values(instances[max(bisect_left(instances, at) - back, 0)])
