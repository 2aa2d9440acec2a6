"""A model's cases, which a worker captures before the sweep can be planned."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from opdiff.cases.case import WHOLE_MODEL, Case
from opdiff.cluster.crew import Assignment, Hire
from opdiff.model.source import ModelSource
from opdiff.sweep.jobs import Job
from opdiff.sweep.posts import subject_post
from opdiff.work.capture import CaptureModel
from opdiff.work.order import Batch


@contextmanager
def captured(job: Job, source: ModelSource, hire: Hire) -> Iterator[Path]:
    """A dump with inputs and programs, and no outputs. Its worker ends, which frees the model's memory."""
    settings = job.settings
    post = replace(subject_post(settings), baseline=None, most_workers=1)
    errand = CaptureModel(source, settings.tolerance, settings.limits)
    with tempfile.TemporaryDirectory(prefix=".capture-", dir=job.workplace) as inbox:
        with closing(hire([post], Path(inbox))) as crew:
            crew.start()
            crew.assign(
                Assignment(
                    Batch(post, (Case(WHOLE_MODEL, "default", "bool", "scalar", "all"),), errand=errand)
                )
            )
            _, result = crew.collect()
        if refusal := result.answers[0]:
            raise refusal
        assert result.shard is not None
        yield result.shard
