"""Ways to write a failing op that pass on the same inputs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from opdiff.cases import DTYPES, Array, DType
from opdiff.engine.investigate.trial import Trial
from opdiff.judge import Cause, Status
from opdiff.judge.truth import as_outputs
from opdiff.ops.record import Function
from opdiff.runners.program import Runnable


def _upcast(function: Function, dtype: DType, wider: DType) -> Function:
    def cast(value: Any, source: DType, target: DType) -> Any:
        pairs = {source.real.numpy: target.real.numpy, source.complex.numpy: target.complex.numpy}
        return value.astype(pairs.get(value.dtype, value.dtype))

    def in_wider(
        *operands: Any,
    ) -> Any:
        outputs = function(*(cast(jnp.asarray(one), dtype, wider) for one in operands))
        return jax.tree.map(lambda one: cast(one, wider, dtype), outputs)

    return in_wider


def _upcast_twin(dtype: DType, wider: DType, torch: Any, twin: Function) -> Function:
    def cast(value: Any, source: DType, target: DType) -> Any:
        pairs = {source.real.name: target.real.name, source.complex.name: target.complex.name}
        name = str(value.dtype).removeprefix("torch.")
        return value.to(getattr(torch, pairs.get(name, name)))

    def in_wider(*operands: Any) -> Any:
        outputs = as_outputs(twin(*(cast(one, dtype, wider) for one in operands)))
        return [cast(one, wider, dtype) for one in outputs]

    return in_wider


def _wider_than(dtype: DType) -> Iterator[tuple[str, DType]]:
    """Each with its advice."""
    for wider in (DTYPES["float32"], DTYPES["float64"]) if dtype.is_inexact else ():
        if wider.bits > dtype.real.bits:
            yield f"compute in {(wider.complex if dtype.is_complex else wider).name}", wider


def _candidates(program: Runnable, dtype: DType) -> Iterator[tuple[str, Function, dict[str, Any]]]:
    """Cheapest first: the advice, the function with it followed, and the options that it needs."""
    plain = program.plain.function()
    if program.takes_accuracy:
        yield "accuracy=HIGHEST", partial(plain, accuracy="HIGHEST"), {}
    if not program.pointwise:
        yield "precision=HIGHEST", plain, {"jax_default_matmul_precision": "highest"}
    for advice, wider in _wider_than(dtype):
        yield advice, _upcast(plain, dtype, wider), {"jax_enable_x64": True} if wider.bits == 64 else {}


def _mended(trial: Trial, dtype: DType) -> Iterator[tuple[str, Runnable | None]]:
    """Each advice, and the subject's program with it followed."""
    program = trial.program
    if trial.sides[0].runner.spec.framework == "torch":
        for advice, wider in _wider_than(dtype):
            yield advice, program.with_twin(advice, partial(_upcast_twin, dtype, wider))
    elif not program.stages_itself:
        for number, (advice, function, options) in enumerate(_candidates(program, dtype)):
            yield advice, program.amended(f"remedy{number}", function, options)


def remedy(trial: Trial, dtype: DType, inputs: Sequence[Array]) -> str:
    """The first advice that leaves no fault on any of the case's inputs, but for flushed subnormals.

    Empty if there is none. One whose largest error is no smaller than the fault's shows no gain.
    """
    for advice, mended in _mended(trial, dtype):
        outcome = mended and trial.sides[0].runner.run(mended, inputs)
        if not outcome or outcome.status is not Status.RECORDED:
            continue
        verdict = trial.judge(inputs, [outcome.outputs])
        causes = {fault.cause for fault in verdict.faults}
        if "all_close" in verdict.figures and causes <= {Cause.SUBNORMAL} - {trial.fault.cause}:
            ulp = verdict.figures.get("subject_ulp")
            if ulp is None:
                return advice
            if trial.fault.ulp is None or float(f"{ulp:.3g}") < float(f"{trial.fault.ulp:.3g}"):
                return f"{advice}: {ulp:.3g} ULP"
    return ""
