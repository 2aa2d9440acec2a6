"""A case's verdict as a row of the results."""

from opdiff.cases.case import Case
from opdiff.judge.verdict import Cause, Verdict
from opdiff.report.schema import Row
from opdiff.store.record import Site

_FAILURES = (Cause.CRASH, Cause.TIMEOUT, Cause.ERROR)


def result_row(case: Case, category: str, verdict: Verdict, subject: Site, baseline: Site | None) -> Row:
    row = {
        "op_name": case.op,
        "category": category,
        "dtype": case.dtype_name,
        "shape": case.shape,
        "torch_missing": False,
        **verdict.figures,
        "error_msg": "; ".join(fault.detail for fault in verdict.faults if fault.cause in _FAILURES),
        "notes": verdict.note,
        "case_id": case.id,
        "variant": case.variant,
        "inputs": case.inputs,
        "transform": case.transform,
        "status": verdict.status,
        "causes": " ".join(dict.fromkeys(fault.cause for fault in verdict.faults)),
        "faults": [vars(fault) for fault in verdict.faults],
    }
    for side, site in (("subject", subject), ("baseline", baseline or Site("", "", "", ""))):
        row |= {side: site.runner, f"{side}_device": site.device}
        row |= {f"{side}_resource": site.resource, f"{side}_node": site.node}
    return row
