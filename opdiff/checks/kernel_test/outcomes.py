"""The function's results and gradients on one trial, each compared with its truth."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import jax
import numpy as np

from opdiff.cases.dtypes import DTYPES, Array, DType, dtype_of, join_parts, widen
from opdiff.checks.kernel_test.bound import (
    Bias,
    Bound,
    Comparison,
    Expected,
    Format,
    compare,
    compare_non_finite,
    expected,
    relative_step,
    rounding_noise,
)
from opdiff.checks.kernel_test.differences import Differences, along, directions_for
from opdiff.checks.kernel_test.inputs import EXAMPLE, Trial, is_ordinary, size_of
from opdiff.checks.kernel_test.kernel import Kernel
from opdiff.checks.kernel_test.reference import Reference
from opdiff.checks.kernel_test.words import Element
from opdiff.judge.elements import is_same

# An array's directions share one spread, so fewer samples estimate it.
_SAMPLES_OF_DIFFERENCES = 2
# On fewer trials, rounding may lean one way by chance.
_FEWEST_TRIALS = 8


@dataclass(frozen=True)
class Sides:
    """The two functions, their float arguments' names and plain values, and `fn`'s results on the example."""

    kernel: Kernel
    reference: Reference
    names: Sequence[str]
    plain: list[Array]
    outputs: dict[str, Array]

    @property
    def output_dtypes(self) -> list[DType]:
        return list(map(dtype_of, self.outputs.values()))

    @cached_property
    def asked_dtypes(self) -> list[DType]:
        return self.reference.dtypes(self.kernel.dtypes)

    def longest_sum(self, results: Sequence[Array]) -> int:
        """A guess from shapes: the longest axis, or the largest array's size over the least result's."""
        arrays = [*self.plain, *self.outputs.values()]
        ratio = max(one.size for one in arrays) // min(one.size for one in results if one.size)
        return max(ratio, *(max(one.shape, default=1) for one in arrays))


class Outcome(NamedTuple):
    """Of one array on one trial. `worst` may be slow, and is for a failure."""

    what: str
    comparison: Comparison
    worst: Callable[[], Element]


def _outcome(what: str, actual: Array, truth: Array, comparison: Comparison) -> Outcome:
    return Outcome(
        what, comparison, lambda: Element.of(actual, comparison.worst, truth.flat[comparison.worst])
    )


class Results:
    """`required` names the arrays that some trial must check."""

    def __init__(self, sides: Sides, rng: np.random.Generator) -> None:
        self.required = [name for name, one in sides.outputs.items() if one.size]
        self._sides, self._rng = sides, rng
        self._terms = sides.longest_sum(list(sides.outputs.values()))
        self._step = relative_step(sides.kernel.dtypes, self._terms)
        self._formats = list(map(Format.of, sides.asked_dtypes, sides.output_dtypes))
        self._plain = self._expected(sides.plain, self._step)
        self._biases: dict[str, list[Bias]] = {name: [] for name in sides.outputs}

    def outcomes(self, trial: Trial) -> Iterator[Outcome]:
        actuals = list(map(widen, jax.tree.leaves(self._sides.kernel.result(trial.values))))
        expectations = self._expected(trial.values, self._step)
        noise = cache(lambda: rounding_noise(self._sides.reference.results, trial.values, self._rng))
        for at, name in enumerate(self._sides.outputs):
            actual, wanted = actuals[at], expectations[at]
            outcome = partial(_outcome, name, actual, wanted.truth)
            yield outcome(compare_non_finite(actual, wanted.truth, self._not_finite(at, trial, wanted.truth)))
            shared = wanted.bound(self._formats[at], self._step, trial.growth, self._plain[at].typical_spread)
            yield outcome(compare(actual, wanted.truth, shared))
            if not self._formats[at].rounding:
                continue
            if bias := Bias.of(actual, wanted, shared, self._step, self._sides.asked_dtypes[at]):
                self._biases[name].append(bias)
            own = partial(
                wanted.own_bound, shared, self._sides.asked_dtypes[at], *self._own_step_and_least(at, trial)
            )
            # The noise is only worth measuring for a result that fails without it.
            if not (trial.is_sparse or compare(actual, wanted.truth, own()).passed):
                yield outcome(compare(actual, wanted.truth, own(noise()[at])))
            if trial.is_whole and self._is_exact(at, wanted.truth):
                yield outcome(compare(actual, wanted.truth, self._exact_bound(at, trial)))

    def leaning(self) -> Iterator[tuple[str, Bias]]:
        """Each result that was too large, or too small, on most trials. Rounding leans neither way."""
        for name, biases in self._biases.items():
            ranked = sorted(biases, key=lambda one: one.shared / one.allowed)
            if (
                len(ranked) >= _FEWEST_TRIALS
                and abs((median := ranked[len(ranked) // 2]).shared) > median.allowed
            ):
                yield name, median

    def _expected(self, values: list[Array], step: float) -> list[Expected]:
        return expected(self._sides.reference.results, values, step, self._rng)

    def _not_finite(self, at: int, trial: Trial, truth: Array) -> Array:
        """Where a NaN or an infinity is required: wherever the example has one, as from a mask.

        Any other on a hard input may be the reference's own overflow, or lie outside the function's domain.
        """
        usual = self._plain[at].truth
        is_required = is_same(truth, usual) & (not np.isnan(truth).all()) | (trial.family == EXAMPLE)
        return np.asarray(~np.isfinite(truth) & is_required)

    def _own_step_and_least(self, at: int, trial: Trial) -> tuple[float, float]:
        """A saturated function rounds terms of its inputs' size, and may multiply one by an underflow."""
        size = max(1.0, trial.growth, *(np.abs(one[is_ordinary(one)]).max(initial=0) for one in trial.values))
        least = max(one.smallest_normal for one in self._sides.kernel.dtypes)
        format = self._formats[at]
        return max(self._step * max(trial.growth, 1), format.rounding), max(least, format.least) * size

    def _is_exact(self, at: int, truth: Array) -> bool:
        """Whether small integers gave integers that the format holds, as sums of their products are."""
        precision = min(one.precision for one in (*self._sides.kernel.dtypes, self._sides.asked_dtypes[at]))
        finite = truth[is_ordinary(truth)]
        return bool((finite == np.round(finite)).all()) and size_of(finite) <= 2.0 ** (precision - 1)

    def _exact_bound(self, at: int, trial: Trial) -> Bound:
        """That of a computation in float32, whose result is rounded once."""
        step = min(relative_step([DTYPES["float32"]], self._terms), self._step)
        wanted = self._expected(trial.values, step)[at]
        bound = wanted.bound(self._formats[at]._replace(rounding=step), step, 1, 0)
        rounding = self._sides.asked_dtypes[at].roundoff * np.abs(wanted.truth)
        return Bound(bound.mean + rounding, bound.most + 2 * rounding)


