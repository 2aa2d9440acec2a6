"""The forward pass of `distilgpt2.py` in PyTorch, on the same weights and tokens."""

import numpy as np
import torch
from distilgpt2 import HEADS, LAYERS, TOKENS, weights
from torch.nn import functional


def norm(w, name, x):
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def dense(w, name, x):
    return torch.addmm(w[f"{name}.bias"], x, w[f"{name}.weight"])


def attention(mixed):
    q, k, v = (one.view(len(mixed), HEADS, -1).transpose(0, 1) for one in mixed.chunk(3, -1))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)


def logits(w, tokens):
    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}" for number in range(LAYERS)):
        mixed = dense(w, f"{layer}.attn.c_attn", norm(w, f"{layer}.ln_1", x))
        x = x + dense(w, f"{layer}.attn.c_proj", attention(mixed))
        hidden = dense(w, f"{layer}.mlp.c_fc", norm(w, f"{layer}.ln_2", x))
        x = x + dense(w, f"{layer}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))
    return functional.linear(norm(w, "ln_f", x), w["wte.weight"])


def float32():
    state = {name: torch.from_numpy(one) for name, one in weights(np.float32).items()}
    return logits, (state, torch.from_numpy(TOKENS))
