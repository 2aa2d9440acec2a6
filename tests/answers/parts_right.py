"""Subjects that compute the same mathematics as their references and differ only by rounding."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F

from tests.answers.parts_shared import (
    DIM,
    EXPERTS,
    HEAD_DIM,
    VOCAB,
    _attend_j,
    _attend_t,
    _attention_j,
    _attention_t,
    _attn_weights,
    _block_j,
    _block_t,
    _block_weights,
    _causal_j,
    _causal_t,
    _decoder_j,
    _decoder_t,
    _dense_moe_t,
    _fit_j,
    _fit_t,
    _layers,
    _loss_t,
    _merge_t,
    _mlp_j,
    _mlp_t,
    _moe_inputs,
    _normal,
    _padded,
    _qkv_j,
    _qkv_t,
    _regression_inputs,
    _rms_j,
    _rms_t,
    _rope_j,
    _rope_t,
    _tensors,
    _tokens,
    _trainable_t,
)

# KV caches


def cache_static_chunks():
    """Two layers decode uneven chunks through preallocated caches, against a whole pass."""
    rng = np.random.default_rng(101)
    args = (_normal(rng, 2, 7, DIM), *_block_weights(rng, layers=2))
    capacity = 8

    def subject(x, *weights):
        layers = _layers(weights)
        cache = x.new_zeros(len(layers), 2, 2, 2, capacity, HEAD_DIM)
        outs = []
        for positions in torch.arange(7).split([4, 2, 1]):
            h = x[:, positions]
            mask = torch.arange(capacity) <= positions[:, None]
            for i, (wq, wk, wv, wo, w_in, w_out) in enumerate(layers):
                keys, values = cache[i, 0], cache[i, 1]
                q, k, v = _qkv_t(_rms_t(h), wq, wk, wv)
                keys.index_copy_(2, positions, _rope_t(k, positions))
                values.index_copy_(2, positions, v)
                out = F.scaled_dot_product_attention(_rope_t(q, positions), keys, values, attn_mask=mask)
                h = h + _merge_t(out) @ wo
                h = h + _mlp_t(_rms_t(h), w_in, w_out)
            outs.append(h)
        return torch.cat(outs, dim=1)

    return (subject, _tensors(args)), (_decoder_t, _tensors(args))


def cache_rolling_window_scan():
    """A scan decodes through a rolling window cache, against a whole pass with a banded mask."""
    rng = np.random.default_rng(102)
    args = (_normal(rng, 2, 7, DIM), *_attn_weights(rng, heads=4, kv_heads=2))
    window = 3

    def subject(x, wq, wk, wv, wo):
        def step(cache, inputs):
            token, t = inputs
            q, k, v = _qkv_j(token[:, None], wq, wk, wv)
            keys = jnp.concatenate([cache[0][:, 1:], _rope_j(k, t[None])], axis=1)
            values = jnp.concatenate([cache[1][:, 1:], v], axis=1)
            filled = jnp.arange(window) >= window - 1 - t
            return (keys, values), _attend_j(_rope_j(q, t[None]), keys, values, filled)[:, 0] @ wo

        empty = jnp.zeros((2, window, 2, HEAD_DIM), x.dtype)
        _, out = jax.lax.scan(step, (empty, empty), (jnp.swapaxes(x, 0, 1), jnp.arange(7)))
        return jnp.swapaxes(out, 0, 1)

    def reference(x, *weights):
        return _attention_t(x, weights, _causal_t(7).triu(1 - window), torch.arange(7))

    return (subject, args), (reference, _tensors(args))


# Masks


def mask_additive_against_boolean():
    """An additive prefix-LM mask in fused attention, against a boolean one in written-out attention."""
    rng = np.random.default_rng(103)
    args = (_normal(rng, 2, 7, DIM), np.array([2, 5]), *_attn_weights(rng))

    def subject(x, prefix_len, wq, wk, wv, wo):
        n = x.shape[1]
        bias = x.new_full((n, n), torch.finfo(x.dtype).min).triu(1)
        in_prefix = torch.arange(n) < prefix_len[:, None]
        bias = bias.expand(2, 1, n, n).masked_fill(in_prefix[:, None, None, :], 0.0)
        return _merge_t(F.scaled_dot_product_attention(*_qkv_t(x, wq, wk, wv), attn_mask=bias)) @ wo

    def reference(x, prefix_len, *weights):
        segment = jnp.cumsum(jnp.arange(x.shape[1]) >= prefix_len[:, None], axis=1)
        return _attention_j(x, weights, segment[:, None, None, :] <= segment[:, None, :, None])

    return (subject, _tensors(args)), (reference, args)


# Positions


def position_rotary_adjacent_pairs():
    """Rotary embedding on adjacent pairs with permuted projections, against the split-halves form."""
    rng = np.random.default_rng(104)
    args = (_normal(rng, 2, 6, DIM), *_attn_weights(rng))

    def interleave(w):
        return w.view(DIM, -1, 2, HEAD_DIM // 2).transpose(2, 3).reshape(DIM, -1)

    def rotate(x, angles):
        even, odd = x[..., 0::2], x[..., 1::2]
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)

    def subject(x, wq, wk, wv, wo):
        inv_freq = torch.exp(-math.log(100.0) * torch.arange(0, HEAD_DIM, 2, dtype=x.dtype) / HEAD_DIM)
        angles = torch.outer(torch.arange(6, dtype=x.dtype), inv_freq)
        q, k, v = _qkv_t(x, interleave(wq), interleave(wk), wv)
        return _attend_t(rotate(q, angles), rotate(k, angles), v, _causal_t(6)) @ wo

    def reference(x, *weights):
        return _attention_t(x, weights, _causal_t(6), torch.arange(6))

    return (subject, _tensors(args)), (reference, _tensors(args))


def position_alibi_by_key_index():
    """ALiBi from the key's index alone, against the distance form, which shifts each row by a constant."""
    rng = np.random.default_rng(105)
    args = (_normal(rng, 2, 8, DIM), *_attn_weights(rng, heads=4))

    def subject(x, wq, wk, wv, wo):
        slopes = 0.25 ** jnp.arange(1, 5, dtype=x.dtype)
        bias = slopes[:, None, None] * jnp.arange(8)
        return _attend_j(*_qkv_j(x, wq, wk, wv), _causal_j(8), bias) @ wo

    def reference(x, wq, wk, wv, wo):
        slopes = torch.exp2(-2 * torch.arange(1, 5, dtype=x.dtype))
        distance = torch.arange(8)[:, None] - torch.arange(8)[None, :]
        return _attend_t(*_qkv_t(x, wq, wk, wv), distance >= 0, -slopes.view(4, 1, 1) * distance) @ wo

    return (subject, args), (reference, _tensors(args))


