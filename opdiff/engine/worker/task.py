"""What the driver asks of a worker, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from opdiff.cases import Case
from opdiff.engine.worker.config import WorkerConfig
from opdiff.engine.worker.context import Context
from opdiff.engine.worker.process import worker_for
from opdiff.engine.worker.watch import Watch, take_evidence
from opdiff.errors import Refusal
from opdiff.report.schema import to_bytes, to_table
from opdiff.store import Excerpt, Outcome, Record, ShardWriter

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Result:
    table: pa.Table
    shard: Path | None
    log: str
    hardware: Mapping[str, str]
    """Of the worker that ran the task."""
    refusal: str = ""
    """Why the task could not be done, if it could not."""


@dataclass(frozen=True)
class Task(ABC, Generic[Answer]):
    """A subclass adds its own inputs, and says what its result means."""

    worker: WorkerConfig
    timeout: float
    cases: tuple[Case, ...]
    stored: Excerpt
    """The cases' arrays, if they come from a dump."""
    writes_shard: ClassVar[bool] = False

    def records(self) -> list[Record]:
        """In the worker, for its context."""
        return self.stored.records()

    @abstractmethod
    def run(self, context: Context) -> pa.Table:
        """In the worker."""

    @abstractmethod
    def read(self, result: Result) -> Answer:
        """In the driver."""


@dataclass(frozen=True)
class Attempt:
    """A task, and what is known from the earlier attempts at it."""

    task: Task[Any]
    failed_calls: Mapping[tuple[str, str], Outcome] = field(default_factory=dict)
    """By case id and stage: what killed a worker, and so is not run again."""
    is_retry: bool = False
    """An attempt was lost, and no call is known to be the cause."""
    losses: int = 0
    suspect: tuple[str, str] | None = None
    """The call that was running at each of the last `suspect_deaths` unexplained deaths."""
    suspect_deaths: int = 0

    def run(self, stem: Path, node: str, watched: bool) -> Result:
        """The files of this attempt are named `stem`, with a suffix."""
        task, shard, table, refusal = self.task, None, to_table([]), ""
        with ShardWriter(stem.parent) as writer:
            with Watch(stem if watched else None) as watch:
                worker = worker_for(
                    task.worker, node
                )  # If this fails after a crash, the task is tried again.
                try:
                    records = {record.case: record for record in task.records()}
                    table = task.run(
                        Context(
                            worker, records, writer, watch, task.timeout, self.failed_calls, self.is_retry
                        )
                    )
                except Refusal as error:
                    refusal = str(error)
                worker.forget_programs()
            if task.writes_shard and not refusal:
                writer.write(shard := stem.with_suffix(".h5"), asdict(worker.profile), to_bytes(table))
        return Result(table, shard, take_evidence(stem).log, worker.profile.hardware, refusal)
