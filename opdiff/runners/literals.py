"""Values as Python source that reads back to the same bits."""

import base64
from typing import Any

import ml_dtypes
import numpy as np

from opdiff.cases import Array, widen
from opdiff.judge.output import differing

_MOST_LISTED, _MOST_EXCEPTIONS = 32, 3


def number(value: Any) -> str:
    if np.iscomplexobj(value):
        return f"complex({float(value.real)!r}, {float(value.imag)!r})"
    return repr(np.asarray(value).item())


def dtype_code(dtype: np.dtype[Any]) -> str:
    return f"{'ml_dtypes' if hasattr(ml_dtypes, dtype.name) else 'np'}.{dtype.name}"


def array_code(array: Array) -> str:
    values, dtype = widen(array).reshape(-1), dtype_code(array.dtype)
    if not array.ndim:
        return f"np.array({number(values[0])}, {dtype})"
    if not differing(values, values[:1]).any():
        return f"np.full({array.shape}, {number(values[0]) if array.size else 0}, {dtype})"
    reshape = f".reshape{array.shape}" if array.ndim > 1 else ""
    if array.size <= _MOST_LISTED:
        return f"np.array([{', '.join(map(number, values))}], {dtype}){reshape}"
    return f"np.frombuffer({bytes_code(array.tobytes())}, {dtype}){reshape}"


def bytes_code(data: bytes) -> str:
    return f'base64.b64decode("{base64.b64encode(data).decode()}")'


def assignment(name: str, array: Array) -> list[str]:
    """A long array of one value, with a few others in it, takes a line for each of those."""
    values = widen(array).reshape(-1)
    for usual in values[:3] if array.size > _MOST_LISTED else ():
        others = np.flatnonzero(differing(values, np.full(1, usual)))
        if len(others) <= _MOST_EXCEPTIONS:
            filled = f"{name} = np.full({array.shape}, {number(usual)}, {dtype_code(array.dtype)})"
            return [filled, *(f"{name}.flat[{at}] = {number(values[at])}" for at in others)]
    return [f"{name} = {array_code(array)}"]
