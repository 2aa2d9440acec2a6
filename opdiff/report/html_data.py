"""What the HTML report shows, as JSON of a size that does not grow with the number of cases."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from opdiff.judge import Status
from opdiff.judge.profile import BIN_EDGES
from opdiff.report import triage
from opdiff.report.html_cells import cells_of
from opdiff.report.html_code import files_of, growth_of, matches_of
from opdiff.report.html_findings import LONGEST_TEXT, findings_of, kind_of, side_names
from opdiff.report.paths import shortener
from opdiff.report.ports import CATEGORY as PORT
from opdiff.report.published import CREDIT, TPUS, worse_on_tpu
from opdiff.report.review import Review, provenance_rows
from opdiff.report.schema import Row

MOST_FINDINGS = 5000
_MOST_NOTES = 200
_JUDGED = (Status.EXACT, Status.CLOSE, Status.DIFF, Status.KNOWN)
_VERBATIM = ("command", "script", "lines")
"""These are code, so their paths stay whole."""


def _job(review: Review) -> Row:
    has_trends = triage.has_trends(review)
    return {
        "name": review.job,
        "kind": next(
            (one for one in (PORT, "model") if one in review.table["category"].unique().to_pylist()), ""
        ),
        "replay": has_trends,
        "sides": triage.sides(review),
        "names": side_names(review),
        "verdict": triage.verdict(review),
        "command": review.provenance.get("command", ""),
        "counts": {name: review.counts[name] for name in Status if review.counts[name]},
        "judged": sum(review.counts[one] for one in _JUDGED),
        "tally": Counter(kind_of(one, has_trends) for one in review.listed),
        "warnings": [
            *(f"Stale: {entry.origin} ({entry.reason})" for entry in review.stale),
            *(f"Not checked: {line}"[:LONGEST_TEXT] for line in review.not_checked()),
        ][:_MOST_NOTES],
        "notes": [note[:LONGEST_TEXT] for note in (*review.notes, *map(": ".join, review.remarks())) if note][
            :_MOST_NOTES
        ],
        "growth": growth_of(review),
        "matches": matches_of(review),
    }


def _shortened(item: Any, shorten: Callable[[str], str]) -> Any:
    if isinstance(item, dict):
        return {
            shorten(key): one if key in _VERBATIM else _shortened(one, shorten) for key, one in item.items()
        }
    if isinstance(item, list) and item and not isinstance(item[0], int | float):
        return [_shortened(one, shorten) for one in item]
    return shorten(item) if isinstance(item, str) else item


def report_data(reviews: Sequence[Review]) -> dict[str, Any]:
    findings = sorted((finding for one in reviews for finding in one.listed), key=triage.order_of(reviews))
    listed = findings[:MOST_FINDINGS]
    with_paths = {
        "jobs": list(map(_job, reviews)),
        "findings": list(findings_of(reviews, listed)),
        "cells": list(cells_of(reviews)),
        "files": files_of(reviews, listed),
    }
    return {
        **_shortened(with_paths, shortener(place for one in reviews for place in one.places)),
        "unlisted": len(findings) - len(listed),
        "edges": BIN_EDGES,
        "tpu": {
            "credit": CREDIT,
            "header": ["op", "dtype", "CPU", *TPUS.values()],
            "rows": [[row[key] for key in ("op", "dtype", "cpu", *TPUS)] for row in worse_on_tpu(reviews)],
        },
        "provenance": list(provenance_rows(reviews)),
    }
