"""What the HTML report shows, as JSON of a size that does not grow with the number of cases."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from opdiff.judge import Blame, Status
from opdiff.judge.profile import BIN_EDGES
from opdiff.report import triage, words
from opdiff.report.findings import Finding
from opdiff.report.html_cells import LONGEST_NAME, SIDES, cells_of, short
from opdiff.report.html_code import files_of, frames_of, growth_of, matches_of
from opdiff.report.ports import CATEGORY as PORT
from opdiff.report.published import CREDIT, TPUS, worse_on_tpu
from opdiff.report.review import Review, provenance_rows
from opdiff.report.schema import Row
from opdiff.report.tables import INVESTIGATED, all_findings
from opdiff.settings import FRAMEWORKS

MOST_FINDINGS = 5000
_MOST_NOTES, _LONGEST_TEXT = 200, 2000
_LONGEST_SCRIPT, _ALL_SCRIPTS = 20_000, 4_000_000
_JUDGED = (Status.EXACT, Status.CLOSE, Status.DIFF, Status.KNOWN)


def _side_names(review: Review) -> dict[str, str]:
    """The shortest names that tell the two sides apart."""
    runners = {side: next(filter(None, review.table[side].unique().to_pylist()), "") for side in SIDES}
    frameworks = {side: runner.partition(":")[0] for side, runner in runners.items()}
    if len(set(frameworks.values())) > 1:
        return {side: FRAMEWORKS.get(name, name or "the truth") for side, name in frameworks.items()}
    if triage.is_replay(review):
        return {"subject": "now", "baseline": "in the dump"}
    return runners if len(set(runners.values())) > 1 else {side: side for side in SIDES}


def _job(review: Review) -> Row:
    return {
        "name": review.job,
        "kind": next(
            (one for one in (PORT, "model") if one in review.table["category"].unique().to_pylist()), ""
        ),
        "replay": triage.has_trends(review),
        "sides": triage.sides(review),
        "names": _side_names(review),
        "verdict": triage.verdict(review),
        "command": review.provenance.get("command", ""),
        "counts": {name: review.counts[name] for name in Status if review.counts[name]},
        "judged": sum(review.counts[one] for one in _JUDGED),
        "fresh": sum(not one.known for one in review.findings),
        "warnings": [
            *(f"Stale: {entry.origin} ({entry.reason})" for entry in review.stale),
            *(f"Not checked: {line}"[:_LONGEST_TEXT] for line in review.not_checked()),
        ][:_MOST_NOTES],
        "notes": [
            note[:_LONGEST_TEXT] for note in (*review.notes, *map(": ".join, review.remarks())) if note
        ][:_MOST_NOTES],
        "growth": growth_of(review),
        "matches": matches_of(review),
    }


def _finding(finding: Finding, review: Review) -> Row:
    row, fault, example = finding.row, finding.fault, words.cell(finding.fault)
    is_change = triage.has_trends(review) and row["baseline"] and row["category"] != PORT
    texts = {
        "op": finding.name("op_name")[:LONGEST_NAME],
        **{column: finding.name(column) for column in ("variant", "dtype", "transform")},
        "culprit": finding.culprit,
        "trend": triage.trend([finding]) if is_change and not fault.diagnosis else "",
        "blame": fault.blame,
        "cause": fault.cause,
        "reach": fault.reach,
        "summary": words.circumstances(fault) if row["category"] == PORT else finding.summary,
        "details": " ".join(finding.details),
        "input": example["worst_input"],
        **{name: example[name] for name in ("subject_value", "baseline_value", "true_value")},
        **{column: row[column] for column in ("source", "baseline_source", "case_id")},
        "reason": finding.known.reason if finding.known else "",
        **{column: finding.cells.get(column) for column in (*INVESTIGATED, "remedy_search")},
    }
    sizes = [one.ulp for one in finding.sizes.values() if one.ulp is not None]
    others = {
        "known": finding.known is not None,
        "cases": finding.cases,
        "ulp": short(max(sizes)) if sizes and fault.blame is not Blame.NEITHER else None,
        "equation": row["equation"],
        "stack": frames_of(row["stack"]),
        "baseline_stack": frames_of(row["baseline_stack"]),
    }
    return {key: str(text)[:_LONGEST_TEXT] for key, text in texts.items() if text} | {
        key: value for key, value in others.items() if value
    }


def _findings(reviews: Sequence[Review], findings: Sequence[Finding]) -> Iterator[Row]:
    jobs = {review.job: at for at, review in enumerate(reviews)}
    story_of = {id(one): at for at, story in enumerate(triage.stories(findings)) for one in story}
    seen, room = Counter[str](), _ALL_SCRIPTS
    for finding in findings:
        job = jobs[finding.row["job"]]
        # From its key and not its rank, so that a link outlives a rebuilt report. Two may share a key.
        seen[finding.key] += 1
        address = hashlib.sha256(f"{finding.key} {seen[finding.key]}".encode()).hexdigest()[:10]
        shown = {"id": address, "job": job, "story": story_of[id(finding)], **_finding(finding, reviews[job])}
        script = reviews[job].files.get(finding.cells.get("repro", ""), "")
        if 0 < len(script) <= min(_LONGEST_SCRIPT, room):
            shown["script"], room = script, room - len(script)
        yield shown


def report_data(reviews: Sequence[Review]) -> dict[str, Any]:
    findings = all_findings(reviews)
    listed = findings[:MOST_FINDINGS]
    return {
        "jobs": list(map(_job, reviews)),
        "findings": list(_findings(reviews, listed)),
        "unlisted": len(findings) - len(listed),
        "cells": list(cells_of(reviews)),
        "files": files_of(reviews, listed),
        "edges": BIN_EDGES,
        "tpu": {
            "credit": CREDIT,
            "header": ["op", "dtype", "CPU", *TPUS.values()],
            "rows": [[row[key] for key in ("op", "dtype", "cpu", *TPUS)] for row in worse_on_tpu(reviews)],
        },
        "provenance": list(provenance_rows(reviews)),
    }
