"""Results and findings as CSV and Parquet."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from opdiff.judge import Cause
from opdiff.report import words
from opdiff.report.accepting import as_file, as_written
from opdiff.report.findings import Finding
from opdiff.report.review import Review
from opdiff.report.schema import FAULT, RESULTS, Row, rows_of

_RESULT_COLUMNS = RESULTS.names[: RESULTS.get_field_index("faults")]
PROVENANCE_KEY, INVESTIGATIONS_KEY, KNOWN_KEY = b"opdiff", b"opdiff.investigations", b"opdiff.known"
NOTES_KEY, WORDS_KEY = b"notes", b"opdiff.words"
INVESTIGATED = ("repro", "reproduces", "remedy", "evidence")
FINDING_COLUMNS = (
    *("op_name", "variant", "dtype", "transform", "cause", "blame", "known", "cases", "case_id"),
    *("worst_input", "subject_value", "baseline_value", "true_value"),
    *("ulp", "excess", "bits_kept", "elements", "coverage", "detail", "subject", "baseline", "job", "reason"),
    *("verdict", "source", "stack", "equation"),
    *INVESTIGATED,
    *("baseline_source", "baseline_stack", "function", "module", "share", "error", "reach"),
)
_NUMBERS = re.compile(r"([-+0-9.,; ejx\[\]]|inf|nan|values|one|NaN|infinite|at|True|False)*")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) and not _NUMBERS.fullmatch(value):
        return "'" + value
    return value


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(row[name]) for name in columns] for row in rows)


def write_results_csv(path: Path, reviews: Sequence[Review]) -> None:
    write_csv(path, _RESULT_COLUMNS, (row for one in reviews for row in rows_of(one.table, _RESULT_COLUMNS)))


def write_parquet(path: Path, reviews: Sequence[Review]) -> None:
    """Its metadata hold all else that `mode=report` needs."""
    metadata = {
        PROVENANCE_KEY: {one.job: one.provenance for one in reviews},
        INVESTIGATIONS_KEY: {finding.key: finding.cells for one in reviews for finding in one.findings},
        KNOWN_KEY: {
            one.job: as_file(as_written(entry) for entry in one.entries if not entry.shipped)
            for one in reviews
        },
    }
    schema = RESULTS.with_metadata({key: json.dumps(value) for key, value in metadata.items()})
    with pq.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        for one in reviews:
            writer.write_table(one.table, row_group_size=1 << 14)


def write_findings_csv(path: Path, reviews: Sequence[Review]) -> None:
    listed = [finding for one in reviews for finding in one.listed]
    write_csv(path, FINDING_COLUMNS, map(finding_row, sorted(listed, key=_is_unchecked_and_rank)))


def _is_unchecked_and_rank(finding: Finding) -> tuple[object, ...]:
    return finding.fault.cause is Cause.UNCHECKED, finding.rank


def findings_table(review: Review) -> pa.Table:
    """What was found or not checked, with each in words.

    The metadata have the report's notes, and what the console says of each row.
    """
    findings = [one for one in review.listed if not one.known]
    rows = [{**finding_row(one), "summary": one.summary} for one in findings]
    said = [
        (words_key(row), one.line(row["dtype"]), one.details) for row, one in zip(rows, findings, strict=True)
    ]
    types = {field.name: field.type for field in (*RESULTS, *FAULT)} | {
        "known": pa.bool_(),
        "cases": pa.int64(),
    }
    schema = pa.schema([(name, types.get(name, pa.string())) for name in (*FINDING_COLUMNS, "summary")])
    notes = "\n".join(filter(None, [*review.notes, review.conclusion]))
    return pa.Table.from_pylist(rows, schema.with_metadata({NOTES_KEY: notes, WORDS_KEY: json.dumps(said)}))


def words_key(row: Row) -> str:
    """By this a row finds its words again, wherever a filter or a sort has put it."""
    return " ".join(str(row.get(column) or "") for column in ("case_id", "verdict", "source", "summary"))


def all_findings(reviews: Sequence[Review]) -> list[Finding]:
    return sorted((finding for one in reviews for finding in one.findings), key=lambda finding: finding.rank)


def finding_row(finding: Finding) -> Row:
    return {
        **finding.row,
        **words.cell(finding.fault),
        **{column: finding.name(column) for column in finding.names},
        "known": finding.known is not None,
        "cases": finding.cases,
        "reach": str(finding.fault.reach),
        **{column: finding.cells.get(column, "") for column in INVESTIGATED},
        "reason": finding.known.reason if finding.known else "",
    }
