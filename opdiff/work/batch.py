"""One batch, from cases to a table of results and a shard."""

import os
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array
from opdiff.cases.inputs import families_of
from opdiff.cases.ranges import Range
from opdiff.errors import first_line
from opdiff.judge.verdict import Blame, Cause, Fault, Status, Verdict
from opdiff.ops.record import Op
from opdiff.report.schema import Row, to_bytes, to_table
from opdiff.store.record import Outcome, Record
from opdiff.store.writer import ShardWriter
from opdiff.work.exhaustive import RangeSweep
from opdiff.work.order import BASELINE, ENGINE, SUBJECT, Batch, Yield
from opdiff.work.rows import result_row
from opdiff.work.verdict import decide
from opdiff.work.watch import Watch, take_evidence
from opdiff.work.worker import worker_for

# `timeout` is for kernels. Making inputs and judging on MPFR may rightly take longer.
_ENGINE_TIMEOUT = 900.0


def run_batch(batch: Batch, stored: Sequence[Record], stem: Path, node: str, watched: bool) -> Yield:
    """`stored` holds the inputs and the baseline of each case, if they come from a dump."""
    with Watch(stem if watched else None) as watch:
        run = _BatchRun(batch, node, watch)
        records = {record.case: record for record in stored}
        run.compile_ahead(records)
        table = to_table([run.row(case, records.get(case)) for case in batch.cases])
        for runner in run.worker.runners:
            runner.forget_programs()
    shard = stem.with_suffix(".h5")
    run.shard.write(shard, asdict(run.worker.profile), to_bytes(table))
    return Yield(table, shard, take_evidence(stem).log)


def _why_not_comparable(op: Op | None, record: Record) -> str:
    """An edit to the catalogue must never look like a change in JAX."""
    case = record.case
    if op is None or case.variant not in [variant.name for variant in op.variants]:
        return f"this catalogue has no {case.op}/{case.variant}; name its plugin or upgrade opdiff"
    if op.revision != record.revision:
        return f"the dump holds revision {record.revision} of {op.name}, and this catalogue has {op.revision}"
    if (params := op.stored_params(case.variant)) != record.params:
        return f"the dump holds {op.name} with {record.params}, and this catalogue has {params}"
    return ""


def _holds_every_input(op: Op, case: Case) -> bool:
    """Not so where one operand is broadcast, or has too many values."""
    operands = op.operands_of(case)
    alike = len({(operand.dims, type(operand.source)) for operand in operands}) == 1
    return alike and all("exhaustive" in families_of([operand]) for operand in operands)


def _own_failure(status: Status, reason: str) -> Verdict:
    fault = Fault(Cause(status), Blame.UNKNOWN, detail=f"the op's record or opdiff itself: {reason}")
    return Verdict(status, (fault,))