# Padding


def padding_left_rotary_shifted():
    """A left-padded batch whose rotary positions count the padding, which cancels, against single rows."""
    rng = np.random.default_rng(106)
    lengths = (4, 7, 5)
    args = (_padded(rng, lengths, "left"), _normal(rng, VOCAB, DIM), *_block_weights(rng, layers=2))

    def subject(ids, embed, *weights):
        mask = _causal_t(ids.shape[1]) & (ids != 0)[:, None, None, :]
        x = F.embedding(ids, embed)
        for layer in _layers(weights):
            x = _block_t(x, layer, mask, torch.arange(ids.shape[1]))
        return torch.cat([x[i, -n:] for i, n in enumerate(lengths)])

    def reference(ids, embed, *weights):
        rows = [F.embedding(ids[i : i + 1, -n:], embed) for i, n in enumerate(lengths)]
        return torch.cat([_decoder_t(row, *weights)[0] for row in rows])

    return (subject, _tensors(args)), (reference, _tensors(args))


def padding_packed_learned_positions():
    """A packed row with segment ids and restarting learned positions, against its documents one by one."""
    rng = np.random.default_rng(107)
    ids, segments = _tokens(rng, 1, 8), np.array([1, 1, 1, 2, 2, 2, 2, 0])
    params = {"embed": _normal(rng, VOCAB, DIM), "table": _normal(rng, 8, DIM), "block": _block_weights(rng)}

    def model(params, ids, positions, mask):
        x = jnp.take(params["embed"], ids, axis=0) + jnp.take(params["table"], positions, axis=0)
        return _rms_j(_block_j(x, params["block"], mask)) @ params["embed"].T

    def subject(params, ids, segments):
        mask = _causal_j(8) & jnp.equal(segments[:, None], segments[None, :])
        return model(params, ids, mask.sum(-1) - 1, mask)[:, :7]

    def reference(params, ids):
        docs = [ids[:, :3], ids[:, 3:7]]
        logits = [model(params, doc, jnp.arange(doc.shape[1]), _causal_j(doc.shape[1])) for doc in docs]
        return jnp.concatenate(logits, axis=1)

    return (subject, (params, ids, segments)), (reference, (params, ids))


