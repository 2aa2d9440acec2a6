"""Equations and programs in float64. These functions can be traced, and need x64 on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr

from opdiff.model import jaxprs
from opdiff.model.inside.programs import program_inside

_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")


@contextmanager
def on_the_cpu_with_x64() -> Iterator[None]:
    """A TPU has no true float64."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def in_float64(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """The equation on widened operands."""
    if (inner := jaxprs.called(equation) or program_inside(equation)) is not None:
        return program_in_float64(inner, operands)
    if equation.primitive.name == "custom_linear_solve":
        return program_in_float64(*jaxprs.solver(equation, operands))
    if equation.primitive.name != "bitcast_convert_type":
        params = {key: _wide_param(key, value) for key, value in equation.params.items()}
        return list(map(widened, jaxprs.bind(equation, operands, params)))
    narrow = [
        lax.convert_element_type(one, name.aval.dtype)
        for one, name in zip(operands, equation.invars, strict=True)
    ]
    return list(map(widened, jaxprs.bind(equation, narrow)))


def program_in_float64(program: Any, arguments: Sequence[Any]) -> list[Any]:
    return jaxprs.evaluate(
        program, arguments, in_float64, lambda value, aval: widened(jaxprs.as_array(value, aval))
    )


def widened(value: Any) -> Any:
    return value.astype(jaxprs.wide_dtype(value.dtype)) if jaxprs.is_inexact(value) else value


def _wide_param(key: str, value: Any) -> Any:
    if key in _DTYPE_PARAMS and value is not None:
        return jaxprs.wide_dtype(value)
    if key in ("precision", "accuracy"):
        return None
    if key == "branches":
        return tuple(_wide_param("", branch) for branch in value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    avals = [name.aval for name in jaxprs.opened(value)[0].invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, jaxprs.wide_dtype(aval.dtype)) for aval in avals]
    wide = jax.make_jaxpr(lambda *arguments: program_in_float64(value, arguments))(*shapes)
    return wide if isinstance(value, ClosedJaxpr) else wide.jaxpr
