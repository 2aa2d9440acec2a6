"""Truths of the complex elementwise functions.

NumPy passes sqrt, exp, log and the trigonometric functions to the C library, which follows C Annex G.
Its own products, quotients, `expm1` and `log1p` do not, and are replaced here. Long double keeps
intermediate results from overflowing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gmpy2
import numpy as np

from opdiff.cases import Array
from opdiff.cases.dtypes import join_parts, map_parts
from opdiff.judge import Truth
from opdiff.ops import complex_exact as exact

_LN2 = np.log(np.longdouble(2))
_INFINITY = complex(np.inf, np.nan)


@dataclass(frozen=True)
class ComplexFunction:
    on_arrays: Callable[..., Array | Truth]
    on_regular_scalars: Callable[..., Any]
    """On MPC values that are finite and not zero."""

    def truth(self, *operands: Array, **params: Any) -> Truth:
        answer = self.on_arrays(*operands, **params)
        truth = answer if isinstance(answer, Truth) else Truth(answer)
        value = np.asarray(truth.value)
        return replace(truth, value=value.astype(np.complex128 if np.iscomplexobj(value) else np.float64))

    def exact(self, *scalars: Any, **params: Any) -> Any:
        """Zeros, infinities and NaN have tabulated results, which more precision does not improve."""
        if all(gmpy2.is_finite(one) and one != 0 for one in scalars):
            return self.on_regular_scalars(*scalars, **params)
        value = self.truth(*(np.array([complex(one)]) for one in scalars), **params).value[0]
        return gmpy2.mpc(value.real, value.imag) if np.iscomplexobj(value) else gmpy2.mpfr(value)


def _long(z: Array) -> Array:
    return z.astype(np.clongdouble)


def _scaled(z: Array, factor: Any) -> Array:
    return map_parts(lambda part: part * factor, z)


def _plus(z: Array, real: int) -> Array:
    return join_parts(z.real + real, z.imag)


def _mul(z: Array, w: Array) -> Array:
    """Annex G.5.1: an infinity times an infinity or a nonzero finite number is an infinity."""
    infinite = np.isinf(z) & _is_nonzero(w) | np.isinf(w) & _is_nonzero(z)
    return np.where(infinite, _INFINITY, _long(z) * _long(w))


def _is_nonzero(z: Array) -> Array:
    return np.asarray(np.isinf(z) | np.isfinite(z) & (z != 0))


def _div(z: Array, w: Array) -> Array:
    """Annex G.5.1: infinite over finite and nonzero over zero are infinite; finite over infinite is 0."""
    infinite = np.isinf(z) & np.isfinite(w) | _is_nonzero(z) & (w == 0)
    norm = _long(w).real ** 2 + _long(w).imag ** 2
    quotient = map_parts(lambda part: part / norm, _long(z) * np.conj(_long(w)))
    return np.select([infinite, np.isfinite(z) & np.isinf(w)], [_INFINITY, 0], quotient)


def _of_two(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Truth]:
    """Beside a NaN, Annex G's own sample code recovers infinities that its text does not ask for."""
    return lambda z, w: Truth(value := function(z, w), may_overflow=~np.isfinite(value) & _half_nan(z, w))


def _half_nan(*operands: Array) -> Array:
    return np.asarray(
        np.any([np.isnan(z) & (np.isfinite(z.real) | np.isfinite(z.imag)) for z in operands], axis=0)
    )


def _reciprocal(z: Array) -> Array:
    return _div(np.ones_like(z), z)


def _sign(z: Array) -> Truth:
    size = np.where(z == 0, 1, np.abs(_long(z)))
    return Truth(map_parts(lambda part: part / size, z), undefined=np.isinf(z) & ~np.isnan(z))


def _integer_pow(z: Array, y: int) -> Truth:
    # Through the phase, since a high power overflows even long double.
    size = np.abs(_long(z))
    phase = np.power(_long(_sign(z).value) + (z == 0), y)
    value = _scaled(phase, np.minimum(size**y, np.finfo(np.longdouble).max))
    return Truth(value, undefined=~np.isfinite(z))


def _expm1(z: Array) -> Array:
    plain = _plus(np.exp(z), -1)
    real = np.expm1(z.real) * np.cos(z.imag) - 2 * np.sin(z.imag / 2) ** 2
    return np.where(np.abs(z.real) < 1, join_parts(real, plain.imag), plain)


