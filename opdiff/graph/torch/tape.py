"""The ATen ops of one call of a PyTorch program, as a graph.

The call takes its branches, draws its random numbers and changes its state as it would unwatched.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opdiff.cases import Array, identical
from opdiff.graph import Given, Graph, Op, Output, Place, Role, roundoff_of
from opdiff.graph.program import is_computed
from opdiff.graph.source import ModelSource
from opdiff.graph.torch.geometry import Geometry, dtype_name, to_numpy
from opdiff.graph.torch.leaves import leaves_of, tensor_behind, tensors_in
from opdiff.graph.torch.memory import Memory, Originals
from opdiff.graph.torch.op import AtenOp, Outside, operands_of, results_of
from opdiff.graph.torch.places import Places

_WAYS_OUT = ("numpy", "tolist", "data_ptr")
"""With these, Python or a foreign kernel gets at a tensor's elements without an op."""


@dataclass
class _Exposed:
    tensor: Any
    held: Array
    """What it held after the last op on it."""
    beside: list[int]
    place: Place


class Tape(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, source: ModelSource, originals: Originals, outer: "Tape | None" = None) -> None:
        """A tape within an `outer` one shares its names."""
        super().__init__()
        self.source, self.originals, self.graph = source, originals, Graph()
        self.names: dict[int, str] = outer.names if outer else {}
        self.places: Places = outer.places if outer else Places(source, Tape.run.__code__)
        self.memory = Memory(self.graph, self.names, originals)
        self.scalars: set[float] = set()
        self.items: dict[float, tuple[int, Array]] = {}
        """For each float that `item` gave, its node and its real value."""
        self.uses_items = False
        self._item_roundoff = 0.0
        """That of the narrowest of those which may have been rounded."""
        self._exposed: dict[int, _Exposed] = {}
        """By the address of its storage, each tensor whose memory has left PyTorch."""
        self._just_exposed: list[int] = []
        """The nodes of those that left since the last op, which a foreign kernel may read."""
        self._taken: list[int] = []
        self._aliases: dict[int, str] = {}
        """By the address of a storage, the first line that detached a tensor in it."""
        self._is_busy = False

    def name(self, path: str, value: Any) -> None:
        with self._busy():
            for name, leaf in leaves_of(path, value):
                if isinstance(leaf, torch.Tensor | np.ndarray):
                    self.names.setdefault(_address(leaf), name.replace("_orig_mod.", ""))

    def run(self, call: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.places.following_modules(self.name))
            for way in _WAYS_OUT:
                stack.enter_context(mock.patch.object(torch.Tensor, way, self._watched(way)))
            with self:
                result = call()
        self._note_foreign_writes(list(self._exposed))
        return result

    def add_output(self, name: str, value: Any) -> None:
        value = tensor_behind(value)
        if isinstance(value, torch.Tensor):
            at = self.operand(value)
        elif isinstance(value, float) and value in self.items:
            at = self.items[value][0]
        elif isinstance(value, int):
            at = self._literal(value, Place())
        else:  # It was computed outside PyTorch, most likely from the last value inside.
            last = range(len(self.graph.nodes))[-1:]
            place = self.graph.nodes[-1].place if last else Place()
            (at,) = self.graph.add(
                Outside("output", [np.asarray(value)]), last, [np.asarray(value).dtype.name], place
            )
        self.graph.outputs.append(Output(at, name))

    def operand(self, tensor: Any) -> int:
        """The node that an op which computes with this tensor reads."""
        return self.memory.node_of(tensor)

    # Ops.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_busy:
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator):
            return self._higher_order(func, args, kwargs)
        if _is_composite(func):  # Under `inference_mode`, such an op arrives whole.
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is torch.ops.aten.mul.Scalar and args[1] == 1 and args[0].is_floating_point():
            func, args = torch.ops.aten.clone.default, args[:1]  # Unfused attention's, which no user wrote.
        with self._busy():
            tensors = tensors_in([args, list(kwargs.values())]) if self._exposed else []
            touched = [one for one in map(_storage_of, tensors) if one in self._exposed]
            self._note_foreign_writes(touched)
            self._just_exposed, returned = [], self._step(func, args, kwargs)
            for exposed in map(self._exposed.__getitem__, touched):
                exposed.held = to_numpy(exposed.tensor).copy()
            return returned

    def _step(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = {**dict(zip((one.name for one in func._schema.arguments), args, strict=False)), **kwargs}
        tensors, names, memory = tensors_in(list(given.values())), _written(func, given), self.memory
        written = tensors_in([value for name, value in given.items() if name in names])
        if any(one.layout is not torch.strided or one.is_nested or one.is_quantized for one in tensors):
            raise NotImplementedError(
                f"opdiff cannot follow the sparse, nested or quantised tensor in {func}"
            )
        op = AtenOp(func, given, len(args), names)
        place = replace(self.places.here(), call=_call_text(op))
        if op.aten == "lift_fresh" and self._taken and not memory.knows(args[0]):
            self._add_outside("outside", self._taken, args[:1], place)
            self._taken = []
        operands = [one for some in operands_of(func, given).values() for one in some]
        node_of = memory.node_of if func.is_view else self.operand
        inputs = [
            node_of(one) if isinstance(one, torch.Tensor) else self._literal(one, place) for one in operands
        ]
        geometries = list(map(Geometry.of, tensors[:1]))
        if op.aten == "lift_fresh" and not self.graph.nodes[inputs[0]].inputs:  # As `torch.tensor` makes one.
            self.graph.nodes[inputs[0]].place = place
        if op.aten == "detach":
            self._aliases.setdefault(_storage_of(tensors[0]), place.line)
        if written and inputs[1:] and inputs[0] == inputs[1] and operands[0] is not operands[1]:
            op.alias_line = self._aliases.get(_storage_of(written[0]), "")
        for tensor in written:
            memory.before_write(tensor)
        # The tag only says that an op may draw. Dropout and attention have it at a rate of 0 too.
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        before = _random_state(given, tensors) if may_draw else None
        returned = func(*args, **kwargs)
        if op.aten == "_local_scalar_dense" and tensors[0].is_floating_point():
            self.items[returned] = inputs[0], to_numpy(tensors[0]).copy()
            roundoff = roundoff_of(geometries[0].dtype) if returned % 1 else 0
            self._item_roundoff = max(self._item_roundoff, roundoff)
        is_dynamic = torch.Tag.dynamic_output_shape in func.tags and op.aten != "index"
        for at, tensor in zip(inputs, operands, strict=True):
            is_mask = op.aten == "index" and tensor.dtype == torch.bool
            if is_dynamic or is_mask or op.aten in ("_local_scalar_dense", "equal", "allclose"):
                self._look_at(at, tensor)
        if not (results := results_of(op.aten, written, returned)):
            return returned
        if not written and all(map(memory.knows, results)):
            # Such an op may reach past its operand. The memory works that view out when it is read.
            for at, view in enumerate(
                results if op.aten not in ("as_strided", "set", "resize") and inputs else ()
            ):
                if Geometry.of(view) != geometries[0]:
                    memory.view(view, [(geometries[0], inputs[0])], place, (op, at) if func.is_view else None)
            return returned
        op.note_results(
            operands, results, may_draw and not torch.equal(before, _random_state(given, tensors))
        )
        self._note_scalars(op)
        self.add(op, inputs, results, place)
        return returned

    def add(self, op: Op, inputs: Sequence[int], results: Sequence[Any], place: Place) -> None:
        nodes = self.graph.add(op, inputs, [dtype_name(one.dtype) for one in results], place)
        for tensor, at in zip(results, nodes, strict=True):
            self.memory.write(tensor, at)

    def _look_at(self, at: int, tensor: Any) -> None:
        self.graph.looked_at.append(at)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            self.graph.seen[at] = to_numpy(tensor).copy()

    def _literal(self, number: Any, place: Place) -> int:
        value = np.asarray(number)
        return self.graph.add(Given(Role.LITERAL, Role.LITERAL, value=value), (), [value.dtype.name], place)[
            0
        ]

    def _note_scalars(self, op: AtenOp) -> None:
        """Python's arithmetic is not taped, so any computed number may come from a rounded `item`."""
        scalars = [one for one in op.plain.values() if isinstance(one, float) and np.isfinite(one)]
        # Some of PyTorch's functions round an epsilon to float32 before their ops see it.
        with np.errstate(over="ignore"):
            self.scalars.update(
                float(str(np.float32(one))) if np.float32(one).item() == one else one for one in scalars
            )
        if self._item_roundoff and any(is_computed(one) or one in self.items for one in scalars):
            op.roundoff, self.uses_items = max(op.roundoff, self._item_roundoff), True

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.name() == "cond":
            choice, yes, no, operands = args
            with self:
                return (yes if choice else no)(*operands)
        if func.name().startswith("flex_attention"):
            with self:
                return func.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        with self._busy():
            inputs = [self.operand(one) for one in tensors_in(tree_leaves([args, kwargs]))]
            returned = func(*args, **kwargs)
            if results := [one for one in tensors_in(tree_leaves(returned)) if not self.memory.knows(one)]:
                self._add_outside(func.name(), inputs, results, self.places.here())
        return returned

    # What happens outside of PyTorch's ops.

    @contextmanager
    def _busy(self) -> Iterator[None]:
        before, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = before

    def _watched(self, way: str) -> Callable[..., Any]:
        method = getattr(torch.Tensor, way)

        def watched(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            is_watched = not self._is_busy and tensor.layout is torch.strided and self.memory.knows(tensor)
            with self._busy():
                if is_watched:
                    self._note_exposed(tensor, way)
                return method(tensor, *args, **kwargs)

        return watched

    def _note_exposed(self, tensor: Any, way: str) -> None:
        self._note_foreign_writes([one for one in [_storage_of(tensor)] if one in self._exposed])
        self._just_exposed.append(at := self.memory.node_of(tensor))
        if way != "data_ptr":
            self._look_at(at, tensor)
        if way != "tolist":
            exposed = _Exposed(tensor, to_numpy(tensor).copy(), self._just_exposed, self.places.here())
            self._exposed[_storage_of(tensor)] = exposed
        if tensor.is_floating_point() and way != "data_ptr" and self.graph.nodes[at].inputs:
            self._taken.append(at)

    def _note_foreign_writes(self, storages: Sequence[int]) -> None:
        for exposed in map(self._exposed.__getitem__, storages):
            if not identical(exposed.held, now := to_numpy(exposed.tensor)):
                self._add_outside("outside", exposed.beside, [exposed.tensor], exposed.place)
                exposed.held = now.copy()

    def _add_outside(self, name: str, inputs: Sequence[int], results: Sequence[Any], place: Place) -> None:
        self.add(Outside(name, [to_numpy(one).copy() for one in results]), inputs, results, place)


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout is torch.strided else 0


def _address(leaf: Any) -> int:
    if isinstance(leaf, np.ndarray):
        return leaf.ctypes.data
    return int(leaf.data_ptr()) if leaf.layout is torch.strided else 0


def _is_composite(func: Any) -> bool:
    has = func.has_kernel_for_dispatch_key
    return (
        func.namespace == "aten" and has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CPU)
    )


def _written(func: Any, given: dict[str, Any]) -> list[str]:
    """The arguments whose elements an op changes."""
    if torch.Tag.inplace_view in func.tags:
        return []
    names = [one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write]
    # Its schema does not say that it writes these.
    if "batch_norm" in func.__name__ and given.get("training"):
        names += ["running_mean", "running_var"]
    return names


def _random_state(given: dict[str, Any], operands: list[Any]) -> Any:
    """The state of the generator that an op with these arguments draws from."""
    if (generator := given.get("generator")) is not None:
        return generator.get_state()
    device = torch.device(given.get("device") or (operands[0].device if operands else "cpu"))
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _call_text(op: AtenOp) -> str:
    plain = ", ".join(f"{name}={one}" for name, one in op.plain.items())
    return op.aten.lstrip("_").removeprefix("native_") + (f"({plain})" if plain else "")
