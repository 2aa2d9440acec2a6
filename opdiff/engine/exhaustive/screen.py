"""A quick first look at float32 results, so that the judge sees only those that may fail.

The screen may doubt a good result, but never passes a bad one.
"""

from collections.abc import Sequence

import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.judge import Question, Rule, Truth
from opdiff.judge.profile import ErrorProfile

FLOAT32 = DTYPES["float32"]
# Wider than any error of a float64 reference, so that a result near its bound is left to the judge.
MARGIN = 2.0**-10


def safe_ulp(rule: Rule, question: Question) -> float:
    """An error that surely passes. Sides that are also held to each other get half each."""
    shares = 2 if question.compares_sides else 1
    return question.tolerance.ulp32 / shares - MARGIN if rule is Rule.ELEMENTWISE else 0.0


def screen(
    results: Sequence[Array], truth: Truth, safe: float, first_pattern: int, profiles: Sequence[ErrorProfile]
) -> Array:
    """The places of the doubtful elements of one block. The others are entered in `profiles`."""
    value = np.asarray(truth.value)
    if value.dtype != np.float64 or truth.dtype not in (None, "float32"):
        return np.arange(len(value))
    if any(result.dtype != np.float32 or result.shape != value.shape for result in results):
        return np.arange(len(value))
    doubtful = np.zeros(len(value), bool)
    if np.any(truth.undefined):
        doubtful |= truth.undefined
    errors = [_errors(result, value, truth, safe, doubtful) for result in results]
    places = np.flatnonzero(doubtful) if doubtful.any() else np.empty(0, np.intp)
    if len(places) < len(value):
        for error, profile in zip(errors, profiles, strict=True):
            error[places] = -1
            worst = int(error.argmax())
            profile.note_worst(float(error[worst]), first_pattern + worst)
            profile.count(error, len(value) - len(places), error[worst])
    return places


def _errors(result: Array, value: Array, truth: Truth, safe: float, doubtful: Array) -> Array:
    """Each element's error in ULP. Marks `doubtful`."""
    low, high = float(value.min()), float(value.max())
    least, most = (low, high) if low >= 0 else (-high, -low) if high <= 0 else (0.0, max(-low, high))
    finite = most <= FLOAT32.largest
    normal = finite and least > FLOAT32.smallest_normal
    if not finite and _rightly_non_finite(result, value, least):
        return np.zeros(len(value))
    # In place, because NumPy is slow to subtract across dtypes.
    errors = result.astype(np.float64)
    errors -= value
    np.abs(errors, out=errors)
    spacings = FLOAT32.spacing(np.array([least, most]))
    # In a block of neighbouring inputs, most functions stay within one binade.
    if finite and spacings[0] == spacings[1]:
        errors *= 1 / spacings[0]
    else:
        errors /= FLOAT32.spacing(value)
    # An error does not show that a zero has the wrong sign, or that it was flushed.
    if finite and (normal or not (result == 0).any()) and _all_pass(result, errors.max(), truth, safe):
        return errors

    nearest = value.astype(np.float32)
    rounded = result.view(np.uint32) == nearest.view(np.uint32)
    if np.isnan(low):
        rounded |= np.isnan(result) & np.isnan(nearest)
    if not finite:
        np.copyto(errors, 0, where=rounded & ~np.isfinite(nearest))
    if rounded.all():
        return errors
    fails = ~(errors < safe)
    if not normal:
        fails |= (result == 0) | ~np.isfinite(nearest)
    if truth.bounds:
        fails |= (result < truth.bounds[0]) | (result > truth.bounds[1])
    doubtful |= fails & ~rounded
    return errors


def _rightly_non_finite(result: Array, value: Array, least: float) -> bool:
    """Whether all results are NaN as their truths are, or all have overflowed as those do."""
    if least >= 2.0**128:
        return bool((result == np.copysign(np.float32(np.inf), np.float32(value[0]))).all())
    return bool(np.isnan(result).all() and np.isnan(value).all())


def _all_pass(result: Array, largest_error: float, truth: Truth, safe: float) -> bool:
    """Less than half a step from the truth is the nearest value, which passes under every rule."""
    if largest_error < 0.5:
        return True
    low, high = truth.bounds or (-np.inf, np.inf)
    return bool(largest_error < safe and low <= result.min() and result.max() <= high)
