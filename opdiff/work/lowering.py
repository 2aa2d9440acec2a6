"""Lowering one case for each target, and compiling it for a TPU that is not there."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from opdiff.cases.case import Case
from opdiff.ops.transforms.transformed import op_of
from opdiff.runners.base import failure
from opdiff.runners.jax_export import own_target
from opdiff.runners.jax_runner import lacks_kernel
from opdiff.runners.tpu_compiler import compile_for_tpu
from opdiff.store.record import Outcome, Record, Site
from opdiff.work.bench import Bench

TPU_COMPILER = "the TPU compiler"


@dataclass(frozen=True)
class Lowered:
    site: Site
    host: str
    texts: dict[str, str] = field(default_factory=dict)
    """By target, with source locations."""
    failures: dict[str, Outcome] = field(default_factory=dict)
    """By target, and for the TPU compiler."""


@dataclass(frozen=True)
class Lower:
    targets: tuple[str, ...]
    tpu: str | None

    def __call__(self, bench: Bench, case: Case, stored: Record | None) -> Lowered:
        op, runner = op_of(bench.worker.ops, case), bench.worker.runners[0]
        assert op is not None
        through_tf = bench.post.runner.framework == "tf"
        lowered = Lowered(bench.worker.sites[0], own_target() + "-jax2tf" * through_tf)
        steps: dict[str, Any] = {
            target: partial(runner.stablehlo, op, case, target) for target in self.targets
        }
        if self.tpu and not through_tf:
            steps[TPU_COMPILER] = partial(compile_for_tpu, op, case, self.tpu)
        for name, step in steps.items():
            try:
                answer = bench.guarded(case, name.replace(" ", "_"), step)
            except Exception as error:
                answer = failure(error, lacks_kernel(error))
            if isinstance(answer, Outcome):
                lowered.failures[name] = answer
            elif answer:
                lowered.texts[name] = answer
        return lowered
