"""Writing shards and dumps, which share one layout."""

import hashlib
import json
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from opdiff.cases import Array, dtype_of, in_pieces
from opdiff.store import packing
from opdiff.store.index import BLOB, FORMAT, ArrayRef, Entry, encode
from opdiff.store.record import Record

DISPOSABLE = "disposable"
"""A key of a shard's provenance."""
_PIECE = 1 << 23
_CHUNK = 1 << 21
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
    with _opened(path, "w") as file:
        _describe(file, heap, sections, version)
        dataset, offset = file.create_dataset("heap", (heap.size,), np.uint8, fill_time="never"), 0
        for piece in filter(None, _gathered(contents)):
            dataset[offset : offset + len(piece)] = np.frombuffer(piece, np.uint8)
            offset += len(piece)


def as_dump(shard: Path, provenance: bytes) -> None:
    """In place. The results are wiped first, since HDF5 leaves what is deleted in the file."""
    with _opened(shard, "r+") as file:
        file["results"][...] = 0
        del file["results"], file["provenance"]
        _add_table(file, "provenance", np.frombuffer(provenance, np.uint8))


@contextmanager
def _opened(path: Path, mode: str) -> Iterator[h5py.File]:
    # Through a Python file, so that a full disk is a plain OSError. From 1.10 on, HDF5 checksums itself.
    with (
        path.open("w+b" if mode == "w" else "r+b") as raw,
        h5py.File(raw, mode, libver=("v110", "v110"), rdcc_nbytes=0) as file,
    ):
        yield file


def _describe(file: h5py.File, heap: Heap, sections: Mapping[str, bytes | bytearray], version: int) -> None:
    # Fixed-length strings, because those of variable length lie outside the checksums.
    file.attrs["format"] = np.bytes_(FORMAT)
    file.attrs["format_version"] = version
    for name, data in sections.items():
        _add_table(file, name, np.frombuffer(data, np.uint8))
    _add_table(file, "blobs", heap.table())


def _add_table(file: h5py.File, name: str, table: Array) -> None:
    file.create_dataset(name, data=table).attrs["sha256"] = np.bytes_(hashlib.sha256(table.data).hexdigest())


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


class _Contents:
    """A shard's heap: in memory while it is small, and then in the file that will be the shard."""

    def __init__(self, folder: Path) -> None:
        self._path, self._open = folder / f"{uuid.uuid4().hex}.draft", ExitStack()
        self._waiting = bytearray()
        self._dataset: Any = None

    def append(self, piece: bytes | memoryview) -> None:
        self._waiting += piece
        if len(self._waiting) >= (_MOST_IN_MEMORY if self._dataset is None else _CHUNK):
            self._flush()

    def _flush(self) -> None:
        if self._dataset is None:
            self._file = self._open.enter_context(_opened(self._path, "w"))
            self._dataset = self._file.create_dataset(
                "heap", (0,), np.uint8, maxshape=(None,), chunks=(_CHUNK,), fill_time="never"
            )
        start, data, self._waiting = len(self._dataset), np.frombuffer(self._waiting, np.uint8), bytearray()
        self._dataset.resize((start + len(data),))
        self._dataset[start:] = data

    def write(self, path: Path, heap: Heap, sections: Mapping[str, bytes], version: int) -> None:
        if self._dataset is None:
            write_file(path, heap, [memoryview(self._waiting)], sections, version)
            return
        self._flush()
        _describe(self._file, heap, sections, version)
        self._open.close()
        self._path.replace(path)

    def discard(self) -> None:
        with suppress(OSError, RuntimeError):  # On a full disk, that error is on its way already.
            self._open.close()
        self._path.unlink(missing_ok=True)


class ShardWriter:
    """Gathers the records of one batch. It keeps no array alive, and writes to `folder` what is large."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_disposable = False
        """No stopped run goes on from the shard, so a merge may use it up."""
        self._heap, self._contents = Heap(), _Contents(folder)
        self._index, self._version = bytearray(), 1
        # Cases share their inputs, which need hashing once.
        self._seen: dict[int, tuple[int, weakref.ref[Array]]] = {}
        self._bases = packing.Bases()
        self._large: dict[tuple[bytes, str], ArrayRef] = {}
        """Of models, by their digest and dtype."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._contents.discard()

    def add(self, record: Record) -> None:
        def place(arrays: Sequence[Array]) -> tuple[ArrayRef, ...]:
            return tuple(
                self._packed(one)
                if record.equation and one.nbytes >= packing.LEAST_BYTES
                else self._plain(one)
                for one in arrays
            )

        outcome, equation = record.outcome, record.equation
        inputs, live, outputs = map(
            place, (record.inputs, equation.live if equation else (), outcome.outputs)
        )
        described = record.case, record.category, record.params, record.revision, record.site
        entry = Entry(*described, outcome.status, outcome.reason, inputs, outputs, live=live)
        if equation:
            program = () if equation.program is None else (self._plain(equation.program),)
            entry = replace(
                entry, facts=equation.facts, program=program, references=place(equation.references)
            )
        if trace := record.trace:
            entry = replace(entry, trace=trace.nodes, values=place(trace.values))
        self._index += encode(entry)
        self._version = max(self._version, entry.format_version)

    def _plain(self, array: Array) -> ArrayRef:
        blob, known = self._seen.get(id(array), (0, None))
        if not (known and known() is array):
            blob = self._blob(array, _digest(array))
            self._seen[id(array)] = blob, weakref.ref(array)
        return ArrayRef(blob, dtype_of(array).name, array.shape)

    def _packed(self, array: Array) -> ArrayRef:
        """Where that makes it much smaller."""
        if ref := self._bases.same(array):
            return replace(ref, shape=array.shape)
        digest, dtype = _digest(array), dtype_of(array).name
        if known := self._large.get((digest, dtype)):
            ref = replace(known, shape=array.shape)
        elif base := self._bases.nearest(array):
            data = np.frombuffer(packing.packed(array, base.values), np.uint8)
            ref = ArrayRef(self._blob(data, _digest(data)), dtype, array.shape, True, base.ref, base.axes)
        else:
            ref = ArrayRef(self._blob(array, digest), dtype, array.shape)
        self._large[digest, dtype] = ref
        self._bases.note(array, ref)
        return ref

    def _blob(self, array: Array, digest: bytes) -> int:
        count = len(self._heap)
        blob = self._heap.place(digest, array.nbytes)
        for piece in _bytes_of(array) if blob == count else ():
            self._contents.append(piece)
        return blob

    def write(self, path: Path, provenance: Mapping[str, Any], results: bytes) -> None:
        provenance = {**provenance, DISPOSABLE: True} if self.is_disposable else provenance
        sections = {
            "index": bytes(self._index),
            "provenance": json.dumps(provenance).encode(),
            "results": results,
        }
        self._contents.write(path, self._heap, sections, self._version)


def _digest(array: Array) -> bytes:
    digest = hashlib.sha256()
    for piece in _bytes_of(array):
        digest.update(piece)
    return digest.digest()
