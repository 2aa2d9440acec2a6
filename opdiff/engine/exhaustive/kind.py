"""The kind of case that is a range of float32 bit patterns. An op's ranges end up in one row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from opdiff.cases import NO_TRANSFORM, Array, Case, Values
from opdiff.cases.ranges import DEVICE_BLOCK, HOST_BLOCK, RANGES, Range, ranges_of
from opdiff.engine.exhaustive.sweep import NOTHING_DEFINED, RangeSweep
from opdiff.engine.index.resolve import NothingSelected
from opdiff.engine.kinds.catalogue import CatalogueCase
from opdiff.engine.kinds.program_case import Arrays
from opdiff.engine.kinds.selection import check_names, chosen_ops, chosen_variants
from opdiff.engine.kinds.sides import Side
from opdiff.engine.worker.context import ENGINE
from opdiff.judge import Fault, Status, Verdict
from opdiff.judge.combine import combine
from opdiff.judge.profile import ErrorProfile
from opdiff.names import fold, matches
from opdiff.ops.catalogue import catalogue
from opdiff.ops.record import Op
from opdiff.report.rows import verdict_cells
from opdiff.report.schema import Row, faults_of, rows_of, to_table
from opdiff.runners.program import OpProgram, Runnable
from opdiff.settings import Mode, Screen, Selection, Settings
from opdiff.store import Entry, Outcome, Record

_FIGURES = ("all_close", "jax_has_nan", "torch_has_nan", "torch_missing", "subject_ulp", "baseline_ulp")
_PROFILES = ("subject_profile", "baseline_profile")
# A range holds no arrays. This size makes batches of eight, which take a second or more.
_SIZE = 3 << 20


class RangeCase(CatalogueCase):
    stores_arrays = False
    case: Range
    _profiles: Sequence[ErrorProfile] = ()

    @classmethod
    def plan(cls, selection: Selection, settings: Settings) -> Sequence[Case]:
        # By name only: no suite and no glob starts a minute of work for each op.
        named = any("float32" in one and "/exhaustive" in one for one in map(fold, selection.cases))
        if not (named or "exhaustive" in map(fold, selection.inputs)):
            return ()
        if settings.mode is Mode.JAX_ONLY and not selection.cases:
            raise NothingSelected(
                "no exhaustive case is selected. In float32 it stores no arrays, so use mode=accuracy."
            )
        return list(_ranges(selection, settings)) if settings.mode in (Mode.ACCURACY, Mode.COMPARE) else ()

    @classmethod
    def size_of(cls, case: Case, settings: Settings) -> int:
        return _SIZE

    @classmethod
    def owns(cls, entry: Entry) -> bool:
        return False

    @cached_property
    def program(self) -> Runnable:
        return OpProgram(self.op, self.case.whole)

    def program_ahead(self) -> Runnable | None:
        return None

    def inputs(self) -> Arrays:
        """Sample inputs, used only to print the program's HLO."""
        return self.op.inputs(replace(self.case.whole, inputs="normal"), self.request.seed)

    def run_side(self, side: Side, inputs: Arrays) -> Outcome:
        """With no timeout of its own, which would cost more than a block. The range's covers it."""
        case_id = self.case.id
        if failed := self.context.failed_calls.get((case_id, side.role)):
            return failed
        self.context.watch.mark(case_id, side.role)
        outcome = side.run(inputs)
        self.context.watch.mark(case_id, ENGINE)
        return outcome

    def verdict(self) -> Verdict:
        runs = [partial(self.run_side, side) for side in (self.subject, self.baseline) if side]
        with self.context.engine(self.case):
            sweep = RangeSweep(self.op, self.case, runs, self.question)
            verdict = sweep.verdict()
        self._profiles = sweep.profiles if "all_close" in verdict.figures else ()
        return verdict

    def record(self, inputs: tuple[Array, ...], outcome: Outcome) -> Record | None:
        return None

    def row(self, verdict: Verdict) -> Row:
        profiles = {column: one.as_cell() for column, one in zip(_PROFILES, self._profiles, strict=False)}
        return {**super().row(verdict), **profiles}

    @classmethod
    def finish(cls, table: pa.Table) -> pa.Table:
        by_op = groupby(rows_of(table), key=lambda row: row["case_id"].rpartition("@")[0])
        return to_table([_fold(case_id, list(rows)) for case_id, rows in by_op])

    @classmethod
    def row_id(cls, case: Case) -> str:
        return case.id.rpartition("@")[0]

    def example(self, fault: Fault) -> tuple[Runnable, Arrays, Fault] | None:
        """A range keeps no arrays, but its fault has the input."""
        return (
            self.program,
            [np.full((1, HOST_BLOCK), fault.inputs[0], np.float32)],
            replace(fault, place=0),
        )


def _ranges(selection: Selection, settings: Settings) -> Iterator[Range]:
    ops = catalogue(settings.plugins)
    selection = check_names(selection, ops)
    if NO_TRANSFORM not in (selection.transforms or [NO_TRANSFORM]):
        return
    on_gpu = settings.subject.label.startswith("jax:gpu:") and settings.baseline is None
    on_device = settings.screen is Screen.DEVICE or (settings.screen is Screen.AUTO and on_gpu)
    for op in chosen_ops(selection, ops) if "float32" in (selection.dtypes or ["float32"]) else ():
        for variant in chosen_variants(op, selection):
            if "float32" in (variant.dtypes or op.dtypes) and _is_unary(op, variant.name):
                for case in ranges_of(op.name, variant.name, DEVICE_BLOCK if on_device else HOST_BLOCK):
                    if not selection.cases or any(
                        matches(one.id, selection.cases) for one in (case, case.whole)
                    ):
                        yield case


def _is_unary(op: Op, variant: str) -> bool:
    """An op that prepares its operand would not get every pattern."""
    if not (op.pointwise and op.truth and op.prepare is None):
        return False
    shape = (op.variant(variant).shapes or op.shapes).quick[0]
    operands = op.operands_of(Case(op.name, variant, "float32", shape, "normal"))
    return [(type(one.source), one.dtype.name) for one in operands] == [(Values, "float32")]


def _verdict_of(row: Row) -> Verdict:
    figures = {name: row[name] for name in _FIGURES if row[name] is not None}
    return Verdict(
        Status(row["status"]), tuple(faults_of(row)), figures, row["notes"], unchecked=row["unchecked"]
    )


def _fold(case_id: str, rows: list[Row]) -> Row:
    # A range on which the op is undefined takes nothing from the others.
    defined = [row for row in rows if row["unchecked"] != NOTHING_DEFINED]
    verdict = combine(list(map(_verdict_of, defined or rows)))
    measured = sum(row["subject_profile"] is not None for row in rows)
    if measured and (missing := next((one for one in defined if one["status"] == Status.UNSUPPORTED), None)):
        verdict = replace(verdict, unchecked=f"not all of its ranges ran: {missing['notes']}")
    folded = {**rows[0], **verdict_cells(verdict), "case_id": case_id}
    if measured and measured + len(rows) - len(defined) == RANGES:
        folded["coverage"] = "exhaustive"
    elif measured:
        folded["notes"] = f"{measured} of {RANGES} ranges. {folded['notes']}".strip()
    for column in _PROFILES:
        if profiles := [row[column] for row in rows if row[column]]:
            histogram = np.sum([one["histogram"] for one in profiles], axis=0).tolist()
            folded[column] = {
                "histogram": histogram,
                "binades": [item for one in profiles for item in one["binades"]],
            }
    return folded
