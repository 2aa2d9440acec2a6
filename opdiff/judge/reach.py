"""How tame an input is. Each function gives the rank of a `Reach`."""

from collections.abc import Sequence

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge.fault import Reach

_DATA, _RESULTS = 1e6, 1e20
"""Ordinary inputs are within this factor of 1, and so are their results."""


def of_elements(values: Array, dtype: DType) -> Array:
    if not dtype.is_inexact:
        return np.where(np.abs(values * 1.0) > _DATA, Reach.EXTREME.rank, Reach.ORDINARY.rank)
    ranks = np.zeros(values.shape, int)
    for part in (values.real, values.imag):
        is_special = ~np.isfinite(part) | ((part == 0) & np.signbit(part))
        rank = np.where(is_special, Reach.SPECIAL.rank, _is_extreme(part, dtype, _DATA) * Reach.EXTREME.rank)
        ranks = np.maximum(ranks, rank)
    return ranks


def of_draws(operands: Sequence[Array], dtypes: Sequence[DType], draws: int) -> Array:
    """Any data has a few tiny values, so it takes a tenth of them to make a draw extreme."""
    ranks = np.zeros(draws, int)
    for operand, dtype in zip(operands, dtypes, strict=True):
        if dtype.is_inexact and operand.size:
            sizes = np.abs(operand).reshape(draws, -1)
            is_outside = _is_extreme(sizes, dtype, _DATA)
            is_extreme = (is_outside & (sizes > 1)).any(1) | (is_outside.mean(1) > 0.1)
            rank = np.where(np.isfinite(sizes).all(1), is_extreme * Reach.EXTREME.rank, Reach.SPECIAL.rank)
            ranks = np.maximum(ranks, rank)
    return ranks


def of_results(truths: Array, dtype: DType) -> Array:
    """An input of ordinary size is extreme if its result is near overflow or underflow."""
    is_extreme = dtype.is_inexact and _is_extreme(np.abs(truths), dtype, _RESULTS) & np.isfinite(truths)
    return np.broadcast_to(is_extreme * Reach.EXTREME.rank, truths.shape)


def _is_extreme(values: Array, dtype: DType, factor: float) -> Array:
    sizes, real = np.abs(values), dtype.real
    return np.asarray(
        (sizes > min(factor, real.largest / 2))
        | ((sizes < max(1 / factor, real.smallest_normal)) & (sizes > 0))
    )
