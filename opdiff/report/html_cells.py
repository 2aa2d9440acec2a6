"""The errors of each op in each dtype, for the HTML report's map and charts."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from opdiff.judge import Blame, Cause, Fault, Status
from opdiff.judge.combine import WORST_FIRST
from opdiff.report.ports import CATEGORY as PORT
from opdiff.report.review import Review
from opdiff.report.schema import Row, faults_of, rows_of

SIDES = ("subject", "baseline")
LONGEST_NAME = 300
_MOST_CELLS, _MOST_POINTS, _MOST_EXAMPLES = 20_000, 150_000, 24
_MOST_NOTES, _LONGEST_NOTE = 3, 400
_NOT_FINITE = (Cause.NAN, Cause.INF)
_COLUMNS = (
    *("op_name", "category", "transform", "dtype", "status", "coverage", "causes", "fault_data", "notes"),
    *(f"{side}{suffix}" for side in SIDES for suffix in ("", "_ulp", "_curve", "_profile")),
)


def short(number: float | None) -> float | None:
    """JSON has no infinity."""
    return None if number is None or math.isnan(number) else float(f"{min(number, 1e300):.3g}")


@dataclass
class _Side:
    name: str
    runner: str = ""
    ulp: float | None = None
    histogram: list[int] = field(default_factory=list)
    peaks: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By half binade of the input: the largest error, and its input."""
    not_finite: Counter[str] = field(default_factory=Counter)
    """By cause, the elements that are wrong about a NaN or an infinity. No curve has them."""
    cases_not_finite: int = 0
    """How many cases have such elements. A case may try one input many times, so elements overstate it."""
    examples: list[float] = field(default_factory=list)
    """Where some of those lie on a curve's axis."""

    def add(self, row: Row, faults: Sequence[Fault]) -> None:
        self.runner = self.runner or row[self.name]
        if (ulp := row[f"{self.name}_ulp"]) is not None:
            self.ulp = max(self.ulp or 0, ulp)
        if profile := row[f"{self.name}_profile"]:
            bits = np.array([one["input_bits"] for one in profile["binades"]], np.uint32)
            errors = [one["ulp"] for one in profile["binades"]]
            self._add_curve(profile["histogram"], np.abs(bits.view(np.float32)).tolist(), errors)
        elif curve := row[f"{self.name}_curve"]:
            self._add_curve(curve["histogram"], curve["inputs"], curve["ulp"])
        own = [one for one in faults if one.cause in _NOT_FINITE and one.blame in (self.name, Blame.BOTH)]
        self.cases_not_finite += bool(own)
        for fault in own:
            self._add_not_finite(fault)

    def _add_curve(self, histogram: Sequence[int], sizes: Sequence[float], errors: Sequence[float]) -> None:
        self.histogram = [sum(pair) for pair in zip_longest(self.histogram, histogram, fillvalue=0)]
        for size, ulp in zip(sizes, errors, strict=True):
            if 0 < size < math.inf:
                key = round(2 * math.log2(size))
                self.peaks[key] = max(self.peaks.get(key, (-1.0, 0.0)), (ulp, size))

    def _add_not_finite(self, fault: Fault) -> None:
        self.not_finite[fault.cause] += fault.elements or 1
        at = fault.inputs[0] if fault.inputs else fault.true_value
        if isinstance(at, float | complex) and 0 < (size := math.hypot(at.real, at.imag)) < math.inf:
            self.examples.append(size)

    def as_json(self, most_points: int) -> Row:
        peaks = [self.peaks[key] for key in sorted(self.peaks)]
        step = math.ceil(len(peaks) / most_points) or 1
        kept = [max(peaks[at : at + step]) for at in range(0, len(peaks), step)]
        x, y = ([short(peak[part]) for peak in kept] for part in (1, 0))
        side = {"side": self.name, "ulp": short(self.ulp), "histogram": self.histogram, "x": x, "y": y}
        if self.not_finite:
            examples = list(map(short, self.examples[:_MOST_EXAMPLES]))
            side |= {**self.not_finite, "cases_not_finite": self.cases_not_finite, "examples": examples}
        return side


@dataclass
class _Cell:
    status: Status = WORST_FIRST[-1]
    cases: int = 0
    exhaustive: int = 0
    """How many of the cases held every input."""
    notes: list[str] = field(default_factory=list)
    """Why cases did not run, or what was measured in the place of errors in ULP."""
    sides: tuple[_Side, ...] = field(default_factory=lambda: tuple(map(_Side, SIDES)))

    def add(self, row: Row) -> None:
        self.status = min(self.status, row["status"], key=WORST_FIRST.index)
        self.cases += 1
        self.exhaustive += row["coverage"] == "exhaustive"
        note = (row["notes"] or "")[:_LONGEST_NOTE]
        if note and note not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(note)
        causes = (row["causes"] or "").split()
        faults = faults_of(row) if any(one in causes for one in _NOT_FINITE) else []
        for side in self.sides:
            side.add(row, faults)


def cells_of(reviews: Sequence[Review]) -> Iterator[Row]:
    """The worst first. A port has none, since it is not held to a truth."""
    cells = defaultdict[tuple[int, str, str, str], _Cell](_Cell)
    for job, review in enumerate(reviews):
        for row in rows_of(review.table, _COLUMNS):
            if row["category"] != PORT:
                cells[job, row["op_name"][:LONGEST_NAME], row["transform"], row["dtype"]].add(row)
    worst = sorted(cells.items(), key=lambda item: WORST_FIRST.index(item[1].status))[:_MOST_CELLS]
    points = max(_MOST_POINTS // (2 * len(worst) or 1), 1)
    for (job, op, transform, dtype), cell in worst:
        sides = [side.as_json(points) for side in cell.sides if side.runner]
        shown = {key: value for key, value in vars(cell).items() if value != []}
        yield {"job": job, "op": op, "transform": transform, "dtype": dtype, **shown, "sides": sides}
