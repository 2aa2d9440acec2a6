"""What a verdict means, and what a user does next about a finding that has no tried remedy."""

from typing import NamedTuple

from opdiff.judge import FAILURES, Blame, Cause, Diagnosis
from opdiff.judge.fault import OF_ONE_OP
from opdiff.report import triage
from opdiff.report.findings import Finding

_AVOID = "Replace this op or keep such inputs away from it, and send the bug report to whoever wrote it."
_ACCEPT = "If you can live with it, accept=known.yaml records it as a known difference."


class Advice(NamedTuple):
    meaning: str
    action: str


# A verdict that is not here gets `_OTHER`.
_VERDICTS = {
    Diagnosis.FORMULA: Advice(
        "each op is accurate, but the way that they are combined loses the result",
        "Rewrite this line in a stable form, or compute it and the lines that feed it in a wider dtype.",
    ),
    Diagnosis.FUSION: Advice(
        "it is right op by op, and wrong once the compiler fuses the ops",
        "Keep these ops from being compiled together, with jax.lax.optimization_barrier or "
        "torch.compiler.disable, or rewrite the line so that the order of its steps does not matter.",
    ),
    Diagnosis.PORT: Advice(
        "the two programs compute different things",
        "Compare this line with the other program, make them compute the same, and run again.",
    ),
    Diagnosis.DERIVATIVE: Advice(
        "the derivative does not fit the function",
        "Correct the derivative rule at this line. If it has none of yours, keep the operand away from "
        "the point where the op has no slope, also in a branch that is not selected.",
    ),
    Diagnosis.INPUT: Advice(
        "the fault comes in with an argument",
        "Find where this argument gets its NaN or infinity, or mask those values before this line.",
    ),
    Diagnosis.BITS: Advice(
        "the mathematics agree, but the two sides round otherwise here",
        "For equal bits, give both sides the same op here, with the same shapes and dtypes. "
        "If rounding may differ, use fail_on=diff.",
    ),
    Diagnosis.LEAK: Advice(
        "a result depends on other rows of the batch, or on later positions",
        "Check the axis, mask or reshape at this line, so that it combines only what belongs together.",
    ),
    Diagnosis.UNCHECKED: Advice(
        "this was asked for and not judged, so it may be right or wrong",
        "Remove the obstacle that is named above and run again, or check this part in another way. "
        "accept=known.yaml lets a gate pass without it.",
    ),
}
_OTHER = Advice("", f"Correct this line and run again. {_ACCEPT}")
_TRENDS = {
    triage.WORSE: f"Go back to the dump's version, chip or code here, or report the change. {_ACCEPT}",
    triage.BETTER: "Nothing needs mending. Record a new dump, so that later runs are held to this result.",
    triage.CHANGED: "Check that your code does not rely on the old result, and then record a new dump.",
}
_SEARCHES = {
    "unfinished": "There may be a remedy, but the search ran out of time or was cut short. "
    "Run again with a larger investigate=.",
    "finished": f"No wider dtype or higher precision that was tried helps. {_AVOID} {_ACCEPT}",
}


def meaning(finding: Finding) -> str:
    return _VERDICTS.get(finding.fault.diagnosis, _OTHER).meaning


def next_step(finding: Finding, trend: str) -> str:
    fault = finding.fault
    if finding.known:
        return "It is accepted, so it fails no gate. Check that your code does not rely on such results."
    if fault.cause in FAILURES:
        return _after_failure(finding)
    if fault.diagnosis not in OF_ONE_OP:
        return _VERDICTS.get(fault.diagnosis, _OTHER).action
    if action := _TRENDS.get(trend) or _SEARCHES.get(finding.cells.get("remedy_search", "")):
        return action
    if fault.blame in (Blame.NEITHER, Blame.UNKNOWN):
        return f"Neither side is known to be wrong, so do not rely on their agreeing here. {_ACCEPT}"
    if fault.blame is Blame.BASELINE:
        name = finding.runner_name("baseline")
        return f"Do not hold your results to {name} on such inputs, and send the bug report to its makers."
    return f"{_AVOID} {_ACCEPT}"


def _after_failure(finding: Finding) -> str:
    if finding.fault.cause is Cause.TIMEOUT:
        return "Run again with a larger timeout=. If it still does not end, send the bug report."
    return f"Run it alone with cases={finding.row['case_id']}. If it fails again, send the bug report."
