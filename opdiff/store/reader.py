"""Reading a dump or shard as untrusted data."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from opdiff.cases.dtypes import DTYPES, Array
from opdiff.errors import Refusal, first_line
from opdiff.store.index import BLOB, FORMAT, FORMAT_VERSION, ArrayRef, Entry, decode
from opdiff.store.record import Equation, Outcome, Record

DUMP_NAME = "dump.h5"
_PIECE = 1 << 24


class Unreadable(Refusal):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"the dump {path} {problem}.")


def find_dump(place: Path) -> Path:
    path = place / DUMP_NAME if place.is_dir() or (not place.exists() and not place.suffix) else place
    if not path.is_file():
        raise Unreadable(path, "does not exist. Write one with mode=jax-only, or point from_dumps at one")
    return path


class Dump:
    """Opening checks the structure. Each array is checked when it is read, and all by `verify`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            if not h5py.is_hdf5(path):
                raise Unreadable(path, "is not an HDF5 file, or its first bytes are damaged")
            self._file = h5py.File(path, "r", locking=False)
            try:
                self._check_format()
                self._check_self_contained()
                self._heap = self._file["heap"]
                self.blobs = self._checked_blobs()
            except BaseException:
                self._file.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise Unreadable(self.path, f"cannot be read: {error.strerror}") from error
        except (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError) as error:
            state = "truncated" if "truncated" in str(error) else f"damaged ({first_line(error)})"
            raise Unreadable(self.path, f"is {state}. Copy or record it again") from error

    def _damage(self, where: str) -> Unreadable:
        return Unreadable(self.path, f"is damaged: {where}. Copy or record it again")

    def _check_format(self) -> None:
        name = self._file.attrs.get("format")
        if (name.decode() if isinstance(name, bytes) else name) != FORMAT:
            raise Unreadable(self.path, "is an HDF5 file that opdiff did not write")
        version = int(self._file.attrs["format_version"])
        if version > FORMAT_VERSION:
            raise Unreadable(
                self.path,
                f"has the newer format version {version}, and this opdiff reads up to {FORMAT_VERSION}. "
                "Upgrade opdiff",
            )

    def _check_self_contained(self) -> None:
        links: dict[str, Any] = {}
        self._file.visititems_links(links.__setitem__)
        for name, link in links.items():
            item = self._file[name] if isinstance(link, h5py.HardLink) else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise Unreadable(self.path, f"links out of itself at {name!r}, which opdiff never follows")
            if isinstance(item, h5py.Dataset) and item.nbytes > self.path.stat().st_size:
                raise self._damage(f"{name!r} claims {item.nbytes} bytes, more than the file holds")

    def _checked_blobs(self) -> Array:
        if self._file["blobs"].dtype != BLOB or self._heap.dtype != np.uint8 or self._heap.ndim != 1:
            raise self._damage("its heap or its table of blobs has the wrong type")
        blobs = np.frombuffer(self.section("blobs"), BLOB)
        sizes = blobs["size"].tolist()
        if sum(sizes) > len(self._heap):
            raise self._damage(f"its index claims {sum(sizes)} bytes of arrays, more than the file holds")
        if (blobs["offset"] != np.cumsum(blobs["size"]) - blobs["size"]).any():
            raise self._damage("its arrays do not lie end to end")
        return blobs

    def section(self, name: str) -> bytes:
        with self._reading():
            data: bytes = self._file[name][()].tobytes()
            if hashlib.sha256(data).hexdigest() != self.digest(name):
                raise self._damage(f"its {name} section does not match its checksum")
        return data

    def digest(self, section: str) -> str:
        return str(self._file[section].attrs["sha256"].decode())

    @cached_property
    def provenance(self) -> dict[str, Any]:
        with self._reading():
            return dict(json.loads(self.section("provenance")))

    def entries(self) -> Iterator[Entry]:
        sizes = self.blobs["size"].tolist()
        with self._reading():
            for entry in decode(io.BytesIO(self.section("index"))):
                for ref in entry.arrays:
                    if ref.blob >= len(sizes) or ref.size != sizes[ref.blob]:
                        raise self._damage(f"its index claims more or less than it holds for {entry.case.id}")
                yield entry

    def verify(self) -> None:
        self.provenance  # noqa: B018
        for _ in self.contents(range(len(self.blobs))):
            pass

    def contents(self, blobs: Iterable[int]) -> Iterator[memoryview]:
        """The checked bytes of these blobs, which are in rising order. Neighbours are read together."""
        start, piece = 0, memoryview(b"")
        for offset, size, digest in self.blobs[list(blobs)].tolist():
            if offset + size > start + len(piece):
                start, piece = offset, self._read(offset, max(size, _PIECE))
            yield self._checked(piece[offset - start : offset - start + size], offset, digest)

    def _read(self, offset: int, size: int) -> memoryview:
        with self._reading():
            return self._heap[offset : offset + size].data  # type: ignore[no-any-return]

    def _checked(self, data: memoryview, offset: int, digest: bytes) -> memoryview:
        if hashlib.sha256(data).digest() != digest:
            raise self._damage(f"the array at byte {offset} of its heap does not match its checksum")
        return data

    def array(self, ref: ArrayRef) -> Array:
        offset, size, digest = self.blobs[ref.blob].tolist()
        data = self._checked(self._read(offset, size), offset, digest)
        return np.frombuffer(data.toreadonly(), DTYPES[ref.dtype].numpy).reshape(ref.shape)

    def records(self, entries: Iterable[Entry]) -> list[Record]:
        """Records that share an array share one copy of it."""
        array = cache(self.array)
        return [
            Record(
                entry.case,
                entry.category,
                entry.params,
                entry.revision,
                entry.site,
                tuple(map(array, entry.inputs)),
                Outcome(entry.status, tuple(map(array, entry.outputs)), entry.reason),
                Equation(
                    entry.facts, next(map(array, entry.program), None), tuple(map(array, entry.references))
                )
                if entry.facts
                else None,
            )
            for entry in entries
        ]
