"""Indices and branches that rounding has changed, and how far they move the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdiff.cases import DTYPES, dtype_of
from opdiff.checks.formula import VICTIM
from opdiff.checks.result import CheckResult
from opdiff.checks.run import Run
from opdiff.checks.shares import share_removed
from opdiff.errors import Unchecked
from opdiff.graph import History, Maker, Step, Value, is_float
from opdiff.graph.choices import BACKWARD, ChoosingRun
from opdiff.judge.apart import error_of, harmful, is_noise

_MOST_LINES = 8
"""Each line costs a run."""
_NEAR_TIES = 16
"""Near ties explain this many times as large a share of changed integers as half of the digits is."""
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def changed_choices(run: Run) -> Iterator[CheckResult]:
    """A choice is a finding if it costs half of the digits of what it is made from, and otherwise a note."""
    steps = [one for one in run.first.choices.values() if not any(map(_has_other_fault, one.operands))]
    if (true := run.in_float64) is None:
        first = next(iter(run.first.choices.values()))
        why = "rounding changes its choice, and with that of float64 a loop does not end"
        yield CheckResult.not_checked("choice", _maker(first), why)
        return
    total = max(_movements(run.outputs, true.outputs), default=0.0) if steps else 0.0
    suspects = [one for one in steps if total > harmful(DTYPES[_maker(one).dtype])][:_MOST_LINES]
    results = {step: result for step in suspects if (result := _result(run, true, step))}
    yield from results.values()
    if total and (others := [f"{one.op.name} at {one.place.line}" for one in steps if one not in results]):
        run.notes.append(
            f"rounding changes the choices of {', '.join(others[:_MOST_LINES])}, "
            f"and all such changes move the outputs by {total:.2g}"
        )


def _has_other_fault(value: Value) -> bool:
    return value.has(VICTIM) or bool(value.history.origin)


def _maker(step: Step) -> Maker:
    """The step, with the narrowest dtype in which its operands were rounded."""
    maker = step.maker(max(step.operands, key=lambda one: one.error).real)
    return replace(maker, dtype=(History.of(step.operands).narrowest or DTYPES[maker.dtype]).name)


def _movements(before: Sequence[Value], after: Sequence[Value]) -> list[float]:
    """How far each output is apart in two runs in float64. What is mere noise there does not count."""
    pairs = zip(before, after, strict=True)
    return [
        0.0 if is_noise(old.real, new.best, dtype_of(old.real)) else error_of(old.best, new.best)
        for old, new in pairs
    ]


def _result(run: Run, true: Run, step: Step) -> CheckResult | None:
    try:
        outputs = run.again(ChoosingRun(run.first, step.place.line))
    except Unchecked:
        outputs = list(true.outputs)
    movements, maker = _movements(run.outputs, outputs), _maker(step)
    limit = harmful(DTYPES[maker.dtype])
    for at, value in enumerate(outputs):
        # At a kink, as that of a ReLU, the values hardly move, and the slope of either side is right.
        is_at_kink = step.op.name in _COMPARISONS and value.has(BACKWARD)
        is_near_tie = not is_float(value.real) and (
            movements[at] <= _NEAR_TIES * limit or run.is_only_count(at, value.real)
        )
        movements[at] = 0.0 if is_at_kink or is_near_tie else movements[at]
    if (norm := max(movements)) <= limit:
        return None
    element = true.worst(at := movements.index(norm))
    real, wide = next(pair for pair in zip(step.outputs, step.chosen, strict=True) if not is_float(pair[0]))
    count = int(np.count_nonzero(real != wide))
    facts = {"count": count, "size": real.size, "norm": norm}
    fault = replace(
        true.fault_at(element, "other choice" if is_float(outputs[at].real) else "other integers", facts),
        elements=count,
        error=norm,
    )
    share = share_removed(true.outputs[at].error, error_of(outputs[at].real, true.outputs[at].best))
    return CheckResult("choice", maker, fault, share, true.symptoms(element))
