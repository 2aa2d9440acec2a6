"""Some ATen ops as the source of a function `f`, for the compiler, a replay and a script."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from opdiff.cases import Array
from opdiff.graph import Graph, Node
from opdiff.graph.torch import catalogue
from opdiff.graph.torch.geometry import Geometry
from opdiff.graph.torch.op import Slot
from opdiff.graph.torch.stored import Instruction, Listing, listing_of, loaded
from opdiff.runners.literals import number


def tensor_of(array: Array) -> Any:
    return Geometry.of(torch.empty(array.shape, device="meta")).tensor(np.asarray(array), copies=True)


def tensor_code(array: Array, device: str = "cpu") -> str:
    values = ", ".join(map(number, np.ravel(array)))
    return (
        f"torch.tensor([{values}], dtype=torch.{array.dtype.name}, device={device!r}).reshape({array.shape})"
    )


def function_of(
    program: Graph | Listing, barriers: Collection[Node] = (), device: str = ""
) -> Callable[..., Any]:
    variables = {"torch": torch, "inf": np.inf, "nan": np.nan, "__name__": __name__}
    exec("\n".join(source_of(program, barriers, device)), variables)
    function: Any = variables["f"]
    return function


def stored_function(artifact: bytes, device: str) -> Callable[..., Any]:
    listing = loaded(artifact)
    function = function_of(listing, device=device)
    return torch.compile(function, dynamic=False) if listing.is_compiled else function


def source_of(program: Graph | Listing, barriers: Collection[Node] = (), device: str = "") -> list[str]:
    """`f` takes a tensor for each parameter and returns a list. With a `device`, all of it runs there."""
    listing = listing_of(program) if isinstance(program, Graph) else program
    breaks = (
        [at for at, node in enumerate(program.nodes) if node in barriers]
        if isinstance(program, Graph)
        else []
    )
    writer, lines, at = _Writer(listing, device), list[str](), 0
    for step in listing.steps:
        lines += writer.lines(step, at)
        lines += ["torch._dynamo.graph_break()"] if at in breaks else []
        at += step.results
    lines.append(f"return [{', '.join(f'v{one}' for one in listing.outputs)}]")
    return [
        f"def f({', '.join(f'v{one}' for one in listing.parameters)}):",
        *(f"    {line}" for line in lines),
    ]


class _Writer:
    def __init__(self, listing: Listing, device: str) -> None:
        self._device = device
        self._given = set(listing.parameters)
        """The values that have no device or strides of their own yet."""
        self._numbers: dict[int, Array] = {}

    def lines(self, step: Instruction, at: int) -> Iterator[str]:
        for offset, value in enumerate(step.values):
            self._given.add(at + offset)
            self._numbers |= {} if value.ndim else {at + offset: value}
            yield f"v{at + offset} = {tensor_code(value)}"
        if step.view:
            yield from self._view(step, at)
        elif step.call:
            yield from self._call(step, at)

    def _view(self, step: Instruction, at: int) -> Iterator[str]:
        *sources, result = step.view
        size, first = max(one.bytes.stop for one in step.view), f"v{step.inputs[0]}"
        yield f"memory = torch.zeros({-(-size // 16) * 16}, dtype=torch.uint8, device={first}.device)"
        for one, geometry in zip(step.inputs, sources, strict=True):
            yield f"{_within('memory', geometry)}.copy_({_signed(f'v{one}', geometry)})"
        yield f"v{at} = {_signed(_within('memory', result), result)}"

    def _call(self, step: Instruction, at: int) -> Iterator[str]:
        assert step.call is not None
        (name, arguments, positional), before, written = step.call, list[str](), list[str]()

        def code(value: Any) -> str:
            if isinstance(value, list | tuple) and not isinstance(value, Slot):
                return f"[{', '.join(map(code, value))}]"
            if not isinstance(value, Slot):
                return repr(self._device or str(value)) if isinstance(value, torch.device) else repr(value)
            text = self._operand(value, step, before)
            if value.is_written:
                written.append(f"w{at}_{len(written)}")
                before.append(f"{written[-1]} = {text}.clone()")
            return written[-1] if value.is_written else text

        texts = [
            code(one) if place < positional else f"{key}={code(one)}"
            for place, (key, one) in enumerate(arguments.items())
        ]
        call, returns = f"torch.ops.{name}({', '.join(texts)})", _returns(name)
        yield from before
        if returns == ["Tensor"] and step.results == 1:
            yield f"v{at} = {call}"
            return
        yield f"results = {call}"
        made = "[results]" if returns == ["Tensor"] else "results" if returns else "[]"
        yield f"results = [one for one in {made} if torch.is_tensor(one)]"
        if written:
            yield f"results = list(dict.fromkeys([*results, {', '.join(written)}]))"
        order = catalogue.RESULT_ORDERS.get(
            name.split(".")[1], range(step.picked, step.picked + step.results)
        )
        yield from (f"v{at + offset} = results[{place}]" for offset, place in enumerate(order))

    def _operand(self, slot: Slot, step: Instruction, before: list[str]) -> str:
        geometry, device = slot.geometry, self._device or slot.device
        if slot.operand is None:
            assert geometry is not None
            return _empty(geometry, device)
        at = step.inputs[slot.operand]
        if geometry is None:
            return number(self._numbers[at]) if at in self._numbers else f"v{at}.item()"
        if at in self._given:  # A kernel's choice of algorithm depends on its operands' strides.
            self._given.remove(at)
            before += _laid_out(f"v{at}", geometry, device)
        return f"v{at}"


def _returns(name: str) -> list[str]:
    namespace, op, overload = name.split(".")
    return [
        str(one.type) for one in getattr(getattr(getattr(torch.ops, namespace), op), overload)._schema.returns
    ]


def _empty(geometry: Geometry, device: str) -> str:
    where = f"{tuple(geometry.shape)}, {tuple(geometry.strides)}"
    return f"torch.empty_strided({where}, dtype=torch.{geometry.dtype}, device={device!r})"


def _laid_out(name: str, geometry: Geometry, device: str) -> list[str]:
    shape = [
        1 if stride == 0 else length for length, stride in zip(geometry.shape, geometry.strides, strict=True)
    ]
    plain = torch.empty(geometry.shape, device="meta").stride()
    if all(
        length < 2 or ours == its
        for length, ours, its in zip(geometry.shape, geometry.strides, plain, strict=True)
    ):
        return [] if device == "cpu" else [f"{name} = {name}.to({device!r})"]
    distinct = Geometry(geometry.dtype, 0, tuple(shape), geometry.strides)
    part = ", ".join(f":{length}" for length in shape)
    return [f"{name} = {_empty(distinct, device)}.copy_({name}[{part}]).expand({tuple(geometry.shape)})"]


def _within(memory: str, geometry: Geometry) -> str:
    where = f"{tuple(geometry.shape)}, {tuple(geometry.strides)}, {geometry.offset}"
    return f"{memory}.view(torch.{geometry.dtype}).as_strided({where})"


def _signed(code: str, geometry: Geometry) -> str:
    code = f"{code}.conj()" if geometry.is_conj else code
    return f"{code}.neg()" if geometry.is_neg else code
