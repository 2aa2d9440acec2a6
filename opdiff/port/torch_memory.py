"""A second copy of PyTorch's memory in float64, so that views and in-place ops need no rules of their own."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opdiff.cases import DTYPES, Array
from opdiff.port.trace import Node, Role, Trace


def wide_dtype(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: Any) -> Array:
    """With no copy on a CPU. NumPy's bridge knows neither bfloat16 nor float8, so they pass as integers."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not tensor.is_floating_point() or tensor.itemsize > 2:
        return tensor.numpy()
    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    return bits.numpy().view(DTYPES[dtype_name(tensor.dtype)].numpy)


def _part_dtype(dtype: Any) -> Any:
    return dtype.to_real() if dtype.is_complex else dtype


def _geometry(tensor: Any) -> tuple[Any, ...]:
    return (
        tensor.dtype,
        tensor.storage_offset(),
        tuple(tensor.shape),
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _laid_out(storage: Any, dtype: Any, like: Any) -> Any:
    view = torch.empty(0, dtype=dtype, device=storage.device).set_(
        storage, like.storage_offset(), like.shape, like.stride()
    )
    view = view.conj() if like.is_conj() else view
    return -view if like.is_neg() else view


@dataclass
class _Block:
    """What is known of one storage."""

    dtype: Any
    """Of the real elements, or of the parts of complex ones."""
    wide: Any = None
    """The flat copy in float64. None while the storage holds what the program was given."""
    host: Any = None
    """A storage on the CPU that the values of nodes lie in. It must not change."""
    nodes: dict[tuple[Any, ...], int] = field(default_factory=dict)
    """By geometry, since the last write."""
    writers: list[int] = field(default_factory=list)


class WideMemory:
    def __init__(self, trace: Trace, names: dict[int, str]) -> None:
        """`names` has the path of each argument by its address."""
        self._trace, self._names = trace, names
        # A weak reference keeps a freed storage's identity from being used again.
        self._blocks: dict[Any, _Block] = {}

    def _block(self, tensor: Any) -> _Block:
        return self._blocks.setdefault(
            StorageWeakRef(tensor.untyped_storage()), _Block(_part_dtype(tensor.dtype))
        )

    def knows(self, tensor: Any) -> bool:
        return StorageWeakRef(tensor.untyped_storage()) in self._blocks

    def _is_followed(self, tensor: Any) -> bool:
        """False for what was given, and for bits that are viewed as another dtype."""
        block = self._block(tensor)
        return block.wide is not None and block.dtype == _part_dtype(tensor.dtype)

    def read(self, tensor: Any) -> Any:
        """In float64 if the program has written it, and otherwise as it is."""
        if not self._is_followed(tensor):
            return tensor.detach()
        return _laid_out(self._block(tensor).wide.untyped_storage(), wide_dtype(tensor.dtype), tensor)

    def node_of(self, tensor: Any) -> int:
        block = self._block(tensor)
        if _geometry(tensor) not in block.nodes:
            role = Role.MOVE if block.writers else Role.ARGUMENT if tensor.numel() > 1 else Role.LITERAL
            name = "" if block.writers else self._names.get(tensor.data_ptr(), "")
            self.note(
                tensor,
                Node(
                    "view", Role.ARGUMENT if name else role, tuple(block.writers), np.empty(0), "", name=name
                ),
            )
        return block.nodes[_geometry(tensor)]

    def note(self, tensor: Any, node: Node) -> int:
        """Add a node that holds what the tensor does now."""
        block, followed = self._block(tensor), self._is_followed(tensor)
        if block.host is None and block.wide is None:
            block.host = tensor.untyped_storage().cpu()
        if block.host is None or (block.wide is not None and not followed):
            node.value = to_numpy(self.read(tensor)).copy()
        else:
            node.value = to_numpy(
                _laid_out(block.host, wide_dtype(tensor.dtype) if followed else tensor.dtype, tensor)
            )
        node.format = node.format or dtype_name(tensor.dtype)
        node.is_rounded |= block.wide is not None and not followed
        block.nodes[_geometry(tensor)] = at = self._trace.add(node)
        return at

    def before_write(self, tensor: Any) -> None:
        """Give the storage a copy in float64 that no node's value lies in."""
        block = self._block(tensor)
        if block.wide is None:
            for at in block.nodes.values():
                self._trace.nodes[at].value = self._trace.nodes[at].value.copy()
            real = torch.empty(0, dtype=block.dtype, device=tensor.device).set_(tensor.untyped_storage())
            block.wide = real.to(wide_dtype(block.dtype), copy=True)
        elif block.host is not None:
            block.wide = block.wide.clone()
        block.host = None

    def write(self, tensor: Any, value: Any, node: Node) -> None:
        """The tensor is new, or `before_write` has seen it. `value` is what it holds, in float64."""
        block = self._block(tensor)
        is_new, length = block.wide is None, tensor.untyped_storage().nbytes() // block.dtype.itemsize
        if is_new or len(block.wide) != length:
            block.wide = torch.zeros(length, dtype=wide_dtype(block.dtype), device=tensor.device)
        if self._is_followed(tensor):
            self.read(tensor).copy_(value)
        if is_new:
            block.host = block.wide.untyped_storage().cpu()
        block.nodes = {}
        is_whole = tensor.numel() * tensor.itemsize == length * block.dtype.itemsize
        block.writers = [*([] if is_whole else block.writers), self.note(tensor, node)]
