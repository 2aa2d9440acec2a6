"""Which workers a job needs, what it asks of them, and what they report of themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from opdiff.engine.kinds.kind import Request
from opdiff.engine.worker.config import Profile, WorkerConfig
from opdiff.errors import Refusal
from opdiff.graph.source import ModelSource
from opdiff.identity import build
from opdiff.judge import Question, RecordOnly, WhatChanged
from opdiff.judge.question import is_torch
from opdiff.ops.plugin_source import plugin_digest
from opdiff.settings import FailOn, Mode, Settings


def question_of(settings: Settings) -> Question:
    baseline, tolerance = settings.baseline, settings.tolerance
    if settings.mode is Mode.JAX_ONLY:
        return RecordOnly()
    if baseline and is_torch(baseline.label) != is_torch(settings.subject.label):
        return Question(tolerance, subject_is_own_baseline=True)
    # TensorFlow runs JAX's program. Only a stored case says which framework a dump holds.
    if baseline or settings.mode is Mode.REPLAY:
        return WhatChanged(tolerance, subject_is_own_baseline=baseline == settings.subject)
    return Question(tolerance)


def requests_of(settings: Settings) -> dict[WorkerConfig, Request]:
    """The subject's worker is last. A baseline that cannot share its process records shards for it."""
    subject, baseline = settings.subject, settings.baseline
    model, original = [
        ModelSource.named(typed, key) if typed else None
        for key, typed in (("model", settings.model), ("baseline.model", settings.baseline_model))
    ]
    request = Request(question_of(settings), settings.seed, settings.dump, settings.limits, model, original)
    request = replace(request, wants_bits=bool(settings.model) and settings.fail_on is FailOn.BITS)
    if baseline and settings.mode is Mode.JAX_ONLY:
        return {WorkerConfig.of(settings, baseline): request}
    if (
        baseline is None
        or baseline.backend == subject.backend
        or (baseline.framework != "jax" and baseline.backend.resource == "CPU")
    ):
        return {WorkerConfig.of(settings, subject, baseline): request}
    recording = replace(request, question=RecordOnly(), keeps_arrays=True)
    return {WorkerConfig.of(settings, baseline): recording, WorkerConfig.of(settings, subject): request}


def provenance_of(
    settings: Settings,
    workers: Sequence[WorkerConfig],
    profiles: Mapping[WorkerConfig, Profile],
    stored: Mapping[str, Any],
) -> dict[str, Any]:
    """`stored` is the provenance of the dump that is replayed."""
    for profile in profiles.values() if settings.plugins else ():
        if profile.software["plugins"] != plugin_digest(settings.plugins):
            raise Refusal(
                f"node {profile.hardware['node']} has other contents of {', '.join(settings.plugins)} than "
                "this command, or of a module that it imports. Give every node the same files."
            )
    return {
        "opdiff": build(),
        "command": settings.command,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "mode": str(settings.mode),
        "seed": stored.get("seed", settings.seed),
        "tolerance": vars(settings.tolerance),
        "subject": profiles[workers[-1]].software,
        "baseline": profiles[workers[0]].software if settings.baseline else stored.get("subject", {}),
    }
