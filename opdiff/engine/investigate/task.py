"""The task that investigates findings, on the subject's own device."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from opdiff.engine.investigate.remedies import remedy
from opdiff.engine.investigate.reproduce import Repro
from opdiff.engine.investigate.shrink import Shrinker, failing_call
from opdiff.engine.investigate.trial import Trial
from opdiff.engine.kinds.kind import Request
from opdiff.engine.kinds.program_case import ProgramCase
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.task import Result, Task
from opdiff.judge import Blame, Cause, Fault
from opdiff.runners.jax_runner import JaxRunner
from opdiff.store import Outcome

_VERSIONED = ("jax", "jaxlib", "torch", "ATEN_CPU_CAPABILITY")


@dataclass(frozen=True)
class Brief:
    """What a worker needs to know of a finding."""

    key: str
    fault: Fault
    claim: str
    """The sentence that heads its script."""
    known: bool
    in_budget: bool
    """Whether to shrink it and look for a remedy. It gets a script either way."""


@dataclass
class Investigation:
    """What was found out about the finding with this key. What was not is empty."""

    key: str
    stablehlo: str = ""
    optimised: str = ""
    remedy: str = ""
    remedy_search: str = ""
    """`finished` or `unfinished`, if a remedy was looked for."""
    script: str = ""
    reproduces: bool = False


@dataclass(frozen=True)
class InvestigateTask(Task[list[Investigation]]):
    kind: type[ProgramCase]
    request: Request
    briefs: Mapping[str, Sequence[Brief]]
    """By case id."""
    writes_scripts: bool

    def run(self, context: Context) -> pa.Table:
        rows = []
        for case in self.cases:
            found = [Investigation(brief.key) for brief in self.briefs[case.id]]
            rows += found
            try:
                opened = self.kind(context, self.request, case)
                programs = _program_texts(opened)
                for investigation in found:
                    investigation.stablehlo, investigation.optimised = programs
                if self.writes_scripts:
                    for brief, investigation in zip(self.briefs[case.id], found, strict=True):
                        _investigate(opened, brief, investigation)
            except Exception:
                traceback.print_exc()  # A finding stands whatever becomes of its investigation.
        return pa.Table.from_pylist(list(map(asdict, rows)))

    def read(self, result: Result) -> list[Investigation]:
        return [Investigation(**row) for row in result.table.to_pylist()]


def _program_texts(case: ProgramCase) -> list[str]:
    """The StableHLO and the optimised HLO. If one cannot be made, the finding has that error already."""
    runner, inputs, texts = case.subject.runner, case.inputs(), ["", ""]
    if not isinstance(runner, JaxRunner):
        return texts
    for at, stage in enumerate(("lowering", "compiling")):
        with suppress(Exception):
            text = case.context.guarded(
                case.case, stage, partial(runner.program_text, case.program, inputs, bool(at))
            )
            texts[at] = text if isinstance(text, str) else ""
    return texts


def _investigate(case: ProgramCase, brief: Brief, found: Investigation) -> None:
    """Fills in `found`, if the finding can be run again here."""
    context, baseline = case.context, case.baseline if brief.fault.blame is not Blame.SUBJECT else None
    # A script for a stored baseline could only be tried where that ran.
    if (brief.fault.blame is Blame.BASELINE and not baseline) or not (example := case.example(brief.fault)):
        return
    program, inputs, fault = example
    live = [case.subject, *([baseline] if baseline else [])]
    # A baseline that runs another form of the program, such as row by row, keeps that.
    sides = [replace(one, program=program) if one.program.key == case.program.key else one for one in live]
    trial = Trial(sides, case.judge, fault)

    def attempt(stage: str, action: Callable[[], Any], extra_seconds: float = 0) -> Any:
        try:
            answer = context.guarded(case.case, stage, action, extra_seconds)
        except Exception:
            traceback.print_exc()
            return None
        return None if isinstance(answer, Outcome) else answer

    shrinker = Shrinker(trial, failing_call(trial, inputs), fault)
    if fault.place is not None and fault.cause is not Cause.UNSTABLE:
        if program.pointwise or program.resizable or any(len(one) > 1 for one in inputs):
            attempt("shrinking", shrinker.run if brief.in_budget else shrinker.locate)
        if fault.blame in (Blame.SUBJECT, Blame.BOTH) and not brief.known:
            search = partial(remedy, trial, case.case.dtype, inputs)
            advice = attempt("remedies", search) if brief.in_budget else None
            found.remedy, found.remedy_search = advice or "", "unfinished" if advice is None else "finished"
    software = context.worker.profile.software
    versions = ", ".join(f"{name} {software[name]}" for name in _VERSIONED if name in software)
    repro = Repro(trial, shrinker.inputs, shrinker.fault, brief.claim, versions, context.timeout / 4)
    found.script, found.reproduces = attempt("repro", repro.written, repro.start_seconds) or ("", False)
