"""One job, from its workload to its results and dump."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opdiff.cases import Case
from opdiff.engine.cluster.pool import OpenPool, Pool
from opdiff.engine.investigate.findings import investigate
from opdiff.engine.kinds.task import JudgeTask
from opdiff.engine.plan.jobs import Job
from opdiff.engine.plan.skips import skipped_rows
from opdiff.engine.plan.unmet import named_ops, unmet_rows
from opdiff.engine.plan.workers import provenance_of, requests_of
from opdiff.engine.plan.workload import FINDING_TYPES, Workload
from opdiff.engine.sweep.journal import Journal, fingerprint
from opdiff.errors import Refusal, Unfinished
from opdiff.report.known import Known
from opdiff.report.review import Review, review
from opdiff.report.schema import Row, to_table
from opdiff.store import Excerpt
from opdiff.store.merge import install, merge
from opdiff.store.reader import DUMP_NAME
from opdiff.terminal import Terminal


class JobRun:
    def __init__(
        self, job: Job, workload: Workload, known: Sequence[Known], terminal: Terminal, capturing: Pool | None
    ) -> None:
        """`capturing` is the pool of a capture that has judged its cases already. The job goes on in it."""
        self._job, self._workload, self._known, self._terminal = job, workload, known, terminal
        self._settings, self._capturing = job.settings, capturing
        self._requests = requests_of(job.settings)
        if capturing or len(workload.kinds) == 1:  # Further workers would only take time and memory.
            self._requests = {
                replace(one, most_workers=1): request for one, request in self._requests.items()
            }
        self._workers = list(self._requests)
        if len(self._workers) > 1 and not all(kind.stores_arrays for kind in workload.kinds.values()):
            raise Refusal(
                "an exhaustive float32 sweep stores no arrays, so both sides must run in one worker. "
                "Use mode=accuracy on each backend."
            )
        self._position = {case.id: at for at, case in enumerate(workload.kinds)}
        self.journal = Journal(
            job.shard_dir,
            fingerprint(
                [replace(worker, cache_dir=None, cache_bytes=0) for worker in self._workers],
                list(self._requests.values()),
                job.settings.timeout,
                list(self._position),
                [workload.dump.digest(name) for name in ("index", "blobs")] if workload.dump else None,
            ),
        )

    def run(self, open_pool: OpenPool) -> Review:
        if not all(kind.is_resumable for kind in self._workload.kinds.values()):
            self.journal.discard()
        self.journal.open_inbox()
        try:
            with (
                nullcontext(self._capturing)
                if self._capturing
                else open_pool(self._workers, self.journal.inbox) as pool
            ):
                provenance = self._start(pool)
                skipped = skipped_rows(self._settings, self._workload, self._known, provenance)
                planned = self._position.keys() - {row["case_id"] for row in skipped}
                done = self.journal.resume(
                    [provenance[key] for key in ("opdiff", "subject", "baseline")], planned
                )
                if done:
                    self._terminal.notice(f"going on from {len(done)} finished cases")
                cases = [case for case in self._workload.kinds if case.id in planned and case.id not in done]
                label = self._job.label or self._settings.mode
                with self._terminal.progress(label, len(done), len(planned)) as advance:
                    if self._capturing:
                        self._adopt_captured(cases)
                        advance(len(cases))
                    else:
                        self._work(pool, cases, advance)
                provenance["machines"] = {
                    one["node"]: f"{one['device']}; {one['cpu']}" for one in self.journal.machines
                }
                dump = self._merged(planned, provenance)
                table = self._workload.finish(self._in_plan_order(skipped))
                table = pa.concat_tables([table, to_table(unmet_rows(self._job, self._workload))])
                provenance |= {"named_ops": names} if (names := named_ops(self._job)) else {}
                result = review(self._job.label, table, self._known, provenance, FINDING_TYPES)
                result.products.extend([f"dump: {dump}"] if dump else [])
                try:
                    investigate(
                        result, self._workload, self._settings, pool, *list(self._requests.items())[-1]
                    )
                except Unfinished as problem:
                    self._terminal.notice(f"the findings have no scripts or evidence: {problem}")
        finally:
            self.journal.close_inbox()
        return result

    def _start(self, pool: Pool) -> dict[str, Any]:
        provenance = provenance_of(self._settings, self._workers, pool.start(), self._workload.recorded)
        for worker in self._workers:
            if (backend := worker.runner.backend).platform != backend.resource.lower():
                self._terminal.notice(
                    f"{backend.resource} is reserved, but the numbers come from {worker.runner.label}"
                )
        return provenance

    def _work(self, pool: Pool, cases: Sequence[Case], advance: Callable[[int], None]) -> None:
        first, last = self._workers[0], self._workers[-1]
        unfinished = 0
        for kind, some in self._workload.batches(cases, max(map(pool.size, self._workers))):
            stored = self._workload.excerpt(some)
            pool.submit(JudgeTask(first, self._settings.timeout, some, stored, kind, self._requests[first]))
            unfinished += 1
        baselines: dict[Case, Path] = {}
        while unfinished:
            task, result = pool.collect()
            assert isinstance(task, JudgeTask) and result.shard is not None
            if task.worker != last:
                baselines[task.cases[0]] = result.shard
                pool.submit(
                    replace(
                        task, worker=last, stored=Excerpt.of_shard(result.shard), request=self._requests[last]
                    )
                )
                continue
            self.journal.keep(result.shard, result.table, result.hardware, self._position[task.cases[0].id])
            if task.cases[0] in baselines:
                baselines.pop(task.cases[0]).unlink()
            unfinished -= 1
            advance(len(task.cases))

    def _adopt_captured(self, cases: Sequence[Case]) -> None:
        captured, dump = self._workload.captured, self._workload.dump
        assert dump and captured and captured.rows is not None
        ids = pa.array([case.id for case in cases], pa.string())
        rows = captured.rows.filter(pc.is_in(captured.rows["case_id"], ids))
        self.journal.adopt(captured.dump, rows, dump.provenance["hardware"])

    def _merged(self, planned: Collection[str], provenance: dict[str, Any]) -> Path | None:
        """The job's dump. None is written without cases, since it would only displace one that has some."""
        has_cases = any(
            kind.stores_arrays and case.id in planned for case, kind in self._workload.kinds.items()
        )
        if not (self._settings.dump and has_cases):
            return None
        if not self.journal.is_merged(dump := self._job.dump_dir / DUMP_NAME):
            merge(sorted(self.journal.shards), self.journal.inbox / "merged.h5", provenance, planned)
            install(self.journal.inbox / "merged.h5", self._job.dump_dir)
            self.journal.mark_merged(dump)
        return dump

    def _in_plan_order(self, skipped: Sequence[Row]) -> pa.Table:
        table = pa.concat_tables([*self.journal.tables, to_table(skipped)])
        self.journal.tables.clear()
        return table.take(pc.index_in(pa.array(list(self._position)), table["case_id"].combine_chunks()))
