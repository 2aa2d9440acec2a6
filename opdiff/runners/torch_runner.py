"""PyTorch, eagerly. Import this module only when a runner needs it."""

import re
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from opdiff.cases.case import Case
from opdiff.cases.dtypes import DTYPES, Array, dtype_of
from opdiff.errors import Refusal
from opdiff.ops.record import Op
from opdiff.runners.base import Runner, each_draw
from opdiff.settings import RunnerSpec

_NO_KERNEL = re.compile(
    r"not (yet )?(implemented|supported)|[Uu]nsupported|(does not|doesn't) support|only supports?|"
    r"Low precision dtypes"
)


class TorchRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        self._on_gpu = spec.backend.platform == "gpu"
        if self._on_gpu and not torch.cuda.is_available():
            raise Refusal(
                f"PyTorch {torch.__version__} finds no gpu here, and opdiff never falls back. "
                "Install its GPU build, or set baseline.backend=cpu."
            )
        self._device = torch.device("cuda" if self._on_gpu else "cpu")
        self.device = torch.cuda.get_device_name() if self._on_gpu else "cpu"

    def forget_programs(self) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()

    def provenance(self) -> dict[str, str]:
        return {
            "torch": str(torch.__version__),
            "torch_matmul_precision": torch.get_float32_matmul_precision(),
            "torch_cudnn_tf32": str(torch.backends.cudnn.allow_tf32),
        }

    def _outputs(self, op: Op, case: Case, inputs: Sequence[Array]) -> tuple[Array, ...]:
        if op.torch is None:
            raise NotImplementedError(f"PyTorch has no twin of {op.name}")
        twin = (
            attrgetter(op.torch)(torch)
            if isinstance(op.torch, str)
            else partial(op.bind(op.torch, case), torch)
        )

        def call(*operands: Array) -> list[Array]:
            outputs = twin(*map(self._to_tensor, operands))
            return [_to_array(one) for one in (outputs if isinstance(outputs, tuple | list) else [outputs])]

        return each_draw(call, inputs)

    def _to_tensor(self, array: Array) -> Any:
        """Through the bytes, since NumPy's bridge knows neither bfloat16 nor float8."""
        dtype = dtype_of(array)
        # PyTorch's 4-bit types are packed or only placeholders.
        if dtype.bits == 4 or not hasattr(torch, dtype.name):
            raise NotImplementedError(f"PyTorch has no {dtype.name}")
        tensor = torch.empty(array.shape, dtype=getattr(torch, dtype.name))
        if array.size:
            tensor.reshape(-1).view(torch.uint8).numpy()[:] = (
                np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            )
        return tensor.to(self._device)

    def _lacks_kernel(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError) or _NO_KERNEL.search(str(error)) is not None


def _to_array(tensor: Any) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise NotImplementedError(f"PyTorch answers in {name}, which JAX does not have")
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype)
    packed.view(tensor.shape).copy_(tensor.detach())
    raw = packed.view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
    return np.asarray(raw.view(DTYPES[name].numpy).reshape(tuple(tensor.shape)))
