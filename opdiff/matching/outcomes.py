"""The function's results and gradients on one trial, each compared with its truth."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from opdiff.cases.dtypes import Array, DType, dtype_of, join_parts, widen
from opdiff.matching.bound import Bound, Comparison, Expected, compare, expected, relative_step
from opdiff.matching.differences import Differences, along, directions_for
from opdiff.matching.inputs import Trial, is_ordinary
from opdiff.matching.kernel import Kernel
from opdiff.matching.reference import Reference
from opdiff.matching.words import Element

# An array's directions share one spread, so fewer samples estimate it.
_SAMPLES_OF_DIFFERENCES = 2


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


def _outcome(what: str, actual: Array, truth: Array, bound: Bound) -> Outcome:
    actual = widen(actual)
    comparison = compare(actual, truth, bound)
    return Outcome(
        what, comparison, lambda: Element.of(actual, comparison.worst, truth.flat[comparison.worst])
    )


class Results:
    """`required` names the arrays that some trial must check."""

    def __init__(self, sides: Sides, rng: np.random.Generator) -> None:
        self.required = [name for name, one in sides.outputs.items() if one.size]
        self._sides = sides
        self._step = relative_step(sides.kernel.dtypes, sides.longest_sum(list(sides.outputs.values())))
        self._expected = partial(expected, sides.reference.results, step=self._step, rng=rng)
        self._plain_spreads = [one.typical_spread for one in self._expected(sides.plain)]

    def outcomes(self, trial: Trial) -> Iterator[Outcome]:
        actuals = jax.tree.leaves(self._sides.kernel.result(trial.values))
        rows = zip(
            self._sides.outputs, actuals, self._expected(trial.values), self._plain_spreads, strict=True
        )
        for name, actual, wanted, plain_spread in rows:
            bound = wanted.bound(dtype_of(actual), self._step, trial.growth, plain_spread)
            yield _outcome(name, actual, wanted.truth, bound)


class Gradients(ABC):
    """The vjp with one random cotangent for each result."""

    def __init__(self, sides: Sides, rng: np.random.Generator) -> None:
        self.required = [f"the gradient of {name}" for name in sides.names]
        self._sides, self._rng = sides, rng
        # Cotangents are inputs too, and have the results' dtypes.
        dtypes = [*sides.kernel.dtypes, *(dtype for dtype in sides.output_dtypes if dtype.is_inexact)]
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
            bound = wanted.bound(dtype_of(actual), self._step, trial.growth, plain_spread)
            yield _outcome(name, actual, wanted.truth, bound)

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
            bound = wanted.bound(dtype, self._step, trial.growth, self._plain_spreads[at])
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
