"""The type that a kind of case implements. `plan/workload.py` lists the kinds."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from opdiff.cases import Array, Case
from opdiff.errors import first_line
from opdiff.judge import Blame, Fault, Question, Status, Verdict
from opdiff.kinds.outcomes import decide, own_failure
from opdiff.kinds.sides import Side, instabilities
from opdiff.report import words
from opdiff.report.findings import Finding
from opdiff.report.rows import result_row
from opdiff.report.schema import Row
from opdiff.runners.program import Program
from opdiff.settings import Mode, Selection, Settings
from opdiff.store import NOWHERE, Entry, Outcome, Record
from opdiff.worker.context import ENGINE, Context
from opdiff.worker.task import Task

Arrays = Sequence[Array]


@dataclass(frozen=True)
class Request:
    """What a job asks of each case."""

    question: Question
    seed: int
    keeps_arrays: bool


class CaseKind(ABC):
    """The class methods plan a kind's cases in the driver. An instance is one case in a worker."""

    finding_type: ClassVar[type[Finding]] = Finding
    stores_arrays: ClassVar[bool] = True
    category: str
    is_trap = False

    # Planning. Cases come from `plan`, from a dump that is replayed, or from one that `capture_task` writes.

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        """Whether a job with these settings can have cases of this kind."""
        return settings.mode is not Mode.LOWERING

    @classmethod
    def plan(cls, selection: Selection, settings: Settings) -> Sequence[Case]:
        """It may raise `NothingSelected`, which counts only if no kind has a case."""
        return ()

    @classmethod
    def size_of(cls, case: Case, settings: Settings) -> int:
        """About how many bytes of arrays a planned case has."""
        return 0

    @classmethod
    def capture_task(cls, settings: Settings) -> Task[Path] | None:
        """A task that first writes this kind's cases to a dump, if they come from one."""
        return None

    @classmethod
    def owns(cls, entry: Entry) -> bool:
        """Whether a stored case is of this kind. The last kind in the list that says so gets it."""
        return False

    @classmethod  # noqa: B027
    def check_stored(cls, entry: Entry, settings: Settings) -> None:
        """Raise `Refusal` for a stored case that must not run, and `ValueError` for a damaged one."""

    # Running, judging and storing.

    def __init__(self, context: Context, request: Request, case: Case) -> None:
        self.context, self.request, self.case = context, request, case
        self.question, self.stored = request.question, context.records.get(case)
        self._inputs: Arrays = ()
        self._outcome: Outcome | None = None

    @property
    @abstractmethod
    def program(self) -> Program: ...

    @property
    def compiles_ahead(self) -> bool:
        return False

    @abstractmethod
    def inputs(self) -> Arrays: ...

    @abstractmethod
    def judge(self, inputs: Arrays, results: Sequence[Arrays]) -> Verdict:
        """`results` has the outputs of each side that has some."""

    @abstractmethod
    def record(self, inputs: tuple[Array, ...], outcome: Outcome) -> Record | None:
        """What a dump keeps of the case."""

    @property
    def subject(self) -> Side:
        worker = self.context.worker
        return Side(Blame.SUBJECT, worker.sites[0], worker.runners[0], self.program)

    @property
    def baseline(self) -> Side | None:
        """None if the baseline is stored, or there is none."""
        worker = self.context.worker
        return (
            Side(Blame.BASELINE, worker.sites[1], worker.runners[1], self.program)
            if worker.runners[1:]
            else None
        )

    def run_side(self, side: Side, inputs: Arrays) -> Outcome:
        return self.context.guarded(self.case, side.role, lambda: side.run(inputs))

    def verdict(self) -> Verdict:
        """Make the inputs, run each side and judge the outputs."""
        with self.context.engine(self.case):
            inputs = self._inputs = self.inputs()
        subject, live = self.subject, self.baseline
        ours = self._outcome = self.run_side(subject, inputs)
        outcomes = [(subject, ours)]
        theirs = self.stored.outcome if self.stored and self.stored.site != NOWHERE and not live else None
        if live and ours.status is not Status.UNSUPPORTED:
            outcomes.append((live, theirs := self.run_side(live, inputs)))
        with self.context.engine(self.case):
            verdict = decide(inputs, ours, theirs, self.judge if self.question.judges else None, self.is_trap)
        if "all_close" not in verdict.figures:
            return verdict
        verdict = verdict.with_faults(instabilities(self.run_side, inputs, outcomes))
        return replace(verdict, note=verdict.note or (live.note if live else ""))

    def run(self) -> Row:
        """Reach the verdict and store the case. An error of opdiff's own costs this one row."""
        try:
            failed = self.context.failed_calls.get((self.case.id, ENGINE))
            verdict = own_failure(failed.status, failed.reason) if failed else self.verdict()
        except MemoryError:
            raise
        except Exception as error:
            traceback.print_exc()
            verdict = own_failure(Status.ERROR, first_line(error))
        reason = words.detail(verdict.faults[0]) if verdict.faults else verdict.note
        outcome = self._outcome or Outcome(verdict.status, reason=reason)
        if self.request.keeps_arrays and (record := self.record(tuple(self._inputs), outcome)):
            self.context.shard.add(record)
        return self.row(verdict)

    # Showing.

    def row(self, verdict: Verdict) -> Row:
        baseline = self.baseline or self.stored
        site = self.context.worker.sites[0]
        return result_row(self.case, self.category, verdict, site, baseline.site if baseline else None)

    @classmethod
    def finish(cls, table: pa.Table) -> pa.Table:
        """The rows of a report, from those of all the kind's cases in the order of the plan."""
        return table

    @classmethod
    def row_id(cls, case: Case) -> str:
        """The id of the row in which `finish` leaves a case."""
        return case.id

    # Investigating.

    def example(self, fault: Fault) -> tuple[Program, Arrays, Fault] | None:
        """A program and inputs that show the fault, and the fault in them. None if it cannot run again."""
        return self.program, self.inputs(), fault
