"""The bound by norm. In 16 bits the one for each element is tens of percent, as it must pass any luck."""

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge.elements import CODE, PASS, Assessment
from opdiff.judge.fault import Cause
from opdiff.judge.truth import NORM_ROUNDINGS, Rule, Truth, measured_at

_FEWEST = 16
"""Elements, for their errors to average out."""


def hold_to_norm(assessment: Assessment, values: Array, truth: Truth, dtype: DType, draws: int) -> None:
    """In a draw whose errors are too large together, it fails the elements that have more than their part."""
    scale = truth.scale if truth.norm_scale is None and truth.rule is Rule.COMPOSITE else truth.norm_scale
    if scale is None or dtype.bits != 16 or len(values) < _FEWEST * draws:
        return
    parts = NORM_ROUNDINGS * dtype.roundoff * np.broadcast_to(scale, values.shape) + dtype.smallest_normal
    counts = (assessment.code == PASS) & np.isfinite(assessment.ulp) & np.isfinite(values * parts)
    gaps = np.where(counts, np.abs(values - truth.value), 0)
    error, bound = (
        np.linalg.norm(np.where(counts, one, 0).reshape(draws, -1), axis=1) for one in (gaps, parts)
    )
    is_too_far = (error > bound) & (counts.reshape(draws, -1).sum(1) >= _FEWEST)
    failing = np.flatnonzero(np.repeat(is_too_far, len(values) // draws) & (gaps > parts))
    assessment.code[failing] = CODE[Cause.ACCURACY]
    assessment.allowed[failing] = (parts / dtype.spacing(measured_at(truth, dtype)))[failing]
