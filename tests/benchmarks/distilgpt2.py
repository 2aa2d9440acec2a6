"""A plain JAX forward pass over the weights of distilbert/distilgpt2, whose file DISTILGPT2 names.

Run as a script with a function's name, it is the yardstick: one `jax.jit` call and no opdiff.
"""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

LAYERS, HEADS = 6, 12
TOKENS = np.int32([464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13, 632, 373, 257, 4950, 1110, 287])


def _tensor(name):
    # Opened for each, because every page that was read stays in memory until the file is closed.
    with safe_open(os.environ["DISTILGPT2"], "numpy") as file:
        return file.get_tensor(name)


def weights(dtype):
    with safe_open(os.environ["DISTILGPT2"], "numpy") as file:
        names = [name for name in file.keys() if not name.endswith(".attn.bias")]  # noqa: SIM118
    # The embedding comes first, while there is room for it in both dtypes.
    return {
        name.removeprefix("transformer."): _tensor(name).astype(dtype, copy=False) for name in names[::-1]
    }


def norm(w, name, x):
    mean = x.mean(-1, keepdims=True)
    variance = jnp.square(x - mean).mean(-1, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def dense(w, name, x):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def attention(mixed):
    count = len(mixed)
    q, k, v = (one.reshape(count, HEADS, -1).transpose(1, 0, 2) for one in jnp.split(mixed, 3, -1))
    scores = q @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5
    scores = jnp.where(jnp.tril(jnp.ones((count, count), bool)), scores, -1e4)
    return (jax.nn.softmax(scores) @ v).transpose(1, 0, 2).reshape(count, -1)


def logits(w, tokens):
    x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}" for number in range(LAYERS)):
        mixed = dense(w, f"{layer}.attn.c_attn", norm(w, f"{layer}.ln_1", x))
        x = x + dense(w, f"{layer}.attn.c_proj", attention(mixed))
        hidden = dense(w, f"{layer}.mlp.c_fc", norm(w, f"{layer}.ln_2", x))
        x = x + dense(w, f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return norm(w, "ln_f", x) @ w["wte.weight"].T


def loss(w, tokens):
    return -jax.nn.log_softmax(logits(w, tokens))[jnp.arange(len(tokens) - 1), tokens[1:]].mean()


def float32():
    return logits, (weights(np.float32), TOKENS)


def bfloat16():
    return logits, (weights(jnp.bfloat16), TOKENS)


def long_prompt():
    return logits, (weights(np.float32), np.resize(TOKENS, 128))


def gradient():
    return jax.grad(loss), (weights(np.float32), TOKENS)


if __name__ == "__main__":
    function, arguments = globals()[sys.argv[1]]()
    jax.block_until_ready(jax.jit(function)(*arguments))
    print(sum(one.nbytes for one in arguments[0].values()))
