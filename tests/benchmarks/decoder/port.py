"""The decoder in plain JAX."""

import jax
import jax.numpy as jnp
from seeded import EPSILON, HEAD_DIM, HEADS, KV_HEADS, LAYERS, THETA, TOKENS, weights


def norm(x, scale):
    y = x.astype(jnp.float32)
    return scale * (y * jax.lax.rsqrt(jnp.mean(y**2, axis=-1, keepdims=True) + EPSILON)).astype(x.dtype)


def heads(x):
    return x.reshape(len(x), -1, HEAD_DIM).swapaxes(0, 1)


def rotate(x, cos, sin):
    first, second = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-second, first], axis=-1) * sin


def attention(w, name, x, cos, sin):
    q, k, v = (heads(x @ w[f"{name}.{part}"].T) for part in ("query", "key", "value"))
    k, v = (jnp.repeat(one, HEADS // KV_HEADS, axis=0) for one in (rotate(k, cos, sin), v))
    scores = jnp.einsum("hqd,hkd->hqk", rotate(q, cos, sin), k) / HEAD_DIM**0.5
    scores = jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf)
    shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype)
    return jnp.einsum("hqk,hkd->qhd", shares, v).reshape(len(x), -1) @ w[f"{name}.out"].T


def mlp(w, name, x):
    return (jax.nn.silu(x @ w[f"{name}.gate"].T) * (x @ w[f"{name}.up"].T)) @ w[f"{name}.down"].T


def logits(w, tokens):
    x = w["embedding"][tokens]
    frequencies = THETA ** -(jnp.arange(0, HEAD_DIM, 2, dtype=jnp.float32) / HEAD_DIM)
    angles = jnp.tile(jnp.outer(jnp.arange(len(tokens), dtype=jnp.float32), frequencies), 2)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    for name in (f"layers.{at}" for at in range(LAYERS)):
        x = x + attention(w, name, norm(x, w[f"{name}.attention_norm"]), cos, sin)
        x = x + mlp(w, name, norm(x, w[f"{name}.mlp_norm"]))
    return norm(x, w["norm"]) @ w["head"].T


def make():
    return logits, (dict(weights()), TOKENS)
