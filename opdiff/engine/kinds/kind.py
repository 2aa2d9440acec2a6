"""The type that a kind of case implements. `plan/workload.py` lists the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import pyarrow as pa

from opdiff.cases import Case
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.task import Task
from opdiff.judge import Question
from opdiff.report.findings import Finding
from opdiff.report.schema import Row
from opdiff.runners.program import Runnable
from opdiff.settings import Limits, Mode, Selection, Settings
from opdiff.store import Entry, Excerpt

if TYPE_CHECKING:
    from opdiff.graph.source import ModelSource


@dataclass(frozen=True)
class Request:
    """What a job asks of each case."""

    question: Question
    seed: int
    keeps_arrays: bool
    limits: Limits
    model: "ModelSource | None" = None
    baseline_model: "ModelSource | None" = None
    wants_bits: bool = False


@dataclass(frozen=True)
class Captured:
    """The answer of a task that makes cases from the user's source."""

    dump: Path
    scripts: Sequence[Row]
    """Those that it wrote for its faults."""
    rows: pa.Table | None
    """If it has also judged its cases. Its dump then has only the arrays that a finding or the job keeps."""


class CaseKind(ABC):
    """The class methods plan a kind's cases in the driver. An instance is one case in a worker."""

    finding_type: ClassVar[type[Finding]] = Finding
    stores_arrays: ClassVar[bool] = True
    is_resumable: ClassVar[bool] = True
    """False if a result depends on code that the journal cannot see."""
    category: str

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
    def capture_task(cls, settings: Settings, request: Request) -> Task[Captured] | None:
        """A task that first writes this kind's cases to a dump, if they come from one."""
        return None

    @classmethod
    def recapture_task(cls, settings: Settings, request: Request, stored: Excerpt) -> Task[Captured] | None:
        """In a replay, such a task whose cases take the place of the stored ones."""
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
        self.stored = context.records.get(case)
        sites = [*context.worker.sites, *([self.stored.site] if self.stored else [])]
        self.question = request.question.between(*(site.runner for site in sites[:2]))

    def program_ahead(self) -> Runnable | None:
        """A program to compile before the batch runs, beside those of its other cases."""
        return None

    @abstractmethod
    def run(self) -> Row:
        """Reach the verdict and store the case."""

    # Showing.

    @classmethod
    def finish(cls, table: pa.Table) -> pa.Table:
        """The rows of a report, from those of all the kind's cases in the order of the plan."""
        return table

    @classmethod
    def row_id(cls, case: Case) -> str:
        """The id of the row in which `finish` leaves a case."""
        return case.id
