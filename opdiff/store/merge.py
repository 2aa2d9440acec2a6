"""From shards to the one dump of a run."""

import json
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opdiff.store.index import encode
from opdiff.store.reader import DUMP_NAME, Dump
from opdiff.store.writer import DISPOSABLE, Heap, as_dump, write_file

PREVIOUS_NAME = "dump.previous.h5"
_MOST_COPIED = 1 << 27


def merge(
    shards: Sequence[Path], target: Path, provenance: Mapping[str, Any], ids: Container[str] | None = None
) -> None:
    """Of all cases, or of those with these `ids`. Each distinct array is stored once.

    Only the index is held in memory. A single large and disposable shard is not copied, but moved.
    """
    described = json.dumps(provenance).encode()
    heap, index, version, can_move = Heap(), bytearray(), 1, len(shards) == 1
    fresh: dict[Path, list[int]] = {path: [] for path in shards}
    for path in shards:
        with Dump(path) as shard:
            every, blobs, numbers = list(shard.entries()), shard.blobs.tolist(), {}
            can_move = can_move and DISPOSABLE in shard.provenance
        entries = [entry for entry in every if ids is None or entry.case.id in ids]
        can_move &= len(entries) == len(every)
        for blob in sorted({blob for entry in entries for blob in entry.blobs}):
            (_, size, digest), placed = blobs[blob], len(heap)
            numbers[blob] = heap.place(digest, size)
            if len(heap) > placed:
                fresh[path].append(blob)
        for entry in entries:
            index += encode(entry, numbers.__getitem__)
            version = max(version, entry.format_version)
    if can_move and heap.size > _MOST_COPIED:
        as_dump(shards[0].replace(target), described)
    else:
        write_file(target, heap, _pieces(fresh), {"index": index, "provenance": described}, version)


def _pieces(fresh: Mapping[Path, list[int]]) -> Iterator[memoryview]:
    for path, blobs in fresh.items():
        with Dump(path) as shard:
            yield from shard.contents(blobs)


def install(merged: Path, folder: Path) -> None:
    """Make `merged` the folder's dump, and keep the one that it replaces."""
    with merged.open("rb") as file:
        os.fsync(file.fileno())
    current, spare = folder / DUMP_NAME, merged.with_name(PREVIOUS_NAME)
    if current.exists():
        spare.unlink(missing_ok=True)
        try:
            # A second name for the old dump, so that there is no moment without a `dump.h5`.
            os.link(current, spare)
        except OSError:
            spare = current  # Bucket mounts have no hard links.
        spare.replace(folder / PREVIOUS_NAME)
    merged.replace(current)
