"""What a task has at hand in its worker."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

from opdiff.cases import Case
from opdiff.engine.worker.process import Worker
from opdiff.engine.worker.watch import Watch
from opdiff.store import Outcome, Record, ShardWriter

ENGINE = "opdiff"
"""The stage in which opdiff makes inputs and judges."""
# `timeout` is for kernels. Making inputs and judging on MPFR may rightly take longer.
_ENGINE_TIMEOUT = 900.0
T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    worker: Worker
    records: Mapping[Case, Record]
    """The task's stored cases."""
    shard: ShardWriter
    watch: Watch
    timeout: float
    failed_calls: Mapping[tuple[str, str], Outcome]
    is_retry: bool

    def guarded(
        self, case: Case, stage: str, action: Callable[[], T], extra_seconds: float = 0
    ) -> T | Outcome:
        """Run under the timeout. If this stage killed an earlier attempt, give that outcome instead."""
        if failed := self.failed_calls.get((case.id, stage)):
            return failed
        with self.watch.running(case.id, stage, self.timeout + extra_seconds):
            return action()

    def engine(self, case: Case) -> AbstractContextManager[None]:
        return self.watch.running(case.id, ENGINE, max(self.timeout, _ENGINE_TIMEOUT))
