"""`mode=lowering` with `model=`: each line of a model, and then all of it, through a chip's compiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import pyarrow as pa

from opdiff.cases import WHOLE_MODEL, Case
from opdiff.cluster.pool import OpenPool
from opdiff.errors import Refusal
from opdiff.judge import Status, Verdict
from opdiff.lowering.compilers import Compiler, compilers_of
from opdiff.lowering.task import Step, failures_of, refusals_of, step, texts_of
from opdiff.model import jaxprs, truths
from opdiff.model.equation import is_storable, program_key
from opdiff.model.records import CATEGORY, case_of
from opdiff.model.source import ModelSource, source_of
from opdiff.model.task import TIMEOUT_FACTOR, WHOLE_CASE
from opdiff.model.traced import Traced
from opdiff.plan.jobs import Job
from opdiff.plan.workers import provenance_of
from opdiff.report.equations import EquationFinding
from opdiff.report.known import Known
from opdiff.report.review import Review, review
from opdiff.report.rows import result_row
from opdiff.report.schema import Row, to_table
from opdiff.runners.options import own_options
from opdiff.runners.program import FunctionProgram
from opdiff.scratch import scratch_folder
from opdiff.store import Excerpt, Outcome
from opdiff.worker.config import WorkerConfig
from opdiff.worker.context import Context
from opdiff.worker.task import Result, Task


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
        traced = context.guarded(
            WHOLE_CASE, "trace", lambda: Traced.of(self.source, *self.source.load()), extra
        )
        if isinstance(traced, Outcome):
            raise Refusal(f"the model {traced.reason} while it was traced.")
        compiled: dict[Any, list[Step]] = {}
        lines: set[tuple[Any, str]] = set()
        number = 0
        for number, (equation, stack) in enumerate(self.source.equations(traced.jaxpr), start=1):
            name, avals = equation.primitive.name, [one.aval for one in equation.invars]
            if (
                not _stands_alone(equation)
                or (key := program_key(equation, avals), source_of(stack)) in lines
            ):
                continue
            lines.add((key, source_of(stack)))
            case = case_of(name, "default", number, [one.aval for one in equation.outvars], avals)
            if key not in compiled:
                compiled[key] = self._steps(context, case, partial(_bound, equation), avals)
            yield _row(context, case, compiled[key], number, stack)
        jaxpr, _ = jaxprs.opened(traced.jaxpr)
        avals, count = [one.aval for one in (*jaxpr.constvars, *jaxpr.invars)], len(jaxpr.constvars)
        case = case_of(WHOLE_MODEL, "default", number + 1, [one.aval for one in jaxpr.outvars], avals)
        steps = self._steps(
            context,
            case,
            lambda *given: jax.core.eval_jaxpr(jaxpr, given[:count], *given[count:]),
            avals,
            extra,
        )
        yield _row(context, case, steps, number + 1, [])

    def _steps(
        self, context: Context, case: Case, function: Any, avals: Sequence[Any], extra_seconds: float = 0
    ) -> list[Step]:
        operands: Any = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in avals]
        program = FunctionProgram(case.program, function, operands, {})
        return [
            step(context, case, one.name, partial(one.compile, program), extra_seconds)
            for one in self.compilers
        ]


def _bound(equation: Any, *operands: Any) -> list[Any]:
    return jaxprs.bind(equation, operands)


def _stands_alone(equation: Any) -> bool:
    """Whether it computes on arrays. The others are compiled with the whole model."""
    names = (*equation.invars, *equation.outvars)
    is_on_arrays = bool(equation.outvars) and all(is_storable(one.aval) for one in names)
    return is_on_arrays and not equation.effects and equation.primitive.name not in truths.MOVES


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


class ModelCompilation:
    products: Sequence[str] = ()

    def __init__(self, job: Job, known: Sequence[Known]) -> None:
        self._job, self._known = job, known

    def forget_progress(self) -> None:
        pass

    def run(self, open_pool: OpenPool) -> Review:
        settings = self._job.settings
        assert settings.model is not None
        worker = replace(WorkerConfig.of(settings, settings.subject), most_workers=1)
        source, compilers = ModelSource.named(settings.model), compilers_of(settings.lowering)
        with scratch_folder() as inbox, open_pool([worker], inbox) as pool:
            provenance = provenance_of(settings, [worker], pool.start(), {})
            task = CompileModelTask(worker, settings.timeout, (WHOLE_CASE,), Excerpt(), source, compilers)
            (table,) = pool.run([task])
        return review(self._job.label, table, self._known, provenance, (EquationFinding,))
