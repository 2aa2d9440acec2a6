"""What a worker process is, whichever tasks it gets."""

from dataclasses import dataclass

from opdiff.settings import RunnerSpec, Settings


@dataclass(frozen=True)
class WorkerConfig:
    runner: RunnerSpec
    baseline: RunnerSpec | None
    """A second runner in the same process."""
    plugins: tuple[str, ...]
    cache_dir: str | None
    cache_bytes: int
    most_workers: int | None = None

    @classmethod
    def of(cls, settings: Settings, runner: RunnerSpec, baseline: RunnerSpec | None = None) -> "WorkerConfig":
        return cls(runner, baseline, settings.plugins, settings.cache_dir, settings.limits.cache_bytes)


@dataclass(frozen=True)
class Profile:
    """A worker's provenance."""

    software: dict[str, str]
    """Versions and flags. All workers with one config must agree on them."""
    hardware: dict[str, str]
