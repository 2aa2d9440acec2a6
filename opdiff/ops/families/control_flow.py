"""Branches, loops and wrappers. Their bodies are simple, so that a finding is about the construct."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from opdiff.cases import DTYPES, NO_TRANSFORM, Array, Case, Indices, Items, Operand, Terms
from opdiff.cases.dtypes import COMPLEX, WIDE_FLOATS
from opdiff.judge import Rule, Truth
from opdiff.ops import folds
from opdiff.ops.folds import KERNEL_DTYPES, SUMMABLE
from opdiff.ops.movement import UNGRIDDED, also, mover
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import Shapes

_control = partial(mover, category="control_flow", shapes=UNGRIDDED)
_STEPS = Shapes(("19x7",), accepts=lambda dims: len(dims) == 1 and len(dims[0]) >= 1 and dims[0][0] >= 1)
_ND_LOOP: Any = getattr(lax, "nd_loop", None)
_LENGTHS = Shapes(("1x7", "4099", "5x0"))
# Each branch reverses other axes.
_BRANCHES = ((-1,), (), (0,))


def _mirror(x: Any, axes: tuple[int, ...] = (-1,)) -> Any:
    return lax.rev(x, [axis % x.ndim for axis in axes])


def _mirroring(name: str, function: Function | None, *more: Variant, **fields: Any) -> Op:
    """A construct whose body reverses the last axis."""
    return _control(
        name, function, lambda torch, x, **_: x.flip(-1), lambda x, **_: x[..., ::-1], *more, **fields
    )


def _identity(name: str, function: Function, **fields: Any) -> Op:
    return _control(name, function, lambda torch, x: x.clone(), lambda x: x, **fields)


def _branching(name: str, function: Function, choice: Operand, branch: Function) -> Op:
    """`branch(choice)` is the index into `_BRANCHES` that the op must take."""
    return _control(
        name,
        lambda x, choice, batched=False: (_under_vmap if batched else _call)(function, x, choice),
        lambda torch, x, choice, batched=False: x.flip(_BRANCHES[branch(int(choice))]),
        lambda x, choice, batched=False: np.flip(x, _BRANCHES[branch(int(choice))]),
        also("batched", {"batched": True}),
        operands=lambda case, **_: [Operand(case.dims[0], case.dtype, Items()), choice],
    )


def _call(function: Function, *operands: Any) -> Any:
    return function(*operands)


def _under_vmap(function: Function, *operands: Any) -> Any:
    """With a batched choice, JAX runs every branch and selects."""
    return jax.vmap(function)(*(lax.broadcast(operand, (2,)) for operand in operands))[1]


def _loop(
    name: str, function: Function | None, torch: Function, truth: Function, *more: Variant, **fields: Any
) -> Op:
    """A loop that adds up the rows of its operand."""
    variants = (Variant(), Variant("sizes", dtypes=("float32",), shapes=_LENGTHS), *more)
    fields = {"operands": (Terms(),), **fields}
    return _control(
        name,
        function,
        torch,
        truth,
        rule=Rule.SUM,
        dtypes=SUMMABLE,
        shapes=_STEPS,
        variants=variants,
        **fields,
    )


def _zero_row(x: Any) -> Any:
    return lax.full(x.shape[1:], 0, x.dtype)


def _while_loop(x: Any, count: Any) -> Any:
    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        row, total = state
        return row + 1, total + x[row]

    return lax.while_loop(lambda state: (state[0] < count) & (state[0] < len(x)), step, (0, _zero_row(x)))[1]


def _fori_loop(x: Any, count: Any, unroll: int | None = None) -> Any:
    """Only a loop with fixed bounds can be unrolled, so that one masks the rows past `count`."""
    if unroll:
        return lax.fori_loop(
            0,
            len(x),
            lambda row, total: lax.select(row < count, total + x[row], total),
            _zero_row(x),
            unroll=unroll,
        )
    stop = lax.min(count, np.int32(len(x)))
    return lax.fori_loop(np.int32(0), stop, lambda row, total: total + x[row], _zero_row(x))


def _counted_loop(name: str, function: Function, *more: Variant) -> Op:
    return _loop(
        name,
        function,
        lambda torch, x, count, **_: _torch_total(torch, x[: max(int(count), 0)]),
        lambda x, count, case, **_: _total(x[: max(int(count), 0)], case),
        *more,
        operands=_rows_and_count,
    )


def _rows_and_count(case: Case, **_: Any) -> list[Operand]:
    dims = case.dims[0]
    return [Operand(dims, case.dtype, Terms()), Operand((), DTYPES["int32"], Indices(dims[0] + 1))]


def _nd_loop(x: Any) -> Any:
    """Visits every element of a matrix, and adds it to the total of its column."""
    return _ND_LOOP(x.shape, lambda row, column, total: total.at[column].add(x[row, column]), _zero_row(x))


def _scan(x: Any, **params: Any) -> Any:
    return lax.scan(lambda total, row: (total + row, total + row), _zero_row(x), x, **params)


def _torch_total(torch: Any, x: Any) -> Any:
    return sum(x, x.new_zeros(x.shape[1:]))


def _torch_scan(torch: Any, x: Any, reverse: bool = False, **_: Any) -> Any:
    totals = torch.stack(list(accumulate(x.flip(0) if reverse else x)))
    return totals[-1], totals.flip(0) if reverse else totals


def _running_totals(x: Array, case: Case) -> Array:
    """A loop's body asks for each total in its own dtype, and a narrow one then loses much by right."""
    is_differentiated = case.transform not in (NO_TRANSFORM, "vmap")  # A rounded truth has no slopes.
    if is_differentiated or not (case.dtype.is_inexact and case.dtype.real.bits < 32):
        return np.cumsum(x, 0)
    return np.stack(list(accumulate(x, lambda total, row: case.dtype.round(total + row))))


