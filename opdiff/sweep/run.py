"""One job, from its workload to its results and dump."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.cases.case import Case
from opdiff.cases.ranges import Range
from opdiff.cluster.crew import Assignment, Crew, Hire
from opdiff.errors import Refusal, Unfinished
from opdiff.identity import digest_of
from opdiff.report.console import Terminal
from opdiff.report.known import Known
from opdiff.report.review import Review, review
from opdiff.report.schema import Row, to_table
from opdiff.store.excerpt import Excerpt
from opdiff.store.merge import install, merge
from opdiff.store.reader import DUMP_NAME
from opdiff.sweep.batches import cut
from opdiff.sweep.investigation import investigate
from opdiff.sweep.jobs import Job
from opdiff.sweep.journal import Journal, fingerprint
from opdiff.sweep.posts import posts_for, provenance_of
from opdiff.sweep.ranges import fold_ranges
from opdiff.sweep.skips import skipped_rows
from opdiff.sweep.workload import Workload
from opdiff.work.order import Batch


class JobRun:
    def __init__(self, job: Job, workload: Workload, known: Sequence[Known], terminal: Terminal) -> None:
        self._job, self._workload, self._known, self._terminal = job, workload, known, terminal
        self._settings = job.settings
        self._posts = posts_for(job.settings)
        if len(self._posts) > 1 and isinstance(workload.cases[-1], Range):
            raise Refusal(
                "an exhaustive float32 sweep stores no arrays, so both sides must run in one worker. "
                "Use mode=accuracy on each backend."
            )
        self._position = {case.id: at for at, case in enumerate(workload.cases)}
        # Ranges come last, and store nothing. A dump without cases would only displace one that has some.
        self._writes_dump = job.settings.dump and not isinstance(workload.cases[0], Range)
        self.products = [f"dump: {job.dump_dir / DUMP_NAME}"] * self._writes_dump
        plugins = [Path(file) for name in job.settings.plugins if (file := sys.modules[name].__file__)]
        self.journal = Journal(
            job.workplace,
            fingerprint(
                [replace(post, cache_dir=None, cache_bytes=0) for post in self._posts],
                list(self._position),
                [workload.dump.digest(name) for name in ("index", "blobs")] if workload.dump else None,
                digest_of(plugins),
            ),
        )

    def run(self, hire: Hire) -> Review:
        self.journal.open_inbox()
        try:
            with closing(hire(self._posts, self.journal.inbox)) as crew:
                provenance = self._start(crew)
                skipped = skipped_rows(self._settings, self._workload, self._known, provenance)
                planned = self._position.keys() - {row["case_id"] for row in skipped}
                done = self.journal.resume(
                    [provenance[key] for key in ("opdiff", "subject", "baseline")], planned
                )
                if done:
                    self._terminal.notice(f"going on from {len(done)} finished cases")
                cases = [case for case in self._workload.cases if case.id in planned and case.id not in done]
                label = self._job.label or self._settings.mode
                with self._terminal.progress(label, len(done), len(planned)) as advance:
                    self._work(crew, cases, advance)
                provenance["machines"] = {
                    one["node"]: f"{one['device']}; {one['cpu']}" for one in self.journal.machines
                }
                if self._writes_dump and not self.journal.merged:
                    merge(sorted(self.journal.shards), self.journal.inbox / "merged.h5", provenance)
                    install(self.journal.inbox / "merged.h5", self._job.dump_dir)
                    self.journal.mark_merged()
                table = fold_ranges(self._in_plan_order(skipped))
                result = review(self._job.label, table, self._known, provenance)
                try:
                    investigate(self._job, self._workload, result, crew, self._posts[-1])
                except Unfinished as problem:
                    self._terminal.notice(f"the findings have no scripts or evidence: {problem}")
        finally:
            self.journal.close_inbox()
        return result

    def forget_progress(self) -> None:
        self.journal.discard()

    def _start(self, crew: Crew) -> dict[str, Any]:
        stored = self._workload.dump.provenance if self._workload.dump else {}
        provenance = provenance_of(self._settings, self._posts, crew.start(), stored)
        for post in self._posts:
            if (backend := post.runner.backend).platform != backend.name:
                self._terminal.notice(
                    f"{backend.resource} is reserved, but the numbers come from {post.runner.label}"
                )
        return provenance

    def _work(self, crew: Crew, cases: Sequence[Case], advance: Callable[[int], None]) -> None:
        first, last = self._posts[0], self._posts[-1]
        unfinished = 0
        for batch_cases in cut(cases, max(map(crew.size, self._posts)), self._workload.size_of):
            crew.assign(Assignment(Batch(first, batch_cases), self._workload.excerpt(batch_cases)))
            unfinished += 1
        baselines: dict[Case, Path] = {}
        while unfinished:
            batch, result = crew.collect()
            assert result.shard is not None
            if batch.post != last:
                baselines[batch.cases[0]] = result.shard
                crew.assign(Assignment(Batch(last, batch.cases), Excerpt.of_shard(result.shard)))
                continue
            self.journal.keep(result.shard, result.table, self._position[batch.cases[0].id])
            if batch.cases[0] in baselines:
                baselines.pop(batch.cases[0]).unlink()
            unfinished -= 1
            advance(len(batch.cases))

    def _in_plan_order(self, skipped: Sequence[Row]) -> pa.Table:
        table = pa.concat_tables([*self.journal.tables, to_table(skipped)])
        self.journal.tables.clear()
        return table.take(pc.index_in(pa.array(list(self._position)), table["case_id"].combine_chunks()))
