"""Capturing a model: a record of each step as it runs, and then one of the whole as a plain call gives it."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import jax

from opdiff.cases import WHOLE_MODEL, Array
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.run import dotted
from opdiff.engine.models.records import Draft, step_record
from opdiff.errors import Refusal
from opdiff.graph import Given, Op, Program, Step
from opdiff.graph.jax.ahead import Compiler
from opdiff.graph.spill import release_stowed, stowed
from opdiff.settings import Limits, Tolerance

_LARGE_BYTES = 1 << 26
Outputs = TypeVar("Outputs", list[Array], list[Array] | None)


@dataclass
class Capture:
    program: Program
    tolerance: Tolerance
    limits: Limits
    add: Callable[[Draft], None]
    is_op_by_op: bool = False
    """Whether the whole model's outputs are those of its op-by-op run."""
    forget_programs: Callable[[], None] | None = None
    """Frees all that the process has compiled. None in the user's own process."""
    compiler: Compiler | None = None
    runs_export: bool = False
    """Whether the whole model's export will be run under `jit`."""
    count: int = 0
    _variants: dict[Op, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.graph = graph = self.program.graph()
        self._bytes = sum(getattr(one, "nbytes", 0) for one in graph.given())
        if self._bytes > self.limits.model_bytes:
            raise Refusal(
                f"the model has {self._bytes} bytes of arrays, more than {self.limits.model_bytes}. "
                "Raise limits.model_bytes."
            )
        if not (graph.outputs and any(not isinstance(node.op, Given) for node in graph.nodes)):
            raise Refusal("the model computes nothing from its arguments, so it has no equation to check.")
        if self.compiler:
            self.program.compile_ahead(graph, self.compiler, self.runs_export)

    def draft_of(self, step: Step, share: float | None = None) -> Draft:
        self.count = max(self.count, step.number)
        if self.count > self.limits.cases:
            raise Refusal(f"the model has more than {self.limits.cases} equations. Raise limits.cases.")
        return step_record(step, self.variant_of(step), share)

    def variant_of(self, step: Step) -> str:
        """The steps that share an op share a name, by the order in which the ops first ran."""
        is_program = step.op.is_on_arrays and step.results
        return (
            self._variants.setdefault(step.op, f"program{len(self._variants) + 1}")
            if is_program
            else "default"
        )

    def plain_outputs(self) -> list[Array]:
        if self.forget_programs and self._bytes > _LARGE_BYTES:
            self.program.forget_compiled()
            self.forget_programs()
            gc.collect()
        return _with_room(self.program.outputs)

    def whole_record(self, facts: Facts, outputs: Sequence[Array], shadows: Sequence[Array]) -> Draft:
        names = [dotted(one.name) for one in self.graph.outputs]
        facts = replace(
            facts,
            primitive=WHOLE_MODEL,
            number=self.count + 1,
            x64=jax.config.values["jax_enable_x64"],
            output_names=names,
        )
        is_repeatable = self.program.is_repeatable and not self.is_op_by_op
        return replace(
            Draft.of(facts, "default", self.graph.given(), outputs, shadows),
            export=partial(self.program.exported, self.graph),
            rerun=partial(_with_room, self.program.outputs) if is_repeatable else None,
            shortcut=partial(_with_room, partial(self.program.outputs_of_export, self.graph)),
        )


def _with_room(run: Callable[[], Outputs]) -> Outputs:
    """A run of the whole model takes the most memory, so all else is freed around it."""
    release_stowed(trims=True)
    outputs = run()
    outputs = outputs and list(map(stowed, outputs))
    release_stowed(trims=True)
    return outputs
