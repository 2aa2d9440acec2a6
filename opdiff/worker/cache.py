"""The folder of compiled programs."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def cache_folder(root: str, identity: Mapping[str, str]) -> Path:
    """One for each CPU, device, version and set of flags."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Path(root).expanduser() / f"xla-{digest[:16]}"


def prune(root: str, limit: int) -> None:
    """Remove the programs that were used longest ago, until the rest fit in `limit` bytes."""
    programs = []
    for path in Path(root).expanduser().glob("xla-*/*-cache"):
        with suppress(FileNotFoundError):  # Another run may be pruning too.
            status = path.stat()
            programs.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    for _, size, path in sorted(programs, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
