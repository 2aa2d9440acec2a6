"""Work on cases that gives an answer for each, and neither rows nor a shard."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opdiff.cases.case import Case
from opdiff.cluster.crew import Assignment, Crew
from opdiff.names import file_name
from opdiff.report.files import EVIDENCE
from opdiff.sweep.batches import cut
from opdiff.sweep.jobs import Job
from opdiff.sweep.workload import Workload
from opdiff.work.order import Batch, Post


def run_errand(
    crew: Crew, post: Post, errand: Callable[..., Any], cases: Sequence[Case], workload: Workload
) -> Iterator[tuple[Case, Any]]:
    batches = list(cut(cases, crew.size(post), workload.size_of))
    for some in batches:
        crew.assign(Assignment(Batch(post, some, errand=errand), workload.excerpt(some)))
    for _ in batches:
        batch, result = crew.collect()
        yield from zip(batch.cases, result.answers, strict=True)


def evidence_folder(job: Job, case_id: str) -> str:
    """Relative to the report folder."""
    return f"{EVIDENCE}/{file_name(f'{job.label}/{case_id}' if job.label else case_id)}"
