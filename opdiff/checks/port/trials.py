"""Running a port again with some of its nodes edited, within a budget."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.edits.editor import Rule, fitted
from opdiff.graph.alignment.frontier import Frontier

CLOSED = 1e-5
"""A change mends the port if it leaves this much of the gap, as a rounded table may."""
NO_FIT = (ValueError, TypeError, IndexError, ArithmeticError)
"""What a rule raises where it does not fit its node."""
_BYTES_OF_ONE = 1 << 18


@dataclass
class Trials:
    frontier: Frontier
    budget: float
    """How many ops all trials may run. One on large arrays counts as several."""
    spent: float = 0.0

    @property
    def is_spent(self) -> bool:
        return self.spent > self.budget

    def charge(self, size: int) -> None:
        """For reading so many bytes."""
        self.spent += size / _BYTES_OF_ONE

    def run(self, rules: Mapping[int, Rule], among: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """The values that the rules change."""
        nodes, changed = self.frontier.port.nodes, dict[int, Array]()

        def values(at: int) -> Array:
            return changed.get(at, nodes[at].value)

        for at in among:
            node = nodes[at]
            if node.is_inner or (at not in rules and changed.keys().isdisjoint(node.inputs)):
                continue
            operands = list(map(values, node.inputs))
            self.charge(_BYTES_OF_ONE + sum(one.nbytes for one in operands))
            value = fitted(rules[at](at, values), node.value) if at in rules else node.wide(*operands)
            if at not in rules or not np.array_equal(value, node.value):
                changed[at] = value
                yield at, value

    def outputs(self, rules: Mapping[int, Rule]) -> list[Array]:
        port = self.frontier.port
        changed = dict(self.run(rules, range(min(rules), len(port.nodes))))
        return [changed.get(at, port.nodes[at].value) for at in port.ends]
