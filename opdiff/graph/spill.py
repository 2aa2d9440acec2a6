"""Keeping a run's large arrays on disk, since a gradient and its shadow are three times the weights."""

import ctypes
import resource
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.cases import Array, in_pieces
from opdiff.cases.memory import MappedFile, owner_of, release

_LEAST_BYTES = 1 << 20
_MOST_IN_MEMORY = 1 << 25


class _Spill:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._mapped: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        # Each mapping keeps its file open.
        self._most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def stowed(self, array: Array) -> Array:
        owner = owner_of(array)
        if id(owner) in self._held or id(owner) in self._mapped or not array.flags.c_contiguous:
            return array
        if sum(one.nbytes for one in self._held.values()) + array.nbytes > _MOST_IN_MEMORY:
            with suppress(OSError):  # With no room on disk, it stays where it is.
                return self._on_disk(array) if len(self._mapped) < self._most_files else array
        self._held[id(owner)] = owner
        return array

    def _on_disk(self, array: Array) -> Array:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            for (piece,) in in_pieces(array):
                file.write(piece.view(np.uint8).data)
            file.flush()
            mapped: Array = np.ndarray(array.shape, array.dtype, MappedFile.of(file.fileno()))
        self._mapped[id(mapped)] = mapped
        return mapped

    def release(self) -> None:
        release(*self._mapped.values())


_current: ContextVar[_Spill | None] = ContextVar("spill", default=None)


@contextmanager
def spilling(folder: Path) -> Iterator[None]:
    """The files have no name, and go with their arrays."""
    token = _current.set(_Spill(folder))
    try:
        yield
    finally:
        _current.reset(token)


def stowed(value: Any) -> Any:
    """The same bits. Within `spilling`, a large array is moved to a file once many are held."""
    is_large = isinstance(value, np.ndarray) and value.nbytes >= _LEAST_BYTES
    return spill.stowed(value) if is_large and (spill := _current.get()) else value


def release_stowed(trims: bool = False) -> None:
    """Free the memory that reading them has taken. `trims` also hands back what glibc keeps for reuse."""
    if spill := _current.get():
        spill.release()
        if trims:
            ctypes.CDLL(None).malloc_trim(0)
