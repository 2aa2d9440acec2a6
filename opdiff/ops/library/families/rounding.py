"""The functions of jax.numpy that round: to whole numbers, to decimals, to multiples and to another dtype."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, NO_TRANSFORM, Array, Case, Values
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.truth import COMPOSITE_ROUNDINGS
from opdiff.ops import thresholds
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.table import NARROW_FLOATS, Call, elementwise, function
from opdiff.ops.record import Function, Op

_HALVES, _EXTREME = Values(edges=thresholds.halves), Values(edges=thresholds.extremes)
_PERIODS, _DECIMALS = 256, 2
_FLOAT32 = DTYPES["float32"]
WITH_INTEGERS: dict[str, Any] = {
    "dtypes": (*NARROW_FLOATS, "int32"),
    "main_dtypes": ("float32", "bfloat16", "int32"),
}


def is_derivative(case: Case) -> bool:
    return case.transform not in (NO_TRANSFORM, "vmap")


def few_periods(x: Array, period: Any = 1.0, *, case: Case, call: str = "") -> tuple[Array]:
    """A true derivative comes from differences, which far from 0 would step over whole periods."""
    reach = _PERIODS * (10.0**-_DECIMALS if call == "decimals" else period)
    return (np.fmod(x, reach) if is_derivative(case) else x,)


def _divisible(x: Array, y: Array, case: Case, call: str = "") -> Sequence[Array]:
    if case.dtype.is_integer:
        # A division by zero, or one that overflows, has no value and may kill the process.
        return x, np.where((y == 0) | (x == case.dtype.lowest) & (y == -1), 3, y)
    if is_derivative(case):
        # The divisor is the period, and a short one is stepped over too.
        y = np.where(np.abs(y) < 1, y + np.copysign(1, y), y)
    return *few_periods(x, y, case=case), y


def _round(x: Array, decimals: int = 0) -> Truth:
    if not decimals:
        return Truth(np.rint(x))
    # NumPy documents that it scales first, so a value within a rounding of a tie may go either way.
    scaled = x * 10**decimals
    near_tie = np.abs(np.abs(scaled - np.rint(scaled)) - 0.5) <= _FLOAT32.roundoff * np.abs(scaled)
    value = np.rint(scaled) / 10**decimals
    scale = magnitudes(value) + near_tie / (10**decimals * _FLOAT32.roundoff * COMPOSITE_ROUNDINGS)
    return Truth(value, scale, rule=Rule.COMPOSITE)


def _quotient(x: Array, y: Array) -> Truth:
    """Neither library documents the sign of a zero, here or in the remainder."""
    return Truth(x // y, signed_zero=False)


def _remainder(x: Array, y: Array) -> Truth:
    return Truth(x % y, signed_zero=False, rule=Rule.EXACT)


def _modf(x: Array) -> list[Truth]:
    return [Truth(part, signed_zero=False) for part in np.modf(x)]


def _true_exponent(frexp: Function, x: Array) -> Truth:
    """C leaves the exponent of an infinity or NaN open."""
    return Truth(frexp(x)[1] * 1.0, undefined=~np.isfinite(x))


def _cast(x: Array, dtype: str) -> Truth:
    """The judge rounds the value, so its slope stays 1. A cotangent has only the bits of the new dtype."""
    return Truth(x, dtype=dtype, operand_bits=DTYPES[dtype].precision)


def _to(dtype: str) -> Call:
    methods = {"float16": "half", "bfloat16": "bfloat16"}
    return Call(lambda f, x: f(x, dtype), lambda _, x: getattr(x, methods[dtype])())


def _output(at: int, f: Function, *operands: Any) -> Any:
    return f(*operands)[at]


def _division(name: str, torch: str | None, **fields: Any) -> Op:
    return elementwise(
        f"jnp.{name}", torch, Values(), Values(), prepare=_divisible, **WITH_INTEGERS, **fields
    )


_FIRST, _SECOND = partial(_output, 0), partial(_output, 1)
# As a float, since every variant gets a derivative.
_EXPONENT = Call(lambda f, x: f(x)[1] * 1.0, truth=_true_exponent)
OPS = (
    elementwise(
        "jnp.round",
        "round",
        _HALVES,
        truth=_round,
        bound=Bound.EXACT,
        calls={"decimals": lambda f, x: f(x, decimals=_DECIMALS)},
        prepare=few_periods,
        same=["jnp.around"],
    ),
    elementwise("jnp.trunc", "trunc", _HALVES, bound=Bound.EXACT, prepare=few_periods),
    elementwise(
        "jnp.modf",
        None,
        _HALVES,
        call=_FIRST,
        calls={"whole": _SECOND},
        truth=_modf,
        bound=Bound.EXACT,
        prepare=few_periods,
    ),
    _division("floor_divide", "floor_divide", truth=_quotient),
    _division("remainder", "remainder", truth=_remainder, same=["jnp.mod"]),
    _division(
        "divmod",
        None,
        call=_FIRST,
        calls={"remainder": _SECOND},
        truth=lambda x, y: (_quotient(x, y), _remainder(x, y)),
    ),
    elementwise(
        "jnp.frexp", "frexp", _EXTREME, call=_FIRST, calls={"exponent": _EXPONENT}, bound=Bound.EXACT
    ),
    # It is not `elementwise`, whose derivative has the operand's dtype and weights of 1 that never round.
    function(
        "jnp.astype",
        "Tensor.to",
        _to("float16"),
        calls={"bfloat16": _to("bfloat16")},
        truth=_cast,
        operands=(_EXTREME,),
        shapes=("23", "4099"),
        dtypes=("float32", "bfloat16"),
        bound=Bound.EXACT,
    ),
)
