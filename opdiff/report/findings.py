"""Findings: the cases that fail for one reason."""

import re
from dataclasses import dataclass, field

from opdiff.judge.verdict import Blame, Cause
from opdiff.report.known import FAILURES, Known
from opdiff.report.schema import Row
from opdiff.settings import FRAMEWORKS

_CAUSES = list(Cause)
_NAMES = ("op_name", "variant", "dtype", "transform")
_IDENTITY = ("job", "subject", "baseline", "source", *_NAMES)


@dataclass
class Finding:
    """`row` and `fault` are those of its worst case."""

    row: Row
    fault: Row
    known: Known | None
    """An entry that covers it, if every one of its cases is covered."""
    cases: int = 0
    most_elements: int = 0
    ulp: float | None = None
    always_sized: bool = True
    one_detail: bool = True
    cells: dict[str, str] = field(default_factory=dict)
    """What its investigation found, by column."""
    names: dict[str, set[str]] = field(default_factory=lambda: {column: set() for column in _NAMES})

    def add(self, row: Row, fault: Row, known: Known | None, new_case: bool) -> None:
        self.cases += new_case
        self.most_elements = max(self.most_elements, fault["elements"])
        self.always_sized &= fault["ulp"] is not None
        self.one_detail &= fault["detail"] == self.fault["detail"]
        if fault["ulp"] is not None:
            self.ulp = max(self.ulp or 0, fault["ulp"])
        for column, names in self.names.items():
            names.add(row[column])
        if self._weight(row, fault, known) > self._weight(self.row, self.fault, self.known):
            self.row, self.fault, self.known = row, fault, known

    @staticmethod
    def _weight(row: Row, fault: Row, known: Known | None) -> tuple[float, ...]:
        """An uncovered case is the better example, then a larger error, then a plainer input."""
        if known and known.once:
            plain = row["dtype"] == "float32" and fault["blame"] == Blame.SUBJECT
            simple = not (fault["detail"] or re.search(",|nan|inf", fault["worst_input"]))
            return 0, plain, simple, fault["excess"] or 0
        if row["equation"] is not None:
            return known is None, min(row["harm"], 1), -row["equation"]
        return known is None, fault["excess"] or 0, -len(fault["worst_input"])

    @property
    def key(self) -> str:
        """Tells it from every other finding of a report."""
        return " ".join(
            [
                self.row["job"],
                self.row["case_id"],
                self.fault["cause"],
                self.fault["blame"],
                self.fault["verdict"],
            ]
        )

    def name(self, column: str) -> str:
        """`*` where a convention spans several ops, variants or dtypes."""
        return str(self.row[column]) if len(self.names[column]) == 1 else "*"

    @property
    def rank(self) -> tuple[bool, int, float]:
        if self.row["equation"] is not None and self.fault["cause"] not in FAILURES:
            # Of those that cost half of the digits, the earliest leads: the later ones may be its victims.
            if self.row["harm"] >= 1:
                return self.known is not None, _CAUSES.index(Cause.SHAPE), self.row["equation"]
            return self.known is not None, len(_CAUSES) + (not self.row["source"]), -self.row["harm"]
        gravity = min(_CAUSES.index(self.fault["cause"]), _CAUSES.index(Cause.ZERO_SIGN))
        if self.fault["cause"] == Cause.RANGE:
            gravity = _CAUSES.index(Cause.ACCURACY)
        return self.known is not None, gravity, -(self.fault["excess"] or 0)

    def runner_name(self, side: str) -> str:
        """`JAX` and `PyTorch`, unless both sides are one framework."""
        subject, baseline = (self.row[one].split(":")[0] for one in ("subject", "baseline"))
        if subject != baseline:
            return FRAMEWORKS.get(subject if side == "subject" else baseline, side)
        return f"the {side}" if self.row["subject"] == self.row["baseline"] else str(self.row[side])

    @property
    def culprit(self) -> str:
        blame, failed = self.fault["blame"], self.fault["cause"] in FAILURES
        if self.fault["verdict"] in ("formula", "fusion"):
            return str(self.fault["verdict"])
        if blame in (Blame.SUBJECT, Blame.BASELINE):
            verb = "varies" if self.fault["cause"] == Cause.UNSTABLE else "failed" if failed else "is wrong"
            return f"{self.runner_name(blame)} {verb}"
        if blame == Blame.BOTH:
            return "both failed" if failed else "both are wrong"
        return "neither is wrong" if blame else "opdiff failed" if failed else "they differ"

    @property
    def summary(self) -> str:
        fault, dtype = self.fault, self.row["dtype"]
        given = f"at {_short(fault['worst_input'], dtype)}" if fault["worst_input"] else ""
        if fault["cause"] in FAILURES:
            return f"{fault['detail']} {given}".strip()
        subject, baseline, truth = (
            _short(fault[f"{side}_value"], dtype) for side in ("subject", "baseline", "true")
        )
        if fault["cause"] == Cause.UNSTABLE:
            seen = f"{subject}, then {baseline}"
        elif fault["blame"] == Blame.SUBJECT or (fault["blame"] == Blame.BOTH and subject == baseline):
            seen = subject
        elif fault["blame"] == Blame.BASELINE:
            seen = baseline
        else:
            seen = f"{subject} against {baseline}" if baseline else subject
        if fault["cause"] == Cause.INF and "inf" not in seen + truth:
            truth += ", which overflows"
        sized = fault["cause"] == Cause.ACCURACY and fault["ulp"] and fault["blame"] != Blame.NEITHER
        size = f"{fault['ulp']:.3g} ULP" if sized else ""
        label = _PLACE.sub("", fault["detail"])
        output = f" ({label})" if label else ""
        kept = f", about {fault['bits_kept']:g} bits kept" if fault["bits_kept"] else ""
        right = f", should be {truth}" if truth and fault["blame"] != Blame.NEITHER else ""
        if self.row["equation"] is not None and fault["verdict"] != "kernel":
            right = f", in float64 {truth}"
        return f"{size} {given}".strip() + f"{' -> ' * bool(size or given)}{seen}{right}{kept}{output}"


_PLACE = re.compile(r"(, )?draw \d+.*")
_NUMBER = re.compile(r"\d+\.\d{9,}(e[-+]\d+)?")


def _short(text: str, dtype: str) -> str:
    """Nine digits tell any two values of up to 32 bits apart."""
    if dtype in ("float64", "complex128"):
        return text
    return _NUMBER.sub(lambda number: f"{float(number[0]):.9g}", text)


class Findings:
    def __init__(self) -> None:
        self._findings: dict[tuple[object, ...], Finding] = {}

    def add(self, row: Row, covers: list[Known | None]) -> None:
        """`covers` has the entry, if any, for each of the row's faults."""
        seen = set()
        for fault, known in zip(row["faults"], covers, strict=True):
            key: tuple[object, ...] = (*(row[column] for column in _IDENTITY), fault["cause"], fault["blame"])
            key += (fault["verdict"],)
            if known and known.once:
                key = (row["job"], known)
            finding = self._findings.setdefault(key, Finding(row, fault, known))
            finding.add(row, fault, known, new_case=key not in seen)
            seen.add(key)

    def ranked(self) -> list[Finding]:
        return sorted(self._findings.values(), key=lambda finding: finding.rank)
