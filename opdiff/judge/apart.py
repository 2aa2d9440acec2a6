"""How far two whole arrays are apart, such as a value of a model and its float64 shadow."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opdiff.cases import Array, DType, dtype_of, identical, in_pieces, widen
from opdiff.judge.distance import distance, gaps_between
from opdiff.judge.fault import Scalar, scalar
from opdiff.judge.output import differing

_PAST_FLOAT64 = 2.0**43
"""A value that is this many of its roundings from float64's is so small in float64 that it is noise there."""


def harmful(dtype: DType) -> float:
    """The relative error at which about half of a format's digits are lost."""
    return math.sqrt(dtype.roundoff) / 2


def relative_error(values: Array, reference: Array) -> float:
    """The error by norm, over the elements that are finite in both."""
    gaps, sizes = [0.0], [0.0]
    with np.errstate(all="ignore"):
        for pieces in in_pieces(values, reference):
            ours, theirs = (one if one.dtype.kind in "fc" else one * 1.0 for one in map(widen, pieces))
            if not math.isfinite(gap := float(np.linalg.norm(ours - theirs))):
                finite = np.isfinite(ours) & np.isfinite(theirs)
                gap, theirs = float(np.linalg.norm((ours - theirs)[finite])), theirs[finite]
            gaps.append(gap)
            sizes.append(float(np.linalg.norm(theirs)))
    gap, size = math.hypot(*gaps), math.hypot(*sizes)
    return 0.0 if gap == 0 or math.isinf(size) else gap / size if size else math.inf


def norm_apart(values: Array, reference: Array) -> float:
    """The relative error, which is infinite unless both have the same NaNs and infinities."""
    for pieces in in_pieces(values, reference):
        if not all(np.isfinite(one).all() for one in pieces):
            ours, theirs = (np.where(np.isfinite(one), 0, widen(one)) for one in pieces)
            if not np.array_equal(ours, theirs, equal_nan=True):
                return math.inf
    return relative_error(values, reference)


def is_noise(real: Array, shadow: Array, dtype: DType) -> bool:
    """Whether float64's result is all rounding error too, as where a sum is mathematically zero."""
    return (
        dtype.is_inexact
        and dtype.real.bits < 64
        and relative_error(real, shadow) > dtype.roundoff * _PAST_FLOAT64
    )


def error_of(real: Array, shadow: Array) -> float:
    """The relative error, which is 0 for mere noise. For integers, it is the share that differ."""
    if not dtype_of(real).is_inexact:
        return np.count_nonzero(real != shadow) / max(real.size, 1)
    error = relative_error(real, shadow)
    return 0.0 if error > 1 and is_noise(real, shadow, dtype_of(real)) else error


def gaps(left: Array, right: Array) -> Array:
    """The distance of each pair of elements. It is zero only for equal values or two NaNs."""
    left, right = widen(left), widen(right)
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(left * 1.0 - right), nan=np.inf, posinf=np.inf)
    # Neighbouring 64-bit integers are one float64.
    return np.where(differing(left, right) & (left != right), np.where(sizes == 0, 1, sizes), 0)


def distance_figures(pairs: Iterable[tuple[Array, Array]]) -> dict[str, float]:
    """The columns of distances, over all of these pairs of arrays."""
    pieces = (
        (widen(left), widen(right), dtype_of(left)) for pair in pairs for left, right in in_pieces(*pair)
    )
    with np.errstate(all="ignore"):
        return distance(list(gaps_between(pieces)))


def value_at(array: Array, place: Any) -> Scalar:
    return scalar(widen(array[(*place, ...)])[()])


def all_identical(left: Sequence[Array], right: Sequence[Array]) -> bool:
    return all(identical(*pair) for pair in zip(left, right, strict=True))
