"""Reading and running jaxprs through what JAX 0.10 and later have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from opdiff.cases import DTYPES

PRINTS = ("debug_print", "debug_callback")
CALLBACKS = ("pure_callback", "io_callback", "buffer_callback")
_NOT_CALLS = ("scan", "while", "shard_map", "pallas_call")


class Opened(NamedTuple):
    """A jaxpr and the values of its constants."""

    jaxpr: Any
    consts: Sequence[Any]


def opened(program: Any) -> Opened:
    return Opened(getattr(program, "jaxpr", program), getattr(program, "consts", ()))


def with_constants(program: Any, operands: Sequence[Any]) -> tuple[Opened, Sequence[Any]]:
    """The program with the first `operands` as its constants, and the others, which are its arguments."""
    jaxpr, constants = opened(program)
    return Opened(jaxpr, operands[: len(constants)]), operands[len(constants) :]


def called(equation: Any) -> Any:
    """The program that an equation only calls: its one jaxpr that has its own operands and results."""
    if equation.primitive.name in _NOT_CALLS:
        return None
    held = (
        getattr(one, "jaxpr", one) if hasattr(one, "lower") else one for one in _params(equation).values()
    )
    programs = [one for one in held if isinstance(one, Jaxpr | ClosedJaxpr)]
    return (
        programs[0] if len(programs) == 1 and _types(opened(programs[0]).jaxpr) == _types(equation) else None
    )


def has_custom_rule(equation: Any) -> bool:
    kind = type(equation.params.get("_prim")).__name__
    return equation.primitive.name in ("custom_jvp_call", "custom_vjp_call") or kind.startswith("Custom")


def _params(equation: Any) -> Any:
    """A `call_hi_primitive` keeps its parameters in an object."""
    return getattr(equation.params.get("_prim"), "params", equation.params)


def _types(holder: Any) -> list[list[Any]]:
    sides = holder.invars, holder.outvars
    return [
        [(getattr(one.aval, "shape", None), getattr(one.aval, "dtype", None)) for one in side]
        for side in sides
    ]


def solver(equation: Any, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The program that a `custom_linear_solve` runs, and its arguments. The others are for derivatives."""
    lengths = equation.params["const_lengths"]
    constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return equation.params["jaxprs"].solve, [*constants, *operands[sum(lengths) :]]


def bodies(equation: Any) -> list[Any]:
    """The programs of a call, a branch or a loop."""
    name, params = equation.primitive.name, equation.params
    if (inner := called(equation)) is not None:
        return [inner]
    keys = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}.get(name, ())
    return list(params["branches"]) if name == "cond" else [params[key] for key in keys]


def nested(program: Any) -> Iterator[Any]:
    """Its equations at any depth."""
    for equation in opened(program).jaxpr.eqns:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from nested(body)


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many operands are fixed, and how many carried. The others have an axis more than in the body."""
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
    last_use = {name: at for at, equation in enumerate(jaxpr.eqns) for name in variables(equation.invars)}
    last_use.update(dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns)))

    def read(name: Any) -> Any:
        return lift(name.val, name.aval) if isinstance(name, Literal) else values[name]

    for at, equation in enumerate(jaxpr.eqns):
        values.update(zip(equation.outvars, step(equation, list(map(read, equation.invars))), strict=True))
        for name in variables([*equation.invars, *equation.outvars]):
            if last_use.get(name, at) == at:
                values.pop(name, None)
    return list(map(read, jaxpr.outvars))


def variables(names: Sequence[Any]) -> Iterator[Any]:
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


def is_storable(aval: Any) -> bool:
    """Whether it is an array that NumPy can hold. A random key is held as its bits."""
    return is_key(aval) or (type(aval).__name__ == "ShapedArray" and aval.dtype.name in DTYPES)


def has_effects(holder: Any) -> bool:
    """Whether an equation or a jaxpr changes something, such as a reference. A print does not count."""
    return any(not is_print(one) for one in holder.effects)


def is_print(effect: Any) -> bool:
    return type(effect).__name__.endswith("DebugEffect")


def as_array(value: Any, aval: Any) -> Any:
    is_plain = is_storable(aval) and not (is_key(aval) or isinstance(value, jax.core.Tracer))
    return np.asarray(value, aval.dtype) if is_plain else value


def to_bits(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(value) else value


def from_bits(value: Any, aval: Any) -> Any:
    return jax.random.wrap_key_data(value, dtype=aval.dtype) if is_key(aval) else value


def on_host(value: Any, aval: Any) -> Any:
    """The value as a graph holds it."""
    return np.asarray(to_bits(as_array(value, aval))) if is_storable(aval) else value
