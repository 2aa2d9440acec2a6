"""What the judge says about one case."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from opdiff.cases import Array
from opdiff.judge.distance import Gap
from opdiff.judge.fault import Fault


class Status(StrEnum):
    EXACT = "exact"
    CLOSE = "close"
    DIFF = "diff"
    KNOWN = "known"
    RECORDED = "recorded"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Verdict:
    status: Status
    faults: tuple[Fault, ...] = ()
    figures: dict[str, float | bool | int] = field(default_factory=dict)
    """By result column. A figure that was not measured is absent."""
    note: str = ""
    errors: tuple[Array, ...] = field(default=(), compare=False, repr=False)
    """On request, for each side: the first output's flat errors in ULP, NaN where flushed or of no size."""
    curves: tuple[dict[str, Any] | None, ...] = field(default=(), compare=False, repr=False)
    """For each side, what a chart shows of those errors."""
    gaps: Sequence[Gap] = field(default=(), compare=False, repr=False)
    """What the figures of distance were made from, for a verdict that is part of a larger one."""
    unchecked: str = ""
    """Why the case, which exists and was asked for, was not judged."""

    @classmethod
    def not_checked(cls, reason: str) -> Self:
        return cls(Status.UNSUPPORTED, note=reason, unchecked=reason)

    def with_faults(self, faults: Sequence[Fault]) -> "Verdict":
        """The same verdict with more faults, which make it a `diff`."""
        if not faults:
            return self
        figures = {**self.figures, "all_close": False}
        return replace(self, status=Status.DIFF, faults=(*self.faults, *faults), figures=figures)
