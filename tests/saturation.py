"""A softmax with rows that are exactly one-hot, although several of their entries are not masked.

It is a check as docs/architecture.md describes one, and is not in `CHECKS`: such a row is no wrong number.
"""

from collections.abc import Iterator

import numpy as np

from opdiff.cases import Array, widen
from opdiff.checks.result import CheckResult
from opdiff.checks.run import Run
from opdiff.graph import ShadowRun, Step
from opdiff.judge import Blame, Cause, Diagnosis, Fault

_MASKED = 9e3
"""A logit this far below its row's largest counts as masked. The mildest usual mask is -1e4."""


def saturated_softmaxes(run: Run) -> Iterator[CheckResult]:
    results: dict[str, CheckResult] = {}
    exponents: dict[int, Array] = {}  # Only the latest exp's, by its step's number.

    def observe(step: Step) -> None:
        if not step.is_live or step.place.line in results:
            return
        if step.op.name == "exp":
            exponents.clear()
            exponents[step.number] = step.reals[0]
        elif found := _softmax_of(step, exponents):
            rows = _saturated(step.outputs[0], *found)
            if rows.any():
                reason = f"its softmax saturates: {rows.sum()} of {rows.size} rows are exactly one-hot"
                fault = Fault(Cause.ACCURACY, Blame.NEITHER, reason=reason, diagnosis=Diagnosis.FORMULA)
                results[step.place.line] = CheckResult("saturated_softmax", step.maker(), fault)

    if any(node.op.name in ("exp", "softmax") for node in run.graph.walk()):
        run.again(ShadowRun(observe))
    yield from results.values()


def _softmax_of(step: Step, exponents: dict[int, Array]) -> tuple[Array, tuple[int, ...]] | None:
    """The logits and the axes, if the step is a softmax or the division that ends one."""
    if step.op.name == "softmax":
        return (step.reals[0], tuple(step.op.params["axes"])) if step.reals[0].ndim else None
    if step.op.name != "div" or len(step.operands) != 2 or not (maker := step.operands[0].maker):
        return None
    top, bottom = step.reals
    logits = exponents.get(maker.number)
    if logits is None or logits.shape != top.shape or bottom.ndim > top.ndim or top.dtype.kind == "c":
        return None
    shape = (1,) * (top.ndim - bottom.ndim) + bottom.shape
    axes = tuple(at for at, size in enumerate(shape) if size == 1)
    is_sum = np.isclose(widen(top).sum(axes, keepdims=True), widen(bottom), rtol=0.02, atol=0, equal_nan=True)
    return (logits, axes) if axes and is_sum.all() else None


def _saturated(result: Array, logits: Array, axes: tuple[int, ...]) -> Array:
    """For each row, whether it is one-hot and has several entries that are not masked."""
    result, logits = widen(result), widen(logits)
    unmasked = logits > logits.max(axes, keepdims=True, initial=-np.inf) - _MASKED
    is_one_hot = ((result != 0).sum(axes) == 1) & (result == 1).any(axes)
    return np.asarray(is_one_hot & (unmasked.sum(axes) > 1))
