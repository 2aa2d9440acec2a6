"""Findings as the HTML report's rows and cards show them."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdiff.judge import FAILURES, Blame, Cause, Diagnosis
from opdiff.judge.fault import OF_ONE_OP
from opdiff.report import actions, triage, words
from opdiff.report.findings import Finding
from opdiff.report.html_cells import LONGEST_NAME, SIDES, short
from opdiff.report.html_code import frames_of
from opdiff.report.known import function_of
from opdiff.report.ports import CATEGORY as PORT
from opdiff.report.review import Review
from opdiff.report.schema import Row
from opdiff.report.tables import INVESTIGATED
from opdiff.settings import FRAMEWORKS

LONGEST_TEXT = 2000
_LONGEST_SCRIPT, _ALL_SCRIPTS = 20_000, 4_000_000
Names = dict[str, str]
"""What a page calls the subject and the baseline."""


def side_names(review: Review) -> Names:
    """The shortest names that tell the two sides apart."""
    runners = {side: (triage.first_with(review, side) or {}).get(side, "") for side in SIDES}
    frameworks = {side: runner.partition(":")[0] for side, runner in runners.items()}
    if len(set(frameworks.values())) > 1:
        return {side: FRAMEWORKS.get(name, name or "the truth") for side, name in frameworks.items()}
    if triage.is_replay(review):
        return {"subject": "now", "baseline": "in the dump"}
    return runners if len(set(runners.values())) > 1 else {side: f"the {side}" for side in SIDES}


def kind_of(finding: Finding, has_trends: bool) -> str:
    """What a page counts it as."""
    if finding.known:
        return "known"
    if finding.fault.cause is Cause.UNCHECKED:
        return "unchecked"
    return "improvement" if has_trends and triage.own_trend(finding) == triage.BETTER else "finding"


def findings_of(reviews: Sequence[Review], findings: Sequence[Finding]) -> Iterator[Row]:
    jobs = {one.job: (at, side_names(one), triage.has_trends(one)) for at, one in enumerate(reviews)}
    story_of = {id(one): at for at, story in enumerate(triage.stories(findings)) for one in story}
    seen, room = Counter[str](), _ALL_SCRIPTS
    for finding in findings:
        job, names, has_trends = jobs[finding.row["job"]]
        # From its key and not its rank, so that a link outlives a rebuilt report. Two may share a key.
        seen[finding.key] += 1
        address = hashlib.sha256(f"{finding.key} {seen[finding.key]}".encode()).hexdigest()[:10]
        shown = {"id": address, "job": job, "story": story_of[id(finding)]}
        script = reviews[job].files.get(finding.cells.get("repro", ""), "")
        if 0 < len(script) <= min(_LONGEST_SCRIPT, room):
            shown["script"], room = script, room - len(script)
        yield shown | _finding(finding, names, has_trends)


def _finding(finding: Finding, names: Names, has_trends: bool) -> Row:
    row, fault = finding.row, finding.fault
    trend = triage.own_trend(finding) if has_trends else ""
    is_port, is_unchecked = row["category"] == PORT, fault.cause is Cause.UNCHECKED
    # A chain or a batch is held to its own framework's steps or rows, whatever the job's baseline is.
    frameworks = {FRAMEWORKS.get(row[side].partition(":")[0]) for side in SIDES}
    is_own_baseline = frameworks == {names["subject"]}
    own_names = {side: finding.runner_name(side) for side in SIDES} if is_own_baseline else names
    texts = {
        "kind": kind_of(finding, has_trends),
        "op": finding.name("op_name")[:LONGEST_NAME],
        **{column: finding.name(column) for column in ("variant", "dtype", "transform")},
        "title": _title(finding),
        "label": trend or finding.culprit,
        "trend": trend,
        "change": _change(finding) if trend in (triage.WORSE, triage.BETTER) else "",
        "verdict": "" if fault.diagnosis is Diagnosis.KERNEL else fault.diagnosis,
        "meaning": actions.meaning(finding),
        "blame": fault.blame,
        "cause": "" if is_port or is_unchecked else fault.cause,
        "reach": fault.reach,
        "summary": words.circumstances(fault) if is_port else finding.summary,
        "details": " ".join(replace(finding, cells={}).details),  # The remedy has a place of its own.
        "largest": "" if is_port else _largest(finding),
        **{name: row[name] for name in ("source", "baseline_source", "case_id", "function", "module")},
        "reason": finding.known.reason if finding.known else "",
        **{column: finding.cells.get(column) for column in INVESTIGATED},
        "action": "" if finding.cells.get("remedy") else actions.next_step(finding, trend),
    }
    others = {
        "blames": [trend] if trend else _blames(finding, names, is_own_baseline),
        "who": own_names.get(fault.blame),
        "example": _example(finding, own_names),
        "spans": [list(one) for one in finding.spans] if len(finding.spans) > 1 else None,
        "cases": finding.cases,
        "ulp": short(finding.largest_ulp),
        "equation": row["equation"],
        "stack": frames_of(row["stack"]),
        "baseline_stack": frames_of(row["baseline_stack"]),
    }
    return {key: str(text)[:LONGEST_TEXT] for key, text in texts.items() if text} | {
        key: value for key, value in others.items() if value or value == 0
    }


def _title(finding: Finding) -> str:
    """A port's primitive, such as `add`, is only where the difference first shows."""
    row = finding.row
    if row["category"] != PORT:
        return ""
    return str(row["function"] or function_of(row) or row["module"] or "the outputs")


