"""The files of a report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from opdiff.report import profiles
from opdiff.report.markdown import write_markdown
from opdiff.report.review import Review
from opdiff.report.tables import write_csv, write_findings_csv, write_parquet, write_results_csv

LOG_NAME = "opdiff.log"
EVIDENCE = "evidence"
_ATTACHMENTS = {EVIDENCE: ("*/*.mlir", "*/*.hlo", "*/*.diff")}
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
        _attach(folder, {name: text for one in reviews for name, text in one.files.items()})
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    for name in _EXHAUSTIVE.keys() - writers.keys():
        (folder / name).unlink(missing_ok=True)


def _attach(folder: Path, files: Mapping[str, str]) -> None:
    """Those of an earlier run go, so that none is taken for this run's. Other kinds of file stay."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for name, patterns in _ATTACHMENTS.items():
        for path in [path for pattern in patterns for path in (folder / name).glob(pattern)]:
            if path.relative_to(folder).as_posix() not in files:
                path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
