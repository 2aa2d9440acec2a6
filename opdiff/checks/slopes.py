"""Whether a derivative's rules agree with finite differences, along random directions and in float64."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array, widen
from opdiff.graph import Point, Slopes, is_float

_LARGEST_STEP, _STEP_FACTOR = 1e-3, 32
_ROUNDINGS = 16 * np.finfo(np.float64).eps


def is_real(value: Any) -> bool:
    """Whether it is an array of floats that are not complex."""
    return is_float(value) and value.dtype.kind != "c"


def sizes_of(array: Array) -> Array:
    """The size by which each element is moved. One that is not finite stays."""
    sizes = np.nan_to_num(np.abs(widen(array)), posinf=0)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.asarray(np.where(np.isfinite(array), np.where(sizes > 0, sizes, typical), 0))


def aside(point: Point, moving: Sequence[int], distance: float) -> list[Any]:
    """A point at this relative distance, at which the `moving` operands have no ties and no zeros."""
    moved = list(point)
    for at in moving:
        steps = np.random.default_rng(at).uniform(0.5, 1, point[at].shape) * sizes_of(point[at])
        moved[at] = np.asarray(widen(point[at]) + distance * steps)
    return moved


class Mismatch(NamedTuple):
    """The slope along one direction, of the weighted sum of the outputs that are smooth there."""

    by_rule: float
    by_values: float
    error: float
    """Their gap beside the size of the terms, or 0 if it is within what the differences can tell."""

    @property
    def gap(self) -> float:
        return abs(self.by_rule - self.by_values)


def mismatch(slopes: Slopes, point: Point, step: float, tolerance: float, gain: float = 1) -> Mismatch | None:
    """The rule against the values. It is None if no output is smooth, or the gradient is not finite.

    `gain` multiplies the cotangents, in which a rule must be linear. A saturated function hardly moves, so a
    short step sees only its rounding. A gap that a longer step closes was such noise.
    """
    found = _median(slopes, point, step, tolerance, gain)
    while (found is None or found.error) and (step := step * _STEP_FACTOR) <= _LARGEST_STEP:
        longer = _median(slopes, point, step, tolerance, gain)
        if found and not (longer and 4 * longer.gap < found.gap):
            break
        found = longer
    return found


def _median(slopes: Slopes, point: Point, step: float, tolerance: float, gain: float) -> Mismatch | None:
    found = [_along(slopes, point, step, tolerance, gain, np.random.default_rng(seed)) for seed in range(3)]
    measured = sorted(filter(None, found), key=lambda one: one.error)
    # A step across a kink may spoil one direction, and a wrong rule may hide in one.
    return measured[len(measured) // 2] if measured else None


def _along(
    slopes: Slopes, point: Point, step: float, tolerance: float, gain: float, random: Any
) -> Mismatch | None:
    direction = [sizes_of(point[at]) * random.standard_normal(point[at].shape) for at in slopes.moving]
    factors, by_values, squares, doubt = [], 0.0, 0.0, 0.0
    fine, coarse = (slopes.differences(point, direction, one) for one in (step, 3 * step))
    for weight, one, other in zip(slopes.weights, fine, coarse, strict=True):
        with np.errstate(all="ignore"):
            noise = _ROUNDINGS * np.abs(one.value) / step
            gap = np.abs(one.right - one.left) + np.abs(one.slope - other.slope)
            is_smooth = gap <= 0.01 * np.abs(one.slope) + noise
        if not other.slope.any():  # It may be a difference of terms of size 1, which hide a slope this small.
            noise = np.fmax(noise, _ROUNDINGS / step)
        factors.append(np.where(is_smooth, gain * weight, 0))
        terms = (weight * np.where(is_smooth, one.slope, 0)).ravel()
        by_values, squares = by_values + terms.sum(), squares + terms @ terms
        doubt += float(np.linalg.norm(np.where(is_smooth, gap + noise, 0)))
    with np.errstate(all="ignore"):
        products = [
            (part * way / gain).ravel()
            for part, way in zip(slopes.gradient(point, factors), direction, strict=True)
        ]
    by_rule = float(sum(one.sum() for one in products))
    if not (np.isfinite(by_rule) and any(one.any() for one in factors)):
        return None
    size = max(np.sqrt(squares), np.sqrt(sum(one @ one for one in products)))
    is_wrong = abs(by_rule - by_values) > tolerance * size + 4 * doubt
    return Mismatch(by_rule, float(by_values), float(abs(by_rule - by_values) / size) if is_wrong else 0.0)
