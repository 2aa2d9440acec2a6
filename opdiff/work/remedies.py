"""Ways to write a failing op that pass on the same inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES, Array, DType
from opdiff.judge.verdict import Cause, Status
from opdiff.ops.record import Function, Op
from opdiff.ops.transforms.transformed import Transformed, transformed
from opdiff.work.trial import Trial


def _upcast(function: Function, dtype: DType, wider: DType) -> Function:
    def cast(value: Any, source: DType, target: DType) -> Any:
        pairs = {source.real.numpy: target.real.numpy, source.complex.numpy: target.complex.numpy}
        return value.astype(pairs.get(value.dtype, value.dtype))

    def in_wider(*operands: Any, case: Case, **_: Any) -> Any:
        outputs = function(*(cast(jnp.asarray(one), dtype, wider) for one in operands))
        return jax.tree.map(lambda one: cast(one, wider, dtype), outputs)

    return in_wider


def _candidates(op: Op, case: Case) -> Iterator[tuple[str, Function, dict[str, Any]]]:
    """Cheapest first: the advice, the op with it followed, and the options that it needs."""
    assert op.jax is not None
    plain = op.bind(op.jax, case)
    if any("accuracy" in variant.params for variant in op.variants) and not op.variant(case.variant).params:
        yield "accuracy=HIGHEST", lambda *operands, **_: plain(*operands, accuracy="HIGHEST"), {}
    if not op.pointwise:
        yield (
            "precision=HIGHEST",
            lambda *operands, **_: plain(*operands),
            {"jax_default_matmul_precision": "highest"},
        )
    for wider in (DTYPES["float32"], DTYPES["float64"]) if case.dtype.is_inexact else ():
        if wider.bits > case.dtype.real.bits:
            name = (wider.complex if case.dtype.is_complex else wider).name
            yield (
                f"compute in {name}",
                _upcast(plain, case.dtype, wider),
                {"jax_enable_x64": True} if wider.bits == 64 else {},
            )


def remedy(trial: Trial, inputs: Sequence[Array]) -> str:
    """The first that leaves no fault on any of the case's inputs, but for flushed subnormals."""
    case, subject = trial.case, trial.sides[0]
    plain = trial.op.plain if isinstance(trial.op, Transformed) else trial.op
    for number, (advice, function, options) in enumerate(_candidates(plain, case)):
        if not trial.has_time or plain.stages_itself:
            break
        variant = plain.variant(case.variant)
        variant = replace(
            variant, name=f"{variant.name}_remedy{number}", jax_config={**variant.jax_config, **options}
        )
        mended = transformed(replace(plain, jax=function, variants=(variant,)), case.transform)
        outcome = mended and subject.runner.run(mended, replace(case, variant=variant.name), inputs)
        if not outcome or outcome.status is not Status.RECORDED:
            continue
        verdict = trial.judge(inputs, [outcome.outputs])
        causes = {fault.cause for fault in verdict.faults}
        if "all_close" in verdict.figures and causes <= {Cause.SUBNORMAL} - {trial.fault.cause}:
            ulp = verdict.figures.get("subject_ulp")
            return advice + (f": {ulp:.3g} ULP" if ulp is not None else "")
    return ""
