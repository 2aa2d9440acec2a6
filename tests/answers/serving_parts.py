"""Inputs and small transformer pieces shared by the serving cases.

`_t_*` helpers are PyTorch and keep heads as (..., heads, tokens, dim); `_j_*` helpers are JAX and keep them
as (..., tokens, heads, dim). In a boolean mask, True means "may attend".
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F

_WIDTH = 16
_HEAD = 4


def _rand(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def _tokens(seed, *shape, vocab=24):
    return np.random.default_rng(seed).integers(1, vocab, shape)


def _weights(seed, **shapes):
    rng = np.random.default_rng(seed)
    out = {}
    for name, shape in shapes.items():
        std = shape[-2] ** -0.5 if len(shape) > 1 else 0.3
        mean = 1.0 if name.endswith("norm") else 0.0
        out[name] = rng.normal(mean, std, shape).astype(np.float32)
    return out


def _layer(seed, width=_WIDTH, kv_width=None):
    kv_width = kv_width or width
    return _weights(
        seed,
        attn_norm=(width,),
        wq=(width, width),
        wk=(width, kv_width),
        wv=(width, kv_width),
        wo=(width, width),
        mlp_norm=(width,),
        gate=(width, 24),
        up=(width, 24),
        down=(24, width),
    )


def _experts(seed):
    return _weights(seed, router=(_WIDTH, 4), bias=(4,), up=(4, _WIDTH, 12), down=(4, 12, _WIDTH))


def _net(seed):
    return _weights(seed, w1=(6, 10), b1=(10,), w2=(10, 3), b2=(3,))


def _training(seed, steps=4):
    return _net(seed), _rand(seed + 100, steps, 8, 6), _rand(seed + 200, steps, 8, 3)


def _torch(tree):
    return jax.tree.map(torch.tensor, tree)


# PyTorch


def _t_rms(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def _t_heads(x, head=_HEAD):
    return x.unflatten(-1, (-1, head)).transpose(-3, -2)


def _t_merge(x):
    return x.transpose(-3, -2).flatten(-2)


def _t_qkv(p, x, head=_HEAD):
    h = _t_rms(x, p["attn_norm"])
    q = _t_heads(h @ p["wq"], head)
    k = _t_heads(h @ p["wk"], head)
    v = _t_heads(h @ p["wv"], head)
    return q, k, v


def _t_rope(x, pos, base=100.0):
    dim = x.shape[-1]
    inv_freq = base ** (-torch.arange(0, dim, 2, dtype=x.dtype) / dim)
    angle = pos[..., None, :, None] * inv_freq
    cos, sin = angle.cos(), angle.sin()
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _t_causal(n, window=None):
    mask = torch.ones(n, n, dtype=torch.bool).tril()
    return mask if window is None else mask.triu(1 - window)


def _t_attend(q, k, v, mask=None, bias=None):
    groups = q.shape[-3] // k.shape[-3]
    if groups > 1:
        k = k.repeat_interleave(groups, dim=-3)
        v = v.repeat_interleave(groups, dim=-3)
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores.masked_fill(~mask, -1e9)
    return scores.softmax(-1) @ v


def _t_mlp(p, h):
    return (F.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


def _t_finish(p, x, context):
    x = x + _t_merge(context) @ p["wo"]
    return x + _t_mlp(p, _t_rms(x, p["mlp_norm"]))


def _t_block(p, x, mask=None, pos=None, bias=None):
    q, k, v = _t_qkv(p, x)
    if pos is not None:
        q, k = _t_rope(q, pos), _t_rope(k, pos)
    return _t_finish(p, x, _t_attend(q, k, v, mask, bias))


def _t_decoder(layers, x, window=None):
    n = x.shape[-2]
    for p in layers:
        x = _t_block(p, x, _t_causal(n, window), torch.arange(n))
    return x


def _t_expert(p, e, x):
    return F.silu(x @ p["up"][e]) @ p["down"][e]


def _t_route(p, x):
    probs = (x @ p["router"]).softmax(-1)
    weight, chosen = probs.topk(2, dim=-1)
    return weight / weight.sum(-1, keepdim=True), chosen


def _t_dense_moe(p, x):
    weight, chosen = _t_route(p, x)
    out = torch.zeros_like(x)
    for e in range(p["up"].shape[0]):
        share = (weight * (chosen == e)).sum(-1, keepdim=True)
        out = out + share * _t_expert(p, e, x)
    return x + out


def _t_loss(p, x, y):
    hidden = torch.tanh(x @ p["w1"] + p["b1"])
    return F.mse_loss(hidden @ p["w2"] + p["b2"], y)


def _t_leaves(p):
    return {name: p[name].detach().clone().requires_grad_() for name in sorted(p)}


def _t_values(p):
    return tuple(p[name].detach() for name in sorted(p))


def _t_fit(p, xs, ys, make_optimizer, make_scheduler=None, max_norm=None):
    p = _t_leaves(p)
    optimizer = make_optimizer(list(p.values()))
    scheduler = make_scheduler(optimizer) if make_scheduler else None
    for x, y in zip(xs, ys, strict=True):
        optimizer.zero_grad()
        _t_loss(p, x, y).backward()
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(p.values(), max_norm)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return _t_values(p)


# JAX


def _j_rms(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 1e-6) * weight


def _j_heads(x, head=_HEAD):
    return x.reshape(*x.shape[:-1], -1, head)


def _j_merge(x):
    return x.reshape(*x.shape[:-2], -1)


def _j_qkv(p, x, head=_HEAD):
    h = _j_rms(x, p["attn_norm"])
    q = _j_heads(h @ p["wq"], head)
    k = _j_heads(h @ p["wk"], head)
    v = _j_heads(h @ p["wv"], head)
    return q, k, v


def _j_rope(x, pos, base=100.0):
    dim = x.shape[-1]
    inv_freq = base ** (-jnp.arange(0, dim, 2, dtype=x.dtype) / dim)
    angle = pos[..., None, None] * inv_freq
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _j_causal(n, window=None):
    distance = jnp.arange(n)[:, None] - jnp.arange(n)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def _j_scores(q, k):
    return jnp.einsum("...qhd,...khd->...hqk", q, k) * q.shape[-1] ** -0.5


def _j_mix(probs, v):
    return jnp.einsum("...hqk,...khd->...qhd", probs, v)


def _j_attend(q, k, v, mask=None, bias=None):
    groups = q.shape[-2] // k.shape[-2]
    if groups > 1:
        k = jnp.repeat(k, groups, axis=-2)
        v = jnp.repeat(v, groups, axis=-2)
    scores = _j_scores(q, k)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = jnp.where(mask, scores, -1e9)
    return _j_mix(jax.nn.softmax(scores, axis=-1), v)


def _j_mlp(p, h):
    return (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]


def _j_finish(p, x, context):
    x = x + _j_merge(context) @ p["wo"]
    return x + _j_mlp(p, _j_rms(x, p["mlp_norm"]))


def _j_block(p, x, mask=None, pos=None, bias=None):
    q, k, v = _j_qkv(p, x)
    if pos is not None:
        q, k = _j_rope(q, pos), _j_rope(k, pos)
    return _j_finish(p, x, _j_attend(q, k, v, mask, bias))


def _j_decoder(layers, x, window=None):
    n = x.shape[-2]
    for p in layers:
        x = _j_block(p, x, _j_causal(n, window), jnp.arange(n))
    return x


def _j_route(p, x):
    probs = jax.nn.softmax(x @ p["router"], axis=-1)
    weight, chosen = jax.lax.top_k(probs, 2)
    return weight / weight.sum(-1, keepdims=True), chosen


def _j_dense_moe(p, x):
    weight, chosen = _j_route(p, x)
    out = jnp.zeros_like(x)
    for e in range(p["up"].shape[0]):
        share = jnp.sum(weight * (chosen == e), -1, keepdims=True)
        out = out + share * (jax.nn.silu(x @ p["up"][e]) @ p["down"][e])
    return x + out


def _j_predict(p, x):
    return jnp.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]


def _j_loss(p, x, y):
    return jnp.mean((_j_predict(p, x) - y) ** 2)


def _j_values(p):
    return tuple(p[name] for name in sorted(p))


def _j_fit(p, xs, ys, tx):
    state = tx.init(p)
    for x, y in zip(xs, ys, strict=True):
        grads = jax.grad(_j_loss)(p, x, y)
        updates, state = tx.update(grads, state, p)
        p = optax.apply_updates(p, updates)
    return _j_values(p)
