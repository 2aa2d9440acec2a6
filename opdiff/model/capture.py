"""The task that captures a model: a record for each equation, and one for the whole."""

import ctypes
import gc
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from opdiff.cases import DTYPES, WHOLE_MODEL, Array, Case, dtype_of
from opdiff.cases.case import shape_label
from opdiff.cases.memory import aligned_copy
from opdiff.errors import Refusal
from opdiff.judge import Cause, Diagnosis, Status
from opdiff.model import jaxprs, truths
from opdiff.model.equation import is_storable, stored_form
from opdiff.model.facts import Facts
from opdiff.model.formula import Value
from opdiff.model.fusion import largest_error, outputs_apart
from opdiff.model.source import ModelSource, source_of
from opdiff.model.walk import Step, Walk
from opdiff.report import words
from opdiff.report.schema import to_table
from opdiff.runners.jax_export import export_or_reason
from opdiff.runners.program import configured
from opdiff.settings import Limits, Tolerance
from opdiff.store import NOWHERE, Outcome, Record
from opdiff.store.record import Equation
from opdiff.worker.context import Context
from opdiff.worker.task import Result, Task

CATEGORY = "model"
# `timeout` is for one kernel, and a capture runs thousands.
_TIMEOUT_FACTOR = 30


@dataclass(frozen=True)
class CaptureTask(Task[Path]):
    """Its shard has inputs and programs, and no outputs. Its one case stands for the model."""

    source: ModelSource
    tolerance: Tolerance
    limits: Limits
    writes_shard = True

    def run(self, context: Context) -> pa.Table:
        capture = Capture(self.source, self.tolerance, self.limits, context.shard.add)
        if failed := context.guarded(
            self.cases[0], "capture", capture.run, self.timeout * (_TIMEOUT_FACTOR - 1)
        ):
            raise Refusal(f"the model {failed.reason} while it was captured.")
        return to_table([])

    def read(self, result: Result) -> Path:
        assert result.shard is not None
        return result.shard


class Capture:
    def __init__(
        self, source: ModelSource, tolerance: Tolerance, limits: Limits, add: Callable[[Record], None]
    ) -> None:
        self._source, self._tolerance, self._limits, self._add = source, tolerance, limits, add
        self._count = 0
        self._origins: list[Step] = []

    def run(self) -> None:
        # The model may turn x64 on, which must not outlast it.
        with configured({"jax_enable_x64": False}):
            function, arguments = self._source.load()
            leaves, structure = jax.tree.flatten(arguments)
            del arguments  # So that each weight is freed as its copy is made.
            for at in range(len(leaves)):
                leaves[at] = _aligned(leaves[at])
            traced = [
                at
                for at, leaf in enumerate(leaves)
                if isinstance(leaf, jax.Array | np.ndarray | np.generic | float)
            ]

            def of_arrays(*arrays: Any) -> Any:
                given = dict(zip(traced, arrays, strict=True))
                return function(
                    *jax.tree.unflatten(structure, [given.get(at, leaf) for at, leaf in enumerate(leaves)])
                )

            with self._source.blamed("cannot be traced"):
                closed = jax.make_jaxpr(of_arrays)(*(leaves[at] for at in traced))
            self._take_apart(closed, [leaves[at] for at in traced])

    def _take_apart(self, closed: Any, arrays: Sequence[Any]) -> None:
        jaxpr, constants = jaxprs.opened(closed)
        names = (*jaxpr.constvars, *jaxpr.invars)
        values = [
            jaxprs.as_array(one, name.aval) for one, name in zip((*constants, *arrays), names, strict=True)
        ]
        if (size := sum(stored_form(one).nbytes for one in values)) > self._limits.model_bytes:
            raise Refusal(
                f"the model has {size} bytes of arrays, more than {self._limits.model_bytes}. "
                "Raise limits.model_bytes."
            )
        outputs, notes = self._step_by_step(closed, values[len(constants) :])
        _free_memory()
        self._whole(jaxpr, values, outputs, notes)

    def _step_by_step(self, closed: Any, arguments: Sequence[Any]) -> tuple[list[Value], list[str]]:
        walk = Walk(self._source, self._keep)
        with self._source.blamed("cannot be run"):
            outputs = walk.run(closed, list(map(Value, arguments)))
        if not (self._count and outputs):
            raise Refusal("the model computes nothing from its arguments, so it has no equation to check.")
        loops = [
            f"the loop at {line} was sampled: {taken} of {ran} rounds"
            for line, (taken, ran) in walk.sampled_loops.items()
            if taken < ran
        ]
        notes = [f"the float64 run starts anew after {name}" for name in sorted(walk.unshadowed)]
        self._keep_origins({*walk.harmful_origins, *(one.history.origin or 0 for one in outputs)})
        return outputs, [*loops, *notes]

    def _keep(self, step: Step) -> None:
        self._count = step.number
        if self._count > self._limits.cases:
            raise Refusal(f"the model has more than {self._limits.cases} equations. Raise limits.cases.")
        if any(fault.cause in (Cause.NAN, Cause.INF) for fault in step.faults):
            self._origins.append(step)  # Its harm is known once the model's outputs are.
        else:
            self._add(_equation_record(step))

    def _keep_origins(self, harmful: Collection[int]) -> None:
        """Keep the fault of the first NaN or infinity, even if it is masked, and of any that does harm."""
        for step in self._origins:
            if step.number in harmful:
                step.harm = 1.0
            elif step is not self._origins[0]:
                step.faults.clear()
            self._add(_equation_record(step))

    def _whole(self, jaxpr: Any, values: Sequence[Any], stepwise: Sequence[Value], notes: list[str]) -> None:
        """Constants become operands, so that the program does not hold the weights again."""
        generators = [jax.random.key_impl(one) if jaxprs.is_key(one) else None for one in values]
        count = len(values) - len(jaxpr.invars)
        kept = [at for at, name in enumerate(jaxpr.outvars) if is_storable(name.aval)]

        def whole(*arrays: Any) -> list[Any]:
            given = [
                jax.random.wrap_key_data(one, impl=impl) if impl else one
                for one, impl in zip(arrays, generators, strict=True)
            ]
            outputs = jax.core.eval_jaxpr(jaxpr, given[:count], *given[count:])
            return [
                jax.random.key_data(outputs[at]) if jaxprs.is_key(outputs[at]) else outputs[at] for at in kept
            ]

        inputs = list(map(stored_form, values))
        with self._source.blamed("cannot be run"):
            fused = [np.asarray(one) for one in jax.jit(whole)(*inputs)]
        steps, shadows = (
            [stored_form(getattr(stepwise[at], name)) for at in kept] for name in ("real", "best")
        )
        artifact, reason = export_or_reason(whole, inputs)
        fault = outputs_apart(fused, steps, shadows, self._tolerance, "fused")
        if artifact is None:
            notes.append(f"as captured, its outputs are {largest_error(fused, shadows):.2g} from float64")
        faults = [words.cell(replace(fault, diagnosis=Diagnosis.FUSION))] if fault else []
        facts = Facts(
            WHOLE_MODEL,
            self._count + 1,
            x64=jax.config.values["jax_enable_x64"],
            unexported=reason,
            faults=faults,
            note="; ".join(notes),
        )
        self._add(_record(facts, "default", inputs, fused, artifact, shadows))


