"""A trace as the JSON text and the arrays that a dump holds. `docs/dump-format.md` has the keys."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.engine.models.records import as_draws
from opdiff.errors import Refusal, first_line
from opdiff.graph import Op, Output, Place, Role, Trace, TracedNode, roundoff_of
from opdiff.store.record import Record, StoredTrace


def to_stored(trace: Trace) -> tuple[StoredTrace, tuple[Array, ...]]:
    """The trace and its real outputs. A view, such as a transposed weight, takes no new array."""
    arrays: list[Array] = []
    homes: list[int] = []
    nodes = []
    for node in trace.nodes:
        value, view = node.value, None
        if node.role is Role.MOVE and len(node.inputs) == 1:
            home = homes[node.inputs[0]]
            view = _view_in(arrays[home], value)
        if view is None:
            home = len(arrays)
            arrays.append(value)
        homes.append(home)
        nodes.append({**_fields_of(node), "array": home, "view": view})
    outputs = [{"name": one.name, "node": one.node} for one in trace.outputs]
    text = json.dumps(
        {"nodes": nodes, "outputs": outputs, "scalars": sorted(trace.scalars)}, separators=(",", ":")
    )
    return StoredTrace(text, as_draws(arrays)), as_draws(trace.returned)


def _fields_of(node: TracedNode) -> dict[str, Any]:
    place = node.place
    return {
        "op": node.op.name,
        "role": node.role,
        "inputs": node.inputs,
        "format": node.format,
        "stack": place.stack,
        "name": place.module if node.inputs else node.name,
        "call": place.call,
        "is_random": node.op.is_random,
        "is_rounded": bool(node.roundoff),
    }


def _node_of(item: Mapping[str, Any], value: Array) -> TracedNode:
    """Its op only has a name, and cannot be run again."""
    op, inputs, format = (
        Op(item["op"], Role(item["role"]), is_random=item["is_random"]),
        tuple(item["inputs"]),
        item["format"],
    )
    name, module = ("", item["name"]) if inputs else (item["name"], "")
    place, roundoff = (
        Place(tuple(item["stack"]), "", item["call"], module),
        roundoff_of(format) * item["is_rounded"],
    )
    return TracedNode(op, inputs, format, place, name, value=value, format=format, roundoff=roundoff)


def _view_in(whole: Array, part: Array) -> dict[str, Any] | None:
    offset = part.ctypes.data - whole.ctypes.data
    end = offset + sum((length - 1) * stride for length, stride in zip(part.shape, part.strides, strict=True))
    inside = offset >= 0 and end < whole.nbytes and min(part.strides, default=0) >= 0
    if not (inside and part.size and whole.flags.c_contiguous and whole.dtype == part.dtype):
        return None
    return {"shape": part.shape, "offset": offset, "strides": part.strides}


def from_stored(record: Record) -> Trace:
    assert record.trace is not None
    try:
        arrays, reals = (
            [one[0, ...] for one in side] for side in (record.trace.values, record.outcome.outputs)
        )
        return _trace_of(json.loads(record.trace.nodes), arrays, reals)
    except (ValueError, TypeError, LookupError) as error:
        raise Refusal(f"the trace in the dump is damaged ({first_line(error)}). Record it again.") from error


def _trace_of(stored: Any, arrays: Sequence[Array], reals: Sequence[Array]) -> Trace:
    """NumPy checks the bounds of a view."""
    trace = Trace(returned=reals, can_run=False)
    for item in stored["nodes"]:
        value = arrays[item["array"]]
        if view := item["view"]:
            value = np.ndarray(
                view["shape"], value.dtype, value.reshape(-1).view(np.uint8), view["offset"], view["strides"]
            )
        if not all(0 <= earlier < len(trace.nodes) for earlier in item["inputs"]):
            raise ValueError("a node reads a later one")
        trace.nodes.append(_node_of(item, value))
    for item, real in zip(stored["outputs"], reals, strict=True):
        if trace.nodes[item["node"]].value.shape != real.shape:
            raise ValueError("an output has another shape than its node")
        trace.outputs.append(Output(item["node"], item["name"]))
    trace.scalars.update(map(float, stored["scalars"]))
    return trace
