"""The task that runs and judges a batch of cases."""

import os
from dataclasses import dataclass

import pyarrow as pa

from opdiff.engine.kinds.kind import CaseKind, Request
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.task import Result, Task
from opdiff.report.schema import to_table


@dataclass(frozen=True)
class JudgeTask(Task[Result]):
    """Its table has a row of the results for each case, and its shard has their arrays."""

    kind: type[CaseKind]
    request: Request
    writes_shard = True

    def run(self, context: Context) -> pa.Table:
        threads = self.worker.runner.backend.compile_threads or len(os.sched_getaffinity(0))
        # A retry compiles without threads, so that a crash can be traced to one case.
        if threads > 1 and not context.is_retry:
            self._compile_ahead(context, threads)
        return to_table([self.kind(context, self.request, case).run() for case in self.cases])

    def read(self, result: Result) -> Result:
        return result

    def _compile_ahead(self, context: Context, threads: int) -> None:
        """On all cores, while this one process holds the device."""
        opened = (self.kind(context, self.request, case) for case in self.cases)
        programs = {program.key: program for one in opened if (program := one.program_ahead())}
        with context.watch.running("", "", self.timeout * (1 + len(programs) / threads)):
            context.worker.runners[0].compile_ahead(list(programs.values()), threads)