class _BatchRun:
    def __init__(self, batch: Batch, node: str, watch: Watch) -> None:
        self._batch, self._post, self._watch = batch, batch.post, watch
        self.worker = worker_for(batch.post, node)
        self.shard = ShardWriter()

    def row(self, case: Case, stored: Record | None) -> Row:
        op, sites = self.worker.ops.get(case.op), self.worker.sites
        baseline_site = stored.site if stored else sites[1] if len(sites) == 2 else None
        if stored and (reason := _why_not_comparable(op, stored)):
            verdict = Verdict(Status.UNSUPPORTED, note=reason)
            self._keep(replace(stored, site=sites[0], outcome=Outcome(Status.UNSUPPORTED, reason=reason)))
            return result_row(case, stored.category, verdict, sites[0], baseline_site)
        assert op is not None
        peers = bool(baseline_site and baseline_site.is_jax)
        if isinstance(case, Range):
            verdict, profiles = self._sweep(op, case, peers)
            return {**result_row(case, op.category, verdict, sites[0], baseline_site), **profiles}
        row = result_row(case, op.category, self._verdict(op, case, stored, peers), sites[0], baseline_site)
        if row["coverage"] and case.inputs == "exhaustive" and _holds_every_input(op, case):
            row["coverage"] = "exhaustive"
        return row

    def compile_ahead(self, records: Mapping[Case, Record]) -> None:
        """On all cores, while this one process holds the device."""
        threads = self._post.runner.backend.compile_threads or len(os.sched_getaffinity(0))
        # Threads leave no evidence of which program killed the process, so a second attempt has none.
        if threads == 1 or self._batch.is_retry:
            return
        programs = {
            case.program: (op, case)
            for case in self._batch.cases
            if (op := self.worker.ops.get(case.op))
            and not isinstance(case, Range)
            and not (case in records and _why_not_comparable(op, records[case]))
        }
        with self._watch.running("", "", self._post.timeout * (1 + len(programs) / threads)):
            self.worker.runners[0].compile_ahead(list(programs.values()), threads)

    def _sweep(self, op: Op, case: Range, peers: bool) -> tuple[Verdict, Row]:
        def run(side: str, inputs: Sequence[Array]) -> Outcome:
            if casualty := self._batch.casualties.get((case.id, side)):
                return casualty
            self._watch.mark(case.id, side)
            outcome = self.worker.runners[side == BASELINE].run(op, case.whole, inputs)
            self._watch.mark(case.id, ENGINE)
            return outcome

        assert self._post.tolerance is not None
        if death := self._batch.casualties.get((case.id, ENGINE)):
            return _own_failure(death.status, death.reason), {}
        sides = (SUBJECT, BASELINE)[: len(self.worker.runners)]
        try:
            with self._watch.running(case.id, ENGINE, max(self._post.timeout, _ENGINE_TIMEOUT)):
                sweep = RangeSweep(
                    op, case, [partial(run, side) for side in sides], self._post.tolerance, peers
                )
                verdict = sweep.verdict()
        except MemoryError:
            raise
        except Exception as error:
            traceback.print_exc()
            return _own_failure(Status.ERROR, first_line(error)), {}
        profiles = zip(sides, sweep.profiles, strict=False) if "all_close" in verdict.figures else ()
        return verdict, {f"{side}_profile": profile.as_cell() for side, profile in profiles}

    def _verdict(self, op: Op, case: Case, stored: Record | None, peers: bool) -> Verdict:
        inputs: tuple[Array, ...] = ()
        subject = None
        try:
            if death := self._batch.casualties.get((case.id, ENGINE)):
                verdict = _own_failure(death.status, death.reason)
            else:
                with self._watch.running(case.id, ENGINE, _ENGINE_TIMEOUT):
                    inputs = stored.inputs if stored and stored.inputs else op.inputs(case, self._post.seed)
                subject = self._run(SUBJECT, op, case, inputs)
                baseline = stored.outcome if stored else None
                if self._post.baseline and subject.status is not Status.UNSUPPORTED:
                    baseline = self._run(BASELINE, op, case, inputs)
                with self._watch.running(case.id, ENGINE, _ENGINE_TIMEOUT):
                    verdict = decide(op, case, inputs, subject, baseline, self._post.tolerance, peers)
        except MemoryError:
            raise
        except Exception as error:
            traceback.print_exc()
            verdict = _own_failure(Status.ERROR, first_line(error))
        subject = subject or Outcome(verdict.status, reason=verdict.faults[0].detail)
        params = op.stored_params(case.variant)
        self._keep(Record(case, op.category, params, op.revision, self.worker.sites[0], inputs, subject))
        return verdict

    def _run(self, side: str, op: Op, case: Case, inputs: Sequence[Array]) -> Outcome:
        if casualty := self._batch.casualties.get((case.id, side)):
            return casualty
        with self._watch.running(case.id, side, self._post.timeout):
            return self.worker.runners[side == BASELINE].run(op, case, inputs)

    def _keep(self, record: Record) -> None:
        if self._post.keeps_arrays:
            self.shard.add(record)
