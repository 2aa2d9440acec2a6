"""The elementwise functions of jax.numpy, apart from those that round."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from opdiff.cases import DTYPES, POSITIVE, Array, Case, Domain, Operand, Values
from opdiff.judge import Truth
from opdiff.ops import thresholds
from opdiff.ops.library.bounds import Bound
from opdiff.ops.library.families.rounding import WITH_INTEGERS, few_periods, is_derivative
from opdiff.ops.library.table import elementwise, function
from opdiff.ops.record import Function, Op

_ANY, _EXTREME = Values(), Values(edges=thresholds.extremes)
_LOGARITHM = Values(POSITIVE, thresholds.extremes)
_EXPONENT = Values(edges=thresholds.exponential)
_INT32 = ("int32",)


def _exact(name: str, torch: str | None, *operands: Values, **fields: Any) -> Op:
    return elementwise(f"jnp.{name}", torch, *operands, bound=Bound.EXACT, **fields)


def _predicate(name: str, count: int = 1, **fields: Any) -> Op:
    return _exact(name, name, *[_ANY] * count, differentiable=False, **fields)


def _by_format(op: Op, truth: Function) -> Op:
    """For a truth that takes `case`, since the answer depends on the dtype."""
    return replace(op, truth=truth)


def _sinc(x: Array) -> Truth:
    """The nearest integer is taken off before pi comes in, so that the roots are exact."""
    whole = np.rint(x)
    sine = np.sin(np.pi * (x - whole)) * np.where(whole % 2 == 0, 1, -1)
    # At infinity the limit is 0 and the documented formula gives NaN.
    return Truth(np.where(x == 0, 1, sine / (np.pi * x)), undefined=np.isinf(x), signed_zero=False)


def _i0(x: Array) -> Array:
    return np.where(np.isinf(x), np.inf, special.i0(x))


def _angle(z: Array) -> Truth:
    """PyTorch documents 0 for every real number that is not negative, which includes -0."""
    return Truth(np.angle(z), disputed=np.isrealobj(z) & (z == 0))


def _heaviside(x: Array, at_zero: Array) -> Truth:
    """PyTorch's definition has no case for NaN."""
    return Truth(np.heaviside(x, at_zero), disputed=np.isnan(x))


def _clip(x: Array, low: Array, high: Array) -> Truth:
    return Truth(np.minimum(np.maximum(x, low), high), signed_zero=False)


def _limits_apart(x: Array, low: Array, high: Array, case: Case) -> Sequence[Array]:
    """Where all three tie, two kinks cancel in the truth, but each library picks a slope for each."""
    meet = is_derivative(case) & (np.abs(high - low) <= 2 * case.dtype.smallest_normal)
    return x, np.where(meet, -1, low), np.where(meet, 1, high)


def _float_and_exponent(case: Case) -> Sequence[Operand]:
    (dims,) = case.dims
    return [Operand(dims, case.dtype, _EXTREME), Operand(dims, DTYPES["int32"], Values(Domain(-40, 40)))]


def _spacing(x: Array, case: Case) -> Truth:
    """Nothing says which neighbour of -0 is the next one, or how far an infinity is from any."""
    return Truth(np.spacing(case.dtype.narrow(x)), undefined=(x == 0) & np.signbit(x) | np.isinf(x))


def _nan_to_num(x: Array, case: Case) -> Array:
    return np.nan_to_num(x, posinf=case.dtype.largest, neginf=case.dtype.lowest)


def _isclose(x: Array, y: Array, case: Case) -> Truth:
    """The tolerance is itself rounded, so a gap that all but equals it may fall on either side."""
    limit = 1e-8 + 1e-5 * np.abs(y)
    return Truth(np.isclose(x, y), undefined=np.abs(np.abs(x - y) / limit - 1) < 4 * case.dtype.roundoff)


def _power_in_range(x: Array, y: Array, case: Case) -> tuple[Array, Array]:
    if case.dtype.is_integer:
        # A power that overflows, or whose exponent is negative, has no documented value.
        return np.fmod(x, 11), y % 10
    # Differences around a huge exponent meet only integers, and would give a negative base a slope.
    return x, *few_periods(y, case=case)


