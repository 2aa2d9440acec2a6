"""The true derivatives of a pointwise op that has no MPFR function, from differences of its float64 truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.truth import as_truths
from opdiff.ops.record import Function

# No powers of two, which may be whole periods. The least is several roundings, so a kink that near counts.
_STEPS = [0.7 * 2.0**-bits for bits in (8, 11, 14, 17, 20)]
_NOISE, _AGREED = 2.0**-49, 2.0**-10
_AS_ELEMENTWISE = 4
"""With a composite's 8 roundings, this gives the 16 ULP that any elementwise op may have."""


class _Estimate(NamedTuple):
    slope: Array
    curvature: Array
    disagreement: Array
    """Between two lengths of step and the two sides."""
    noise: Array


@dataclass(frozen=True)
class Differences:
    truth: Function
    moving: Sequence[int]
    dtype: DType

    def __call__(self, *operands: Array) -> list[Truth]:
        (here,) = as_truths(self.truth(*operands))
        if np.asarray(here.value).dtype.kind != "f" or self.dtype.is_complex:
            raise NotImplementedError("only a real function has a true derivative here")
        return [self._along(at, operands, here) for at in self.moving]

    def _along(self, at: int, operands: Sequence[Array], here: Truth) -> Truth:
        x, value_at = operands[at], partial(self._value, at, operands)
        # A function may vary on the scale of its argument, or on that of 1.
        steps = [step * size for size in (np.abs(x), np.ones_like(x)) for step in _STEPS]
        slope, curvature, disagreement, noise = np.stack(
            [_estimate(value_at, x, here.value, one) for one in steps], 1
        )
        error = np.nan_to_num(disagreement + noise, nan=np.inf, posinf=np.inf)
        # A long step may pass over whole periods.
        is_flat = (disagreement <= noise) & (np.abs(slope) <= noise) & (np.array(steps) < 1)
        # Beside 0 it may be a slope that is merely too small to see.
        is_flat &= (x == 0) | (np.abs(x) > _STEPS[-1]) | (here.value == 0)
        is_sure = error <= _AGREED * np.abs(slope)
        # A slope that stands out of its error is preferred to one that only cannot be told from 0.
        errors = np.where(is_sure.any(0), np.where(is_sure, error, np.inf), np.where(is_flat, error, np.inf))
        best = errors.argmin(0)[None]
        value, bend, doubt = (np.take_along_axis(one, best, 0)[0] for one in (slope, curvature, errors))
        is_known = np.isfinite(doubt) & np.isfinite(operands).all(0) & np.logical_not(here.undefined)
        # Where a flush may change an operand, the value or the slope, the formula decides what comes out.
        is_known &= ~np.any(
            [self.dtype.is_subnormal(one / 2) for one in (*operands, here.value, value)], axis=0
        )
        step = np.take_along_axis(np.array(steps), best, 0)[0]
        across = sum(self._moved_by(other, at, operands, step, value) for other in self.moving if other != at)
        return Truth(
            np.where(is_known, value, 0),
            _AS_ELEMENTWISE * magnitudes(value)
            + magnitudes(x * bend)
            + across
            + magnitudes(doubt / self.dtype.roundoff),
            undefined=~is_known,
            disputed=here.disputed,
            rule=Rule.COMPOSITE,
            label=f"along operand {at}" if len(self.moving) > 1 else "",
        )

    def _moved_by(self, other: int, at: int, operands: Sequence[Array], step: Array, slope: Array) -> Array:
        """How far the slope along one operand moves with another operand's relative change."""
        moved = [one * (1 + _STEPS[2]) if place == other else one for place, one in enumerate(operands)]
        value_at = partial(self._value, at, moved)
        return magnitudes(
            (_estimate(value_at, moved[at], value_at(moved[at]), step).slope - slope) / _STEPS[2]
        )

    def _value(self, at: int, operands: Sequence[Array], x: Array) -> Array:
        (moved,) = as_truths(self.truth(*operands[:at], x, *operands[at + 1 :]))
        return np.where(moved.undefined, np.nan, moved.value)


def _estimate(value_at: Callable[[Array], Array], x: Array, y: Array, step: Array) -> _Estimate:
    slopes, gaps = [], []
    for length in (step, step / 2):
        below, above = x - length, x + length
        left, right = (y - value_at(below)) / (x - below), (value_at(above) - y) / (above - x)
        slopes.append((left + right) / 2)
        gaps.append(right - left)
    # The gap between the sides halves with the step, unless there is a kink.
    disagreement = np.abs(slopes[0] - slopes[1]) + np.abs(2 * gaps[1] - gaps[0])
    noise = 16 * _NOISE * (np.abs(y) + np.abs(slopes[0] * step)) / step
    return _Estimate((4 * slopes[1] - slopes[0]) / 3, gaps[0] / step, disagreement, noise)
