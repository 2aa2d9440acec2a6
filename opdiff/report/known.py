"""Known differences: what they match and what they cover."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from packaging.requirements import Requirement

from opdiff.judge import FAILURES, Blame, Fault
from opdiff.names import matches
from opdiff.report import words
from opdiff.report.schema import Row

Patterns = tuple[str, ...]
Versions = Mapping[str, Mapping[str, str]]
"""For `subject` and `baseline`, the version of each package."""

NO_BASELINE = "none"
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


@dataclass(frozen=True, eq=False)
class Known:
    """One entry. `docs/known-differences.md` describes the fields."""

    origin: str
    reason: str
    shipped: bool = False
    action: Action = Action.ACCEPT
    op: Patterns = ()
    category: Patterns = ()
    variant: Patterns = ()
    dtype: Patterns = ()
    shape: Patterns = ()
    inputs: Patterns = ()
    transform: Patterns = ()
    runner: Patterns = ()
    baseline: Patterns = ()
    version: tuple[Requirement, ...] = ()
    cause: Patterns = ()
    blame: Patterns = ()
    message: str = ""
    max_ulp: float | None = None
    max_elements: float | None = None
    min_bits: float | None = None
    case: str = ""
    once: bool = False

    def applies(self, row: Row, versions: Versions, blame: str = "") -> bool:
        """Whether it matches the case and the blamed runner, or either runner if no one side is blamed."""
        if not all(_fits(row[column], getattr(self, key)) for key, column in CASE_COLUMNS.items()):
            return False
        sides = [blame] if blame in (Blame.SUBJECT, Blame.BASELINE) else ["subject", "baseline"]
        return _names_runner(row, "baseline", self.baseline) and any(
            row[side] and _names_runner(row, side, self.runner) and self._has_versions(side, versions)
            for side in sides
        )

    def _has_versions(self, side: str, versions: Versions) -> bool:
        installed = {**versions["baseline"], **versions["subject"], **versions[side]}
        return all(
            one.name in installed and one.specifier.contains(installed[one.name], prereleases=True)
            for one in self.version
        )

    def concerns(self, row: Row, fault: Fault, versions: Versions) -> bool:
        """Whether this is the kind of fault that the entry speaks of, however large it is."""
        return (
            self.action is (Action.EXPECT_ERROR if fault.cause in FAILURES else Action.ACCEPT)
            and _fits(fault.cause, self.cause)
            and _fits(fault.blame, self.blame)
            and self.message in words.detail(fault)
            and self.applies(row, versions, fault.blame)
        )

    def bounds(self, fault: Fault) -> bool:
        """Whether the fault is within the entry's bounds. One with no size is past any bound on its size."""
        return (
            (self.max_ulp is None or (fault.ulp is not None and fault.ulp <= self.max_ulp))
            and (self.max_elements is None or fault.elements <= self.max_elements)
            and (self.min_bits is None or (fault.bits_kept or 0) >= self.min_bits)
        )
