"""Opening an HDF5 file as untrusted data."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import h5py

from opdiff.errors import Refusal, first_line

# jax-op-diff compresses its arrays, which are random.
_MOST_GAIN = 8
# h5py raises SystemError for the name of a link that is not UTF-8.
_SIGNS_OF_DAMAGE = (
    OSError,
    RuntimeError,
    KeyError,
    ValueError,
    TypeError,
    AttributeError,
    SystemError,
    OverflowError,
)


class Unreadable(Refusal):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"the dump {path} {problem}.")


class Hdf5File:
    def __init__(self, path: Path, handle: Path | None = None) -> None:
        """`handle` is that of an `Hdf5File` that has `path` open."""
        self.path = path
        with self.reading(), ExitStack() as opened:
            if not h5py.is_hdf5(handle or path):
                raise Unreadable(path, "is not an HDF5 file, or its first bytes are damaged")
            # Through a Python file, because HDF5 cannot open one that has lost its name.
            raw = opened.enter_context((handle or path).open("rb", buffering=0))
            self.handle = Path(f"/proc/{os.getpid()}/fd/{raw.fileno()}")
            self.file = opened.enter_context(h5py.File(raw, "r", rdcc_nbytes=0))
            name = self.file.attrs.get("format")
            self.format = name.decode() if isinstance(name, bytes) else str(name)
            self.check()
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise Unreadable(self.path, f"cannot be read: {error.strerror}") from error
        except _SIGNS_OF_DAMAGE as error:
            state = "truncated" if "truncated" in str(error) else f"damaged ({first_line(error)})"
            raise Unreadable(self.path, f"is {state}. Copy or record it again") from error

    def damage(self, where: str) -> Unreadable:
        return Unreadable(self.path, f"is damaged: {where}. Copy or record it again")

    def check(self) -> None:
        """Raise if the file links out of itself, or declares more data than it holds."""
        links: dict[str, Any] = {}
        self.file.visititems_links(links.__setitem__)
        size = self.handle.stat().st_size
        for name, link in links.items():
            item = self.file[name] if isinstance(link, h5py.HardLink) else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise Unreadable(self.path, f"links out of itself at {name!r}, which opdiff never follows")
            if isinstance(item, h5py.Dataset) and item.nbytes > size * (
                _MOST_GAIN if item.compression else 1
            ):
                raise self.damage(f"{name!r} claims {item.nbytes} bytes, more than the file holds")
