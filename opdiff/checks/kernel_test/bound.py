"""How far a right result may be from the truth, from how far rounding the inputs moves the truth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType
from opdiff.checks.kernel_test.inputs import is_ordinary, rms, size_of
from opdiff.judge.elements import is_same

# A rounding errs by 0.43 of the roundoff in the mean, and independent errors add as squares. So this is
# what some 50 roundings of each value give.
ROUNDINGS = 3
# One normal error in a million is five times their root mean square.
ONE_ELEMENT = 5
SAMPLES = 8
_BIAS_ROUNDINGS = {16: 2, 32: 32, 64: 32}
"""By the dtype's bits, how far all results may lean one way: two rounded constants, or an elementwise op."""
_NOISE_STEP, _NOISE_ORDER, _NOISE_POINTS = 2.0**-16, 6, 20
"""Over such steps, differences of this order leave nothing of a smooth function but its rounding errors."""
_FAINT = 2.0**-33
"""A value this far below its array moves too little over those steps to show its rounding errors."""


def relative_step(dtypes: Sequence[DType], terms: int) -> float:
    """The relative error allowed in each input: its own roundings, and those of a sum of `terms` terms."""
    roundoff = max(dtype.roundoff for dtype in dtypes)
    accumulator = min(roundoff, DTYPES["float32"].roundoff)
    return ROUNDINGS * math.sqrt(roundoff**2 + terms * accumulator**2)


class Bound(NamedTuple):
    """The error allowed to each element in the mean, and at most. NaN marks one that is not checked."""

    mean: Array
    most: Array


class Format(NamedTuple):
    """What a result is asked to hold. The function under test has no say in it."""

    rounding: float
    """The relative error that is allowed for rounding the result itself. It is 0 for integers."""
    largest: float
    least: float

    @classmethod
    def of(cls, asked: DType, returned: DType) -> "Format":
        """A result in a format of a wider range than was asked for must be right over all of that."""
        if not asked.is_inexact:
            return cls(0.0, math.inf, 0.0)
        both = [asked, returned] if returned.is_inexact else [asked]
        # Nothing is computed in 8 bits, so such a result is rounded only once.
        rounding = asked.roundoff * (ROUNDINGS if asked.bits >= 16 else 1)
        return cls(rounding, max(one.largest for one in both), min(one.smallest_normal for one in both))


@dataclass(frozen=True)
class Expected:
    """A true array, and how far the perturbed inputs moved each element."""

    truth: Array
    spread: Array

    @property
    def typical_spread(self) -> float:
        return rms(self.spread[np.isfinite(self.spread) & is_ordinary(self.truth)])

    def own_bound(
        self, shared: Bound, dtype: DType, step: float, least: float, noise: Array | float = 0.0
    ) -> Bound:
        """The bound of each element by itself, however small it is beside the others.

        `noise` is that of the reference. An exact zero keeps the `shared` bound, since it may lie at a kink.
        """
        # An algorithm that is accurate by norm, such as an FFT, may cost a small element half of its digits.
        own = np.hypot(self.spread, max(step, math.sqrt(dtype.roundoff) / 2) * np.abs(self.truth))
        own = own + least + _FAINT * shared.mean / step
        own = own + np.nan_to_num(noise, nan=np.inf) * step / DTYPES["float64"].roundoff
        mean = np.where(self.truth == 0, shared.mean, np.minimum(own, shared.mean))
        return Bound(mean, shared.most * mean / shared.mean)

    def bound(self, format: Format, step: float, growth: float, plain_spread: float) -> Bound:
        """At inputs `growth` times those whose typical spread is `plain_spread`."""
        if not format.rounding:
            exact = np.where(self.spread == 0, 0.0, np.nan)
            return Bound(exact, exact)
        # An element that is small beside the others may be a difference of terms of their size.
        rounding = max(step, format.rounding) * np.maximum(np.abs(self.truth), size_of(self.truth))
        # A saturated function, such as a one-hot softmax, ignores its inputs but still rounds terms of
        # their size.
        conditioning = np.maximum(self.spread, max(self.typical_spread, growth * plain_spread))
        fits = np.abs(self.truth) + ONE_ELEMENT * self.spread <= format.largest
        mean = np.where(fits, np.hypot(conditioning, rounding) + format.least, np.nan)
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


def rounding_noise(
    function: Callable[[list[Array]], list[Array]], values: list[Array], rng: np.random.Generator
) -> list[Array]:
    """The rounding error of each element of `function` itself, which is large where its formula cancels.

    It is what remains of high differences along a line, over which a smooth function has next to none.
    """
    slopes = [_perturbed(np.ones(one.shape), 1, rng) - 1 for one in values]
    points = [
        function([one * (1 + at * _NOISE_STEP * slope) for one, slope in zip(values, slopes, strict=True)])
        for at in range(_NOISE_POINTS)
    ]
    gain = math.sqrt(math.comb(2 * _NOISE_ORDER, _NOISE_ORDER))
    differences = (np.diff(line, _NOISE_ORDER, axis=0) for line in zip(*points, strict=True))
    return [_spread(np.zeros(()), list(one)) / gain for one in differences]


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


class Bias(NamedTuple):
    """The relative error that all elements of a result share, and what is allowed."""

    shared: float
    allowed: float

    @classmethod
    def of(cls, actual: Array, wanted: Expected, bound: Bound, step: float, dtype: DType) -> "Bias | None":
        """None if no element that is checked lies well above the dtype's least normal value."""
        counts = ~np.isnan(bound.mean) & is_ordinary(wanted.truth)
        actual, truth, spread = (one[counts] for one in (actual, wanted.truth, wanted.spread))
        if (size := rms(truth)) * dtype.roundoff <= dtype.smallest_normal:
            return None
        shared = np.mean(((actual - truth) / size * np.conj(truth / size)).real)
        conditioning = max(rms(spread) / (step * size), 1)
        return cls(float(shared), _BIAS_ROUNDINGS[max(dtype.real.bits, 16)] * dtype.roundoff * conditioning)


def compare_non_finite(actual: Array, truth: Array, required: Array) -> Comparison:
    """Whether `actual` has the truth's NaN or infinity in each of the `required` places."""
    wrong = np.flatnonzero(required & ~is_same(actual, truth))
    size = math.inf if wrong.size else 0.0
    return Comparison(0, int(wrong[0]) if wrong.size else 0, size, size, size)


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
