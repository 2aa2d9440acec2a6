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
    runs_models: bool = False
    """Whether it runs a user's program, which may turn out to be in either framework."""
    has_original: bool = False
    """That needs no runner, so PyTorch is only loaded if the original imports it."""

    @classmethod
    def of(cls, settings: Settings, runner: RunnerSpec, baseline: RunnerSpec | None = None) -> "WorkerConfig":
        has_original = bool(settings.baseline_model)
        runs_models = has_original or bool(settings.model) or settings.trust_programs
        runs_jax = has_original or any(one and one.framework != "torch" for one in (runner, baseline))
        cache = settings.cache_dir, settings.limits.cache_bytes
        return cls(runner, baseline, settings.plugins, *cache, None, runs_jax, runs_models, has_original)


@dataclass(frozen=True)
class Profile:
    """A worker's provenance."""

    software: dict[str, str]
    """Versions and flags. All workers with one config must agree on them."""
    hardware: dict[str, str]
