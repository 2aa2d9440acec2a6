"""What a case is held to, and its truths on given operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases import Array, DType, widen
from opdiff.judge.oracle import Operands, Oracle, PointwiseOracle, WholeOracle
from opdiff.judge.truth import Rule, Truth, as_truths, magnitudes, stack


@dataclass(frozen=True)
class Expectation:
    """The functions are those of an `Op`, and take one draw of widened operands."""

    dtype: DType
    rule: Rule
    truth: Callable[..., Any] | None
    pointwise: bool = False
    exact: Callable[..., Any] | None = None
    observe: Callable[..., Any] | None = None
    edges: tuple[float, ...] = ()
    returns_subnormals: tuple[bool, ...] = (False, False)
    """By side, when a part of an output is judged: whether the whole has a subnormal."""

    def widened(self, array: Array) -> Array:
        """Sums of 64-bit values need more than float64, and take MPFR or the platform's long double."""
        wide = widen(array)
        if (
            self.rule.accumulates
            and self.dtype.real.bits == 64
            and not self.exact
            and wide.dtype.kind in "fc"
        ):
            return wide.astype(np.result_type(wide, np.longdouble))
        return wide

    def truths(self, operands: Operands, dtypes: Sequence[DType]) -> list[tuple[Truth, Oracle]]:
        """For each output. The operands have all of their draws."""
        if not self.pointwise:
            return [
                (truth, WholeOracle(operands, dtypes, truth.value.shape, partial(self._whole, at)))
                for at, truth in enumerate(self._each_draw(operands))
            ]
        rank = max(operand.ndim for operand in operands)
        aligned = np.broadcast_arrays(
            *(np.expand_dims(one, tuple(range(1, 1 + rank - one.ndim))) for one in operands)
        )
        flat = [operand.reshape(-1) for operand in aligned]
        return [
            (truth, PointwiseOracle(flat, dtypes, partial(self._elements, at)))
            for at, truth in enumerate(self._evaluate(aligned))
        ]

    def completed(self, truth: Truth) -> Truth:
        """With the defaults of the fields that the truth function left out."""
        rule, value = truth.rule or self.rule, widen(np.asarray(truth.value))
        scale = magnitudes(value) if truth.scale is None and rule.accumulates else truth.scale
        return replace(truth, value=value, scale=scale, rule=rule)

    def _evaluate(self, operands: Operands) -> list[Truth]:
        assert self.truth is not None
        return [self.completed(truth) for truth in as_truths(self.truth(*operands))]

    def _elements(self, output: int, operands: Operands) -> Truth:
        return self._evaluate(operands)[output].flat()

    def _whole(self, output: int, operands: Operands) -> Truth:
        return self._each_draw(operands)[output]

    def _each_draw(self, operands: Operands) -> list[Truth]:
        per_draw = [self._evaluate(draw) for draw in draws_of(operands)]
        return [stack(list(column)) for column in zip(*per_draw, strict=True)]


def draws_of(arrays: Sequence[Array]) -> list[list[Array]]:
    """A case with no operands has one draw."""
    return [[array[draw, ...] for array in arrays] for draw in range(len(arrays[0]) if arrays else 1)]
