"""Errors that no single equation multiplies, but that pile up or that one rounding leaves."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from opdiff.cases import DTYPES, dtype_of, widen
from opdiff.checks.formula import VICTIM, is_narrow
from opdiff.checks.libraries import is_library_s_fault
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import Element, Run
from opdiff.checks.shares import effect_of
from opdiff.graph import SUMS, History, Maker, Step, Value
from opdiff.judge import Blame
from opdiff.judge.apart import harmful, norm_apart

_ROUNDINGS = 64
"""An output that is this many roundings of its narrowest dtype from float64 needs a reason."""
_MANY_SUMS = 16
_RUNNING_SUMS = ("reduce_sum", "cumsum", "scatter-add", "scatter_add")
_MOST_TRIES = 3
_LEAST_SHARE = 0.3
"""A line answers for an output if this much of its error goes away when the line is right."""
_MOSTLY = 0.75


def far_outputs(run: Run) -> list[int]:
    """The outputs that are much further from float64 than their dtypes explain, the worst first."""
    excused = run.right_together()
    far = [at for at, value in run.floats().items() if at not in excused and _is_far(value, run.first.sums)]
    return sorted(far, key=lambda at: -run.outputs[at].error)


def _is_far(value: Value, sums: Mapping[str, int]) -> bool:
    dtype = value.history.narrowest or dtype_of(value.real)
    if value.error <= harmful(dtype) or not is_narrow(value.history):
        return False
    # Rounding errors of a sum that all lean one way need no margin.
    summed = [one.error for one in value.history.growth.values() if _accumulates(one.maker, sums)]
    leans = max(summed, default=0) > _MOSTLY * value.error and _typical_error(value) > harmful(dtype) / 4
    return leans or value.error > _ROUNDINGS * dtype.roundoff


def _accumulates(maker: Maker, sums: Mapping[str, int]) -> bool:
    is_repeated = maker.swallowed is not None and sums.get(maker.place.line, 0) >= _MANY_SUMS
    return is_repeated or maker.op in _RUNNING_SUMS


def source_of_error(step: Step, sums: Mapping[str, int]) -> Maker | None:
    """An earlier line whose loss this equation only brings to light."""
    growth = History.of(step.operands).growth.values()
    earlier = [one for one in growth if one.maker.place.line != step.place.line]
    if not earlier or (most := max(earlier, key=lambda one: one.error)).error < 0.5 * step.inherited:
        return None
    maker = most.maker
    piles_up = (
        sums.get(maker.place.line, 0) >= _MANY_SUMS and most.error > _MANY_SUMS * DTYPES[maker.dtype].roundoff
    )
    # A difference can be written otherwise. A function such as sin can only be given more bits.
    is_cast = maker.op == "convert_element_type" and step.op.name not in SUMS
    return maker if (piles_up and maker.swallowed is not None) or is_cast or most.error > 0.5 else None


def rounding_at(run: Run, maker: Maker, element: Element, share: float) -> CheckResult:
    is_repeated = bool(maker.place.rounds) or run.first.sums[maker.place.line] >= _MANY_SUMS
    reason = "swallows" if is_repeated and maker.swallowed else "piles up" if is_repeated else "rounds off"
    value = run.outputs[element.output]
    error = norm_apart(value.real, value.best)
    fault = run.fault_at(element, reason, {"norm": error, "share": maker.swallowed})
    is_theirs = maker.swallowed is None and is_library_s_fault(run, maker, False)
    fault = replace(
        fault, error=error if np.isfinite(error) else None, blame=Blame.SUBJECT if is_theirs else fault.blame
    )
    return CheckResult("rounding", maker, fault, share, run.symptoms(element))


def explain_far_outputs(run: Run, named: Collection[str]) -> Iterator[CheckResult]:
    """The lines that answer for the far outputs. `named` are the lines that have a finding already."""
    lines, tries, unexplained = set(named), 0, []
    for at in far_outputs(run):
        makers = _largest_first(run.outputs[at])[:_MOST_TRIES]
        if (named and run.outputs[at].has(VICTIM)) or any(one.place.line in lines for one in makers[:1]):
            continue
        tries += 1
        for maker in makers if tries <= _MOST_TRIES else ():
            if (line := maker.place.line) in lines:
                break
            if effect_of(run, line, only=at).share >= _LEAST_SHARE:
                yield rounding_at(run, maker, run.worst(at), effect_of(run, line).share)
                lines.add(line)
                break
        else:
            unexplained.append(at)
    yield from (_unexplained(run, at) for at in unexplained[:1])


def _unexplained(run: Run, output: int) -> CheckResult:
    value, element = run.outputs[output], run.worst(output)
    fault = replace(run.fault_at(element, "unexplained", {"norm": value.error}), error=value.error)
    maker = replace(WHOLE, dtype=(value.history.narrowest or dtype_of(value.real)).name)
    return CheckResult("rounding", maker, fault, None, run.symptoms(element))


def _largest_first(value: Value) -> list[Maker]:
    return [one.maker for one in sorted(value.history.growth.values(), key=lambda one: -one.error)]


def _typical_error(value: Value) -> float:
    with np.errstate(all="ignore"):
        errors = np.abs(widen(value.real) - value.best) / np.abs(value.best)
    return float(np.mean(np.minimum(errors[np.isfinite(errors)], 1)))
