"""The true derivatives of an op that combines elements, from differences of its float64 truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdiff.cases import Array, DType, widen
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.truth import as_truths
from opdiff.ops.record import Function
from opdiff.ops.transforms.calculus import weight_index

_STEP = 2.0**-20
_KINK = 2.0**-10
_ASIDE, _JUMP = 2.0**-15, 0.1


@dataclass(frozen=True)
class WeightedTruth:
    truth: Function
    rule: Rule
    reverse: bool
    moving: Sequence[int]
    dtype: DType
    is_hard: bool = False
    """The operands may have ties, or make the derivative ill-conditioned or tiny."""
    is_normwise: bool = False

    def __call__(self, *operands: Array) -> list[Truth]:
        *primals, weights = (
            np.asarray(one, np.float64) if one.dtype.kind == "f" else one for one in operands
        )
        outputs = self._outputs(primals)
        if not outputs or any(np.iscomplexobj(one) for one in primals):
            raise NotImplementedError("only a function of real operands has a true derivative here")
        matrix, kinks, noise = self._jacobian(primals, outputs)
        shapes = [[np.shape(one.value) for one in outputs], [primals[at].shape for at in self.moving]]
        if self.reverse:
            matrix, kinks, noise, shapes = matrix.T, kinks.T, noise.T, shapes[::-1]
        seed = np.concatenate([weights[weight_index(shape)].reshape(-1) for shape in shapes[1]])
        # The differences' own error counts towards the bound, in units of the dtype's rounding.
        scale = (np.abs(matrix) + noise * (matrix != 0) / self.dtype.roundoff) @ np.abs(seed)
        linear = all((one.rule or self.rule) in (Rule.EXACT, Rule.SUM) for one in outputs)
        shifts = self._shifts(primals, seed, matrix @ seed) if self.is_hard or not linear else 0 * scale
        norm_scale = scale + shifts / _ASIDE
        if self.is_hard:
            # A saturated softmax's gradient is a difference of terms as large as its outputs.
            floor = np.abs(seed).max(initial=0) * min(magnitudes(_flat(outputs)).max(initial=0), 1)
            scale = norm_scale = norm_scale + (0 if linear else floor)
        if not linear:
            # The entries of such a Jacobian cancel within themselves, so errors are measured by its norm.
            scale = np.full_like(scale, scale.max(initial=0))
        terms = np.maximum(np.count_nonzero(matrix, axis=1), 1) * (1 if self.reverse else len(self.moving))
        undefined = kinks.any(axis=1)
        jumps = ~(
            shifts <= _JUMP * max(np.abs(matrix @ seed).max(initial=0), np.abs(seed).max(initial=0) / 4)
        )
        if self.is_hard and jumps.any():
            # Among three ties, moving one alone shows no kink, and a gradient may go to any of them.
            undefined |= jumps | (self.reverse and _tied([primals[at] for at in self.moving]))
        if not self.reverse:
            # The middle one of three ties stays put whichever of them moves alone.
            along = self._along(primals, _split(seed, shapes[1]), _flat(outputs))
            undefined |= ~(np.abs(along - matrix @ seed) <= _KINK * np.abs(matrix @ seed).max(initial=0))
        # The gradient of a real operand is real, also where the outputs are complex.
        slopes = (matrix @ seed).real if self.reverse else matrix @ seed
        columns = [
            _split(np.asarray(one), shapes[0]) for one in (slopes, scale, terms, undefined, norm_scale)
        ]
        return [
            Truth(
                value,
                scale,
                terms,
                undefined,
                any_dtype=True,
                rule=Rule.SUM if linear else Rule.COMPOSITE,
                operand_bits=outputs[0].operand_bits,
                norm_scale=norm_scale,
            )
            for value, scale, terms, undefined, norm_scale in zip(*columns, strict=True)
        ]

    def _shifts(self, primals: list[Array], seed: Array, slopes: Array) -> Array:
        """How far the result moves when the operands are moved a little aside."""
        shifts, random = np.zeros(slopes.shape), np.random.default_rng(0)
        for _ in range(2):
            moved = [self._aside(one, random) if at in self.moving else one for at, one in enumerate(primals)]
            matrix = self._jacobian(moved, self._outputs(moved))[0]
            shifts = np.maximum(shifts, np.abs((matrix.T if self.reverse else matrix) @ seed - slopes))
        return shifts

    def _aside(self, operand: Array, random: Any) -> Array:
        sizes = magnitudes(operand).max(initial=0) if self.is_normwise else np.abs(operand)
        return np.asarray(operand + _ASIDE * np.maximum(sizes, 0.25) * random.uniform(-1, 1, operand.shape))

    def _outputs(self, primals: Sequence[Array]) -> list[Truth]:
        return [
            one for one in as_truths(self.truth(*primals)) if widen(np.asarray(one.value)).dtype.kind in "fc"
        ]

    def _along(self, primals: Sequence[Array], tangents: Sequence[Array], middle: Array) -> Array:
        steps = dict(zip(self.moving, tangents, strict=True))
        moved = [one + _STEP * steps[at] if at in steps else one for at, one in enumerate(primals)]
        return np.asarray((_flat(self._outputs(moved)) - middle) / _STEP)

    def _jacobian(self, primals: list[Array], outputs: Sequence[Truth]) -> tuple[Array, Array, Array]:
        """With a row for each output element: the slopes, where they do not exist, and their error."""
        middle, steps, sides = _flat(outputs), [], []
        if not all(np.isfinite(primals[at]).all() for at in self.moving):
            zeros = np.zeros((middle.size, sum(primals[at].size for at in self.moving)))
            return zeros, zeros == 0, zeros
        for at in self.moving:
            for place, value in np.ndenumerate(primals[at]):
                steps.append(_STEP * 2.0 ** max(np.frexp(value)[1], -2))
                for step in (-steps[-1], steps[-1]):
                    moved = primals[at].copy()
                    moved[place] += step
                    sides.append(
                        (_flat(self._outputs([*primals[:at], moved, *primals[at + 1 :]])) - middle) / step
                    )
        left, right = np.array(sides[::2]).T, np.array(sides[1::2]).T
        matrix = np.nan_to_num((left + right) / 2, posinf=0, neginf=0)
        kinks = ~(np.abs(left - right) <= _KINK * np.abs(matrix).max(initial=0))
        sizes = np.abs(middle[np.isfinite(middle)])
        noise = np.broadcast_to(2.0**-50 * sizes.max(initial=0) / np.array(steps), matrix.shape)
        return matrix, kinks | _flat(outputs, "undefined")[:, None], noise


def _flat(truths: Sequence[Truth], name: str = "value") -> Array:
    arrays = [np.broadcast_to(getattr(one, name), np.shape(one.value)) for one in truths]
    return np.concatenate([array.reshape(-1) for array in arrays])


def _tied(arrays: Sequence[Array]) -> Array:
    flat = np.concatenate([one.reshape(-1) for one in arrays])
    _, groups, counts = np.unique(flat, return_inverse=True, return_counts=True)
    return np.asarray(counts[groups] > 1)


def _split(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]
