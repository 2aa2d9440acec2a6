"""One side of a case, and whether it gives the same bits again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from opdiff.cases import Array
from opdiff.judge import Blame, Cause, Fault, Status
from opdiff.judge.stability import instability
from opdiff.runners.base import Runner
from opdiff.runners.program import Runnable
from opdiff.store import Outcome, Site

_SMALLER_BATCHES = (1, 3)


@dataclass(frozen=True)
class Side:
    role: Blame
    """Subject or baseline."""
    site: Site
    runner: Runner
    program: Runnable
    note: str = ""

    def run(self, inputs: Sequence[Array]) -> Outcome:
        return self.runner.run(self.program, inputs)


Run = Callable[[Side, Sequence[Array]], Outcome]


def instabilities(run: Run, inputs: Sequence[Array], outcomes: Sequence[tuple[Side, Outcome]]) -> list[Fault]:
    """`outcomes` has the subject's, and then that of a live baseline."""
    (subject, ours), *others = outcomes
    faults = [_repeated(run, subject, inputs, ours)]
    for baseline, theirs in others:
        if (baseline.site, baseline.program.key) != (subject.site, subject.program.key):
            faults.append(_repeated(run, baseline, inputs, theirs))
        elif theirs.status is Status.RECORDED:
            faults[0] = instability(inputs, ours.outputs, theirs.outputs, Blame.SUBJECT) or faults[0]
    return [fault for fault in faults if fault]


def _repeated(run: Run, side: Side, inputs: Sequence[Array], first: Outcome) -> Fault | None:
    """Run every call again. Under `vmap`, also run the first rows in smaller batches.

    One call is enough for an elementwise op. In any other, the order of a sum may vary in one draw alone, as
    where indices repeat.
    """
    if first.status is not Status.RECORDED:
        return None
    rows = side.program.rows_per_call
    draws = (rows or 1) if side.program.pointwise else None
    for smaller in (None, *(_SMALLER_BATCHES if rows else ())):
        again = run(side, [array[: smaller or draws] for array in inputs])
        if again.status is Status.RECORDED:
            fault = instability(inputs, first.outputs, again.outputs, side.role)
        else:
            cause = Cause.ERROR if again.status is Status.UNSUPPORTED else Cause(again.status)
            fault = Fault(cause, side.role, errors={side.role: again.reason}, reason="second run")
        if fault and smaller:
            return replace(fault, reason="other batch", facts={"size": smaller, "rows": rows}, batch=smaller)
        if fault:
            return replace(fault, batch=rows or None)
    return None
