"""Inputs and model pieces used by both parts_wrong.py and parts_right.py.

Helpers ending in _t are PyTorch and lay heads out as (batch, head, token, dim); those ending in _j are JAX
and use (batch, token, head, dim). Boolean masks are True where attention is allowed.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F

DIM = 16
HEAD_DIM = 8
HIDDEN = 24
VOCAB = 20
EXPERTS = 4


# Inputs


def _normal(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def _dense(rng, *shape):
    return _normal(rng, *shape, scale=shape[-2] ** -0.5)


def _tokens(rng, *shape):
    """Token ids; 0 is kept for padding."""
    return rng.integers(1, VOCAB, shape)


def _tensors(arrays):
    return tuple(torch.tensor(a) for a in arrays)


def _attn_weights(rng, heads=2, kv_heads=None):
    wide, narrow = heads * HEAD_DIM, (kv_heads or heads) * HEAD_DIM
    return _dense(rng, DIM, wide), _dense(rng, DIM, narrow), _dense(rng, DIM, narrow), _dense(rng, wide, DIM)


def _block_weights(rng, layers=1):
    """Six matrices for each layer, flat: wq, wk, wv, wo, w_in, w_out."""
    weights = []
    for _ in range(layers):
        weights += [*_attn_weights(rng), _dense(rng, DIM, HIDDEN), _dense(rng, HIDDEN, DIM)]
    return weights


def _layers(weights):
    return [weights[i : i + 6] for i in range(0, len(weights), 6)]


def _moe_inputs(seed):
    """Eight tokens, the router, and the experts' stacked input and output matrices."""
    rng = np.random.default_rng(seed)
    x, router = _normal(rng, 8, DIM), _dense(rng, DIM, EXPERTS)
    return x, router, _dense(rng, EXPERTS, DIM, HIDDEN), _dense(rng, EXPERTS, HIDDEN, DIM)


def _regression_inputs(seed, steps=4):
    """A batch of inputs and targets for each step, then the parameters of a small network."""
    rng = np.random.default_rng(seed)
    xs, ys = _normal(rng, steps, 8, 6), _normal(rng, steps, 8, 3)
    return xs, ys, _dense(rng, 6, 10), _normal(rng, 10, scale=0.3), _dense(rng, 10, 3)


def _padded(rng, lengths, side):
    ids = np.zeros((len(lengths), max(lengths)), dtype=np.int64)
    for row, n in zip(ids, lengths, strict=True):
        start = len(row) - n if side == "left" else 0
        row[start : start + n] = _tokens(rng, n)
    return ids


# PyTorch


def _rms_t(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def _heads_t(x):
    return x.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)


def _merge_t(x):
    return x.transpose(1, 2).flatten(2)


def _qkv_t(x, wq, wk, wv):
    return _heads_t(x @ wq), _heads_t(x @ wk), _heads_t(x @ wv)


def _rotate_t(x, angles):
    x1, x2 = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1)


def _rope_t(x, positions, base=100.0):
    dim = x.shape[-1]
    inv_freq = base ** (-torch.arange(0, dim, 2, dtype=x.dtype) / dim)
    return _rotate_t(x, positions[..., None, :, None] * inv_freq)


def _causal_t(n):
    return torch.ones(n, n, dtype=torch.bool).tril()


def _attend_t(q, k, v, mask=None, bias=None):
    groups = q.shape[1] // k.shape[1]
    if groups > 1:
        k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores.masked_fill(~mask, -1e9)
    return _merge_t(scores.softmax(-1) @ v)


def _attention_t(x, weights, mask=None, positions=None):
    wq, wk, wv, wo = weights
    q, k, v = _qkv_t(x, wq, wk, wv)
    if positions is not None:
        q, k = _rope_t(q, positions), _rope_t(k, positions)
    return _attend_t(q, k, v, mask) @ wo


def _mlp_t(x, w_in, w_out):
    return F.silu(x @ w_in) @ w_out


def _block_t(x, weights, mask=None, positions=None):
    x = x + _attention_t(_rms_t(x), weights[:4], mask, positions)
    return x + _mlp_t(_rms_t(x), *weights[4:])


def _decoder_t(x, *weights):
    """A whole causal pass with rotary positions."""
    n = x.shape[1]
    for layer in _layers(weights):
        x = _block_t(x, layer, _causal_t(n), torch.arange(n))
    return x


