"""Running a sweep and reading a dump from Python."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from opdiff.cases import Array
from opdiff.cli.compose import NOW_VARIABLE, compose_points
from opdiff.cli.convert import to_settings
from opdiff.cli.flags import read_flags
from opdiff.cli.keys import leaves
from opdiff.errors import ExitCode, Refusal, Unfinished
from opdiff.report.files import RESULTS_NAME
from opdiff.scratch import scratch_folder
from opdiff.store import Dump, find_dump
from opdiff.terminal import PROBLEMS_VARIABLE

_LAST_CHARACTERS = 2000


def run(*arguments: str, **settings: object) -> pa.Table:
    """Run a sweep as the command line does, and return its results, with a row for each case.

    A list is a list key's value, and a dict gives the fields of a key: `tolerance={"ulp32": 4}`.
    The sweep has a process of its own, so the caller's JAX and Ray stay as they are.
    """
    typed = [*arguments, *_as_arguments(settings)]
    composed = compose_points(typed)
    points = [to_settings(point, typed) for point in composed]
    if read_flags(typed).runs_nothing or any(point.mode == "list" for point in points):
        raise Refusal("mode=list, and the flags that only print, have no results to return.")
    # The same time, so that both processes mean one folder by `${now:...}`.
    _run_to_the_end(typed, {NOW_VARIABLE: composed[0].now.isoformat()})
    folders = dict.fromkeys(point.report_dir for point in points)
    return pa.concat_tables(pq.read_table(folder / RESULTS_NAME) for folder in folders)


def _run_to_the_end(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    with scratch_folder() as folder:
        (problems := folder / "problems").touch()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        ended = subprocess.run(
            [sys.executable, "-m", "opdiff", *arguments],
            env={**os.environ, **variables, "PYTHONPATH": path, PROBLEMS_VARIABLE: str(problems)},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        causes = problems.read_text("utf-8").splitlines()
    if causes:
        raise (Refusal if ended.returncode == ExitCode.REFUSED else Unfinished)(" ".join(causes))
    # Python's own exit code for an error is that of findings, and the folder may hold older results.
    if ended.returncode not in (ExitCode.FINISHED, ExitCode.FINDINGS) or "\nreports: " not in ended.stdout:
        code = ended.returncode
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        raise Unfinished(f"the sweep's process {how}. It last wrote:\n{ended.stderr[-_LAST_CHARACTERS:]}")


def _as_arguments(settings: Mapping[str, object]) -> Iterator[str]:
    for key, value in leaves(settings):
        yield (
            f"{key}=[{','.join(map(str, value))}]" if isinstance(value, list | tuple) else f"{key}={value!s}"
        )


@dataclass(frozen=True)
class StoredCase:
    """The first axis of each array counts the calls that the case made."""

    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    runner: str
    status: str
    reason: str


class StoredCases(Mapping[str, StoredCase]):
    """By case id. Arrays are read, and checked, when their case is asked for."""

    def __init__(self, dump: Dump) -> None:
        self._dump, self._entries = dump, {entry.case.id: entry for entry in dump.entries()}
        self.provenance: dict[str, Any] = dump.provenance

    def __getitem__(self, case_id: str) -> StoredCase:
        (record,) = self._dump.records([self._entries[case_id]])
        outcome = record.outcome
        return StoredCase(
            record.inputs, outcome.outputs, record.site.runner, str(outcome.status), outcome.reason
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


@contextmanager
def open_dump(path: str | os.PathLike[str]) -> Iterator[StoredCases]:
    """`path` is a dump, or the folder that holds `dump.h5`. No stored program is run."""
    with Dump(find_dump(Path(path))) as dump:
        yield StoredCases(dump)
