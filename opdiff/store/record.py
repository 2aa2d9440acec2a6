"""What a dump holds of one case."""

from dataclasses import dataclass

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array
from opdiff.judge.verdict import Status


@dataclass(frozen=True)
class Outcome:
    """What a runner made of a case: outputs if the status is `recorded`, or else the reason."""

    status: Status
    outputs: tuple[Array, ...] = ()
    reason: str = ""


@dataclass(frozen=True)
class Record:
    case: Case
    category: str
    params: str
    revision: int
    runner: str
    inputs: tuple[Array, ...]
    outcome: Outcome