def _dense_moe_t(x, router, w_in, w_out):
    """Top-2 mixture with normalised gates, running every expert on every token."""
    probs = (x @ router).softmax(-1)
    top, chosen = probs.topk(2, dim=-1)
    gates = torch.zeros_like(probs).scatter(1, chosen, top / top.sum(-1, keepdim=True))
    out = torch.zeros_like(x)
    for e in range(EXPERTS):
        out = out + gates[:, e, None] * _mlp_t(x, w_in[e], w_out[e])
    return out


def _loss_t(params, x, y):
    w1, b1, w2 = params
    return F.mse_loss(torch.tanh(x @ w1 + b1) @ w2, y)


def _trainable_t(params):
    return [p.detach().clone().requires_grad_() for p in params]


def _fit_t(make_optimizer, xs, ys, params, max_norm=None):
    params = _trainable_t(params)
    optimizer = make_optimizer(params)
    for x, y in zip(xs, ys, strict=True):
        optimizer.zero_grad()
        _loss_t(params, x, y).backward()
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, max_norm)
        optimizer.step()
    return tuple(p.detach() for p in params)


# JAX


def _rms_j(x):
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + 1e-6)


def _heads_j(x):
    return x.reshape(*x.shape[:-1], -1, HEAD_DIM)


def _merge_j(x):
    return x.reshape(*x.shape[:-2], -1)


def _qkv_j(x, wq, wk, wv):
    return _heads_j(jnp.dot(x, wq)), _heads_j(jnp.dot(x, wk)), _heads_j(jnp.dot(x, wv))


def _rotate_j(x, angles):
    x1, x2 = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([x1 * cos - x2 * sin, x2 * cos + x1 * sin], axis=-1)


def _rope_j(x, positions, base=100.0):
    dim = x.shape[-1]
    timescale = base ** (jnp.arange(0, dim, 2, dtype=x.dtype) / dim)
    return _rotate_j(x, positions[..., None, None] / timescale)


def _causal_j(n):
    return jnp.tril(jnp.ones((n, n), dtype=bool))


def _attend_j(q, k, v, mask=None, bias=None):
    groups = q.shape[2] // k.shape[2]
    if groups > 1:
        k, v = jnp.repeat(k, groups, axis=2), jnp.repeat(v, groups, axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = jnp.where(mask, scores, -1e9)
    return _merge_j(jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v))


def _attention_j(x, weights, mask=None, positions=None):
    wq, wk, wv, wo = weights
    q, k, v = _qkv_j(x, wq, wk, wv)
    if positions is not None:
        q, k = _rope_j(q, positions), _rope_j(k, positions)
    return _attend_j(q, k, v, mask) @ wo


def _mlp_j(x, w_in, w_out):
    return jax.nn.silu(jnp.dot(x, w_in)) @ w_out


def _block_j(x, weights, mask=None, positions=None):
    x = x + _attention_j(_rms_j(x), weights[:4], mask, positions)
    return x + _mlp_j(_rms_j(x), *weights[4:])


def _decoder_j(x, *weights):
    """A whole causal pass with rotary positions."""
    n = x.shape[1]
    for layer in _layers(weights):
        x = _block_j(x, layer, _causal_j(n), jnp.arange(n))
    return x


def _dense_moe_j(x, router, w_in, w_out):
    """Top-2 mixture with normalised gates, running every expert on every token."""
    top, chosen = jax.lax.top_k(jax.nn.softmax(jnp.dot(x, router)), 2)
    top = top / top.sum(-1, keepdims=True)
    out = jnp.zeros_like(x)
    for e in range(EXPERTS):
        gate = jnp.where(chosen == e, top, 0.0).sum(-1, keepdims=True)
        out = out + gate * _mlp_j(x, w_in[e], w_out[e])
    return out


def _loss_j(params, x, y):
    w1, b1, w2 = params
    return jnp.mean(jnp.square(jnp.tanh(jnp.dot(x, w1) + b1) @ w2 - y))


def _fit_j(tx, xs, ys, params):
    state = tx.init(params)
    for x, y in zip(xs, ys, strict=True):
        grads = jax.grad(_loss_j)(params, x, y)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params
