"""A graph of ATen ops as JSON, which is what a dump holds of a PyTorch program."""

import base64
import json
from collections.abc import Sequence
from dataclasses import astuple
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from opdiff.cases import DTYPES, Array
from opdiff.graph import Given, Graph, Op, Output, Place
from opdiff.graph.op import Export
from opdiff.graph.torch.geometry import Geometry, View
from opdiff.graph.torch.op import AtenOp, Outside, Slot

_TORCH_S_OWN = (torch.dtype, torch.layout, torch.memory_format)


class Instruction(NamedTuple):
    """One op as data. `call` has an ATen op's name, its arguments by name and how many are positional."""

    inputs: Sequence[int]
    results: int = 1
    call: tuple[str, dict[str, Any], int] | None = None
    picked: int = 0
    """Which of the call's results it is, if it is a view."""
    view: Sequence[Geometry] = ()
    """For a view that no call made: where its operands lie, and then itself."""
    values: Sequence[Array] = ()
    """Those of a constant, or of a draw."""


class Listing(NamedTuple):
    """The results of its steps are numbered in their order, as a graph's nodes are."""

    steps: Sequence[Instruction]
    parameters: Sequence[int]
    outputs: Sequence[int]
    is_compiled: bool = False


def listing_of(graph: Graph, is_compiled: bool = False) -> Listing:
    steps = []
    for at, node in enumerate(graph.nodes):
        op, step = node.op, Instruction(node.inputs, len(node.results))
        if node.result:
            continue
        if isinstance(op, Given):
            step = step._replace(values=[] if at in graph.parameters else [op.value])
        elif isinstance(op, Outside) or (isinstance(op, AtenOp) and op.is_random):
            step = step._replace(values=op.kept)
        elif isinstance(op, AtenOp):
            step = step._replace(call=_call(op))
        elif isinstance(op, View) and op.call:
            step = step._replace(call=_call(op.call[0]), picked=op.call[1])
        elif isinstance(op, View):
            step = step._replace(view=[*op.sources, op.result])
        steps.append(step)
    return Listing(steps, graph.parameters, graph.ends, is_compiled)


def _call(op: AtenOp) -> tuple[str, dict[str, Any], int]:
    return str(op.function), op.arguments, op.positional


def exported_graph(graph: Graph, is_compiled: bool = False) -> Export:
    if any(isinstance(node.op, Outside) and node.is_live for node in graph.nodes):
        return None, "a part of it is computed outside of PyTorch's operators"
    try:
        text = json.dumps({"aten": _encoded(listing_of(graph, is_compiled))}, separators=(",", ":"))
    except TypeError as error:
        return None, f"an argument cannot be stored: {error}"
    return np.frombuffer(text.encode(), np.uint8), ""


def exported_op(op: AtenOp, operands: int) -> Export:
    graph = Graph()
    graph.parameters = [graph.add(Op("parameter"), (), [""], Place())[0] for _ in range(operands)]
    graph.outputs = list(
        map(Output, graph.add(op, graph.parameters, [one.dtype for one in op.results], Place()))
    )
    return exported_graph(graph)


def loaded(artifact: bytes) -> Listing:
    listing: Listing = json.loads(artifact, object_hook=_decoded)["aten"]
    for step in (one for one in listing.steps if one.call):
        assert step.call is not None
        attrgetter(step.call[0])(torch.ops)  # A custom op is only there with the source that defines it.
    return listing


_RECORDS: dict[str, Any] = {one.__name__: one for one in (Instruction, Listing, Slot, Geometry)}


def _encoded(value: Any) -> Any:
    if type(value) in _RECORDS.values():
        return {
            "@": type(value).__name__,
            "of": _encoded(list(astuple(value) if type(value) is Geometry else value)),
        }
    if isinstance(value, dict):
        return {name: _encoded(one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_encoded, value))
    if isinstance(value, np.ndarray):
        return {
            "@": "array",
            "of": [value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()],
        }
    if isinstance(value, complex):
        return {"@": "complex", "of": [value.real, value.imag]}
    if isinstance(value, _TORCH_S_OWN):
        return {"@": "torch", "of": [str(value).removeprefix("torch.")]}
    return {"@": "device", "of": [value.type]} if isinstance(value, torch.device) else value


def _decoded(item: dict[str, Any]) -> Any:
    makers = {**_RECORDS, "array": _array, "complex": complex, "torch": _torch_s_own, "device": torch.device}
    return makers[item["@"]](*item["of"]) if "@" in item else item


def _array(dtype: str, shape: Sequence[int], data: str) -> Array:
    return np.frombuffer(base64.b64decode(data), DTYPES[dtype].numpy).reshape(shape)


def _torch_s_own(name: str) -> Any:
    if not isinstance(value := getattr(torch, name), _TORCH_S_OWN):
        raise ValueError(f"torch.{name} is no dtype, layout or memory format")
    return value
