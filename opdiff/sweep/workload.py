"""The cases of one job, from the catalogue or from a dump."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

from opdiff.cases.case import Case
from opdiff.cases.ranges import Range
from opdiff.errors import Refusal
from opdiff.model.facts import Facts
from opdiff.ops.catalogue import catalogue
from opdiff.ops.transforms.transformed import op_of, rows_per_call
from opdiff.settings import Limits, Mode, Selection, Settings
from opdiff.store.excerpt import Excerpt
from opdiff.store.index import Entry
from opdiff.store.reader import Dump, find_dump
from opdiff.sweep.jax_op_diff import in_our_format
from opdiff.sweep.jobs import Job
from opdiff.sweep.plan import NothingSelected, narrow, plan, too_many_cases
from opdiff.sweep.ranges import asks_for_ranges, plan_ranges

# A range holds no arrays. This weight makes batches of eight, which take a few seconds.
_RANGE_WEIGHT = 3 << 20


@dataclass
class Workload:
    cases: list[Case]
    size_of: Callable[[Case], int]
    """About how many bytes of arrays a case has."""
    empty_selections: list[NothingSelected]
    dump: Dump | None = None
    entries: dict[Case, Entry] = field(default_factory=dict)

    def excerpt(self, cases: Sequence[Case]) -> Excerpt:
        return Excerpt.of_open(self.dump, (self.entries[case] for case in cases)) if self.dump else Excerpt()


@contextmanager
def open_workload(job: Job, captured: Path | None = None) -> Iterator[Workload]:
    """`captured` is the dump of the job's model."""
    settings = job.settings
    ops, limits = catalogue(settings.plugins), settings.limits
    if settings.mode is not Mode.REPLAY and not captured:

        @lru_cache(maxsize=1)
        def operand_bytes(name: str, variant: str, dtype: str, shape: str, transform: str) -> int:
            case = Case(name, variant, dtype, shape, "normal", transform)
            op = op_of(ops, case)
            assert op is not None
            return op.operand_bytes(case) * (rows_per_call(op) or 1)

        cases, empty = _union(job, partial(_planned, settings))
        yield Workload(
            cases,
            lambda case: _RANGE_WEIGHT if isinstance(case, Range) else 2 * operand_bytes(*case.program),
            empty,
        )
        return
    with ExitStack() as stack:
        path = captured or stack.enter_context(in_our_format(find_dump(settings.from_dumps)))
        dump = stack.enter_context(Dump(path))
        entries = {entry.case: entry for entry in dump.entries()}
        cases, empty = _union(
            job,
            partial(
                narrow, {case: entry.category for case, entry in entries.items()}, ops=ops, limits=limits
            ),
        )
        if not (captured or settings.trust_programs) and any(entries[case].program for case in cases):
            raise Refusal(
                f"the dump {dump.path} holds programs, and replaying them runs its author's code. "
                "If you trust it, add trust_programs=true."
            )
        for case in cases:
            _check_size(entries[case], limits)
            if entries[case].facts:
                with dump.reading():
                    Facts.from_json(entries[case].facts)
        dump.verify()
        yield Workload(cases, lambda case: entries[case].size, empty, dump, entries)


def _check_size(entry: Entry, limits: Limits) -> None:
    """The limit is on one draw, as it was when the case was planned."""
    key = "model_bytes" if entry.facts else "case_bytes"
    size, limit = sum(ref.size // max(ref.shape[0], 1) for ref in entry.inputs), getattr(limits, key)
    if size > limit:
        raise Refusal(
            f"{entry.case.id} in the dump has {size} bytes of operands, more than {limit}. "
            f"Filter it out or raise limits.{key}."
        )


def _planned(settings: Settings, selection: Selection) -> list[Case]:
    ops = catalogue(settings.plugins)
    if settings.mode is Mode.LOWERING:
        # The cases of a program differ only in their inputs, which lowering never sees.
        return list(
            {case.program: case for case in reversed(plan(selection, ops, settings.limits))}.values()
        )[::-1]
    ranges: list[Case] = list(plan_ranges(selection, ops, settings))
    try:
        return plan(selection, ops, settings.limits) + ranges
    except NothingSelected:
        if ranges:
            return ranges
        if asks_for_ranges(selection) and settings.mode is Mode.JAX_ONLY and not selection.cases:
            raise NothingSelected(
                "no exhaustive case is selected. In float32 it stores no arrays, so use mode=accuracy."
            ) from None
        raise


def _union(job: Job, select: Callable[[Selection], list[Case]]) -> tuple[list[Case], list[NothingSelected]]:
    programs: dict[tuple[str, ...], dict[Case, None]] = {}
    empty = []
    for selection in job.selections:
        try:
            for case in select(selection):
                programs.setdefault(case.program, {})[case] = None
        except NothingSelected as refusal:
            empty.append(refusal)
    if not programs:
        raise empty[0]
    cases = [case for program in programs.values() for case in program]
    cases.sort(key=lambda case: isinstance(case, Range))
    if len(cases) > job.settings.limits.cases:
        raise too_many_cases(job.settings.limits)
    return cases, empty
