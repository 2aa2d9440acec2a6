"""The verdict on a model that was traced anew and held to its dump."""

from collections.abc import Sequence

from opdiff.cases import WHOLE_MODEL
from opdiff.judge import Blame, Diagnosis, Status
from opdiff.report.findings import Finding
from opdiff.report.known import Versions
from opdiff.report.schema import Row
from opdiff.settings import FRAMEWORKS

_MOST_LINES = 4
_TRENDS = {Blame.BASELINE: "got better", Blame.SUBJECT: "got worse"}


def since_dump(whole: Row, rows: Sequence[Row], findings: Sequence[Finding], versions: Versions) -> str:
    """`rows` are those of the model's equations, and of the whole."""
    framework = whole["subject"].partition(":")[0]
    before, now = (
        f"{FRAMEWORKS[framework]} {versions[side].get(framework, '?')} ({whole[side]})"
        for side in ("baseline", "subject")
    )
    steps = [row for row in rows if row["op_name"] != WHOLE_MODEL]
    fresh = [one for one in findings if not one.known]
    changes = list(dict.fromkeys(_change(one) for one in fresh if one.row["op_name"] != WHOLE_MODEL))
    if changes[_MOST_LINES:]:
        changes[_MOST_LINES:] = [f"{len(changes) - _MOST_LINES} more changed"]
    if close := sum(row["status"] == Status.CLOSE for row in steps if row["baseline"]):
        changes.append(f"{close} of {len(steps)} equations have other bits within tolerance")
    if new := sum(not row["baseline"] and row["status"] != Status.UNSUPPORTED for row in steps):
        changes.append(f"{new} of {len(steps)} equations are not in the dump")
    return f"From {before} to {now}: {'; '.join(changes) or 'no equation changed'}. {_outputs(whole, fresh)}"


def _change(finding: Finding) -> str:
    row = finding.row
    is_new = not row["baseline"] or finding.has_no_baseline
    trend = "is new, and misses its truth" if is_new else _TRENDS.get(finding.fault.blame, "changed")
    return f"{row['op_name']} at {row['source'] or 'its top level'} {trend}"


def _outputs(whole: Row, findings: Sequence[Finding]) -> str:
    if whole["torch_missing"]:
        return "The dump has no outputs of the whole model, so those were not compared."
    finding = next((one for one in findings if one.row["op_name"] == WHOLE_MODEL), None)
    if finding is None:
        endings = {Status.EXACT: "have the same bits", Status.KNOWN: "changed as a known entry allows"}
        return f"The outputs {endings.get(whole['status'], 'agree within tolerance')}."
    if finding.fault.diagnosis is Diagnosis.PORT and whole["source"]:
        return f"The outputs differ, since it computes something else from {whole['source']} on."
    trend = _TRENDS.get(finding.fault.blame, "changed, and neither side is clearly nearer to float64")
    return f"The outputs {trend}."
