"""The task that lowers cases for each target, and compiles them for chips that are not there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TypedDict

import pyarrow as pa

from opdiff.cases import Case
from opdiff.engine.lowering.compilers import Compiler
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.task import Result, Task
from opdiff.judge import FAILURES, Blame, Cause, Fault, Status
from opdiff.ops.transforms.transformed import op_of
from opdiff.runners.base import failure
from opdiff.runners.jax_export import own_target
from opdiff.runners.missing_kernels import jax_lacks_kernel
from opdiff.runners.program import OpProgram
from opdiff.store import Outcome


class Step(TypedDict):
    """One case's lowering for one target, or its run through one compiler."""

    name: str
    status: str
    text: str
    """The StableHLO with its source locations, or a compiler's remarks, or else why there are none."""


class Lowered(TypedDict):
    site: dict[str, str]
    host: str
    steps: list[Step]


def step(
    context: Context, case: Case, name: str, action: Callable[[], str], extra_seconds: float = 0
) -> Step:
    try:
        answer = context.guarded(case, name.replace(" ", "_"), action, extra_seconds)
    except Exception as error:
        answer = failure(error, jax_lacks_kernel(error))
    if isinstance(answer, Outcome):
        return Step(name=name, status=answer.status, text=answer.reason)
    return Step(name=name, status=Status.RECORDED, text=answer)


def texts_of(steps: Sequence[Step], status: Status) -> dict[str, str]:
    return {one["name"]: one["text"] for one in steps if one["status"] == status}


def failures_of(steps: Sequence[Step]) -> list[Fault]:
    failed = (one for one in steps if one["status"] in FAILURES)
    return [Fault(Cause(one["status"]), Blame.SUBJECT, errors={one["name"]: one["text"]}) for one in failed]


def refusals_of(steps: Sequence[Step]) -> str:
    return "; ".join(f"refused by {name}: {why}" for name, why in texts_of(steps, Status.UNSUPPORTED).items())


@dataclass(frozen=True)
class LowerTask(Task[dict[Case, Lowered]]):
    targets: tuple[str, ...]
    compilers: tuple[Compiler, ...]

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
        for target in self.targets:
            yield step(context, case, target, partial(runner.stablehlo, program, target))
        for compiler in self.compilers if runner.spec.framework != "tf" else ():
            yield step(context, case, compiler.name, partial(compiler.compile, program))
