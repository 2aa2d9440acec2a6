"""Memory that a kernel never wrote, and that the outputs depend on."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opdiff.cases import dtype_of, widen
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import Run
from opdiff.graph import UNWRITTEN, Maker, Node, ShadowRun, Step, Value, is_float
from opdiff.judge import Blame, Cause, Diagnosis, Fault
from opdiff.judge.apart import norm_apart

_SAME = 1e-9
"""Two runs in float64 that are this near have computed the same."""


def unwritten_memory(run: Run) -> Iterator[CheckResult]:
    """The graph runs twice, with other numbers in such memory, and the first line that differs is named."""
    memory = [one for one in run.graph.walk() if one.op.name == UNWRITTEN and one.is_live]
    if not memory:
        return
    high, low = _Filled(0.5), _Filled(-0.25)
    with np.errstate(all="ignore"):
        outputs = zip(run.outputs, run.again(high), run.again(low), strict=True)
    for at, (value, first, second) in enumerate(outputs):
        is_spoilt = is_float(value.real) and (np.isnan(value.best) & ~np.isnan(first.best)).any()
        if is_spoilt or norm_apart(first.best, second.best) > _SAME:
            pairs = ((one, low.totals[key]) for key, one in high.totals.items() if key in low.totals)
            readers = (
                maker for (maker, ours), (_, other) in pairs if not math.isclose(ours, other, rel_tol=_SAME)
            )
            maker = next(readers, replace(WHOLE, op="pallas_call", place=memory[0].place))
            cause = Cause.NAN if is_spoilt else Cause.VALUE
            fault = Fault(cause, Blame.NEITHER, reason="unwritten", facts={"name": run.output_name(at)})
            symptoms = run.symptoms(run.worst(at)) if is_spoilt else []
            yield CheckResult("unwritten", maker, replace(fault, diagnosis=Diagnosis.FORMULA), 1.0, symptoms)
            return


class _Filled(ShadowRun):
    stays_inside = True

    def __init__(self, level: float) -> None:
        """Unwritten memory holds this fraction of its dtype's largest number."""
        super().__init__(self._note)
        self._level = level
        self.totals: dict[Any, tuple[Maker, float]] = {}
        """Each step that computes, with the sum of its first result in float64."""

    def given(self, node: Node) -> Value:
        value = super().given(node)
        if node.op.name != UNWRITTEN:
            return value
        dtype = dtype_of(value.real)
        filling = self._level > 0 if dtype.name == "bool" else max(self._level * dtype.largest, dtype.lowest)
        return Value(np.full_like(value.real, filling))

    def _note(self, step: Step) -> None:
        if step.is_live and step.results and not (step.op.only_picks or step.op.only_copies):
            total = np.nan_to_num(widen(step.results[0].best) * 1.0).sum()
            self.totals[step.node, step.place.rounds] = step.maker(), float(total.real)
