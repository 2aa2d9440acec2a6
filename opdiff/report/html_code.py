"""The user's code for the HTML report: its lines, what became of them, and a model's error along the run."""

import math
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from opdiff.report.findings import Finding
from opdiff.report.html_cells import short
from opdiff.report.review import Review
from opdiff.report.schema import Row, rows_of

_CONTEXT = 3
_MOST_FILES, _MOST_LINES, _LONGEST_LINE, _LARGEST_FILE = 60, 1500, 240, 2_000_000
_MOST_FRAMES, _MOST_STEPS = 12, 2000
_PLACE = re.compile(r"(.+):(\d{1,9})")
_FRAME = re.compile(r"(.+:\d+) \((.*)\)(?: in round .*)?")


def frames_of(stack: str | None) -> list[list[str]]:
    """The `file:line` and the function of each call, innermost first."""
    found = map(_FRAME.fullmatch, (stack or "").split(" < ")[:_MOST_FRAMES])
    return [list(one.groups()) for one in found if one]


def matches_of(review: Review) -> list[Row]:
    """A port's rows all hold the same."""
    matches = review.table["line_matches"].drop_null()
    return matches[0].as_py() if len(matches) else []


def growth_of(review: Review) -> list[Row]:
    """A model's equations in the order of the run. Of a long run, the worst of each stretch."""
    measured = review.table.filter(review.table["run_error"].is_valid())
    rows = sorted(
        rows_of(measured, ("equation", "run_error", "op_name", "source")), key=lambda row: row["equation"]
    )
    stride = math.ceil(len(rows) / _MOST_STEPS) or 1
    guilty = {one.row["equation"] for one in review.findings}
    steps = []
    for start in range(0, len(rows), stride):
        stretch = rows[start : start + stride]
        worst = max(stretch, key=lambda row: row["run_error"])
        steps += [row for row in stretch if row is worst or row["equation"] in guilty]
    return [{**row, "run_error": short(row["run_error"])} for row in steps]


def files_of(reviews: Sequence[Review], findings: Sequence[Finding]) -> dict[str, Row]:
    """Only the lines that ran and their neighbours, since the page is made to be sent to others."""
    wanted = defaultdict[str, dict[int, None]](dict)
    for place in _places(reviews, findings):
        if found := _PLACE.fullmatch(place or ""):
            wanted[found[1]][int(found[2])] = None
    started = _start(reviews)
    return {name: _excerpt(Path(name), wanted[name], started) for name in list(wanted)[:_MOST_FILES]}


def _places(reviews: Sequence[Review], findings: Sequence[Finding]) -> Iterator[str]:
    """Those of the findings first, which are the last to be left out."""
    for finding in findings:
        yield from (finding.row["source"], finding.row["baseline_source"])
    for review in reviews:
        yield from (one["source"] for one in matches_of(review))
        yield from review.table["source"].unique().to_pylist()
    for finding in findings:
        for column in ("stack", "baseline_stack"):
            yield from (place for place, _ in frames_of(finding.row[column]))


def _start(reviews: Sequence[Review]) -> float:
    try:
        return max(datetime.fromisoformat(one.provenance["created"]).timestamp() for one in reviews)
    except (KeyError, TypeError, ValueError):
        return math.inf


def _excerpt(path: Path, numbers: Iterable[int], started: float) -> Row:
    try:
        # A path comes from stored results, which may be anyone's. So nothing but Python source is read.
        if not (path.resolve().suffix == ".py" and path.is_file() and path.stat().st_size <= _LARGEST_FILE):
            return {
                "lines": {},
                "note": "This file was not there as Python source when the page was written.",
            }
        with tokenize.open(path) as file:
            lines = file.read().removesuffix("\n").split("\n")
        # The run's start is kept in whole seconds.
        is_newer = path.stat().st_mtime > started + 1
    except (OSError, RuntimeError, SyntaxError, ValueError):
        return {"lines": {}, "note": "This file could not be read when the page was written."}
    near = dict.fromkeys(at for one in numbers for at in range(one - _CONTEXT, one + _CONTEXT + 1))
    shown = [at for at in near if 0 < at <= len(lines)][:_MOST_LINES]
    return {
        "lines": {at: lines[at - 1][:_LONGEST_LINE] for at in sorted(shown)},
        "note": "This file has changed since the run, so its lines may have moved." if is_newer else "",
    }
