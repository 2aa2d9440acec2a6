"""Whether a fragile formula is the fault of the library's function that holds it."""

from typing import Any

import numpy as np

from opdiff.cases import dtype_of
from opdiff.model import truths
from opdiff.model.causes.run import Run
from opdiff.model.formula import harmful, norm_apart
from opdiff.model.jaxprs import is_inexact
from opdiff.model.value import Maker, Value
from opdiff.model.walk import Step, Walk

# What these lose follows from the problem's condition, however they are written.
_ILL_CONDITIONED = ("reduce_sum", "cumsum", "dot_general", "conv_general_dilated")


def is_library_s_fault(run: Run, maker: Maker, overflows: bool) -> bool:
    """It is if the call loses half of its digits on the very operands that it got, and its result fits."""
    is_conditioning = maker.primitive in _ILL_CONDITIONED or not truths.has_unique_result(maker.primitive)
    if not maker.place.function or (is_conditioning and not overflows):
        return False
    walk = _CallAlone(run, maker)
    for output in run.again(walk):
        walk.leaves_call(output)
    return walk.is_wrong and walk.computed > 1


class _CallAlone(Walk):
    """The shadow starts anew where values enter the call."""

    stays_inside = True

    def __init__(self, run: Run, maker: Maker) -> None:
        super().__init__(run.source, programs=run.programs)
        self._call = maker.place.call
        self._inside: dict[int, Any] = {}
        """By their id, the results of the call's equations."""
        self.computed, self.is_wrong = 0, False

    def _compute(self, step: Step, equation: Any, operands: list[Value]) -> list[Value]:
        if step.place.call != self._call:
            for one in operands:
                self.leaves_call(one)
            return super()._compute(step, equation, operands)
        own = [one if id(one.real) in self._inside else Value(one.real) for one in operands]
        values = super()._compute(step, equation, own)
        self._inside.update({id(one.real): one.real for one in values})
        self.computed += step.primitive not in (*truths.MOVES, "convert_element_type")
        return values

    def leaves_call(self, value: Value) -> None:
        if id(value.real) in self._inside and is_inexact(value.real):
            dtype = value.history.narrowest or dtype_of(value.real)
            with np.errstate(all="ignore"):
                nearest = value.best.astype(value.real.dtype)
            self.is_wrong |= norm_apart(value.real, nearest) > harmful(dtype)
