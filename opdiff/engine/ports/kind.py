"""The kind of case that is a pair of programs: a port and its original."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import pyarrow as pa

from opdiff.cases import Case
from opdiff.engine.kinds.kind import CaseKind
from opdiff.engine.kinds.outcomes import own_failure
from opdiff.engine.models.scripts import script_of_fusion
from opdiff.engine.models.task import guarded_model, running_users_code
from opdiff.engine.ports.check import PortCheck, trace_of
from opdiff.engine.ports.stored import from_stored, to_stored
from opdiff.engine.ports.verdict import WHOLE_PORT, rows_of_mistakes
from opdiff.errors import Refusal, first_line
from opdiff.graph import Program, Trace
from opdiff.graph.frameworks import program_of
from opdiff.graph.source import ModelSource
from opdiff.judge import Status, Verdict
from opdiff.report.ports import CATEGORY, PortFinding
from opdiff.report.rows import result_row
from opdiff.report.schema import Row, rows_of, to_table
from opdiff.settings import Mode, Selection, Settings
from opdiff.store import Entry, Outcome, Record, Site

T = TypeVar("T")


class PortCase(CaseKind):
    """A dump holds the original's trace, so that the port can be held to it without the original."""

    finding_type = PortFinding
    is_resumable = False
    category = CATEGORY

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return settings.mode is Mode.REPLAY

    @classmethod
    def plan(cls, selection: Selection, settings: Settings) -> Sequence[Case]:
        return [WHOLE_PORT]

    @classmethod
    def owns(cls, entry: Entry) -> bool:
        return bool(entry.trace)

    @classmethod
    def check_stored(cls, entry: Entry, settings: Settings) -> None:
        if not settings.model:
            raise Refusal(
                "the dump holds the values of an original. Name the port to hold to it with model=."
            )
        if (size := sum(ref.size for ref in set(entry.arrays))) > settings.limits.model_bytes:
            raise Refusal(
                f"the dump has {size} bytes of arrays, more than {settings.limits.model_bytes}. "
                "Raise limits.model_bytes."
            )

    def run(self) -> Row:
        theirs: Program | None = None
        if self.stored:
            original, site = from_stored(self.stored), self.stored.site
        else:
            theirs, original = self._original()
            site = self.context.worker.site_of(theirs.label, side=-1)
        if self.request.keeps_arrays:
            trace, outputs = to_stored(original)
            outcome = Outcome(Status.RECORDED, outputs)
            self.context.shard.add(Record(self.case, CATEGORY, "{}", 1, site, (), outcome, trace=trace))
        if not self.question.judges:
            return result_row(self.case, CATEGORY, Verdict(Status.RECORDED), site, None)
        try:
            return result_row(self.case, CATEGORY, *self._verdict(original, theirs), site)
        except (Refusal, MemoryError):
            raise
        except Exception as error:
            traceback.print_exc()
            verdict = own_failure(Status.ERROR, first_line(error))
            return result_row(self.case, CATEGORY, verdict, self.context.worker.sites[0], site)

    def _original(self) -> tuple[Program, Trace]:
        source, compiles = self.request.baseline_model, self.context.worker.specs[-1].path == "compile"
        assert source is not None

        def traced() -> tuple[Program, Trace]:
            program = program_of(source, *source.load(), (), compiles)
            return program, trace_of(program, self.request.limits)

        return self._guarded(source, traced)

    def _verdict(self, original: Trace, theirs: Program | None) -> tuple[Verdict, Site]:
        source, worker, request = self.request.model, self.context.worker, self.request
        assert source is not None
        spec = worker.specs[0]
        scripts = partial(script_of_fusion, describe=worker.described)
        check = PortCheck(
            request.limits, self.question.tolerance, request.wants_bits, spec.previewed_chip, scripts
        )

        def checked() -> tuple[Verdict, Site]:
            program = program_of(source, *source.load_aligned(), original.scalars, spec.path == "compile")
            verdict = check.verdict(program, original, theirs)
            return verdict, worker.sites[0] if spec.previewed_chip else worker.site_of(program.label)

        return self._guarded(source, checked)

    def _guarded(self, source: ModelSource, action: Callable[[], T]) -> T:
        with running_users_code(self.context, source):
            return guarded_model(self.context, self.case, source, source.title.split()[-1], "traced", action)

    @classmethod
    def finish(cls, table: pa.Table) -> pa.Table:
        return to_table([one for row in rows_of(table) for one in rows_of_mistakes(row)])
