"""Where a tensor's elements lie in its storage, and NumPy arrays that lie so."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from opdiff.cases import DTYPES, Array
from opdiff.cases.memory import aligned_empty
from opdiff.graph import Op, Role, wide_dtype, widened


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(tensor: Any) -> Array:
    """On a CPU the array is no copy. The bridge lacks bfloat16 and float8, so they pass as integers."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not tensor.is_floating_point() or tensor.itemsize > 2:
        return tensor.numpy()
    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    return bits.numpy().view(DTYPES[dtype_name(tensor.dtype)].numpy)


@dataclass(frozen=True)
class Geometry:
    """The offset and the strides count elements, so they hold in float64 too."""

    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: Any) -> "Geometry":
        where = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return cls(dtype_name(tensor.dtype), *where, tensor.is_conj(), tensor.is_neg())

    @cached_property
    def span(self) -> int:
        """How many elements lie between its first and its last, with both."""
        steps = ((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return 1 + sum(steps) if math.prod(self.shape) else 0

    @cached_property
    def bytes(self) -> range:
        size = DTYPES[self.dtype].numpy.itemsize
        return range(self.offset * size, (self.offset + self.span) * size)

    def overlaps(self, other: "Geometry") -> bool:
        return self.bytes.start < other.bytes.stop and other.bytes.start < self.bytes.stop

    def within(self, flat: Array, start: int = 0) -> Array:
        """Its elements in a flat array that begins at this offset."""
        return as_strided(
            flat[self.offset - start :], self.shape, [one * flat.itemsize for one in self.strides]
        )

    def signed(self, array: Array) -> Array:
        """From the elements in memory to the tensor's, or back."""
        array = np.asarray(array.conj()) if self.is_conj else array
        return np.asarray(-array) if self.is_neg else array

    def flat(self, array: Array, copies: bool = False) -> Array:
        """The memory from its first element to its last, with this array in it. It may be the array's own."""
        steps = zip(self.shape, self.strides, array.strides, strict=True)
        if not copies and all(length < 2 or ours * array.itemsize == its for length, ours, its in steps):
            return as_strided(array, [self.span], [array.itemsize])
        flat = aligned_empty((self.span,), array.dtype)
        self.within(flat, self.offset)[...] = array
        return flat

    def tensor(self, array: Array, copies: bool = False) -> Any:
        """The array as a tensor with these strides, on which a kernel's choice of algorithm depends."""
        if 0 in self.strides and not self._repeats(array):  # A value in the place of an expanded one.
            return Geometry.of(torch.empty(self.shape, device="meta")).tensor(array, copies)
        flat = self.flat(array, copies)
        # PyTorch warns of an array that is not writable, although only a copy is ever written.
        bits = np.asarray(_Writable(flat)) if flat.size else np.empty(0, np.uint8)
        dtype = getattr(torch, array.dtype.name)
        memory = torch.from_numpy(bits).view(dtype) if flat.size else torch.empty(0, dtype=dtype)
        return memory.as_strided(self.shape, self.strides)

    def _repeats(self, array: Array) -> bool:
        steps = zip(self.shape, self.strides, array.strides, strict=True)
        return all(ours or length < 2 or not its for length, ours, its in steps)


class _Writable:
    def __init__(self, flat: Array) -> None:
        self._flat = flat
        self.__array_interface__ = {
            "data": (flat.ctypes.data, False),
            "shape": (flat.nbytes,),
            "typestr": "|u1",
        }


class View(Op):
    """A tensor that lies in the storage of its operands, which were written there in their order."""

    def __init__(self, sources: Sequence[Geometry], result: Geometry, call: Any = None) -> None:
        """`call` has the op that made it from its one operand, and which of that op's results it is."""
        super().__init__(call[0].name if call else "view", Role.MOVE, runs_kernel=False)
        self.sources, self.result, self.call = sources, result, call

    def real(self, operands: Sequence[Any]) -> list[Any]:
        arrays = [
            np.asarray(one, DTYPES[its.dtype].numpy) for one, its in zip(operands, self.sources, strict=True)
        ]
        return [self._viewed(arrays, DTYPES[self.result.dtype].numpy)]

    def wide(self, operands: Sequence[Any]) -> list[Any] | None:
        if len({DTYPES[one.dtype].real for one in (*self.sources, self.result)}) > 1:
            return None  # It reads bits as another dtype.
        if [one.dtype for one in self.sources] == [self.result.dtype]:
            return [self._viewed(operands, operands[0].dtype)]
        return [self._viewed(list(map(widened, operands)), wide_dtype(DTYPES[self.result.dtype].numpy))]

    def _viewed(self, arrays: Sequence[Array], dtype: Any) -> Array:
        result, first = self.result, self.sources[0]
        is_inside = first.offset <= result.offset and result.bytes.stop <= first.bytes.stop
        if not arrays[1:] and first.dtype == result.dtype and is_inside:
            return result.signed(result.within(first.flat(first.signed(arrays[0])), first.offset))
        sizes = [array.itemsize for array in arrays] + [dtype.itemsize]
        end = max(
            (one.offset + one.span) * size for one, size in zip((*self.sources, result), sizes, strict=True)
        )
        memory = np.zeros(-(-end // max(sizes)) * max(sizes), np.uint8)
        for source, array in zip(self.sources, arrays, strict=True):
            source.within(memory.view(array.dtype))[...] = source.signed(array)
        return result.signed(result.within(memory.view(dtype)))