def _blames(finding: Finding, names: Names, is_own_baseline: bool) -> list[str]:
    """The entries of the filter by blame that keep it. Each side has one, however it is wrong."""
    blame = finding.fault.blame
    sides = [side for side in SIDES if blame in (side, Blame.BOTH)]
    if not sides or finding.fault.diagnosis not in OF_ONE_OP:
        return [finding.culprit]
    entries = [f"{names['subject' if is_own_baseline else side]} is wrong" for side in sides]
    return [*dict.fromkeys(entries), *(["both are wrong"] if blame is Blame.BOTH else [])]


def _example(finding: Finding, names: Names) -> list[list[str]]:
    fault = finding.fault
    values = [
        (f"Result, {names['subject']}", fault.subject_value),
        (f"Result, {names['baseline']}", fault.baseline_value),
    ]
    if fault.diagnosis not in OF_ONE_OP:
        values.append(("In float64", fault.true_value))
    elif fault.blame is not Blame.NEITHER:  # Where both are right, neither value is the expected one.
        unrounded = None if fault.nearest is None else fault.true_value
        values += [("Expected", finding.expected), ("Before rounding", unrounded)]
    shown = [] if finding.breaks_structure else [(name, words.value(one)) for name, one in values]
    return [
        [name, text[:LONGEST_TEXT]] for name, text in [("Input", words.worst_input(fault)), *shown] if text
    ]


def _largest(finding: Finding) -> str:
    """The example has the tamest input, so the largest error may have another."""
    if not finding.largest:
        return ""
    case_id, fault = finding.largest
    is_elsewhere = fault.largest_inputs or fault.example_ulp is not None
    given = words.worst_input(replace(fault, inputs=fault.largest_inputs) if is_elsewhere else fault)
    return f"{fault.ulp:.3g} ULP{f' at {given}' if given else ''}, in {case_id}"


def _change(finding: Finding) -> str:
    """What a replay's finding was in the dump, and is now."""
    fault = finding.largest[1] if finding.largest else finding.fault
    if "before" in fault.facts:
        return f"was {fault.facts['before']:.2g} from float64, now {fault.facts['now']:.2g}"
    if fault.side_ulps and fault.cause is Cause.ACCURACY:
        now, before = fault.side_ulps
        return f"was {before:.3g} ULP, now {now:.3g}"
    if fault.cause in (*FAILURES, Cause.UNSTABLE) or finding.breaks_structure:
        wrong = "broken" if finding.breaks_structure else "failing" if fault.cause in FAILURES else "unstable"
        return f"was {wrong}, now not" if fault.blame is Blame.BASELINE else f"was fine, now {wrong}"
    was, is_now = (words.value(one, short=True) for one in (fault.baseline_value, fault.subject_value))
    return f"was {was}, now {is_now}" if was and is_now else ""
