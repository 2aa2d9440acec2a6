"""The task that lowers cases for each target, and compiles them for a TPU that is not there."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypedDict

import pyarrow as pa

from opdiff.cases import Case
from opdiff.judge import Status
from opdiff.ops.transforms.transformed import op_of
from opdiff.runners.base import failure
from opdiff.runners.jax_export import own_target
from opdiff.runners.missing_kernels import jax_lacks_kernel
from opdiff.runners.program import OpProgram
from opdiff.runners.tpu_compiler import compile_for_tpu
from opdiff.store import Outcome
from opdiff.worker.context import Context
from opdiff.worker.task import Result, Task

TPU_COMPILER = "the TPU compiler"


class Step(TypedDict):
    """One case's lowering for one target, or its run through the TPU compiler."""

    name: str
    status: str
    text: str
    """The StableHLO with its source locations, or else why there is none."""


class Lowered(TypedDict):
    site: dict[str, str]
    host: str
    steps: list[Step]


@dataclass(frozen=True)
class LowerTask(Task[dict[Case, Lowered]]):
    targets: tuple[str, ...]
    tpu: str | None

    def run(self, context: Context) -> pa.Table:
        host = f"{own_target()}-jax2tf" if self.worker.runner.framework == "tf" else own_target()
        site = asdict(context.worker.sites[0])
        rows = [Lowered(site=site, host=host, steps=list(self._steps(context, one))) for one in self.cases]
        return pa.Table.from_pylist(rows)

    def read(self, result: Result) -> dict[Case, Lowered]:
        return dict(zip(self.cases, result.table.to_pylist(), strict=True))

    def _steps(self, context: Context, case: Case) -> Iterator[Step]:
        op, runner = op_of(context.worker.ops, case), context.worker.runners[0]
        assert op is not None
        program = OpProgram(op, case)
        actions: dict[str, Any] = {
            target: partial(runner.stablehlo, program, target) for target in self.targets
        }
        if self.tpu and runner.spec.framework != "tf":
            actions[TPU_COMPILER] = partial(compile_for_tpu, program, self.tpu)
        for name, action in actions.items():
            try:
                answer = context.guarded(case, name.replace(" ", "_"), action)
            except Exception as error:
                answer = failure(error, jax_lacks_kernel(error))
            if isinstance(answer, Outcome):
                yield Step(name=name, status=answer.status, text=answer.reason)
            elif answer:
                yield Step(name=name, status=Status.RECORDED, text=answer)
