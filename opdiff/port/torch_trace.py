"""Running a PyTorch program once, with each op repeated in float64. Import this only for such a program.

The real run takes the branches, draws the random numbers and changes the state, as it would unwatched.
"""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from opdiff.cases import Array
from opdiff.errors import Refusal
from opdiff.model.source import ModelSource, named_values
from opdiff.port.torch_inner import inner_steps
from opdiff.port.torch_memory import WideMemory, to_numpy, wide_dtype
from opdiff.port.trace import Node, Output, Role, Trace
from opdiff.settings import Limits

_MOVES = ("clone", "_to_copy", "copy", "cat", "stack", "flip", "roll", "repeat")
# These read a few rows of what may be a large table, which is therefore not widened.
_LOOKUPS = ("embedding", "index_select", "index", "gather")
_NUMBERS = np.ndarray | np.generic | float | int
_DOTS = ("mm", "addmm", "bmm", "baddbmm")
_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


def trace_torch(source: ModelSource, function: Any, arguments: tuple[Any, ...], limits: Limits) -> Trace:
    _refuse_jax(arguments)
    tracer = _Tracer(source, limits)
    for name, value in named_values(function, arguments):
        tracer.name(name, value)
    with source.blamed("cannot be run"):
        with _unfused(), tracer.following_modules(), tracer:
            result = function(*arguments)
        for name, value in _outputs("output", result, set()):
            tracer.add_output(name, value)
    _refuse_jax(result)
    return tracer.trace


def _refuse_jax(values: Any) -> None:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        raise Refusal("the original is a JAX program, and the baseline is PyTorch. Add baseline=jax.")


