"""`mode=lowering` with `model=`: each line of a model, and then all of it, through a chip's compiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import pyarrow as pa

from opdiff.cases import WHOLE_MODEL, Case
from opdiff.engine.cluster.pool import OpenPool
from opdiff.engine.lowering.compilers import Compiler, compilers_of
from opdiff.engine.lowering.task import Step, failures_of, refusals_of, step, texts_of
from opdiff.engine.models.records import CATEGORY, case_of
from opdiff.engine.models.task import TIMEOUT_FACTOR, WHOLE_CASE, guarded_model
from opdiff.engine.plan.jobs import Job
from opdiff.engine.plan.workers import provenance_of
from opdiff.engine.worker.config import WorkerConfig
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.task import Result, Task
from opdiff.graph import Call, Control, Graph, Op, Place, source_of
from opdiff.graph.jax.op import Compiled, EquationOp
from opdiff.graph.jax.traced import Traced
from opdiff.graph.source import ModelSource
from opdiff.judge import Status, Verdict
from opdiff.report.equations import EquationFinding
from opdiff.report.known import Known
from opdiff.report.review import Review, review
from opdiff.report.rows import result_row
from opdiff.report.schema import Row, to_table
from opdiff.runners.options import own_options
from opdiff.runners.program import FunctionProgram
from opdiff.scratch import scratch_folder
from opdiff.store import Excerpt


@dataclass(frozen=True)
class CompileModelTask(Task[pa.Table]):
    """The model is traced and never run, so it may hold kernels that only the chip has."""

    source: ModelSource
    compilers: tuple[Compiler, ...]

    def run(self, context: Context) -> pa.Table:
        with own_options():
            return to_table(list(self._rows(context)))

    def read(self, result: Result) -> pa.Table:
        return result.table

    def _rows(self, context: Context) -> Iterator[Row]:
        extra = self.timeout * (TIMEOUT_FACTOR - 1)
        traced = guarded_model(
            context,
            WHOLE_CASE,
            self.source,
            "trace",
            "traced",
            lambda: Traced.of(self.source, *self.source.load()),
        )
        compiled: dict[Op, list[Step]] = {}
        lines: set[tuple[Op, str]] = set()
        graph = traced.graph()
        for number, (op, place) in enumerate(equations := list(_equations(graph)), start=1):
            # The others are compiled with the whole model.
            stands_alone = op.is_on_arrays and op.result_types and not (op.equation.effects or op.only_picks)
            if stands_alone and (op, place.line) not in lines:
                lines.add((op, place.line))
                case = case_of(op.name, "default", number, op.result_types, op.types)
                compiled[op] = compiled.get(op) or self._steps(context, case, op)
                yield _row(context, case, compiled[op], number, place.stack)
        assert isinstance(graph.whole, Compiled)
        case = case_of(
            WHOLE_MODEL, "default", len(equations) + 1, graph.whole.result_types, graph.whole.types
        )
        yield _row(context, case, self._steps(context, case, graph.whole, extra), len(equations) + 1, [])

    def _steps(self, context: Context, case: Case, op: Compiled, extra_seconds: float = 0) -> list[Step]:
        operands: Any = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in op.types]
        program = FunctionProgram(case.program, lambda *given: op.bind(given), operands, {})
        return [
            step(context, case, one.name, partial(one.compile, program), extra_seconds)
            for one in self.compilers
        ]


def _equations(graph: Graph) -> Iterator[tuple[EquationOp, Place]]:
    """A kernel is one equation, since the chip compiles that and not the body which imitates it."""
    for node in (one for one in graph.nodes if not one.result):
        op = node.op.whole if isinstance(node.op, Call) and node.op.is_kernel else node.op
        if isinstance(op, EquationOp):
            yield op, node.place
        for body in op.bodies if isinstance(op, Control) else ():
            yield from _equations(body)


def _row(context: Context, case: Case, steps: Sequence[Step], number: int, stack: Sequence[str]) -> Row:
    if faults := failures_of(steps):
        verdict = Verdict(Status(faults[0].cause), tuple(faults))
    else:
        # The model needs this equation, so a refusal fails a gate.
        verdict = Verdict.not_checked(why) if (why := refusals_of(steps)) else Verdict(Status.RECORDED)
    return {
        **result_row(case, CATEGORY, verdict, context.worker.sites[0], None),
        "source": source_of(stack),
        "stack": " < ".join(stack),
        "equation": number,
        "harm": 0.0,
        "remarks": "; ".join(filter(None, texts_of(steps, Status.RECORDED).values())),
    }


def compile_model(job: Job, known: Sequence[Known], open_pool: OpenPool) -> Review:
    settings = job.settings
    assert settings.model is not None
    worker = replace(WorkerConfig.of(settings, settings.subject), most_workers=1)
    source, compilers = ModelSource.named(settings.model), compilers_of(settings.lowering)
    with scratch_folder() as inbox, open_pool([worker], inbox) as pool:
        provenance = provenance_of(settings, [worker], pool.start(), {})
        task = CompileModelTask(worker, settings.timeout, (WHOLE_CASE,), Excerpt(), source, compilers)
        (table,) = pool.run([task])
    return review(job.label, table, known, provenance, (EquationFinding,))
