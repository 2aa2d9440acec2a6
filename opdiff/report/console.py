"""What a run says on the terminal."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from opdiff.judge import Status
from opdiff.report.findings import Finding, op_label
from opdiff.report.profiles import summaries
from opdiff.report.published import TPUS, far_worse, worse_on_tpu
from opdiff.report.review import Review, previewed_chips
from opdiff.report.schema import Row

PROBLEMS_VARIABLE = "OPDIFF_PROBLEMS"
"""Names a file in which `opdiff.run` gets the problems, apart from all else that is printed."""
_PLAIN_SECONDS = 10.0
_MOST_DTYPES = 2
_MOST_REMARKS = _MOST_UNCHECKED = 12
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return _CONTROL.sub(" ", text)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that leaves early, as `head` does, changes neither the run nor its exit code."""
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


class Terminal:
    """Results go to `out`. Progress and notices go to `err`."""

    def __init__(self, out: TextIO, err: TextIO) -> None:
        self._out, self._err = (_Console(file=file, soft_wrap=True, highlight=False) for file in (out, err))

    def say(self, text: str = "", style: str = "") -> None:
        self._out.print(Text(plain(text), style))

    def notice(self, text: str) -> None:
        self._err.print(Text(f"opdiff: {plain(text)}"))

    def problem(self, text: str) -> None:
        """Why a job was refused or did not finish."""
        self.notice(text)
        if path := os.environ.get(PROBLEMS_VARIABLE):
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                print(plain(text), file=file)

    @contextmanager
    def progress(self, label: str, done: int, total: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes the number of cases that have just ended."""
        if self._err.is_terminal:
            columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
            with Progress(
                *columns, console=self._err, transient=True, redirect_stdout=False, redirect_stderr=False
            ) as bar:
                task = bar.add_task(escape(plain(label)), total=total, completed=done)
                yield lambda cases: bar.advance(task, cases)
            return
        told = time.monotonic()

        def advance(cases: int) -> None:
            nonlocal done, told
            done += cases
            if done == total or time.monotonic() - told >= _PLAIN_SECONDS:
                told = time.monotonic()
                self.notice(f"{label}: {done} of {total} cases")

        yield advance

    def summarise(self, review: Review) -> None:
        fresh = [finding for finding in review.findings if not finding.known]
        known = [finding for finding in review.findings if finding.known]
        heading = _count(len(fresh), "finding")
        self.say(f"{review.job}: {heading}" if review.job else heading, "bold")
        groups = _grouped(fresh)
        for group, line in zip(groups, aligned(list(map(_cells, groups))), strict=True):
            self.say(line)
            for detail in group[0].details:
                self.say(f"    {detail}")
        for note in review.notes:
            self.say(note)
        if conventions := [finding for finding in known if finding.known and finding.known.shipped]:
            self.say()
            self.say("Known conventions", "bold")
            by_reason = {one.known.reason: one for one in reversed(conventions) if one.known}
            for reason, finding in reversed(by_reason.items()):
                self.say(f"{reason} Example: {finding.row['op_name']} {finding.summary}")
        if remarks := review.remarks():
            self.say()
            self.say(f"Remarks on {_count(len(remarks), 'lowered program')}", "bold")
            for line in aligned(remarks[:_MOST_REMARKS], widest=60):
                self.say(line)
        if swept := list(summaries([review])):
            self.say()
            self.say("Largest errors over float32 bit patterns", "bold")
            for line in aligned([_sweep_cells(row) for row in swept]):
                self.say(line)
        if "tpu" in previewed_chips(review.table) and (worse := worse_on_tpu([review])):
            self.say()
            self.say("Far worse on a TPU, by the figures that the JAX project publishes", "bold")
            for tpu, name in TPUS.items():
                ops = [f"{row['op']} {row['dtype']} {row[tpu]:g}" for row in worse if far_worse(row, tpu)]
                if ops:
                    self.say(f"{name}, in ULP: {', '.join(ops)}")
        unchecked = review.not_checked()
        for line in unchecked[:_MOST_UNCHECKED]:
            self.say(f"not checked: {line}", "yellow")
        if more := len(unchecked[_MOST_UNCHECKED:]):
            self.say(f"not checked: {more} more, which the reports list", "yellow")
        for entry in review.stale:
            self.say(
                f"stale: {entry.origin} no longer applies, since its cases pass ({entry.reason})", "yellow"
            )
        counts = ", ".join(f"{review.counts[status]} {status}" for status in Status if review.counts[status])
        self.say()
        self.say(f"{_count(len(review.table), 'case')}: {counts}. {_count(len(known), 'known finding')}.")
        if review.conclusion:
            self.say(review.conclusion, "bold")


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"


def _sweep_cells(row: Row) -> list[str]:
    worst = "" if row["max_ulp"] is None else f"{row['max_ulp']:.4g} ULP at {row['worst_input']:.9g}"
    return [op_label(row), row["runner"], worst, row["coverage"], row["failures"]]


def _grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    """One line serves all variants and dtypes that have an op's fault."""
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.group].append(finding)
    return list(groups.values())


def _cells(group: Sequence[Finding]) -> list[str]:
    example = next((finding for finding in group if finding.row["dtype"] == "float32"), group[0])
    dtypes = list(dict.fromkeys(finding.row["dtype"] for finding in (example, *group)))
    shown = ",".join(dtypes) if len(dtypes) <= _MOST_DTYPES else f"{dtypes[0]} +{len(dtypes) - 1}"
    return example.line(shown)


def aligned(rows: Sequence[Sequence[str]], widest: int = 24) -> Iterator[str]:
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
