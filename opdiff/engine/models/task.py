"""The task that loads a user's model and captures it into a shard."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import jax
import pyarrow as pa

from opdiff.cases import WHOLE_MODEL, Case
from opdiff.engine.kinds.kind import Captured
from opdiff.engine.models.capture import Capture
from opdiff.engine.models.examination import Asked, capture_examined
from opdiff.engine.models.options import changed_since
from opdiff.engine.models.recapture import on_recorded_arguments, recapture
from opdiff.engine.models.recorded import Recorded
from opdiff.engine.models.records import Draft
from opdiff.engine.models.scripts import scripts_of
from opdiff.engine.worker.config import WorkerConfig
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.task import Result, Task
from opdiff.errors import Refusal
from opdiff.graph.frameworks import program_of
from opdiff.graph.jax.ahead import compiling_ahead
from opdiff.graph.source import ModelSource
from opdiff.graph.spill import spilling, stowed
from opdiff.report.schema import Row, to_table
from opdiff.runners.jax_runner import JaxRunner
from opdiff.runners.options import own_options
from opdiff.settings import Limits, Mode, Settings, Tolerance
from opdiff.store import Excerpt, Outcome, Record

TIMEOUT_FACTOR = 30
"""`timeout` is for one kernel, and a model runs thousands."""
WHOLE_CASE = Case(WHOLE_MODEL, "default", "bool", "scalar", "all")
"""Stands for a model whose equations are not known yet."""
_SCRIPTS = b"scripts"
T = TypeVar("T")


@contextmanager
def running_users_code(context: Context, source: ModelSource) -> Iterator[None]:
    """Its changes to JAX's options are undone afterwards, and what it compiles is cached."""
    runner = next(iter(context.worker.runners), None)
    user = f"{source.place}:{source.function}"
    with runner.caching_every_jit(user) if isinstance(runner, JaxRunner) else nullcontext(), own_options():
        yield


def guarded_model(
    context: Context, case: Case, source: ModelSource, stage: str, done: str, action: Callable[[], T]
) -> T:
    """Do something with a whole model under its longer timeout. `done` names that in a refusal."""
    result = context.guarded(case, stage, action, context.timeout * (TIMEOUT_FACTOR - 1))
    if isinstance(result, Outcome):
        raise Refusal(f"{source.title} {result.reason} while it was {done}.")
    return result


def _compile_threads(settings: Settings) -> int | None:
    """On a CPU each worker has one, and a capture has the place of all workers."""
    backend = settings.subject.backend
    is_one_each = backend.platform == "cpu" and backend.compile_threads == 1
    return settings.cluster.workers if is_one_each else backend.compile_threads


@dataclass(frozen=True)
class CaptureTask(Task[Captured]):
    """Its one case stands for the model. With `stored` cases, it holds the model to those."""

    source: ModelSource
    tolerance: Tolerance
    limits: Limits
    asked: Asked
    writes_scripts: bool
    compile_threads: int | None
    stores_outputs: bool
    finish: Callable[[Context, Draft], Row] | None
    """Judges and stores a case as soon as it is captured. None if the job has a second runner for it."""
    writes_shard = True

    @classmethod
    def of(cls, settings: Settings, stored: Excerpt, finish: Callable[[Context, Draft], Row] | None) -> Self:
        assert settings.model is not None
        worker = replace(WorkerConfig.of(settings, settings.subject), most_workers=1)
        source = ModelSource.named(settings.model)
        writes_scripts = settings.investigate > 0 and settings.mode is not Mode.JAX_ONLY
        own = source, settings.tolerance, settings.limits, Asked.of(settings), writes_scripts
        threads, stores_outputs = _compile_threads(settings), settings.dump and finish is not None
        return cls(worker, settings.timeout, (WHOLE_CASE,), stored, *own, threads, stores_outputs, finish)

    def records(self) -> list[Record]:
        """It reads its own once it can move their arrays to disk."""
        return []

    def run(self, context: Context) -> pa.Table:
        rows: list[Row] = []
        count = itertools.count(1)
        context.shard.is_disposable = True  # The next run captures the model again.

        def add(draft: Draft) -> None:
            if self.finish:
                rows.append(self.finish(context, draft))
            else:
                context.shard.add(draft.exported().record)
            context.watch.tell(f"{next(count)} cases")

        scripts = guarded_model(
            context, WHOLE_CASE, self.source, "capture", "captured", lambda: self._capture(context, add)
        )
        return to_table(rows).replace_schema_metadata({_SCRIPTS: json.dumps(scripts)})

    def read(self, result: Result) -> Captured:
        assert result.shard is not None
        scripts = json.loads(result.table.schema.metadata[_SCRIPTS])
        return Captured(
            result.shard, scripts, result.table.replace_schema_metadata() if self.finish else None
        )

    def _capture(self, context: Context, add: Callable[[Draft], None]) -> list[Row]:
        """It returns its findings' scripts. They name the user's file, and so stay out of the dump."""
        runner = self.worker.runner
        with running_users_code(context, self.source), spilling(context.shard.folder), ExitStack() as stack:
            recorded = Recorded(self.stored.records(stowed)) if self.stored.entries else None
            before = dict(jax.config.values)
            program = program_of(self.source, *self.source.load_aligned(), compiles=runner.path == "compile")
            if program.framework == "torch" and self.finish is None:
                raise Refusal(
                    "a PyTorch model runs where its tensors are, so it has no second runner. Record it on "
                    "one backend and replay it on the other, or name the other form with baseline.model=."
                )
            if program.framework != runner.framework == "torch":
                raise self.source.refusal("is a JAX program, so leave out framework=torch.")
            program = on_recorded_arguments(program, recorded) if recorded else program
            options = changed_since(before)
            # Without threads, a crash can be traced to one case, and options can change between two programs.
            threads = 1 if context.is_retry or context.failed_calls or options else self.compile_threads
            capture = Capture(
                program,
                self.tolerance,
                self.limits,
                lambda draft: add(
                    replace(draft, export_options=options)
                    if program.framework == "jax"
                    else draft.run_by(program.label)
                ),
                is_op_by_op=runner.path == "eager" and program.framework == "jax",
                forget_programs=context.worker.forget_programs,
                compiler=stack.enter_context(compiling_ahead(threads)),
                runs_export=self.stores_outputs and runner.path == "jit",
            )
            if recorded:
                recapture(capture, recorded)
                return []
            showings = capture_examined(capture, self.asked)
            seen_with = context.worker.described(program.framework)
            return scripts_of(showings if self.writes_scripts else (), program, seen_with)
