"""StableHLO's maximum and minimum: IEEE 754's for floats, and lexicographic for complex numbers."""

import numpy as np

from opdiff.cases import Array
from opdiff.judge import Truth


def maximum(x: Array, y: Array) -> Array:
    """NaN wins, and +0 is above -0."""
    return np.where(np.isnan(x) | _above(x, y), x, y)


def minimum(x: Array, y: Array) -> Array:
    return np.where(np.isnan(x) | _above(y, x), x, y)


def _above(x: Array, y: Array) -> Array:
    if np.iscomplexobj(x):
        return np.asarray((x.real > y.real) | (x.real == y.real) & (x.imag > y.imag))
    return np.asarray((x > y) | (x == y) & np.signbit(y))


def chosen(value: Array, *operands: Array) -> Truth:
    """The truth of a choice by order. The lexicographic order places neither NaN nor the two zeros."""
    if not np.iscomplexobj(value):
        return Truth(value)
    return Truth(value, undefined=np.any(np.isnan(operands), axis=0), signed_zero=False)
