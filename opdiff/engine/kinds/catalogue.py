"""The cases of the catalogue's ops, planned anew or read from a dump."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby

from opdiff.cases import Array, Case
from opdiff.cases.inputs import families_of
from opdiff.engine.kinds.kind import Request
from opdiff.engine.kinds.program_case import Arrays, ProgramCase
from opdiff.engine.kinds.selection import check_size, plan
from opdiff.engine.kinds.sides import Side
from opdiff.engine.worker.context import Context
from opdiff.errors import Refusal
from opdiff.judge import Blame, Question, Verdict, WhatChanged
from opdiff.judge.charted import charted
from opdiff.ops.catalogue import catalogue
from opdiff.ops.jax_op_diff import UNDESCRIBED
from opdiff.ops.record import Difference, Op
from opdiff.ops.transforms.transformed import op_of, row_by_row, rows_per_call
from opdiff.report.schema import Row
from opdiff.runners.program import OpProgram, Runnable
from opdiff.settings import Mode, Selection, Settings
from opdiff.store import Entry, Outcome, Record


class CatalogueCase(ProgramCase):
    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return True

    @classmethod
    def plan(cls, selection: Selection, settings: Settings) -> Sequence[Case]:
        cases = plan(selection, catalogue(settings.plugins), settings.limits)
        if settings.mode is not Mode.LOWERING:
            return cases
        # The cases of a program differ only in their inputs, which lowering never sees.
        return [next(alike) for _, alike in groupby(cases, key=lambda case: case.program)]

    @classmethod
    def size_of(cls, case: Case, settings: Settings) -> int:
        return 2 * _operand_bytes(settings.plugins, *case.program)

    @classmethod
    def owns(cls, entry: Entry) -> bool:
        return True

    @classmethod
    def check_stored(cls, entry: Entry, settings: Settings) -> None:
        if settings.model:
            raise Refusal(
                "the dump holds the catalogue's cases and no model. Leave out model=, or record one."
            )
        check_size(entry, settings.limits, "case_bytes")

    def __init__(self, context: Context, request: Request, case: Case) -> None:
        super().__init__(context, request, case)
        op = op_of(context.worker.ops, case)
        self._not_comparable = _why_not_comparable(op, self.stored) if self.stored else ""
        self._stand_in = None
        if self.stored and self._not_comparable:
            self.category = self.stored.category
            return
        assert op is not None
        self.op, self.category, self.is_trap = op, op.category, case.inputs in op.traps
        if len(set(self.question.in_torch)) > 1 and self.question.compares_sides:
            # The dump is another framework's, whose misses are its own and no change.
            self.question = self.question.of_each_side()
        if self.question.subject_is_own_baseline and (stand_in := self._subject_as_baseline()):
            self._stand_in = stand_in
            self.question = WhatChanged(self.question.tolerance).between(*[stand_in.site.runner] * 2)

    def _subject_as_baseline(self) -> Side | None:
        worker, own = self.context.worker, replace(self.subject, role=Blame.BASELINE)
        if (rows := row_by_row(self.case)) and (plain := op_of(worker.ops, rows)):
            return replace(own, program=OpProgram(plain, rows), note="the baseline runs row by row")
        # PyTorch's eager path is step by step already, and would only be compared with itself.
        if not self.op.is_chain or (self.question.in_torch[0] and own.runner.spec.path == "eager"):
            return None
        eager = worker.other_path(replace(own.runner.spec, path="eager"))
        site = replace(own.site, runner=eager.spec.label)
        return replace(own, site=site, runner=eager, note="the baseline runs step by step")

    @cached_property
    def program(self) -> Runnable:
        return OpProgram(self.op, self.case)

    def program_ahead(self) -> Runnable | None:
        return None if self._not_comparable else self.program

    @property
    def baseline(self) -> Side | None:
        return self._stand_in or super().baseline

    def inputs(self) -> Arrays:
        return (self.stored and self.stored.inputs) or self.op.inputs(self.case, self.request.seed)

    def judge(self, inputs: Arrays, results: Sequence[Arrays]) -> Verdict:
        return judge_op(self.op, self.case, inputs, results, self.question)

    @property
    def verdict_key(self) -> str | None:
        # A plugin's truth may depend on anything.
        return repr((self.case.id, self.question)) if self.program.cacheable_by_key else None

    def verdict(self) -> Verdict:
        return Verdict.not_checked(self._not_comparable) if self._not_comparable else super().verdict()

    def record(self, inputs: tuple[Array, ...], outcome: Outcome) -> Record | None:
        site = self.context.worker.sites[0]
        if self.stored and self._not_comparable:
            return replace(self.stored, site=site, outcome=outcome)
        params = self.op.stored_params(self.case.variant)
        return Record(self.case, self.category, params, self.op.revision, site, inputs, outcome)

    def row(self, verdict: Verdict) -> Row:
        row = super().row(verdict)
        if row["coverage"] and self.case.inputs == "exhaustive" and _holds_every_input(self.op, self.case):
            row["coverage"] = "exhaustive"
        return row


def judge_op(op: Op, case: Case, inputs: Arrays, results: Sequence[Arrays], question: Question) -> Verdict:
    difference, in_torch = op.variant(case.variant).difference, question.among(range(len(results))).in_torch
    is_foreign = difference and all(in_torch)
    if difference and is_foreign and len(results) == 1:
        return Verdict.not_checked(f"its truth is JAX's meaning, and PyTorch has another: {difference.what}")
    try:
        expectation, question = op.expectation(case), replace(question, shows_tamest=True)
        verdict = charted(expectation, inputs, results, question)
        if is_foreign and verdict.figures.get("max_abs_error") is None:
            # PyTorch's result has another shape or kind than the truth, which then gives no bound either.
            verdict = charted(replace(expectation, truth=None), inputs, results, question)
    except NotImplementedError as error:
        return Verdict.not_checked(f"no truth: {error}")
    if not difference or question.compares_sides:
        return verdict
    roles = (Blame.SUBJECT, Blame.BASELINE)
    return _as_difference(verdict, difference, *(roles[::-1] if in_torch[0] else roles))


def _as_difference(verdict: Verdict, difference: Difference, jax: Blame, torch: Blame) -> Verdict:
    """JAX is held to its own definition. All that PyTorch does otherwise is one fault of neither's."""
    ours = [one for one in verdict.faults if one.blame in (jax, Blame.BOTH)]
    facts = {"what": difference.what, "remedy": f"{difference.cure} agrees"}
    theirs = [
        replace(one, blame=Blame.NEITHER, reason="other meaning", facts=facts, bits_kept=None)
        for one in verdict.faults
        if one not in ours
    ]
    figures = {name: value for name, value in verdict.figures.items() if name != f"{torch}_ulp"}
    return replace(verdict, faults=(*ours, *theirs[:1]), figures=figures)


