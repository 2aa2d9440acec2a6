"""How the findings and notes of a port read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.cases import Dims
from opdiff.judge import Diagnosis, Fault
from opdiff.report import mistakes, words
from opdiff.report.findings import Finding
from opdiff.report.known import Known, Versions
from opdiff.report.schema import Row

CATEGORY = "port"
_MOST_FRAMES = 4


@dataclass(frozen=True)
class Agreement:
    """What a comparison measured besides its mistakes."""

    mistakes: int
    stops_early: bool
    """After the last mistake nothing matched again."""
    is_patched: bool
    """The original's value was put in at each mistake."""
    coverage: Sequence[tuple[int, int]]
    """For the port and the original: how many computed values match, of how many."""
    arguments: tuple[int, int]
    """How many of the port's the original has too, of how many."""
    gap: float | None
    """Between the real outputs, by relative norm."""
    errors: tuple[float, float] | None
    """Of each side's real outputs from float64, if the mathematics agree."""
    has_ties: bool
    is_less_accurate: bool
    casts: Sequence[tuple[str, str, str, str]]
    """The port's line and format, and the original's."""
    rounded: Sequence[str]
    """The lines at which the two differ only by the rounding of a constant, or that have no float64 form."""
    uncompared: tuple[list[str], list[str]]
    """The outputs that only the port has, and only the original."""
    moved: Sequence[tuple[str, str]]
    """The outputs that the two return in other places of a tuple."""
    turned: Sequence[tuple[str, Dims, Dims]]
    """The outputs that agree in another order of axes, with the port's shape and the original's."""
    not_finite: int
    unprobed: Sequence[str]
    verdicts: Sequence[str] = ()
    """Those of its findings."""

    def lines(self) -> list[str]:
        """The last one is the conclusion."""
        (ours, our_total), (theirs, their_total) = self.coverage
        is_mended = self.is_patched and not self.stops_early
        mended = "With the original's value put in at each finding, " if is_mended else ""
        lines = [
            f"{mended}{ours} of the port's {our_total} computed values match, and {theirs} of the original's "
            f"{their_total}. So do {self.arguments[0]} of the port's {self.arguments[1]} arguments."
        ]
        if (is_mended or self.errors) and (ours < our_total or theirs < their_total):
            lines[0] += " Any other value is only a different way to one that matches."
        lines += [f"Rounding differs: {one} has {a}, and {other} has {b}." for one, a, other, b in self.casts]
        if self.rounded:
            lines.append(
                f"Held to the rounding of a constant or an opaque step: {mistakes.some(list(self.rounded))}."
            )
        if extra := self.uncompared[0]:
            lines.append(f"Not compared, since only the port has it: {mistakes.some(extra)}.")
        if moved := [f"{ours} is the original's {theirs}" for ours, theirs in dict.fromkeys(self.moved)]:
            lines.append(f"In another order: {mistakes.some(moved)}.")
        if turned := [f"{name} {ours} for {theirs}" for name, ours, theirs in dict.fromkeys(self.turned)]:
            lines.append(f"In another order of axes than the original's: {mistakes.some(turned)}.")
        if self.unprobed:
            lines.append(
                f"Not probed, so a mistake may hide behind it: {mistakes.some(list(self.unprobed))}."
            )
        if self.not_finite:
            lines.append(
                f"Not compared, being NaN or infinite on both sides: {self.not_finite} output values."
            )
        return [*lines, self._conclusion()]

    def unchecked(self) -> str:
        """Why a part of the original went unchecked, if one did. After the last mistake, any may have."""
        if self.stops_early or not (lacking := self.uncompared[1]):
            return ""
        return (
            f"the port has nothing for the original's {mistakes.some(lacking)}. "
            "To leave that out on purpose, wrap the original so that it returns only the rest, "
            "or accept this row in a known file"
        )

    def _cause(self) -> str:
        assert self.errors is not None
        if self.mistakes or Diagnosis.FUSION in self.verdicts:
            return "which is more than the original's rounding explains"
        if math.isinf(self.errors[1]):
            return "and the original overflows in its own dtypes"
        if self.has_ties:
            return "since rounding tips a comparison, as in a ReLU"
        return (
            "by rounding, of which the port has more" if self.is_less_accurate else "which rounding explains"
        )

    def _conclusion(self) -> str:
        apart = "" if self.gap is None else f" The outputs are {self.gap:.2g} apart by relative norm"
        if self.errors is None:
            rest = (
                " They do not close the gap, so there may be more: mend them and run again."
                if self.stops_early
                else ""
            )
            places = "one place" if self.mistakes == 1 else f"{self.mistakes} places"
            return f"The port departs from the original in {places}.{apart}{'.' if apart else ''}{rest}"
        ours, theirs = self.errors
        partly = " in the outputs that were compared" if any(self.uncompared) or self.not_finite else ""
        how = "to within the roundings named above" if self.rounded else "in float64"
        lead = f"The port computes what the original does{partly}: they agree {how}."
        if self.verdicts:
            lead = f"The two agree {how}{partly}, but not in their own dtypes."
        errors = f"The port is {ours:.2g} from float64, and the original {theirs:.2g}."
        return f"{lead}{apart}, {self._cause()}. {errors}"


