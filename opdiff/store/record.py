"""What a dump holds of one case."""

from dataclasses import dataclass

from opdiff.cases import Array, Case
from opdiff.judge import Status


@dataclass(frozen=True)
class Outcome:
    """What a runner made of a case: outputs if the status is `recorded`, or else the reason."""

    status: Status
    outputs: tuple[Array, ...] = ()
    reason: str = ""
    is_unchecked: bool = False
    """It is `unsupported` for another reason than a missing kernel. A dump does not keep this."""


@dataclass(frozen=True, slots=True)
class Site:
    """Where a runner really ran."""

    runner: str
    device: str
    resource: str
    node: str


NOWHERE = Site("", "", "", "")
"""The site of a record that has inputs and has not run yet."""


@dataclass(frozen=True)
class Equation:
    """What a model's case needs besides its inputs, since no catalogue has it."""

    facts: str
    program: Array | None
    references: tuple[Array, ...]
    live: tuple[Array, ...] = ()
    """The outputs of the user's own program. The record's outcome has those of its export."""


@dataclass(frozen=True)
class StoredTrace:
    """Every value of an original, as `port/stored.py` lays them out."""

    nodes: str
    values: tuple[Array, ...]


@dataclass(frozen=True)
class Record:
    case: Case
    category: str
    params: str
    revision: int
    site: Site
    inputs: tuple[Array, ...]
    outcome: Outcome
    equation: Equation | None = None
    trace: StoredTrace | None = None
