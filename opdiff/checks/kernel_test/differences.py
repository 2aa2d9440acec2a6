"""Derivatives of a reference that has no autodiff, along a few random directions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opdiff.cases.dtypes import DTYPES, Array
from opdiff.checks.kernel_test.inputs import is_ordinary, size_of
from opdiff.checks.kernel_test.words import Element

DIRECTIONS = 8
# Within a float32 rounding no curvature matters, and float64 still has 29 bits for the difference.
STEP = DTYPES["float32"].roundoff


def directions_for(values: Array, rng: np.random.Generator) -> Array:
    """Each element moves in proportion to itself, so that none leaves its domain. Masks and zeros stay."""
    weights = np.where(is_ordinary(values), values, 0) / (size_of(values) or 1)
    return np.asarray(weights * rng.standard_normal((DIRECTIONS, *values.shape)))


def along(directions: Array, gradient: Array) -> Array:
    return np.where(directions != 0, directions * gradient, 0).reshape(len(directions), -1).sum(axis=1)


@dataclass(frozen=True)
class Differences:
    """Central differences of the results, weighted by the cotangents, at one point."""

    results: Callable[[Sequence[Array]], list[Array]]
    values: Sequence[Array]
    cotangents: Sequence[Array]

    def slopes(self, at: int, directions: Array) -> tuple[Array, Array]:
        """The derivative along each direction of array `at`, and how uncertain it is."""
        step = STEP * (size_of(self.values[at]) or 1)
        centre = self._terms(self.values)

        def change(move: Array) -> float:
            moved = [one + move if place == at else one for place, one in enumerate(self.values)]
            return float(np.sum(self._terms(moved) - centre))

        up, down = (np.array([change(sign * step * one) for one in directions]) for sign in (1, -1))
        # The two sides disagree at a kink, and neither sees a change below float64's rounding.
        resolution = DTYPES["float64"].roundoff * size_of(centre) * np.sqrt(centre.size)
        return (up - down) / (2 * step), (np.abs(up + down) + 2 * resolution) / step

    def worst_element(self, at: int, direction: Array, gradient: Array) -> Element:
        """An element that holds much of the error along `direction`, found by halving."""
        places = np.flatnonzero(direction)
        indices = np.arange(direction.size).reshape(direction.shape)
        if not (finite := np.isfinite(gradient.flat[places])).all():
            places = places[~finite][:1]
        while len(places) > 1:
            halves = np.array_split(places, 2)
            parts = np.stack([np.where(np.isin(indices, half), direction, 0) for half in halves])
            places = halves[np.argmax(np.abs(along(parts, gradient) - self.slopes(at, parts)[0]))]
        slope = self.slopes(at, np.where(indices == places[0], direction, 0)[None])[0][0]
        return Element.of(gradient, places[0], slope / direction.flat[places[0]])

    def _terms(self, values: Sequence[Array]) -> Array:
        pairs = zip(self.results(values), self.cotangents, strict=True)
        return np.concatenate(
            [np.where(weight != 0, (one * weight).real, 0).ravel() for one, weight in pairs]
        )
