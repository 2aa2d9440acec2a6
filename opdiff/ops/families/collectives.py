"""Collectives, through `jax.shard_map` over the devices that the process holds.

An operand's first axis is eight *ranks*. Each device holds an equal share of them and does its own share's
part of the exchange, so that operands and truths are the same on 1, 2, 4 and 8 devices.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from opdiff.cases import Array, Items, Terms
from opdiff.cases.dtypes import COMPLEX, EVERY_DTYPE, WIDE_FLOATS
from opdiff.errors import Unchecked
from opdiff.judge import Rule, Truth
from opdiff.ops.folds import KERNEL_DTYPES, ORDERED, SUMMABLE, along, greatest, least, total
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import Shapes

RANKS = 8
_AXIS = "devices"
_SOURCE_RANK = 5
_EXCHANGED = Shapes(("8x8x5",))
_LONG = Variant("long", dtypes=KERNEL_DTYPES, shapes=Shapes(("8x8x4099",)))


def _on_devices(body: Function, x: Any, **params: Any) -> Any:
    devices = jax.local_devices()
    if RANKS % len(devices):
        raise Unchecked(f"{len(devices)} devices cannot share {RANKS} ranks equally")
    split = PartitionSpec(_AXIS)
    mesh = Mesh(np.array(devices), (_AXIS,))
    return jax.shard_map(partial(body, **params), mesh=mesh, in_specs=split, out_specs=split)(x)


def _for_each_rank(value: Any, x: Any) -> Any:
    """Every device's copy of a shared result is returned, so that one wrong device shows."""
    return jnp.broadcast_to(value, (len(x), *value.shape))


def _own_ranks(x: Any) -> Any:
    return lax.axis_index(_AXIS) * len(x) + jnp.arange(len(x), dtype=jnp.int32)


def _all_reduce(collective: Function, local: Function) -> Function:
    return lambda x: _for_each_rank(lax.pcast(collective(local(x, [0]), _AXIS), _AXIS, to="varying"), x)


def _local_mean(x: Any, axes: list[int]) -> Any:
    return lax.reduce_sum(x, axes) / len(x)


def _reduced(truth: Function) -> Function:
    return lambda x: truth(along(1), np.broadcast_to(x, (RANKS, *x.shape)))


def _mean(x: Array) -> Truth:
    summed = _reduced(total)(x)
    return replace(summed, value=summed.value / RANKS, scale=summed.scale / RANKS)


def _psum_scatter(x: Any) -> Any:
    return lax.psum_scatter(lax.reduce_sum(x, [0]), _AXIS, tiled=True)


def _all_gather(x: Any, tiled: bool = True) -> Any:
    return _for_each_rank(lax.all_gather(x, _AXIS, tiled=tiled).reshape(RANKS, *x.shape[1:]), x)


def _all_to_all(x: Any) -> Any:
    return lax.all_to_all(x, _AXIS, split_axis=1, concat_axis=0, tiled=True).swapaxes(0, 1)


def _pswapaxes(x: Any) -> Any:
    by_device = x.reshape(len(x), -1, len(x), *x.shape[2:])
    return lax.pswapaxes(by_device, _AXIS, axis=1).swapaxes(0, 2).reshape(x.shape)


def _ppermute(x: Any, ring: bool = True) -> Any:
    """Each rank passes its values to the next. Without `ring` the first gets nothing, which is zeros."""
    count = lax.axis_size(_AXIS)
    pairs = [(device, (device + 1) % count) for device in range(count if ring else count - 1)]
    return jnp.concatenate([lax.ppermute(x[-1:], _AXIS, pairs), x[:-1]])


def _passed_on(x: Array, ring: bool = True) -> Array:
    return np.concatenate([x[-1:] if ring else np.zeros_like(x[-1:]), x[:-1]])


def _pshuffle(x: Any) -> Any:
    count = lax.axis_size(_AXIS)
    sources = [(device + 1) % count for device in range(count)]
    return jnp.concatenate([x[1:], lax.pshuffle(x[:1], _AXIS, sources)])


def _pbroadcast(x: Any) -> Any:
    device, row = divmod(_SOURCE_RANK, len(x))
    return _for_each_rank(lax.pbroadcast(x[row], (_AXIS,), device), x)


def _is_sent(source: Any, target: Any) -> Any:
    return (source + 2 * target) % 3 != 0


