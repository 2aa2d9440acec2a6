"""A fault: the elements of a case that fail, as data. `report/words.py` puts it into words."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array

Scalar = bool | int | float | complex
Shown = Scalar | tuple[str, ...] | None
"""An element's value, or the name of each output's dtype or shape. None if there is nothing to show."""
_MOST_LISTED = 8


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
    UNCHECKED = "unchecked"
    """No fault of a runner's. It lets a known entry cover a case that was not judged."""


FAILURES = (Cause.CRASH, Cause.TIMEOUT, Cause.ERROR)


class Blame(StrEnum):
    SUBJECT = "subject"
    BASELINE = "baseline"
    BOTH = "both"
    NEITHER = "neither"
    UNKNOWN = ""


class Diagnosis(StrEnum):
    """What is wrong with a model. Its column is called `verdict`."""

    NONE = ""
    KERNEL = "kernel"
    FORMULA = "formula"
    FUSION = "fusion"
    PORT = "port"
    """The two programs compute different things."""
    DERIVATIVE = "derivative"
    INPUT = "input"
    LEAK = "leak"
    """In float64, a row depends on other rows, or a position on later ones."""
    BITS = "bits"
    """The same mathematics, but an op rounds otherwise on the two sides."""
    UNCHECKED = "unchecked"
    """This part was asked for and not judged."""


OF_ONE_OP = (Diagnosis.NONE, Diagnosis.KERNEL)
"""With these a fault blames a side for an op's result. With any other it is about the user's program."""


class Reach(StrEnum):
    """The tamest input that shows a fault, the tamest first."""

    ORDINARY = "ordinary"
    EXTREME = "extreme"
    SPECIAL = "special"
    UNKNOWN = ""

    @property
    def rank(self) -> int:
        return list(Reach).index(self)


def scalar(value: Any) -> Scalar:
    """A NumPy scalar as Python's own."""
    kind: Any = {"b": bool, "i": int, "u": int, "c": complex}.get(np.asarray(value).dtype.kind, float)
    return kind(value)


def literal(value: Scalar) -> str:
    """Text that Python reads back to the same value."""
    return f"{value.real!r}{value.imag:+}j" if isinstance(value, complex) else repr(value)


class Summary(NamedTuple):
    """One operand's values if they are few, or else where it is not finite."""

    shape: tuple[int, ...]
    values: tuple[Scalar, ...] | None = None
    nans: tuple[int, int] = (0, 0)
    """How many there are, and the flat index of the first."""
    infinities: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, operand: Array) -> "Summary":
        if operand.size <= _MOST_LISTED:
            return cls(operand.shape, tuple(map(scalar, np.ravel(operand))))
        nans, infinities = (
            (int(at.sum()), int(at.argmax())) for at in (np.isnan(operand), np.isinf(operand))
        )
        return cls(operand.shape, None, nans, infinities)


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
    error: float | None = None
    """In a model, the relative error by norm that it leaves in its result."""
    inputs: tuple[Scalar, ...] = ()
    """The operands of the worst element, in an elementwise op. Any other op has `operands`."""
    operands: tuple[Summary, ...] = ()
    subject_value: Shown = None
    baseline_value: Shown = None
    true_value: Shown = None
    output: int = 0
    outputs: int = 1
    label: str = ""
    """What the op's record calls this output."""
    place: int | None = None
    """The worst element's index in the flat output with all of its draws."""
    draw: int | None = None
    index: tuple[int, ...] = ()
    """The worst element's index within its draw."""
    slack: float | None = None
    """How far from the truth that element may be."""
    batch: int | None = None
    """For an instability under `vmap`: the other batch size."""
    errors: Mapping[str, str] = field(default_factory=dict)
    """For a failure: the error of each side or step that failed."""
    reason: str = ""
    """A key of `report.words.REASONS`, whose sentence takes the `facts`. Any other text is shown as it is."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    diagnosis: Diagnosis = Diagnosis.NONE
    reach: Reach = Reach.UNKNOWN
    frequency: float = 0.0
    """The share of the output's elements that fail with inputs of that reach."""
    example_ulp: float | None = None
    """The error of the element that it shows, if that is a tamer one than the worst."""
    largest_inputs: tuple[Scalar, ...] = ()
    """In an elementwise op, the operands of the element whose error is `ulp`, if that is not the example."""
    side_ulps: tuple[float, ...] = ()
    """With two sides, the largest error that each has in these elements, if both have a size."""
    nearest: Shown = None
    """The truth in the result's dtype, where that is the only right result and not the truth itself."""

    @property
    def wrong_value(self) -> Shown:
        """The blamed side's, or the subject's where both or neither is blamed."""
        return self.baseline_value if self.blame is Blame.BASELINE else self.subject_value

    def as_baseline(self) -> "Fault":
        """For a baseline that was judged without the subject."""
        return replace(self, blame=Blame.BASELINE, subject_value=None, baseline_value=self.subject_value)

    def to_json(self) -> str:
        return json.dumps(vars(self), default=_plain)

    @classmethod
    def from_json(cls, text: str) -> "Fault":
        stored = json.loads(text, object_hook=lambda item: complex(*item["j"]) if "j" in item else item)
        given = {name: _frozen(value) for name, value in stored.items()}
        given["operands"] = tuple(Summary(*operand) for operand in given["operands"])
        enums = {"cause": Cause, "blame": Blame, "diagnosis": Diagnosis, "reach": Reach}
        return cls(**{**given, **{name: enum(given.get(name, "")) for name, enum in enums.items()}})


def _plain(number: Any) -> Any:
    return {"j": [number.real, number.imag]} if isinstance(number, complex) else scalar(number)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