def _log1p(z: Array) -> Array:
    plain = np.log(_plus(z, 1))
    real = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
    return np.where(np.abs(z) < 0.5, join_parts(real, plain.imag), plain)


def _logistic(z: Array) -> Truth:
    return Truth(_reciprocal(_plus(np.exp(-_long(z)), 1)), undefined=~np.isfinite(z))


def _pow(z: Array, w: Array) -> Truth:
    """Annex G gives no special values for a power, so only the limit 0^w with Re w > 0 is judged."""
    value = np.where(z == 0, 0, np.exp(_long(w) * np.log(_long(z))))
    return Truth(value, undefined=~(np.isfinite(z) & np.isfinite(w)) | (z == 0) & (w.real <= 0))


def _atan2(y: Array, x: Array) -> Truth:
    """No specification says which side of a cut the formula of `complex_exact.atan2` takes."""
    y, x = _long(y), _long(x)
    ahead, behind, square = x + 1j * y, x - 1j * y, x * x + y * y
    excess = 4 * (x.imag * y.real - x.real * y.imag)
    growth = np.log1p(np.abs(excess) / np.minimum(np.abs(ahead), np.abs(behind)) ** 2) / 4
    turn = ahead * np.conj(np.sqrt(square))
    slope = np.arctan(y / x).real
    near_axis = np.where(turn.real > 0, slope, slope - np.copysign(np.pi, slope))
    phase = np.where(np.abs(y) < np.abs(x) / 2, near_axis, np.angle(turn))
    on_cut = (square.imag == 0) & (square.real <= 0) | ((y * np.conj(x)).real == 0) & (turn.real < 0)
    value = join_parts(phase, -np.copysign(growth, excess))
    return Truth(value, undefined=on_cut | ~(np.isfinite(x) & np.isfinite(y)))


ABS = ComplexFunction(np.abs, abs)
SIGN = ComplexFunction(_sign, exact.sign)
MUL = ComplexFunction(_of_two(_mul), gmpy2.mul)
DIV = ComplexFunction(_of_two(_div), exact.div)
SQUARE = ComplexFunction(lambda z: _mul(z, z), lambda z: z * z)
ONE_MINUS_SQUARE = ComplexFunction(lambda z: _mul(_plus(z, 1), _plus(-z, 1)), exact.one_minus_square)
RECIPROCAL = ComplexFunction(_reciprocal, exact.reciprocal)
INTEGER_POW = ComplexFunction(_integer_pow, exact.integer_pow)
POW = ComplexFunction(_pow, exact.power)
SQRT = ComplexFunction(np.sqrt, gmpy2.sqrt)
RSQRT = ComplexFunction(lambda z: _reciprocal(np.sqrt(z)), exact.rsqrt)
EXP = ComplexFunction(np.exp, exact.exp)
EXP2 = ComplexFunction(lambda z: np.exp(_scaled(_long(z), _LN2)), exact.exp2)
EXPM1 = ComplexFunction(_expm1, exact.expm1)
LOGISTIC = ComplexFunction(_logistic, exact.logistic)
LOG = ComplexFunction(np.log, exact.log)
LOG2 = ComplexFunction(lambda z: _scaled(np.log(z), 1 / _LN2), exact.log2)
LOG1P = ComplexFunction(_log1p, exact.log1p)
SIN = ComplexFunction(np.sin, exact.sin)
COS = ComplexFunction(np.cos, exact.cos)
TAN = ComplexFunction(np.tan, exact.tan)
SINH = ComplexFunction(np.sinh, exact.sinh)
COSH = ComplexFunction(np.cosh, exact.cosh)
TANH = ComplexFunction(np.tanh, exact.tanh)
ASIN = ComplexFunction(np.arcsin, exact.asin)
ACOS = ComplexFunction(np.arccos, exact.acos)
ATAN = ComplexFunction(np.arctan, exact.atan)
ASINH = ComplexFunction(np.arcsinh, exact.asinh)
ACOSH = ComplexFunction(np.arccosh, exact.acosh)
ATANH = ComplexFunction(np.arctanh, exact.atanh)
ATAN2 = ComplexFunction(_atan2, exact.atan2)
