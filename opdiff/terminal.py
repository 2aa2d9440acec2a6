"""Writing to the terminal. It imports little, so that a refusal does not wait for NumPy or JAX."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

PROBLEMS_VARIABLE = "OPDIFF_PROBLEMS"
"""Names a file in which `opdiff.run` gets the problems, apart from all else that is printed."""
_PLAIN_SECONDS = 10.0
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return _CONTROL.sub(" ", text)


def aligned(rows: Sequence[Sequence[str]], widest: int = 24) -> Iterator[str]:
    widths = [min(max(map(len, column)), widest) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()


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
    def activity(self, label: str, detail: Callable[[], str]) -> Iterator[None]:
        """For long work of unknown length. `detail()` says how far it is, or is empty."""
        start, ended = time.monotonic(), threading.Event()

        def text() -> str:
            return ", ".join(filter(None, [f"{label}: {time.monotonic() - start:.0f} s", detail()]))

        def tell() -> None:
            while not ended.wait(_PLAIN_SECONDS):
                self.notice(text())

        if self._err.is_terminal:
            with Live(
                console=self._err,
                get_renderable=lambda: Text(plain(text())),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            ):
                yield
            return
        (thread := threading.Thread(target=tell, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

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
