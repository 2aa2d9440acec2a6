"""What the outputs would be if one line were right, found by walking the model again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of, identical, widen
from opdiff.model.causes.run import Element, Run, pooled_error
from opdiff.model.equation import stored_form
from opdiff.model.formula import error_of, harmful, norm_apart
from opdiff.model.jaxprs import is_inexact
from opdiff.model.value import Value
from opdiff.model.walk import Step, Walk

_ROUNDS_TAKEN_APART, _ROUNDINGS = 256, 64


@dataclass(frozen=True)
class Effect:
    """Of one line's being right."""

    share: float
    """Of the outputs' error that goes away."""
    changes_outputs: bool
    """By more than rounding does."""
    element: Element | None
    """The worst one of the output that gains most."""


def effect_of(run: Run, line: str, is_kernel: bool = False, only: int | None = None) -> Effect:
    """A right formula gives the shadow, and a right kernel the truth for the operands that it got.

    With `only`, the share is that of this one output's error.
    """
    mended = run.again(_Mending(run, line, is_kernel))
    # What the line itself returns would be right too, whether or not its dtype can hold that.
    right = [
        Value(one.best) if not is_kernel and one.maker and one.maker.place.line == line else one
        for one in mended
    ]
    groups = run.groups() if only is None else [[only]]
    counts = any(_not_finite([run.outputs[at] for at in group]) for group in groups)
    before, after = (
        np.array(
            [
                (_not_finite if counts else _error)([_news(run, at, values[at]) for at in group])
                for group in groups
            ]
        )
        for values in (run.outputs, right)
    )
    whole, left = (
        float(np.linalg.norm(one, 1 if counts else 2)) if groups else 0.0 for one in (before, after)
    )
    gaining = groups[np.argmax(np.where(before > 0, before - after, -np.inf))] if whole else []
    output = max(gaining, key=lambda at: _size_of_error(run.outputs[at]), default=None)
    pairs = zip(run.outputs, mended, strict=True)
    return Effect(
        max(1 - left / whole, 0) if whole else 0.0,
        any(_is_changed(stored_form(old.real), stored_form(new.real)) for old, new in pairs),
        None if output is None else run.worst(output),
    )


def _is_changed(old: Array, new: Array) -> bool:
    if not is_inexact(old):
        return not identical(old, new)
    dtype = dtype_of(old)
    return norm_apart(old, new) > min(_ROUNDINGS * dtype.roundoff, harmful(dtype) / 4)


def _size_of_error(value: Value) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(widen(value.real) - value.best).sum(), nan=np.inf))


def _news(run: Run, output: int, value: Value) -> Value:
    """Of an updated argument, only the update is the model's work."""
    before = next((one[output] for one in run.updates.values() if output in one and len(one) > 1), None)
    if before is None:
        return value
    return replace(value, real=widen(value.real) - widen(before), shadow=widen(value.best) - widen(before))


def _not_finite(values: Sequence[Value]) -> float:
    """Without a mask that passes through."""
    wrong = (~np.isfinite(one.real) & (np.isfinite(one.best) | bool(one.history.origin)) for one in values)
    return sum(map(np.count_nonzero, wrong))


def _error(values: Sequence[Value]) -> float:
    return min(pooled_error(values) if values[1:] else error_of(values[0].real, values[0].best), 1e100)


class _Mending(Walk):
    def __init__(self, run: Run, line: str, is_kernel: bool) -> None:
        super().__init__(run.source, programs=run.programs)
        self._line, self._is_kernel = line, is_kernel
        self.stays_inside = not is_kernel
        self._out_of_range: dict[int, Array] = {}
        """By their id, right values that the dtype cannot hold. What uses one is mended too."""
        self.loops.first_rounds = _ROUNDS_TAKEN_APART
        if not is_kernel:
            self.loops.amend = lambda one: (
                _as(one, one.best) if one.maker and one.maker.place.line == line else one
            )

    def _compute(self, step: Step, equation: Any, operands: list[Value]) -> list[Value]:
        values = super()._compute(step, equation, operands)
        if step.place.line != self._line and not any(id(one.real) in self._out_of_range for one in operands):
            return values
        if self._is_kernel:
            assert step.program is not None
            exact = step.program.in_float64(step.operands, step.operands)
            return list(map(_as, values, exact)) if exact else values
        if any(fault.true_value is not None and not np.isfinite(fault.true_value) for fault in step.faults):
            return list(map(_made_finite, values))
        mended = [_as(one, one.best) for one in values]
        for one in (one for one in mended if is_inexact(one.real)):
            with np.errstate(all="ignore"):
                if (np.abs(widen(one.real) - one.best) > np.abs(one.best) / 2).any():
                    self._out_of_range[id(one.real)] = one.real
        return mended


def _as(value: Value, exact: Array) -> Value:
    if not is_inexact(value.real):
        return value
    with np.errstate(all="ignore"):
        real = np.array(np.broadcast_to(exact, value.real.shape), value.real.dtype)
    return replace(value, real=real, error=error_of(real, value.best))


def _made_finite(value: Value) -> Value:
    """Where float64 has no finite result either, any finite one will do to see what follows from it."""
    if not is_inexact(value.real):
        return value
    return Value(np.where(np.isfinite(value.real), value.real, np.ones((), value.real.dtype)))
