"""The workers of one job, as the driver sees them."""

import socket
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from opdiff.cache import prune
from opdiff.engine.worker.config import Profile, WorkerConfig
from opdiff.engine.worker.process import worker_for
from opdiff.engine.worker.task import Answer, Attempt, Result, Task
from opdiff.errors import Refusal
from opdiff.runners.jax_runner import adopt_environment


class Pool(ABC):
    """Shards arrive in `inbox`, a folder on the driver's disk. Leaving the context frees the devices."""

    def __init__(self, configs: Sequence[WorkerConfig], inbox: Path) -> None:
        self.configs, self.inbox = configs, inbox
        self.waiting: dict[WorkerConfig, deque[Attempt]] = {config: deque() for config in configs}

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    def start(self) -> dict[WorkerConfig, Profile]:
        """Return once each config has a worker, or refuse."""

    @abstractmethod
    def size(self, config: WorkerConfig) -> int:
        """How many tasks with this config can run at once."""

    def submit(self, task: Task[Any]) -> None:
        self.waiting[task.worker].append(Attempt(task))

    def collect(self) -> tuple[Task[Any], Result]:
        """Wait for the next task to end."""
        task, result = self._next_result()
        if result.refusal:
            raise Refusal(result.refusal)
        return task, result

    @abstractmethod
    def _next_result(self) -> tuple[Task[Any], Result]: ...

    def run(self, tasks: Sequence[Task[Answer]]) -> Iterator[Answer]:
        """The answers, in the order in which the tasks end."""
        for task in tasks:
            self.submit(task)
        for _ in tasks:
            task, result = self.collect()
            yield task.read(result)


OpenPool = Callable[[Sequence[WorkerConfig], Path], Pool]


class InlinePool(Pool):
    """This process alone, for a debugger. A crash or a hang is not survived."""

    def start(self) -> dict[WorkerConfig, Profile]:
        first = next((config for config in self.configs if config.runs_jax), self.configs[0])
        adopt_environment(first.runner, first.runs_jax)
        worker_for.cache_clear()  # An earlier job may have had other flags or another cache.
        return {config: worker_for(config, socket.gethostname()).profile for config in self.configs}

    def size(self, config: WorkerConfig) -> int:
        return 1

    def _next_result(self) -> tuple[Task[Any], Result]:
        attempt = next(queue for queue in self.waiting.values() if queue).popleft()
        return attempt.task, attempt.run(self.inbox / uuid.uuid4().hex, socket.gethostname(), watched=False)

    def __exit__(self, *_: object) -> None:
        if cache_dir := self.configs[0].cache_dir:
            prune(cache_dir, self.configs[0].cache_bytes)
