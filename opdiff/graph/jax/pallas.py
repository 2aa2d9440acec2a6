"""A Pallas kernel as a loop over its grid, in which its body works on blocks that are ordinary arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.graph import UNWRITTEN
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.references import WithoutReferences
from opdiff.graph.jax.retrace import Ref, Retrace


def on_arrays(equation: Any, *operands: Any) -> list[Any]:
    """The kernel's results. It raises NotImplementedError if that needs more than blocks, such as a DMA."""
    params, grid = equation.params, equation.params["grid_mapping"]
    if grid.num_dynamic_grid_bounds:
        raise NotImplementedError("its grid is dynamic")
    aliases = {output: given for given, output in params["input_output_aliases"]}
    outputs = [
        operands[aliases[at]] if at in aliases else _unwritten(one.aval)
        for at, one in enumerate(equation.outvars)
    ]
    scalars, inputs = operands[: grid.num_index_operands], operands[grid.num_index_operands :]
    blocks = list(map(_Blocks, grid.block_mappings))
    padded = [block.padded(array) for block, array in zip(blocks, (*inputs, *outputs), strict=True)]

    def at_point(carry: Any, point: Any) -> Any:
        arrays, prefetched = [*padded[: len(inputs)], *carry[0]], list(map(Ref, scalars))
        body = _Body([one for at, one in enumerate(point) if at not in grid.vmapped_dims])
        starts = [block.starts(body, [*point, *prefetched]) for block in blocks]
        refs = [Ref(block.read(*pair)) for block, *pair in zip(blocks, arrays, starts, strict=True)]
        scratch = list(map(Ref, carry[1]))
        body.run(params["jaxpr"], [*prefetched, *refs, *scratch])
        written = list(zip(blocks, arrays, starts, refs, strict=True))[len(inputs) :]
        results = [block.written(array, start, ref) for block, array, start, ref in written]
        return (results, [one.content for one in scratch]), None

    points = [np.int32(axis.ravel()) for axis in np.indices(grid.grid)]
    start = padded[len(inputs) :], list(map(_unwritten, grid.scratch_avals))
    (results, _), _ = lax.scan(at_point, start, points, math.prod(grid.grid))
    return [result[tuple(map(slice, one.shape))] for result, one in zip(results, outputs, strict=True)]


def _unwritten(aval: Any) -> Any:
    """It holds what Pallas's interpreter puts there. The scope tells the graph's builder what it is."""
    filling = np.nan if jaxprs.is_inexact(aval) else aval.dtype != bool and jnp.iinfo(aval.dtype).min
    with jax.named_scope(UNWRITTEN):
        return lax.broadcast_in_dim(np.array(filling, aval.dtype), aval.shape, ())


class _Blocks:
    """How one operand is cut."""

    def __init__(self, mapping: Any) -> None:
        kinds = {type(one).__name__ for one in mapping.block_shape}
        # JAX 0.12 has no transforms.
        if getattr(mapping, "transforms", ()) or kinds - {"Blocked", "Squeezed"}:
            raise NotImplementedError("its blocks are not plain")
        self._mapping, self._shape = mapping, mapping.block_aval.shape
        self._sizes = [getattr(one, "block_size", 1) for one in mapping.block_shape]

    def padded(self, array: Any) -> Any:
        widths = [(0, -length % size) for length, size in zip(array.shape, self._sizes, strict=True)]
        filling = _unwritten(jax.ShapeDtypeStruct((1,), array.dtype))[0] if np.any(widths) else None
        return array if filling is None else lax.pad(array, filling, [(*one, 0) for one in widths])

    def starts(self, body: Retrace, arguments: Sequence[Any]) -> list[Any]:
        numbers = body.run(self._mapping.index_map_jaxpr, arguments)
        return [jnp.int32(number * size) for number, size in zip(numbers, self._sizes, strict=True)]

    def read(self, array: Any, starts: Sequence[Any]) -> Any:
        return lax.dynamic_slice(array, starts, self._sizes, allow_negative_indices=False).reshape(
            self._shape
        )

    def written(self, array: Any, starts: Sequence[Any], ref: Ref) -> Any:
        block = jnp.reshape(ref.content, self._sizes)
        return lax.dynamic_update_slice(array, block, starts, allow_negative_indices=False)


class _Body(WithoutReferences):
    def __init__(self, point: Sequence[Any]) -> None:
        self._point = point

    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive.name == "program_id":
            return [self._point[equation.params["axis"]]]
        return operands if equation.primitive.name == "multiple_of" else super().equation(equation, operands)
