"""Whether a fragile formula is the fault of the library's function that holds it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opdiff.cases import dtype_of
from opdiff.checks.run import Run
from opdiff.graph import Maker, Place, ShadowRun, Step, Value, is_float
from opdiff.graph.primitives import truths
from opdiff.judge.apart import harmful, norm_apart
from opdiff.loading import is_numerical_library

# What these lose follows from the problem's condition, however they are written.
_ILL_CONDITIONED = ("reduce_sum", "cumsum", "dot_general", "conv_general_dilated")


def is_library_s_fault(run: Run, maker: Maker, overflows: bool) -> bool:
    """It is if the call loses half of its digits on the very operands that it got, and its result fits."""
    is_conditioning = maker.op in _ILL_CONDITIONED or not truths.has_unique_result(maker.op)
    if not maker.place.function or (is_conditioning and not overflows):
        return False
    alone = _CallAlone(maker.place)
    for output in run.again(alone):
        alone.leaves_call(output)
    return alone.is_wrong and alone.computed > 1


def _call_of(place: Place) -> tuple[str, str]:
    """It is the same for all steps of one call of a library's function, also if that is the whole model."""
    return "" if is_numerical_library(place.line) else place.line, place.function


class _CallAlone(ShadowRun):
    """The shadow starts anew where values enter the call."""

    stays_inside = True

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._call = _call_of(place)
        self._inside: dict[int, Any] = {}
        """By their id, the results of the call's steps."""
        self.computed, self.is_wrong = 0, False

    def evaluate(self, step: Step) -> Sequence[Value]:
        if _call_of(step.place) != self._call:
            for one in step.operands:
                self.leaves_call(one)
            return super().evaluate(step)
        step.operands = [one if id(one.real) in self._inside else Value(one.real) for one in step.operands]
        values = super().evaluate(step)
        self._inside.update({id(one.real): one.real for one in values})
        self.computed += not (step.op.only_picks or step.op.is_cast)
        return values

    def leaves_call(self, value: Value) -> None:
        if id(value.real) in self._inside and is_float(value.real):
            dtype = value.history.narrowest or dtype_of(value.real)
            with np.errstate(all="ignore"):
                nearest = value.best.astype(value.real.dtype)
            self.is_wrong |= norm_apart(value.real, nearest) > harmful(dtype)