def _total(x: Array, case: Case) -> Truth:
    truth = folds.total(folds.along(0), x)
    return replace(truth, value=_running_totals(x, case)[-1]) if len(x) else truth


def _scan_truth(x: Array, case: Case, reverse: bool = False, **_: Any) -> tuple[Truth, Truth]:
    order = slice(None, None, -1 if reverse else 1)
    totals = _running_totals(x[order], case)[order]
    return _total(x[order], case), replace(folds.total(folds.running(0, reverse), x), value=totals)


def _custom_root(x: Any) -> Any:
    """The root of 2y - x, by the one Newton step that a line needs."""
    return lax.custom_root(
        lambda y: 2 * y - x,
        lax.full_like(x, 0),
        solve=lambda line, guess: guess - line(guess) / 2,
        tangent_solve=lambda line, y: y / line(lax.full_like(y, 1)),
    )


def _halving(name: str, function: Function, axes: tuple[int, ...]) -> Op:
    return _control(
        name,
        function,
        lambda torch, x: x.flip(axes) / 2,
        lambda x: Truth(np.flip(x, axes) / 2, scale=np.abs(np.flip(x, axes))),
        rule=Rule.COMPOSITE,
        operands=(Terms(),),
        dtypes=WIDE_FLOATS + COMPLEX,
    )


def _platform_dependent(x: Any) -> Any:
    """The default branch is wrong on purpose: no backend that opdiff runs on may take it."""
    return lax.platform_dependent(
        x, default=lambda x: x, **dict.fromkeys(("cpu", "cuda", "rocm", "tpu"), _mirror)
    )


def _sharded(x: Any) -> Any:
    """Split along the first axis over as many of the task's devices as divide it."""
    devices = jax.local_devices()
    mesh = Mesh(np.array(devices[: math.gcd(len(devices), len(x))]), ("rows",))
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec("rows")))


OPS = (
    _branching(
        "cond",
        lambda x, choice: lax.cond(choice, _mirror, lambda x: x, x),
        Operand((), DTYPES["bool"], Items()),
        lambda choice: 0 if choice else 1,
    ),
    _branching(
        "switch",
        lambda x, choice: lax.switch(choice, [partial(_mirror, axes=axes) for axes in _BRANCHES], x),
        Operand((), DTYPES["int32"], Indices(len(_BRANCHES))),
        lambda choice: min(max(choice, 0), len(_BRANCHES) - 1),
    ),
    _counted_loop("while_loop", _while_loop),
    _counted_loop("fori_loop", _fori_loop, Variant("unrolled", {"unroll": 4}, KERNEL_DTYPES)),
    _loop(
        "scan",
        _scan,
        _torch_scan,
        _scan_truth,
        Variant("reverse", {"reverse": True}, KERNEL_DTYPES),
        Variant("unrolled", {"unroll": 4}, KERNEL_DTYPES),
        Variant("reverse_unrolled", {"reverse": True, "unroll": 4}, KERNEL_DTYPES[:1]),
    ),
    _control(
        "nd_loop",
        _ND_LOOP and _nd_loop,
        _torch_total,
        _total,
        rule=Rule.SUM,
        operands=(Terms(),),
        dtypes=SUMMABLE,
        shapes=Shapes(_STEPS.quick),
        variants=(Variant(),),
    ),
    _mirroring(
        "map",
        lambda x, batch_size=None: lax.map(_mirror, x, batch_size=batch_size),
        shapes=Shapes(UNGRIDDED.quick),
        variants=(Variant(), also("batches", {"batch_size": 2})),
    ),
    _halving("custom_root", _custom_root, ()),
    _halving(
        "custom_linear_solve",
        lambda x: lax.custom_linear_solve(
            lambda y: 2 * _mirror(y), x, lambda _, b: _mirror(b) / 2, symmetric=True
        ),
        (-1,),
    ),
    _mirroring("platform_dependent", _platform_dependent, category="unmapped"),
    _mirroring("composite", lambda x: lax.composite(_mirror, "opdiff.mirror")(x), category="unmapped"),
    _identity("optimization_barrier", lax.optimization_barrier, category="unmapped"),
    _identity(
        "with_sharding_constraint",
        _sharded,
        category="unmapped",
        shapes=Shapes(("8x19",)),
        variants=(Variant(),),
    ),
    _identity("stop_gradient", lax.stop_gradient, differentiable=False),
    _identity("stage", lax.stage),
)

EXCLUDED = {
    "after_all": "joins ordering tokens, which hold no values",
    "create_token": "makes an ordering token, which holds no values",
    "dce_sink": "keeps a value from being optimised away, and returns nothing",
}
