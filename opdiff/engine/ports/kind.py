"""The kind of case that is a pair of programs: a port and its original."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa

from opdiff.cases import Case
from opdiff.engine.kinds.kind import CaseKind
from opdiff.engine.kinds.outcomes import own_failure
from opdiff.engine.models.task import guarded_model, running_users_code
from opdiff.engine.ports.check import check_port, trace_original
from opdiff.engine.ports.stored import from_stored, to_stored
from opdiff.engine.ports.verdict import WHOLE_PORT, rows_of_mistakes
from opdiff.errors import Refusal, first_line
from opdiff.graph import Trace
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
        original, site = (from_stored(self.stored), self.stored.site) if self.stored else self._original()
        if self.request.keeps_arrays:
            trace, outputs = to_stored(original)
            outcome = Outcome(Status.RECORDED, outputs)
            self.context.shard.add(Record(self.case, CATEGORY, "{}", 1, site, (), outcome, trace=trace))
        if not self.question.judges:
            return result_row(self.case, CATEGORY, Verdict(Status.RECORDED), site, None)
        return result_row(self.case, CATEGORY, self._verdict(original), self.context.worker.sites[0], site)

    def _original(self) -> tuple[Trace, Site]:
        source, worker = self.request.baseline_model, self.context.worker
        assert source is not None
        spec, site = worker.runners[-1].spec, worker.sites[-1]
        trace = self._guarded(
            source, lambda: trace_original(spec.framework, source, *source.load(), self.request.limits)
        )
        # PyTorch computes where the user's tensors are, whichever chip the worker holds.
        if trace.platform != spec.backend.platform:
            device = worker.profile.hardware["cpu"] if trace.platform == "cpu" else trace.platform
            site = replace(site, runner=f"{spec.framework}:{trace.platform}:{spec.path}", device=device)
        return trace, site

    def _verdict(self, original: Trace) -> Verdict:
        source, chip = self.request.model, self.context.worker.runners[0].spec.previewed_chip
        assert source is not None
        try:
            return self._guarded(
                source,
                lambda: check_port(source, *source.load_aligned(), original, self.request.limits, chip),
            )
        except (Refusal, MemoryError):
            raise
        except Exception as error:
            traceback.print_exc()
            return own_failure(Status.ERROR, first_line(error))

    def _guarded(self, source: ModelSource, action: Callable[[], T]) -> T:
        with running_users_code(self.context, source):
            return guarded_model(self.context, self.case, source, source.title.split()[-1], "traced", action)

    @classmethod
    def finish(cls, table: pa.Table) -> pa.Table:
        return to_table([one for row in rows_of(table) for one in rows_of_mistakes(row)])
