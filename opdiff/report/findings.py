"""Findings: the cases that fail for one reason."""

import cmath
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from opdiff.cases import NO_TRANSFORM
from opdiff.judge import FAILURES, Blame, Cause, Fault, Reach
from opdiff.judge.fault import Shown
from opdiff.report import words
from opdiff.report.known import Known, Versions
from opdiff.report.schema import Row, faults_of
from opdiff.settings import FRAMEWORKS

CAUSES = list(Cause)
_NAMES = ("op_name", "variant", "dtype", "transform")
_IDENTITY = ("job", "subject", "baseline", "source", *_NAMES)


def op_label(row: Row) -> str:
    name = str(row["op_name"] if row["variant"] == "default" else f"{row['op_name']}/{row['variant']}")
    return name if row["transform"] == NO_TRANSFORM else f"{row['transform']} of {name}"


def side_name(side: str, row: Row, versions: Versions) -> str:
    """One of two runners of a framework, by what tells them apart: versions, platforms or paths."""
    framework = row[side].partition(":")[0]
    version = {one: versions.get(one, {}).get(framework) for one in ("subject", "baseline")}
    if all(version.values()) and version["subject"] != version["baseline"]:
        platforms = {row[one].split(":")[1] for one in version}
        name = f"{FRAMEWORKS.get(framework, framework)} {version[side]}"
        return name + (f" as {row[side]}" if len(platforms) > 1 else "")
    return f"the {side}" if row["subject"] == row["baseline"] else str(row[side])


@dataclass
class Sizes:
    """The largest of some faults. A size that one of them lacks is None."""

    ulp: float | None
    elements: int
    error: float | None

    def add(self, fault: Fault) -> None:
        self.elements = max(self.elements, fault.elements)
        self.ulp = None if self.ulp is None or fault.ulp is None else max(self.ulp, fault.ulp)
        self.error = None if self.error is None or fault.error is None else max(self.error, fault.error)


