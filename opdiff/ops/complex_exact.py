"""Complex functions of finite, nonzero MPC scalars, from real MPFR functions.

MPC rounds each part correctly, which takes it seconds when the parts are far apart in size. Errors are
measured by norm, so formulas without cancellation are enough. The inverse functions are Kahan's.
"""

from collections.abc import Callable
from typing import Any

import gmpy2
from gmpy2 import mpc, mpfr

Scalar = Any
# e^4096 overflows float64 even times its least value, and is far from MPFR's own limits.
_SATURATED = 4096


def _limited(x: Scalar) -> Scalar:
    return x if abs(x) < _SATURATED else gmpy2.copy_sign(mpfr(_SATURATED), x)


def _times_i(z: Scalar) -> Scalar:
    return mpc(-z.imag, z.real)


def _over_i(z: Scalar) -> Scalar:
    return mpc(z.imag, -z.real)


def _plus(z: Scalar, real: int) -> Scalar:
    """Adding a complex number would turn an imaginary -0 into +0."""
    return mpc(z.real + real, z.imag)


def _rotated(function: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda z: _over_i(function(_times_i(z)))


def _with_bits_for(z: Scalar) -> Any:
    """A phase that is proportional to z needs as many more bits as z has before the point."""
    return gmpy2.context(precision=gmpy2.get_context().precision + max(gmpy2.get_exp(abs(z)), 0))


def div(z: Scalar, w: Scalar) -> Scalar:
    product, norm = z * w.conjugate(), w.real**2 + w.imag**2
    return mpc(product.real / norm, product.imag / norm)


def reciprocal(z: Scalar) -> Scalar:
    return div(mpc(1), z)


def sign(z: Scalar) -> Scalar:
    return mpc(z.real / abs(z), z.imag / abs(z))


def integer_pow(z: Scalar, y: int) -> Scalar:
    power = mpc(1)
    for _ in range(abs(y)):
        power *= z
    return power if y >= 0 else reciprocal(power)


def one_minus_square(z: Scalar) -> Scalar:
    return _plus(z, 1) * _plus(-z, 1)


def rsqrt(z: Scalar) -> Scalar:
    return reciprocal(gmpy2.sqrt(z))


def exp(z: Scalar) -> Scalar:
    size, (sine, cosine) = gmpy2.exp(_limited(z.real)), gmpy2.sin_cos(z.imag)
    return mpc(size * cosine, size * sine)


def exp2(z: Scalar) -> Scalar:
    with _with_bits_for(z):
        return exp(z * gmpy2.const_log2())


def expm1(z: Scalar) -> Scalar:
    real = gmpy2.expm1(_limited(z.real)) * gmpy2.cos(z.imag) - 2 * gmpy2.sin(z.imag / 2) ** 2
    return mpc(real, exp(z).imag)


def logistic(z: Scalar) -> Scalar:
    return reciprocal(_plus(exp(-z), 1))


def log(z: Scalar) -> Scalar:
    small, large = sorted([abs(z.real), abs(z.imag)])
    near_one = 0.5 < large < 2
    real = gmpy2.log1p((large - 1) * (large + 1) + small**2) / 2 if near_one else gmpy2.log(abs(z))
    return mpc(real, gmpy2.atan2(z.imag, z.real))


def log2(z: Scalar) -> Scalar:
    return log(z) / gmpy2.const_log2()


def log1p(z: Scalar) -> Scalar:
    shifted = log(_plus(z, 1))
    if abs(z) > 0.5:
        return shifted
    return mpc(gmpy2.log1p(z.real * (2 + z.real) + z.imag**2) / 2, shifted.imag)


def power(z: Scalar, w: Scalar) -> Scalar:
    with _with_bits_for(w):
        return exp(w * log(z))


def sinh(z: Scalar) -> Scalar:
    x = _limited(z.real)
    return mpc(gmpy2.sinh(x) * gmpy2.cos(z.imag), gmpy2.cosh(x) * gmpy2.sin(z.imag))


def cosh(z: Scalar) -> Scalar:
    x = _limited(z.real)
    return mpc(gmpy2.cosh(x) * gmpy2.cos(z.imag), gmpy2.sinh(x) * gmpy2.sin(z.imag))


def tanh(z: Scalar) -> Scalar:
    x, (sine, cosine) = _limited(z.real), gmpy2.sin_cos(z.imag)
    norm = gmpy2.sinh(x) ** 2 + cosine**2
    return mpc(gmpy2.sinh(2 * x) / 2 / norm, sine * cosine / norm)


def cos(z: Scalar) -> Scalar:
    return cosh(_times_i(z))


def asin(z: Scalar) -> Scalar:
    below, above = gmpy2.sqrt(_plus(-z, 1)), gmpy2.sqrt(_plus(z, 1))
    return mpc(gmpy2.atan2(z.real, (below * above).real), gmpy2.asinh((below.conjugate() * above).imag))


def acos(z: Scalar) -> Scalar:
    below, above = gmpy2.sqrt(_plus(-z, 1)), gmpy2.sqrt(_plus(z, 1))
    return mpc(2 * gmpy2.atan2(below.real, above.real), gmpy2.asinh((above.conjugate() * below).imag))


def acosh(z: Scalar) -> Scalar:
    return _over_i(acos(z)) if gmpy2.is_signed(z.imag) else _times_i(acos(z))


def atanh(z: Scalar) -> Scalar:
    x, y = abs(z.real), z.imag
    real = gmpy2.log1p(4 * x / ((1 - x) ** 2 + y**2)) / 4
    return mpc(gmpy2.copy_sign(real, z.real), gmpy2.atan2(2 * y, (1 - x) * (1 + x) - y**2) / 2)


sin, tan, asinh, atan = map(_rotated, (sinh, tanh, asin, atanh))


def atan2(y: Scalar, x: Scalar) -> Scalar:
    """-i log((x + iy) / sqrt(x^2 + y^2)), with the logarithm's two parts taken apart."""
    ahead, behind = x + _times_i(y), x - _times_i(y)
    # These are (x + iy)(x - iy) and |x + iy|^2 - |x - iy|^2, without losing the smaller operand.
    root, excess = gmpy2.sqrt(x * x + y * y), 4 * (x.imag * y.real - x.real * y.imag)
    growth = gmpy2.log1p(abs(excess) / min(gmpy2.norm(ahead), gmpy2.norm(behind))) / 4
    phase = gmpy2.phase(ahead * root.conjugate())
    if abs(y) < abs(x) / 2:
        # The phase is near 0 or pi, and a small y, which decides its sign, was lost beside x.
        slope = atan(div(y, x)).real
        phase = slope if abs(phase) < 1 else slope - gmpy2.copy_sign(gmpy2.const_pi(), slope)
    return mpc(phase, -gmpy2.copy_sign(growth, excess))
