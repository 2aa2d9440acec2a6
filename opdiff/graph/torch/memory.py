"""Which node holds what a tensor does, so that views and in-place ops become a graph without writes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opdiff.graph import Given, Graph, Place, Role
from opdiff.graph.torch.geometry import Geometry, View, dtype_name, to_numpy


@dataclass
class _Storage:
    nodes: dict[Geometry, int] = field(default_factory=dict)
    """The tensors in it whose values are up to date."""
    writers: list[tuple[Geometry, int]] = field(default_factory=list)
    """What was written to it, in order. Without any, it holds what the program was given."""


class Originals:
    """Copies of the storages that were there before a call and that it writes to."""

    def __init__(self) -> None:
        self._copies: dict[Any, tuple[Any, Any]] = {}

    def keep(self, tensor: Any) -> Any:
        """The copy of its storage."""
        if (key := StorageWeakRef(storage := tensor.untyped_storage())) not in self._copies:
            self._copies[key] = storage, storage.clone()
        return self._copies[key][1]

    def __contains__(self, tensor: Any) -> bool:
        return StorageWeakRef(tensor.untyped_storage()) in self._copies

    def restore(self) -> None:
        for storage, copy in self._copies.values():
            if storage.nbytes() != copy.nbytes():
                storage.resize_(copy.nbytes())
            storage.copy_(copy)


class Memory:
    def __init__(self, graph: Graph, names: Mapping[int, str], originals: Originals) -> None:
        """`names` has the path of each argument by its address."""
        self._graph, self._names, self._originals = graph, names, originals
        # A weak reference keeps a freed storage's identity from being used again.
        self._storages: dict[Any, _Storage] = {}
        self.tensors: dict[int, Any] = {}
        """By its node, each tensor that the call did not compute."""

    def _storage(self, tensor: Any) -> _Storage:
        return self._storages.setdefault(StorageWeakRef(tensor.untyped_storage()), _Storage())

    def knows(self, tensor: Any) -> bool:
        return StorageWeakRef(tensor.untyped_storage()) in self._storages

    def node_of(self, tensor: Any) -> int:
        storage, geometry = self._storage(tensor), Geometry.of(tensor)
        if geometry in storage.nodes:
            return storage.nodes[geometry]
        if writers := [one for one in storage.writers if one[0].overlaps(geometry)]:
            at = self.view(tensor, writers, self._graph.nodes[writers[-1][1]].place)
            if _fills_storage(tensor):
                storage.writers = [(geometry, at)]
            return at
        name = self._names.get(tensor.data_ptr(), "")
        role = Role.ARGUMENT if name or tensor.numel() > 1 else Role.LITERAL
        (at,) = self._graph.add(Given(role, role, value=to_numpy(tensor)), (), [geometry.dtype], Place())
        self._graph.nodes[at].name, storage.nodes[geometry], self.tensors[at] = name, at, tensor
        self._graph.parameters += [at] if role is Role.ARGUMENT else []
        return at

    def view(
        self, tensor: Any, sources: Sequence[tuple[Geometry, int]], place: Place, call: Any = None
    ) -> int:
        """Add the node of a tensor that lies in the storage of earlier ones. `call` made it."""
        geometries, inputs = zip(*sources, strict=True)
        geometry = Geometry.of(tensor)
        (at,) = self._graph.add(View(geometries, geometry, call), inputs, [geometry.dtype], place)
        self._storage(tensor).nodes[geometry] = at
        return at

    def before_write(self, tensor: Any) -> None:
        """The arguments in a storage are read in place until the program first writes to it."""
        storage = self._storage(tensor)
        if storage.writers:
            return
        if not _fills_storage(tensor):
            size = tensor.untyped_storage().nbytes()
            whole = next((one for one in storage.nodes.items() if _covers(one[0], size)), None)
            flat = _on(
                tensor.untyped_storage(),
                Geometry(dtype_name(tensor.dtype), 0, (size // tensor.itemsize,), (1,)),
            )
            storage.writers = [whole or (Geometry.of(flat), self.node_of(flat))]
        copy = self._originals.keep(tensor)
        for geometry, at in storage.nodes.items():
            if isinstance(op := self._graph.nodes[at].op, Given):
                op.value = geometry.signed(to_numpy(_on(copy, geometry)))

    def write(self, tensor: Any, at: int) -> None:
        """The tensor, which is new or was passed to `before_write`, now holds what this node does."""
        storage, geometry = self._storage(tensor), Geometry.of(tensor)
        storage.nodes = {its: node for its, node in storage.nodes.items() if not its.overlaps(geometry)}
        storage.nodes[geometry] = at
        storage.writers = [*([] if _fills_storage(tensor) else storage.writers), (geometry, at)]


def _on(storage: Any, geometry: Geometry) -> Any:
    empty = torch.empty(0, dtype=getattr(torch, geometry.dtype), device=storage.device)
    return empty.set_(storage, geometry.offset, geometry.shape, geometry.strides)


def _covers(geometry: Geometry, size: int) -> bool:
    return geometry.bytes == range(size) and math.prod(geometry.shape) == geometry.span


def _fills_storage(tensor: Any) -> bool:
    return _covers(Geometry.of(tensor), tensor.untyped_storage().nbytes())
