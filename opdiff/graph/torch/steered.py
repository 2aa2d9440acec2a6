"""A tape whose call takes float64's branches."""

from collections.abc import Callable, Sequence
from typing import Any

from opdiff.cases import Array
from opdiff.graph import Given, Op, Place, Role, is_float
from opdiff.graph.source import ModelSource
from opdiff.graph.torch.memory import Originals
from opdiff.graph.torch.tape import Tape
from opdiff.graph.torch.transcript import tensor_of


class SteeredTape(Tape):
    """Each op also runs in float64, and its indices and booleans are overwritten with those."""

    def __init__(
        self, source: ModelSource, originals: Originals, exact: Callable[[Array], Array | None]
    ) -> None:
        super().__init__(source, originals)
        self._exact, self._wide = exact, dict[int, Array]()

    def add(self, op: Op, inputs: Sequence[int], results: Sequence[Any], place: Place) -> None:
        start, values = len(self.graph.nodes), op.widest(list(map(self._value, inputs)))
        super().add(op, inputs, results, place)
        for at, (tensor, value) in enumerate(zip(results, values, strict=True), start):
            # A move may share the memory of an argument, which the call may yet write to.
            self._wide[at] = value.copy() if op.role is Role.MOVE else value
            if not is_float(value) and any(is_float(self._value(one)) for one in inputs):
                tensor.copy_(tensor_of(value))

    def _value(self, at: int) -> Array:
        """Arguments and views are read anew, for the same reason."""
        if at in self._wide:
            return self._wide[at]
        node = self.graph.nodes[at]
        if isinstance(node.op, Given) and node.op.exact is None:
            node.op.exact = self._exact(node.op.value)
        return node.op.widest(list(map(self._value, node.inputs)))[0]
