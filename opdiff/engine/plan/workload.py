"""The cases of one job, planned anew or read from a dump, each with its kind."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa

from opdiff.cases import Case
from opdiff.engine.exhaustive.kind import RangeCase
from opdiff.engine.index.resolve import NothingSelected
from opdiff.engine.kinds.catalogue import CatalogueCase
from opdiff.engine.kinds.kind import Captured, CaseKind, Request
from opdiff.engine.kinds.selection import narrow, too_many_cases
from opdiff.engine.models.kind import EquationCase, LiveEquationCase
from opdiff.engine.plan.batches import cut
from opdiff.engine.plan.jax_op_diff import in_our_format
from opdiff.engine.plan.jobs import Job
from opdiff.engine.ports.kind import PortCase
from opdiff.engine.previews import PreviewCase
from opdiff.engine.worker.task import Task
from opdiff.errors import Refusal
from opdiff.ops.catalogue import catalogue
from opdiff.settings import Mode, Selection, Settings
from opdiff.store import Dump, Entry, Excerpt, find_dump

KINDS: tuple[type[CaseKind], ...] = (
    CatalogueCase,
    RangeCase,
    EquationCase,
    LiveEquationCase,
    PortCase,
    PreviewCase,
)
"""In the order in which their cases run."""
FINDING_TYPES = tuple(dict.fromkeys(kind.finding_type for kind in KINDS))
Kinds = dict[Case, type[CaseKind]]


def kinds_for(settings: Settings) -> list[type[CaseKind]]:
    if settings.baseline_model:
        return [PortCase]
    if PreviewCase.is_asked_for(settings):
        return [PreviewCase]
    return [kind for kind in KINDS if kind.is_asked_for(settings)]


@dataclass
class Workload:
    settings: Settings
    kinds: Kinds
    """In the order of the plan."""
    empty_selections: list[NothingSelected]
    dump: Dump | None = None
    entries: dict[Case, Entry] = field(default_factory=dict)
    recorded: Mapping[str, Any] = field(default_factory=dict)
    """The provenance of the dump that is replayed."""
    captured: Captured | None = None

    def batches(
        self, cases: Sequence[Case], workers: int
    ) -> Iterator[tuple[type[CaseKind], tuple[Case, ...]]]:
        for kind, alike in groupby(cases, self.kinds.__getitem__):
            yield from ((kind, batch) for batch in cut(list(alike), workers, self.size_of))

    def size_of(self, case: Case) -> int:
        return self.entries[case].size if self.dump else self.kinds[case].size_of(case, self.settings)

    def excerpt(self, cases: Sequence[Case]) -> Excerpt:
        return Excerpt.of_open(self.dump, (self.entries[case] for case in cases)) if self.dump else Excerpt()

    def recapture_task(self, request: Request) -> Task[Captured] | None:
        """A task that makes this job's cases anew from the user's source, for these stored ones."""
        if not (self.settings.mode is Mode.REPLAY and self.settings.model):
            return None
        kind = next(iter(self.kinds.values()))
        return kind.recapture_task(self.settings, request, self.excerpt(list(self.kinds)))

    def finish(self, table: pa.Table) -> pa.Table:
        """The rows of a report, from a table with a row for each case in the order of the plan."""
        parts, start = [], 0
        for kind, count in Counter(self.kinds.values()).items():
            parts.append(kind.finish(table.slice(start, count)))
            start += count
        return pa.concat_tables(parts)


@contextmanager
def open_workload(job: Job, captured: Captured | None = None) -> Iterator[Workload]:
    """`captured` is what a capture task made for this job."""
    settings = job.settings
    if settings.mode is not Mode.REPLAY and not captured:
        yield Workload(settings, *_union(job, partial(_planned, settings)))
        return
    with ExitStack() as stack:
        path = (
            captured.dump if captured else stack.enter_context(in_our_format(find_dump(settings.from_dumps)))
        )
        dump = stack.enter_context(Dump(path))
        entries = {entry.case: entry for entry in dump.entries()}
        kinds, empty = _union(job, partial(_stored, settings, entries))
        runs_stored = not (captured or settings.model)
        if runs_stored and not settings.trust_programs and any(entries[case].program for case in kinds):
            raise Refusal(
                f"the dump {dump.path} holds programs, and replaying them runs its author's code. "
                "If you trust it, add trust_programs=true."
            )
        with dump.reading():
            for case, kind in kinds.items():
                kind.check_stored(entries[case], settings)
        if not captured:  # A pool checks a shard that has travelled.
            dump.verify()
        yield Workload(settings, kinds, empty, dump, entries, dump.provenance, captured)


def _planned(settings: Settings, selection: Selection) -> Kinds:
    kinds: Kinds = {}
    refusals = []
    for kind in kinds_for(settings):
        try:
            kinds |= dict.fromkeys(kind.plan(selection, settings), kind)
        except NothingSelected as refusal:
            refusals.append(refusal)
    if not kinds:
        raise refusals[-1]
    return kinds


def _stored(settings: Settings, entries: dict[Case, Entry], selection: Selection) -> Kinds:
    categories = {case: entry.category for case, entry in entries.items()}
    cases = narrow(categories, selection, catalogue(settings.plugins), settings.limits)
    kinds = kinds_for(settings)[::-1]
    return {case: next(kind for kind in kinds if kind.owns(entries[case])) for case in cases}


def _union(job: Job, select: Callable[[Selection], Kinds]) -> tuple[Kinds, list[NothingSelected]]:
    """The cases of all of a job's selections, with those of one kind and of one program together."""
    programs: dict[tuple[str, ...], Kinds] = {}
    empty = []
    for selection in job.selections:
        try:
            for case, kind in select(selection).items():
                programs.setdefault(case.program, {})[case] = kind
        except NothingSelected as refusal:
            empty.append(refusal)
    if not programs:
        raise empty[0]
    pairs = [pair for program in programs.values() for pair in program.items()]
    if len(pairs) > job.settings.limits.cases:
        raise too_many_cases(job.settings.limits)
    return dict(sorted(pairs, key=lambda pair: KINDS.index(pair[1]))), empty
