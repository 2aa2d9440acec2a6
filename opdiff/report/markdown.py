"""The report as Markdown: findings, then counts, then provenance."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opdiff.judge import Status
from opdiff.judge.combine import WORST_FIRST
from opdiff.report import profiles, triage
from opdiff.report.findings import Finding
from opdiff.report.published import CREDIT, TPUS, worse_on_tpu
from opdiff.report.review import Review, provenance_rows
from opdiff.report.schema import Row, rows_of
from opdiff.report.tables import all_findings

# An underscore inside a word is no markup, and op names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_DIFF_LINES = 40
_FINDING_COLUMNS = ("verdict", "cause", "worst", "coverage", "cases", "case")


def _text(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    names, *lines = (f"| {' | '.join(map(_text, row))} |" for row in (header, *rows))
    if lines:
        yield from (f"## {title}", "", names, "|---" * len(header) + "|", *lines, "")


def write_markdown(path: Path, reviews: Sequence[Review]) -> None:
    path.write_text("\n".join(_lines(reviews)), encoding="utf-8")


def _lines(reviews: Sequence[Review]) -> Iterator[str]:
    findings, jobs = all_findings(reviews), ["job"] if len(reviews) > 1 else []
    fresh = [finding for finding in findings if not finding.known]

    def cells(finding: Finding) -> list[object]:
        row, remedy = finding.row, finding.cells.get("remedy")
        return [
            *(row[column] for column in jobs),
            *map(finding.name, finding.names),
            f"{finding.culprit} at {row['source']}" if row["source"] else finding.culprit,
            finding.fault.cause,
            f"{finding.summary}. Remedy: {remedy}" if remedy else finding.summary,
            *(row["coverage"], finding.cases, row["case_id"]),
        ]

    header = [*jobs, "op", "variant", "dtype", "transform", *_FINDING_COLUMNS]
    yield from ("# opdiff report", "")
    yield from (line for one in reviews if one.conclusion for line in (_text(triage.verdict(one)), ""))
    yield from _table("Findings", header, map(cells, fresh)) if fresh else ("## Findings", "", "None.", "")
    yield from _table("Notes", ["note"], ([note] for one in reviews for note in one.notes))
    for name, text in (item for one in reviews for item in one.files.items() if item[0].endswith(".diff")):
        lines = [f"    {line}" for line in text.splitlines()[:_DIFF_LINES]]
        yield from (f"### {_text(name)}", "", *lines, "")
    yield from _table(
        "Remarks on lowered programs", ["case", "remark"], (r for one in reviews for r in one.remarks())
    )
    yield from _table(
        "Not checked", ["what (cases): why"], ([line] for one in reviews for line in one.not_checked())
    )
    stale = [(known.origin, known.reason) for one in reviews for known in one.stale]
    yield from _table("Stale known entries", ["entry", "reason"], stale)
    known_rows = [[*cells(finding), finding.known.reason] for finding in findings if finding.known]
    yield from _table("Known differences", [*header, "reason"], known_rows)
    columns = [*jobs, *profiles.SUMMARY_COLUMNS[1:]]
    swept = [[row[column] for column in columns] for row in profiles.summaries(reviews)]
    yield from _table("Float32 bit patterns", columns, swept)
    worse = [
        [row["op"], row["dtype"], *(f"{row[key]:g}" for key in ("cpu", *TPUS))]
        for row in worse_on_tpu(reviews)
    ]
    yield from _table("Far worse on TPU, in published ULP", ["op", "dtype", "CPU", *TPUS.values()], worse)
    yield from (CREDIT, "") if worse else ()
    labels = [one.job or "cases" for one in reviews]
    counts = [[status, *(one.counts[status] for one in reviews)] for status in Status]
    yield from _table("Cases", ["status", *labels], [row for row in counts if any(row[1:])])
    yield from _table("Side by side" if jobs else "Ops", ["op", "dtype", *labels], _by_op(reviews))
    yield from _table("Not judged", ["reason", "cases"], _not_judged(reviews).most_common())
    yield from _table("Provenance", ["", *(one.job or "value" for one in reviews)], provenance_rows(reviews))


def _by_op(reviews: Sequence[Review]) -> Iterator[list[str]]:
    """The worst status and the subject's largest error, for each op, dtype and job."""
    cells: dict[tuple[str, str], dict[str, _Cell]] = defaultdict(lambda: defaultdict(_Cell))
    for one in reviews:
        for row in rows_of(one.table, ("op_name", "dtype", "status", "subject_ulp", "coverage")):
            cells[row["op_name"], row["dtype"]][one.job].add(row)
    for names, jobs in cells.items():
        yield [*names, *(str(jobs.get(one.job, "")) for one in reviews)]


@dataclass
class _Cell:
    status: Status = WORST_FIRST[-1]
    ulp: float | None = None
    coverage: str = "sampled"

    def add(self, row: Row) -> None:
        self.status = min(self.status, row["status"], key=WORST_FIRST.index)
        if row["subject_ulp"] is not None:
            self.ulp = max(self.ulp or 0, row["subject_ulp"])
        if row["coverage"] == "exhaustive":
            self.coverage = row["coverage"]

    def __str__(self) -> str:
        return self.status + ("" if self.ulp is None else f", {self.ulp:.3g} ULP ({self.coverage})")


def _not_judged(reviews: Sequence[Review]) -> Counter[str]:
    rows = (row for one in reviews for row in rows_of(one.table, ("status", "notes")))
    return Counter(row["notes"] for row in rows if row["status"] == Status.UNSUPPORTED)
