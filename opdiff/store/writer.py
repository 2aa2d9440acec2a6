"""Writing shards and dumps, which share one layout."""

import hashlib
import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from opdiff.cases import Array, dtype_of, in_pieces
from opdiff.store.index import BLOB, FORMAT, ArrayRef, Entry, encode
from opdiff.store.record import Record

_PIECE = 1 << 23
_MOST_IN_MEMORY = 1 << 25


class Heap:
    """The layout of a byte heap in which equal contents are stored once."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._rows: list[tuple[int, int, bytes]] = []
        self.size = 0

    def __len__(self) -> int:
        return len(self._rows)

    def place(self, digest: bytes, size: int) -> int:
        if digest not in self._numbers:
            self._numbers[digest] = len(self._rows)
            self._rows.append((self.size, size, digest))
            self.size += size
        return self._numbers[digest]

    def table(self) -> Array:
        return np.array(self._rows, BLOB)


def write_file(
    path: Path,
    heap: Heap,
    contents: Iterable[bytes | memoryview],
    sections: Mapping[str, bytes | bytearray],
    version: int,
) -> None:
    """`contents` are the heap's bytes in order, in pieces of any size."""
    tables = {name: np.frombuffer(data, np.uint8) for name, data in sections.items()}
    tables["blobs"] = heap.table()
    # Through a Python file, so that a full disk is a plain OSError. From 1.10 on, HDF5 checksums itself.
    with path.open("w+b") as raw, h5py.File(raw, "w", libver=("v110", "v110")) as file:
        # Fixed-length strings, because those of variable length lie outside the checksums.
        file.attrs["format"] = np.bytes_(FORMAT)
        file.attrs["format_version"] = version
        for name, table in tables.items():
            digest = hashlib.sha256(table.data).hexdigest()
            file.create_dataset(name, data=table).attrs["sha256"] = np.bytes_(digest)
        dataset, offset = file.create_dataset("heap", (heap.size,), np.uint8, fill_time="never"), 0
        for piece in filter(None, _gathered(contents)):
            dataset[offset : offset + len(piece)] = np.frombuffer(piece, np.uint8)
            offset += len(piece)


def _gathered(contents: Iterable[bytes | memoryview]) -> Iterator[bytes | bytearray | memoryview]:
    """Small pieces joined, because each write costs as much as a megabyte."""
    small = bytearray()
    for piece in contents:
        if len(small) + len(piece) > _PIECE:
            yield small
            small = bytearray()
        if len(piece) >= _PIECE:
            yield piece
        else:
            small += piece
    yield small


def _bytes_of(array: Array) -> Iterator[memoryview]:
    return (np.ascontiguousarray(piece).view(np.uint8).data for (piece,) in in_pieces(array))


class ShardWriter:
    """Gathers the records of one batch. It keeps no array alive, and spills to `folder` what is large."""

    def __init__(self, folder: Path) -> None:
        self._heap = Heap()
        self._contents = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._index, self._version = bytearray(), 1
        # Cases share their inputs, which need hashing once.
        self._seen: dict[int, tuple[int, weakref.ref[Array]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._contents.close()

    def add(self, record: Record) -> None:
        outcome = record.outcome
        arrays = self._place(record.inputs), self._place(outcome.outputs)
        described = record.case, record.category, record.params, record.revision, record.site
        entry = Entry(*described, outcome.status, outcome.reason, *arrays)
        if equation := record.equation:
            program = self._place([] if equation.program is None else [equation.program])
            references, live = self._place(equation.references), self._place(equation.live)
            entry = replace(entry, facts=equation.facts, program=program, references=references, live=live)
        if trace := record.trace:
            entry = replace(entry, trace=trace.nodes, values=self._place(trace.values))
        self._index += encode(entry)
        self._version = max(self._version, entry.format_version)

    def _place(self, arrays: Sequence[Array]) -> tuple[ArrayRef, ...]:
        return tuple(ArrayRef(self._blob(array), dtype_of(array).name, array.shape) for array in arrays)

    def _blob(self, array: Array) -> int:
        blob, known = self._seen.get(id(array), (0, None))
        if known and known() is array:
            return blob
        digest, count = hashlib.sha256(), len(self._heap)
        for piece in _bytes_of(array):
            digest.update(piece)
        blob = self._heap.place(digest.digest(), array.nbytes)
        for piece in _bytes_of(array) if blob == count else ():
            self._contents.write(piece)
        self._seen[id(array)] = blob, weakref.ref(array)
        return blob

    def write(self, path: Path, provenance: Mapping[str, Any], results: bytes) -> None:
        sections = {
            "index": bytes(self._index),
            "provenance": json.dumps(provenance).encode(),
            "results": results,
        }
        self._contents.seek(0)
        write_file(path, self._heap, iter(partial(self._contents.read, _PIECE), b""), sections, self._version)
