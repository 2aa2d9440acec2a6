"""Which workers a job needs, and what they report of themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from opdiff.identity import build
from opdiff.settings import Mode, Settings
from opdiff.work.order import Post, Profile


def subject_post(settings: Settings) -> Post:
    return Post(
        runner=settings.subject,
        baseline=settings.baseline,
        seed=settings.seed,
        tolerance=None if settings.mode is Mode.JAX_ONLY else settings.tolerance,
        keeps_arrays=settings.dump,
        timeout=settings.timeout,
        plugins=settings.plugins,
        cache_dir=settings.cache_dir,
        cache_bytes=settings.limits.cache_bytes,
    )


def posts_for(settings: Settings) -> list[Post]:
    """The subject's post comes last. A baseline that cannot share its process records shards for it first."""
    post, baseline = subject_post(settings), settings.baseline
    if baseline is None or baseline.backend == settings.subject.backend:
        return [post]
    if baseline.framework != "jax" and baseline.backend.resource == "CPU":
        return [post]
    recorder = replace(post, runner=baseline, baseline=None, tolerance=None, keeps_arrays=True)
    return [recorder, replace(post, baseline=None)]


def provenance_of(
    settings: Settings, posts: Sequence[Post], profiles: Mapping[Post, Profile], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """`stored` is the provenance of the dump that is replayed."""
    return {
        "opdiff": build(),
        "command": settings.command,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "mode": str(settings.mode),
        "seed": stored.get("seed", settings.seed),
        "tolerance": vars(settings.tolerance),
        "subject": profiles[posts[-1]].software,
        "baseline": profiles[posts[0]].software if settings.baseline else stored.get("subject", {}),
    }
