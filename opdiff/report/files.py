"""The files of a report."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from opdiff.report import profiles
from opdiff.report.markdown import write_markdown
from opdiff.report.review import Review
from opdiff.report.tables import write_csv, write_findings_csv, write_parquet, write_results_csv

LOG_NAME = "opdiff.log"
_WRITERS = {
    "precision_report.parquet": write_parquet,
    "precision_report.csv": write_results_csv,
    "precision_report.md": write_markdown,
    "findings.csv": write_findings_csv,
}
_EXHAUSTIVE = {
    "exhaustive_summary.csv": (profiles.SUMMARY_COLUMNS, profiles.summaries),
    "exhaustive_histogram.csv": (profiles.HISTOGRAM_COLUMNS, profiles.histograms),
    "exhaustive_binades.csv": (profiles.BINADE_COLUMNS, profiles.binades),
}


def write_reports(folder: Path, reviews: Sequence[Review]) -> None:
    """The old files stay until all of the new ones are whole, and none of them outlasts that."""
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
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    for name in _EXHAUSTIVE.keys() - writers.keys():
        (folder / name).unlink(missing_ok=True)
