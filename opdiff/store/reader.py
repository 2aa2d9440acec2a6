"""Reading a dump or shard as untrusted data."""

import hashlib
import io
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Array
from opdiff.cases.memory import aligned_empty
from opdiff.errors import first_line
from opdiff.store import packing
from opdiff.store.hdf5 import Hdf5File, Unreadable
from opdiff.store.index import BLOB, FORMAT, FORMAT_VERSION, ArrayRef, Entry, decode
from opdiff.store.record import Equation, Outcome, Record, StoredTrace

DUMP_NAME = "dump.h5"
_PIECE = 1 << 23


def find_dump(place: Path) -> Path:
    path = place / DUMP_NAME if place.is_dir() or (not place.exists() and not place.suffix) else place
    if not path.is_file():
        raise Unreadable(path, "does not exist. Write one with mode=jax-only, or point from_dumps at one")
    return path


class Dump(Hdf5File):
    """Opening checks the structure. Each array is checked when it is read, and all by `verify`."""

    def check(self) -> None:
        if self.format != FORMAT:
            raise Unreadable(self.path, "is an HDF5 file that opdiff did not write")
        version = int(self.file.attrs["format_version"])
        if version > FORMAT_VERSION:
            raise Unreadable(
                self.path,
                f"has the newer format version {version}, and this opdiff reads up to {FORMAT_VERSION}. "
                "Upgrade opdiff",
            )
        super().check()
        self._heap = self.file["heap"]
        self.blobs = self._checked_blobs()

    def _checked_blobs(self) -> Array:
        if self.file["blobs"].dtype != BLOB or self._heap.dtype != np.uint8 or self._heap.ndim != 1:
            raise self.damage("its heap or its table of blobs has the wrong type")
        blobs = np.frombuffer(self.section("blobs"), BLOB)
        sizes = blobs["size"].tolist()
        if sum(sizes) > len(self._heap):
            raise self.damage(f"its index claims {sum(sizes)} bytes of arrays, more than the file holds")
        if (blobs["offset"] != np.cumsum(blobs["size"]) - blobs["size"]).any():
            raise self.damage("its arrays do not lie end to end")
        return blobs

    def section(self, name: str) -> bytes:
        with self.reading():
            data: bytes = self.file[name][()].tobytes()
            if hashlib.sha256(data).hexdigest() != self.digest(name):
                raise self.damage(f"its {name} section does not match its checksum")
        return data

    def digest(self, section: str) -> str:
        return str(self.file[section].attrs["sha256"].decode())

    @cached_property
    def provenance(self) -> dict[str, Any]:
        with self.reading():
            return dict(json.loads(self.section("provenance")))

    def entries(self) -> Iterator[Entry]:
        sizes = self.blobs["size"].tolist()
        with self.reading():
            for entry in decode(io.BytesIO(self.section("index"))):
                for ref in (one for array in entry.arrays for one in array.chain):
                    if ref.blob >= len(sizes) or not (ref.is_packed or ref.size == sizes[ref.blob]):
                        raise self.damage(f"its index claims more or less than it holds for {entry.case.id}")
                yield entry

    def verify(self) -> None:
        self.provenance  # noqa: B018
        for _ in self.contents(range(len(self.blobs))):
            pass

    def contents(self, blobs: Iterable[int]) -> Iterator[memoryview]:
        """The bytes of these blobs, which are in rising order, in pieces. Neighbours are read together.

        A blob is checked after its last piece.
        """
        start, piece = 0, memoryview(b"")
        for offset, size, digest in self.blobs[list(blobs)].tolist():
            at, seen = offset, hashlib.sha256()
            while at < offset + size:
                if at >= start + len(piece):
                    start, piece = at, self._read(at, _PIECE)
                part = piece[at - start : offset + size - start]
                seen.update(part)
                at += len(part)
                yield part
            self._check(seen.digest(), digest, offset)

    def blob(self, number: int) -> Array:
        offset, size, digest = self.blobs[number].tolist()
        data = aligned_empty((size,), np.dtype(np.uint8))
        for at in range(0, size, _PIECE):
            data[at : at + _PIECE] = self._read(offset + at, min(size - at, _PIECE))
        self._check(hashlib.sha256(data.data).digest(), digest, offset)
        return data

    def _read(self, offset: int, size: int) -> memoryview:
        with self.reading():
            return memoryview(self._heap[offset : offset + size])

    def _check(self, seen: bytes, expected: bytes, offset: int) -> None:
        if seen != expected:
            raise self.damage(f"the array at byte {offset} of its heap does not match its checksum")

    def records(self, entries: Iterable[Entry]) -> list[Record]:
        return records_of(entries, self.blob, self.path)


class _Arrays:
    """The arrays that have been read. One that is only the base of another is not kept."""

    def __init__(self, blob: Callable[[int], Array], path: Path, keep: Callable[[Array], Array]) -> None:
        self._blob, self._path, self._keep = blob, path, keep
        self._kept: dict[ArrayRef | int, Array] = {}

    def of(self, ref: ArrayRef, is_base: bool = False) -> Array:
        key = replace(ref, shape=(math.prod(ref.shape),)) if ref.is_packed else ref.blob
        if (data := self._kept.get(key)) is None:
            data = self._unpacked(ref) if ref.is_packed else self._blob(ref.blob)
            if not is_base:
                data = self._kept[key] = self._keep(data)
        values = data.view(DTYPES[ref.dtype].numpy).reshape(ref.shape)
        values.flags.writeable = False
        return values

    def _unpacked(self, ref: ArrayRef) -> Array:
        base = self.of(ref.base, is_base=True).transpose(ref.axes) if ref.base else None
        try:
            return packing.unpacked(self._blob(ref.blob), ref.size, base)
        except (OSError, ValueError) as error:
            raise Unreadable(self._path, f"is damaged ({first_line(error)}). Record it again") from error


def records_of(
    entries: Iterable[Entry],
    blob: Callable[[int], Array],
    path: Path,
    keep: Callable[[Array], Array] = lambda data: data,
) -> list[Record]:
    """Records that share an array share one copy of it, which is read-only. `path` is that of their dump."""
    # `_Arrays` shares the bytes. This shares the object too, by which a writer knows that it has hashed it.
    array = cache(_Arrays(blob, path, keep).of)

    def arrays(refs: Iterable[ArrayRef]) -> tuple[Array, ...]:
        return tuple(map(array, refs))

    def equation(entry: Entry) -> Equation:
        program = next(map(array, entry.program), None)
        return Equation(entry.facts, program, arrays(entry.references), arrays(entry.live))

    return [
        Record(
            entry.case,
            entry.category,
            entry.params,
            entry.revision,
            entry.site,
            arrays(entry.inputs),
            Outcome(entry.status, arrays(entry.outputs), entry.reason),
            equation(entry) if entry.facts else None,
            StoredTrace(entry.trace, arrays(entry.values)) if entry.trace else None,
        )
        for entry in entries
    ]
