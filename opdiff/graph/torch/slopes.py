"""Derivatives in two ways, both in float64: as autograd's rules give them, and from a function's values."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import _disable_current_modes

from opdiff.cases import Array, widen
from opdiff.graph import Call, Differences, Function, Graph, Node, Op, Output, Point, Role, widened
from opdiff.graph.program import weights_for
from opdiff.graph.source import ModelSource
from opdiff.graph.torch.leaves import tensors_in
from opdiff.graph.torch.memory import Originals
from opdiff.graph.torch.op import AtenOp
from opdiff.graph.torch.tape import Tape
from opdiff.graph.torch.transcript import tensor_of

_STOP = Function("stop_gradient", Role.MOVE, stops_gradient=True, function=lambda x: x)
_APPLY = torch._C._FunctionBase.__dict__["apply"]


class _Rule(Op):
    """One call of an `autograd.Function`, which is also how a custom op gets its derivative."""

    def __init__(self, function: Any, arguments: Sequence[Any], tensors: Sequence[Any]) -> None:
        super().__init__("custom rule")
        self._function, self._arguments, self._tensors = function, arguments, tensors

    def call(self, arrays: Sequence[Array]) -> tuple[Callable[[], Any], list[Any]]:
        new = {
            id(old): tensor_of(array).to(old.device) for old, array in zip(self._tensors, arrays, strict=True)
        }
        return lambda: self._function.apply(*(new.get(id(one), one) for one in self._arguments)), list(
            new.values()
        )


def call_of(op: Op, arrays: Sequence[Array]) -> tuple[Callable[[], Any], list[Any]]:
    """A call of the op on new tensors with these numbers, and those tensors."""
    if isinstance(op, _Rule):
        return op.call(arrays)
    if not isinstance(op, AtenOp):
        raise NotImplementedError(f"{op.name} has no rule of its own")
    tensors = list(map(tensor_of, arrays))
    return lambda: op.on_tensors(tensors), tensors


class GradientTape(Tape):
    """It also notes where the gradient stops. With `has_calls`, each custom rule becomes a `Call`."""

    def __init__(self, source: ModelSource, originals: Originals, has_calls: bool) -> None:
        super().__init__(source, originals)
        self._has_calls = has_calls
        self.notes_stops = True

    def run(self, call: Callable[[], Any]) -> Any:
        def apply(function: Any, *arguments: Any, **keywords: Any) -> Any:
            def plain() -> Any:
                return _APPLY.__get__(None, function)(*arguments, **keywords)

            before, self.notes_stops = self.notes_stops, False
            try:
                return self._as_call(function, arguments, plain) if before and self._has_calls else plain()
            finally:
                self.notes_stops = before

        with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
            return super().run(call)

    def operand(self, tensor: Any) -> int:
        return self._unless_stopped(tensor) if self.notes_stops else super().operand(tensor)

    def _unless_stopped(self, tensor: Any) -> int:
        at = self.memory.node_of(tensor)
        if not tensor.is_floating_point() or (tensor.requires_grad and torch.is_grad_enabled()):
            return at
        return self.graph.add(_STOP, [at], [self.graph.nodes[at].dtype], self.graph.nodes[at].place)[0]

    def _as_call(self, function: Any, arguments: Sequence[Any], plain: Callable[[], Any]) -> Any:
        tensors = list({id(one): one for one in arguments if isinstance(one, torch.Tensor)}.values())
        with self._busy(), _disable_current_modes():
            inputs, inner = list(map(self._unless_stopped, tensors)), Tape(self.source, self.originals, self)
            parameters = [inner.memory.node_of(one) for one in tensors]
            with inner:
                returned = plain()
            # A result that is an operand, as in a reversal of the gradient, needs a node of its own.
            copies = {id(one): one.clone() if self.memory.knows(one) else one for one in tensors_in(returned)}
            body = inner.graph
            body.outputs = [Output(inner.memory.node_of(one)) for one in tensors_in(returned)]
            body.parameters = parameters
            name = function.__name__.removeprefix("GeneratedBackwardFor_").removesuffix("_default")
            call = Call(name, bodies=[body], whole=_Rule(function, arguments, tensors), has_rule=True)
            self.add(call, inputs, [copies[id(one)] for one in tensors_in(returned)], self.places.here())
        if isinstance(returned, tuple):
            return tuple(copies.get(id(one), one) for one in returned)
        return copies.get(id(returned), returned)


class TorchSlopes:
    """The forward and the backward pass are taped once, and the graph is then run at other points."""

    def __init__(
        self, tape: GradientTape, call: Callable[[], Any], tensors: Sequence[Any], moving: Sequence[int]
    ) -> None:
        self.moving, sources = moving, [tensors[at].requires_grad_() for at in moving]
        parameters = [tape.memory.node_of(one) for one in tensors]
        with torch.enable_grad():
            returned = tensors_in(tape.run(lambda: _with_parts(tensors_in(call()))))
            outputs = {at: one for at, one in enumerate(returned) if one.is_floating_point()}
            if not any(one.requires_grad for one in outputs.values()):
                raise ValueError("no output has a gradient, as under torch.no_grad")
            ends = [Output(tape.operand(one)) for one in outputs.values()]
        self._forward = Graph(list(tape.graph.nodes), parameters, ends)
        self.weights = [weights_for(tuple(one.shape), at) for at, one in outputs.items()]
        factors = [
            tensor_of(weight).to(one) for weight, one in zip(self.weights, outputs.values(), strict=True)
        ]
        parameters = [*parameters, *map(tape.memory.node_of, factors)]
        pulled = [pair for pair in zip(outputs.values(), factors, strict=True) if pair[0].requires_grad]
        ends_, seeds = zip(*pulled, strict=True)
        tape.notes_stops = False
        gradients = tape.run(lambda: torch.autograd.grad(ends_, sources, seeds, materialize_grads=True))
        self._backward = Graph(tape.graph.nodes, parameters, [Output(tape.operand(one)) for one in gradients])
        self._backward.mark_live()

    def backward(self) -> Graph:
        return self._backward

    def gradient(self, point: Point, factors: Point | None = None) -> list[Array]:
        given = [*point, *(self.weights if factors is None else factors)]
        return list(map(widened, self._backward.run(given, wide=True)))

    def differences(self, point: Point, direction: Point, step: float) -> list[Differences]:
        stopped: dict[Node, Array] = {}

        def keep(node: Node, _: Any, value: Array) -> None:
            if node.op.stops_gradient:
                stopped[node] = value

        def values(sign: int, **options: Any) -> list[Array]:
            moved = {
                at: widen(point[at]) + sign * step * way
                for at, way in zip(self.moving, direction, strict=True)
            }
            given = [np.asarray(moved.get(at, one)) for at, one in enumerate(point)]
            return list(map(widened, self._forward.run(given, wide=True, **options)))

        sides = values(0, observe=keep), values(-1, replace=stopped), values(1, replace=stopped)
        with np.errstate(all="ignore"):
            return [
                Differences(here, (here - before) / step, (after - here) / step)
                for here, before, after in zip(*sides, strict=True)
            ]


def _with_parts(outputs: list[Any]) -> list[Any]:
    """The outputs, followed by the real and the imaginary part of each complex one."""
    return [*outputs, *(part for one in outputs if one.is_complex() for part in (one.real, one.imag))]
