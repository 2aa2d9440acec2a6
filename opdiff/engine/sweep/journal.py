"""The finished shards of a run, from which the same command resumes it."""

import hashlib
import json
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from opdiff.engine.sweep.folders import remove_if_empty
from opdiff.report.schema import from_bytes
from opdiff.store import Dump
from opdiff.store.hdf5 import Unreadable

FOLDER_NAME = "unfinished"


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def _identity(file: Path) -> str:
    state = file.stat()
    return f"{state.st_size} {state.st_mtime_ns}"


class Journal:
    """A folder for each command. A shard's name starts with the fingerprint of the software that made it."""

    def __init__(self, parent: Path, command: str) -> None:
        self.folder = parent / FOLDER_NAME / command
        self.inbox = self.folder / "inbox"
        self.shards: list[Path] = []
        self.tables: list[pa.Table] = []
        self.machines: list[Mapping[str, str]] = []
        self._software = ""

    def open_inbox(self) -> None:
        shutil.rmtree(self.inbox, ignore_errors=True)
        self.inbox.mkdir(parents=True)

    def close_inbox(self) -> None:
        shutil.rmtree(self.inbox, ignore_errors=True)
        remove_if_empty(self.folder)
        remove_if_empty(self.folder.parent)

    def resume(self, software: Any, planned: Collection[str]) -> set[str]:
        """The ids of the cases that need not run again. Shards that are damaged or foreign are removed."""
        self._software, done = fingerprint(software), set[str]()
        for path in sorted(self.folder.glob("*.h5")):
            try:
                with Dump(path) as shard:
                    shard.verify()
                    shard.section("index")
                    table, machine = from_bytes(shard.section("results")), shard.provenance["hardware"]
            except Unreadable:
                path.unlink()
                continue
            ids = table["case_id"].to_pylist()
            if path.name.startswith(self._software) and all(
                one in planned and one not in done for one in ids
            ):
                done.update(ids)
                self.adopt(path, table, machine)
            else:
                path.unlink()
        return done

    def keep(self, shard: Path, table: pa.Table, machine: Mapping[str, str], position: int) -> None:
        """`position` is that of the batch's first case in the plan, which puts the shards in order."""
        self.folder.joinpath(self._merged_mark).unlink(missing_ok=True)
        self.adopt(shard.replace(self.folder / f"{self._software}-{position:09d}.h5"), table, machine)

    def adopt(self, shard: Path, table: pa.Table, machine: Mapping[str, str]) -> None:
        """Where it lies. One outside the folder serves this run alone."""
        self.shards.append(shard)
        self.tables.append(table)
        if machine not in self.machines:
            self.machines.append(machine)

    @property
    def _merged_mark(self) -> str:
        return f"{self._software}.merged"

    def is_merged(self, dump: Path) -> bool:
        """Whether `dump` is still this run's. Merging twice would push the old one out of its backup."""
        with suppress(FileNotFoundError):
            return (self.folder / self._merged_mark).read_text() == _identity(dump)
        return False

    def mark_merged(self, dump: Path) -> None:
        (self.folder / self._merged_mark).write_text(_identity(dump))

    def discard(self) -> None:
        (self.folder / self._merged_mark).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        remove_if_empty(self.folder.parent)
