"""A `shard_map` on one device, with a `vmap` for each axis of the mesh to serve its collectives."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.graph.jax.pallas import on_arrays
from opdiff.graph.jax.retrace import Retrace

Sizes = Mapping[Any, int]
"""Of the mesh's axes, by name."""
_ONLY_TYPES = ("pvary", "pbroadcast_invariant", "sharding_constraint", "reshard")


def on_one_device(equation: Any, *operands: Any) -> list[Any]:
    params = equation.params
    manual = next(params[key] for key in ("newly_manual_axes", "manual_axes") if key in params)
    sizes = {name: size for name, size in params["mesh"].shape.items() if name in manual}

    def body(*shards: Any) -> Any:
        return _Body(sizes).run(params["jaxpr"], shards)

    mapped: Any = body
    for name, size in reversed(sizes.items()):
        mapped = jax.vmap(mapped, axis_name=name, axis_size=size)
    outputs = mapped(*(_shards(*pair, sizes) for pair in zip(operands, params["in_specs"], strict=True)))
    return [_joined(*pair, sizes) for pair in zip(outputs, params["out_specs"], strict=True)]


class _Body(Retrace):
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes

    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _ONLY_TYPES:
            return operands
        if name == "psum_invariant":
            return [lax.psum(one, params["axes"]) for one in operands]
        if name == "all_gather_invariant":
            axis, tiled = params["all_gather_dimension"], params["tiled"]
            return [lax.all_gather(operands[0], params["axis_name"], axis=axis, tiled=tiled)]
        if name == "ppermute":
            return [self._permuted(one, params["axis_name"], params["perm"]) for one in operands]
        if name in ("pallas_call", "shard_map"):
            return (on_arrays if name == "pallas_call" else on_one_device)(equation, *operands)
        return super().equation(equation, operands)

    def _permuted(self, shard: Any, axes: Sequence[Any], pairs: Sequence[tuple[int, int]]) -> Any:
        """Under `vmap`, JAX's own takes no permutation that leaves a device out. Such a device gets zeros."""
        count = math.prod(self._sizes[name] for name in axes)
        senders = {target: source for source, target in pairs}
        every = jnp.concatenate([lax.all_gather(shard, axes), jnp.zeros_like(shard)[None]])
        return every[jnp.array([senders.get(at, count) for at in range(count)])[lax.axis_index(axes)]]


def _axes_by_dimension(spec: Any, rank: int, sizes: Sizes) -> list[list[Any]]:
    parts = [one if isinstance(one, tuple) else (one,) for one in (*spec, *[None] * rank)[:rank]]
    return [[name for name in part if name in sizes] for part in parts]


def _order(axes: Sequence[Sequence[Any]], sizes: Sizes) -> list[int]:
    """In an array whose dimensions are split by `axes`: where the mesh's axes lie, and then the shard's."""
    labels = [label for at, names in enumerate(axes) for label in (*(("mesh", one) for one in names), at)]
    wanted = [*(("mesh", name) for name in sizes), *range(len(axes))]
    return [labels.index(label) for label in wanted if label in labels]


def _shards(array: Any, spec: Any, sizes: Sizes) -> Any:
    """The array as a stack of its shards, with the mesh's axes in front."""
    axes = _axes_by_dimension(spec, array.ndim, sizes)
    counts = [[sizes[name] for name in names] for names in axes]
    shard = [length // math.prod(some) for length, some in zip(array.shape, counts, strict=True)]
    split = [size for some, length in zip(counts, shard, strict=True) for size in (*some, length)]
    front = [size if any(name in names for names in axes) else 1 for name, size in sizes.items()]
    moved = jnp.reshape(array, split).transpose(_order(axes, sizes)).reshape(*front, *shard)
    return jnp.broadcast_to(moved, (*sizes.values(), *shard))


def _joined(shards: Any, spec: Any, sizes: Sizes) -> Any:
    shard = shards.shape[len(sizes) :]
    axes = _axes_by_dimension(spec, len(shard), sizes)
    kept = shards[tuple(slice(None) if any(name in names for names in axes) else 0 for name in sizes)]
    whole = [
        length * math.prod(map(sizes.__getitem__, names)) for length, names in zip(shard, axes, strict=True)
    ]
    return kept.transpose(np.argsort(_order(axes, sizes)).tolist()).reshape(whole)
