"""Reading and running jaxprs through what JAX 0.10 and later have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_CHECKPOINTS = ("remat", "remat2", "checkpoint")
_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", *_CHECKPOINTS)
_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "dtype", "out_dtype")


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and the values of its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def called(equation: Any) -> Any:
    """The program that an equation only calls, if it does."""
    if equation.primitive.name not in _CALLS:
        return None
    return next(equation.params[key] for key in ("jaxpr", "call_jaxpr") if key in equation.params)


def bodies(equation: Any) -> list[Any]:
    """The programs of a call, a branch or a loop."""
    name, params = equation.primitive.name, equation.params
    if (inner := called(equation)) is not None:
        return [inner]
    keys = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}.get(name, ())
    return list(params["branches"]) if name == "cond" else [params[key] for key in keys]


def scan_counts(equation: Any) -> tuple[int, int]:
    """Of constants and of carried values. The others have an axis more than in the body."""
    body, _ = opened(equation.params["jaxpr"])
    same_in, same_out = (
        sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(outside, inside, strict=True))
        for outside, inside in ((equation.invars, body.invars), (equation.outvars, body.outvars))
    )
    return same_in - same_out, same_out


def evaluate(
    program: Any,
    arguments: Sequence[Any],
    step: Callable[[Any, list[Any]], Sequence[Any]],
    lift: Callable[[Any, Any], Any],
) -> list[Any]:
    """`step(equation, operands)` runs one equation, and `lift(value, aval)` makes a constant an operand."""
    jaxpr, constants = opened(program)
    values = {name: lift(value, name.aval) for name, value in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, arguments, strict=True))
    last_use = {name: at for at, equation in enumerate(jaxpr.eqns) for name in _variables(equation.invars)}
    last_use.update(dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns)))

    def read(name: Any) -> Any:
        return lift(name.val, name.aval) if isinstance(name, Literal) else values[name]

    for at, equation in enumerate(jaxpr.eqns):
        values.update(zip(equation.outvars, step(equation, list(map(read, equation.invars))), strict=True))
        for name in _variables([*equation.invars, *equation.outvars]):
            if last_use.get(name, at) == at:
                values.pop(name, None)
    return list(map(read, jaxpr.outvars))


def _variables(names: Sequence[Any]) -> Iterator[Any]:
    return (name for name in names if not isinstance(name, Literal))


def bind(equation: Any, operands: Sequence[Any], params: dict[str, Any] | None = None) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*operands, **primitive.get_bind_params(params or equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def is_key(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def is_inexact(aval: Any) -> bool:
    return hasattr(aval, "dtype") and not is_key(aval) and jnp.issubdtype(aval.dtype, jnp.inexact)


def wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def in_float64(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """The equation on widened operands. It can be traced, and needs x64 on."""
    if (inner := called(equation)) is not None:
        return program_in_float64(inner, operands)
    if equation.primitive.name != "bitcast_convert_type":
        params = {key: _wide_param(key, value) for key, value in equation.params.items()}
        return list(map(_widened, bind(equation, operands, params)))
    narrow = [
        lax.convert_element_type(one, name.aval.dtype)
        for one, name in zip(operands, equation.invars, strict=True)
    ]
    return list(map(_widened, bind(equation, narrow)))


def program_in_float64(program: Any, arguments: Sequence[Any]) -> list[Any]:
    return evaluate(program, arguments, in_float64, lambda value, aval: _widened(as_array(value, aval)))


def as_array(value: Any, aval: Any) -> Any:
    return np.asarray(value, aval.dtype) if hasattr(aval, "dtype") and not is_key(aval) else value


def _widened(value: Any) -> Any:
    return value.astype(wide_dtype(value.dtype)) if is_inexact(value) else value


def _wide_param(key: str, value: Any) -> Any:
    if key in _DTYPE_PARAMS and value is not None:
        return wide_dtype(value)
    if key in ("precision", "accuracy"):
        return None
    if key == "branches":
        return tuple(_wide_param("", branch) for branch in value)
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    avals = [name.aval for name in opened(value)[0].invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, wide_dtype(aval.dtype)) for aval in avals]
    wide = jax.make_jaxpr(lambda *arguments: program_in_float64(value, arguments))(*shapes)
    return wide if isinstance(value, ClosedJaxpr) else wide.jaxpr
