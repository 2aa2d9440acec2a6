"""Equations and programs in float64 within XLA. These functions can be traced, and need x64 on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr

from opdiff.graph import wide_dtype
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.inside import program_inside

_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")


@contextmanager
def on_the_cpu_with_x64() -> Iterator[None]:
    """A TPU has no true float64."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


@dataclass(frozen=True)
class Widening:
    exact: Callable[[Any, Any], Any] = jaxprs.as_array
    """From a literal or a constant and its type, the value that its author wrote."""

    def program(self, program: Any, arguments: Sequence[Any]) -> list[Any]:
        def step(equation: Any, operands: list[Any]) -> list[Any]:
            return (
                operands
                if equation.primitive.name == "reduce_precision"
                else self.equation(equation, operands)
            )

        return jaxprs.evaluate(program, arguments, step, lambda value, aval: to_wide(self.exact(value, aval)))

    def equation(self, equation: Any, operands: Sequence[Any]) -> list[Any]:
        if (inner := jaxprs.called(equation) or program_inside(equation)) is not None:
            return self.program(inner, operands)
        if equation.primitive.name == "custom_linear_solve":
            return self.program(*jaxprs.solver(equation, operands))
        if equation.primitive.name == "bitcast_convert_type":
            narrow = lax.convert_element_type(operands[0], equation.invars[0].aval.dtype)
            return list(map(to_wide, jaxprs.bind(equation, [narrow])))
        params = {key: self._param(key, value) for key, value in equation.params.items()}
        return list(map(to_wide, jaxprs.bind(equation, operands, params)))

    def _param(self, key: str, value: Any) -> Any:
        if key in _DTYPE_PARAMS and value is not None:
            return wide_dtype(jax.dtypes.canonicalize_dtype(value, allow_extended_dtype=True))
        if key in ("precision", "accuracy"):
            return None
        if key == "branches":
            return tuple(self._param("", branch) for branch in value)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        wide = jax.make_jaxpr(lambda *arguments: self.program(value, arguments))(*wide_types(value))
        return wide if isinstance(value, ClosedJaxpr) else wide.jaxpr


def wide_types(program: Any) -> list[Any]:
    """The types of its arguments, with each float in float64."""
    avals = [name.aval for name in jaxprs.opened(program).jaxpr.invars]
    return [jax.ShapeDtypeStruct(one.shape, wide_dtype(one.dtype)) for one in avals]


def to_wide(value: Any) -> Any:
    """Unlike `widened`, this takes tracers too."""
    return value.astype(wide_dtype(value.dtype)) if jaxprs.is_inexact(value) else value
