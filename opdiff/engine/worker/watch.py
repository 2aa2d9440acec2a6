"""Evidence that outlives a worker: which case and stage it was running, and how it ended."""

import faulthandler
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from opdiff.engine.worker.timer import killing_timer
from opdiff.errors import Poisoned
from opdiff.judge import Status

_MARK_BYTES = 1024
_LOG_BYTES = 1 << 16
_LEAST_SECONDS = 1e-3
_PROGRESS = ".progress"
_FILES = (".mark", ".trace", ".timeout", ".log")
_POISONED = "Poisoned: "
_FATAL_SIGNAL = re.compile(r"Fatal Python error: (.*)")


@dataclass(frozen=True)
class Death:
    case_id: str
    stage: str
    status: Status | None
    """None if nothing in the process saw it coming, as when the kernel kills it for memory."""
    reason: str
    log: str


class Watch:
    """Notes what runs, and ends a call that hangs. With no `stem` it does neither, for a debugger."""

    def __init__(self, stem: Path | None) -> None:
        self._stem = stem
        self._open = ExitStack()
        self._running: list[tuple[str, str, float]] = []
        """The case, stage and deadline of each call that has not returned, the innermost last."""

    def __enter__(self) -> "Watch":
        if self._stem:
            self._mark_file, self._trace, timeout_trace, log = (
                self._open.enter_context(self._stem.with_suffix(suffix).open("wb", buffering=0))
                for suffix in _FILES
            )
            self._open.enter_context(redirected_output(log.fileno()))
            self._open.callback(faulthandler.disable)
            self._kill_after = self._open.enter_context(killing_timer(timeout_trace))
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    @contextmanager
    def running(self, case_id: str, stage: str, timeout: float) -> Iterator[None]:
        """A call within another has a timeout of its own, and its time does not count for the outer one."""
        if self._stem is None:
            yield
            return
        start = time.monotonic()
        self._running.append((case_id, stage, start + timeout))
        self._arm(case_id, stage, timeout)
        try:
            yield
        except Poisoned as error:
            self._trace.write(f"{_POISONED}{error}".encode())
            os._exit(1)  # Only a new process gets a working device.
        finally:
            self._kill_after(0)
            self.mark("", "")
            self._running.pop()
            if self._running:
                case_id, stage, deadline = self._running[-1]
                left = max(deadline - start, _LEAST_SECONDS)
                self._running[-1] = case_id, stage, time.monotonic() + left
                self._arm(case_id, stage, left)

    def _arm(self, case_id: str, stage: str, timeout: float) -> None:
        self.mark(case_id, stage)
        # Anew each time, because gmpy2 replaces the handler of SIGFPE with one that aborts.
        faulthandler.disable()
        faulthandler.enable(self._trace)
        self._kill_after(timeout)

    def tell(self, progress: str) -> None:
        """For a driver on this machine, which shows it during a long task."""
        if self._stem:
            # Over the last one, so that a reader never finds the file empty.
            file = os.open(self._stem.with_suffix(_PROGRESS), os.O_WRONLY | os.O_CREAT, 0o600)
            with open(file, "w") as opened:
                opened.write(progress.ljust(_MARK_BYTES))

    def mark(self, case_id: str, stage: str) -> None:
        """Say what runs now, within the time that `running` has set."""
        if self._stem:
            os.pwrite(self._mark_file.fileno(), f"{stage}\n{case_id}".encode().ljust(_MARK_BYTES), 0)


@contextmanager
def redirected_output(target: int) -> Iterator[None]:
    """At the level of file descriptors, where XLA and Ray write."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        _point({1: target, 2: target})
        yield
    finally:
        _point(saved)
        for copy in saved.values():
            os.close(copy)


def _point(targets: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for descriptor, target in targets.items():
        os.dup2(target, descriptor)


def progress_in(folder: Path) -> str:
    """What the latest task with its files there has told."""
    with suppress(OSError, ValueError):
        return max(folder.glob(f"*{_PROGRESS}"), key=os.path.getmtime).read_text().strip()
    return ""


def take_evidence(stem: Path) -> Death:
    """Read and remove what a watch left. `case_id` is empty if no case was running."""
    mark, trace, timeout_trace, log = (_take(stem.with_suffix(suffix)) for suffix in _FILES)
    stage, _, case_id = mark.strip().partition("\n")
    status, reason = None, ""
    if trace.startswith(_POISONED):
        status, reason = Status.CRASH, f"left its device unusable ({trace.removeprefix(_POISONED)})"
    elif timeout_trace:
        status, reason = Status.TIMEOUT, "did not end in time"
        trace = f"Timeout!\n{timeout_trace}"
    elif fatal := _FATAL_SIGNAL.search(trace):
        status, reason = Status.CRASH, f"killed its process ({fatal[1]})"
    return Death(case_id, stage, status, reason, log + trace)


def _take(path: Path) -> str:
    if not path.exists():
        return ""
    text = path.read_text(errors="replace")
    path.unlink()
    return text[-_LOG_BYTES:]
