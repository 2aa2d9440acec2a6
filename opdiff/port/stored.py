"""A trace as the JSON text and the arrays that a dump holds. `docs/dump-format.md` has the keys."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.errors import Refusal, first_line
from opdiff.model.records import as_draws
from opdiff.port.trace import Node, Output, Role, Trace
from opdiff.store.record import Record, StoredTrace

_FIELDS = ("op", "inputs", "format", "stack", "name", "call", "is_random", "is_rounded")


def to_stored(trace: Trace) -> tuple[StoredTrace, tuple[Array, ...]]:
    """With its real outputs. A view of an earlier node, such as a transposed weight, takes no new array."""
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
        nodes.append(
            {
                **{name: getattr(node, name) for name in _FIELDS},
                "role": node.role,
                "array": home,
                "view": view,
            }
        )
    outputs = [{"name": one.name, "node": one.node} for one in trace.outputs]
    text = json.dumps(
        {"nodes": nodes, "outputs": outputs, "scalars": sorted(trace.scalars)}, separators=(",", ":")
    )
    return StoredTrace(text, as_draws(arrays)), as_draws([output.real for output in trace.outputs])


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
    trace = Trace()
    for item in stored["nodes"]:
        value = arrays[item["array"]]
        if view := item["view"]:
            value = np.ndarray(
                view["shape"], value.dtype, value.reshape(-1).view(np.uint8), view["offset"], view["strides"]
            )
        if not all(0 <= earlier < len(trace.nodes) for earlier in item["inputs"]):
            raise ValueError("a node reads a later one")
        fields: dict[str, Any] = {
            name: tuple(item[name]) if isinstance(item[name], list) else item[name] for name in _FIELDS
        }
        trace.add(Node(**fields, role=Role(item["role"]), value=value))
    for item, real in zip(stored["outputs"], reals, strict=True):
        if trace.nodes[item["node"]].value.shape != real.shape:
            raise ValueError("an output has another shape than its node")
        trace.outputs.append(Output(item["name"], item["node"], real))
    trace.scalars.update(map(float, stored["scalars"]))
    return trace
