"""Capturing a model: running it one equation at a time and then whole, with a record of each."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from opdiff.cases import Array
from opdiff.errors import Refusal
from opdiff.model import records
from opdiff.model.ahead import Compiler
from opdiff.model.equation import Programs, stored_form
from opdiff.model.facts import Facts
from opdiff.model.liveness import has_effects
from opdiff.model.records import Draft
from opdiff.model.source import ModelSource
from opdiff.model.spill import release_stowed, stowed
from opdiff.model.traced import Traced
from opdiff.model.value import Value
from opdiff.model.walk import Step, Walk
from opdiff.runners import jax_export
from opdiff.settings import Limits, Tolerance

_LARGE_BYTES = 1 << 26


@dataclass
class Capture:
    source: ModelSource
    tolerance: Tolerance
    limits: Limits
    add: Callable[[Draft], None]
    is_eager: bool = False
    """The whole model's outputs are those of its op-by-op run."""
    forget_programs: Callable[[], None] | None = None
    """Frees all that the process has compiled. None in the user's own process."""
    compiler: Compiler | None = None
    runs_export: bool = False
    """The whole model's export will be run under `jit`."""
    count: int = 0
    programs: Programs = field(default_factory=Programs)
    _whole: Callable[[], Any] | None = None
    _export: records.Export | None = None
    _compiled_export: Callable[[], Any] | None = None

    def compile_ahead(self, traced: Traced) -> None:
        """What fails here is met again when it runs."""
        if self.compiler is None:
            return
        self.programs.compile_ahead(traced.jaxpr, self.compiler)
        # Beside large outputs, such as a gradient's, the walk needs the memory.
        outputs = records.storable(traced, jax.tree.leaves(traced.staged.out_info))
        if sum(one.size * one.dtype.itemsize for one in outputs) > _LARGE_BYTES:
            return
        with suppress(Exception):
            if not traced.holds_weights:
                self._whole = self.compiler.ahead(traced.staged.lower())
            if self.runs_export and (artifact := self._exported(traced)[0]) is not None:
                call, operands = jax_export.load(artifact.tobytes()), map(stored_form, traced.operands())
                self._compiled_export = self.compiler.ahead(
                    jax.jit(lambda *arrays: call(*arrays)).lower(*operands)
                )

    def _exported(self, traced: Traced) -> records.Export:
        self._export = self._export or records.whole_export(traced)
        return self._export

    def operands(self, traced: Traced) -> list[Value]:
        operands = traced.operands()
        if (size := sum(stored_form(one).nbytes for one in operands)) > self.limits.model_bytes:
            raise Refusal(
                f"the model has {size} bytes of arrays, more than {self.limits.model_bytes}. "
                "Raise limits.model_bytes."
            )
        return list(map(Value, operands))

    def walked(self, walk: Walk, traced: Traced, operands: Sequence[Value]) -> list[Value]:
        with self.source.blamed("cannot be run"):
            outputs = walk.whole(traced.jaxpr, operands)
        if not (self.count and outputs):
            raise Refusal("the model computes nothing from its arguments, so it has no equation to check.")
        return outputs

    def jitted(self, traced: Traced) -> list[Array]:
        if self.forget_programs and _is_large(traced):
            self.programs.forget()
            self.forget_programs()
            gc.collect()
        with self.source.blamed("cannot be run"):
            return self._outputs(traced)

    def _outputs(self, traced: Traced) -> list[Array]:
        self._whole = self._whole or cache(traced.compiled)
        whole = self._whole()
        return _with_room(lambda: records.storable_outputs(traced, jax.tree.leaves(whole(*traced.arrays))))

    def _outputs_of_export(self, inputs: Sequence[Array]) -> list[Array] | None:
        if self._compiled_export is None:
            return None
        export = self._compiled_export()
        return _with_room(lambda: list(map(np.asarray, export(*inputs))))

    def whole_record(
        self, traced: Traced, facts: Facts, outputs: Sequence[Array], shadows: Sequence[Array]
    ) -> Draft:
        names = records.storable(traced, traced.output_names)
        facts = replace(facts, x64=jax.config.values["jax_enable_x64"], output_names=names)
        inputs = list(map(stored_form, traced.operands()))
        is_pure = not (has_effects(traced.jaxpr) or records.calls_back(traced.jaxpr.eqns))
        return Draft(
            records.record(facts, "default", inputs, outputs, shadows),
            partial(self._exported, traced),
            partial(self._outputs, traced) if is_pure and not self.is_eager else None,
            partial(self._outputs_of_export, inputs),
        )

    def counted(self, step: Step) -> None:
        self.count = step.number
        if self.count > self.limits.cases:
            raise Refusal(f"the model has more than {self.limits.cases} equations. Raise limits.cases.")


def _is_large(traced: Traced) -> bool:
    return sum(stored_form(one).nbytes for one in traced.operands()) > _LARGE_BYTES


def _with_room(run: Callable[[], list[Array]]) -> list[Array]:
    """For a run of the whole model, which takes the most memory."""
    release_stowed(trims=True)
    outputs = list(map(stowed, run()))
    release_stowed(trims=True)
    return outputs
