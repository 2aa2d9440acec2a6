"""Temporary folders that a later run removes if their process was killed."""

import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

PREFIX = "opdiff-"
_MARK = ".opdiff.scratch"


@contextmanager
def scratch_folder(parent: Path | str | None = None) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        hold(folder := Path(name)),
    ):
        remove_abandoned(folder.parent)
        yield folder


def hold(folder: Path) -> IO[bytes]:
    """Mark a folder as in use while the returned file is open. The system closes it if we are killed."""
    # The mark appears already locked. Each process has its own, since several may share the folder.
    draft = folder / uuid.uuid4().hex
    file = draft.open("wb")
    fcntl.flock(file, fcntl.LOCK_EX)
    draft.rename(draft.with_name(f"{_MARK}-{draft.name}"))
    return file


def remove_abandoned(parent: Path) -> None:
    """Only this user's folders that have a mark, and whose marks nobody holds."""
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):  # A mark is held, or another run was faster.
            marks = list(folder.glob(f"{_MARK}-*")) if folder.lstat().st_uid == os.getuid() else []
            for mark in marks:
                with mark.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if marks:
                shutil.rmtree(folder)
