"""A case that is one program, which each side runs on the same inputs."""

import traceback
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from opdiff.cases import Array, Case
from opdiff.engine.kinds.kind import CaseKind, Request
from opdiff.engine.kinds.outcomes import Judge, decide, held_to_stored, own_failure
from opdiff.engine.kinds.sides import Side, instabilities
from opdiff.engine.kinds.verdicts import cached
from opdiff.engine.worker.context import ENGINE, Context
from opdiff.errors import Poisoned, first_line
from opdiff.judge import Blame, Fault, Status, Verdict
from opdiff.report import words
from opdiff.report.rows import result_row
from opdiff.report.schema import Row
from opdiff.runners.program import Runnable
from opdiff.store import NOWHERE, Outcome, Record, Site

Arrays = Sequence[Array]


class ProgramCase(CaseKind):
    is_trap = False

    def __init__(self, context: Context, request: Request, case: Case) -> None:
        super().__init__(context, request, case)
        self._inputs: Arrays = ()
        self._outcome: Outcome | None = None

    @property
    @abstractmethod
    def program(self) -> Runnable: ...

    @abstractmethod
    def inputs(self) -> Arrays: ...

    @abstractmethod
    def judge(self, inputs: Arrays, results: Sequence[Arrays]) -> Verdict:
        """`results` has the outputs of each side that has some."""

    @abstractmethod
    def record(self, inputs: tuple[Array, ...], outcome: Outcome) -> Record | None:
        """What a dump keeps of the case."""

    @property
    def verdict_key(self) -> str | None:
        """What fixes `judge`, beside opdiff's source and the libraries. Without it no verdict is cached."""
        return None

    @property
    def subject_site(self) -> Site:
        return self.context.worker.sites[0]

    @property
    def subject(self) -> Side:
        return Side(Blame.SUBJECT, self.subject_site, self.context.worker.runners[0], self.program)

    @property
    def baseline(self) -> Side | None:
        """None if the baseline is stored, or there is none."""
        worker = self.context.worker
        return (
            Side(Blame.BASELINE, worker.sites[1], worker.runners[1], self.program)
            if worker.runners[1:]
            else None
        )

    @property
    def stored_outcome(self) -> Outcome | None:
        return self.stored.outcome if self.stored and self.stored.site != NOWHERE else None

    def run_side(self, side: Side, inputs: Arrays) -> Outcome:
        return self.context.guarded(self.case, side.role, lambda: side.run(inputs))

    def verdict(self) -> Verdict:
        """Make the inputs, run each side and judge the outputs."""
        with self.context.engine(self.case):
            inputs = self._inputs = self.inputs()
        subject, live = self.subject, self.baseline
        ours = self._outcome = self.run_side(subject, inputs)
        outcomes = [(subject, ours)]
        theirs = None if live else self.stored_outcome
        if live and ours.status is not Status.UNSUPPORTED:
            outcomes.append((live, theirs := self.run_side(live, inputs)))
        if self.question.compares_sides:
            ours = held_to_stored(ours, theirs)
        with self.context.engine(self.case):
            verdict = decide(inputs, ours, theirs, self._sweep_judge(), self.is_trap)
        if "all_close" not in verdict.figures:
            return verdict
        verdict = verdict.with_faults(instabilities(self.run_side, inputs, outcomes))
        return replace(verdict, note=verdict.note or (live.note if live else ""))

    def _sweep_judge(self) -> Judge | None:
        if not self.question.judges:
            return None
        folder, key = self.context.worker.verdict_folder, self.verdict_key
        return cached(self.judge, folder, key) if folder and key else self.judge

    def run(self) -> Row:
        """Reach the verdict and store the case. An error of opdiff's own costs this one row."""
        try:
            failed = self.context.failed_calls.get((self.case.id, ENGINE))
            verdict = own_failure(failed.status, failed.reason) if failed else self.verdict()
        except (MemoryError, Poisoned):
            raise
        except Exception as error:
            traceback.print_exc()
            verdict = own_failure(Status.ERROR, first_line(error))
        reason = words.detail(verdict.faults[0]) if verdict.faults else verdict.note
        outcome = self._outcome or Outcome(verdict.status, reason=reason)
        if self.request.keeps_arrays and (record := self.record(tuple(self._inputs), outcome)):
            self.context.shard.add(record)
        return self.row(verdict)

    def row(self, verdict: Verdict) -> Row:
        baseline = self.baseline or self.stored
        return result_row(
            self.case, self.category, verdict, self.subject_site, baseline.site if baseline else None
        )

    def example(self, fault: Fault) -> tuple[Runnable, Arrays, Fault] | None:
        """A program and inputs that show the fault, and the fault in them. None if it cannot run again."""
        return self.program, self.inputs(), fault
