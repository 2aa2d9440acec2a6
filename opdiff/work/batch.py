"""One batch, from cases to a table of results and a shard."""

import os
import traceback
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from opdiff.cases.case import Case
from opdiff.cases.dtypes import Array
from opdiff.cases.inputs import families_of
from opdiff.cases.ranges import Range
from opdiff.errors import first_line
from opdiff.judge.verdict import Status, Verdict
from opdiff.ops.jax_op_diff import UNDESCRIBED
from opdiff.ops.record import Op
from opdiff.ops.transforms.transformed import op_of
from opdiff.report.schema import Row, to_bytes, to_table
from opdiff.store.excerpt import Excerpt
from opdiff.store.record import NOWHERE, Outcome, Record
from opdiff.store.writer import ShardWriter
from opdiff.work.bench import Bench, Contender
from opdiff.work.equations import StoredEquation
from opdiff.work.exhaustive import judge_range
from opdiff.work.order import ENGINE, Batch, Yield
from opdiff.work.rows import result_row
from opdiff.work.verdict import Judge, decide, judge_case, own_failure
from opdiff.work.watch import Watch, take_evidence


def run_batch(batch: Batch, stored: Excerpt, stem: Path, node: str, watched: bool) -> Yield:
    """`stored` holds the inputs and the baseline of each case, if they come from a dump."""
    records = {record.case: record for record in stored.records()}
    with ShardWriter(stem.parent) as writer:
        with Watch(stem if watched else None) as watch:
            bench = Bench(batch, node, watch, writer)
            run = _BatchRun(bench)
            if batch.errand is None:
                run.compile_ahead(records)
            work = run.row if batch.errand is None else partial(batch.errand, bench)
            answers = [work(case, records.get(case)) for case in batch.cases]
            bench.worker.forget_programs()
        table, shard = to_table([] if batch.errand else answers), None
        if writer or not batch.errand:
            writer.write(shard := stem.with_suffix(".h5"), asdict(bench.worker.profile), to_bytes(table))
    return Yield(table, shard, take_evidence(stem).log, answers if batch.errand else ())


def _why_not_comparable(op: Op | None, record: Record) -> str:
    """An edit to the catalogue must never look like a change in JAX."""
    case = record.case
    if record.revision == UNDESCRIBED:
        return f"jax-op-diff ran {case.op} through a wrapper that its dump does not describe"
    if op is None or case.variant not in [variant.name for variant in op.variants]:
        return f"this catalogue has no {case.id}; name its plugin or upgrade opdiff"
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


class _BatchRun:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._batch, self._post, self._watch = bench, bench.batch, bench.post, bench.watch
        self.worker = bench.worker

    def row(self, case: Case, stored: Record | None) -> Row:
        equation = StoredEquation(stored) if stored and stored.equation else None
        op, site = equation.op if equation else op_of(self.worker.ops, case), self.worker.sites[0]
        if stored and not equation and (reason := _why_not_comparable(op, stored)):
            verdict = Verdict(Status.UNSUPPORTED, note=reason)
            self._keep(replace(stored, site=site, outcome=Outcome(Status.UNSUPPORTED, reason=reason)))
            return result_row(case, stored.category, verdict, site, stored.site)
        assert op is not None
        live = self._bench.live_baseline(op, case, stored)
        baseline_site = live.site if live else stored.site if stored else None
        peers = bool(baseline_site and baseline_site.is_jax)
        if isinstance(case, Range):
            verdict, profiles = judge_range(self._bench, op, case, live, peers)
            return {**result_row(case, op.category, verdict, site, baseline_site), **profiles}
        judge_, tolerance = None, self._post.tolerance
        if tolerance:
            judge_ = partial(
                equation.judge if equation else partial(judge_case, op, case),
                tolerance=tolerance,
                peers=peers,
            )
        verdict = self._verdict(op, case, stored, live, judge_)
        if equation:
            verdict = equation.with_captured(verdict, judged=tolerance is not None)
        row = result_row(case, op.category, verdict, site, baseline_site)
        if row["coverage"] and case.inputs == "exhaustive" and _holds_every_input(op, case):
            row["coverage"] = "exhaustive"
        return {**row, **equation.cells(verdict)} if equation else row

    def compile_ahead(self, records: Mapping[Case, Record]) -> None:
        """On all cores, while this one process holds the device."""
        threads = self._post.runner.backend.compile_threads or len(os.sched_getaffinity(0))
        # Threads leave no evidence of which program killed the process, so a second attempt has none.
        if threads == 1 or self._batch.is_retry:
            return
        programs = {
            case.program: (op, case)
            for case in self._batch.cases
            if (op := op_of(self.worker.ops, case))
            and not (case in records and records[case].equation)
            and not isinstance(case, Range)
            and not (case in records and _why_not_comparable(op, records[case]))
        }
        with self._watch.running("", "", self._post.timeout * (1 + len(programs) / threads)):
            self.worker.runners[0].compile_ahead(list(programs.values()), threads)

    def _verdict(
        self, op: Op, case: Case, stored: Record | None, live: Contender | None, judge_: Judge | None
    ) -> Verdict:
        bench = self._bench
        inputs: tuple[Array, ...] = ()
        subject = None
        try:
            if death := self._batch.casualties.get((case.id, ENGINE)):
                verdict = own_failure(death.status, death.reason)
            else:
                with bench.engine(case):
                    inputs = bench.inputs(op, case, stored)
                subject = bench.run(case, bench.subject(op, case), inputs)
                baseline = stored.outcome if stored and stored.site != NOWHERE and not live else None
                if live and subject.status is not Status.UNSUPPORTED:
                    baseline = bench.run(case, live, inputs)
                with bench.engine(case):
                    verdict = decide(op, case, inputs, subject, baseline, judge_)
                if "all_close" in verdict.figures:
                    verdict = verdict.with_faults(
                        bench.instabilities(op, case, inputs, subject, live, baseline)
                    )
                    verdict = replace(verdict, note=verdict.note or (live.note if live else ""))
        except MemoryError:
            raise
        except Exception as error:
            traceback.print_exc()
            verdict = own_failure(Status.ERROR, first_line(error))
        subject = subject or Outcome(verdict.status, reason=verdict.faults[0].detail)
        params = op.stored_params(case.variant)
        site, equation = self.worker.sites[0], stored.equation if stored else None
        self._keep(Record(case, op.category, params, op.revision, site, inputs, subject, equation))
        return verdict

    def _keep(self, record: Record) -> None:
        if self._post.keeps_arrays:
            self._bench.shard.add(record)