class Gradients(ABC):
    """The vjp with one random cotangent for each result."""

    def __init__(self, sides: Sides, rng: np.random.Generator) -> None:
        self.required = [f"the gradient of {name}" for name in sides.names]
        self._sides, self._rng = sides, rng
        # Cotangents are inputs too, and have the results' dtypes.
        dtypes = [*sides.kernel.dtypes, *(dtype for dtype in sides.asked_dtypes if dtype.is_inexact)]
        self._step = relative_step(dtypes, sides.longest_sum([*sides.plain, *sides.outputs.values()]))
        self._drawn = list(map(self._draw, sides.outputs.values()))
        self._usual = self._fitting(sides.plain)
        self._plain_spreads = self._typical_spreads(sides.plain, self._cotangents(self._usual))

    def outcomes(self, trial: Trial) -> Iterator[Outcome]:
        fitting = self._fitting(trial.values)
        # A result that has newly left the range may spoil every element of a right gradient.
        if any((usual & ~now).any() for usual, now in zip(self._usual, fitting, strict=True)):
            return
        cotangents = self._cotangents(fitting)
        if any(one.any() for one in cotangents):
            dtypes = self._sides.output_dtypes
            narrow = [one.astype(dtype.numpy) for one, dtype in zip(cotangents, dtypes, strict=True)]
            yield from self._compared(trial, cotangents, self._sides.kernel.gradients(trial.values, narrow))

    @abstractmethod
    def _typical_spreads(self, values: list[Array], cotangents: list[Array]) -> list[float]: ...

    @abstractmethod
    def _compared(self, trial: Trial, cotangents: list[Array], actuals: list[Array]) -> Iterator[Outcome]: ...

    def _draw(self, output: Array) -> Array:
        dtype = dtype_of(output)
        if not dtype.is_inexact:
            return np.zeros(output.shape)
        real, imag = self._rng.standard_normal((2, *output.shape))
        return dtype.round(join_parts(real, imag) if dtype.is_complex else real)

    def _fitting(self, values: list[Array]) -> list[Array]:
        pairs = zip(self._sides.reference.results(values), self._sides.output_dtypes, strict=True)
        return [is_ordinary(truth) & (np.abs(truth) <= dtype.largest) for truth, dtype in pairs]

    def _cotangents(self, fitting: list[Array]) -> list[Array]:
        return [np.where(fits, drawn, 0) for fits, drawn in zip(fitting, self._drawn, strict=True)]


