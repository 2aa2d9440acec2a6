"""The bounds by norm. The one for each element must pass any luck, but a whole draw cannot be unlucky."""

from collections.abc import Iterator

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge.elements import CODE, PASS, Assessment, undefined_in
from opdiff.judge.fault import Cause
from opdiff.judge.truth import Rule, Truth, accumulator_of, magnitudes, measured_at, partial_sums
from opdiff.settings import Tolerance

_ROUNDINGS = 3
"""What the errors of a draw in 16 bits may come to, relative to its scale."""
_FEWEST = 16
"""Elements, for their errors to average out."""
_CEILING = 0.1
"""In any format and for any number of terms, a draw may not be further than this from its truth."""
_NOISE, _NARROW_NOISE = 32, 4
"""Below this many roundings of the accumulator, or of terms in 16 bits, a result has cancelled to nothing."""


def limits_by_norm(
    assessment: Assessment, values: Array, truth: Truth, dtype: DType, draws: int, tolerance: Tolerance
) -> Array | None:
    """Each element's part of the error that its draw may have, or None if no draw has too much.

    The part is infinite in a draw that passes, and for an element that has failed already.
    """
    if not (dtype.is_inexact and _may_be_too_far(assessment, truth, dtype)):
        return None
    # A format without infinities and NaN saturates.
    wanted = truth.value if dtype.has_nan else np.clip(truth.value, dtype.lowest, dtype.largest)
    counts = _is_open(assessment, dtype) & np.isfinite(values - wanted)
    counts &= np.logical_not(undefined_in(truth, dtype))
    gaps, limits = np.abs(values - wanted), np.full(len(values), np.inf)
    for parts, fewest in _parts(wanted, truth, dtype, tolerance):
        counted = (counts & np.isfinite(parts)).reshape(draws, -1)
        errors, allowed = (np.where(counted, one.reshape(draws, -1), 0) for one in (gaps, parts))
        # Scaled, because the squares of large values overflow.
        top = np.maximum(errors, allowed).max(axis=1, keepdims=True)
        is_too_far = np.linalg.norm(errors / top, axis=1) > np.linalg.norm(allowed / top, axis=1)
        is_held = counted & (is_too_far & (counted.sum(axis=1) >= fewest))[:, None]
        limits = np.fmin(limits, np.where(is_held.reshape(-1), parts, np.inf))
    return limits if np.isfinite(limits).any() else None


def _is_open(assessment: Assessment, dtype: DType) -> Array:
    """The elements that have passed, and those that were flushed in a format of a short range.

    Ordinary results are subnormal there, as in a float16 softmax, so a flush can take a whole draw.
    """
    is_short = dtype.smallest_normal > accumulator_of(dtype).smallest_normal
    return np.asarray((assessment.code == PASS) | ((assessment.code == CODE[Cause.SUBNORMAL]) & is_short))


def _may_be_too_far(assessment: Assessment, truth: Truth, dtype: DType) -> bool:
    """False where the bound for each element already holds a draw to those by norm."""
    if truth.rule is Rule.ELEMENTWISE:
        return dtype.bits < 16 and assessment.ulp.size > 0
    if truth.rule not in (Rule.SUM, Rule.PRODUCT, Rule.COMPOSITE):
        return False
    if dtype.real.bits >= 32:
        return bool(np.fmax.reduce(assessment.ulp, initial=0) * 2 * dtype.roundoff > _CEILING)
    return assessment.ulp.size > 0


def _parts(wanted: Array, truth: Truth, dtype: DType, tolerance: Tolerance) -> Iterator[tuple[Array, int]]:
    """For each bound: every element's part of it, and the fewest elements that it applies to."""
    size, nearest = magnitudes(wanted), np.abs(dtype.round(wanted) - wanted)
    if truth.rule is Rule.ELEMENTWISE:
        # In 8 bits one ULP is bound enough, and only a draw that was flushed can fail here.
        ceiling = _CEILING if dtype.bits < 8 else max(_CEILING, 2 * dtype.roundoff)
        yield np.hypot(ceiling * max(tolerance.for_bits(dtype.bits), 1) * size, nearest), _FEWEST
        return
    partial = partial_sums(truth) if truth.rule is Rule.SUM else 0
    noise = _NOISE * accumulator_of(dtype).roundoff * truth.scale
    if truth.operand_bits:
        noise = noise + _NARROW_NOISE * 2.0**-truth.operand_bits * partial
    if dtype.bits == 16 and truth.rule is not Rule.PRODUCT:
        scale = size + partial if truth.rule is Rule.SUM else truth.scale
        scale = scale if truth.norm_scale is None else truth.norm_scale
        usual = _ROUNDINGS * dtype.roundoff * scale + dtype.smallest_normal
        yield np.broadcast_to(usual, size.shape), _FEWEST
        own = _NARROW_NOISE * partial if truth.rule is Rule.SUM else scale
        noise = noise + dtype.roundoff * own
    underflow = accumulator_of(dtype).smallest_normal + (dtype.smallest if dtype.bits == 16 else 0)
    yield np.hypot(np.maximum(_CEILING * size, noise + underflow), nearest), 1


def hold_to(limits: Array, assessment: Assessment, values: Array, truth: Truth, dtype: DType) -> None:
    """Fail the elements that have passed, but are further from the truth than their limits."""
    failing = np.flatnonzero(_is_open(assessment, dtype) & (np.abs(values - truth.value) > limits))
    spacing = dtype.spacing(measured_at(truth, dtype))[failing]
    assessment.code[failing] = CODE[Cause.ACCURACY]
    assessment.ulp[failing] = np.abs(values - truth.value)[failing] / spacing
    assessment.allowed = np.array(assessment.allowed)  # It may have been one number for all.
    assessment.allowed[failing] = limits[failing] / spacing
