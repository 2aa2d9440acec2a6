"""What only the framework can do with a program as a whole: call it, compile it and differentiate it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from opdiff.cases import Array
from opdiff.graph.graph import Graph, Node
from opdiff.graph.op import Op

TAKEN_OUT = "taken_out"
"""The name of the outputs that are no results of an eager program, but what its Python code looked at."""
_WRITTEN_DIGITS = 6
Point = Sequence[Any]
"""The operands of a function, of which the floats may be float64."""


class Differences(NamedTuple):
    """One float output, with its finite differences on either side along one direction."""

    value: Array
    left: Array
    right: Array

    @property
    def slope(self) -> Array:
        return (self.left + self.right) / 2


class Slopes(Protocol):
    """A function's derivative by its `moving` operands, from the framework's rules and from its values."""

    moving: Sequence[int]
    weights: list[Array]
    """With these, the float outputs are summed to the one number whose gradient is checked."""

    def gradient(self, point: Point, factors: Point | None = None) -> list[Array]:
        """The gradient in float64. `factors` take the place of the weights."""

    def differences(self, point: Point, direction: Point, step: float) -> list[Differences]:
        """The finite differences in float64. `direction` has an array for each moving operand."""

    def backward(self) -> Graph:
        """The gradient as a graph, whose parameters have the function's operands and the weights."""


class Program(ABC):
    is_compiled = False
    """Whether a plain call fuses ops, and so may differ from a run of one node at a time."""
    platform = "cpu"
    """Where a plain call runs."""
    scalars: Collection[float] = ()
    """The Python numbers that it computes with, before any rounding."""

    @abstractmethod
    def outputs(self, chip: str | None = None) -> list[Array]:
        """The outputs of a plain call, or of its preview for a chip."""

    def slopes(
        self, op: Op | None, point: Point, moving: Sequence[int], without: Collection[Op] = ()
    ) -> Slopes:
        """The slopes of one op, or of the whole. The calls in `without` lose their own derivative rules."""
        raise NotImplementedError("its framework's derivatives cannot be followed")

    def compiled_together(self, part: Graph, barriers: Collection[Node] = ()) -> list[Array]:
        """The outputs of some of its ops as one program, in which no fusion crosses the `barriers`."""
        raise NotImplementedError

    def with_other_options(self) -> Iterator[tuple[Mapping[str, Any], list[Array]]]:
        """Each option of the compiler that is worth trying against a fusion, with the outputs under it."""
        return iter(())


def is_computed(number: float) -> bool:
    """Whether a Python number has more digits than people write."""
    return float(f"{number:.{_WRITTEN_DIGITS}g}") != number
