"""How the findings and notes of a model read."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.cases import WHOLE_MODEL
from opdiff.judge import FAILURES, Blame, Cause, Diagnosis, Fault, Status
from opdiff.report import words
from opdiff.report.findings import CAUSES, Finding
from opdiff.report.known import Versions, function_of
from opdiff.report.schema import Row, rows_of
from opdiff.report.upgrade import since_dump

_COLUMNS = ("op_name", "source", "subject", "baseline", "status", "all_close", "torch_missing", "is_live")
_ONLY_EXPORTS = (
    "Exported programs ran, so this tested only the compiler and the chip. "
    "mode=replay with model= also tests how this version traces and lowers your source."
)


def _equations(table: pa.Table) -> pa.Table:
    return table.filter(pc.and_(pc.equal(table["category"], "model"), table["equation"].is_valid()))


def _place(row: Row) -> str:
    return f"{row['op_name']} at {row['source'] or 'its top level'}"


class EquationFinding(Finding):
    @classmethod
    def shows(cls, row: Row) -> bool:
        return row["category"] == "model" and row["equation"] is not None

    @classmethod
    def notes(cls, table: pa.Table) -> list[str]:
        """How far the outputs are off, which loops were long, and which equations did not run."""
        notes, unjudged = [], Counter[str]()
        for row in rows_of(_equations(table)):
            if row["status"] == Status.UNSUPPORTED or row["lacks_program"]:
                unjudged[f"{_place(row)}: {row['notes']}"] += 1
            elif row["op_name"] == WHOLE_MODEL and row["notes"]:
                notes.append(row["notes"])
        return [*notes, *(f"Not judged ({count}): {what}" for what, count in unjudged.items())]

    @classmethod
    def conclusion(cls, table: pa.Table, findings: Sequence[Finding], versions: Versions) -> str:
        rows = list(rows_of(_equations(table), _COLUMNS))
        whole = next((row for row in rows if row["op_name"] == WHOLE_MODEL), None)
        if whole and whole["is_live"]:
            return since_dump(whole, rows, findings, versions) if whole["baseline"] else ""
        return _ONLY_EXPORTS if any(row["all_close"] is not None for row in rows) else ""

    def _family(self, row: Row) -> str:
        return ""

    def identity(self) -> dict[str, str]:
        """Not by its line or its place in the run, which an edit elsewhere moves."""
        names = {"op": self.row["op_name"], "in_function": function_of(self.row), "category": "model"}
        names |= {"variant": self.row["variant"]} if self.fault.diagnosis is Diagnosis.INPUT else {}
        return {**names, "dtype": self.row["dtype"], "verdict": str(self.fault.diagnosis)}

    @property
    def place(self) -> str:
        return _place(self.row)

    def _severity(self, row: Row, fault: Fault) -> tuple[float, ...]:
        return row["share"] is not None, min(row["harm"], 1), -row["equation"]

    @property
    def rank(self) -> tuple[float, ...]:
        """By the share of the outputs' error. A line that has none counts as much as it loses itself."""
        if self.fault.cause in FAILURES:
            return super().rank
        row, harm = self.row, min(self.row["harm"], 1)
        share, size = ((harm >= 1), harm) if row["share"] is None else (round(row["share"], 2), 1)
        # Among equals the earliest leads, since the later ones may be its victims.
        return (
            self.known is not None,
            CAUSES.index(Cause.SHAPE),
            -share,
            not row["source"],
            -size,
            row["equation"],
        )

    @property
    def group(self) -> tuple[str, ...]:
        return (*super().group, self.row["variant"] if self.fault.diagnosis is Diagnosis.INPUT else "")

    @property
    def details(self) -> list[str]:
        row, inside = self.row, ", ".join(filter(None, [self.row["function"], self.row["module"]]))
        blamed = self.fault.blame is Blame.SUBJECT and self.fault.diagnosis is not Diagnosis.KERNEL
        parts = [
            f"In {inside}{', which is at fault' if blamed else ''}." if inside else "",
            ""
            if row["share"] is None
            else f"With this right, {row['share']:.0%} of the outputs' error goes away.",
            self._remedy,
        ]
        return [text] if (text := " ".join(filter(None, parts))) else []

    @property
    def _remedy(self) -> str:
        """Advice says itself that it was not tried, since every report shows its text."""
        if not (remedy := self.cells.get("remedy")):
            return ""
        is_advice = self.fault.facts.get("is_advice")
        return f"{remedy[0].upper()}{remedy[1:]}." if is_advice else f"Remedy, tried: {remedy}."

    def line(self, dtypes: str) -> list[str]:
        culprit = f"kernel: {self.culprit}" if self.fault.diagnosis is Diagnosis.KERNEL else self.culprit
        source = self.row["source"] or (
            "the whole model" if self.row["op_name"] == WHOLE_MODEL else "its top level"
        )
        return [source, self.row["op_name"], dtypes, culprit, self.fault.cause, self.summary]

    @property
    def culprit(self) -> str:
        is_no_side = self.fault.diagnosis not in (Diagnosis.KERNEL, Diagnosis.NONE)
        return str(self.fault.diagnosis) if is_no_side else super().culprit

    @property
    def summary(self) -> str:
        """A check may have no value to show, and then its reason is all."""
        fault = self.fault
        has_values = fault.subject_value is not None or fault.true_value is not None or not fault.reason
        return super().summary if has_values else words.circumstances(fault)

    def _expected_text(self, truth: str) -> str:
        return (
            super()._expected_text(truth)
            if self.fault.diagnosis is Diagnosis.KERNEL or not truth
            else f", in a float64 run {truth}"
        )
