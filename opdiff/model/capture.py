"""Capturing a model: running it one equation at a time and then whole, with a record of each."""

import ctypes
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax

from opdiff.cases import Array
from opdiff.errors import Refusal
from opdiff.model import records
from opdiff.model.equation import stored_form
from opdiff.model.facts import Facts
from opdiff.model.outputs import from_float64
from opdiff.model.source import ModelSource
from opdiff.model.traced import Traced
from opdiff.model.value import Value
from opdiff.model.walk import Step, Walk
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
        if self.is_for_dump:
            _free_memory()
        with self.source.blamed("cannot be run"):
            return records.storable_outputs(traced, jax.tree.leaves(traced.run()))

    def whole_record(
        self, traced: Traced, facts: Facts, outputs: Sequence[Array], shadows: Sequence[Array]
    ) -> Record:
        export = records.whole_export(traced) if self.is_for_dump else records.NO_EXPORT
        names = records.storable(traced, traced.output_names)
        facts = replace(facts, x64=jax.config.values["jax_enable_x64"], output_names=names)
        if self.is_for_dump and export[0] is None and shadows:
            note = f"as captured, its outputs are {from_float64(outputs, shadows, facts)}"
            facts = replace(facts, note="; ".join(filter(None, [facts.note, note])))
        inputs = list(map(stored_form, traced.operands()))
        return records.record(facts, "default", inputs, outputs, export, shadows)

    def counted(self, step: Step) -> None:
        self.count = step.number
        if self.count > self.limits.cases:
            raise Refusal(f"the model has more than {self.limits.cases} equations. Raise limits.cases.")


def _free_memory() -> None:
    """Free the equations' programs before the whole model runs, which takes the most memory."""
    jax.clear_caches()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