@dataclass
class Finding:
    """Ranked and worded for an op. A kind of case that reads otherwise has a subclass."""

    row: Row
    """With `fault`, of its worst case."""
    fault: Fault
    known: Known | None
    """An entry that covers it, if every one of its cases is covered."""
    versions: Versions = field(default_factory=dict)
    cases: int = 0
    sizes: dict[str, Sizes] = field(default_factory=dict)
    """By input family."""
    one_detail: bool = True
    cells: dict[str, str] = field(default_factory=dict)
    """What its investigation found, by column."""
    _frequencies: dict[Reach, float] = field(default_factory=dict)
    """By reach: the largest share of a case's elements that fail."""
    names: dict[str, set[str]] = field(default_factory=lambda: {column: set() for column in _NAMES})
    spans: dict[tuple[str, str, str], None] = field(default_factory=dict)
    """The op, transform and dtype of its cases. A convention has several."""
    largest: tuple[str, Fault] | None = None
    """The id of the case that has the largest error in ULP, and its fault."""

    @classmethod
    def shows(cls, row: Row) -> bool:
        """Whether the row is one of its kind's. A subclass must say which are."""
        return cls is Finding

    @classmethod
    def notes(cls, table: pa.Table) -> list[str]:
        """What a report says below its findings."""
        return []

    @classmethod
    def conclusion(cls, table: pa.Table, findings: Sequence["Finding"], versions: Versions) -> str:
        """The answer to the job's question, if that takes one sentence."""
        return ""

    def add(self, row: Row, fault: Fault, known: Known | None, new_case: bool) -> None:
        self.cases += new_case
        self.sizes.setdefault(self._family(row), Sizes(fault.ulp, 0, fault.error)).add(fault)
        self._frequencies[fault.reach] = max(fault.frequency, self._frequencies.get(fault.reach, 0.0))
        self.one_detail &= words.detail(fault) == words.detail(self.fault)
        for column, names in self.names.items():
            names.add(row[column])
        self.spans[row["op_name"], row["transform"], row["dtype"]] = None
        if fault.ulp and fault.blame is not Blame.NEITHER and fault.ulp > (self.largest_ulp or 0):
            self.largest = row["case_id"], fault
        if self._weight(row, fault, known) > self._weight(self.row, self.fault, self.known):
            self.row, self.fault, self.known = row, fault, known
        if remedy := self.fault.facts.get("remedy"):
            self.cells["remedy"] = remedy

    @property
    def largest_ulp(self) -> float | None:
        return self.largest[1].ulp if self.largest else None

    def _family(self, row: Row) -> str:
        """Empty for a kind of case that has no input families."""
        return str(row["inputs"])

    def identity(self) -> dict[str, str]:
        """The keys by which a known entry names it."""
        names = {"op": "op_name", "variant": "variant", "dtype": "dtype", "transform": "transform"}
        return {key: self.row[column] for key, column in {**names, "case": "case_id"}.items()}

    @property
    def place(self) -> str:
        return op_label(self.row)

    def _weight(self, row: Row, fault: Fault, known: Known | None) -> tuple[float, ...]:
        """The largest is the example: an uncovered case first, and for a `once` entry the simplest."""
        if known and known.once:
            plain = row["dtype"] == "float32" and fault.blame is Blame.SUBJECT
            simple = len(fault.inputs) < 2 and all(map(cmath.isfinite, fault.inputs))
            return 0, plain, simple and not words.detail(fault), fault.excess or 0
        return known is None, *self._severity(row, fault)

    def _severity(self, row: Row, fault: Fault) -> tuple[float, ...]:
        size = (
            fault.excess
            if fault.example_ulp is None
            else (fault.excess or 0) * fault.example_ulp / (fault.ulp or 1)
        )
        return -fault.reach.rank, size or 0, -len(words.worst_input(fault))

    @property
    def key(self) -> str:
        """Tells it from every other finding of a report."""
        fault = self.fault
        return f"{self.row['job']} {self.row['case_id']} {fault.cause} {fault.blame} {fault.diagnosis}"

    def name(self, column: str) -> str:
        """`*` where a convention spans several ops, variants or dtypes."""
        return str(self.row[column]) if len(self.names[column]) == 1 else "*"

    @property
    def rank(self) -> tuple[float, ...]:
        """Failures, then a NaN that is swallowed, then by reach. Within that, what fails most often leads."""
        fault = self.fault
        if fault.cause in FAILURES:
            return self.known is not None, CAUSES.index(fault.cause)
        tier = 0 if self.swallows_nan else 1 + fault.reach.rank
        is_slight = fault.cause in (Cause.ZERO_SIGN, Cause.SUBNORMAL)
        return (
            self.known is not None,
            CAUSES.index(Cause.SHAPE) + tier,
            is_slight,
            -self.frequency,
            -(fault.excess or 0),
        )

    @property
    def swallows_nan(self) -> bool:
        """A NaN in the input that should show in the result, and does not."""
        fault, wrong = self.fault, self.fault.wrong_value
        has_nan = any(one != one for one in fault.inputs) or any(
            one.nans[0] or any(x != x for x in one.values or ()) for one in fault.operands
        )
        is_number = isinstance(wrong, float | complex) and not cmath.isnan(wrong)
        return fault.cause is Cause.NAN and fault.blame is not Blame.NEITHER and has_nan and is_number

    @property
    def has_no_baseline(self) -> bool:
        """Whether the subject has this fault where the baseline gave no result, and so nothing changed."""
        failed = (one.blame for one in faults_of(self.row) if one.cause in FAILURES)
        is_missing = self.row["torch_missing"] or Blame.BASELINE in failed
        return bool(is_missing) and self.fault.blame is Blame.SUBJECT

    @property
    def frequency(self) -> float:
        return self._frequencies.get(self.fault.reach, 0.0)

    @property
    def group(self) -> tuple[str, ...]:
        """Findings of one group share a line on the console."""
        row, fault = self.row, self.fault
        op = (
            op_label(row) if fault.facts.get("what") else row["op_name"]
        )  # Each meaning has its own sentence.
        return row["source"], op, row["transform"], fault.diagnosis, fault.cause, fault.blame

    @property
    def details(self) -> list[str]:
        """What the console says below its line."""
        return []

    def line(self, dtypes: str) -> list[str]:
        """The columns of its line on the console."""
        return [op_label(self.row), dtypes, self.culprit, self.fault.cause, self.fault.reach, self.summary]

    def runner_name(self, side: str) -> str:
        """`JAX` and `PyTorch`, unless both sides are one framework."""
        subject, baseline = (self.row[one].split(":")[0] for one in ("subject", "baseline"))
        if subject != baseline:
            return FRAMEWORKS.get(subject if side == "subject" else baseline, side)
        return side_name(side, self.row, self.versions)

    @property
    def culprit(self) -> str:
        blame, failed = self.fault.blame, self.fault.cause in FAILURES
        if self.fault.cause is Cause.UNCHECKED:
            return str(Cause.UNCHECKED)
        if blame in (Blame.SUBJECT, Blame.BASELINE):
            verb = "varies" if self.fault.cause is Cause.UNSTABLE else "failed" if failed else "is wrong"
            return f"{self.runner_name(blame)} {verb}"
        if blame is Blame.BOTH:
            return "both failed" if failed else "both are wrong"
        return "neither is wrong" if blame else "opdiff failed" if failed else "they differ"

    @property
    def summary(self) -> str:
        fault, short = self.fault, self.row["dtype"] not in ("float64", "complex128")
        given = f"at {words.worst_input(fault, short)}" if fault.inputs or fault.operands else ""
        if fault.cause in (*FAILURES, Cause.UNCHECKED):
            return f"{words.detail(fault)} {given}".strip()
        if self.breaks_structure:
            return f"{given} -> {words.circumstances(fault)}".removeprefix(" -> ")
        values = [fault.subject_value, fault.baseline_value]
        if fault.cause is not Cause.UNSTABLE and fault.blame in (Blame.SUBJECT, Blame.BASELINE):
            values = [fault.wrong_value]
        texts = [words.value(one, short) for one in values if one is not None]
        if fault.cause is Cause.UNSTABLE:
            seen = ", then ".join(texts)
        else:
            seen = " against ".join(dict.fromkeys(texts) if fault.blame is Blame.BOTH else texts)
        truth = words.value(self.expected, short)
        numbers = [one for one in (*values, self.expected) if isinstance(one, float | complex)]
        if fault.cause is Cause.INF and not any(map(cmath.isinf, numbers)):
            truth += ", which overflows"
        sized = fault.cause is Cause.ACCURACY and fault.ulp and fault.blame is not Blame.NEITHER
        lead = f"{fault.example_ulp or fault.ulp:.3g} ULP {given}".strip() if sized else given
        kept = f", about {fault.bits_kept:g} bits kept" if fault.bits_kept and not fault.reason else ""
        how = f" ({text})" if (text := words.circumstances(fault)) else ""
        return f"{f'{lead} -> ' if lead else ''}{seen}{self._expected_text(truth)}{kept}{how}"

    @property
    def expected(self) -> Shown:
        return self.fault.true_value if self.fault.nearest is None else self.fault.nearest

    @property
    def breaks_structure(self) -> bool:
        """Whether its values only say that a result lacks a property, such as being triangular."""
        return self.fault.true_value is False and self.fault.label.startswith("broken: ")

    def _expected_text(self, truth: str) -> str:
        return f", should be {truth}" if truth and self.fault.blame is not Blame.NEITHER else ""


class Findings:
    def __init__(self, types: Sequence[type[Finding]], versions: Versions) -> None:
        """A row gets the last of the `types` that shows it."""
        self._types, self._versions = types, versions
        self._findings: dict[tuple[object, ...], Finding] = {}

    def add(self, row: Row, covered: Sequence[tuple[Fault, Known | None]]) -> None:
        """`covered` has each of the row's faults, with its entry if it has one."""
        seen = set()
        for fault, known in covered:
            key = (*(row[column] for column in _IDENTITY), fault.cause, fault.blame, fault.diagnosis)
            if fault.cause is Cause.UNCHECKED:
                key = (*key, fault.label, known)
            if known and known.once:
                key = (row["job"], known)
            if key not in self._findings:
                kind = [one for one in self._types if one.shows(row)][-1]
                self._findings[key] = kind(row, fault, known, self._versions)
            self._findings[key].add(row, fault, known, new_case=key not in seen)
            seen.add(key)

    def ranked(self) -> list[Finding]:
        return sorted(self._findings.values(), key=lambda finding: finding.rank)
