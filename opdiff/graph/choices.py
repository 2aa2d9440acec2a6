"""A run that takes the indices and branches of float64, where rounding has changed them."""

from collections.abc import Sequence

import numpy as np

from opdiff.cases import Array
from opdiff.errors import Unchecked
from opdiff.graph.graph import Graph, Node
from opdiff.graph.op import is_float
from opdiff.graph.shadow import ShadowRun
from opdiff.graph.step import Step
from opdiff.graph.value import Value

BACKWARD = "backward"
"""The mark of a value that comes from the backward pass of a derivative."""
_LONGER, _MORE_ROUNDS = 16, 1000
"""A loop that runs until it converges needs more rounds in float64. It may also never end."""


class ChoosingRun(ShadowRun):
    def __init__(self, first: ShadowRun, line: str | None = None) -> None:
        """Only this line chooses as float64 does. Without one all do, and the shadows are float64's own."""
        super().__init__()
        self._line = line
        self._rounds_left = _LONGER * sum(one.rounds for one in first.loops.values()) + _MORE_ROUNDS

    def evaluate(self, step: Step) -> Sequence[Value]:
        values = super().evaluate(step)
        if step.chosen and self._line in (None, step.place.line):
            values = [_taken(one, wide) for one, wide in zip(values, step.chosen, strict=True)]
        return [one.marked(BACKWARD) for one in values] if step.place.is_backward else values

    def round(self, loop: Node, body: Graph, arguments: list[Value]) -> list[Value]:
        self._rounds_left -= 1
        if self._rounds_left < 0:
            raise Unchecked(f"the loop at {loop.place.line} does not end in float64")
        return super().round(loop, body, arguments)

    def whole_round(self, body: Graph, arguments: list[Value]) -> list[Value] | None:
        results, wide = super().whole_round(body, arguments), self.loops[body].wide
        is_chosen = self._line is None or any(node.place.line == self._line for node in body.nodes)
        if results is None or not (is_chosen and wide):
            return results
        return [
            one if is_float(one.real) else _taken(one, its) for one, its in zip(results, wide, strict=True)
        ]


def _taken(value: Value, wide: Array) -> Value:
    return Value.of(np.asarray(wide, value.real.dtype), wide, value.history)
