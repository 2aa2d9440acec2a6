"""Roundings that float64 cannot undo. Such a value is moved by one rounding, to see what follows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of, widen
from opdiff.cases.dtypes import map_parts
from opdiff.cases.memory import largest
from opdiff.checks.formula import VICTIM, FormulaRun
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import Run
from opdiff.graph import Given, Maker, Node, Op, Role, ShadowRun, Step, Value, is_float
from opdiff.graph.values import scale_of
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import gaps, harmful, is_noise, relative_error

_MOST_TABLES = 8
"""Each table costs a run."""
_ROUNDINGS = 16
"""A table whose rounding moves the outputs by fewer roundings than these does what any weight does."""
_NO_DIGITS, _NOISE = 1e-3, 2.0**-41
"""An output that moves by the first relatively, and by less than the second, is mathematically 0."""
_EXACT_OPS = {"abs", "neg", "sign", "max", "min", "clamp", "floor", "ceil", "round", "iota"}
_EXACT_OPS |= {"reduce_max", "reduce_min", "sort", "top_k"}
_WIDEST = ("float64", "complex128")
_LOW_BITS = np.uint64((1 << 26) - 1)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def rounded_tables(run: Run) -> Iterator[CheckResult]:
    """The tables that were rounded while tracing, and whose rounding costs half of the digits."""
    tables = {
        node.op: node.op.value
        for node in run.graph.walk()
        if isinstance(node.op, Given) and node.role is Role.ARGUMENT and node.op.roundoff and node.is_live
    }
    if not tables or not _is_harmful(_table_movement(run, tables)[1], min(op.roundoff for op in tables)):
        return
    for number, (op, table) in enumerate(list(tables.items())[:_MOST_TABLES], 1):
        output, norm = _table_movement(run, [op])
        if _is_harmful(norm, op.roundoff) and (maker := run.first.first_uses.get(id(table))):
            yield _result(run, f"table{number}", maker, "rounded table", output, norm)


def _is_harmful(norm: float, roundoff: float) -> bool:
    return norm > max(roundoff**0.5 / 2, _ROUNDINGS * roundoff)


def _table_movement(run: Run, tables: Collection[Op]) -> tuple[int, float]:
    """The output that moves most, and how far."""
    moved, excused = _TablesNudged(tables).run(run.graph), run.right_together()
    norms = {
        at: relative_error(moved[at].best, one.best)
        for at, one in run.floats().items()
        if at not in excused and not is_noise(one.real, one.best, dtype_of(one.real))
    }
    return max(norms.items(), key=lambda pair: pair[1], default=(0, 0.0))


class _TablesNudged(ShadowRun):
    def __init__(self, tables: Collection[Op]) -> None:
        super().__init__()
        self._tables = tables

    def given(self, node: Node) -> Value:
        value = super().given(node)
        if node.op not in self._tables:
            return value
        best = widen(value.best)
        return Value.of(value.real, best * (1 + node.op.roundoff / 2 * _signs(best)), value.history)


def lost_float64_digits(run: Run) -> Iterator[CheckResult]:
    """For a model that is itself in float64, the first line that multiplies one rounding until it shows."""
    is_in_float64 = any(one.dtype in _WIDEST and one.inputs for one in run.graph.walk())
    if not is_in_float64 or any(one.has(VICTIM) for one in run.outputs):
        return
    faulty: dict[int, Maker] = {}

    def observe(step: Step) -> None:
        if step.faults:
            faulty[step.number] = step.maker()

    moved, excused = run.again(ResultsNudged(observe)), run.right_together()
    size = max((scale_of(one.real) for one in run.operands if is_float(one.real)), default=1)
    floor = _NOISE * min(size, 1)
    for at, value in run.floats().items():
        norm = relative_error(value.best, moved[at].best)
        is_zero = norm > _NO_DIGITS and largest(gaps, value.best, moved[at].best)[0] < floor
        if at in excused or is_zero or norm <= harmful(dtype_of(value.real)):
            continue
        growth = max(moved[at].history.growth.values(), key=lambda one: one.error, default=None)
        maker = faulty.get(moved[at].history.marks.get(VICTIM, 0)) or (growth.maker if growth else WHOLE)
        yield _result(run, "rounding", replace(maker, dtype=value.real.dtype.name), "loses float64", at, norm)
        return


class ResultsNudged(FormulaRun):
    """The shadow of each float64 result is moved by one rounding, and so shows how uncertain that is."""

    def has_wider_shadow(self, step: Step) -> bool:
        return True

    def shadows(self, step: Step, reals: Sequence[Array]) -> Sequence[Any]:
        shadows = super().shadows(step, reals)
        operands = [part for one in step.reals if one.dtype.name in _WIDEST for part in (one.real, one.imag)]
        # What is computed from whole numbers is often exact, and a later step may rely on that.
        is_short = not any((one.view(np.uint64) & _LOW_BITS).any() for one in operands)
        if is_short or step.op.role is Role.MOVE or step.op.only_copies or step.op.name in _EXACT_OPS:
            return shadows
        pairs = zip(shadows, reals, strict=True)
        return [
            map_parts(_nudged, one, real) if one is not None and real.dtype.name in _WIDEST else one
            for one, real in pairs
        ]


def _nudged(shadow: Array, real: Array) -> Array:
    return np.where(np.isfinite(shadow) & (shadow != 0), np.nextafter(shadow, _signs(real) * np.inf), shadow)


def _signs(values: Array) -> Array:
    """A random sign for each float64. Equal values get the same one, since they are rounded alike."""
    with np.errstate(over="ignore"):
        bits = values.view(np.uint64)
        return np.where((bits ^ bits >> np.uint64(32)) * _ODD >> np.uint64(63), 1.0, -1.0)


def _result(run: Run, variant: str, maker: Maker, reason: str, output: int, norm: float) -> CheckResult:
    """No run gives the right value, so it has neither that nor a script."""
    facts = {"name": run.output_name(output), "norm": norm}
    fault = Fault(Cause.ACCURACY, Blame.NEITHER, reason=reason, facts=facts, diagnosis=Diagnosis.FORMULA)
    return CheckResult(variant, maker, replace(fault, error=norm if np.isfinite(norm) else None))
