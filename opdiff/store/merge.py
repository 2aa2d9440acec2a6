"""From shards to the one dump of a run."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opdiff.store.index import encode
from opdiff.store.reader import DUMP_NAME, Dump
from opdiff.store.writer import Heap, write_file

PREVIOUS_NAME = "dump.previous.h5"


def merge(shards: Sequence[Path], target: Path, provenance: Mapping[str, Any]) -> None:
    """Each distinct array is stored once. Only the index is held in memory."""
    heap, index, version = Heap(), bytearray(), 1
    fresh: dict[Path, list[int]] = {path: [] for path in shards}
    for path in shards:
        with Dump(path) as shard:
            numbers = []
            for blob, (_, size, digest) in enumerate(shard.blobs.tolist()):
                placed = len(heap)
                numbers.append(heap.place(digest, size))
                if len(heap) > placed:
                    fresh[path].append(blob)
            for entry in shard.entries():
                index += encode(entry, numbers.__getitem__)
                version = max(version, entry.format_version)
    sections: dict[str, bytes | bytearray] = {"index": index, "provenance": json.dumps(provenance).encode()}
    write_file(target, heap, _pieces(fresh), sections, version)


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