def _ragged_all_to_all(x: Any) -> Any:
    """Rank s sends x[s, t] to rank t, or nothing. What is not received keeps the receiver's own values."""
    share, own = len(x), _own_ranks(x)
    every, local = jnp.arange(RANKS, dtype=jnp.int32), jnp.arange(share, dtype=jnp.int32)
    # Slices leave in the order (target, own source), and arrive as (device, own target, its source).
    target = every[:, None]
    layout = [
        local * RANKS + target,
        _is_sent(own, target),
        target % share * RANKS + own,
        _is_sent(every.reshape(-1, 1, share), own[:, None]),
    ]
    rows = x.reshape(share * RANKS, *x.shape[2:])
    offsets_and_sizes = [one.astype(jnp.int32).ravel() for one in layout]
    return lax.ragged_all_to_all(rows, rows, *offsets_and_sizes, axis_name=_AXIS).reshape(x.shape)


def _raggedly_exchanged(x: Array) -> Array:
    ranks = np.arange(RANKS)
    return np.where(_is_sent(ranks, ranks[:, None])[..., None], x.swapaxes(0, 1), x)


def _collective(name: str, body: Function, truth: Function, *more: Variant, **fields: Any) -> Op:
    defaults = {
        "category": "collective",
        "rule": Rule.EXACT,
        "operands": (Items(),),
        "dtypes": EVERY_DTYPE,
        "variants": (Variant(), *more),
    }
    return Op(
        name=name,
        jax=partial(_on_devices, body),
        # torch.distributed needs a process for each rank.
        torch=None,
        truth=truth,
        shapes=_EXCHANGED,
        **{**defaults, **fields},
    )


_SUMMED: dict[str, Any] = {"rule": Rule.SUM, "operands": (Terms(),), "dtypes": SUMMABLE}
# These only rearrange what another op moves in every dtype.
_SUGAR = (*KERNEL_DTYPES, "bool")

OPS = (
    _collective(
        "psum", _all_reduce(lax.psum, lax.reduce_sum), _reduced(total), _LONG, covers=("pcast",), **_SUMMED
    ),
    _collective(
        "pmean", _all_reduce(lax.pmean, _local_mean), _mean, **{**_SUMMED, "dtypes": WIDE_FLOATS + COMPLEX}
    ),
    _collective("pmax", _all_reduce(lax.pmax, lax.reduce_max), _reduced(greatest), _LONG, dtypes=ORDERED),
    _collective("pmin", _all_reduce(lax.pmin, lax.reduce_min), _reduced(least), _LONG, dtypes=ORDERED),
    _collective("psum_scatter", _psum_scatter, partial(total, along(0)), _LONG, **_SUMMED),
    _collective(
        "all_gather",
        _all_gather,
        lambda x, tiled=True: np.broadcast_to(x, (RANKS, *x.shape)),
        Variant("stacked", {"tiled": False}, _SUGAR),
        main_dtypes=("float32", "bfloat16", "bool"),
    ),
    _collective("all_to_all", _all_to_all, lambda x: x.swapaxes(0, 1), _LONG),
    _collective("ragged_all_to_all", _ragged_all_to_all, _raggedly_exchanged, category="unmapped"),
    _collective("pswapaxes", _pswapaxes, lambda x: x.swapaxes(0, 1), dtypes=_SUGAR),
    _collective(
        "ppermute",
        _ppermute,
        _passed_on,
        _LONG,
        Variant("open", {"ring": False}, _SUGAR),
        covers=("axis_size",),
    ),
    _collective("pshuffle", _pshuffle, lambda x: np.roll(x, -1, axis=0), dtypes=_SUGAR),
    _collective(
        "pbroadcast", _pbroadcast, lambda x: np.broadcast_to(x[_SOURCE_RANK], x.shape), dtypes=_SUGAR
    ),
    _collective(
        "axis_index",
        lambda x: x + _own_ranks(x)[:, None, None],
        lambda x: x + np.arange(RANKS)[:, None, None],
        dtypes=("int32",),
    ),
)

EXCLUDED = {
    "psend": "returns a token; only a GPU lowers it, as half of a ppermute",
    "precv": "only a GPU lowers it, as the other half of psend's ppermute",
    "psum_scatter_start": "returns a future of psum_scatter, not an array",
}
