"""A case's verdict as a row of the results."""

from opdiff.cases import Case
from opdiff.judge import FAILURES, Verdict
from opdiff.report import words
from opdiff.report.schema import Row
from opdiff.store import NOWHERE, Site

_CASE_FIELDS = {"op_name": "op", "dtype": "dtype_name", "case_id": "id"}
_CASE_FIELDS |= {name: name for name in ("shape", "variant", "inputs", "transform")}


def verdict_cells(verdict: Verdict) -> Row:
    return {
        "torch_missing": False,
        **verdict.figures,
        **dict(zip(("subject_curve", "baseline_curve"), verdict.curves, strict=False)),
        "error_msg": "; ".join(words.detail(fault) for fault in verdict.faults if fault.cause in FAILURES),
        "notes": verdict.note,
        "unchecked": verdict.unchecked,
        "status": verdict.status,
        "coverage": "sampled" if "subject_ulp" in verdict.figures else "",
        "causes": " ".join(dict.fromkeys(fault.cause for fault in verdict.faults)),
        "faults": [words.cell(fault) for fault in verdict.faults],
        "fault_data": [fault.to_json() for fault in verdict.faults],
    }


def case_cells(case: Case) -> Row:
    return {column: getattr(case, field) for column, field in _CASE_FIELDS.items()}


def result_row(case: Case, category: str, verdict: Verdict, subject: Site, baseline: Site | None) -> Row:
    row = {**case_cells(case), "category": category, **verdict_cells(verdict)}
    for side, site in (("subject", subject), ("baseline", baseline or NOWHERE)):
        row |= {side: site.runner, f"{side}_device": site.device}
        row |= {f"{side}_resource": site.resource, f"{side}_node": site.node}
    return row
