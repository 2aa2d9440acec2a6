"""Known differences: what they match and what they cover."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any

from packaging.requirements import Requirement

from opdiff.cases import NO_TRANSFORM
from opdiff.judge import FAILURES, Blame, Cause, Diagnosis, Fault, Status
from opdiff.judge.question import is_torch
from opdiff.names import matches
from opdiff.report import words
from opdiff.report.schema import Row
from opdiff.settings import Mode

Patterns = tuple[str, ...]
Versions = Mapping[str, Mapping[str, str]]
"""For `subject` and `baseline`, the version of each package."""

Bound = float | Mapping[str, float] | None
"""One number, or one for each input family."""
Provenance = Mapping[str, Any]

NO_BASELINE = "none"
BOUNDS = ("max_ulp", "max_elements", "max_error", "min_bits")
CASE_COLUMNS = {"op": "op_name"} | {
    key: key for key in ("category", "variant", "dtype", "shape", "inputs", "transform")
}


class Action(StrEnum):
    ACCEPT = "accept"
    EXPECT_ERROR = "expect_error"
    SKIP = "skip"


@cache
def _fits(name: str, patterns: Patterns) -> bool:
    """With no patterns, every name fits. A pattern that starts with `!` excludes."""
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
    unwanted = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    return (not wanted or matches(name, wanted)) and not matches(name, unwanted)


def _names_runner(row: Row, side: str, patterns: Patterns) -> bool:
    """For a model, `jit` also names its export, which stands in where the source is not at hand."""
    label = row[side] or NO_BASELINE
    return _fits(label, patterns) or (
        row["category"] == "model" and _fits(label.replace(":export", ":jit"), patterns)
    )


def _namings(row: Row) -> list[Row]:
    """A model's row has the dtype in which the harm was done, and an entry may name the equation's own."""
    if row["category"] != "model" or (own := row["case_id"].split("/")[2]) == row["dtype"]:
        return [row]
    return [row, {**row, "dtype": own}]


def versions_of(provenance: Provenance) -> Versions:
    return {side: provenance.get(side, {}) for side in ("subject", "baseline")}


def function_of(row: Row) -> str:
    """The name of the user's function that holds the row's line, without the functions around it."""
    start = f"{row.get('source')} ("
    frame = next((one for one in (row.get("stack") or "").split(" < ") if one.startswith(start)), start + ")")
    return frame.removeprefix(start).rpartition(")")[0].rpartition("<locals>.")[2]


@dataclass(frozen=True, eq=False)
class Known:
    """One entry. `docs/known-differences.md` describes the fields."""

    origin: str
    reason: str
    shipped: bool = False
    action: Action = Action.ACCEPT
    op: Patterns = ()
    in_function: Patterns = ()
    category: Patterns = ()
    variant: Patterns = ()
    dtype: Patterns = ()
    shape: Patterns = ()
    inputs: Patterns = ()
    transform: Patterns = ()
    mode: Patterns = ()
    runner: Patterns = ()
    baseline: Patterns = ()
    version: tuple[Requirement, ...] = ()
    cause: Patterns = ()
    blame: Patterns = ()
    verdict: Patterns = ()
    message: str = ""
    max_ulp: Bound = None
    max_elements: Bound = None
    max_error: Bound = None
    min_bits: Bound = None
    case: str = ""
    once: bool = False

    def applies(self, row: Row, job: Provenance, blame: str = "") -> bool:
        """Whether it matches the case and the blamed runner, or either runner if no one side is blamed."""
        if not any(
            all(_fits(named[column], getattr(self, key)) for key, column in CASE_COLUMNS.items())
            for named in _namings(row)
        ):
            return False
        if self.in_function and not _fits(function_of(row), self.in_function):
            return False
        sides = [blame] if blame in (Blame.SUBJECT, Blame.BASELINE) else ["subject", "baseline"]
        return (
            _fits(job.get("mode", ""), self.mode)
            and _names_runner(row, "baseline", self.baseline)
            and any(
                row[side] and _names_runner(row, side, self.runner) and self._has_versions(side, job)
                for side in sides
            )
        )

    def _has_versions(self, side: str, job: Provenance) -> bool:
        versions = versions_of(job)
        installed = {**versions["baseline"], **versions["subject"], **versions[side]}
        return all(
            one.name in installed and one.specifier.contains(installed[one.name], prereleases=True)
            for one in self.version
        )

    def concerns(self, row: Row, fault: Fault, job: Provenance) -> bool:
        """Whether this is the kind of fault that the entry speaks of, however large it is."""
        return (
            self._may_cover(row, fault.cause, job)
            and _fits(fault.cause, self.cause)
            and (_fits(fault.blame, self.blame) or self._leaves_blame_open(fault))
            and _fits(fault.diagnosis, self.verdict)
            and self.message in words.detail(fault)
            and self.applies(row, job, fault.blame)
        )

    def _leaves_blame_open(self, fault: Fault) -> bool:
        """An entry for a formula that blames neither side also covers one that is a library's fault."""
        return fault.diagnosis is Diagnosis.FORMULA and self.blame == (Blame.NEITHER,)

    def _may_cover(self, row: Row, cause: Cause, job: Provenance) -> bool:
        if cause is not Cause.UNCHECKED:
            return self.action is (Action.EXPECT_ERROR if cause in FAILURES else Action.ACCEPT)
        # A convention does not excuse an op that was asked for by name, and a bound was not measured.
        if self.shipped:
            return cause in self.cause and row["op_name"] not in job.get("named_ops", ())
        return all(getattr(self, key) is None for key in BOUNDS)

    def bounds(self, row: Row, fault: Fault) -> bool:
        """Whether the fault is within the entry's bounds. One with no size is past any finite bound."""
        sizes = fault.ulp, fault.elements, fault.error, fault.bits_kept or 0
        for key, size in zip(BOUNDS, sizes, strict=True):
            if (given := getattr(self, key)) is None:
                continue
            bound = given.get(row["inputs"]) if isinstance(given, Mapping) else given
            size = math.inf if size is None else size
            if bound is None or (size < bound if key == "min_bits" else size > bound):
                return False
        return True

    def is_tested_by(self, row: Row, job: Provenance) -> bool:
        """Whether this case would show the difference if it were still there."""
        if self.shipped or (self.case and self.case != row["case_id"]) or not self.applies(row, job):
            return False
        if self.verdict == (Diagnosis.DERIVATIVE,) and row["transform"] == NO_TRANSFORM:
            return False
        if self._needs_baseline(row) and (not row["baseline"] or row["torch_missing"]):
            return False
        if self.action is Action.EXPECT_ERROR:
            ran = row["all_close"] is not None or row["status"] == Status.RECORDED
            return ran and (job.get("mode") != Mode.LOWERING or bool(self.mode))
        return row["all_close"] is not None and self._shares_question(row, job)

    def _needs_baseline(self, row: Row) -> bool:
        """An entry that was made with no baseline needs none, and nor do a model's own faults."""
        if not _names_runner(row, "subject", self.runner):
            return True
        is_alone = NO_BASELINE in self.baseline or row["category"] == "model"
        return not (is_alone or _fits(Blame.SUBJECT, self.blame))

    def _shares_question(self, row: Row, job: Provenance) -> bool:
        """Two runners of one framework, or two lowerings, that agree say nothing about the truth."""
        if job.get("mode") == Mode.LOWERING:
            return bool(self.mode)
        other = "jax" if is_torch(row["subject"]) else "torch"
        is_beside_other = job.get("mode") == Mode.COMPARE and other in versions_of(job)["baseline"]
        asks_what_changed = row["baseline"] and not (is_beside_other or row["baseline"].startswith(other))
        return not asks_what_changed or bool(self.baseline or self.mode)