def _aligned(leaf: Any) -> Any:
    return (
        aligned_copy(leaf, leaf.dtype) if isinstance(leaf, np.ndarray) and leaf.dtype.name in DTYPES else leaf
    )


def _free_memory() -> None:
    """Free the equations' programs before the whole model runs, which takes the most memory."""
    jax.clear_caches()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _equation_record(step: Step) -> Record:
    facts = Facts(step.primitive, step.number, source_of(step.stack), step.stack, list(step.rounds))
    facts = replace(facts, faults=[words.cell(fault) for fault in step.faults], harm=step.harm)
    if (program := step.program) is None:
        facts = replace(facts, unexported="it has an effect or works on what is no array")
        return _record(facts, "default", [], [], None, [])
    artifact, reason = program.exported
    references = []
    if program.expectation(step.operands) is None and truths.has_unique_result(step.primitive):
        references = program.in_float64(step.operands, step.operands) or []
    facts = replace(facts, params=program.params, x64=program.x64, unexported=reason)
    inputs, outputs = (list(map(stored_form, arrays)) for arrays in (step.operands, step.outputs))
    return _record(facts, program.name, inputs, outputs, artifact, references)


def _record(
    facts: Facts,
    variant: str,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    artifact: Array | None,
    references: Sequence[Array],
) -> Record:
    facts = replace(facts, outputs=[one.dtype.name for one in outputs])
    shown = outputs if facts.primitive == WHOLE_MODEL else inputs
    shape = shape_label(one.shape for one in shown[:4])
    dtypes = [dtype_of(one) for one in (*outputs, *inputs)]
    dtype = next((one.name for one in dtypes if one.is_inexact), dtypes[0].name if dtypes else "bool")
    name = re.sub(r"^[^a-z]+|[^a-z0-9_]", "_", facts.primitive.lower()).lstrip("_") or "primitive"
    equation = Equation(facts.as_json(), artifact, tuple(np.asarray(one)[None] for one in references))
    case = Case(name, variant, dtype, shape, f"eq{facts.number:05}")
    draws = tuple(one[None] for one in inputs)
    return Record(case, CATEGORY, "{}", 1, NOWHERE, draws, Outcome(Status.RECORDED), equation)
