"""The truth of combining elements, whichever elements an op combines.

A *fold* applies a NumPy ufunc in the op's pattern: along axes, as a running result, or into scattered
places. The same fold then gives the value, the number of terms and the sum of their sizes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdiff.cases import Array, DType, Factors, Items, Terms
from opdiff.cases.dtypes import COMPLEX, EVERY_DTYPE, INTEGERS, SIGNED_FLOATS
from opdiff.judge import Rule, Truth, magnitudes

Fold = Callable[[np.ufunc, Array], Array]

SUMMABLE = SIGNED_FLOATS + COMPLEX + INTEGERS
ORDERED = tuple(name for name in EVERY_DTYPE if name not in COMPLEX)
# One dtype for each way in which kernels compute: natively, through float32, and in integers.
KERNEL_DTYPES = ("float32", "bfloat16", "int32")


def along(axes: int | tuple[int, ...]) -> Fold:
    return lambda ufunc, x: ufunc.reduce(x, axis=axes)


def running(axis: int, reverse: bool) -> Fold:
    if reverse:
        return lambda ufunc, x: np.flip(ufunc.accumulate(np.flip(x, axis), axis), axis)
    return lambda ufunc, x: ufunc.accumulate(x, axis)


def total(fold: Fold, x: Array) -> Truth:
    terms, sizes = fold(np.add, np.ones(x.shape)), magnitudes(x)
    norm = np.sqrt(fold(np.add, np.square(sizes * 1.0)))
    return Truth(fold(np.add, x), fold(np.add, sizes), terms, rule=Rule.SUM, term_norm=norm)


def product(fold: Fold, x: Array) -> Truth:
    return Truth(fold(np.multiply, x), terms=fold(np.add, np.ones(x.shape)), rule=Rule.PRODUCT)


def greatest(fold: Fold, x: Array) -> Truth:
    return _extreme(fold, x, np.maximum, np.logical_and)


def least(fold: Fold, x: Array) -> Truth:
    return _extreme(fold, x, np.minimum, np.logical_or)


def _extreme(fold: Fold, x: Array, pick: np.ufunc, is_negative: np.ufunc) -> Truth:
    """IEEE 754's maximum and minimum: a NaN wins, and -0 is below +0."""
    value = fold(pick, x)
    if np.iscomplexobj(x):
        # StableHLO orders complex numbers lexicographically, and says nothing of NaN or signed zeros.
        return Truth(value, undefined=fold(np.logical_or, np.isnan(x)), signed_zero=False, rule=Rule.EXACT)
    if x.dtype.kind == "f":
        value = np.copysign(value, np.where(fold(is_negative, np.signbit(x)), -1, 1))
    return Truth(value, rule=Rule.EXACT)


TRUTHS = {"add": total, "mul": product, "max": greatest, "min": least}
SOURCES = {"add": Terms(), "mul": Factors(), "max": Items(), "min": Items()}
RULES = {"add": Rule.SUM, "mul": Rule.PRODUCT, "max": Rule.EXACT, "min": Rule.EXACT}
TAKES = {"add": SUMMABLE, "mul": SUMMABLE, "max": EVERY_DTYPE, "min": EVERY_DTYPE}


def identity(reducer: str, dtype: DType) -> Any:
    """The value that `reducer` ignores, as a scalar of the format."""
    infinite = dtype.is_inexact and np.isinf(dtype.overflow)
    low, high = (-np.inf, np.inf) if infinite else (dtype.lowest, dtype.largest)
    return np.array({"add": 0, "mul": 1, "max": low, "min": high}[reducer], dtype.numpy)
