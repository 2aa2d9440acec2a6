"""One side's elements against one truth: the error of each, and its cause if it fails."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opdiff.cases import Array, DType
from opdiff.cases.dtypes import join_parts
from opdiff.judge.fault import Cause
from opdiff.judge.truth import (
    Rule,
    Truth,
    accumulator_of,
    allowed_ulp,
    magnitudes,
    measured_at,
    scale_of_few_terms,
)
from opdiff.settings import Tolerance

PASS = 0
CODE = {cause: code for code, cause in enumerate(Cause, start=1)}
CAUSE = {code: cause for cause, code in CODE.items()}


@dataclass
class Assessment:
    code: Array
    """`PASS`, or the code of a cause."""
    ulp: Array
    """NaN where the error has no size: the result is undefined, or only one of the two is finite."""
    allowed: Array
    """Read-only where the rule allows every element the same."""

    def put(self, index: Array, other: "Assessment") -> None:
        self.code[index], self.ulp[index] = other.code, other.ulp
        if self.allowed.flags.writeable:
            self.allowed[index] = other.allowed


def undefined_in(truth: Truth, dtype: DType) -> Any:
    """Where the op declares no answer, or the format cannot hold the answer in any way."""
    undefined = truth.undefined
    if dtype.is_inexact and not dtype.has_nan:
        undefined = undefined | np.isnan(truth.value)
    if dtype.is_inexact and not dtype.has_zero:
        undefined = undefined | (truth.value < 2 * dtype.smallest)
    return undefined


def assess(result: Array, truth: Truth, dtype: DType, tolerance: Tolerance) -> Assessment:
    """Judge a widened vector against a flat truth whose rule is set."""
    if not dtype.is_inexact:
        assessment = _assess_discrete(result, dtype.round(truth.value))
    elif dtype.is_complex:
        assessment = _assess_complex(result, truth, dtype, tolerance)
    else:
        assessment = _assess_real(result, truth, dtype, tolerance)
    undefined = undefined_in(truth, dtype)
    if np.any(undefined):
        undefined = np.broadcast_to(undefined, result.shape)
        assessment.code[undefined], assessment.ulp[undefined] = PASS, np.nan
    return assessment


def _assess_discrete(result: Array, expected: Array) -> Assessment:
    assessment = Assessment(
        np.zeros(result.shape, np.uint8), np.zeros(result.shape), np.broadcast_to(0.0, result.shape)
    )
    wrong = np.flatnonzero(result != expected)
    # Subtracting first keeps the last bits of 64-bit integers.
    high, low = (pick(result[wrong], expected[wrong]).astype(np.uint64) for pick in (np.maximum, np.minimum))
    assessment.code[wrong], assessment.ulp[wrong] = CODE[Cause.VALUE], high - low
    return assessment


def _measure(result: Array, truth: Truth, dtype: DType, tolerance: Tolerance) -> Assessment:
    size = measured_at(truth, dtype)
    spacing = dtype.spacing(size)
    gap = result - truth.value
    if dtype.is_complex:
        ulp = np.hypot(gap.real / spacing - np.real(truth.offset), gap.imag / spacing - np.imag(truth.offset))
    elif np.any(truth.offset):
        # A truth just under a power of two has half the spacing of the `value` that it rounds to.
        power_of_two = (np.abs(np.frexp(size)[0]) == 0.5) & (np.abs(size) > dtype.smallest_normal)
        just_under = power_of_two & (truth.offset * np.sign(size) < 0) & (np.abs(size) <= dtype.largest)
        ulp = np.abs(gap / spacing - truth.offset) * np.where(just_under, 2, 1)
    else:
        ulp = np.abs(np.divide(gap, spacing, out=gap), out=gap)
    allowed = allowed_ulp(truth, dtype, spacing, tolerance)
    allowed = allowed if np.ndim(allowed) else np.broadcast_to(allowed, result.shape)
    return Assessment(np.zeros(result.shape, np.uint8), np.asarray(ulp, np.float64), allowed)


def nearest_to(truth: Truth, dtype: DType) -> Array:
    """The truth, correctly rounded."""
    if not (dtype.is_inexact and np.any(truth.offset)):
        return dtype.round(truth.value)
    if dtype.is_complex:
        return join_parts(*(nearest_to(truth.part(part), dtype.real) for part in (np.real, np.imag)))
    value = np.asarray(truth.value, np.float64)
    if dtype.bits == 64:
        # `value` is already the nearest float64, unless the truth lies past the largest one.
        past = (np.abs(value) == dtype.largest) & (truth.offset * np.sign(value) >= 0.5)
        return np.where(past, np.copysign(np.inf, value), value)
    # Rounding to odd first keeps a truth that lies just beside a tie from being taken for the tie.
    even = (value.view(np.uint64) % 2 == 0) & (truth.offset != 0) & (value != 0)
    return dtype.round(np.where(even, np.nextafter(value, np.copysign(np.inf, truth.offset)), value))


def _overflow_is_fair(truth: Truth, allowed: Array, dtype: DType) -> Array:
    """Whether a result within tolerance of a real truth would round past the largest value."""
    size = np.abs(truth.value)
    beyond = (size - dtype.largest) / dtype.spacing(size) + truth.offset * np.sign(truth.value)
    return np.asarray(np.isinf(size) | (beyond + allowed > 1))


def _any_order_overflows(truth: Truth, dtype: DType) -> Any:
    if truth.rule is Rule.SUM:
        is_too_large = truth.scale > accumulator_of(dtype).largest
        if dtype.real.bits < 32:
            is_too_large = is_too_large | (
                np.fmax(scale_of_few_terms(truth), magnitudes(truth.value)) > dtype.largest
            )
        return truth.may_overflow | is_too_large
    return truth.may_overflow


def _assess_real(result: Array, truth: Truth, dtype: DType, tolerance: Tolerance) -> Assessment:
    assessment = _measure(result, truth, dtype, tolerance)
    # Nearly all elements are plainly fine. Only the rest pay for the special cases.
    doubtful = assessment.ulp != 0 if truth.rule is Rule.EXACT else ~(assessment.ulp < assessment.allowed)
    doubtful |= (result == 0) & (np.signbit(result) != np.signbit(truth.value))
    if truth.bounds:
        doubtful |= (result < truth.bounds[0]) | (result > truth.bounds[1])
    index = np.flatnonzero(doubtful)
    if index.size:
        ulp, allowed = assessment.ulp[index], assessment.allowed[index]
        assessment.put(index, _classify_real(result[index], truth.take(index), ulp, allowed, dtype))
    return assessment


def _classify_real(result: Array, truth: Truth, ulp: Array, allowed: Array, dtype: DType) -> Assessment:
    assert truth.rule is not None
    value = truth.value
    nearest = nearest_to(truth, dtype)
    overflowed = np.copysign(dtype.overflow, value)
    fair_overflow = is_same(result, overflowed) & _overflow_is_fair(truth, allowed, dtype)
    at_limit = ~(np.abs(result) < dtype.largest) | (not dtype.has_nan)
    excused = _any_order_overflows(truth, dtype) & at_limit & ~np.isnan(value)
    within = (ulp <= allowed) & np.isfinite(result) & (truth.rule is not Rule.ROUNDED)
    is_nearest = is_same(result, nearest)
    right = is_nearest | within | fair_overflow | excused

    wrong_zero = (result == 0) & (nearest == 0) & (np.signbit(result) != np.signbit(nearest))
    wrong_zero &= truth.signed_zero & (dtype.has_negative_zero and not truth.rule.accumulates)
    low, high = truth.bounds or (-np.inf, np.inf)
    outside = ((result < low) | (result > high)) & ~is_nearest
    code = np.select(
        [
            right & wrong_zero,
            right & outside,
            right,
            np.isnan(result) | np.isnan(nearest),
            np.isinf(result) | np.isinf(nearest),
        ],
        [CODE[Cause.ZERO_SIGN], CODE[Cause.RANGE], PASS, CODE[Cause.NAN], CODE[Cause.INF]],
        CODE[Cause.VALUE if truth.rule is Rule.EXACT else Cause.ACCURACY],
    )
    in_range = np.isfinite(result) & np.isfinite(nearest) & ~(fair_overflow & ~within)
    ulp = np.where(in_range & ~excused, ulp, np.where(is_nearest, 0.0, np.nan))
    return Assessment(code.astype(np.uint8), ulp, allowed)


def is_same(left: Array, right: Array) -> Array:
    return np.asarray((left == right) | (np.isnan(left) & np.isnan(right)))


def _assess_complex(result: Array, truth: Truth, dtype: DType, tolerance: Tolerance) -> Assessment:
    if truth.rule in (Rule.EXACT, Rule.ROUNDED):
        real, imag = (
            _assess_real(part(result), truth.part(part), dtype.real, tolerance) for part in (np.real, np.imag)
        )
        code = np.where(real.code != PASS, real.code, imag.code)
        return Assessment(code, np.maximum(real.ulp, imag.ulp), real.allowed)

    assert truth.rule is not None
    value = truth.value
    assessment = _measure(result, truth, dtype, tolerance)
    nearest = nearest_to(truth, dtype)
    # C Annex G: a value with one infinite part is an infinity, whatever its other part is.
    infinite, should_be_infinite = np.isinf(result), np.isinf(nearest)
    nan, should_be_nan = np.isnan(result) & ~infinite, np.isnan(nearest) & ~should_be_infinite
    within = (assessment.ulp <= assessment.allowed) & np.isfinite(result)
    near_limit = [
        _overflow_is_fair(truth.part(part), assessment.allowed, dtype) for part in (np.real, np.imag)
    ]
    fair_overflow = infinite & (near_limit[0] | near_limit[1]) & ~should_be_nan
    same_kind = (nan & should_be_nan) | (infinite & should_be_infinite)
    # Which of inf and NaN a sum of complex products gives depends on how it is multiplied out.
    open_kind = _any_order_overflows(truth, dtype) | (truth.rule.accumulates & ~np.isfinite(value))
    right = within | fair_overflow | same_kind | (open_kind & ~np.isfinite(result))
    assessment.code[:] = np.select(
        [right, nan | should_be_nan, infinite | should_be_infinite],
        [PASS, CODE[Cause.NAN], CODE[Cause.INF]],
        CODE[Cause.ACCURACY],
    )
    both_finite = np.isfinite(result) & np.isfinite(nearest)
    assessment.ulp = np.where(both_finite, assessment.ulp, np.where(same_kind, 0.0, np.nan))
    return assessment
