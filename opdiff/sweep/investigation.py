"""After the sweep: more tasks for each finding, on the subject's own device."""

from opdiff.cases.case import Case
from opdiff.cases.ranges import Range
from opdiff.cluster.crew import Crew
from opdiff.report.review import Review
from opdiff.sweep.errands import evidence_folder, run_errand
from opdiff.sweep.jobs import Job
from opdiff.sweep.workload import Workload
from opdiff.work.investigate import Investigate
from opdiff.work.order import Post


def investigate(job: Job, workload: Workload, review: Review, crew: Crew, post: Post) -> None:
    """Adds its results to the findings and files of `review`."""
    wanted = {finding.row["case_id"] for finding in review.findings}
    cases = {_row_id(case): case for case in workload.cases if _row_id(case) in wanted}
    answers = dict(run_errand(crew, post, Investigate(), list(cases.values()), workload))
    for finding in review.findings:
        case_id = finding.row["case_id"]
        for name, text in answers[cases[case_id]].items():
            finding.cells["evidence"] = evidence_folder(job, case_id)
            review.files[f"{finding.cells['evidence']}/{name}"] = text


def _row_id(case: Case) -> str:
    return case.whole.id if isinstance(case, Range) else case.id
