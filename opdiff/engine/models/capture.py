"""Capturing a model: a record of each step as it runs, and then one of the whole as a plain call gives it."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np

from opdiff.cases import WHOLE_MODEL, Array
from opdiff.checks.kernel.facts import Facts
from opdiff.checks.run import dotted
from opdiff.engine.models.records import Draft, step_record
from opdiff.errors import Refusal
from opdiff.graph import Given, Graph, Op, Step
from opdiff.graph.jax.ahead import Compiler
from opdiff.graph.jax.op import EquationOp, is_repeatable
from opdiff.graph.jax.traced import Traced
from opdiff.graph.spill import release_stowed, stowed
from opdiff.runners import jax_export
from opdiff.settings import Limits, Tolerance

_LARGE_BYTES = 1 << 26


@dataclass
class Capture:
    traced: Traced
    tolerance: Tolerance
    limits: Limits
    add: Callable[[Draft], None]
    is_eager: bool = False
    """Whether the whole model's outputs are those of its op-by-op run."""
    forget_programs: Callable[[], None] | None = None
    """Frees all that the process has compiled. None in the user's own process."""
    compiler: Compiler | None = None
    runs_export: bool = False
    """Whether the whole model's export will be run under `jit`."""
    count: int = 0
    _variants: dict[Op, str] = field(default_factory=dict)
    _compiled_export: Callable[[], Any] | None = None

    @cached_property
    def graph(self) -> Graph:
        graph = self.traced.graph()
        if (size := sum(getattr(one, "nbytes", 0) for one in graph.given())) > self.limits.model_bytes:
            raise Refusal(
                f"the model has {size} bytes of arrays, more than {self.limits.model_bytes}. "
                "Raise limits.model_bytes."
            )
        if not (graph.outputs and any(not isinstance(node.op, Given) for node in graph.nodes)):
            raise Refusal("the model computes nothing from its arguments, so it has no equation to check.")
        self._exported = cache(partial(self.traced.exported, graph.given()))
        if self.compiler:
            self._compile_ahead(graph, self.compiler)
        return graph

    def _compile_ahead(self, graph: Graph, compiler: Compiler) -> None:
        """What fails here is met again when it runs."""
        traced = self.traced
        for op in dict.fromkeys(node.op for node in graph.walk()):
            if isinstance(op, EquationOp) and op.is_on_arrays and op.is_repeatable and op.result_types:
                with suppress(Exception):
                    op.compile_ahead(compiler)
        # Beside large outputs, such as a gradient's, the run needs the memory.
        outputs = (traced.jaxpr.out_avals[at] for at in traced.kept)
        if sum(one.size * one.dtype.itemsize for one in outputs) > _LARGE_BYTES:
            return
        with suppress(Exception):
            traced.compile_ahead(compiler)
            if self.runs_export and (artifact := self._exported()[0]) is not None:
                call = jax_export.load(artifact.tobytes())
                self._compiled_export = compiler.ahead(
                    jax.jit(lambda *arrays: call(*arrays)).lower(*graph.given())
                )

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
        if (
            self.forget_programs
            and sum(getattr(one, "nbytes", 0) for one in self.graph.given()) > _LARGE_BYTES
        ):
            for op in self.traced.builder.ops.values():
                op.compile_ahead(None)
            self.forget_programs()
            gc.collect()
        return _with_room(self.traced.outputs)

    def _outputs_of_export(self) -> list[Array] | None:
        if self._compiled_export is None:
            return None
        export = self._compiled_export()
        return _with_room(lambda: list(map(np.asarray, export(*self.graph.given()))))

    def whole_record(self, facts: Facts, outputs: Sequence[Array], shadows: Sequence[Array]) -> Draft:
        names = [dotted(one.name) for one in self.graph.outputs]
        facts = replace(
            facts,
            primitive=WHOLE_MODEL,
            number=self.count + 1,
            x64=jax.config.values["jax_enable_x64"],
            output_names=names,
        )
        is_run_whole = self.traced.is_compiled and not self.is_eager
        return replace(
            Draft.of(facts, "default", self.graph.given(), outputs, shadows),
            export=self._exported,
            rerun=partial(_with_room, self.traced.outputs)
            if is_run_whole and is_repeatable(self.traced.jaxpr.eqns)
            else None,
            shortcut=self._outputs_of_export,
        )


def _with_room(run: Callable[[], list[Array]]) -> list[Array]:
    """A run of the whole model takes the most memory, so all else is freed around it."""
    release_stowed(trims=True)
    outputs = list(map(stowed, run()))
    release_stowed(trims=True)
    return outputs