# Expert routing


def routing_sorted_dispatch():
    """Tokens are sorted by expert, run in groups and added back, against the dense loop."""
    args = _moe_inputs(108)

    def subject(x, router, w_in, w_out):
        logits, chosen = (x @ router).topk(2, dim=-1)
        experts, order = chosen.flatten().sort(stable=True)
        rows = order // 2
        groups = x[rows].split(torch.bincount(experts, minlength=EXPERTS).tolist())
        y = torch.cat([_mlp_t(group, w_in[e], w_out[e]) for e, group in enumerate(groups)])
        return torch.zeros_like(x).index_add(0, rows, y * logits.softmax(-1).flatten()[order, None])

    return (subject, _tensors(args)), (_dense_moe_t, _tensors(args))


def routing_capacity_buffers():
    """Tokens are scattered into expert buffers large enough to drop none, against the dense loop."""
    args = _moe_inputs(109)
    capacity = 8

    def subject(x, router, w_in, w_out):
        logits, chosen = jax.lax.top_k(jnp.dot(x, router), 2)
        expert = chosen.reshape(-1)
        assigned = jax.nn.one_hot(expert, EXPERTS, dtype=jnp.int32)
        slot = (jnp.cumsum(assigned, axis=0) * assigned).sum(-1) - 1
        buffers = jnp.zeros((EXPERTS, capacity, DIM), x.dtype).at[expert, slot].set(jnp.repeat(x, 2, axis=0))
        y = jax.vmap(_mlp_j)(buffers, w_in, w_out)[expert, slot]
        return jnp.einsum("tk,tkd->td", jax.nn.softmax(logits), y.reshape(-1, 2, DIM))

    return (subject, args), (_dense_moe_t, _tensors(args))


# Sharding


def sharding_tensor_parallel_block():
    """A block with heads and hidden units split over two vmapped ranks, against the unsplit block."""
    rng = np.random.default_rng(110)
    args = (_normal(rng, 2, 6, DIM), *_block_weights(rng))

    def rank_block(x, weights):
        x = x + jax.lax.psum(_attention_j(_rms_j(x), weights[:4], _causal_j(6), jnp.arange(6)), "model")
        return x + jax.lax.psum(_mlp_j(_rms_j(x), *weights[4:]), "model")

    def subject(x, *weights):
        axes = (1, 1, 1, 0, 1, 0)
        shards = [jnp.stack(jnp.split(w, 2, axis=axis)) for w, axis in zip(weights, axes, strict=True)]
        return jax.vmap(rank_block, in_axes=(None, 0), axis_name="model")(x, shards)[0]

    return (subject, args), (_decoder_j, args)


# Optimisers


def optimiser_optax_adamw():
    """Optax's AdamW with no decay on the bias, against torch.optim with two parameter groups."""
    args = _regression_inputs(111)

    def subject(xs, ys, *params):
        tx = optax.adamw(0.02, b1=0.9, b2=0.95, weight_decay=0.1, mask=tuple(p.ndim > 1 for p in params))
        return _fit_j(tx, xs, ys, params)

    def adamw(params):
        w1, b1, w2 = params
        groups = [{"params": [w1, w2], "weight_decay": 0.1}, {"params": [b1], "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=0.02, betas=(0.9, 0.95))

    def reference(xs, ys, *params):
        return _fit_t(adamw, xs, ys, params)

    return (subject, args), (reference, _tensors(args))


def optimiser_nesterov_rate_in_velocity():
    """Hand-written Nesterov momentum that keeps the learning rate in the velocity, against torch.optim."""
    args = _regression_inputs(112)
    lr, momentum, decay = 0.05, 0.9, 0.01

    def subject(xs, ys, *params):
        params = _trainable_t(params)
        velocity = [torch.zeros_like(p) for p in params]
        for x, y in zip(xs, ys, strict=True):
            grads = torch.autograd.grad(_loss_t(params, x, y), params)
            with torch.no_grad():
                for p, grad, v in zip(params, grads, velocity, strict=True):
                    step = -lr * (grad + decay * p)
                    v.mul_(momentum).add_(step)
                    p += momentum * v + step
        return tuple(p.detach() for p in params)

    def reference(xs, ys, *params):
        sgd = partial(torch.optim.SGD, lr=lr, momentum=momentum, weight_decay=decay, nesterov=True)
        return _fit_t(sgd, xs, ys, params)

    return (subject, _tensors(args)), (reference, _tensors(args))
