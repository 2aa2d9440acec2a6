"""What the judge says about one case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from opdiff.cases.dtypes import Array
from opdiff.judge.distance import Gap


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


class Cause(StrEnum):
    """In the order of findings: the gross ones, then those that have a size."""

    CRASH = "crash"
    TIMEOUT = "timeout"
    ERROR = "error"
    SHAPE = "shape"
    DTYPE = "dtype"
    NAN = "nan"
    INF = "inf"
    VALUE = "value"
    ACCURACY = "accuracy"
    RANGE = "range"
    UNSTABLE = "unstable"
    ZERO_SIGN = "zero_sign"
    SUBNORMAL = "subnormal"


class Blame(StrEnum):
    SUBJECT = "subject"
    BASELINE = "baseline"
    BOTH = "both"
    NEITHER = "neither"
    UNKNOWN = ""


@dataclass(frozen=True)
class Fault:
    """The elements of one case that fail for one cause with one blame, shown by the worst of them."""

    cause: Cause
    blame: Blame
    elements: int = 0
    excess: float | None = None
    """The worst error as a multiple of what is allowed."""
    ulp: float | None = None
    """The largest error of the blamed side."""
    bits_kept: float | None = None
    worst_input: str = ""
    subject_value: str = ""
    baseline_value: str = ""
    true_value: str = ""
    detail: str = ""
    output: int = 0
    place: int | None = None
    """Of the worst element, in the flat output with all of its draws."""
    slack: float | None = None
    """How far from the truth that element may be."""
    batch: int | None = None
    """For an instability under `vmap`: the other batch size."""
    verdict: str = ""
    """In a model: `kernel`, `formula` or `fusion`."""

    @property
    def wrong_value(self) -> str:
        """The blamed side's, or the subject's where both or neither is blamed."""
        return self.baseline_value if self.blame is Blame.BASELINE else self.subject_value

    @classmethod
    def from_cell(cls, cell: Mapping[str, Any]) -> "Fault":
        return cls(**{**cell, "cause": Cause(cell["cause"]), "blame": Blame(cell["blame"])})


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

    def with_faults(self, faults: Sequence[Fault]) -> "Verdict":
        """For a verdict that was judged."""
        if not faults:
            return self
        figures = {**self.figures, "all_close": False}
        return replace(self, status=Status.DIFF, faults=(*self.faults, *faults), figures=figures)
