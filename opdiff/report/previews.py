"""How the findings and notes of a model's preview read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.cases import WHOLE_MODEL
from opdiff.judge import Fault
from opdiff.report import mistakes as slips
from opdiff.report import words
from opdiff.report.findings import Finding
from opdiff.report.known import Known, Versions, function_of
from opdiff.report.published import TPUS, far_worse_among
from opdiff.report.schema import Row, rows_of

CATEGORY = "preview"
REMEDY = 'precision="highest"'


@dataclass(frozen=True)
class Summary:
    chip: str
    movement: float
    """Of the outputs, by relative norm, with every line cut."""
    output: int | None
    """The one that moves most, where there are several."""
    lines: int
    uncut: int
    kept: Sequence[str]
    """The fewest lines that must stay in float32."""
    left: float
    """The movement with only the others cut."""
    ops: Sequence[tuple[str, str]]
    """The model's primitives, each with its dtype."""

    def lines_of_text(self) -> list[str]:
        """The last one is the conclusion."""
        worse = [
            f"{row['op']} in {row['dtype']} {max(row[tpu] for tpu in TPUS):g}"
            for row in far_worse_among(self.ops if self.chip == "tpu" else ())
        ]
        warning = f"Not previewed, and far worse on some TPUs (ULP, as JAX publishes): {', '.join(worse)}."
        return [*([warning] if worse else []), self._conclusion()]

    def _conclusion(self) -> str:
        chip = self.chip.upper()
        if not self.lines:
            return (
                f"A {chip} cuts none of the model's {self.uncut} dots and convolutions, so they move nothing."
            )
        outputs = "the output" if self.output is None else f"output {self.output}"
        lead = f"A {chip}'s dots and convolutions would move {outputs} {words.how_far(self.movement)}"
        if not self.kept:
            return f"{lead}, which is within tolerance."
        count = (
            f"{len(self.kept)} of the {self.lines} lines"
            if self.lines > len(self.kept)
            else "every such line"
        )
        left = f"{self.left:.2g}" if math.isfinite(self.left) else "infinite"
        lines = slips.some(list(self.kept))
        return f"{lead}. With {REMEDY} on {count} ({lines}) it is {left}, within tolerance."


def _rows(table: pa.Table) -> list[Row]:
    own = table.filter(pc.equal(table["category"], CATEGORY))
    return list(rows_of(own, ("op_name", "notes", "source", "status", "share", "matrix_rel_fro_error")))


def _text(table: pa.Table) -> list[str]:
    return [
        line for row in _rows(table) if row["op_name"] == WHOLE_MODEL for line in row["notes"].splitlines()
    ]


class PreviewFinding(Finding):
    @classmethod
    def shows(cls, row: Row) -> bool:
        return bool(row["category"] == CATEGORY)

    @classmethod
    def notes(cls, table: pa.Table) -> list[str]:
        harmless = [
            f"{row['source']} {row['matrix_rel_fro_error']:.2g}"
            for row in _rows(table)
            if row["source"] and row["status"] == "close" and row["matrix_rel_fro_error"] is not None
        ]
        note = (
            f"These lines may be cut, and alone move the outputs by: {slips.some(harmless)}."
            if harmless
            else ""
        )
        return [*filter(None, [note]), *_text(table)[:-1]]

    @classmethod
    def conclusion(cls, table: pa.Table, findings: Sequence[Finding], versions: Versions) -> str:
        return "".join(_text(table)[-1:])

    def add(self, row: Row, fault: Fault, known: Known | None, new_case: bool) -> None:
        super().add(row, fault, known, new_case)
        self.cells["remedy"] = REMEDY

    def _family(self, row: Row) -> str:
        return ""

    def identity(self) -> dict[str, str]:
        return {"op": self.row["op_name"], "in_function": function_of(self.row), "category": CATEGORY}

    @property
    def rank(self) -> tuple[bool, int, float]:
        return self.known is not None, 0, self.row["equation"]

    def line(self, dtypes: str) -> list[str]:
        return [self.row["source"] or "its top level", self.row["op_name"], dtypes, self.summary]

    @property
    def culprit(self) -> str:
        return "the preview"

    @property
    def summary(self) -> str:
        share = "" if self.row["share"] is None else f"{100 * self.row['share']:.3g}% of the movement: "
        return share + words.circumstances(self.fault)
