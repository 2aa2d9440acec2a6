"""Arithmetic."""

import operator
from functools import partial
from typing import Any

import gmpy2
import numpy as np
from jax import lax

from opdiff.cases import POSITIVE, Array, Case, DType, Values
from opdiff.cases.dtypes import EVERY_DTYPE, INEXACT, NUMBERS, REALS, SIGNED, Kind
from opdiff.judge import Rule, Truth
from opdiff.ops import complex_truth as on_complex
from opdiff.ops import pointwise, thresholds
from opdiff.ops.extrema import chosen, maximum, minimum
from opdiff.ops.pointwise import WITH_COMPLEX, secondary
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import UNARY, Shapes

unary = partial(pointwise.unary, category="basic")
binary = partial(pointwise.binary, category="basic")

_EXTREME = Values(edges=thresholds.extremes)
_DIVISION_TRAPS = {
    "zero_divisor": lambda dtype: (5, 0) if dtype.is_integer else None,
    "overflowing_quotient": lambda dtype: (dtype.lowest, -1) if dtype.kind is Kind.INT else None,
}


def _rounded(name: str, truth: Function, **fields: Any) -> Op:
    fields = {"torch": name, "exact": name, "dtypes": NUMBERS, "left": _EXTREME, "right": _EXTREME, **fields}
    return binary(name, getattr(lax, name), truth=truth, rule=Rule.ROUNDED, **fields)


def _traps(x: Array, y: Array, dtype: DType) -> Array:
    return np.asarray((y == 0) | (x == dtype.lowest) & (y == -1))


def _without_traps(x: Array, y: Array, case: Case) -> tuple[Array, Array]:
    if not case.dtype.is_integer:
        return x, y
    y = np.where(y == 0, 3, y)
    rank = max(x.ndim, y.ndim)
    aligned_x, aligned_y = (np.expand_dims(one, tuple(range(1, 1 + rank - one.ndim))) for one in (x, y))
    # A dividend that is broadcast changes if any of its divisors traps.
    spread = tuple(axis for axis, length in enumerate(aligned_x.shape) if length == 1)
    trapped = _traps(aligned_x, aligned_y, case.dtype).any(spread, keepdims=True)
    return np.where(trapped.reshape(x.shape), x + 1, x), y


