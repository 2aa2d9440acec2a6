"""The kind of case that is a model's preview. It ends as a row for each line that the chip cuts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from opdiff.cases import Array, Case, dtype_of, in_pieces, widen
from opdiff.errors import Refusal
from opdiff.judge import Blame, Cause, Diagnosis, Fault, Status, Verdict
from opdiff.judge.distance import distance, gaps_between
from opdiff.kinds.kind import CaseKind
from opdiff.model.records import case_of
from opdiff.model.source import ModelSource
from opdiff.model.task import TIMEOUT_FACTOR, WHOLE_CASE
from opdiff.model.traced import Traced
from opdiff.preview.lines import Preview
from opdiff.report.previews import CATEGORY, PreviewFinding, Summary
from opdiff.report.rows import case_cells, result_row, verdict_cells
from opdiff.report.schema import Row, faults_of, rows_of, to_table
from opdiff.runners.options import own_options
from opdiff.settings import Mode, Selection, Settings
from opdiff.store import Outcome, Site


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
        with own_options():
            extra = self.context.timeout * (TIMEOUT_FACTOR - 1)
            verdict = self.context.guarded(self.case, "preview", self._verdict, extra)
        if isinstance(verdict, Outcome):
            raise Refusal(f"the model {verdict.reason} while it was previewed.")
        site = self.context.worker.sites[0]
        plain = Site("jax:cpu:jit", site.device, site.resource, site.node)
        return result_row(self.case, CATEGORY, verdict, site, plain)

    def _verdict(self) -> Verdict:
        source, chip = self.request.model, self.context.worker.runners[0].spec.previewed_chip
        assert source is not None and chip is not None
        traced = Traced.of(source, *source.load())
        preview = Preview(source, traced, chip, self.question.tolerance)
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
            ops=sorted(_ops(source, traced)),
        )
        figures = {**_distance(moved, preview.plain), "all_close": not kept}
        status = Status.DIFF if kept else Status.CLOSE if whole.norm else Status.EXACT
        return Verdict(status, tuple(_faults(preview, kept)), figures, "\n".join(summary.lines_of_text()))

    @classmethod
    def finish(cls, table: pa.Table) -> pa.Table:
        return to_table([one for row in rows_of(table) for one in _rows_of_lines(row)])


def _ops(source: ModelSource, traced: Traced) -> set[tuple[str, str]]:
    equations = (one for one, _ in source.equations(traced.jaxpr) if one.outvars)
    return {(one.primitive.name, str(getattr(one.outvars[0].aval, "dtype", ""))) for one in equations}


def _distance(moved: Sequence[Array], plain: Sequence[Array]) -> Row:
    pieces = (pair for outputs in zip(moved, plain, strict=True) for pair in in_pieces(*outputs))
    with np.errstate(all="ignore"):
        return distance(
            list(gaps_between((widen(ours), widen(theirs), dtype_of(ours)) for ours, theirs in pieces))
        )


def _faults(preview: Preview, kept: Sequence[str]) -> Iterator[Fault]:
    """One for each line, with the cells of its row, since a task gives one row for a case."""
    alone = {name: preview.movement([name]) for name in preview.ranked()}
    # Independent errors add up in their squares. An infinite one leaves the others no share.
    is_infinite = any(math.isinf(one.norm) for one in alone.values())
    weights = {
        name: float(math.isinf(one.norm)) if is_infinite else one.norm**2 for name, one in alone.items()
    }
    for rank, (name, movement) in enumerate(alone.items(), start=1):
        line = preview.lines[name]
        avals = ([one.aval for one in side] for side in (line.equation.outvars, line.equation.invars))
        cells = case_cells(case_of(line.equation.primitive.name, "default", rank, *avals))
        cells |= {"source": name, "stack": " < ".join(line.stack), "equation": rank}
        cells["share"] = weights[name] / total if (total := sum(weights.values())) else None
        facts = {"cut": str(line.cut), "norm": movement.norm, "places": len(line.equations)}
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