class ByAutodiff(Gradients):
    """Each element is held to the reference's own vjp."""

    def _typical_spreads(self, values: list[Array], cotangents: list[Array]) -> list[float]:
        return [one.typical_spread for one in self._expected(values, cotangents)]

    def _compared(self, trial: Trial, cotangents: list[Array], actuals: list[Array]) -> Iterator[Outcome]:
        rows = zip(
            self.required, actuals, self._expected(trial.values, cotangents), self._plain_spreads, strict=True
        )
        for name, actual, wanted, plain_spread in rows:
            format, gradient = Format.of(dtype_of(actual), dtype_of(actual)), widen(actual)
            bound = wanted.bound(format, self._step, trial.growth, plain_spread)
            yield _outcome(name, gradient, wanted.truth, compare(gradient, wanted.truth, bound))

    def _expected(self, values: list[Array], cotangents: list[Array]) -> list[Expected]:
        def gradients(inputs: list[Array]) -> list[Array]:
            return self._sides.reference.gradients(inputs[: len(values)], inputs[len(values) :])

        return expected(gradients, [*values, *cotangents], self._step, self._rng)


class ByDifferences(Gradients):
    """The gradient's products with random directions are held to differences of the reference."""

    def _typical_spreads(self, values: list[Array], cotangents: list[Array]) -> list[float]:
        directions = [directions_for(one, self._rng) for one in values]
        return [one.typical_spread for one in self._expected(values, cotangents, directions)]

    def _compared(self, trial: Trial, cotangents: list[Array], actuals: list[Array]) -> Iterator[Outcome]:
        directions = [directions_for(one, self._rng) for one in trial.values]
        differences = Differences(self._sides.reference.results, trial.values, cotangents)
        for at, wanted in enumerate(self._expected(trial.values, cotangents, directions)):
            dtype, gradient = dtype_of(actuals[at]), widen(actuals[at])
            bound = wanted.bound(Format.of(dtype, dtype), self._step, trial.growth, self._plain_spreads[at])
            # Each element may have underflowed.
            bound = Bound(*(limit + dtype.smallest_normal * np.sqrt(gradient.size) for limit in bound))
            comparison = compare(along(directions[at], gradient), wanted.truth, bound)
            worst = partial(differences.worst_element, at, directions[at][comparison.worst], gradient)
            # An infinity is right where the derivative is beyond the dtype's range.
            overflowed = np.isinf(gradient[directions[at][0] != 0]).any()
            if not overflowed or abs(worst().truth) * (1 + self._step) <= dtype.largest:
                yield Outcome(self.required[at], comparison, worst)

    def _expected(
        self, values: list[Array], cotangents: list[Array], directions: list[Array]
    ) -> list[Expected]:
        doubts: list[list[Array]] = []

        def slopes(inputs: list[Array]) -> list[Array]:
            differences = Differences(
                self._sides.reference.results, inputs[: len(values)], inputs[len(values) :]
            )
            pairs = [differences.slopes(at, own) for at, own in enumerate(directions)]
            doubts.append([doubt for _, doubt in pairs])
            return [slope for slope, _ in pairs]

        found = expected(slopes, [*values, *cotangents], self._step, self._rng, _SAMPLES_OF_DIFFERENCES)
        # The first call is the one at the inputs themselves.
        return [Expected(one.truth, one.spread + doubt) for one, doubt in zip(found, doubts[0], strict=True)]
