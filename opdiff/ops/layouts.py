"""The same values in other places in memory, for which PyTorch picks other kernels."""

from collections.abc import Callable
from typing import Any

from opdiff.ops.record import Function

LAYOUTS: dict[str, Callable[[Any, Any], Any]] = {
    "transposed": lambda torch, x: x.transpose(-1, -2).contiguous().transpose(-1, -2) if x.ndim > 1 else x,
    "strided": lambda torch, x: torch.stack([x, x], -1).select(-1, 0),
    "channels_last": lambda torch, x: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x,
}


def laid_out(twin: Function, layout: str, torch: Any) -> Function:
    return lambda *tensors: twin(*(LAYOUTS[layout](torch, one) for one in tensors))
