"""Fused attention in float64, written out. A GPU's kernels have no such form, and the CPU's is under test."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def is_attention(aten: str) -> bool:
    return aten.startswith("_scaled_dot_product_") and "math" not in aten


def attention_results(aten: str, given: Mapping[str, Any]) -> list[Any]:
    """Its first results: the output or, in a backward pass, the gradients of the query, key and value."""
    query, key, value = (given[name].detach() for name in ("query", "key", "value"))
    groups, scale = query.shape[-3] // key.shape[-3], given.get("scale") or query.shape[-1] ** -0.5
    key, value = (one.repeat_interleave(groups, -3) for one in (key, value))
    scores = query @ key.mT * scale
    if (bias := given.get("attn_mask", given.get("attn_bias"))) is not None:
        scores = scores + bias
    if given.get("is_causal"):
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    # A row that sees nothing gives zeros, as the kernels have it.
    weights = scores.softmax(-1).masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)
    if "backward" not in aten:
        return [weights @ value]
    cotangent = given["grad_out" if "grad_out" in given else "grad_out_"]
    pulled = cotangent @ value.mT
    by_scores = weights * (pulled - (pulled * weights).sum(-1, keepdim=True))
    shared = by_scores.mT @ query * scale, weights.mT @ cotangent
    return [by_scores @ key * scale, *(one.unflatten(-3, (-1, groups)).sum(-3) for one in shared)]


@contextmanager
def unfused_attention() -> Iterator[None]:
    """Attention runs as plain ops, one of which has its scale as the user wrote it."""
    attention = torch.nn.functional.scaled_dot_product_attention

    # The math kernel would multiply by the scale's root twice, and a remedy would name that.
    def scaled_once(query: Any, *others: Any, scale: float | None = None, **options: Any) -> Any:
        return attention(
            query * (query.shape[-1] ** -0.5 if scale is None else scale), *others, scale=1, **options
        )

    with (
        sdpa_kernel(SDPBackend.MATH),
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", scaled_once),
    ):
        yield
