"""The files of a report."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opdiff.names import file_name
from opdiff.report import profiles
from opdiff.report.html import write_html
from opdiff.report.junit import write_junit
from opdiff.report.markdown import write_markdown
from opdiff.report.review import Review
from opdiff.report.tables import (
    INVESTIGATIONS_KEY,
    write_csv,
    write_findings_csv,
    write_parquet,
    write_results_csv,
)

LOG_NAME = "opdiff.log"
RESULTS_NAME = "precision_report.parquet"
EVIDENCE, REPRO = "evidence", "repro"
_ATTACHMENTS = (
    *(f"{EVIDENCE}/*/{name}" for name in ("stablehlo.mlir", "optimised.hlo", "lowering.diff")),
    f"{REPRO}/repro-*.py",
)
_WRITERS = {
    RESULTS_NAME: write_parquet,
    "precision_report.html": write_html,
    "junit.xml": write_junit,
    "precision_report.csv": write_results_csv,
    "precision_report.md": write_markdown,
    "findings.csv": write_findings_csv,
}
_EXHAUSTIVE = {
    "exhaustive_summary.csv": (profiles.SUMMARY_COLUMNS, profiles.summaries),
    "exhaustive_histogram.csv": (profiles.HISTOGRAM_COLUMNS, profiles.histograms),
    "exhaustive_binades.csv": (profiles.BINADE_COLUMNS, profiles.binades),
}
REPORT_NAMES = (*_WRITERS, *_EXHAUSTIVE, LOG_NAME)


def evidence_folder(job: str, case_id: str) -> str:
    """Relative to the report folder."""
    return f"{EVIDENCE}/{file_name(f'{job}/{case_id}' if job else case_id)}"


def write_reports(folder: Path, reviews: Sequence[Review]) -> None:
    """The old files are replaced or removed only once all of the new ones are whole."""
    writers: dict[str, Callable[[Path], None]] = {
        name: partial(write, reviews=reviews) for name, write in _WRITERS.items()
    }
    if any(profiles.summaries(reviews)):
        for name, (columns, rows) in _EXHAUSTIVE.items():
            writers[name] = partial(write_csv, columns=columns, rows=rows(reviews))
    drafts = {name: folder / f".{name}.partial" for name in writers}
    try:
        for name, write in writers.items():
            write(drafts[name])
        _attach(folder, {name: text for one in reviews for name, text in one.files.items()})
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    for name in _EXHAUSTIVE.keys() - writers.keys():
        (folder / name).unlink(missing_ok=True)


def _attach(folder: Path, files: Mapping[str, str]) -> None:
    """Write scripts and evidence, and remove those of an earlier run."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for path in _attachments(folder):
        if path.relative_to(folder).as_posix() not in files:
            path.unlink()
            with suppress(OSError):
                path.parent.rmdir()


def _attachments(folder: Path) -> list[Path]:
    """The files that the folder's results refer to. Any other is the user's, whatever its name."""
    try:
        findings = json.loads(pq.read_schema(folder / RESULTS_NAME).metadata[INVESTIGATIONS_KEY]).values()
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        return []
    listed = {folder / cells[key] for cells in findings for key in (REPRO, EVIDENCE) if key in cells}
    found = (path for pattern in _ATTACHMENTS for path in folder.glob(pattern))
    return [path for path in found if path in listed or path.parent in listed]


def attached(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in _attachments(folder)}
