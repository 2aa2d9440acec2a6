"""What a dump says of one equation besides its arrays. `docs/dump-format.md` has the keys."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from opdiff.cases import DTYPES
from opdiff.report.migration import fault_of

PRINTS = ("debug_print", "debug_callback")
RESTART = "the float64 run starts anew after"
_ONLY_EFFECTS = (*PRINTS, "io_callback", "create_token", "after_all")


@dataclass(frozen=True)
class Facts:
    primitive: str
    number: int
    """Its place in the order of execution."""
    source: str = ""
    stack: list[str] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    x64: bool = False
    unexported: str = ""
    """Why there is no program."""
    faults: list[dict[str, Any]] = field(default_factory=list)
    """The formula and fusion faults, which only the capture can find, as `words.cell` gives them."""
    harm: float = 0.0
    """The relative error that they leave in the result."""
    note: str = ""

    @property
    def computes(self) -> bool:
        """False for a print and its like, which have no number to check."""
        return bool(self.outputs) or self.primitive not in _ONLY_EFFECTS

    @property
    def restarts(self) -> bool:
        """Of the whole model: its float64 run took over real values on the way, and so their errors."""
        return RESTART in self.note

    def as_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Raises KeyError, TypeError or ValueError on text that is not an equation's."""
        facts = cls(**json.loads(text))
        for fault in facts.faults:
            fault_of(fault)
        if unknown := set(facts.outputs) - set(DTYPES):
            raise ValueError(f"there is no dtype {unknown.pop()!r}")
        return facts
