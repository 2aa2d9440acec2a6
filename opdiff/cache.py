"""`cache_dir`: answers on disk that can always be worked out again."""

import hashlib
import json
import os
import pickle
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

_DIGEST_BYTES = 32
_NAME_DIGITS = 16
_SIZES = "opdiff-sizes"


class Content(StrEnum):
    PROGRAMS = "xla"
    VERDICTS = "verdicts"
    INDEX = "index"


def cache_folder(root: str, content: Content, identity: Mapping[str, str]) -> Path:
    """`identity` has what all of its entries depend on, such as the CPU and the versions."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Path(os.path.expanduser(root)) / f"{content}-{digest[:_NAME_DIGITS]}"


def entry_path(folder: Path, key: str) -> Path:
    return folder / f"{hashlib.sha256(key.encode(errors='backslashreplace')).hexdigest()}-cache"


def read_checked(path: Path) -> bytes:
    stored = path.read_bytes()
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(data).digest() != digest:
        raise ValueError("it does not match its checksum")
    return data


def write_checked(path: Path, data: bytes) -> None:
    """Another process sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}-cache")
    try:
        draft.write_bytes(hashlib.sha256(data).digest() + data)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)  # It would hold the last of a full disk, which the reports need.
        raise


def recall(path: Path) -> Any:
    """What `remember` wrote there, or None if that is missing or damaged."""
    try:
        return pickle.loads(read_checked(path))
    except (OSError, ValueError, pickle.UnpicklingError):
        return None


def remember(path: Path, answer: object) -> None:
    with suppress(OSError):  # A full disk must not fail the run.
        write_checked(path, pickle.dumps(answer))


class _Entry(NamedTuple):
    used: float
    size: int
    path: str


def prune(root: str, limit: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit in `limit` bytes of disk."""
    top, folders = Path(os.path.expanduser(root)), []
    with suppress(OSError):  # A cache that is read-only, or another user's, must not fail the run.
        folders = [one for content in Content for one in top.glob(f"{content}-{'[0-9a-f]' * _NAME_DIGITS}")]
    if not folders or _total_size(folders, top / _SIZES) <= limit:
        return
    for entry in sorted((entry for folder in folders for entry in _entries(folder)), reverse=True):
        limit -= entry.size
        if limit < 0:
            with suppress(OSError):
                Path(entry.path).unlink()


def _total_size(folders: list[Path], memo: Path) -> int:
    """Only a folder that has changed is counted again, since that takes a second for 200,000 entries."""
    known, sizes = recall(memo) or {}, {}
    for folder in folders:
        with suppress(OSError):
            state = f"{folder.name} {folder.stat().st_mtime_ns}"
            sizes[state] = known[state] if state in known else sum(entry.size for entry in _entries(folder))
    if sizes != known:
        remember(memo, sizes)
    return sum(sizes.values())


def _entries(folder: Path) -> Iterator[_Entry]:
    with suppress(OSError), os.scandir(folder) as files:
        for file in (file for file in files if file.name.endswith("-cache")):
            with suppress(FileNotFoundError):  # Another run may be pruning too.
                status = file.stat()
                size = max(status.st_size, status.st_blocks * 512)
                yield _Entry(max(status.st_atime, status.st_mtime), size, file.path)
