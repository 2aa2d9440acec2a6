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
    runs_jax: bool = True
    """False if only PyTorch computes, so that JAX need not open the chip."""

    @classmethod
    def of(cls, settings: Settings, runner: RunnerSpec, baseline: RunnerSpec | None = None) -> "WorkerConfig":
        # Only the worker sees which framework an original is written in.
        runs_jax = bool(settings.baseline_model) or any(
            one and one.framework != "torch" for one in (runner, baseline)
        )
        cache = settings.cache_dir, settings.limits.cache_bytes
        return cls(runner, baseline, settings.plugins, *cache, runs_jax=runs_jax)


@dataclass(frozen=True)
class Profile:
    """A worker's provenance."""

    software: dict[str, str]
    """Versions and flags. All workers with one config must agree on them."""
    hardware: dict[str, str]
