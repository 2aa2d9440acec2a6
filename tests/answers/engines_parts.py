"""Data makers and plain building blocks shared by the engine cases."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F


def arrays(seed, *shapes, scale=1.0):
    """Seeded float32 normal arrays, one for each shape."""
    rng = np.random.default_rng(seed)
    return tuple((scale * rng.standard_normal(shape)).astype(np.float32) for shape in shapes)


def as_torch(args):
    return tuple(torch.from_numpy(a.copy()) for a in args)


def tensors(seed, *shapes, scale=1.0):
    return as_torch(arrays(seed, *shapes, scale=scale))


def split_heads(x, heads):
    """(batch, time, width) to (batch, heads, time, head width), in either framework."""
    batch, time, width = x.shape
    return x.reshape(batch, time, heads, width // heads).swapaxes(1, 2)


def merge_heads(x):
    batch, heads, time, dim = x.shape
    return x.swapaxes(1, 2).reshape(batch, time, heads * dim)


def causal(n):
    return torch.ones(n, n, dtype=torch.bool).tril()


def attend(q, k, v, keep=None):
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    if keep is not None:
        scores = scores.masked_fill(~keep, torch.finfo(scores.dtype).min)
    return scores.softmax(dim=-1) @ v


def causal_attention(q, k, v):
    return attend(q, k, v, causal(q.shape[-2]))


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


def rope(x, positions, base=10000.0):
    dim = x.shape[-1]
    inv_freq = 1.0 / base ** (torch.arange(0, dim, 2).float() / dim)
    angles = positions.float()[..., None] * inv_freq
    angles = torch.cat([angles, angles], dim=-1)
    return x * angles.cos() + rotate_half(x) * angles.sin()


def rope_attention(q, k, v):
    positions = torch.arange(q.shape[-2])
    return causal_attention(rope(q, positions), rope(k, positions), v)


def dense_moe(x, router, w_in, w_out, top_k=2):
    """Run every expert on every token and mix with renormalised top-k gates."""
    probs = (x @ router).softmax(dim=-1)
    weights, chosen = probs.topk(top_k, dim=-1)
    weights = weights / weights.sum(dim=-1, keepdim=True)
    gates = torch.zeros_like(probs).scatter(1, chosen, weights)
    hidden = F.silu(torch.einsum("td,edh->teh", x, w_in))
    outputs = torch.einsum("teh,ehd->ted", hidden, w_out)
    return (gates[..., None] * outputs).sum(dim=1)


def run_torch_optimizer(make, param, grads):
    param = torch.nn.Parameter(param.clone())
    optimizer = make([param])
    for grad in grads:
        param.grad = grad.clone()
        optimizer.step()
    return param.detach()


def jattend(q, k, v, keep=None):
    scores = q @ jnp.swapaxes(k, -1, -2) / math.sqrt(q.shape[-1])
    if keep is not None:
        scores = jnp.where(keep, scores, jnp.finfo(scores.dtype).min)
    return jax.nn.softmax(scores, axis=-1) @ v


def jcausal_attention(q, k, v):
    n = q.shape[-2]
    return jattend(q, k, v, jnp.tril(jnp.ones((n, n), bool)))


def jrope(x, positions, base=10000.0):
    dim = x.shape[-1]
    angles = positions[..., None] / base ** (jnp.arange(0, dim, 2) / dim)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def run_optax(tx, params, grads):
    state = tx.init(params)
    for grad in grads:
        updates, state = tx.update(grad, state, params)
        params = optax.apply_updates(params, updates)
    return params
