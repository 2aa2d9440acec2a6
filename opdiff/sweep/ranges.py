"""Exhaustive float32 sweeps in the driver: planning their ranges, and folding the ranges' rows into one."""

from collections.abc import Iterator, Mapping
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.cases.case import NO_TRANSFORM, Case
from opdiff.cases.ranges import DEVICE_BLOCK, HOST_BLOCK, RANGES, Range, ranges_of
from opdiff.cases.values import Values
from opdiff.judge.combine import combine
from opdiff.judge.verdict import Fault, Status, Verdict
from opdiff.names import fold, matches
from opdiff.ops.record import Op
from opdiff.report.schema import Row, rows_of, to_table
from opdiff.settings import Mode, Screen, Selection, Settings
from opdiff.sweep.plan import check_names, chosen_ops, chosen_variants
from opdiff.work.rows import verdict_cells

_FIGURES = ("all_close", "jax_has_nan", "torch_has_nan", "torch_missing", "subject_ulp", "baseline_ulp")


def asks_for_ranges(selection: Selection) -> bool:
    """By name only: no suite and no glob starts a minute of work for each op."""
    named = any("float32" in one and "/exhaustive" in one for one in map(fold, selection.cases))
    return named or "exhaustive" in map(fold, selection.inputs)


def plan_ranges(selection: Selection, ops: Mapping[str, Op], settings: Settings) -> Iterator[Range]:
    if settings.mode not in (Mode.ACCURACY, Mode.COMPARE) or not asks_for_ranges(selection):
        return
    selection = check_names(selection, ops)
    if NO_TRANSFORM not in (selection.transforms or [NO_TRANSFORM]):
        return
    on_gpu = settings.subject.backend.platform == "gpu" and settings.baseline is None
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


def fold_ranges(table: pa.Table) -> pa.Table:
    """Ranges come last in a plan."""
    count = pc.sum(pc.match_substring(table["case_id"], "/exhaustive@"), min_count=0).as_py()
    ranges = groupby(
        rows_of(table.slice(len(table) - count)), key=lambda row: row["case_id"].rpartition("@")[0]
    )
    folded = [_fold(case_id, list(rows)) for case_id, rows in ranges]
    return pa.concat_tables([table.slice(0, len(table) - count), to_table(folded)]) if count else table


def _fold(case_id: str, rows: list[Row]) -> Row:
    parts = [
        Verdict(
            Status(row["status"]),
            tuple(map(Fault.from_cell, row["faults"])),
            {name: row[name] for name in _FIGURES if row[name] is not None},
            row["notes"],
        )
        for row in rows
    ]
    folded = {**rows[0], **verdict_cells(combine(parts)), "case_id": case_id}
    measured = sum(row["subject_profile"] is not None for row in rows)
    if measured == RANGES:
        folded["coverage"] = "exhaustive"
    elif measured:
        folded["notes"] = f"{measured} of {RANGES} ranges. {folded['notes']}".strip()
    for column in ("subject_profile", "baseline_profile"):
        if profiles := [row[column] for row in rows if row[column]]:
            folded[column] = {
                "histogram": [
                    sum(counts) for counts in zip(*(one["histogram"] for one in profiles), strict=True)
                ],
                "binades": [binade for one in profiles for binade in one["binades"]],
            }
    return folded
