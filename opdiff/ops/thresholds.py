"""Edges that depend on the format: where a function, or the obvious formula for it, changes its regime."""

import math
from collections.abc import Callable, Iterable

from opdiff.cases import DType
from opdiff.cases.stream import LN2, portable_log

EdgesOf = Callable[[DType], Iterable[float]]


def _both_signs(sizes: Iterable[float]) -> list[float]:
    return [sign * size for size in sizes for sign in (1, -1)]


def _logarithms(dtype: DType) -> list[float]:
    limits = (dtype.largest, dtype.smallest_normal, dtype.smallest, dtype.roundoff)
    return [float(portable_log(limit)) for limit in limits]


def exponential(dtype: DType) -> list[float]:
    """Where e^x overflows, turns subnormal, vanishes, and vanishes beside 1."""
    return _logarithms(dtype)


def binary_exponential(dtype: DType) -> list[float]:
    return [edge / LN2 for edge in _logarithms(dtype)]


def hyperbolic(dtype: DType) -> list[float]:
    """Where e^|x| overflows, and where half of it does."""
    overflow = _logarithms(dtype)[0]
    return _both_signs([overflow, overflow + LN2])


def sigmoid(dtype: DType) -> list[float]:
    """Where a quotient of e^x or e^2x saturates, and where its terms overflow."""
    overflow, _, _, negligible = _logarithms(dtype)
    return _both_signs([negligible, (negligible - LN2) / 2, overflow, overflow / 2])


def gaussian(dtype: DType) -> list[float]:
    """Where the tail e^(-x^2) / (x sqrt(pi)) vanishes beside 1, turns subnormal and vanishes."""
    squares = [-edge for edge in _logarithms(dtype)[1:] if edge < -1]
    return _both_signs(math.sqrt(square - float(portable_log(math.pi * square)) / 2) for square in squares)


def squaring(dtype: DType) -> list[float]:
    """Where x^2 overflows, turns subnormal, and loses or is lost beside 1."""
    limits = (dtype.largest, dtype.smallest_normal, dtype.roundoff, 1 / dtype.roundoff)
    return _both_signs(map(math.sqrt, limits))


def extremes(dtype: DType) -> list[float]:
    """The ends of the normal range, and where 1 / x leaves it."""
    if not dtype.is_inexact:
        return [dtype.lowest, dtype.largest]
    return _both_signs([dtype.largest, dtype.smallest_normal, 1 / dtype.smallest_normal])


def quarter_turns(dtype: DType) -> list[float]:
    """Roots and poles of the circular functions, from the first to those that need a long reduction."""
    return [count * math.pi / 2 for count in (1, -1, 2, -2, 3, 4, 29, 226, 2**12 + 1, 2**20)]


def halves(dtype: DType) -> list[float]:
    """Ties of rounding, up to where every value is an integer and past the machine's integers."""
    last = 2.0 ** (dtype.precision - 1)
    return _both_signs([0.5, 1.5, 2.0, 2.5, last, 2 * last, 2.0**31, 2.0**63])


def together(*parts: EdgesOf) -> EdgesOf:
    return lambda dtype: [edge for part in parts for edge in part(dtype)]
