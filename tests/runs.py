"""Running opdiff as a user does, and reading what it leaves."""

import csv
import hashlib
import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import h5py
import psutil

ROOT = Path(__file__).parent.parent
PLANTED = "plugins=tests.planted"


@dataclass
class Run:
    code: int
    out: str
    err: str
    folder: Path

    def table(self, name, out="output"):
        with (self.folder / out / "reports" / name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    @property
    def rows(self):
        assert self.code in (0, 1), self.err
        return self.table("precision_report.csv")

    @property
    def findings(self):
        assert self.code in (0, 1), self.err
        return self.table("findings.csv")

    @property
    def verdicts(self):
        return {
            (one["op_name"], one["cause"], one["blame"]) for one in self.findings if one["known"] == "False"
        }

    @property
    def dump(self):
        return self.folder / "output/dumps/dump.h5"

    def refused(self, *words):
        assert self.code == 2, self.out + self.err
        assert len(self.err.splitlines()) == 1 and self.err.startswith("opdiff: "), self.err
        for word in words:
            assert word in self.err, self.err


def dump_arrays(path):
    """For each case in a dump, digests of its arrays. Read with h5py alone."""
    with h5py.File(path) as file:
        heap, blobs = file["heap"][()], file["blobs"][()]
        lines = [json.loads(line) for line in file["index"][()].tobytes().splitlines()]

    def digest(array):
        offset, size, _ = blobs[array["blob"]]
        return array["dtype"], array["shape"], hashlib.sha256(heap[offset : offset + size]).hexdigest()

    arrays = {line["id"]: [digest(one) for one in line["inputs"] + line["outputs"]] for line in lines}
    assert len(arrays) == len(lines), "a case is stored twice"
    return arrays


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return result


class Command:
    """`python -m opdiff` as a process. All its descendants carry a mark in their environment."""

    def __init__(self, folder, *arguments, environment=None, launcher=()):
        self.folder, self.mark = folder, uuid.uuid4().hex
        variables = {
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "OPDIFF_TEST_MARK": self.mark,
            **(environment or {}),
        }
        self.process = subprocess.Popen(
            [*launcher, sys.executable, "-m", "opdiff", *arguments],
            cwd=folder,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, seconds=400):
        try:
            out, err = self.process.communicate(timeout=seconds)
        finally:
            self.process.kill()
        return Run(self.process.returncode, out, err, self.folder)

    def finished_shards(self):
        return list(self.folder.glob("output/*/unfinished/*/*.h5"))

    def wait_for_shards(self, count):
        def enough():
            assert self.process.poll() is None, self.finish()
            return len(self.finished_shards()) >= count

        wait_until(enough, f"{count} shards are finished")

    def survivors(self):
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get("OPDIFF_TEST_MARK") == self.mark
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]
