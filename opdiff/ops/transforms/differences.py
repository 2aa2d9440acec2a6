"""The true derivatives of a pointwise op that has no MPFR function, from differences of its float64 truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opdiff.cases import Array, DType
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.truth import as_truths
from opdiff.ops.record import Function

# No powers of two, which a periodic function could take for no step at all.
_STEPS = [0.7 * 2.0**-bits for bits in (8, 12, 16, 20, 26)]
_NOISE, _AGREED = 2.0**-49, 2.0**-10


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
        def value_at(x: Array) -> Array:
            (moved,) = as_truths(self.truth(*operands[:at], x, *operands[at + 1 :]))
            return np.where(moved.undefined, np.nan, moved.value)

        x = operands[at]
        # A function may vary on the scale of its argument, or on that of 1.
        steps = [step * size for size in (np.abs(x), np.ones_like(x)) for step in _STEPS]
        slope, curvature, disagreement, noise = np.stack(
            [_estimate(value_at, x, here.value, one) for one in steps], 1
        )
        error = np.nan_to_num(disagreement + noise, nan=np.inf, posinf=np.inf)
        # A long step may pass over whole periods.
        is_flat = (disagreement <= noise) & (np.abs(slope) <= noise) & (np.array(steps) < 1)
        is_sure = error <= _AGREED * np.abs(slope)
        # A slope that stands out of its error is preferred to one that only cannot be told from 0.
        errors = np.where(is_sure.any(0), np.where(is_sure, error, np.inf), np.where(is_flat, error, np.inf))
        best = errors.argmin(0)[None]
        value, bend, doubt = (np.take_along_axis(one, best, 0)[0] for one in (slope, curvature, errors))
        is_known = np.isfinite(doubt) & np.isfinite(operands).all(0) & np.logical_not(here.undefined)
        return Truth(
            np.where(is_known, value, 0),
            magnitudes(value) + magnitudes(x * bend) + magnitudes(doubt / self.dtype.roundoff),
            undefined=~is_known,
            disputed=here.disputed,
            rule=Rule.COMPOSITE,
            label=f"along operand {at}" if len(self.moving) > 1 else "",
        )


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
