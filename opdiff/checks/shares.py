"""What the outputs would be if one line were right, found by running the graph again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opdiff.cases import Array, dtype_of, identical, widen
from opdiff.checks.formula import FormulaRun
from opdiff.checks.run import Element, Run, pooled_error
from opdiff.graph import Call, Graph, LoopWatch, Node, Step, Value, is_float
from opdiff.judge.apart import error_of, harmful, norm_apart

_ROUNDS_OP_BY_OP = 256
_ROUNDINGS = 64
"""A line that moves the outputs by fewer roundings than these does not matter."""


@dataclass(frozen=True)
class Effect:
    """What it does to the outputs if one line is right."""

    share: float
    changes_outputs: bool
    """Whether they move by more than rounding does."""
    element: Element | None
    """The worst element of the output that gains most."""


def shares_of(parts: Sequence[float], rest: float = 0.0) -> list[float]:
    """Each cause's share of a gap. `parts` has what each makes of it, and `rest` what is left without them.

    An infinite part leaves the finite ones no share.
    """
    if any(map(math.isinf, parts)):
        parts, rest = list(map(math.isinf, parts)), 0.0
    return [one / (sum(parts) + rest) if one > 0 else 0.0 for one in parts]


def share_removed(whole: float, left: float) -> float:
    """The share of the one cause without which a gap shrinks from `whole` to `left`."""
    return shares_of([whole - left], left)[0]


def effect_of(run: Run, line: str, is_kernel: bool = False, only: int | None = None) -> Effect:
    """A right formula gives the shadow, and a right kernel the truth for the operands that it got.

    With `only`, the share is that of this one output's error.
    """
    corrected = run.again(_Corrected(line, is_kernel))
    # What the line itself returns would be right too, whether or not its dtype can hold that.
    right = [
        Value(one.best) if not is_kernel and one.maker and one.maker.place.line == line else one
        for one in corrected
    ]
    groups = run.groups() if only is None else [[only]]
    counts = any(_not_finite([run.outputs[at] for at in group]) for group in groups)

    def measured(measure: Callable[[Sequence[Value]], float]) -> Iterator[Array]:
        for values in (run.outputs, right):
            yield np.array([measure([_news(run, at, values[at]) for at in group]) for group in groups])

    before, after = measured(_not_finite if counts else _error)
    whole, left = (
        float(np.linalg.norm(one, 1 if counts else 2)) if groups else 0.0 for one in (before, after)
    )
    if counts and left >= whole:  # The NaN is another line's, and this one may harm a finite output.
        before, after = measured(_error)
    gaining = groups[np.argmax(np.where(before > 0, before - after, -np.inf))] if whole else []
    output = max(gaining, key=lambda at: _size_of_error(run.outputs[at]), default=None)
    pairs = (
        (old, corrected[at])
        for at, old in enumerate(run.outputs)
        if not run.is_only_count(at, corrected[at].real)
    )
    return Effect(
        share_removed(whole, left),
        any(_is_changed(old.real, new.real) for old, new in pairs),
        None if output is None else run.worst(output),
    )


def _is_changed(old: Array, new: Array) -> bool:
    if not is_float(old):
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
    """How many elements are not finite, apart from those of a mask that passes through."""
    wrong = (~np.isfinite(one.real) & (np.isfinite(one.best) | bool(one.history.origin)) for one in values)
    return sum(map(np.count_nonzero, wrong))


def _error(values: Sequence[Value]) -> float:
    return min(pooled_error(values) if values[1:] else error_of(values[0].real, values[0].best), 1e100)


class _Corrected(FormulaRun):
    """A run in which one line is right."""

    def __init__(self, line: str, is_kernel: bool) -> None:
        super().__init__()
        self._line, self._is_kernel, self.stays_inside = line, is_kernel, not is_kernel
        self._out_of_range: dict[int, Array] = {}
        """By their id, right values that the dtype cannot hold. What uses one is corrected too."""

    def opens_round(self, watch: LoopWatch) -> bool:
        return self.rounds[-1] < _ROUNDS_OP_BY_OP or super().opens_round(watch)

    def whole_round(self, body: Graph, arguments: list[Value]) -> list[Value] | None:
        if (results := super().whole_round(body, arguments)) is None or self._is_kernel:
            return results
        return [
            _as(one, one.best) if one.maker and one.maker.place.line == self._line else one for one in results
        ]

    def apply(self, node: Node, operands: list[Value]) -> list[Value]:
        values = super().apply(node, operands)
        is_whole = isinstance(node.op, Call) and node.op.is_kernel and self._is_kernel
        return (
            [_as(one, one.best) for one in values] if is_whole and node.place.line == self._line else values
        )

    def evaluate(self, step: Step) -> Sequence[Value]:
        values = super().evaluate(step)
        if step.place.line != self._line and not any(id(one) in self._out_of_range for one in step.reals):
            return values
        if self._is_kernel:
            return list(map(_as, values, exact)) if (exact := step.op.wide(step.reals)) else values
        if any(fault.true_value is not None and not np.isfinite(fault.true_value) for fault in step.faults):
            return list(map(_made_finite, values))
        corrected = [_as(one, one.best) for one in values]
        for one in (one for one in corrected if is_float(one.real)):
            with np.errstate(all="ignore"):
                if (np.abs(widen(one.real) - one.best) > np.abs(one.best) / 2).any():
                    self._out_of_range[id(one.real)] = one.real
        return corrected


def _as(value: Value, exact: Array) -> Value:
    if not is_float(value.real):
        return value
    with np.errstate(all="ignore"):
        real = np.array(np.broadcast_to(exact, value.real.shape), value.real.dtype)
    return replace(value, real=real, error=error_of(real, value.best))


def _made_finite(value: Value) -> Value:
    """Where float64 has no finite result either, any finite one will do to see what follows from it."""
    if not is_float(value.real):
        return value
    return Value(np.where(np.isfinite(value.real), value.real, np.ones((), value.real.dtype)))