@contextmanager
def _unfused() -> Iterator[None]:
    """The fused kernels of attention hide their values, and most have no float64 form."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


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


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor | _NUMBERS):
        yield path, value
    for part in _parts(path, value):
        yield from _leaves(*part)


def _outputs(path: str, value: Any, opened: set[int]) -> Iterator[tuple[str, Any]]:
    """The leaves of a result, and the tensors of any other object in it, such as a cache."""
    if isinstance(value, torch.Tensor) or (not opened and isinstance(value, _NUMBERS)):
        yield path, value
    elif parts := _parts(path, value):
        for part in parts:
            yield from _outputs(*part, opened)
    elif id(value) not in opened and not (callable(value) or isinstance(value, ModuleType)):
        for name, one in getattr(value, "__dict__", {}).items():
            yield from _outputs(f"{path}.{name}", one, opened | {id(value)})


def _tensor_behind(value: Any) -> Any:
    """For a view of what `Tensor.numpy` gave, the same view of the tensor."""
    base = value
    while isinstance(base, np.ndarray):
        base = base.base
    if base is value or not isinstance(base, torch.Tensor) or min(value.strides, default=0) < 0:
        return value
    offset = base.storage_offset() + (value.ctypes.data - base.data_ptr()) // value.itemsize
    strides = [stride // value.itemsize for stride in value.strides]
    return base.as_strided(value.shape, strides, offset) if base.itemsize == value.itemsize else value


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class _Tracer(TorchDispatchMode):
    def __init__(self, source: ModelSource, limits: Limits) -> None:
        super().__init__()
        self.trace, self._source = Trace(limits=limits), source
        self._names: dict[int, str] = {}
        self._memory = WideMemory(self.trace, self._names)
        self._items: dict[float, tuple[int, Array]] = {}
        """For each number that `item` gave, its node and its real value."""
        self._module_names: dict[int, str] = {}
        self._modules: list[tuple[str, ExitStack]] = []
        self._forward: dict[int, tuple[tuple[str, ...], str]] = {}
        """By autograd's sequence number, where the op that a backward step belongs to was called."""

    def name(self, path: str, value: Any) -> None:
        for name, leaf in _leaves(path, value):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                self._names.setdefault(
                    leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf.ctypes.data, name
                )

    def add_output(self, name: str, value: Any) -> None:
        value = _tensor_behind(value)
        if isinstance(value, torch.Tensor):
            at, real = self._memory.node_of(value), to_numpy(value)
            self.trace.platform = "gpu" if value.is_cuda else self.trace.platform
        elif isinstance(value, float) and value in self._items:
            at, real = self._items[value]
        else:
            # It was computed outside PyTorch, most likely from the last value inside.
            real, last = np.asarray(value), tuple(range(len(self.trace.nodes)))[-1:]
            at = self.trace.add(Node("output", Role.COMPUTE, last, real, real.dtype.name, is_rounded=True))
        self.trace.outputs.append(Output(name, at, real))

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _enter(self, module: Any, _: Any) -> None:
        if id(module) not in self._module_names:
            self.name("", module)
            self._module_names |= {
                id(one): name or type(one).__name__ for name, one in module.named_modules()
            }
        self._modules.append((self._module_names[id(module)], restore := ExitStack()))
        # A recurrent layer would be one fused kernel.
        for backend in (
            (torch.backends.mkldnn, torch.backends.cudnn) if isinstance(module, torch.nn.RNNBase) else ()
        ):
            restore.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False

    def _leave(self, *_: Any) -> None:
        self._modules.pop()[1].close()

    def _place(self) -> tuple[tuple[str, ...], str]:
        """The stack and the module. In a backward pass, those of the forward op."""
        backward = torch._C._current_autograd_node()
        if backward is not None and backward._sequence_nr() in self._forward:
            return self._forward[backward._sequence_nr()]
        frames, frame = [], sys._getframe()
        while frame := frame.f_back:  # type: ignore[assignment]
            if frame.f_code is trace_torch.__code__:
                break
            if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
                frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        place = tuple(self._source.stack(frames)), self._modules[-1][0] if self._modules else ""
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, memory = kwargs or {}, self._memory
        schema, op = func._schema.arguments, func.overloadpacket.__name__.removesuffix("_")
        given = {**dict(zip((one.name for one in schema), args, strict=False)), **kwargs}
        operands = _tensors(list(given.values()))
        if any(one.layout is not torch.strided or one.is_nested for one in operands):
            raise NotImplementedError(f"opdiff cannot follow the sparse or nested tensor in {op}")
        written = _tensors(
            [given.get(one.name) for one in schema if one.alias_info and one.alias_info.is_write]
        )
        if "batch_norm" in op and given.get("training"):  # Its schema does not say that it writes these.
            written += _tensors([given.get("running_mean"), given.get("running_var")])
        written = [] if torch.Tag.inplace_view in func.tags else written
        inputs = tuple(map(memory.node_of, operands))
        for tensor in written:
            memory.before_write(tensor)
        # The tag only says that an op may draw. Dropout and attention have it at a rate of 0 too.
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        before = _random_state(given, operands) if may_draw else None
        result = func(*args, **kwargs)
        if op == "_local_scalar_dense" and operands[0].is_floating_point():
            item = memory.read(operands[0]).item()  # Else a rounded number would enter the run in float64.
            self._items[item] = inputs[0], to_numpy(operands[0]).copy()
            return item
        stack, module = self._place()
        node = Node(
            op,
            Role.MOVE if op in _MOVES else Role.COMPUTE,
            inputs,
            np.empty(0),
            _operand_format(op, operands),
        )
        node.stack, node.name, node.call = stack, module, _call_text(op, given)
        self.trace.scalars.update(
            one for one in given.values() if isinstance(one, float) and np.isfinite(one)
        )
        reals = _tensors(result)
        if not written and all(map(memory.knows, reals)):
            for view in reals:
                memory.note(view, dataclasses.replace(node, role=Role.MOVE, inputs=inputs[:1]))
            return result
        node.is_random = may_draw and not torch.equal(before, _random_state(given, operands))
        wides = None if node.is_random else self._in_float64(func, given, len(args), node)
        if wides is None or [one.shape for one in wides] != [one.shape for one in reals]:
            wides, node.is_rounded = None, not node.is_random
        values = {id(one): (one, one if wides is None else memory.read(one)) for one in written}
        values |= {id(real): (real, wide) for real, wide in zip(reals, wides or reals, strict=True)}
        for real, wide in values.values():
            # What an empty tensor holds differs from run to run.
            memory.write(
                real, torch.zeros_like(wide) if "empty" in op else wide.detach(), dataclasses.replace(node)
            )
        return result

    def _in_float64(self, func: Any, given: dict[str, Any], positional: int, node: Node) -> list[Any] | None:
        """The op's results. What it writes in place, it writes to the wide memory. None if it fails."""
        with suppress(Exception), _float64_by_default():
            wide = {name: self._widened(one, node.op in _LOOKUPS) for name, one in given.items()}
            results = _tensors(
                func(*list(wide.values())[:positional], **dict(list(wide.items())[positional:]))
            )
            with suppress(Exception):
                self._note_inner(func, node, results[0], wide)
            return results
        return None

    def _widened(self, value: Any, keeps_dtype: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._widened(item, keeps_dtype) for item in value]
        if isinstance(value, torch.Tensor):
            tensor = self._memory.read(value)
            return tensor if keeps_dtype else tensor.to(wide_dtype(tensor.dtype))
        return wide_dtype(value) if isinstance(value, torch.dtype) else value

    def _note_inner(self, func: Any, node: Node, result: Any, given: dict[str, Any]) -> None:
        """PyTorch keeps these values in float32 at least."""
        for step, value in inner_steps(func, node.op, result, given):
            format = "float64" if self.trace.nodes[node.inputs[0]].format == "float64" else "float32"
            inner = dataclasses.replace(node, op=f"{node.op}: {step}", value=to_numpy(value), format=format)
            node.inputs = (*node.inputs[: len(_tensors(list(given.values())))], self.trace.add(inner))


def _random_state(given: dict[str, Any], operands: list[Any]) -> Any:
    """The state of the generator that an op with these arguments draws from."""
    if (generator := given.get("generator")) is not None:
        return generator.get_state()
    device = torch.device(given.get("device") or (operands[0].device if operands else "cpu"))
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


@contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _operand_format(op: str, operands: list[Any]) -> str:
    """To what a float32 dot or convolution may cut its operands, if to anything."""
    if op not in (*_DOTS, "convolution") or operands[0].dtype != torch.float32:
        return ""
    # The older getters raise once one of these has been set.
    if op == "convolution":
        setting = torch.backends.cudnn.conv if operands[0].is_cuda else torch.backends.mkldnn.conv
    else:
        setting = torch.backends.cuda.matmul if operands[0].is_cuda else torch.backends.mkldnn.matmul
    return {"tf32": "tf32", "bf16": "bfloat16"}.get(setting.fp32_precision, "")


def _call_text(op: str, given: dict[str, Any]) -> str:
    plain = [f"{name}={one}" for name, one in given.items() if one is not None and not _tensors(one)]
    return f"{op.lstrip('_').removeprefix('native_')}" + (f"({', '.join(plain)})" if plain else "")
