"""What only the framework can do with a program as a whole: call it, compile it and differentiate it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from opdiff.cases import Array
from opdiff.graph.graph import Graph, Node
from opdiff.graph.op import Export, Op

if TYPE_CHECKING:
    from opdiff.graph.source import ModelSource

TAKEN_OUT = "taken_out"
"""The name of the outputs that are no results of an eager program, but what its Python code looked at."""
TRAINED, CHANGED = "trained", "changed"
"""The names of the outputs that a call leaves behind: the weights that it updates, and any other array."""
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
    framework: ClassVar[str]
    most_trials: ClassVar[int]
    """How many further programs a search may compile, each to leave out one op."""
    source: "ModelSource"
    arguments: tuple[Any, ...]
    is_compiled = False
    """Whether a plain call goes through a compiler."""
    is_eager = False
    """Whether it is a JAX function that `jit` cannot trace, so that its Python code sees its values."""
    platform = "cpu"
    """Where a plain call runs."""
    scalars: Collection[float] = ()
    """The Python numbers that it computes with, before any rounding."""
    notes: Sequence[str] = ()
    """Where opdiff runs something else than the user does."""

    @property
    @abstractmethod
    def path(self) -> str: ...

    @property
    def label(self) -> str:
        """That of the runner which a plain call amounts to."""
        return f"{self.framework}:{self.platform}:{self.path}"

    @abstractmethod
    def graph(self) -> Graph:
        """The kernels that it runs."""

    def unfused(self) -> Graph:
        """Its mathematics, with the values that a fused kernel such as attention keeps to itself."""
        return self.graph()

    def steered(self, exact: Callable[[Array], Array | None]) -> Graph:
        """The same, if its Python code sees float64's values in place of `Graph.seen`.

        `exact` may give an argument another value for that run.
        """
        return self.unfused()

    @abstractmethod
    def outputs(self, chip: str | None = None) -> list[Array]:
        """The outputs of a plain call, or of its preview for a chip."""

    @property
    @abstractmethod
    def is_repeatable(self) -> bool:
        """Whether a second plain call must give the same bits."""

    @abstractmethod
    def on_arguments(self, recorded: Sequence[Array]) -> tuple["Program", list[bool]] | None:
        """Itself on the last of these arrays, and which of its own were others. None if they do not fit."""

    @abstractmethod
    def on(self, arguments: tuple[Any, ...]) -> "Program":
        """The same function on other arguments."""

    @abstractmethod
    def exported(self, graph: Graph) -> Export:
        """It takes the graph's parameters, and so holds no weights."""

    def compile_ahead(self, graph: Graph, compiler: Any, runs_export: bool) -> None:  # noqa: B027
        """Only for speed. What fails here is met again when it runs."""

    def outputs_of_export(self, graph: Graph) -> list[Array] | None:
        """What its export gives, if that was compiled ahead."""
        return None

    def forget_compiled(self) -> None:  # noqa: B027
        """Free what was compiled for its ops."""

    # Derivatives.

    def differentiable(self, graph: Graph) -> Graph:
        """Its graph with a `Call` for each rule of the user's, and an op wherever the gradient stops."""
        return graph

    @abstractmethod
    def slopes(
        self, op: Op | None, point: Point, moving: Sequence[int], without: Collection[Op] = ()
    ) -> Slopes:
        """The slopes of one op, or of the whole. The calls in `without` lose their own derivative rules."""

    # Its compiler.

    @abstractmethod
    def compiled_together(self, part: Graph, barriers: Collection[Node] = ()) -> list[Array]:
        """The outputs of some of its ops as one program, in which no fusion crosses the `barriers`."""

    @abstractmethod
    def barrier_after(self, op: str) -> str:
        """How a user keeps the compiler from fusing this op with what follows."""

    @abstractmethod
    def with_other_options(self) -> Iterator[tuple[str, list[Array]]]:
        """Each option of the compiler that is worth trying against a fusion, as code, with the outputs."""


def is_computed(number: float) -> bool:
    """Whether a Python number has more digits than people write."""
    return float(f"{number:.{_WRITTEN_DIGITS}g}") != number


def recorded_for(ours: Sequence[Array], recorded: Sequence[Array]) -> Sequence[Array] | None:
    """The last of the recorded arrays, if they have the types of ours. The first are constants."""
    theirs = recorded[max(len(recorded) - len(ours), 0) :]
    return theirs if types_of(ours) == types_of(theirs) else None


def types_of(arrays: Sequence[Array]) -> tuple[Any, ...]:
    return tuple((one.shape, one.dtype) for one in arrays)


def weights_for(shape: tuple[int, ...], output: int) -> Array:
    """A script that shows a wrong gradient has the same formula."""
    return np.cos(np.arange(math.prod(shape)) + output, dtype=np.float32).reshape(shape)
