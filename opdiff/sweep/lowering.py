"""`mode=lowering`: each case's StableHLO, against what other hosts and JAX versions made of it."""

import difflib
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from opdiff.cases.case import Case
from opdiff.cluster.crew import Hire
from opdiff.judge.verdict import Blame, Cause, Fault, Status, Verdict
from opdiff.names import file_name
from opdiff.ops.catalogue import catalogue
from opdiff.report import stablehlo
from opdiff.report.console import Terminal
from opdiff.report.known import Known
from opdiff.report.review import Review, review
from opdiff.report.schema import Row, to_table
from opdiff.sweep.errands import evidence_folder, run_errand
from opdiff.sweep.jobs import Job
from opdiff.sweep.posts import provenance_of, subject_post
from opdiff.sweep.shelf import Lowering, lowered_elsewhere, shelve
from opdiff.sweep.skips import skipped_rows
from opdiff.sweep.workload import Workload
from opdiff.work.lowering import TPU_COMPILER, Lower, Lowered
from opdiff.work.rows import result_row

_LONGEST_LINE = 200


class LoweringRun:
    """It keeps no journal, since the files are its results and lowering again takes seconds."""

    def __init__(self, job: Job, workload: Workload, known: Sequence[Known], terminal: Terminal) -> None:
        self._job, self._workload, self._known, self._terminal = job, workload, known, terminal
        self._settings, self._ops = job.settings, catalogue(job.settings.plugins)
        self.products = [f"lowerings: {job.settings.lowering.folder}"]
        self._diffs: dict[str, str] = {}

    def forget_progress(self) -> None:
        pass

    def run(self, hire: Hire) -> Review:
        settings, lowering = self._settings, self._settings.lowering
        # The baseline goes first, so that the subject finds its files.
        specs = filter(None, [settings.baseline, settings.subject])
        posts = [replace(subject_post(settings), runner=spec, baseline=None) for spec in specs]
        with (
            tempfile.TemporaryDirectory(prefix="opdiff-") as inbox,
            closing(hire(posts, Path(inbox))) as crew,
        ):
            profiles = crew.start()
            provenance = provenance_of(settings, posts, profiles, {})
            rows = skipped_rows(settings, self._workload, self._known, provenance)
            skipped = {row["case_id"] for row in rows}
            cases = [case for case in self._workload.cases if case.id not in skipped]
            errand = Lower(lowering.targets, lowering.tpu)
            with self._terminal.progress(
                self._job.label or settings.mode, 0, len(cases) * len(posts)
            ) as advance:
                for post in posts:
                    for case, lowered in run_errand(crew, post, errand, cases, self._workload):
                        rows.append(self._row(case, lowered, profiles[post].software["jax"]))
                        advance(1)
        order = {case.id: at for at, case in enumerate(self._workload.cases)}
        result = review(
            self._job.label,
            to_table(sorted(rows, key=lambda row: order[row["case_id"]])),
            self._known,
            provenance,
        )
        for finding in result.findings:
            if diff := self._diffs.get(finding.row["case_id"]):
                finding.cells["evidence"] = evidence_folder(self._job, finding.row["case_id"])
                result.files[f"{finding.cells['evidence']}/lowering.diff"] = diff
        return result

    def _row(self, case: Case, lowered: Lowered, version: str) -> Row:
        op = self._ops[case.op]
        meaning = f"revision {op.revision}, {op.stored_params(case.variant)}"
        folder = self._settings.lowering.folder / file_name(case.id)
        faults, compared = list(_failures(lowered)), False
        for target, text in lowered.texts.items():
            ours = Lowering(lowered.host, version, meaning, stablehlo.without_locations(text))
            others = shelve(folder, target, ours)
            compared |= bool(others)
            faults += filter(None, (self._difference(case, target, ours, *other) for other in others.items()))
        refusals = {
            name: one.reason for name, one in lowered.failures.items() if one.status is Status.UNSUPPORTED
        }
        for target in refusals:
            if other := lowered_elsewhere(folder, target, Lowering(lowered.host, version, meaning, "")):
                detail = f"for {target} with JAX {version}, against {other.host} with JAX {other.jax}"
                faults.append(
                    Fault(
                        Cause.VALUE,
                        Blame.UNKNOWN,
                        subject_value="refused",
                        baseline_value="lowered",
                        detail=detail,
                    )
                )
        if faults:
            status = Status.DIFF if faults[0].cause is Cause.VALUE else Status(faults[0].cause)
        elif not lowered.texts or TPU_COMPILER in refusals:
            status = Status.UNSUPPORTED
        else:
            status = Status.EXACT if compared else Status.RECORDED
        notes = [f"refused by {name}: {reason}" for name, reason in refusals.items()]
        figures: Row = {"all_close": not faults} if compared else {}
        row = result_row(
            case, op.category, Verdict(status, tuple(faults), figures, "; ".join(notes)), lowered.site, None
        )
        return {**row, **self._remarks(list(lowered.texts.values()))}

    def _remarks(self, texts: Sequence[str]) -> Row:
        if not texts:
            return {}
        constant, lost = max(map(stablehlo.largest_constant, texts)), Counter[str]()
        for text in texts:
            lost |= stablehlo.without_source(text)
        remarks = [f"embeds a constant of {constant} bytes"] * (
            constant >= self._settings.lowering.constant_bytes
        )
        remarks += [f"no source line for {', '.join(sorted(lost))}"] * bool(lost)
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
        return Fault(
            Cause.VALUE,
            Blame.UNKNOWN,
            elements=len(added) + len(removed),
            subject_value=(added or ["nothing"])[0][:_LONGEST_LINE],
            baseline_value=(removed or ["nothing"])[0][:_LONGEST_LINE],
            detail=f"{sides[1]}, against {other.host} with JAX {other.jax}",
        )


def _failures(lowered: Lowered) -> Iterator[Fault]:
    for name, outcome in lowered.failures.items():
        if outcome.status is not Status.UNSUPPORTED:
            yield Fault(Cause(outcome.status), Blame.SUBJECT, detail=f"{name}: {outcome.reason}")
