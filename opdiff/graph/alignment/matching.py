"""Which values of the port the original has too."""

from collections.abc import Callable

import numpy as np

from opdiff.cases import Array
from opdiff.graph import Role, Trace, TracedNode, is_float
from opdiff.graph.alignment.arguments import Arguments
from opdiff.graph.alignment.layouts import is_transpose, layout_of
from opdiff.graph.values import Index, is_distinctive

_MOST_NODES = 12


def _is_initial(node: TracedNode) -> bool:
    return bool(node.name) and is_float(node.value) and node.value.size > 1 and not is_distinctive(node.value)


class Matching:
    def __init__(self, port: Trace, original: Trace, arguments: Arguments) -> None:
        self.port, self.original, self.arguments = port, original, arguments
        used = set(original.ancestors(original.ends))
        # A piece that the original takes and never uses, as for a spare head, leads a search nowhere.
        idle = {at for at, node in enumerate(original.nodes) if node.role is Role.MOVE} - used
        self._index = Index(
            [np.empty(0) if at in idle else node.value for at, node in enumerate(original.nodes)]
        )
        self.matches: dict[int, list[int]] = {}
        """For each matched node of the port, the original's nodes with its numbers."""
        lacks_weights = any(is_distinctive(original.nodes[at].value) for at in arguments.their_rest)
        self._unloaded = {at for at in arguments.our_rest if lacks_weights and _is_initial(port.nodes[at])}
        self.covered: set[int] = set()
        """The original's nodes that match one which leads to an output of the port."""
        self._used = set(port.ancestors(port.ends))
        self.depth = [0] * len(port.nodes)
        """For each node of the port, the longest chain of unmatched computed values that ends in it."""
        for at, pair in arguments.whole.items():
            if is_distinctive(port.nodes[at].value):
                self._note(at, [arguments.theirs[pair.theirs]])
        for at in range(len(port.nodes)):
            self.examine(at)

    def _note(self, at: int, matches: list[int]) -> None:
        self.matches[at] = matches
        self.covered.update(matches if at in self._used else ())

    def find(self, value: Array, slack: float = 0.0) -> list[int]:
        """The original's nodes with these numbers, if one has them in a layout that fits."""
        found = self._index.find(value, slack) if is_distinctive(value) else []
        by_shape = {self.original.nodes[at].value.shape: at for at in reversed(found)}
        tries = dict.fromkeys([*found[:2], *by_shape.values()])
        return found if any(layout_of(value, self.original.nodes[at].value, slack) for at in tries) else []

    def has_exact_match(self, value: Array) -> bool:
        """Whether the original has it with the same axes, and not only with the same flat order."""
        others = (self.original.nodes[at].value for at in self._index.find(value))
        return any(is_transpose(value, other) for other in others)

    def is_output(self, at: int) -> bool:
        """Whether the original returns the numbers that this node holds."""
        value = self.port.nodes[at].value
        return any(
            other.size == value.size and layout_of(value, other) for other in self.original.wide_outputs
        )

    def examine(self, at: int) -> None:
        """Match a node whose value is new. A mere rearrangement of a matched value proves nothing more."""
        node = self.port.nodes[at]
        if node.inputs:
            self.matches.pop(at, None)
            source = self.port.origin(at)
            has_all = source != at and self.port.nodes[source].value.size <= node.value.size
            matches = [] if has_all and source in self.matches else self.find(node.value)
            if matches and not self._hides_an_argument(at):
                self._note(at, matches)
        self.update_depth(at)

    def _hides_an_argument(self, at: int) -> bool:
        """A scale left at 1 or a bias at 0 passes matched values on, and would never be looked at."""
        if not self._unloaded:
            return False
        near = self.port.ancestors([at], lambda one: one not in self.matches, _MOST_NODES)
        return not self._unloaded.isdisjoint(near)

    def accept(self, at: int, match: int) -> None:
        """The node now holds this value of the original's."""
        self._note(at, self.find(self.port.nodes[at].value) or [match])
        self.depth[at] = 0

    def update_depth(self, at: int) -> None:
        node = self.port.nodes[at]
        before = max((self.depth[earlier] for earlier in node.inputs), default=0)
        self.depth[at] = 0 if at in self.matches else before + node.counts

    def coverage(self) -> list[tuple[int, int]]:
        """For each side, how many of the computed values that lead to an output match, and of how many."""
        sides: list[tuple[Trace, Callable[[int], bool]]] = [
            (self.port, self.matches.__contains__),
            (self.original, self.covered.__contains__),
        ]
        tallies = []
        for trace, is_matched in sides:
            computed = [at for at in trace.ancestors(trace.ends) if trace.nodes[at].counts]
            tallies.append((sum(map(is_matched, computed)), len(computed)))
        return tallies
