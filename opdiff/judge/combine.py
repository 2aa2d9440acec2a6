"""One verdict from the verdicts on parts of a case."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opdiff.judge.fault import Blame, Cause, Fault, literal
from opdiff.judge.verdict import Status, Verdict

WORST_FIRST = (
    *(Status.CRASH, Status.TIMEOUT, Status.ERROR, Status.DIFF, Status.KNOWN),
    *(Status.CLOSE, Status.EXACT, Status.RECORDED, Status.UNSUPPORTED),
)


def combine(parts: Sequence[Verdict]) -> Verdict:
    """Each figure of the parts must be a maximum or a flag."""
    faults: dict[tuple[Cause, Blame, int], Fault] = {}
    figures: dict[str, Any] = {}
    for part in parts:
        for fault in part.faults:
            key = fault.cause, fault.blame, fault.output
            faults[key] = _worse(faults[key], fault) if key in faults else fault
        for name, value in part.figures.items():
            figures[name] = (min if name == "all_close" else max)(figures.get(name, value), value)
    status = min((part.status for part in parts), key=WORST_FIRST.index)
    note, unchecked = (
        next(filter(None, (getattr(one, name) for one in parts)), "") for name in ("note", "unchecked")
    )
    return Verdict(status, tuple(faults.values()), figures, note, unchecked=unchecked)


def _worse(first: Fault, second: Fault) -> Fault:
    """With the larger error for its example, or else the input that is shorter to write."""
    worst = max(first, second, key=lambda one: (one.excess or 0, -sum(len(literal(x)) for x in one.inputs)))
    largest = max(worst, first, second, key=lambda one: -1 if one.ulp is None else one.ulp)
    reach = min(first.reach, second.reach, key=lambda one: one.rank)
    return replace(
        worst,
        elements=first.elements + second.elements,
        ulp=largest.ulp,
        reach=reach,
        largest_inputs=largest.largest_inputs or (() if largest is worst else largest.inputs),
        side_ulps=tuple(map(max, first.side_ulps, second.side_ulps)),
    )
