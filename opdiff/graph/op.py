"""What a node computes. A front end has a subclass of `Op` for the ops of its framework."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from opdiff.cases import DTYPES, Array, widen
from opdiff.judge.expectation import Expectation

if TYPE_CHECKING:
    from opdiff.runners.cutting import Cut

UNWRITTEN = "unwritten"
"""The name of a `Given` that stands for memory which nothing has written yet."""
Export = tuple[Array | None, str]
"""An artifact's bytes, or why there are none."""


class Role(StrEnum):
    ARGUMENT = "argument"
    """An array that the program was given or holds: an input, a weight or a table."""
    LITERAL = "literal"
    MOVE = "move"
    """Elements of its operands, rearranged or cast from one float dtype to another."""
    COMPUTE = "compute"


@dataclass(eq=False)
class Op:
    """Operands and results are NumPy arrays, which an op never changes. Many nodes may share one op."""

    name: str
    """The catalogue's name for it, which is that of JAX's primitive. Any other op has its framework's."""
    role: Role = Role.COMPUTE
    params: Mapping[str, Any] = field(default_factory=dict)
    roundoff: float = 0.0
    """The relative error that even its float64 form may have, because it holds a number that was rounded."""
    is_on_arrays: bool = True
    """False if an operand or a result is something else, such as a mutable reference."""
    has_effects: bool = False
    """Whether it changes something besides its results. A print does not count."""
    is_random: bool = False
    stops_gradient: bool = False
    runs_kernel: bool = True
    """False for a view or a stored draw, of which there is nothing to judge."""
    only_copies: bool = False
    """Whether it copies elements from places that other operands give, as a lookup or a mask does."""
    is_in_place: bool = False
    """Whether the program lets it overwrite its first operand."""
    alias_line: str = ""
    """If it overwrites one operand with the help of an alias of that, the line that made the alias."""
    adds: bool = False
    """Whether it adds something to an operand as one of several steps, as a fused optimiser does."""

    def real(self, operands: Sequence[Any]) -> list[Any]:
        """The results of its real kernel. Operands that are wider than its own are rounded first."""
        raise NotImplementedError(f"{self.name} cannot be run again")

    def wide(self, operands: Sequence[Any]) -> list[Any] | None:
        """The results in float64 for operands of any width, or None if it has no such form.

        A move keeps its operands' dtype, so that a weight is only widened where it is used.
        """
        return None

    def widest(self, operands: Sequence[Any]) -> list[Any]:
        """The results in float64, or else the real ones, widened."""
        results = self.wide(operands)
        return list(map(widened, self.real(operands))) if results is None else results

    def expectation(self) -> Expectation | None:
        """The catalogue's truth and rule for it, if there are any."""
        return None

    @property
    def catalogue_params(self) -> Mapping[str, Any]:
        """Its parameters as the truths take them, and as JSON can hold them."""
        return self.params

    def references(self, operands: Sequence[Any]) -> list[Any]:
        """What an op without an expectation is held to. It is empty if there is nothing."""
        return self.wide(operands) or []

    def fair_errors(
        self, operands: Sequence[Any], results: Sequence[Any], references: Sequence[Any]
    ) -> list[float]:
        """How far a right fused kernel may be from each reference, if its problem is ill-conditioned."""
        return []

    @property
    def exported(self) -> Export:
        return None, "it cannot be stored"

    @property
    def is_its_export(self) -> bool:
        """Whether both are one program, so that what one gave needs no run of the other."""
        return True

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run must give the same bits."""
        return True

    @property
    def settings(self) -> Mapping[str, Sequence[Any]]:
        """The arguments that a caller may get wrong, each with its value and then its other choices.

        One without any is a number, such as an epsilon. `with_params` takes these names.
        """
        return {}

    def inner_steps(self, operands: Sequence[Any], result: Array) -> Iterator[tuple[str, Array]]:
        """For a fused op, a chain of named values in float64 that another program computes one by one."""
        return iter(())

    def cut_on(self, chip: str) -> "Cut | None":
        """For a product: the narrower format to which this chip cuts its operands, if it does."""
        return None

    def with_cut(self, cut: "Cut | None") -> "Op":
        """The same product with its operands cut so, or with all of their bits."""
        return self

    def with_params(self, /, **params: Any) -> "Op":
        raise NotImplementedError(f"{self.name} cannot take other parameters")

    @property
    def is_cast(self) -> bool:
        return self.name in ("convert_element_type", "reduce_precision")

    @property
    def is_clamp(self) -> bool:
        return self.name in ("max", "min", "clamp", "clamp_min", "clamp_max", "hardtanh")

    @property
    def has_kinks(self) -> bool:
        return self.is_clamp or self.name in ("abs", "relu", "leaky_relu")

    @property
    def only_picks(self) -> bool:
        """Whether each element of its results is an element of an operand, bit for bit."""
        return (self.role is Role.MOVE and not self.is_cast) or self.name == "select_n"


@dataclass(eq=False)
class Given(Op):
    """An argument, a table or a literal. It has no operands."""

    value: Any = None
    exact: Array | None = None
    """What its author wrote, where `value` is a rounding of that."""

    def real(self, operands: Sequence[Any]) -> list[Any]:
        return [self.value]

    def wide(self, operands: Sequence[Any]) -> list[Any]:
        return [self.value if self.exact is None else self.exact]


@dataclass(eq=False, kw_only=True)
class Function(Op):
    """A NumPy function with one result, which computes in whatever dtype it is given."""

    function: Callable[..., Any]

    def real(self, operands: Sequence[Any]) -> list[Any]:
        return [np.asarray(self.function(*operands))]

    def wide(self, operands: Sequence[Any]) -> list[Any]:
        return self.real(of_one_width(operands) if self.role is Role.MOVE else list(map(widened, operands)))


def is_float(value: Any) -> bool:
    """Whether it is an array of real or complex floats."""
    return isinstance(value, np.ndarray | np.generic) and is_float_dtype(value.dtype)


@cache
def is_float_dtype(dtype: Any) -> bool:
    return dtype.name in DTYPES and DTYPES[dtype.name].is_inexact


def wide_dtype(dtype: Any) -> Any:
    """float64 or complex128 for a float dtype. Any other stays as it is."""
    if not (isinstance(dtype, np.dtype) and is_float_dtype(dtype)):
        return dtype
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def widened(value: Any) -> Any:
    return widen(value) if is_float(value) else value


def of_one_width(arrays: Sequence[Array]) -> Sequence[Array]:
    """The arrays as they are if their floats have one dtype, and otherwise widened."""
    return arrays if len({one.dtype for one in arrays if is_float(one)}) < 2 else list(map(widened, arrays))