def _without_lowest(*operands: Array, case: Case) -> list[Array]:
    """The lowest integer has no absolute value in its dtype, and JAX's loop may never end on it."""
    return [np.maximum(one, -case.dtype.largest) for one in operands]


def _product_in_range(*operands: Array) -> list[Array]:
    return [np.fmod(one, 2**15) for one in operands]


OPS = (
    elementwise("jnp.log2", "log2", _LOGARITHM),
    elementwise("jnp.log10", "log10", _LOGARITHM),
    elementwise("jnp.logaddexp", "logaddexp", _EXPONENT, _EXPONENT, bound=Bound.BY_ELEMENT),
    elementwise("jnp.logaddexp2", "logaddexp2", _EXPONENT, _EXPONENT, bound=Bound.BY_ELEMENT),
    elementwise("jnp.hypot", "hypot", *[Values(edges=thresholds.squaring)] * 2),
    elementwise("jnp.deg2rad", "deg2rad", same=["jnp.radians"]),
    elementwise("jnp.rad2deg", "rad2deg", same=["jnp.degrees"]),
    elementwise("jnp.sinc", "sinc", Values(edges=thresholds.halves), truth=_sinc, prepare=few_periods),
    elementwise("jnp.i0", "i0", _EXPONENT, truth=_i0),
    elementwise("jnp.angle", "angle", truth=_angle, dtypes=("complex64", "float32")),
    elementwise("jnp.power", "pow", _ANY, _ANY, prepare=_power_in_range, same=["jnp.pow"], **WITH_INTEGERS),
    function(
        "jnp.ldexp",
        "ldexp",
        operands=_float_and_exponent,
        shapes=("4099",),
        bound=None,
        pointwise=True,
    ),
    _exact("copysign", "copysign", _ANY, _ANY),
    _exact("heaviside", "heaviside", _ANY, _ANY, truth=_heaviside),
    _exact("clip", "clip", _ANY, _ANY, _ANY, truth=_clip, prepare=_limits_apart, same=["torch.clamp"]),
    _by_format(_exact("nan_to_num", "nan_to_num"), _nan_to_num),
    # It is made from nextafter, which has no derivative. NumPy defines it, and has no bfloat16.
    _by_format(
        _exact("spacing", None, _EXTREME, dtypes=("float32", "float16"), differentiable=False), _spacing
    ),
    _by_format(_predicate("isclose", 2), _isclose),
    _predicate("signbit"),
    _predicate("isnan"),
    _predicate("isinf"),
    _predicate("isposinf"),
    _predicate("isneginf"),
    _predicate("logical_not"),
    _predicate("logical_and", 2),
    _predicate("logical_or", 2),
    _predicate("logical_xor", 2),
    _exact("gcd", "gcd", _ANY, _ANY, dtypes=_INT32, prepare=_without_lowest),
    _exact("lcm", "lcm", _ANY, _ANY, dtypes=_INT32, prepare=_product_in_range),
    _exact("bitwise_count", None, dtypes=_INT32, truth=lambda x: Truth(np.bitwise_count(x), dtype="uint8")),
)

_OF_THE_SAME_NAME = (
    *("abs", "add", "cbrt", "ceil", "conj", "exp", "exp2", "expm1", "floor", "imag", "log", "log1p"),
    *("nextafter", "real", "reciprocal", "sign", "sqrt", "square"),
    *("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
)
_INVERSES = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
_RENAMED = {
    "absolute": "abs",
    "fabs": "abs",
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "fmod": "rem",
    "float_power": "pow",
    "maximum": "max",
    "minimum": "min",
    "rint": "round",
    "conjugate": "conj",
    "isfinite": "is_finite",
    "where": "select",
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "invert": "bitwise_not",
    "bitwise_invert": "bitwise_not",
    "left_shift": "shift_left",
    "bitwise_left_shift": "shift_left",
    "right_shift": "shift_right_arithmetic",
    "bitwise_right_shift": "shift_right_arithmetic",
}
SAME_AS = {
    **{f"jnp.{name}": name for name in _OF_THE_SAME_NAME},
    **{f"jnp.{start}{name}": f"a{name}" for name in _INVERSES for start in ("a", "arc")},
    **{f"jnp.{name}": op for name, op in _RENAMED.items()},
}
EXCLUDED = {"jnp.positive": "it returns its argument"}
