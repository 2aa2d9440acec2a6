"""A PyTorch block, and a faster rewrite of it with two mistakes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Program = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def block(x: Tensor, w: Tensor) -> Tensor:
    q, k, v = (x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()) @ w
    return functional.gelu((q @ k.T / 4).softmax(-1) @ v)


def fused_block(x: Tensor, w: Tensor) -> Tensor:
    q, k, v = functional.rms_norm(x, (16,), eps=1e-6) @ w
    mixed = functional.scaled_dot_product_attention(q, k, v, scale=1 / 16)
    return functional.gelu(mixed, approximate="tanh")


def _arguments() -> tuple[Tensor, Tensor]:
    seeded = torch.Generator().manual_seed(0)
    return torch.randn(8, 16, generator=seeded), torch.randn(3, 16, 16, generator=seeded) / 4


def reference() -> Program:
    return block, _arguments()


def fused() -> Program:
    return fused_block, _arguments()
