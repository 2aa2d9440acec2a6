"""The ATen ops of one call of a PyTorch program, as a graph.

The call takes its branches, draws its random numbers and changes its state as it would unwatched.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from opdiff.cases import Array
from opdiff.errors import Refusal
from opdiff.graph import Function, Given, Graph, Output, Place, Program, Role, roundoff_of
from opdiff.graph.program import is_computed
from opdiff.graph.source import ModelSource, named_values
from opdiff.graph.torch.geometry import Geometry, dtype_name, to_numpy
from opdiff.graph.torch.leaves import leaves_of, outputs_of, tensor_behind, tensors_in
from opdiff.graph.torch.memory import Memory
from opdiff.graph.torch.op import AtenOp, operands_of, results_of

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


@dataclass
class Called(Program):
    """A program of which there is only the one call that was taped."""

    returned: list[Array] = field(default_factory=list)
    scalars: set[float] = field(default_factory=set)

    def outputs(self, chip: str | None = None) -> list[Array]:
        return self.returned


def trace_torch(source: ModelSource, function: Any, arguments: tuple[Any, ...]) -> Graph:
    _refuse_jax(arguments)
    tape = _Tape(source)
    for name, value in named_values(function, arguments):
        tape.name(name, value)
    with source.blamed("cannot be run"):
        with _unfused(), tape.following_modules(), tape:
            result = function(*arguments)
        for name, value in outputs_of("output", result, set()):
            tape.add_output(name, value)
    _refuse_jax(result)
    tape.graph.mark_live()
    return tape.graph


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


class _Tape(TorchDispatchMode):
    def __init__(self, source: ModelSource) -> None:
        super().__init__()
        self._source, self._program = source, Called()
        self.graph = Graph(program=self._program)
        self._names: dict[int, str] = {}
        self._memory = Memory(self.graph, self._names)
        self._items: dict[float, tuple[int, Array]] = {}
        """For each float that `item` gave, its node and its real value."""
        self._item_roundoff = 0.0
        """That of the narrowest of those which may have been rounded."""
        self._module_names: dict[int, str] = {}
        self._modules: list[tuple[str, ExitStack]] = []
        self._forward: dict[int, Place] = {}
        """By autograd's sequence number, where the op that a backward step belongs to was called."""

    def name(self, path: str, value: Any) -> None:
        for name, leaf in leaves_of(path, value):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                self._names.setdefault(
                    leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf.ctypes.data, name
                )

    def add_output(self, name: str, value: Any) -> None:
        value = tensor_behind(value)
        if isinstance(value, torch.Tensor):
            at, real = self._memory.node_of(value), to_numpy(value)
            self._program.platform = "gpu" if value.is_cuda else self._program.platform
        elif isinstance(value, float) and value in self._items:
            at, real = self._items[value]
        else:
            # It was computed outside PyTorch, most likely from the last value inside.
            real, last = np.asarray(value), range(len(self.graph.nodes))[-1:]
            op = Function("output", roundoff=roundoff_of(real.dtype.name), function=lambda *_: real)
            (at,) = self.graph.add(op, last, [real.dtype.name], Place())
        self.graph.outputs.append(Output(at, name))
        self._program.returned.append(real)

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

    def _place(self) -> Place:
        """In a backward pass, it has the line and the module of the forward op."""
        backward = torch._C._current_autograd_node()
        if backward is not None and backward._sequence_nr() in self._forward:
            return replace(self._forward[backward._sequence_nr()], is_backward=True)
        frames, frame = [], sys._getframe()
        while frame := frame.f_back:  # type: ignore[assignment]
            if frame.f_code is trace_torch.__code__:
                break
            if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
                frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        place = Place(tuple(self._source.stack(frames)), module=self._modules[-1][0] if self._modules else "")
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, place)
        return place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, memory = kwargs or {}, self._memory
        given = {**dict(zip((one.name for one in func._schema.arguments), args, strict=False)), **kwargs}
        operands, written = tensors_in(list(given.values())), _written(func, given)
        if any(one.layout is not torch.strided or one.is_nested for one in operands):
            raise NotImplementedError(f"opdiff cannot follow the sparse or nested tensor in {func}")
        inputs = [self._node_of(one) for some in operands_of(func, given).values() for one in some]
        geometries = list(map(Geometry.of, operands))
        for tensor in written:
            memory.before_write(tensor)
        op = AtenOp(func, given, len(args), written)
        # The tag only says that an op may draw. Dropout and attention have it at a rate of 0 too.
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        before = _random_state(given, operands) if may_draw else None
        returned = func(*args, **kwargs)
        if op.aten == "_local_scalar_dense" and operands[0].is_floating_point():
            self._items[returned] = inputs[0], to_numpy(operands[0]).copy()
            self._item_roundoff = max(
                self._item_roundoff, roundoff_of(geometries[0].dtype) if returned % 1 else 0
            )
        if not (results := results_of(written, returned)):
            return returned
        place = replace(self._place(), call=_call_text(op))
        if not written and all(map(memory.knows, results)):
            # Such an op may reach past its operand. The memory works that view out when it is read.
            for view in results if op.aten not in ("as_strided", "set", "resize") and operands else ():
                memory.view(view, op.name, [(geometries[0], inputs[0])], place)
            return returned
        op.note_results(results, may_draw and not torch.equal(before, _random_state(given, operands)))
        self._note_scalars(op)
        nodes = self.graph.add(op, inputs, [dtype_name(one.dtype) for one in results], place)
        for tensor, at in zip(results, nodes, strict=True):
            memory.write(tensor, at)
        return returned

    def _node_of(self, operand: Any) -> int:
        if isinstance(operand, torch.Tensor):
            return self._memory.node_of(operand)
        value = np.asarray(operand)
        return self.graph.add(
            Given(Role.LITERAL, Role.LITERAL, value=value), (), [value.dtype.name], Place()
        )[0]

    def _note_scalars(self, op: AtenOp) -> None:
        """Python's arithmetic is not taped, so any computed number may come from a rounded `item`."""
        scalars = [one for one in op.plain.values() if isinstance(one, float) and np.isfinite(one)]
        self._program.scalars.update(scalars)
        if any(is_computed(one) or one in self._items for one in scalars):
            op.roundoff = max(op.roundoff, self._item_roundoff)


def _written(func: Any, given: dict[str, Any]) -> list[Any]:
    """The tensors whose elements an op changes."""
    if torch.Tag.inplace_view in func.tags:
        return []
    names = [one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write]
    if "batch_norm" in func.__name__ and given.get(
        "training"
    ):  # Its schema does not say that it writes these.
        names += ["running_mean", "running_var"]
    return tensors_in([value for name, value in given.items() if name in names])


def _random_state(given: dict[str, Any], operands: list[Any]) -> Any:
    """The state of the generator that an op with these arguments draws from."""
    if (generator := given.get("generator")) is not None:
        return generator.get_state()
    device = torch.device(given.get("device") or (operands[0].device if operands else "cpu"))
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _call_text(op: AtenOp) -> str:
    plain = ", ".join(f"{name}={one}" for name, one in op.plain.items())
    return op.aten.lstrip("_").removeprefix("native_") + (f"({plain})" if plain else "")
