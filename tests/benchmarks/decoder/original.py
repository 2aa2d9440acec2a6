"""The decoder in PyTorch."""

import numpy as np
import torch
from seeded import EPSILON, HEAD_DIM, HEADS, KV_HEADS, LAYERS, THETA, TOKENS, weights
from torch.nn import functional


def norm(x, scale):
    y = x.float()
    return scale * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + EPSILON)).to(x.dtype)


def heads(x):
    return x.view(len(x), -1, HEAD_DIM).transpose(0, 1)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def attention(w, name, x, cos, sin):
    q, k, v = (heads(functional.linear(x, w[f"{name}.{part}"])) for part in ("query", "key", "value"))
    k, v = (one.repeat_interleave(HEADS // KV_HEADS, 0) for one in (rotate(k, cos, sin), v))
    scores = rotate(q, cos, sin) @ k.transpose(1, 2) / HEAD_DIM**0.5
    scores = scores.masked_fill(torch.ones(len(x), len(x), dtype=torch.bool).triu(1), -torch.inf)
    shares = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
    return functional.linear((shares @ v).transpose(0, 1).reshape(len(x), -1), w[f"{name}.out"])


def mlp(w, name, x):
    gate, up = (functional.linear(x, w[f"{name}.{part}"]) for part in ("gate", "up"))
    return functional.linear(functional.silu(gate) * up, w[f"{name}.down"])


def logits(w, tokens):
    x = functional.embedding(tokens, w["embedding"])
    frequencies = THETA ** -(torch.arange(0, HEAD_DIM, 2, dtype=torch.float32) / HEAD_DIM)
    angles = torch.outer(torch.arange(len(tokens), dtype=torch.float32), frequencies).repeat(1, 2)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    for name in (f"layers.{at}" for at in range(LAYERS)):
        x = x + attention(w, name, norm(x, w[f"{name}.attention_norm"]), cos, sin)
        x = x + mlp(w, name, norm(x, w[f"{name}.mlp_norm"]))
    return functional.linear(norm(x, w["norm"]), w["head"])


def make():
    state = {name: torch.from_numpy(one.view(np.int16)).view(torch.bfloat16) for name, one in weights()}
    return logits, (state, torch.from_numpy(TOKENS))
