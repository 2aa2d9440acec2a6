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


@dataclass(frozen=True, slots=True)
class Site:
    """Where a runner really ran."""

    runner: str
    device: str
    resource: str
    node: str

    @property
    def is_jax(self) -> bool:
        """TensorFlow counts, since what it runs is JAX's program."""
        return self.runner.startswith(("jax:", "tf:"))


NOWHERE = Site("", "", "", "")


@dataclass(frozen=True)
class Equation:
    """What a model's case needs besides its inputs, since no catalogue has it."""

    facts: str
    program: Array | None
    references: tuple[Array, ...]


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
