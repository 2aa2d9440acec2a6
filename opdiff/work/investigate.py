"""What a worker finds out about the findings of one case."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array
from opdiff.cases.ranges import Range
from opdiff.judge.verdict import Blame, Cause, Fault
from opdiff.ops.record import Op
from opdiff.ops.transforms.transformed import op_of
from opdiff.report.known import FAILURES
from opdiff.store.record import Outcome, Record
from opdiff.work.bench import Bench
from opdiff.work.equations import StoredEquation
from opdiff.work.evidence import programs_of
from opdiff.work.remedies import remedy
from opdiff.work.repro import Repro
from opdiff.work.shrink import Shrinker, failing_call
from opdiff.work.trial import Trial
from opdiff.work.verdict import judge_case


@dataclass(frozen=True)
class Lead:
    """One finding, as far as a worker needs it."""

    key: str
    fault: Fault
    claim: str
    known: bool


@dataclass
class Report:
    programs: dict[str, str] = field(default_factory=dict)
    scripts: dict[str, tuple[str, bool]] = field(default_factory=dict)
    """By lead: the text, and whether it was seen to fail."""
    remedies: dict[str, str] = field(default_factory=dict)


@dataclass
class Investigate:
    leads: Mapping[str, Sequence[Lead]]
    """By case id."""
    seconds_each: float
    _saved: float = 0.0
    """What quick findings have left for the slow ones of this batch."""

    def __call__(self, bench: Bench, case: Case, stored: Record | None) -> Report:
        report = Report()
        try:
            self._fill(report, bench, case, stored)
        except Exception:
            traceback.print_exc()  # A finding stands whatever becomes of its investigation.
        return report

    def _fill(self, report: Report, bench: Bench, case: Case, stored: Record | None) -> None:
        equation = StoredEquation(stored) if stored and stored.equation else None
        op, leads = equation.op if equation else op_of(bench.worker.ops, case), self.leads[case.id]
        assert op is not None
        report.programs = programs_of(bench, op, case, stored)
        if equation and (spelt_out := equation.spelt_out()):
            bench.worker.forget_programs()  # It has the stored program's name.
            op = spelt_out
        for lead in leads if self.seconds_each else ():
            if equation and lead.fault.verdict != "kernel" and lead.fault.cause not in FAILURES:
                continue
            deadline = time.monotonic() + self._saved + self.seconds_each
            self._follow(bench, op, case, stored, equation, lead, deadline, report)
            self._saved = max(deadline - time.monotonic(), 0)

    def _follow(
        self,
        bench: Bench,
        op: Op,
        case: Case,
        stored: Record | None,
        equation: StoredEquation | None,
        lead: Lead,
        deadline: float,
        report: Report,
    ) -> None:
        fault, plain = lead.fault, case.whole if isinstance(case, Range) else case
        baseline = bench.live_baseline(op, plain, stored)
        if fault.blame is Blame.BASELINE and baseline is None:
            return  # Its runner is elsewhere, and so is the only place where a script could be tried.
        sides = [
            bench.subject(op, plain),
            *([baseline] if baseline and fault.blame is not Blame.SUBJECT else []),
        ]
        peers = len(sides) == 2 and sides[1].site.is_jax
        judge: Any = equation.judge if equation else partial(judge_case, op, plain)
        trial = Trial(
            op, plain, sides, partial(judge, tolerance=bench.post.tolerance, peers=peers), fault, deadline
        )

        def attempt(stage: str, action: Callable[[], Any], extra_seconds: float = 0) -> Any:
            try:
                answer = bench.guarded(case, stage, action, extra_seconds)
            except Exception:
                traceback.print_exc()
                return None
            return None if isinstance(answer, Outcome) else answer

        inputs = _around_the_worst(case, fault) if isinstance(case, Range) else bench.inputs(op, case, stored)
        if isinstance(case, Range):
            trial.fault = fault = replace(fault, place=0)
        has_elements = fault.place is not None and fault.cause is not Cause.UNSTABLE
        shrinker = Shrinker(trial, failing_call(trial, inputs), fault)
        if has_elements and not (equation and op is equation.op):
            attempt("shrinking", shrinker.run)
        is_curable = has_elements and fault.blame in (Blame.SUBJECT, Blame.BOTH) and not lead.known
        if is_curable and (advice := attempt("remedies", partial(remedy, trial, inputs))):
            report.remedies[lead.key] = advice
        software = bench.worker.profile.software
        versions = ", ".join(
            f"{name} {software[name]}" for name in ("jax", "jaxlib", "torch") if name in software
        )
        repro = Repro(trial, shrinker.inputs, shrinker.fault, lead.claim, versions, bench.post.timeout / 4)
        if written := attempt("repro", repro.written, repro.start_seconds):
            report.scripts[lead.key] = written


def _around_the_worst(case: Range, fault: Fault) -> list[Array]:
    """A range keeps no arrays, but its fault names the input."""
    return [np.full((1, case.block), float(fault.worst_input), np.float32)]
