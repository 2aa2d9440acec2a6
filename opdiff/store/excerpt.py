"""The stored cases of one batch, on their way to a worker."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from opdiff.cases import Array
from opdiff.store.index import Entry
from opdiff.store.reader import Dump, records_of
from opdiff.store.record import Record


@dataclass(frozen=True)
class Excerpt:
    """It holds no arrays until it is `loaded`, which any process on the dump's machine can do."""

    entries: tuple[Entry, ...] = ()
    path: Path = Path()
    handle: Path | None = None
    blobs: Mapping[int, Array] | None = None
    """As bytes, because Ray shares only NumPy's own dtypes and would copy bfloat16."""

    @classmethod
    def of_open(cls, dump: Dump, entries: Iterable[Entry]) -> Self:
        """Good for as long as `dump` is open, even if another file takes its name."""
        return cls(tuple(entries), dump.path, dump.handle)

    @classmethod
    def of_shard(cls, path: Path) -> Self:
        with Dump(path) as shard:
            return cls(tuple(shard.entries()), path.absolute())

    def loaded(self) -> Self:
        if self.blobs is not None or not self.entries:
            return self
        numbers = sorted({blob for entry in self.entries for blob in entry.blobs})
        with Dump(self.path, self.handle) as dump:
            return replace(self, blobs={number: dump.blob(number) for number in numbers})

    def records(self, keep: Callable[[Array], Array] = lambda data: data) -> list[Record]:
        """`keep` is given the bytes of each array as they are read, and may move them."""
        if self.blobs is not None or not self.entries:
            return records_of(self.entries, (self.blobs or {}).__getitem__, self.path, keep)
        with Dump(self.path, self.handle) as dump:
            return records_of(self.entries, dump.blob, self.path, keep)
