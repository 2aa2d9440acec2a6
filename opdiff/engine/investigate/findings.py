"""The driver's part: a task for the cases of each finding, and its answers in the report."""

from collections import defaultdict

from opdiff.engine.cluster.pool import Pool
from opdiff.engine.investigate.task import Brief, InvestigateTask, Investigation
from opdiff.engine.kinds.kind import Request
from opdiff.engine.kinds.program_case import ProgramCase
from opdiff.engine.plan.workload import Workload
from opdiff.engine.worker.config import WorkerConfig
from opdiff.names import file_name
from opdiff.report.files import REPRO, evidence_folder
from opdiff.report.findings import Finding
from opdiff.report.review import Review
from opdiff.settings import Settings

# The cost is estimated and never timed, so that a busy machine writes the same report as an idle one.
_SECONDS_PER_FINDING = 0.2
_BYTES_PER_SECOND = 20e6


def investigate(
    review: Review, workload: Workload, settings: Settings, pool: Pool, worker: WorkerConfig, request: Request
) -> None:
    """Adds its results to the findings and files of `review`."""
    wanted = {finding.row["case_id"] for finding in review.findings}
    cases = {
        kind.row_id(case): case
        for case, kind in workload.kinds.items()
        if issubclass(kind, ProgramCase) and kind.row_id(case) in wanted
    }
    findings = [finding for finding in review.findings if finding.row["case_id"] in cases]
    briefs, seconds_left = defaultdict(list), settings.investigate
    for finding in findings:
        case = cases[finding.row["case_id"]]
        claim = f"{finding.row['op_name']} in {finding.row['dtype']}: {finding.culprit}, {finding.summary}."
        briefs[case.id].append(
            Brief(finding.key, finding.fault, claim, finding.known is not None, seconds_left > 0)
        )
        seconds_left -= _SECONDS_PER_FINDING + workload.size_of(case) / _BYTES_PER_SECOND
    writes_scripts = settings.investigate > 0
    tasks = [
        InvestigateTask(
            worker, settings.timeout, some, workload.excerpt(some), kind, request, briefs, writes_scripts
        )
        for kind, some in workload.batches(list(cases.values()), pool.size(worker))
        if issubclass(kind, ProgramCase)
    ]
    answers = [one for answer in pool.run(tasks) for one in answer]
    # Two outputs of a case can share a key. The finding that no entry covers comes first, and so wins.
    by_key = {one.key: one for one in reversed(answers)}
    scripts = workload.captured.scripts if workload.captured else ()
    captured = {(row["case_id"], row["verdict"]): row for row in scripts}
    for finding in findings:
        found = by_key[finding.key]
        if row := captured.get((finding.row["case_id"], finding.fault.diagnosis)):
            found.script, found.reproduces = row["script"], row["reproduces"]
        _attach(review, finding, found)
    # A pair of programs has no cases to run again, so its own task has written the script.
    for finding in review.findings if writes_scripts else ():
        if text := (facts := finding.fault.facts).get("script"):
            _attach(review, finding, Investigation(finding.key, script=text, reproduces=facts["reproduces"]))


def _attach(review: Review, finding: Finding, found: Investigation) -> None:
    for name, text in (("stablehlo.mlir", found.stablehlo), ("optimised.hlo", found.optimised)):
        if text:
            finding.cells["evidence"] = evidence_folder(review.job, finding.row["case_id"])
            review.files[f"{finding.cells['evidence']}/{name}"] = text
    if found.remedy:
        finding.cells["remedy"] = found.remedy
    elif found.remedy_search:
        finding.cells["remedy_search"] = found.remedy_search
    if found.script:
        path = f"{REPRO}/repro-{file_name('/'.join(found.key.split()))}.py"
        review.files[path] = found.script
        finding.cells |= {"repro": path, "reproduces": str(found.reproduces)}
