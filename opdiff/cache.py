"""`cache_dir`: answers on disk that can always be worked out again."""

import hashlib
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

_DIGEST_BYTES = 32


class Content(StrEnum):
    PROGRAMS = "xla"
    VERDICTS = "verdicts"
    INDEX = "index"


def cache_folder(root: str, content: Content, identity: Mapping[str, str]) -> Path:
    """`identity` has what all of its entries depend on, such as the CPU and the versions."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Path(root).expanduser() / f"{content}-{digest[:16]}"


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
    draft.write_bytes(hashlib.sha256(data).digest() + data)
    draft.replace(path)


def prune(root: str, limit: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit in `limit` bytes."""
    entries = []
    for content in Content:
        for path in Path(root).expanduser().glob(f"{content}-*/*-cache"):
            with suppress(FileNotFoundError):  # Another run may be pruning too.
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
