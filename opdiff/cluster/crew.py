"""The workers of one job, as the driver sees them."""

import socket
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opdiff.runners.jax_runner import adopt_environment
from opdiff.store.excerpt import Excerpt
from opdiff.work.batch import run_batch
from opdiff.work.cache import prune
from opdiff.work.order import Batch, Post, Profile, Yield
from opdiff.work.worker import worker_for


@dataclass
class Assignment:
    batch: Batch
    stored: Excerpt = field(default_factory=Excerpt)
    failures: int = 0
    suspect: tuple[str, str] | None = None
    """The case and side that were running at the last `strikes` deaths, which nothing else explains."""
    strikes: int = 0


class Crew(ABC):
    """Shards arrive in `inbox`, a folder on the driver's disk."""

    def __init__(self, posts: Sequence[Post], inbox: Path) -> None:
        self.posts, self.inbox = posts, inbox
        self.waiting: dict[Post, deque[Assignment]] = {post: deque() for post in posts}

    @abstractmethod
    def start(self) -> dict[Post, Profile]:
        """Return once each post has a worker, or refuse."""

    @abstractmethod
    def size(self, post: Post) -> int:
        """How many batches of this post can run at once."""

    def assign(self, assignment: Assignment) -> None:
        self.waiting[assignment.batch.post].append(assignment)

    @abstractmethod
    def collect(self) -> tuple[Batch, Yield]:
        """Wait for the next batch to end."""

    @abstractmethod
    def close(self) -> None:
        """Free the devices."""


Hire = Callable[[Sequence[Post], Path], Crew]


class InlineCrew(Crew):
    """This process alone, for a debugger. A crash or a hang is not survived."""

    def start(self) -> dict[Post, Profile]:
        adopt_environment(self.posts[0].runner)
        worker_for.cache_clear()  # An earlier job may have had other flags or another cache.
        return {post: worker_for(post, socket.gethostname()).profile for post in self.posts}

    def size(self, post: Post) -> int:
        return 1

    def collect(self) -> tuple[Batch, Yield]:
        assignment = next(queue for queue in self.waiting.values() if queue).popleft()
        stem = self.inbox / uuid.uuid4().hex
        batch = assignment.batch
        return batch, run_batch(batch, assignment.stored, stem, socket.gethostname(), watched=False)

    def close(self) -> None:
        if cache_dir := self.posts[0].cache_dir:
            prune(cache_dir, self.posts[0].cache_bytes)