def _div(x: Array, y: Array, case: Case) -> Truth:
    if not case.dtype.is_integer:
        return Truth(x / y)
    return Truth((x - np.fmod(x, y)) // y, undefined=_traps(x, y, case.dtype))


def _rem(x: Array, y: Array, case: Case) -> Truth:
    return Truth(np.fmod(x, y), undefined=case.dtype.is_integer and _traps(x, y, case.dtype))


def _torch_div(torch: Any, x: Any, y: Any, case: Case) -> Any:
    return torch.div(x, y, rounding_mode="trunc" if case.dtype.is_integer else None)


def _nextafter(x: Array, toward: Array, case: Case) -> Array:
    dtype, size = case.dtype, np.abs(x)
    inward = np.where(np.isinf(x), dtype.largest, size - dtype.spacing(np.nextafter(size, 0)))
    stepped = np.copysign(np.where((toward > x) == (x > 0), size + dtype.spacing(size), inward), x)
    return np.select(
        [np.isnan(x) | np.isnan(toward), x == toward, x == 0],
        [np.nan, toward, np.copysign(dtype.smallest, toward)],
        stepped,
    )


def _sign(x: Array) -> Truth:
    return Truth(np.where(x == 0, x, np.sign(x)), rule=Rule.EXACT)


def _exact_choice(pick: Function) -> Function:
    """In the order of `maximum`: a NaN wins, and -0 is below +0."""

    def place(value: Any) -> tuple[Any, ...]:
        return value.real, value.imag, not gmpy2.is_signed(value.real)

    return lambda x, y: next((one for one in (x, y) if gmpy2.is_nan(one)), pick(x, y, key=place))


def _power(name: str, y: int, dtypes: tuple[str, ...] = NUMBERS) -> Variant:
    return secondary(Variant(name, {"y": y}, shapes=Shapes(UNARY.quick)), dtypes)


def _squaring(dtype: DType) -> list[float]:
    return thresholds.squaring(dtype) if dtype.is_inexact else thresholds.extremes(dtype)


OPS = (
    _rounded("add", np.add),
    _rounded("sub", np.subtract),
    _rounded("mul", np.multiply, on_complex=on_complex.MUL),
    _rounded(
        "div",
        _div,
        torch=_torch_div,
        on_complex=on_complex.DIV,
        prepare=_without_traps,
        traps=_DIVISION_TRAPS,
    ),
    binary(
        "rem",
        lax.rem,
        torch="fmod",
        truth=_rem,
        exact="fmod",
        rule=Rule.EXACT,
        dtypes=REALS,
        prepare=_without_traps,
        traps=_DIVISION_TRAPS,
    ),
    binary(
        "pow",
        lax.pow,
        torch="pow",
        truth=np.power,
        exact=operator.pow,
        on_complex=on_complex.POW,
        left=Values(POSITIVE),
        right=Values(edges=(0.5, -0.5, 2, -2, 3)),
    ),
    unary(
        "integer_pow",
        lax.integer_pow,
        torch=lambda torch, x, y: torch.pow(x, y),
        truth=lambda x, y: np.power(x, y),
        # gmpy2 drops the sign of a zero that is raised to a Python int.
        exact=lambda x, y: x ** gmpy2.mpfr(y),
        on_complex=on_complex.INTEGER_POW,
        dtypes=NUMBERS,
        edges=_squaring,
        variants=(
            Variant(params={"y": 3}),
            _power("zeroth", 0),
            _power("second", 2),
            _power("seventh", 7),
            _power("minus_first", -1, INEXACT),
            _power("minus_second", -2, INEXACT),
            _power("minus_fifth", -5, INEXACT),
        ),
    ),
    binary(
        "max",
        lax.max,
        torch="maximum",
        truth=lambda x, y: chosen(maximum(x, y), x, y),
        exact=_exact_choice(max),
        rule=Rule.EXACT,
        dtypes=EVERY_DTYPE,
    ),
    binary(
        "min",
        lax.min,
        torch="minimum",
        truth=lambda x, y: chosen(minimum(x, y), x, y),
        exact=_exact_choice(min),
        rule=Rule.EXACT,
        dtypes=EVERY_DTYPE,
    ),
    binary("nextafter", lax.nextafter, torch="nextafter", truth=_nextafter, rule=Rule.EXACT, left=_EXTREME),
    unary(
        "neg", lax.neg, torch="neg", truth=np.negative, exact=operator.neg, rule=Rule.EXACT, dtypes=NUMBERS
    ),
    unary(
        "abs",
        lax.abs,
        torch="abs",
        truth=lambda x: Truth(np.abs(x), rule=Rule.EXACT),
        exact=abs,
        on_complex=on_complex.ABS,
        dtypes=INEXACT + tuple(name for name in SIGNED if name != "int4"),
        main_dtypes=WITH_COMPLEX,
        edges=_squaring,
    ),
    unary(
        "reciprocal",
        lax.reciprocal,
        torch="reciprocal",
        truth=np.reciprocal,
        exact=lambda x: 1 / x,
        on_complex=on_complex.RECIPROCAL,
        rule=Rule.ROUNDED,
        edges=thresholds.extremes,
    ),
    unary(
        "square",
        lax.square,
        torch="square",
        truth=np.square,
        exact="square",
        on_complex=on_complex.SQUARE,
        rule=Rule.ROUNDED,
        dtypes=NUMBERS,
        edges=_squaring,
    ),
    unary(
        "one_minus_square",
        getattr(lax, "one_minus_square", None),
        in_grid=False,
        torch=lambda torch, x: (1 + x) * (1 - x),
        truth=lambda x: (1 + x) * (1 - x),
        exact=lambda x: (1 + x) * (1 - x),
        on_complex=on_complex.ONE_MINUS_SQUARE,
        dtypes=NUMBERS,
        edges=_squaring,
    ),
    unary(
        "sign",
        lax.sign,
        torch="sgn",
        truth=_sign,
        exact=lambda x: gmpy2.sign(x) if gmpy2.is_regular(x) or gmpy2.is_infinite(x) else x,
        on_complex=on_complex.SIGN,
        monotonic=True,
        dtypes=NUMBERS,
    ),
)
