"""What a dump says of one equation besides its arrays. `docs/dump-format.md` has the keys."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self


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
    """The formula and fusion verdicts, which only the capture can reach."""
    harm: float = 0.0
    """The relative error that they leave in the result."""
    note: str = ""

    def as_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
