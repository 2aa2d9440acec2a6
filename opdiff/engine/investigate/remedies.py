"""Ways to write a failing op that pass on the same inputs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from opdiff.cases import DTYPES, Array, DType
from opdiff.engine.investigate.trial import Trial
from opdiff.judge import Cause, Status
from opdiff.ops.record import Function
from opdiff.runners.program import Program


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


def _candidates(program: Program, dtype: DType) -> Iterator[tuple[str, Function, dict[str, Any]]]:
    """Cheapest first: the advice, the function with it followed, and the options that it needs."""
    plain = program.plain.function()
    if program.takes_accuracy:
        yield "accuracy=HIGHEST", partial(plain, accuracy="HIGHEST"), {}
    if not program.pointwise:
        yield "precision=HIGHEST", plain, {"jax_default_matmul_precision": "highest"}
    for wider in (DTYPES["float32"], DTYPES["float64"]) if dtype.is_inexact else ():
        if wider.bits > dtype.real.bits:
            name = (wider.complex if dtype.is_complex else wider).name
            yield (
                f"compute in {name}",
                _upcast(plain, dtype, wider),
                {"jax_enable_x64": True} if wider.bits == 64 else {},
            )


def remedy(trial: Trial, dtype: DType, inputs: Sequence[Array]) -> str:
    """The first advice that leaves no fault on any of the case's inputs, but for flushed subnormals.

    Empty if there is none.
    """
    for number, (advice, function, options) in enumerate(_candidates(trial.program, dtype)):
        if trial.program.stages_itself:
            break
        mended = trial.program.amended(f"remedy{number}", function, options)
        outcome = mended and trial.sides[0].runner.run(mended, inputs)
        if not outcome or outcome.status is not Status.RECORDED:
            continue
        verdict = trial.judge(inputs, [outcome.outputs])
        causes = {fault.cause for fault in verdict.faults}
        if "all_close" in verdict.figures and causes <= {Cause.SUBNORMAL} - {trial.fault.cause}:
            ulp = verdict.figures.get("subject_ulp")
            return advice + (f": {ulp:.3g} ULP" if ulp is not None else "")
    return ""
