"""The index of a dump: one line of JSON for each case. `docs/dump-format.md` is its specification."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from opdiff.cases import DTYPES, Case, Dims
from opdiff.judge import Status
from opdiff.names import is_shape
from opdiff.store.record import Site

FORMAT = "opdiff-dump"
FORMAT_VERSION = 4
"""The newest. A file has the lowest version that can hold its cases."""
BLOB = np.dtype([("offset", "<u8"), ("size", "<u8"), ("sha256", "V32")])
LONGEST_CHAIN = 6
"""Of arrays of which each is the base of the one before."""
_STORED_STATUSES = (Status.RECORDED, Status.UNSUPPORTED, Status.ERROR, Status.CRASH, Status.TIMEOUT)


@dataclass(frozen=True, slots=True)
class ArrayRef:
    blob: int
    dtype: str
    shape: Dims
    is_packed: bool = False
    """The blob holds its difference from `base`, or from zeros, as `packing.py` writes it."""
    base: "ArrayRef | None" = None
    axes: Dims = ()
    """The order in which to take the axes of `base`."""

    @property
    def chain(self) -> list["ArrayRef"]:
        """Itself, its base, and so on."""
        return [self, *(self.base.chain if self.base else ())]

    @property
    def blobs(self) -> list[int]:
        return [one.blob for one in self.chain]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].numpy.itemsize


@dataclass(frozen=True, slots=True)
class Entry:
    """A record without its arrays."""

    case: Case
    category: str
    params: str
    revision: int
    site: Site
    status: Status
    reason: str
    inputs: tuple[ArrayRef, ...]
    outputs: tuple[ArrayRef, ...]
    facts: str = ""
    """With the next three, for the equation of a model."""
    program: tuple[ArrayRef, ...] = ()
    references: tuple[ArrayRef, ...] = ()
    live: tuple[ArrayRef, ...] = ()
    trace: str = ""
    """With the next, for an original."""
    values: tuple[ArrayRef, ...] = ()

    @property
    def format_version(self) -> int:
        if self.site.runner.startswith("torch:") and not self.trace:
            return 4  # An older opdiff would take it for JAX's.
        return 3 if any(ref.is_packed for ref in self.arrays) else 2 if self.trace else 1

    @property
    def arrays(self) -> tuple[ArrayRef, ...]:
        return self.inputs + self.outputs + self.program + self.references + self.live + self.values

    @property
    def blobs(self) -> set[int]:
        return {blob for ref in self.arrays for blob in ref.blobs}

    @property
    def size(self) -> int:
        return sum(ref.size for ref in self.arrays)


def encode(entry: Entry, renumber: Callable[[int], int] = int) -> bytes:
    def item(ref: ArrayRef) -> dict[str, Any]:
        base = {"base": item(ref.base), "axes": ref.axes} if ref.base else {}
        return {
            "packed" if ref.is_packed else "blob": renumber(ref.blob),
            "dtype": ref.dtype,
            "shape": ref.shape,
            **base,
        }

    def refs(arrays: Iterable[ArrayRef]) -> list[dict[str, Any]]:
        return list(map(item, arrays))

    case, site = entry.case, entry.site
    line = {
        "id": case.id,
        "op": case.op,
        "variant": case.variant,
        "dtype": case.dtype_name,
        "shape": case.shape,
        "family": case.inputs,
        "transform": case.transform,
        "category": entry.category,
        "params": entry.params,
        "revision": entry.revision,
        "runner": site.runner,
        "device": site.device,
        "resource": site.resource,
        "node": site.node,
        "status": entry.status,
        "reason": entry.reason,
        "inputs": refs(entry.inputs),
        "outputs": refs(entry.outputs),
    }
    if entry.facts:
        line |= {
            "equation": entry.facts,
            "program": refs(entry.program),
            "references": refs(entry.references),
            "live": refs(entry.live),
        }
    if entry.trace:
        line |= {"trace": entry.trace, "values": refs(entry.values)}
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def decode(lines: Iterable[bytes]) -> Iterator[Entry]:
    """Raises ValueError, KeyError or TypeError on a line that is not an entry."""
    # Most values repeat, and sharing them keeps the index of a large dump small.
    site, array_ref = cache(Site), cache(ArrayRef)

    def ref(item: dict[str, Any], room: int = LONGEST_CHAIN) -> ArrayRef:
        is_packed = "packed" in item
        blob, shape, axes = (
            item["packed" if is_packed else "blob"],
            tuple(item["shape"]),
            tuple(item.get("axes", ())),
        )
        if (
            item["dtype"] not in DTYPES
            or not (shape and room)
            or not all(map(_is_count, [blob, *shape, *axes]))
        ):
            raise ValueError(f"{item} is not an array")
        base = ref(item["base"], room - 1) if is_packed and "base" in item else None
        if base and not (
            base.dtype == item["dtype"]
            and sorted(axes) == list(range(len(base.shape)))
            and math.prod(base.shape) == math.prod(shape)
        ):
            raise ValueError(f"{item} does not fit its base")
        return array_ref(blob, sys.intern(item["dtype"]), shape, is_packed, base, axes)

    def refs(items: list[dict[str, Any]]) -> tuple[ArrayRef, ...]:
        return tuple(map(ref, items))

    for line in map(json.loads, lines):
        case = Case(*_texts(line, "op", "variant", "dtype", "shape", "family", "transform"))
        category, params, reason = _texts(line, "category", "params", "reason")
        status = Status(line["status"])
        if case.dtype_name not in DTYPES or not is_shape(case.shape) or status not in _STORED_STATUSES:
            raise ValueError(f"{case.id} with status {status} is not a stored case")
        where = site(*_texts(line, "runner", "device", "resource", "node"))
        inputs, outputs = refs(line["inputs"]), refs(line["outputs"])
        entry = Entry(case, category, params, int(line["revision"]), where, status, reason, inputs, outputs)
        if "equation" in line:
            (facts,) = _texts(line, "equation")
            program, references = refs(line["program"]), refs(line["references"])
            entry = replace(
                entry, facts=facts, program=program, references=references, live=refs(line.get("live", []))
            )
        if "trace" in line:
            entry = replace(entry, trace=_texts(line, "trace")[0], values=refs(line["values"]))
        if not entry.facts and any(one.is_packed for one in entry.arrays):
            raise ValueError(f"{case.id} is no model's case, and has a packed array")
        yield entry


def _texts(line: dict[str, Any], *keys: str) -> list[str]:
    return [sys.intern(line[key]) for key in keys]


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 0
