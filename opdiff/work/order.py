"""What the driver asks of a worker, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from opdiff.cases.case import Case
from opdiff.settings import RunnerSpec, Tolerance
from opdiff.store.record import Outcome

SUBJECT, BASELINE, ENGINE = "subject", "baseline", "opdiff"


@dataclass(frozen=True)
class Post:
    """What a worker is there for. It holds for all of the worker's batches."""

    runner: RunnerSpec
    baseline: RunnerSpec | None
    """A second runner in the same process."""
    seed: int
    tolerance: Tolerance | None
    """None records without judging."""
    keeps_arrays: bool
    timeout: float
    plugins: tuple[str, ...]
    cache_dir: str | None
    cache_bytes: int
    most_workers: int | None = None


@dataclass(frozen=True)
class Batch:
    post: Post
    cases: tuple[Case, ...]
    casualties: Mapping[tuple[str, str], Outcome] = field(default_factory=dict)
    """By case id and side: what ended an earlier attempt, and so is not run again."""
    is_retry: bool = False
    errand: Callable[..., Any] | None = None
    """What to do with each case instead of judging it: `errand(bench, case, stored record)`."""


@dataclass(frozen=True)
class Profile:
    """A worker's provenance."""

    software: dict[str, str]
    """Versions and flags. All workers of a post must agree on them."""
    hardware: dict[str, str]


@dataclass(frozen=True)
class Yield:
    table: pa.Table
    shard: Path | None
    log: str
    answers: Sequence[Any] = ()
    """An errand has these, one for each case, and no rows. It has a shard only if it added to the bench's."""
