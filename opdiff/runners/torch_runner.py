"""PyTorch, eager or compiled. Import this module only when a runner needs it."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from opdiff.cases import DTYPES, Array, dtype_of
from opdiff.errors import Refusal, Unchecked, first_line
from opdiff.judge.truth import as_outputs
from opdiff.ops.record import Function
from opdiff.ops.transforms.calculus import Calculus
from opdiff.runners.base import Runner, each_draw
from opdiff.runners.device_errors import raise_if_out_of_memory
from opdiff.runners.missing_kernels import torch_lacks_kernel
from opdiff.runners.options import torch_variables
from opdiff.runners.program import Runnable
from opdiff.settings import RunnerSpec

_PRECISIONS = {"tf32": "high", "bf16": "medium"}


class _TorchCalculus(Calculus):
    def jvp(self, function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        with forward_ad.dual_level():
            duals = map(forward_ad.unpack_dual, function(*map(forward_ad.make_dual, primals, tangents)))
            return [torch.zeros_like(value) if slope is None else slope for value, slope in duals]

    def vjp(self, function: Function, primals: Sequence[Any], seed: Callable[[Any], Any]) -> list[Any]:
        primals = [one if one.requires_grad else one.detach().requires_grad_() for one in primals]
        outputs = [one for one in function(*primals) if one.requires_grad]
        if not outputs:
            return [torch.zeros_like(one) for one in primals]
        gradients = torch.autograd.grad(
            outputs, primals, list(map(seed, outputs)), create_graph=True, materialize_grads=True
        )
        return [one.conj().resolve_conj() for one in gradients]

    def ones_like(self, like: Any) -> Any:
        return torch.ones_like(like)

    def take(self, weights: Any, index: Array, like: Any) -> Any:
        return weights[..., torch.tensor(index, device=weights.device)].to(like.dtype)

    def inexact_leaves(self, outputs: Any) -> list[Any]:
        return [one for one in as_outputs(outputs) if one.is_floating_point() or one.is_complex()]


class TorchRunner(Runner):
    def __init__(self, spec: RunnerSpec) -> None:
        self.spec, self._on_gpu = spec, spec.backend.platform == "gpu"
        if self._on_gpu and not torch.cuda.is_available():
            raise Refusal(
                f"PyTorch {torch.__version__} finds no gpu here, and opdiff never falls back: "
                f"{_why_no_gpu()} Install its GPU build, or choose cpu for its backend or baseline.backend."
            )
        self._device = torch.device("cuda" if self._on_gpu else "cpu")
        self.device = torch.cuda.get_device_name() if self._on_gpu else "cpu"
        self._compiles = spec.path == "compile"
        if self._compiles and not shutil.which(os.environ.get("CXX", "g++")):
            raise Refusal("torch.compile needs a C++ compiler. Install g++, or name another in CXX.")
        # A plugin may have changed these, and its twins would be blamed.
        torch.set_grad_enabled(True)
        torch.set_default_dtype(torch.float32)
        torch.autograd.set_detect_anomaly(False)
        self._last: tuple[tuple[str, ...], Function] | None = None

    def forget_programs(self) -> None:
        self._last = None
        if self._on_gpu:
            torch.cuda.empty_cache()

    def provenance(self) -> dict[str, str]:
        matmul = torch.backends.cuda.matmul if self._on_gpu else torch.backends.mkldnn.matmul
        return {
            "torch": str(torch.__version__),
            # The older getters raise once one of these has been set.
            "torch_matmul_precision": _PRECISIONS.get(matmul.fp32_precision, "highest"),
            "torch_cudnn_tf32": str(torch.backends.cudnn.conv.fp32_precision == "tf32"),
            **torch_variables(),
        }

    def twin(self, program: Runnable) -> Function:
        return program.twin(torch)

    def function(self, program: Runnable) -> Function:
        if self._last is None or self._last[0] != program.key:
            twin = torch.vmap(self.twin(program)) if program.rows_per_call else self.twin(program)
            if self._compiles:
                # Otherwise it runs eagerly in silence, at a graph break and after a few programs.
                torch.compiler.reset()
                twin = torch.compile(partial(_call, twin), fullgraph=True, dynamic=False)
            self._last = program.key, program.differentiated(_TorchCalculus(), twin)
        return self._last[1]

    def _outputs(self, program: Runnable, inputs: Sequence[Array]) -> tuple[Array, ...]:
        derivative = program.derivative
        if self._compiles and derivative and not (derivative.reverse and derivative.order == 1):
            self.twin(program)  # Having no twin is the better reason.
            # A compiled function drops tangents in silence, which would read as a slope of zero.
            raise Unchecked("torch.compile has no forward mode and no second derivative")
        try:
            return self._call_each(self.function(program), inputs, program.rows_per_call)
        except Exception as error:
            if not (refuser := self._refuser(program, error)):
                raise
            raise_if_out_of_memory(error)
            # A kernel that is missing anyway raises here, and is no gap in the sweep.
            self._call_each(program.differentiated(_TorchCalculus(), self.twin(program)), inputs)
            raise Unchecked(f"{refuser} does not take it: {first_line(error)}") from error

    def _refuser(self, program: Runnable, error: Exception) -> str:
        """What raised this error, if that was not the op itself."""
        if self._compiles and type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            return "torch.compile"
        # A twin is written for one row, and may read an index or a predicate on the host.
        return "torch.vmap" if program.rows_per_call else ""

    def _call_each(self, twin: Function, inputs: Sequence[Array], rows: int = 0) -> tuple[Array, ...]:
        def call(*operands: Array) -> list[Array]:
            return [_to_array(one) for one in as_outputs(twin(*map(self.to_tensor, operands)))]

        # A twin with no operands, such as iota's, would otherwise compute on the CPU.
        with self._device if not inputs else nullcontext():
            return each_draw(call, inputs, rows)

    def _touch_device(self) -> None:
        (torch.ones(1, device=self._device) + 1).item()

    def to_tensor(self, array: Array) -> Any:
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
        return torch_lacks_kernel(error)


def _why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except Exception as error:
        return f"{first_line(error).rstrip('.')}."
    return "it sees no card."


def _call(function: Function, *operands: Any) -> Any:
    """The compiler only enters Python functions."""
    return function(*operands)


def _to_array(tensor: Any) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise NotImplementedError(f"PyTorch answers in {name}, which JAX does not have")
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    packed.view(tensor.shape).copy_(tensor.detach())
    raw = packed.view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
    return np.asarray(raw.view(DTYPES[name].numpy).reshape(tuple(tensor.shape)))
