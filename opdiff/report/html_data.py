"""What the HTML report shows, as JSON of a size that does not grow with the number of cases."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from opdiff.cases import NO_TRANSFORM
from opdiff.judge import Status
from opdiff.judge.combine import WORST_FIRST
from opdiff.judge.profile import BIN_EDGES
from opdiff.report.findings import Finding
from opdiff.report.published import CREDIT, TPUS, worse_on_tpu
from opdiff.report.review import Review, provenance_rows
from opdiff.report.schema import Row, rows_of
from opdiff.report.tables import INVESTIGATED, all_findings

MOST_FINDINGS = 5000
_MOST_CELLS, _MOST_POINTS, _LONGEST_TEXT = 20_000, 150_000, 300
_LONGEST_NOTE = 2000
_SIDES = ("subject", "baseline")
_COLUMNS = (
    *("op_name", "transform", "dtype", "status", "coverage"),
    *(f"{side}{suffix}" for side in _SIDES for suffix in ("", "_ulp", "_curve", "_profile")),
)


def _short(number: float | None) -> float | None:
    """JSON has no infinity."""
    return None if number is None or math.isnan(number) else float(f"{min(number, 1e300):.3g}")


@dataclass
class _Side:
    runner: str = ""
    ulp: float | None = None
    histogram: list[int] = field(default_factory=list)
    peaks: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By half binade of the input: the largest error, and its input."""

    def add(self, row: Row, side: str) -> None:
        self.runner = self.runner or row[side]
        if (ulp := row[f"{side}_ulp"]) is not None:
            self.ulp = max(self.ulp or 0, ulp)
        curve = row[f"{side}_curve"]
        if profile := row[f"{side}_profile"]:
            bits = np.array([one["input_bits"] for one in profile["binades"]], np.uint32)
            curve = {
                **profile,
                "inputs": np.abs(bits.view(np.float32)).tolist(),
                "ulp": [one["ulp"] for one in profile["binades"]],
            }
        if curve:
            self.histogram = [
                sum(pair) for pair in zip_longest(self.histogram, curve["histogram"], fillvalue=0)
            ]
            for size, ulp in zip(curve["inputs"], curve["ulp"], strict=True):
                if 0 < size < math.inf:
                    key = round(2 * math.log2(size))
                    self.peaks[key] = max(self.peaks.get(key, (-1.0, 0.0)), (ulp, size))

    def as_json(self, most_points: int) -> Row:
        peaks = [self.peaks[key] for key in sorted(self.peaks)]
        step = math.ceil(len(peaks) / most_points) or 1
        kept = [max(peaks[at : at + step]) for at in range(0, len(peaks), step)]
        x, y = ([_short(peak[part]) for peak in kept] for part in (1, 0))
        return {"runner": self.runner, "ulp": _short(self.ulp), "histogram": self.histogram, "x": x, "y": y}


@dataclass
class _Cell:
    status: Status = WORST_FIRST[-1]
    cases: int = 0
    exhaustive: bool = False
    sides: tuple[_Side, ...] = field(default_factory=lambda: (_Side(), _Side()))


def _cells(reviews: Sequence[Review]) -> Iterator[Row]:
    cells = defaultdict[tuple[int, str, str], _Cell](_Cell)
    for job, review in enumerate(reviews):
        for row in rows_of(review.table, _COLUMNS):
            cell = cells[job, _op_label(row["op_name"], row["transform"]), row["dtype"]]
            cell.status, cell.cases = min(cell.status, row["status"], key=WORST_FIRST.index), cell.cases + 1
            cell.exhaustive |= row["coverage"] == "exhaustive"
            for name, side in zip(_SIDES, cell.sides, strict=True):
                side.add(row, name)
    worst = sorted(cells.items(), key=lambda item: WORST_FIRST.index(item[1].status))[:_MOST_CELLS]
    points = max(_MOST_POINTS // (2 * len(worst) or 1), 1)
    for (job, op, dtype), cell in worst:
        sides = [side.as_json(points) for side in cell.sides if side.runner]
        yield {"job": job, "op": op, "dtype": dtype, **vars(cell), "sides": sides}


def _op_label(op: str, transform: str) -> str:
    return (op if transform in (NO_TRANSFORM, "*") else f"{transform} of {op}")[:_LONGEST_TEXT]


def _finding(finding: Finding) -> Row:
    cells = {
        "job": finding.row["job"],
        "op": _op_label(finding.name("op_name"), finding.name("transform")),
        **{column: finding.name(column) for column in ("variant", "dtype")},
        "culprit": finding.culprit,
        "cause": finding.fault.cause,
        "summary": finding.summary,
        "source": finding.row["source"],
        "case": finding.row["case_id"],
        "coverage": finding.row["coverage"],
        "reason": finding.known.reason if finding.known else "",
        **{column: finding.cells.get(column) for column in INVESTIGATED},
    }
    return {"cases": finding.cases, **{key: str(text)[:_LONGEST_TEXT] for key, text in cells.items() if text}}


def report_data(reviews: Sequence[Review]) -> dict[str, Any]:
    findings = all_findings(reviews)
    notes = [f"Stale: {entry.origin} ({entry.reason})" for one in reviews for entry in one.stale]
    notes += [f"Not checked: {line}" for one in reviews for line in one.not_checked()]
    notes += [
        note
        for one in reviews
        for note in (one.conclusion, *one.notes, *map(": ".join, one.remarks()))
        if note
    ]
    if len(findings) > MOST_FINDINGS:
        notes.append(f"Only the first {MOST_FINDINGS} findings are listed. findings.csv has all.")
    return {
        "jobs": [
            {"name": one.job, "counts": {name: one.counts[name] for name in Status if one.counts[name]}}
            for one in reviews
        ],
        "fresh": sum(not finding.known for finding in findings),
        "findings": [_finding(finding) for finding in findings[:MOST_FINDINGS]],
        "notes": [note[:_LONGEST_NOTE] for note in notes[:200]],
        "cells": list(_cells(reviews)),
        "edges": BIN_EDGES,
        "tpu": {
            "credit": CREDIT,
            "header": ["op", "dtype", "CPU", *TPUS.values()],
            "rows": [[row[key] for key in ("op", "dtype", "cpu", *TPUS)] for row in worse_on_tpu(reviews)],
        },
        "provenance": list(provenance_rows(reviews)),
    }
