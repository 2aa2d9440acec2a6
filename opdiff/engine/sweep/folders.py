"""One run at a time in a folder."""

import fcntl
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opdiff.errors import Refusal
from opdiff.scratch import remove_abandoned

_LOCK_NAME = ".opdiff.lock"


@contextmanager
def claimed(folders: Iterable[Path]) -> Iterator[None]:
    """Make and lock the folders. New ones that stay empty go again, so a refusal leaves no trace."""
    with ExitStack() as claims:
        for folder in sorted({folder.resolve() for folder in folders}):
            try:
                for missing in reversed([one for one in (folder, *folder.parents) if not one.exists()]):
                    missing.mkdir(exist_ok=True)
                    claims.callback(remove_if_empty, missing)
                claims.enter_context(_locked(folder))
                remove_abandoned(folder)
            except OSError as error:
                raise Refusal(f"cannot write to {folder}: {error.strerror}.") from error
        yield


def check_writable(folder: Path, files: Iterable[str] = (), folders: Iterable[str] = ()) -> None:
    """Refuse unless the folder can be made, with files and folders of these names. This leaves no trace."""
    try:
        nearest = next(one for one in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(one))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise Refusal(f"cannot write to {folder}: {error.strerror}.") from error
    for name in files:
        if (folder / name).is_dir():
            raise Refusal(f"cannot write {folder / name}, since a folder has that name.")
    for name in folders:
        check_writable(folder / name)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    path = folder / _LOCK_NAME
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(file.fileno()).st_nlink:
                # Its holder removed this file just now, so others would not see our lock.
                raise BlockingIOError
        except BlockingIOError:
            raise Refusal(
                f"another opdiff run is using {folder}. Wait for it, or choose another out=."
            ) from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
