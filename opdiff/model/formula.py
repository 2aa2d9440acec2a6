"""Following rounding errors through a model, against a shadow run in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import Array, DType, dtype_of, in_pieces, widen
from opdiff.cases.memory import largest
from opdiff.judge import Blame, Cause, Diagnosis, Fault, scalar
from opdiff.judge.fault import Scalar
from opdiff.model.jaxprs import is_inexact
from opdiff.model.value import History, Value

AMPLIFICATION = 16
_PAST_FLOAT64 = 2.0**43
_SAMPLE = 256
_SATURATING = ("div", "exp", "logistic", "tanh")
"""These give zeros and ones by underflow, in float64 too."""


def harmful(dtype: DType) -> float:
    """The relative error at which about half of a format's digits are lost."""
    return math.sqrt(dtype.roundoff) / 2


def relative_error(values: Array, reference: Array) -> float:
    """By norm, over the elements that are finite in both."""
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
    error = relative_error(real, shadow)
    return 0.0 if error > 1 and is_noise(real, shadow, dtype_of(real)) else error


def amplified(
    operands: Sequence[Value], real: Array, shadow: Array, error: float, unrounded: Callable[[], Array | None]
) -> tuple[Fault, float] | None:
    """`unrounded()` is the exact result on the real operands, which leaves the kernel's own error out."""
    inherited, limit = History.of(operands).error, harmful(dtype_of(real))
    if not (inherited and error >= max(limit, AMPLIFICATION * inherited)) or (exact := unrounded()) is None:
        return None
    passed_on = relative_error(exact, shadow)
    if passed_on < max(limit, AMPLIFICATION * inherited):
        return None
    with np.errstate(all="ignore"):
        _, place = largest(
            lambda ours, true: np.nan_to_num(np.abs(widen(ours) - widen(true)), posinf=0), exact, shadow
        )
    factor = passed_on / inherited
    facts = {"inherited": inherited, "passed_on": passed_on, "factor": factor}
    fault = _fault(Cause.ACCURACY, operands, real, shadow, place, "amplifies")
    return replace(fault, excess=factor / AMPLIFICATION, error=passed_on, facts=facts), passed_on


def new_non_finite(operands: Sequence[Value], real: Array, shadow: Array, pointwise: bool) -> Fault | None:
    """A NaN from operands that have none, or an infinity from finite ones."""
    if np.isfinite(real).all():
        return None
    new = {Cause.INF: np.isinf(real), Cause.NAN: np.isnan(real)}
    for given in (one.real for one in operands if is_inexact(one.real)):
        for cause, old in ((Cause.INF, ~np.isfinite(given)), (Cause.NAN, np.isnan(given))):
            new[cause] = new[cause] & ~(old if pointwise else old.any())
    if History.of(operands).is_log_masked and not any((one.real == np.inf).any() for one in operands):
        new[Cause.INF] = new[Cause.INF] | (real == np.inf)
    for cause, mask in new.items():
        if mask.any():
            place = np.unravel_index(mask.argmax(), real.shape)
            fault = _fault(cause, operands, real, shadow, place, "stops being finite")
            return replace(fault, elements=int(mask.sum()))
    return None


def is_zeros_and_ones(array: Array) -> bool:
    return bool(((array == 0) | (array == 1)).all())


def is_log_of_mask(primitive: str, operands: Sequence[Value], real: Array) -> bool:
    """Whether it makes the zeros and -inf of a mask, from values that no rounding has made 0 or 1."""
    if primitive not in ("log", "log1p") or operands[0].history.error:
        return False
    is_saturated = operands[0].maker is not None and operands[0].maker.primitive in _SATURATING
    is_masked = real == -np.inf
    return bool(
        not is_saturated and is_masked.any() and not is_masked.all() and (is_masked | (real == 0)).all()
    )


def swallowed(operands: Sequence[Value], real: Array) -> float | None:
    """The share of a sum's elements that equal one term although the other is not 0.

    None if the smaller term is mostly rounding error itself, as the mean of centred data is.
    """
    if not real.size:
        return None
    smaller = min(operands, key=lambda one: np.abs(widen(one.real.flat[:_SAMPLE])).mean())
    if smaller.error > 0.5:
        return None
    left, right = (np.broadcast_to(one.real, real.shape) for one in operands)
    count = sum(
        np.count_nonzero(((result == first) & (second != 0)) | ((abs(result) == abs(second)) & (first != 0)))
        for result, first, second in in_pieces(real, left, right)
    )
    return count / real.size


def value_at(array: Array, place: Any) -> Scalar:
    return scalar(widen(array[(*place, ...)])[()])


def _fault(
    cause: Cause, operands: Sequence[Value], real: Array, shadow: Array, place: Any, reason: str
) -> Fault:
    def at(array: Array) -> Scalar:
        return value_at(np.broadcast_to(array, real.shape), place)

    aligned = all(np.shape(one.real) in (real.shape, ()) and is_inexact(one.real) for one in operands)
    return Fault(
        cause,
        Blame.NEITHER,
        inputs=tuple(at(one.real) for one in operands) if aligned else (),
        subject_value=at(real),
        true_value=at(shadow),
        reason=reason,
        diagnosis=Diagnosis.FORMULA,
    )