def _lines(table: pa.Table) -> list[str]:
    """Its first row has them."""
    notes = table.filter(pc.equal(table["category"], CATEGORY))["notes"]
    return (notes[0].as_py() or "").splitlines() if len(notes) else []


class PortFinding(Finding):
    @classmethod
    def shows(cls, row: Row) -> bool:
        return bool(row["category"] == CATEGORY and row["equation"] is not None)

    @classmethod
    def notes(cls, table: pa.Table) -> list[str]:
        return _lines(table)[:-1]

    @classmethod
    def conclusion(cls, table: pa.Table, findings: Sequence[Finding], versions: Versions) -> str:
        return "".join(_lines(table)[-1:])

    def add(self, row: Row, fault: Fault, known: Known | None, new_case: bool) -> None:
        super().add(row, fault, known, new_case)
        self.cells["remedy"] = self.fault.facts.get("remedy") or mistakes.remedy(
            self.fault.reason, self.fault.facts
        )

    def _family(self, row: Row) -> str:
        return ""

    @property
    def rank(self) -> tuple[bool, int, float]:
        return self.known is not None, 0, self.row["equation"]

    @property
    def group(self) -> tuple[str, ...]:
        return (self.key,)

    def line(self, dtypes: str) -> list[str]:
        said = ". ".join(filter(None, [words.circumstances(self.fault), self.cells["remedy"]]))
        return [self.row["source"] or "its top level", self._relation, said]

    @property
    def _relation(self) -> str:
        theirs, verdict = self.row["baseline_source"], self.fault.diagnosis
        if verdict is Diagnosis.PORT:
            return f"differs from {theirs or 'the original'}"
        return f"{verdict}, against {theirs}" if theirs else str(verdict)

    @property
    def details(self) -> list[str]:
        row, facts = self.row, self.fault.facts
        # A library's layer is several calls below the user's line.
        inner = row["baseline_stack"].partition(" < ")[0].rpartition("site-packages/")[2]
        place = [row["module"], "" if inner.startswith(f"{row['baseline_source']} ") else inner]
        parts = [f"In {' at '.join(filter(None, place))}"] if any(place) else []
        frames = [one.rpartition(" (")[0] for one in row["stack"].split(" < ") if "site-packages" not in one]
        frames = list(dict.fromkeys(frames))
        parts += [f"The calls are {' < '.join(frames[:_MOST_FRAMES])}"] if frames[1:] else []
        parts += [f"It occurs {facts['places']} times"] if facts["places"] > 1 else []
        if self.fault.subject_value is not None:
            values = (
                words.value(one, short=True) for one in (self.fault.subject_value, self.fault.baseline_value)
            )
            at = f" at {list(self.fault.index)}" if self.fault.index else ""
            parts.append(f"Worst{at}: {' against '.join(values)}")
        if row["share"] is not None:
            parts.append(f"It makes {100 * row['share']:.3g}% of the gap in the outputs")
        return [". ".join(parts) + "."] if parts else []

    @property
    def culprit(self) -> str:
        return str(self.fault.diagnosis)

    @property
    def summary(self) -> str:
        lead = self._relation[0].upper() + self._relation[1:]
        return " ".join([f"{lead}: {words.circumstances(self.fault)}.", *self.details]).rstrip(".")
