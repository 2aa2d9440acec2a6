"""After the sweep: more tasks for each finding, on the subject's own device."""

from collections import defaultdict

from opdiff.cases.case import Case
from opdiff.cases.ranges import Range
from opdiff.cluster.crew import Crew
from opdiff.judge.verdict import Fault
from opdiff.names import file_name
from opdiff.report.files import REPRO
from opdiff.report.findings import Finding
from opdiff.report.review import Review
from opdiff.sweep.errands import evidence_folder, run_errand
from opdiff.sweep.jobs import Job
from opdiff.sweep.workload import Workload
from opdiff.work.investigate import Investigate, Lead
from opdiff.work.order import Post


def investigate(job: Job, workload: Workload, review: Review, crew: Crew, post: Post) -> None:
    """Adds its results to the findings and files of `review`."""
    wanted = {finding.row["case_id"] for finding in review.findings}
    cases = {_row_id(case): case for case in workload.cases if _row_id(case) in wanted}
    leads = defaultdict(list)
    for finding in review.findings:
        lead = Lead(finding.key, Fault.from_cell(finding.fault), _claim(finding), finding.known is not None)
        leads[cases[finding.row["case_id"]].id].append(lead)
    errand = Investigate(leads, job.settings.investigate * crew.size(post) / max(len(review.findings), 1))
    reports = dict(run_errand(crew, post, errand, list(cases.values()), workload))
    for finding in review.findings:
        case_id, key = finding.row["case_id"], finding.key
        report = reports[cases[case_id]]
        for name, text in report.programs.items():
            finding.cells["evidence"] = evidence_folder(job, case_id)
            review.files[f"{finding.cells['evidence']}/{name}"] = text
        if key in report.remedies:
            finding.cells["remedy"] = report.remedies[key]
        if key in report.scripts:
            path = f"{REPRO}/repro-{file_name('/'.join(key.split()))}.py"
            review.files[path], reproduces = report.scripts[key]
            finding.cells |= {"repro": path, "reproduces": str(reproduces)}


def _claim(finding: Finding) -> str:
    row = finding.row
    return f"{row['op_name']} in {row['dtype']}: {finding.culprit}, {finding.summary}."


def _row_id(case: Case) -> str:
    return case.whole.id if isinstance(case, Range) else case.id
