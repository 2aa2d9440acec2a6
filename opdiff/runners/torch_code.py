"""The calls that a twin makes to PyTorch, as the source of a function `f`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, resolve_name

from opdiff.ops.record import Function


class _FailedCall(Exception):
    """Its text is the call."""


class _Recorder(TorchFunctionMode):
    def __init__(self, operands: Sequence[Any]) -> None:
        super().__init__()
        # With the tensor, which keeps its id its own.
        self._names = {id(tensor): (f"x{at}", tensor) for at, tensor in enumerate(operands)}
        self.lines: list[tuple[str, str]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = resolve_name(func) or f"torch.{func.__name__}", kwargs or {}
        name = f"torch.ops.{name}" if isinstance(func, torch._ops.OpOverload) else name
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            raise _FailedCall(self._call(name, args, kwargs)) from error
        many = isinstance(result, tuple | list)
        tensors = {
            at: one for at, one in enumerate(result if many else [result]) if isinstance(one, torch.Tensor)
        }
        if tensors or name.endswith("__setitem__"):
            variable = f"v{len(self.lines)}"
            self.lines.append((variable, self._call(name, args, kwargs)))
            self._names |= {
                id(one): (f"{variable}[{at}]" if many else variable, one) for at, one in tensors.items()
            }
        return result

    def _call(self, name: str, args: Any, kwargs: Any) -> str:
        arguments = [*map(self.code, args), *(f"{key}={self.code(one)}" for key, one in kwargs.items())]
        return f"{name}({', '.join(arguments)})"

    def code(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return (
                self._names[id(value)][0]
                if id(value) in self._names
                else f"torch.tensor({value.tolist()}, dtype={value.dtype})"
            )
        if isinstance(value, np.ndarray):
            return f"np.array({value.tolist()}, np.{value.dtype.name})"
        if isinstance(value, tuple | list):
            items = ", ".join(map(self.code, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        return repr(str(value) if isinstance(value, torch.device) else value)


def recorded_calls(twin: Function, operands: Sequence[Any]) -> tuple[list[str], bool]:
    """With whether `f` has several outputs. If a call raises, `f` ends with that call."""
    try:
        with _Recorder(operands) as recorder:
            outputs = twin(*operands)
        result, many = recorder.code(outputs), isinstance(outputs, tuple | list)
    except _FailedCall as call:
        result, many = str(call), False
    if recorder.lines and recorder.lines[-1][0] == result:
        result = recorder.lines.pop()[1]
    body = [*(f"{name} = {call}" for name, call in recorder.lines), f"return {result}"]
    return [
        f"def f({', '.join(f'x{at}' for at in range(len(operands)))}):",
        *(f"    {line}" for line in body),
    ], many
