"""The tensors and numbers in a function's arguments and results, each with its path."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch

_NUMBERS = np.ndarray | np.generic | float | int


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    """What a module or a container holds, each with its path."""
    if isinstance(value, torch.nn.Module):
        prefix = f"{path}." if path else ""
        return [(prefix + name, one) for name, one in (*value.named_parameters(), *value.named_buffers())]
    if isinstance(value, tuple) and (names := getattr(value, "_fields", ())):
        return [(f"{path}.{name}", one) for name, one in zip(names, value, strict=True)]
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(f"{path}[{key!r}]", one) for key, one in items]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f"{path}.{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    return []


def leaves_of(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor | _NUMBERS):
        yield path, value
    for part in _parts(path, value):
        yield from leaves_of(*part)


def outputs_of(path: str, value: Any, opened: set[int]) -> Iterator[tuple[str, Any]]:
    """The leaves of a result, and the tensors of any other object in it, such as a cache."""
    if isinstance(value, torch.Tensor) or (not opened and isinstance(value, _NUMBERS)):
        yield path, value
    elif parts := _parts(path, value):
        for part in parts:
            yield from outputs_of(*part, opened)
    elif id(value) not in opened and not (callable(value) or isinstance(value, ModuleType)):
        for name, one in getattr(value, "__dict__", {}).items():
            yield from outputs_of(f"{path}.{name}", one, opened | {id(value)})


def tensor_behind(value: Any) -> Any:
    """For a view of what `Tensor.numpy` gave, the same view of the tensor."""
    base = value
    while isinstance(base, np.ndarray):
        base = base.base
    if base is value or not isinstance(base, torch.Tensor) or min(value.strides, default=0) < 0:
        return value
    offset = base.storage_offset() + (value.ctypes.data - base.data_ptr()) // value.itemsize
    strides = [stride // value.itemsize for stride in value.strides]
    return base.as_strided(value.shape, strides, offset) if base.itemsize == value.itemsize else value


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
