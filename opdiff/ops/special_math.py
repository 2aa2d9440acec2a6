"""Special functions that MPFR lacks, on MPFR scalars and in bounded time.

mpmath has most of them, but takes seconds or gives up at the extreme arguments that random bit patterns
reach. Each function here returns None where its bound on the work would cost accuracy.
"""

import math
from functools import cache
from typing import Any

import gmpy2
import mpmath

_NEGLIGIBLE = 2.0**-110
_BESSEL_ASYMPTOTIC_FROM = 50
_EULER_MACLAURIN_TERMS = 22
_MOST_BETA_STEPS = 1000
LARGEST_SLOW_SHAPE = 1024
"""The incomplete gamma function takes about sqrt(a) steps where x is near a. Up to here that is quick."""


def scaled_bessel_i(order: int, x: Any) -> Any:
    """exp(-|x|) I(x) of order 0 or 1, by DLMF 10.25.2 and 10.40.1."""
    size = abs(x)
    term = total = gmpy2.mpfr(1)
    step = 0
    while abs(term) > _NEGLIGIBLE * total:
        step += 1
        if size < _BESSEL_ASYMPTOTIC_FROM:
            term = term * size * size / (4 * step * (step + order))
        else:
            term = term * ((2 * step - 1) ** 2 - 4 * order) / (8 * step * size)
        total += term
    if size < _BESSEL_ASYMPTOTIC_FROM:
        return total * gmpy2.exp(-size) * (x / 2 if order else 1)
    return total / gmpy2.sqrt(2 * gmpy2.const_pi() * size) * (gmpy2.sign(x) if order else 1)


@cache
def _bernoulli_over_factorial(index: int) -> Any:
    numerator, denominator = mpmath.bernfrac(index)
    return gmpy2.mpq(int(numerator), int(denominator) * math.factorial(index))


def hurwitz_zeta(s: Any, q: Any) -> Any:
    """For finite s > 1 and finite q: positive, or else no integer while s is one."""
    if q < 0:
        below, above = q - gmpy2.floor(q), gmpy2.ceil(q) - q
        sign = -1 if gmpy2.fmod(s, 2) else 1
        return (hurwitz_zeta(s, below) + sign * hurwitz_zeta(s, above)) - sign * hurwitz_zeta(s, 1 - q)
    total = gmpy2.mpfr(0)
    # Terms shrink by exp(-s / q) or so, so whichever end comes first is within some hundred steps.
    while q < s + 2 * _EULER_MACLAURIN_TERMS:
        term = q**-s
        total, q = total + term, q + 1
        if term <= _NEGLIGIBLE * total:
            return total
    tail, rising = q / (s - 1) + 0.5, s / q
    for index in range(2, 2 * _EULER_MACLAURIN_TERMS, 2):
        tail += rising * _bernoulli_over_factorial(index)
        rising *= (s + index - 1) * (s + index) / (q * q)
    return total + tail * q**-s


def is_slow(a: Any, x: Any) -> Any:
    return (a > LARGEST_SLOW_SHAPE) & (x > a / 2) & (x < 2 * a)


def lower_gamma_series(a: Any, x: Any, depth: int) -> tuple[Any, Any]:
    """S and dS/da, where P(a, x) = S x^a exp(-x) / gamma(a + 1). For scalars or arrays (DLMF 8.7.1)."""
    value, slope = 1, 0
    for step in range(depth, 0, -1):
        ratio = x / (a + step)
        value, slope = 1 + ratio * value, ratio * (slope - value / (a + step))
    return value, slope


def upper_gamma_fraction(a: Any, x: Any, depth: int) -> tuple[Any, Any]:
    """F and dF/da, where Q(a, x) = F x^a exp(-x) / gamma(a). For scalars or arrays (DLMF 8.9.2)."""
    gap = x - a
    divisor, slope = gap + (2 * depth + 1), -1
    for step in range(depth, 0, -1):
        quotient = step * (step - a) / divisor
        divisor, slope = gap + (2 * step - 1) - quotient, (step + quotient * slope) / divisor - 1
    return 1 / divisor, -slope / divisor / divisor


def _gamma_depth(a: Any, x: Any) -> int:
    return 400 if x < 4 or a / 2 < x < 2 * a else 120


def _log_gamma(x: Any) -> Any:
    return gmpy2.lgamma(x)[0]


def _extra_bits(*values: Any) -> Any:
    """A context with room for the cancellation that very small or very large parameters cause."""
    spare = max(abs(gmpy2.get_exp(value)) for value in values)
    return gmpy2.context(precision=gmpy2.get_context().precision + spare)


def gamma_density(a: Any, x: Any) -> Any:
    return gmpy2.exp((a - 1) * gmpy2.log(x) - x - _log_gamma(a))


def gamma_tails(a: Any, x: Any) -> tuple[Any, Any] | None:
    """P(a, x) and Q(a, x), for finite and positive operands."""
    if is_slow(a, x):
        return None
    with _extra_bits(min(a, gmpy2.mpfr(1))):
        factor = x * gamma_density(a, x)
        if x <= max(a, 1):
            lower = factor / a * lower_gamma_series(a, x, _gamma_depth(a, x))[0]
            return lower, 1 - lower
        upper = factor * upper_gamma_fraction(a, x, _gamma_depth(a, x))[0]
        return 1 - upper, upper


def gamma_sample_slope(a: Any, x: Any) -> Any:
    """dx/da at a fixed P(a, x), for finite and positive operands."""
    if is_slow(a, x):
        return None
    if x <= max(a, 1):
        value, slope = lower_gamma_series(a, x, _gamma_depth(a, x))
        return -x / a * (value * (gmpy2.log(x) - gmpy2.digamma(a + 1)) + slope)
    value, slope = upper_gamma_fraction(a, x, _gamma_depth(a, x))
    return x * (value * (gmpy2.log(x) - gmpy2.digamma(a)) + slope)


def incomplete_beta(a: Any, b: Any, x: Any) -> Any:
    """I_x(a, b), for finite positive a and b and 0 < x < 1."""
    with _extra_bits(a, b, x):
        if x * (a + b + 2) < a + 1:
            return _lower_beta(a, b, x, _NEGLIGIBLE)
        # The complement is about as small as b, and must keep its own digits.
        upper = _lower_beta(b, a, 1 - x, _NEGLIGIBLE * min(b, 1))
        return None if upper is None else 1 - upper


def _lower_beta(a: Any, b: Any, x: Any, tolerance: Any) -> Any:
    """DLMF 8.17.22, by Lentz's method."""
    log_beta = _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b)
    factor = gmpy2.exp(a * gmpy2.log(x) + b * gmpy2.log1p(-x) - log_beta) / a
    if factor == 0:
        return factor
    numerators, denominators = gmpy2.mpfr(1), 1 / (1 - (a + b) * x / (a + 1))
    fraction = denominators
    for step in range(1, _MOST_BETA_STEPS):
        middle, before = a + 2 * step, fraction
        even = step * (b - step) * x / ((middle - 1) * middle)
        odd = -(a + step) * (a + b + step) * x / (middle * (middle + 1))
        for term in (even, odd):
            numerators, denominators = 1 + term / numerators, 1 / (1 + term * denominators)
            fraction *= numerators * denominators
        if abs(fraction - before) < tolerance * abs(fraction):
            return factor * fraction
    return None
