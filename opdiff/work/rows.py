"""A case's verdict as a row of the results."""

from opdiff.cases.case import Case
from opdiff.judge.verdict import Verdict
from opdiff.report.known import FAILURES
from opdiff.report.schema import Row
from opdiff.store.record import NOWHERE, Site


def verdict_cells(verdict: Verdict) -> Row:
    return {
        "torch_missing": False,
        **verdict.figures,
        **dict(zip(("subject_curve", "baseline_curve"), verdict.curves, strict=False)),
        "error_msg": "; ".join(fault.detail for fault in verdict.faults if fault.cause in FAILURES),
        "notes": verdict.note,
        "status": verdict.status,
        "coverage": "sampled" if "subject_ulp" in verdict.figures else "",
        "causes": " ".join(dict.fromkeys(fault.cause for fault in verdict.faults)),
        "faults": [vars(fault) for fault in verdict.faults],
    }


def result_row(case: Case, category: str, verdict: Verdict, subject: Site, baseline: Site | None) -> Row:
    row = {
        "op_name": case.op,
        "category": category,
        "dtype": case.dtype_name,
        "shape": case.shape,
        "case_id": case.id,
        "variant": case.variant,
        "inputs": case.inputs,
        "transform": case.transform,
        **verdict_cells(verdict),
    }
    for side, site in (("subject", subject), ("baseline", baseline or NOWHERE)):
        row |= {side: site.runner, f"{side}_device": site.device}
        row |= {f"{side}_resource": site.resource, f"{side}_node": site.node}
    return row
