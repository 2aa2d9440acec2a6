"""The smallest inputs that still show a fault."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from opdiff.cases import Array
from opdiff.engine.investigate.trial import Trial
from opdiff.judge import Fault
from opdiff.report.script import fits_a_script

Inputs = Sequence[Array]
# Kernels change at the width of a vector, and at a few larger sizes.
_LENGTHS = (1, 2, 8, 16, 17, 32, 64, 256, 1024, 4096)
_PIECES = (2, 8)
# Of all the inputs that one search tries. Bisecting a model's largest operands would take minutes.
_MOST_BYTES = 1 << 29


def failing_call(trial: Trial, inputs: Inputs) -> Inputs:
    """Only the draws of the call that has the worst element."""
    fault, rows = trial.fault, trial.program.rows_per_call or 1
    if trial.program.pointwise and fault.place is not None:
        size = math.prod(np.broadcast_shapes(*(one.shape[1:] for one in inputs)))
        draw = fault.place // size
    else:
        draw = fault.draw or 0
    return [one[draw - draw % rows :][:rows] for one in inputs]


class Shrinker:
    """Each step keeps a change only if the fault stays."""

    def __init__(self, trial: Trial, inputs: Inputs, fault: Fault) -> None:
        self._trial, self.inputs, self.fault = trial, inputs, fault
        self._bytes_tried = 0

    def _keeps(self, inputs: Inputs) -> bool:
        if self._bytes_tried > _MOST_BYTES:
            return False
        self._bytes_tried += sum(one.nbytes for one in inputs)
        if fault := self._trial.fault_on(inputs):
            self.inputs, self.fault = inputs, fault
        return bool(fault)

    def locate(self) -> bool:
        """Judge the failing call alone, so that the fault's place is one within it. False if it passes."""
        return self._keeps(self.inputs)

    def run(self) -> None:
        program = self._trial.program
        if not self.locate() or program.rows_per_call or not self.inputs:
            return
        if program.pointwise and self.fault.place is not None:
            self._to_one_element(self.fault.place)
        elif program.resizable:
            for length in sorted({length for one in self.inputs for length in one.shape[1:]}, reverse=True):
                self._shorten(length)
            if fits_a_script(self.inputs):
                self._simplify()

    def _to_one_element(self, place: int) -> None:
        shape = np.broadcast_shapes(*(one.shape[1:] for one in self.inputs))
        values = [np.broadcast_to(one[0, ...], shape).flat[place] for one in self.inputs]
        whole = [one.shape[1:] == shape for one in self.inputs]
        for dims in [*((length,) for length in _LENGTHS if length < math.prod(shape)), shape]:
            pairs = zip(values, whole, self.inputs, strict=True)
            if self._keeps(
                [np.full((1, *(dims if full else ())), value, one.dtype) for value, full, one in pairs]
            ):
                return

    def _shorten(self, length: int) -> None:
        """All axes of one length together, since they may have to match."""
        original = self.inputs
        for ends in (lambda count: slice(length - count, None), lambda count: slice(count)):
            cut = partial(_cut, original, length, ends)
            if any(self._keeps(cut(count)) for count in _LENGTHS[:2] if count < length):
                return
            if length > 3 and self._keeps(cut(length - 1)):
                passing, failing = 2, length - 1
                while failing - passing > 1:
                    middle = (passing + failing) // 2
                    passing, failing = (passing, middle) if self._keeps(cut(middle)) else (middle, failing)
                return

    def _simplify(self) -> None:
        for at in range(len(self.inputs)):
            operand = self.inputs[at]
            places = np.arange(operand.size).reshape(operand.shape)
            masks = [
                places * count // max(operand.size, 1) == piece for count in _PIECES for piece in range(count)
            ]
            for number, mask in enumerate([np.isfinite(operand), *masks]):
                simpler = np.where(mask, np.ones((), operand.dtype), self.inputs[at])
                if self._keeps([*self.inputs[:at], simpler, *self.inputs[at + 1 :]]) and not number:
                    break


def _cut(inputs: Inputs, length: int, ends: Callable[[int], slice], count: int) -> Inputs:
    return [
        np.array(
            one[(slice(None), *(ends(count) if size == length else slice(None) for size in one.shape[1:]))]
        )
        for one in inputs
    ]
