"""The files of a report."""

from collections.abc import Callable, Sequence
from pathlib import Path

from opdiff.report.markdown import write_markdown
from opdiff.report.review import Review
from opdiff.report.tables import write_findings_csv, write_parquet, write_results_csv

LOG_NAME = "opdiff.log"
_WRITERS: dict[str, Callable[[Path, Sequence[Review]], None]] = {
    "precision_report.parquet": write_parquet,
    "precision_report.csv": write_results_csv,
    "precision_report.md": write_markdown,
    "findings.csv": write_findings_csv,
}


def write_reports(folder: Path, reviews: Sequence[Review]) -> None:
    """The old files stay until all of the new ones are whole."""
    drafts = {name: folder / f".{name}.partial" for name in _WRITERS}
    try:
        for name, write in _WRITERS.items():
            write(drafts[name], reviews)
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
