"""Capturing a model: running it one equation at a time and then whole, with a record of each."""

import ctypes
import gc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import jax

from opdiff.cases import WHOLE_MODEL, Array
from opdiff.errors import Refusal
from opdiff.judge import Cause, Diagnosis
from opdiff.model import records
from opdiff.model.equation import stored_form
from opdiff.model.facts import RESTART, Facts
from opdiff.model.formula import Value
from opdiff.model.fusion import from_float64, outputs_apart
from opdiff.model.source import ModelSource
from opdiff.model.traced import Traced
from opdiff.model.walk import Step, Walk
from opdiff.report import words
from opdiff.settings import Limits, Tolerance
from opdiff.store import Record


@dataclass
class Capture:
    source: ModelSource
    tolerance: Tolerance
    limits: Limits
    add: Callable[[Record], None]
    is_eager: bool = False
    """The whole model's outputs are those of its op-by-op run."""
    is_for_dump: bool = True
    """If not, it runs in the user's process, where it exports nothing and clears no cache."""
    count: int = 0
    _origins: list[Step] = field(default_factory=list)

    def run(self, traced: Traced) -> None:
        outputs, notes = self._step_by_step(traced)
        steps, shadows = (
            records.storable_outputs(traced, [getattr(one, name) for one in outputs])
            for name in ("real", "best")
        )
        fused = self.jitted(traced)
        fault = outputs_apart(fused, steps, shadows, self.tolerance, "fused")
        faults = [words.cell(replace(fault, diagnosis=Diagnosis.FUSION))] if fault else []
        facts = Facts(WHOLE_MODEL, self.count + 1, faults=faults, note="; ".join(notes))
        self.add(self.whole_record(traced, facts, steps if self.is_eager else fused, shadows))

    def walked(self, walk: Walk, traced: Traced) -> list[Value]:
        operands = traced.operands()
        if (size := sum(stored_form(one).nbytes for one in operands)) > self.limits.model_bytes:
            raise Refusal(
                f"the model has {size} bytes of arrays, more than {self.limits.model_bytes}. "
                "Raise limits.model_bytes."
            )
        with self.source.blamed("cannot be run"):
            outputs = walk.run(traced.jaxpr, list(map(Value, operands[len(operands) - len(traced.arrays) :])))
        if not (self.count and outputs):
            raise Refusal("the model computes nothing from its arguments, so it has no equation to check.")
        return outputs

    def jitted(self, traced: Traced) -> list[Array]:
        if self.is_for_dump:
            _free_memory()
        with self.source.blamed("cannot be run"):
            return records.storable_outputs(traced, jax.tree.leaves(traced.run()))

    def whole_record(
        self, traced: Traced, facts: Facts, outputs: Sequence[Array], shadows: Sequence[Array]
    ) -> Record:
        export = records.whole_export(traced) if self.is_for_dump else records.NO_EXPORT
        facts = replace(facts, x64=jax.config.values["jax_enable_x64"])
        if self.is_for_dump and export[0] is None and shadows:
            note = f"as captured, its outputs are {from_float64(outputs, shadows, facts.restarts)}"
            facts = replace(facts, note="; ".join(filter(None, [facts.note, note])))
        inputs = list(map(stored_form, traced.operands()))
        return records.record(facts, "default", inputs, outputs, export, shadows)

    def counted(self, step: Step) -> None:
        self.count = step.number
        if self.count > self.limits.cases:
            raise Refusal(f"the model has more than {self.limits.cases} equations. Raise limits.cases.")

    def _step_by_step(self, traced: Traced) -> tuple[list[Value], list[str]]:
        outputs = self.walked(walk := Walk(self.source, self._keep), traced)
        notes = [f"{RESTART} {name}" for name in sorted(walk.unshadowed)]
        self._keep_origins({*walk.harmful_origins, *(one.history.origin or 0 for one in outputs)})
        return outputs, [*walk.loop_notes(), *notes]

    def _keep(self, step: Step) -> None:
        self.counted(step)
        if any(fault.cause in (Cause.NAN, Cause.INF) for fault in step.faults):
            self._origins.append(step)  # Its harm is known once the model's outputs are.
        else:
            self.add(records.equation_record(step, self.is_for_dump))

    def _keep_origins(self, harmful: Collection[int]) -> None:
        """Keep the fault of the first NaN or infinity, even if it is masked, and of any that does harm."""
        for step in self._origins:
            if step.number in harmful:
                step.harm = 1.0
            elif step is not self._origins[0]:
                step.faults.clear()
            self.add(records.equation_record(step, self.is_for_dump))


def _free_memory() -> None:
    """Free the equations' programs before the whole model runs, which takes the most memory."""
    jax.clear_caches()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
