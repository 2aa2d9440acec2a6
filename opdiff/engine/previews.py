"""The kind of case that is a model's preview. It ends as a row for each line that the chip cuts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from opdiff.cases import Case
from opdiff.checks.preview import Preview
from opdiff.checks.shares import shares_of
from opdiff.engine.kinds.kind import CaseKind
from opdiff.engine.models.records import case_of
from opdiff.engine.models.task import WHOLE_CASE, guarded_model
from opdiff.errors import Refusal
from opdiff.graph.jax.op import EquationOp
from opdiff.graph.jax.traced import Traced
from opdiff.graph.source import ModelSource
from opdiff.judge import Blame, Cause, Diagnosis, Fault, Status, Verdict
from opdiff.judge.apart import distance_figures
from opdiff.report.previews import CATEGORY, PreviewFinding, Summary
from opdiff.report.rows import case_cells, result_row, verdict_cells
from opdiff.report.schema import Row, faults_of, rows_of, to_table
from opdiff.runners.options import own_options
from opdiff.settings import Mode, Selection, Settings
from opdiff.store import Site


class PreviewCase(CaseKind):
    finding_type = PreviewFinding
    stores_arrays = False
    is_resumable = False
    category = CATEGORY

    @classmethod
    def is_asked_for(cls, settings: Settings) -> bool:
        return bool(settings.model and settings.subject.previewed_chip and settings.mode is Mode.ACCURACY)

    @classmethod
    def plan(cls, selection: Selection, settings: Settings) -> Sequence[Case]:
        return [WHOLE_CASE]

    def run(self) -> Row:
        source = self.request.model
        assert source is not None
        with own_options():
            verdict = guarded_model(
                self.context, self.case, source, "preview", "previewed", lambda: self._verdict(source)
            )
        site = self.context.worker.sites[0]
        plain = Site("jax:cpu:jit", site.device, site.resource, site.node)
        return result_row(self.case, CATEGORY, verdict, site, plain)

    def _verdict(self, source: ModelSource) -> Verdict:
        chip = self.context.worker.runners[0].spec.previewed_chip
        assert chip is not None
        graph = Traced.of(source, *source.load()).graph()
        with source.blamed("cannot be run"):
            preview = Preview(graph, chip, self.question.tolerance)
        if not any(one.size and np.isfinite(one).any() for one in preview.plain):
            raise Refusal(
                "the model returns no finite value, so nothing can move. mode=accuracy finds out why."
            )
        moved = preview.outputs(preview.lines)
        whole, kept = preview.movement(preview.lines, moved), preview.fewest_to_keep()
        summary = Summary(
            chip=chip,
            movement=whole.norm,
            output=whole.output if len(moved) > 1 else None,
            lines=len(preview.lines),
            uncut=preview.uncut,
            kept=kept,
            left=preview.movement(set(preview.lines) - set(kept)).norm,
            ops=sorted({(one.op.name, one.dtype) for one in graph.walk() if isinstance(one.op, EquationOp)}),
        )
        figures = {**distance_figures(zip(moved, preview.plain, strict=True)), "all_close": not kept}
        status = Status.DIFF if kept else Status.CLOSE if whole.norm else Status.EXACT
        return Verdict(status, tuple(_faults(preview, kept)), figures, "\n".join(summary.lines_of_text()))

    @classmethod
    def finish(cls, table: pa.Table) -> pa.Table:
        return to_table([one for row in rows_of(table) for one in _rows_of_lines(row)])


def _faults(preview: Preview, kept: Sequence[str]) -> Iterator[Fault]:
    """A fault for each line, with the cells of its row, since a task gives one row for a case."""
    alone = {name: preview.movement([name]) for name in preview.ranked()}
    shares = shares_of([one.norm**2 for one in alone.values()])  # Independent errors add up in their squares.
    for rank, ((name, movement), share) in enumerate(zip(alone.items(), shares, strict=True), start=1):
        first = preview.lines[name][0]
        assert isinstance(first.op, EquationOp)
        cells = case_cells(case_of(first.op.name, "default", rank, first.op.result_types, first.op.types))
        cells |= {"source": name, "stack": " < ".join(first.place.stack), "equation": rank}
        cells["share"] = share if any(shares) else None
        facts = {
            "cut": str(first.op.cut_on(preview.chip)),
            "norm": movement.norm,
            "places": len(preview.lines[name]),
        }
        yield Fault(
            Cause.ACCURACY,
            Blame.SUBJECT,
            excess=movement.excess if math.isfinite(movement.excess) else None,
            error=movement.norm if math.isfinite(movement.norm) else None,
            reason="cut",
            facts={**facts, "cells": cells, "is_kept": name in kept},
            diagnosis=Diagnosis.KERNEL,
        )


def _rows_of_lines(row: Row) -> Iterator[Row]:
    """Only a line that must stay in float32 has a fault. The last row is the whole model's."""
    names = ("category", "subject", "baseline")
    shared = {key: value for key, value in row.items() if key.startswith(names) and isinstance(value, str)}
    for fault in faults_of(row):
        facts = dict(fault.facts)
        cells, is_kept = facts.pop("cells"), facts.pop("is_kept")
        fault = replace(fault, facts=facts)
        figures = {"all_close": not is_kept} | (
            {} if fault.error is None else {"matrix_rel_fro_error": fault.error}
        )
        verdict = Verdict(Status.DIFF if is_kept else Status.CLOSE, (fault,) if is_kept else (), figures)
        yield {**shared, **verdict_cells(verdict), **cells, "verdict": fault.diagnosis if is_kept else ""}
    status = Status.CLOSE if row["status"] == Status.DIFF else row["status"]
    yield {**row, **verdict_cells(Verdict(Status(status), note=row["notes"]))}
