"""What a check says of a graph, as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from opdiff.cases import NO_TRANSFORM, WHOLE_MODEL
from opdiff.graph import Maker, Place
from opdiff.judge import Fault
from opdiff.judge.fault import Scalar

WHOLE = Maker(WHOLE_MODEL, 0, Place(), "float32", ())
"""It stands for the model where no line answers for something."""


class Where(Enum):
    OUTPUT = auto()
    JITTED_OUTPUT = auto()
    GRADIENT = auto()
    ANY_OP = auto()
    """Some op makes a NaN or an infinity."""


@dataclass(frozen=True)
class Symptom:
    """What a script can test to show a fault."""

    where: Where
    number: int = 0
    """Which output it is, or for a gradient which parameter."""
    index: tuple[int, ...] = ()
    right: Scalar | None = None
    """What that element should be. Without it, any finite value will do."""
    slack: float = 0.0


@dataclass(frozen=True)
class CheckResult:
    """It is about a line or an argument in the whole run, and becomes one row of the results."""

    variant: str
    """With the maker's op and number, it names the row."""
    maker: Maker
    fault: Fault | None
    """None if it was checked and is right."""
    share: float | None = None
    symptoms: Sequence[Symptom] = ()
    """The best comes first."""
    transform: str = NO_TRANSFORM
    note: str = ""
    is_unchecked: bool = False
    """Whether it could not be checked. The note then says why."""
    other: Place | None = None
    """Its counterpart in a second program or run."""

    @classmethod
    def not_checked(
        cls, variant: str, maker: Maker, why: str, transform: str = NO_TRANSFORM
    ) -> "CheckResult":
        return cls(variant, maker, None, transform=transform, note=why, is_unchecked=True)
