"""How far a right result may be from the truth, from how far rounding the inputs moves the truth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType
from opdiff.matching.inputs import is_ordinary, rms, size_of

# A rounding errs by 0.43 of the roundoff in the mean, and independent errors add as squares. So this is
# what some 50 roundings of each value give.
ROUNDINGS = 3
# One normal error in a million is five times their root mean square.
ONE_ELEMENT = 5
SAMPLES = 8


def relative_step(dtypes: Sequence[DType], terms: int) -> float:
    """The relative error allowed in each input: its own roundings, and those of a sum of `terms` terms."""
    roundoff = max(dtype.roundoff for dtype in dtypes)
    accumulator = min(roundoff, DTYPES["float32"].roundoff)
    return ROUNDINGS * math.sqrt(roundoff**2 + terms * accumulator**2)


class Bound(NamedTuple):
    """The error allowed to each element in the mean, and at most. NaN marks one that is not checked."""

    mean: Array
    most: Array


@dataclass(frozen=True)
class Expected:
    """A true array, and how far the perturbed inputs moved each element."""

    truth: Array
    spread: Array

    @property
    def typical_spread(self) -> float:
        return rms(self.spread[np.isfinite(self.spread) & is_ordinary(self.truth)])

    def bound(self, dtype: DType, step: float, growth: float, plain_spread: float) -> Bound:
        """For a result of `dtype`, at inputs `growth` times those whose typical spread is `plain_spread`."""
        if not dtype.is_inexact:
            exact = np.where(self.spread == 0, 0.0, np.nan)
            return Bound(exact, exact)
        # An element that is small beside the others may be a difference of terms of their size.
        rounding = max(step, ROUNDINGS * dtype.roundoff) * np.maximum(np.abs(self.truth), size_of(self.truth))
        # A saturated function, such as a one-hot softmax, ignores its inputs but still rounds terms of
        # their size.
        conditioning = np.maximum(self.spread, max(self.typical_spread, growth * plain_spread))
        fits = np.abs(self.truth) + ONE_ELEMENT * self.spread <= dtype.largest
        mean = np.where(fits, np.hypot(conditioning, rounding) + dtype.smallest_normal, np.nan)
        # Saturation may also gather the error that was spread over the array into one element.
        gathered = max(growth - 1, 0) * plain_spread * math.sqrt(self.truth.size)
        # Errors are products of random factors, with tails like exp(-t), so the largest of n grows as log n.
        return Bound(mean, np.maximum((ONE_ELEMENT + math.log(self.truth.size or 1)) * mean, gathered))


def expected(
    function: Callable[[list[Array]], list[Array]],
    values: list[Array],
    step: float,
    rng: np.random.Generator,
    samples: int = SAMPLES,
) -> list[Expected]:
    """Each result, with its root mean square change when each input moves by about `step` of itself."""
    truths = function(values)
    moved = [function([_perturbed(one, step, rng) for one in values]) for _ in range(samples)]
    return [Expected(truth, _spread(truth, others)) for truth, *others in zip(truths, *moved, strict=True)]


def _spread(truth: Array, others: list[Array]) -> Array:
    changes = np.abs(np.stack(others) - truth)
    # Scaled, because the squares may leave float64's range.
    largest = np.maximum(changes.max(axis=0), DTYPES["float64"].smallest_normal)
    return np.asarray(largest * np.sqrt(np.square(changes / largest).mean(axis=0)))


def _perturbed(values: Array, step: float, rng: np.random.Generator) -> Array:
    # Never near zero, so that each input counts, and of many sizes, so that two do not cancel exactly.
    draws = rng.uniform(-1, 1, values.shape)
    return np.asarray(values * (1 + step * (draws + np.copysign(0.5, draws))))


@dataclass(frozen=True)
class Comparison:
    """Errors as multiples of what is allowed, so that above 1 is a failure."""

    checked: int
    worst: int
    by_element: float
    by_norm: float
    relative_error: float

    @property
    def passed(self) -> bool:
        return self.by_element <= 1 and self.by_norm <= 1


def compare(actual: Array, truth: Array, bound: Bound) -> Comparison:
    places = np.flatnonzero(~np.isnan(bound.mean))
    if not places.size:
        return Comparison(0, 0, 0.0, 0.0, 0.0)
    actual, truth, mean, most = (np.ravel(one)[places] for one in (actual, truth, *bound))
    errors = np.where(np.isfinite(actual), np.abs(actual - truth), np.inf)
    of_mean, of_most = (np.where(errors == 0, 0, errors / limit) for limit in (mean, most))
    # The mean of a few errors varies as one error does.
    norm_limit = 1 + (ONE_ELEMENT - 1) / places.size
    return Comparison(
        checked=places.size,
        worst=int(places[np.argmax(of_most)]),
        by_element=float(of_most.max()),
        by_norm=rms(of_mean) / norm_limit,
        relative_error=rms(errors) / size if (size := size_of(truth)) else math.inf,
    )
