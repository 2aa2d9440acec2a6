"""Softmax and what is built on it: log-softmax, logsumexp, cross entropy and attention.

Each truth's `scale` is |y| + sum |x dy/dx|, from the derivative written beside it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opdiff.cases import DTYPES, Array, Case, Indices, Operand, Terms
from opdiff.cases.dtypes import WIDE_FLOATS
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.judge.truth import COMPOSITE_ROUNDINGS
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import LAST_AXIS, Shapes

_ROWS = replace(LAST_AXIS, grid=())
_MAIN = ("float32", "bfloat16")


class _Softmax:
    """The softmax of the last axis. The largest entry is kept apart, so that 1 - p never cancels."""

    def __init__(self, x: Array) -> None:
        self._is_top = np.arange(x.shape[-1]) == x.argmax(-1)[..., None]
        self.top = x.max(-1, keepdims=True)
        shifted = x - self.top
        # An infinite or NaN maximum makes the whole row NaN, as jax.nn documents.
        rest = np.where(self._is_top, shifted, np.exp(shifted)).sum(-1, keepdims=True)
        self.log_total = np.log1p(rest)
        self.log = shifted - self.log_total
        self.value = np.exp(self.log)
        self._sizes = magnitudes(x)

    def _others(self, values: Array) -> Array:
        """For each entry, the sum of the other entries of its row."""
        rest = np.where(self._is_top, 0, values).sum(-1, keepdims=True)
        return np.where(self._is_top, rest, values.sum(-1, keepdims=True) - values)

    @property
    def log_sensitivity(self) -> Array:
        """d log p_i / dx_j is 1 - p_i for j = i, and -p_j for the others."""
        return magnitudes(self._others(self.value) * self._sizes + self._others(self.value * self._sizes))


def _softmax(x: Array) -> Truth:
    row = _Softmax(x)
    return Truth(row.value, scale=magnitudes(row.value) * (1 + row.log_sensitivity), terms=x.shape[-1])


def _log_softmax(x: Array) -> Truth:
    row = _Softmax(x)
    return Truth(row.log, scale=magnitudes(row.log) + row.log_sensitivity, terms=x.shape[-1])


def _logsumexp(x: Array) -> Truth:
    """dy/dx_j is p_j."""
    row = _Softmax(x)
    value = np.where(np.isinf(row.top), row.top, row.top + row.log_total)
    scale = magnitudes(value) + magnitudes(row.value * x).sum(-1, keepdims=True)
    return Truth(value, scale=scale, terms=x.shape[-1])


def _along_axis(name: str, function: Function, torch: Function, truth: Function) -> Op:
    def truth_along(x: Array, axis: int) -> Truth:
        last = truth(np.moveaxis(x, axis, -1))
        return replace(last, value=np.moveaxis(last.value, -1, axis), scale=np.moveaxis(last.scale, -1, axis))

    return Op(
        name=name,
        category="nn",
        jax=function,
        torch=torch,
        truth=truth_along,
        rule=Rule.COMPOSITE,
        operands=(Terms(),),
        dtypes=WIDE_FLOATS,
        shapes=_ROWS,
        variants=(
            Variant(params={"axis": -1}),
            Variant("first_axis", {"axis": 0}, _MAIN, Shapes(("19x33",))),
        ),
    )


def _cross_entropy(logits: Array, labels: Array, reduction: str) -> Truth:
    rows = _log_softmax(logits)
    losses, scale = (np.take_along_axis(one, labels[:, None], -1)[:, 0] for one in (-rows.value, rows.scale))
    if reduction == "mean":
        return Truth(losses.mean(), scale=scale.mean(), terms=sum(logits.shape))
    return Truth(losses, scale=scale, terms=logits.shape[-1])


def _jax_cross_entropy(logits: Any, labels: Any, reduction: str) -> Any:
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1)[:, 0]
    return losses.mean() if reduction == "mean" else losses


def _logits_and_labels(case: Case, reduction: str) -> Sequence[Operand]:
    ((examples, classes),) = case.dims
    return [
        Operand((examples, classes), case.dtype, Terms()),
        Operand((examples,), DTYPES["int32"], Indices(classes, may_stray=False)),
    ]


def _attention(query: Array, key: Array, value: Array, is_causal: bool, case: Case) -> Truth:
    """Operands are (batch, length, heads, width). dy/dlogit_s is p_s (v_s - y)."""
    key, value = (np.repeat(one, query.shape[2] // one.shape[2], axis=2) for one in (key, value))
    products = query[:, :, None] * key[:, None] / np.sqrt(query.dtype.type(query.shape[-1]))
    # From here the axes are batch, query, head and key, then width.
    products, value = np.moveaxis(products, 2, 3), np.moveaxis(value, 1, 2)[:, None]
    visible = np.tri(query.shape[1], key.shape[1], dtype=bool)[:, None] | (not is_causal)
    row = _Softmax(np.where(visible, products.sum(-1), -np.inf))
    output = (row.value[..., None] * value).sum(-2)

    logit_scale = 2 * magnitudes(products).sum(-1)
    # Large logits move by more than 1 when rounded, and then a weight that is nothing here can take over.
    drift = COMPOSITE_ROUNDINGS * case.dtype.roundoff * (logit_scale + logit_scale.max(-1, keepdims=True))
    weight = np.exp(np.minimum(row.log + drift, 0))
    # A weight that underflows errs by the least value, not in proportion to its size.
    weight_scale = row.value + case.dtype.smallest / case.dtype.roundoff
    moves = (weight * logit_scale)[..., None] * np.abs(value - output[..., None, :])
    scale = magnitudes(output) + magnitudes(weight_scale[..., None] * np.abs(value) + moves).sum(-2)
    # With no finite logit there is nothing to attend to: JAX answers NaN and PyTorch 0.
    return Truth(output, scale=scale, terms=max(key.shape[1], key.shape[-1]), undefined=row.top == -math.inf)


def _torch_attention(torch: Any, query: Any, key: Any, value: Any, is_causal: bool) -> Any:
    heads_first = [one.transpose(1, 2) for one in (query, key, value)]
    grouped = query.shape[2] != key.shape[2]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=is_causal, enable_gqa=grouped).transpose(1, 2)


def _query_key_value(case: Case, is_causal: bool) -> Sequence[Operand]:
    query, key = case.dims
    return [Operand(dims, case.dtype, Terms(degree=2)) for dims in (query, key, key)]


_SELF_ATTENTION = "2x9x2x8__2x9x2x8"

OPS = (
    _along_axis(
        "softmax", jax.nn.softmax, lambda torch, x, axis: torch.nn.functional.softmax(x, axis), _softmax
    ),
    _along_axis(
        "log_softmax",
        jax.nn.log_softmax,
        lambda torch, x, axis: torch.nn.functional.log_softmax(x, axis),
        _log_softmax,
    ),
    _along_axis(
        "logsumexp",
        lambda x, axis: jax.nn.logsumexp(x, axis, keepdims=True),
        lambda torch, x, axis: torch.logsumexp(x, axis, keepdim=True),
        _logsumexp,
    ),
    Op(
        name="cross_entropy",
        category="nn",
        jax=_jax_cross_entropy,
        torch=lambda torch, logits, labels, reduction: torch.nn.functional.cross_entropy(
            logits, labels.long(), reduction=reduction
        ),
        truth=_cross_entropy,
        rule=Rule.COMPOSITE,
        operands=_logits_and_labels,
        dtypes=WIDE_FLOATS,
        shapes=Shapes(("33x7",), ("3x4099", "1x1")),
        variants=(Variant(params={"reduction": "none"}), Variant("mean", {"reduction": "mean"}, _MAIN)),
    ),
    Op(
        name="attention",
        category="nn",
        jax=jax.nn.dot_product_attention,
        torch=_torch_attention,
        truth=_attention,
        rule=Rule.COMPOSITE,
        operands=_query_key_value,
        dtypes=WIDE_FLOATS,
        shapes=Shapes(
            (_SELF_ATTENTION,), ("1x1x1x1__1x1x1x1", "1x3x1x16__1x4099x1x16", "1x33x2x64__1x67x2x64")
        ),
        variants=(
            Variant(params={"is_causal": False}),
            Variant(
                "causal", {"is_causal": True}, None, Shapes((_SELF_ATTENTION,), ("1x5x2x8__1x19x2x8",)), True
            ),
            Variant("grouped", {"is_causal": False}, _MAIN, Shapes(("2x5x6x8__2x7x2x8",))),
            Variant(
                "precision_highest",
                {"is_causal": False},
                ("float32",),
                Shapes((_SELF_ATTENTION,)),
                quick=True,
                jax_config={"jax_default_matmul_precision": "highest"},
            ),
        ),
    ),
)
