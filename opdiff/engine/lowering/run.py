"""`mode=lowering`: each case's StableHLO, against what other hosts and JAX versions made of it."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from opdiff.cases import Case
from opdiff.engine.cluster.pool import OpenPool
from opdiff.engine.lowering import stablehlo
from opdiff.engine.lowering.compilers import compilers_of
from opdiff.engine.lowering.store import Lowering, lowered_elsewhere, store
from opdiff.engine.lowering.task import Lowered, LowerTask, failures_of, refusals_of, texts_of
from opdiff.engine.plan.jobs import Job
from opdiff.engine.plan.skips import skipped_rows
from opdiff.engine.plan.unmet import unmet_rows
from opdiff.engine.plan.workers import provenance_of
from opdiff.engine.plan.workload import Workload
from opdiff.engine.worker.config import WorkerConfig
from opdiff.judge import Blame, Cause, Fault, Status, Verdict
from opdiff.names import file_name
from opdiff.ops.catalogue import catalogue
from opdiff.report.files import evidence_folder
from opdiff.report.known import Known
from opdiff.report.review import Review, review
from opdiff.report.rows import result_row
from opdiff.report.schema import Row, to_table
from opdiff.scratch import scratch_folder
from opdiff.store import Excerpt, Site
from opdiff.terminal import Terminal

_LONGEST_LINE = 200


class LoweringRun:
    """It keeps no journal, since the files are its results and lowering again takes seconds."""

    def __init__(self, job: Job, workload: Workload, known: Sequence[Known], terminal: Terminal) -> None:
        self._job, self._workload, self._known, self._terminal = job, workload, known, terminal
        self._settings, self._ops = job.settings, catalogue(job.settings.plugins)
        self._diffs: dict[str, str] = {}

    def run(self, open_pool: OpenPool) -> Review:
        settings, lowering, workload = self._settings, self._settings.lowering, self._workload
        compilers = compilers_of(lowering)
        # The baseline goes first, so that the subject finds its files.
        workers = [WorkerConfig.of(settings, spec) for spec in (settings.baseline, settings.subject) if spec]
        with scratch_folder() as inbox, open_pool(workers, inbox) as pool:
            profiles = pool.start()
            provenance = provenance_of(settings, workers, profiles, {})
            rows = skipped_rows(settings, workload, self._known, provenance)
            skipped = {row["case_id"] for row in rows}
            cases = [case for case in workload.kinds if case.id not in skipped]
            with self._terminal.progress(
                self._job.label or settings.mode, 0, len(cases) * len(workers)
            ) as advance:
                for worker in workers:
                    tasks = [
                        LowerTask(worker, settings.timeout, some, Excerpt(), lowering.targets, compilers)
                        for _, some in workload.batches(cases, pool.size(worker))
                    ]
                    for answer in pool.run(tasks):
                        rows += [self._row(*one, profiles[worker].software["jax"]) for one in answer.items()]
                        advance(len(answer))
        order = {case.id: at for at, case in enumerate(workload.kinds)}
        rows.sort(key=lambda row: order[row["case_id"]])
        table = to_table([*rows, *unmet_rows(self._job, workload)])
        result = review(self._job.label, table, self._known, provenance)
        result.products.append(f"lowerings: {lowering.dir}")
        for finding in result.findings:
            if diff := self._diffs.get(finding.row["case_id"]):
                finding.cells["evidence"] = evidence_folder(result.job, finding.row["case_id"])
                result.files[f"{finding.cells['evidence']}/lowering.diff"] = diff
        return result

    def _row(self, case: Case, lowered: Lowered, version: str) -> Row:
        op, host, steps = self._ops[case.op], lowered["host"], lowered["steps"]
        meaning = f"revision {op.revision}, {op.stored_params(case.variant)}"
        folder = self._settings.lowering.dir / file_name(case.id)
        targets = [one for one in steps if one["name"] in self._settings.lowering.targets]
        compiled = [one for one in steps if one not in targets]
        texts, refusals = (texts_of(targets, status) for status in (Status.RECORDED, Status.UNSUPPORTED))
        faults, compared = failures_of(steps), False
        for target, text in texts.items():
            ours = Lowering(host, version, meaning, stablehlo.without_locations(text))
            others = store(folder, target, ours)
            compared |= bool(others)
            faults += filter(None, (self._difference(case, target, ours, *other) for other in others.items()))
        for target in refusals:
            ours = Lowering(host, version, meaning, "")
            if other := lowered_elsewhere(folder, target, ours):
                faults.append(_fault("lowered elsewhere", target, ours, other, ("refused", "lowered")))
        if faults:
            status = Status.DIFF if faults[0].cause is Cause.VALUE else Status(faults[0].cause)
        elif not texts or texts_of(compiled, Status.UNSUPPORTED):
            status = Status.UNSUPPORTED
        else:
            status = Status.EXACT if compared else Status.RECORDED
        figures: Row = {"all_close": not faults} if compared else {}
        row = result_row(
            case,
            op.category,
            Verdict(status, tuple(faults), figures, refusals_of(steps)),
            Site(**lowered["site"]),
            None,
        )
        return {**row, **self._remarks(list(texts.values()), texts_of(compiled, Status.RECORDED).values())}

    def _remarks(self, texts: Sequence[str], from_compilers: Iterable[str]) -> Row:
        if not texts:
            return {}
        constant, lost = max(map(stablehlo.largest_constant, texts)), Counter[str]()
        for text in texts:
            lost |= stablehlo.without_source(text)
        remarks = [f"no source line for {', '.join(sorted(lost))}"] if lost else []
        if constant >= self._settings.lowering.constant_bytes:
            remarks.insert(0, f"captures a constant of {constant} bytes")
        remarks += filter(None, from_compilers)
        return {"constant_bytes": constant, "ops_without_source": lost.total(), "remarks": "; ".join(remarks)}

    def _difference(
        self, case: Case, target: str, ours: Lowering, name: str, other: Lowering
    ) -> Fault | None:
        sides = [f"for {target} on {one.host} with JAX {one.jax}" for one in (other, ours)]
        before, after = (stablehlo.canonical(one.text) for one in (other, ours))
        diff = list(difflib.unified_diff(before, after, f"{sides[0]} ({name})", sides[1], lineterm=""))
        if not diff:
            return None
        self._diffs[case.id] = self._diffs.get(case.id, "") + "\n".join([*diff, ""])
        added, removed = ([line[1:].strip() for line in diff[2:] if line[0] == sign] for sign in "+-")
        lines = [(changed or ["nothing"])[0][:_LONGEST_LINE] for changed in (added, removed)]
        return replace(_fault("lowered otherwise", target, ours, other, lines), elements=len(added + removed))


def _fault(reason: str, target: str, ours: Lowering, other: Lowering, lines: Sequence[str]) -> Fault:
    facts = {"target": target, "host": ours.host, "jax": ours.jax}
    facts |= {"other_host": other.host, "other_jax": other.jax}
    fault = Fault(Cause.VALUE, Blame.UNKNOWN, reason=reason, facts=facts)
    return replace(fault, subject_value=(lines[0],), baseline_value=(lines[1],))