@lru_cache(maxsize=1)
def _operand_bytes(
    plugins: tuple[str, ...], name: str, variant: str, dtype: str, shape: str, transform: str
) -> int:
    case = Case(name, variant, dtype, shape, "normal", transform)
    op = op_of(catalogue(plugins), case)
    assert op is not None
    return op.operand_bytes(case) * (rows_per_call(op) or 1)


def _why_not_comparable(op: Op | None, record: Record) -> str:
    """An edit to the catalogue must never look like a change in a framework."""
    case = record.case
    if record.revision == UNDESCRIBED:
        return f"jax-op-diff ran {case.op} through a wrapper that its dump does not describe"
    if op is None or case.variant not in [variant.name for variant in op.variants]:
        return f"this catalogue has no {case.op}/{case.variant}; name its plugin or upgrade opdiff"
    if op.revision != record.revision:
        return f"the dump holds revision {record.revision} of {op.name}, and this catalogue has {op.revision}"
    if (params := op.stored_params(case.variant)) != record.params:
        return f"the dump holds {op.name} with {record.params}, and this catalogue has {params}"
    return ""


def _holds_every_input(op: Op, case: Case) -> bool:
    """False where one operand is broadcast, or has too many values."""
    operands = op.operands_of(case)
    alike = len({(operand.dims, type(operand.source)) for operand in operands}) == 1
    return alike and all("exhaustive" in families_of([operand]) for operand in operands)
