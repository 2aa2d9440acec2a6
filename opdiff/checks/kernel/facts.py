"""What a dump says of one equation besides its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from opdiff.graph import Place
from opdiff.judge import Fault

_ONLY_EFFECTS = ("debug_print", "debug_callback", "io_callback", "create_token", "after_all")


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
    faults: Sequence[Fault] = ()
    """The faults that only the capture can find."""
    harm: float = 0.0
    """The relative error that they leave in the result."""
    note: str = ""
    function: str = ""
    module: str = ""
    share: float | None = None
    """How much of the outputs' error goes away if its line is right."""
    harm_dtype: str = ""
    """The dtype in which the error that it shows was made, if that is not its own."""
    is_dead: bool = False
    """No output depends on it."""
    is_equation: bool = True
    """If not, it is about a line or an argument in the whole run, and has only faults and a note."""
    unchecked: bool = False
    """For such a case: the note says why it was not checked."""
    body_errors: list[float] = field(default_factory=list)
    """For a `shard_map` or a Pallas kernel: how far its body, run op by op, is from each reference."""
    output_names: list[str] = field(default_factory=list)
    run_error: float | None = None
    """How far its first result was from float64, with all that it inherited. Relative, by norm."""
    runner: str = ""
    """For a PyTorch model, the label of what ran it."""
    restarts: Sequence[str] = ()
    """For the whole model: the ops after which its float64 run took over real values, and so their errors."""

    def at(self, place: Place) -> Self:
        stack, rounds = list(place.stack), list(place.rounds)
        return replace(
            self, source=place.line, stack=stack, rounds=rounds, function=place.function, module=place.module
        )

    @property
    def computes(self) -> bool:
        """Whether it has a number to check, as a print and its like do not."""
        return bool(self.outputs) or self.primitive not in _ONLY_EFFECTS
