"""Subjects with one mistake each, on the marked line, and the references they should have matched."""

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
    HIDDEN,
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
    _dense,
    _dense_moe_j,
    _dense_moe_t,
    _fit_j,
    _fit_t,
    _heads_j,
    _heads_t,
    _layers,
    _loss_j,
    _loss_t,
    _merge_j,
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
    _rotate_j,
    _rotate_t,
    _tensors,
    _tokens,
    _trainable_t,
)

# KV caches


def cache_decode_positions_restart():
    """Tokens decoded after the prompt are rotated as though the cache were empty."""
    rng = np.random.default_rng(1)
    args = (_tokens(rng, 2, 6), _normal(rng, VOCAB, DIM), *_block_weights(rng, layers=2))

    def forward(ids, embed, layers, cache):
        x = F.embedding(ids, embed)
        past, n = cache[0][0].shape[2], ids.shape[1]
        positions = torch.arange(n)  # here
        mask = _causal_t(past + n)[past:]
        for i, (wq, wk, wv, wo, w_in, w_out) in enumerate(layers):
            q, k, v = _qkv_t(_rms_t(x), wq, wk, wv)
            q, k = _rope_t(q, positions), _rope_t(k, positions)
            k, v = torch.cat([cache[i][0], k], dim=2), torch.cat([cache[i][1], v], dim=2)
            cache[i] = (k, v)
            x = x + _attend_t(q, k, v, mask) @ wo
            x = x + _mlp_t(_rms_t(x), w_in, w_out)
        return _rms_t(x) @ embed.T

    def subject(ids, embed, *weights):
        layers = _layers(weights)
        empty = embed.new_zeros(2, 2, 0, HEAD_DIM)
        cache = [(empty, empty) for _ in layers]
        logits = [forward(part, embed, layers, cache) for part in ids.split([4, 1, 1], dim=1)]
        return torch.cat(logits, dim=1)

    def reference(ids, embed, *weights):
        return _rms_t(_decoder_t(F.embedding(ids, embed), *weights)) @ embed.T

    return (subject, _tensors(args)), (reference, _tensors(args))


def cache_chunk_mask_top_left():
    """Chunked prefill uses is_causal, whose triangle starts at the first cached key instead of the chunk."""
    rng = np.random.default_rng(2)
    args = (_normal(rng, 2, 6, DIM), *_attn_weights(rng))

    def subject(x, wq, wk, wv, wo):
        k_cache, v_cache = x.new_zeros(2, 2, 8, HEAD_DIM), x.new_zeros(2, 2, 8, HEAD_DIM)
        outs = []
        for start in range(0, x.shape[1], 3):
            end = start + 3
            positions = torch.arange(start, end)
            q, k, v = _qkv_t(x[:, start:end], wq, wk, wv)
            k_cache[:, :, start:end] = _rope_t(k, positions)
            v_cache[:, :, start:end] = v
            q, k, v = _rope_t(q, positions), k_cache[:, :, :end], v_cache[:, :, :end]
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # here
            outs.append(_merge_t(out) @ wo)
        return torch.cat(outs, dim=1)

    def reference(x, *weights):
        return _attention_t(x, weights, _causal_t(6), torch.arange(6))

    return (subject, _tensors(args)), (reference, _tensors(args))


def cache_window_keeps_one_too_many():
    """A sliding cache keeps a full window of old tokens, so with the new token it is one too long."""
    rng = np.random.default_rng(3)
    args = (_normal(rng, 1, 7, DIM), *_attn_weights(rng, heads=4, kv_heads=2))
    window = 4

    class SlidingCache:
        def __init__(self):
            self.keys = self.values = None

        def update(self, k, v):
            if self.keys is not None:
                k, v = torch.cat([self.keys, k], dim=2), torch.cat([self.values, v], dim=2)
            self.keys, self.values = k[:, :, -window:], v[:, :, -window:]  # here
            return k, v

    def subject(x, wq, wk, wv, wo):
        cache, outs = SlidingCache(), []
        for t in range(x.shape[1]):
            position = torch.tensor([t])
            q, k, v = _qkv_t(x[:, t : t + 1], wq, wk, wv)
            k, v = cache.update(_rope_t(k, position), v)
            outs.append(_attend_t(_rope_t(q, position), k, v) @ wo)
        return torch.cat(outs, dim=1)

    def reference(x, *weights):
        positions = jnp.arange(x.shape[1])
        distance = positions[:, None] - positions[None, :]
        return _attention_j(x, weights, (distance >= 0) & (distance < window), positions)

    return (subject, _tensors(args)), (reference, args)


def cache_unwritten_slot_visible():
    """The mask over a preallocated cache admits the first slot that has not been written yet."""
    rng = np.random.default_rng(4)
    args = (_normal(rng, 2, 6, DIM), *_block_weights(rng))
    capacity = 8

    def subject(x, wq, wk, wv, wo, w_in, w_out):
        def step(cache, token):
            keys, values, index = cache
            h = token[:, None]
            q, k, v = _qkv_j(_rms_j(h), wq, wk, wv)
            q, k = _rope_j(q, index[None]), _rope_j(k, index[None])
            keys = jax.lax.dynamic_update_slice_in_dim(keys, k, index, axis=1)
            values = jax.lax.dynamic_update_slice_in_dim(values, v, index, axis=1)
            index = index + 1
            visible = jnp.arange(capacity) <= index  # here
            h = h + _attend_j(q, keys, values, visible) @ wo
            h = h + _mlp_j(_rms_j(h), w_in, w_out)
            return (keys, values, index), h[:, 0]

        empty = jnp.zeros((2, capacity, 2, HEAD_DIM), x.dtype)
        _, out = jax.lax.scan(step, (empty, empty, jnp.array(0)), jnp.swapaxes(x, 0, 1))
        return jnp.swapaxes(out, 0, 1)

    return (subject, args), (_decoder_j, args)


def cache_ring_slot_clamped():
    """A full ring buffer keeps overwriting its last slot instead of wrapping round to the oldest."""
    rng = np.random.default_rng(5)
    args = (_normal(rng, 2, 6, DIM), *_attn_weights(rng, heads=2, kv_heads=1))
    window = 3

    def write(cache, k, v, t):
        slot = min(t, window - 1)  # here
        return {"k": cache["k"].at[:, slot].set(k[:, 0]), "v": cache["v"].at[:, slot].set(v[:, 0])}

    def subject(x, wq, wk, wv, wo):
        empty = jnp.zeros((2, window, 1, HEAD_DIM), x.dtype)
        cache, outs = {"k": empty, "v": empty}, []
        for t in range(x.shape[1]):
            position = jnp.array([t])
            q, k, v = _qkv_j(x[:, t : t + 1], wq, wk, wv)
            cache = write(cache, _rope_j(k, position), v, t)
            filled = jnp.arange(window) <= t
            outs.append(_attend_j(_rope_j(q, position), cache["k"], cache["v"], filled) @ wo)
        return jnp.concatenate(outs, axis=1)

    def reference(x, *weights):
        return _attention_t(x, weights, _causal_t(6).triu(1 - window), torch.arange(6))

    return (subject, args), (reference, _tensors(args))


def cache_prefill_stores_unrotated_keys():
    """Prefill attends with rotated keys but hands the unrotated ones to the decoding steps."""
    rng = np.random.default_rng(6)
    args = (_normal(rng, 2, 7, DIM), *_attn_weights(rng))
    prompt = 5

    def prefill(x, wq, wk, wv, wo):
        positions = jnp.arange(x.shape[1])
        q, k, v = _qkv_j(x, wq, wk, wv)
        q_rot, k_rot = _rope_j(q, positions), _rope_j(k, positions)
        cache = jnp.stack([k, v])  # here
        return _attend_j(q_rot, k_rot, v, _causal_j(x.shape[1])) @ wo, cache

    def decode(x, cache, wq, wk, wv, wo):
        position = jnp.array([cache.shape[2]])
        q, k, v = _qkv_j(x, wq, wk, wv)
        cache = jnp.concatenate([cache, jnp.stack([_rope_j(k, position), v])], axis=2)
        return _attend_j(_rope_j(q, position), cache[0], cache[1]) @ wo, cache

    def subject(x, *weights):
        out, cache = prefill(x[:, :prompt], *weights)
        outs = [out]
        for t in range(prompt, x.shape[1]):
            out, cache = decode(x[:, t : t + 1], cache, *weights)
            outs.append(out)
        return x + jnp.concatenate(outs, axis=1)

    def reference(x, *weights):
        return x + _attention_j(x, weights, _causal_j(7), jnp.arange(7))

    return (subject, args), (reference, args)


# Masks


def mask_chunks_treated_as_window():
    """Attention meant to stay inside fixed chunks is given a sliding window of the chunk's size."""
    rng = np.random.default_rng(7)
    args = (_normal(rng, 2, 8, DIM), *_block_weights(rng))
    chunk = 4

    def make_mask(n):
        q_idx, k_idx = torch.arange(n)[:, None], torch.arange(n)[None, :]
        causal = k_idx <= q_idx
        local = (q_idx - k_idx) // chunk == 0  # here
        return causal & local

    def subject(x, *weights):
        return _block_t(x, weights, make_mask(x.shape[1]), torch.arange(x.shape[1]))

    def reference(x, *weights):
        n = x.shape[1]
        chunk_id = jnp.repeat(jnp.arange(n // chunk), chunk)
        mask = _causal_j(n) & (chunk_id[:, None] == chunk_id[None, :])
        return _block_j(x, weights, mask, jnp.arange(n))

    return (subject, _tensors(args)), (reference, args)


def mask_cast_to_float():
    """A boolean mask is cast to the model's dtype, so fused attention adds it to the scores."""
    rng = np.random.default_rng(8)
    keep = np.arange(6) < np.array([[6], [4]])
    args = (_normal(rng, 2, 6, DIM), keep, *_attn_weights(rng))

    class Attention(torch.nn.Module):
        def __init__(self, wq, wk, wv, wo):
            super().__init__()
            self.register_buffer("w_qkv", torch.cat([wq, wk, wv], dim=1))
            self.register_buffer("w_o", wo)

        def forward(self, x, keep):
            q, k, v = (_heads_t(part) for part in (x @ self.w_qkv).chunk(3, dim=-1))
            mask = keep[:, None, None, :].to(q.dtype)  # here
            out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
            return _merge_t(out) @ self.w_o

    def subject(x, keep, *weights):
        out = F.layer_norm(x + Attention(*weights)(x, keep), (DIM,))
        return out[0], out[1, :4]

    def reference(x, keep, *weights):
        out = F.layer_norm(x + _attention_t(x, weights, keep[:, None, None, :]), (DIM,))
        return out[0], out[1, :4]

    return (subject, _tensors(args)), (reference, _tensors(args))


def mask_local_and_global_layers_swapped():
    """The sliding window goes on the odd layers of a model that has it on the even ones."""
    rng = np.random.default_rng(9)
    args = (_normal(rng, 1, 7, DIM), *_block_weights(rng, layers=2))
    window = 3

    def subject(x, *weights):
        positions = torch.arange(x.shape[1])
        distance = positions[:, None] - positions[None, :]
        full = distance >= 0
        sliding = full & (distance < window)
        for i, layer in enumerate(_layers(weights)):
            mask = sliding if i % 2 else full  # here
            x = _block_t(x, layer, mask, positions)
        return _rms_t(x)

    def reference(x, *weights):
        n = x.shape[1]
        masks = {"local": _causal_t(n).triu(1 - window), "global": _causal_t(n)}
        for kind, layer in zip(["local", "global"], _layers(weights), strict=True):
            x = _block_t(x, layer, masks[kind], torch.arange(n))
        return _rms_t(x)

    return (subject, _tensors(args)), (reference, _tensors(args))


def mask_added_before_soft_cap():
    """The additive mask goes through the soft cap, which lets future tokens leak in."""
    rng = np.random.default_rng(10)
    args = (_normal(rng, 2, 6, DIM), *_attn_weights(rng))
    cap = 5.0

    def subject(x, wq, wk, wv, wo):
        q, k, v = _qkv_j(x, wq, wk, wv)
        bias = jnp.where(_causal_j(x.shape[1]), 0.0, -1e9)
        logits = jnp.einsum("bthd,bshd->bhts", q / math.sqrt(HEAD_DIM), k)
        logits = cap * jnp.tanh((logits + bias) / cap)  # here
        return _merge_j(jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits), v)) @ wo

    def reference(x, wq, wk, wv, wo):
        q, k, v = _qkv_t(x, wq, wk, wv)
        scores = q @ k.mT * HEAD_DIM**-0.5
        scores = torch.tanh(scores / cap) * cap
        scores = scores.masked_fill(~_causal_t(x.shape[1]), float("-inf"))
        return _merge_t(scores.softmax(-1) @ v) @ wo

    return (subject, args), (reference, _tensors(args))


def mask_prefix_on_query_axis():
    """A prefix-LM mask opens the prefix's rows instead of its columns, so the prefix sees the answer."""
    rng = np.random.default_rng(11)
    args = (_normal(rng, 2, 7, DIM), np.array([3, 5]), *_block_weights(rng))

    def prefix_mask(prefix_len, n):
        in_prefix = jnp.arange(n)[None, :] < prefix_len[:, None]
        mask = _causal_j(n)[None] | in_prefix[:, :, None]  # here
        return mask[:, None]

    def subject(x, prefix_len, *weights):
        n = x.shape[1]
        return _block_j(x, weights, prefix_mask(prefix_len, n), jnp.arange(n))

    def reference(x, prefix_len, *weights):
        n = x.shape[1]
        segment = jnp.cumsum(jnp.arange(n) >= prefix_len[:, None], axis=1)
        mask = segment[:, None, :] <= segment[:, :, None]
        return _block_j(x, weights, mask[:, None], jnp.arange(n))

    return (subject, args), (reference, args)


def mask_cross_attention_uses_target_padding():
    """Cross-attention hides source tokens according to the target's padding rather than the source's."""
    rng = np.random.default_rng(12)
    target_len, source_len = (6, 5), (4, 6)
    batch = {
        "target": _normal(rng, 2, 6, DIM),
        "source": _normal(rng, 2, 6, DIM),
        "target_mask": np.arange(6) < np.array(target_len)[:, None],
        "source_mask": np.arange(6) < np.array(source_len)[:, None],
    }
    args = (batch, _attn_weights(rng), _attn_weights(rng))

    def cross_attention(x, memory, weights, mask=None):
        wq, wk, wv, wo = weights
        q, k, v = _heads_j(x @ wq), _heads_j(jnp.dot(memory, wk)), _heads_j(jnp.dot(memory, wv))
        return _attend_j(q, k, v, mask) @ wo

    def subject(batch, self_weights, cross_weights):
        x = batch["target"]
        self_mask = _causal_j(6) & batch["target_mask"][:, None, None, :]
        cross_mask = jnp.expand_dims(batch["target_mask"], (1, 2))  # here
        x = x + _attention_j(_rms_j(x), self_weights, self_mask)
        x = x + cross_attention(_rms_j(x), batch["source"], cross_weights, cross_mask)
        return jnp.concatenate([x[i, :n] for i, n in enumerate(target_len)])

    def reference(batch, self_weights, cross_weights):
        outs = []
        for i, (n, m) in enumerate(zip(target_len, source_len, strict=True)):
            x, memory = batch["target"][i : i + 1, :n], batch["source"][i : i + 1, :m]
            x = x + _attention_j(_rms_j(x), self_weights, _causal_j(n))
            outs.append((x + cross_attention(_rms_j(x), memory, cross_weights))[0])
        return jnp.concatenate(outs)

    return (subject, args), (reference, args)


# Positions


def position_rotary_tables_interleaved():
    """The rotary tables are laid out for adjacent pairs while the rotation pairs the two halves."""
    rng = np.random.default_rng(13)
    args = (_normal(rng, 2, 6, DIM), *_attn_weights(rng))

    def tables(n, dtype):
        inv_freq = 1.0 / 100.0 ** (torch.arange(0, HEAD_DIM, 2, dtype=dtype) / HEAD_DIM)
        angles = torch.outer(torch.arange(n, dtype=dtype), inv_freq)
        angles = angles.repeat_interleave(2, dim=-1)  # here
        return angles.cos(), angles.sin()

    def quarter_turn(x):
        first, second = x.chunk(2, dim=-1)
        return torch.cat([-second, first], dim=-1)

    def subject(x, wq, wk, wv, wo):
        cos, sin = tables(x.shape[1], x.dtype)
        q, k, v = _qkv_t(x, wq, wk, wv)
        q = q * cos + quarter_turn(q) * sin
        k = k * cos + quarter_turn(k) * sin
        return _merge_t(F.scaled_dot_product_attention(q, k, v, is_causal=True)) @ wo

    def reference(x, *weights):
        return _attention_j(x, weights, _causal_j(6), jnp.arange(6))

    return (subject, _tensors(args)), (reference, args)


def position_partial_rotary_frequencies():
    """Partial rotary embedding spaces its frequencies by the head's width, not the rotated width."""
    rng = np.random.default_rng(14)
    args = (_normal(rng, 2, 8, DIM), *_attn_weights(rng))
    rotary_dim = 4

    def attention(x, weights, rotary):
        wq, wk, wv, wo = weights
        q, k, v = _qkv_t(_rms_t(x), wq, wk, wv)
        return x + _attend_t(rotary(q), rotary(k), v, _causal_t(x.shape[1])) @ wo

    def subject(x, *weights):
        steps = torch.arange(0, rotary_dim, 2, dtype=x.dtype)
        inv_freq = 1.0 / 100.0 ** (steps / HEAD_DIM)  # here
        angles = torch.arange(x.shape[1])[:, None] * inv_freq

        def rotary(t):
            return torch.cat([_rotate_t(t[..., :rotary_dim], angles), t[..., rotary_dim:]], dim=-1)

        return attention(x, weights, rotary)

    def reference(x, *weights):
        def rotary(t):
            turned, kept = t.split([rotary_dim, HEAD_DIM - rotary_dim], dim=-1)
            return torch.cat([_rope_t(turned, torch.arange(x.shape[1])), kept], dim=-1)

        return attention(x, weights, rotary)

    return (subject, _tensors(args)), (reference, _tensors(args))


def position_learned_offset_dropped():
    """A port reads learned positions from row 0 of a table whose first two rows are reserved."""
    rng = np.random.default_rng(15)
    args = (_tokens(rng, 2, 6), _normal(rng, VOCAB, DIM), _normal(rng, 10, DIM, scale=0.5))
    args += tuple(_block_weights(rng))
    reserved = 2

    def subject(ids, embed, table, *weights):
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        words = F.embedding(ids, embed)
        places = F.embedding(positions, table)  # here
        x = _block_t(words + places, weights, _causal_t(ids.shape[1]))
        return F.linear(_rms_t(x), embed)

    def reference(ids, embed, table, *weights):
        n = ids.shape[1]
        x = jnp.take(embed, ids, axis=0) + table[reserved : reserved + n]
        return _rms_j(_block_j(x, weights, _causal_j(n))) @ embed.T

    return (subject, _tensors(args)), (reference, args)


def position_alibi_extra_slopes():
    """With three heads, the ALiBi slope past the power of two is taken at an even step, not an odd one."""
    rng = np.random.default_rng(16)
    heads = 3
    args = (_normal(rng, 2, 8, DIM), *_attn_weights(rng, heads=heads))

    def slopes(dtype):
        whole = 2 ** int(math.log2(heads))
        main = jnp.exp2(-8.0 / whole * jnp.arange(1, whole + 1, dtype=dtype))
        finer = jnp.exp2(-4.0 / whole * jnp.arange(1, 2 * whole + 1, dtype=dtype))
        extra = finer[1::2][: heads - whole]  # here
        return jnp.concatenate([main, extra])

    def subject(x, wq, wk, wv, wo):
        index = jnp.arange(x.shape[1])
        bias = slopes(x.dtype)[:, None, None] * (index[None, :] - index[:, None])
        return _attend_j(*_qkv_j(x, wq, wk, wv), _causal_j(x.shape[1]), bias) @ wo

    def reference(x, wq, wk, wv, wo):
        index = torch.arange(x.shape[1])
        distance = index[:, None] - index[None, :]
        bias = -x.new_tensor([2.0**-4, 2.0**-8, 2.0**-2]).view(heads, 1, 1) * distance
        return _attend_t(*_qkv_t(x, wq, wk, wv), distance >= 0, bias) @ wo

    return (subject, args), (reference, _tensors(args))


def position_rope_scaling_blend_reversed():
    """Long-context rotary scaling blends the middle frequencies with the two weights exchanged."""
    rng = np.random.default_rng(17)
    args = (_normal(rng, 1, 8, DIM), *_attn_weights(rng))
    factor, low, high, context = 8.0, 1.0, 4.0, 32

    def scaled_frequencies(dtype):
        freq = 100.0 ** (-jnp.arange(0, HEAD_DIM, 2, dtype=dtype) / HEAD_DIM)
        turns = context * freq / (2 * jnp.pi)
        ramp = (turns - low) / (high - low)
        blended = ramp * freq / factor + (1 - ramp) * freq  # here
        return jnp.where(turns > high, freq, jnp.where(turns < low, freq / factor, blended))

    def subject(x, wq, wk, wv, wo):
        angles = jnp.arange(8)[:, None, None] * scaled_frequencies(x.dtype)
        q, k, v = _qkv_j(x, wq, wk, wv)
        return _attend_j(_rotate_j(q, angles), _rotate_j(k, angles), v, _causal_j(8)) @ wo

    def reference(x, wq, wk, wv, wo):
        freq = 100.0 ** (-torch.arange(0, HEAD_DIM, 2, dtype=x.dtype) / HEAD_DIM)
        wavelength = 2 * math.pi / freq
        keep = ((context / wavelength - low) / (high - low)).clamp(0, 1)
        angles = torch.arange(8)[:, None] * torch.lerp(freq / factor, freq, keep)
        q, k, v = _qkv_t(x, wq, wk, wv)
        return _attend_t(_rotate_t(q, angles), _rotate_t(k, angles), v, _causal_t(8)) @ wo

    return (subject, args), (reference, _tensors(args))


def position_alibi_from_chunk_start():
    """ALiBi for a continued sequence measures distances from the start of the new chunk."""
    rng = np.random.default_rng(18)
    args = (_normal(rng, 2, 8, DIM), *_attn_weights(rng, heads=4))
    past = 5

    def alibi(q_pos, k_pos, dtype):
        slopes = jnp.exp2(-2.0 * jnp.arange(1, 5, dtype=dtype))
        return -slopes[:, None, None] * jnp.abs(q_pos[:, None] - k_pos[None, :])

    def subject(x, wq, wk, wv, wo):
        q = _heads_j(jnp.dot(x[:, past:], wq))
        k, v = _heads_j(jnp.dot(x, wk)), _heads_j(jnp.dot(x, wv))
        q_len, k_len = q.shape[1], k.shape[1]
        mask = jnp.tri(q_len, k_len, k_len - q_len, dtype=bool)
        bias = alibi(jnp.arange(q_len), jnp.arange(k_len), x.dtype)  # here
        return _attend_j(q, k, v, mask, bias) @ wo

    def reference(x, wq, wk, wv, wo):
        positions = jnp.arange(x.shape[1])
        bias = alibi(positions, positions, x.dtype)
        return (_attend_j(*_qkv_j(x, wq, wk, wv), _causal_j(8), bias) @ wo)[:, past:]

    return (subject, args), (reference, args)


# Padding


def padding_left_positions_count_pads():
    """A left-padded batch numbers its learned positions from the first column, padding included."""
    rng = np.random.default_rng(19)
    lengths = (6, 3, 4)
    args = (_padded(rng, lengths, "left"), _normal(rng, VOCAB, DIM), _normal(rng, 8, DIM, scale=0.5))
    args += tuple(_block_weights(rng))

    def model(ids, positions, mask, embed, table, *weights):
        x = F.embedding(ids, embed) + F.embedding(positions, table)
        return _rms_t(_block_t(x, weights, mask)) @ embed.T

    def subject(ids, *params):
        real = ids != 0
        positions = torch.ones_like(ids).cumsum(-1) - 1  # here
        mask = _causal_t(ids.shape[1]) & real[:, None, None, :]
        logits = model(ids, positions.clamp(min=0), mask, *params)
        return torch.cat([logits[i, -n:] for i, n in enumerate(lengths)])

    def reference(ids, *params):
        outs = []
        for i, n in enumerate(lengths):
            outs.append(model(ids[i : i + 1, -n:], torch.arange(n), _causal_t(n), *params)[0])
        return torch.cat(outs)

    return (subject, _tensors(args)), (reference, _tensors(args))


def padding_left_last_token_pooling():
    """A classifier finds each row's last token from its length although the batch is padded on the left."""
    rng = np.random.default_rng(20)
    lengths = (5, 7, 4)
    args = (_padded(rng, lengths, "left"), _normal(rng, VOCAB, DIM), _dense(rng, DIM, 3))
    args += tuple(_block_weights(rng))

    def subject(ids, embed, head, *weights):
        real = (ids != 0).long()
        positions = (real.cumsum(-1) - 1).clamp(min=0)
        mask = _causal_t(ids.shape[1]) & real.bool()[:, None, None, :]
        hidden = _rms_t(_block_t(embed[ids], weights, mask, positions))
        last = real.sum(-1) - 1  # here
        return hidden[torch.arange(len(ids)), last] @ head

    def reference(ids, embed, head, *weights):
        scores = []
        for i, n in enumerate(lengths):
            hidden = _rms_j(_decoder_j(jnp.take(embed, ids[i : i + 1, -n:], axis=0), *weights))
            scores.append(hidden[0, -1] @ head)
        return jnp.stack(scores)

    return (subject, _tensors(args)), (reference, args)


def padding_packed_labels_cross_documents():
    """The loss of a packed row asks the end of each document to predict the start of the next."""
    rng = np.random.default_rng(21)
    lengths = (3, 5)
    positions = np.concatenate([np.arange(n) for n in lengths])[None]
    params = (_normal(rng, VOCAB, DIM), _dense(rng, DIM, VOCAB), *_block_weights(rng))
    ids = _tokens(rng, 1, 8)

    def subject(ids, positions, embed, head, *weights):
        document = (positions[0] == 0).cumsum(0)
        mask = _causal_t(8) & (document[:, None] == document[None, :])
        logits = _rms_t(_block_t(embed[ids], weights, mask, positions)) @ head
        labels = ids.masked_fill(ids == 0, -100)  # here
        return F.cross_entropy(logits[0, :-1], labels[0, 1:], ignore_index=-100)

    def reference(ids, embed, head, *weights):
        losses = []
        for doc in ids.split(lengths, dim=1):
            logits = _rms_t(_decoder_t(embed[doc], *weights)) @ head
            losses.append(F.cross_entropy(logits[0, :-1], doc[0, 1:], reduction="none"))
        return torch.cat(losses).mean()

    return (subject, _tensors((ids, positions, *params))), (reference, _tensors((ids, *params)))


def padding_packed_boundary_token():
    """Segment ids made from cumulative lengths put a document's first token in the previous document."""
    rng = np.random.default_rng(22)
    lengths = (3, 2, 3)
    x, weights = _normal(rng, 1, 8, DIM), _block_weights(rng)

    def subject(x, lengths, *weights):
        index = jnp.arange(x.shape[1])
        ends = jnp.cumsum(lengths)
        segment = jnp.sum(index[:, None] > ends[None, :], axis=1)  # here
        positions = index - (ends - lengths)[segment]
        mask = _causal_j(x.shape[1]) & (segment[:, None] == segment[None, :])
        return _block_j(x, weights, mask, positions)

    def reference(x, *weights):
        docs = jnp.split(x, np.cumsum(lengths)[:-1], axis=1)
        return jnp.concatenate([_decoder_j(doc, *weights) for doc in docs], axis=1)

    return (subject, (x, np.array(lengths), *weights)), (reference, (x, *weights))


def padding_mean_pool_counts_pads():
    """Mean pooling zeroes the padding but still divides by the padded length."""
    rng = np.random.default_rng(23)
    lengths = (7, 4, 5)
    params = {"embed": _normal(rng, VOCAB, DIM), "block": _block_weights(rng), "pool": _dense(rng, DIM, 8)}
    args = (params, _padded(rng, lengths, "right"))

    def encode(params, ids, mask=None):
        x = jnp.take(params["embed"], ids, axis=0)
        return _rms_j(_block_j(x, params["block"], mask, jnp.arange(ids.shape[1])))

    def subject(params, ids):
        real = jnp.not_equal(ids, 0)
        hidden = encode(params, ids, real[:, None, None, :]) * real[..., None]
        pooled = hidden.mean(axis=1)  # here
        return jnp.tanh(pooled @ params["pool"])

    def reference(params, ids):
        pooled = [encode(params, ids[i : i + 1, :n]).mean(axis=1) for i, n in enumerate(lengths)]
        return jnp.tanh(jnp.concatenate(pooled) @ params["pool"])

    return (subject, args), (reference, args)


def padding_leaks_through_convolution():
    """Left padding is not zeroed before a causal convolution, so it reaches the first real tokens."""
    rng = np.random.default_rng(24)
    lengths, width = (7, 4), 3
    args = (_padded(rng, lengths, "left"), _normal(rng, VOCAB, DIM), _dense(rng, DIM, HIDDEN))
    args += (_dense(rng, width, 12), _dense(rng, 12, DIM))

    def subject(ids, embed, w_in, kernel, w_out):
        real = jnp.not_equal(ids, 0)[..., None]
        x = jnp.take(embed, ids, axis=0)
        h, gate = jnp.split(_rms_j(x) @ w_in, 2, axis=-1)
        h = jnp.pad(h, ((0, 0), (width - 1, 0), (0, 0)))  # here
        h = sum(h[:, i : i + ids.shape[1]] * kernel[i] for i in range(width))
        out = (x + (h * jax.nn.silu(gate)) @ w_out) * real
        return jnp.concatenate([out[i, -n:] for i, n in enumerate(lengths)])

    def reference(ids, embed, w_in, kernel, w_out):
        outs = []
        for row, n in zip(ids, lengths, strict=True):
            x = embed[row[-n:]]
            h, gate = (_rms_t(x) @ w_in).chunk(2, dim=-1)
            h = F.conv1d(h.T[None], kernel.T[:, None], padding=width - 1, groups=12)[0, :, :n].T
            outs.append(x + (h * F.silu(gate)) @ w_out)
        return torch.cat(outs)

    return (subject, args), (reference, _tensors(args))


# Expert routing


def routing_combine_overwrites():
    """Each expert's result replaces what a token got from its other expert instead of adding to it."""
    args = _moe_inputs(25)

    def subject(x, router, w_in, w_out):
        gates, chosen = (x @ router).softmax(-1).topk(2, dim=-1)
        gates = gates / gates.sum(-1, keepdim=True)
        out = torch.zeros_like(x)
        for e in range(EXPERTS):
            rows, choice = torch.where(chosen == e)
            y = _mlp_t(x[rows], w_in[e], w_out[e]) * gates[rows, choice, None]
            out[rows] = y  # here
        return out

    return (subject, _tensors(args)), (_dense_moe_t, _tensors(args))


def routing_unsort_with_same_permutation():
    """Tokens sorted by expert are put back with the sorting permutation rather than its inverse."""
    args = _moe_inputs(26)

    def subject(x, router, w_in, w_out):
        logits, chosen = (x @ router).topk(2, dim=-1)
        gates = logits.softmax(-1)
        order = chosen.flatten().argsort(stable=True)
        counts = F.one_hot(chosen.flatten(), EXPERTS).sum(0)
        groups = x[order // 2].split(counts.tolist())
        y = torch.cat([_mlp_t(group, w_in[e], w_out[e]) for e, group in enumerate(groups)])
        y = y[order]  # here
        return (y.view(-1, 2, DIM) * gates[..., None]).sum(1)

    return (subject, _tensors(args)), (_dense_moe_j, args)


def routing_gates_not_renormalised():
    """The two chosen gates keep their share of the full softmax instead of summing to one."""
    args = _moe_inputs(27)

    def route(x, router):
        probs = jax.nn.softmax(jnp.dot(x, router))
        top, chosen = jax.lax.top_k(probs, 2)
        gates = top.astype(x.dtype)  # here
        return gates, chosen

    def subject(x, router, w_in, w_out):
        gates, chosen = route(x, router)
        h = jax.nn.silu(jnp.einsum("td,tkdf->tkf", x, jnp.take(w_in, chosen, axis=0)))
        y = jnp.einsum("tkf,tkfd->tkd", h, jnp.take(w_out, chosen, axis=0))
        return x + jnp.einsum("tk,tkd->td", gates, y)

    def reference(x, *weights):
        return x + _dense_moe_t(x, *weights)

    return (subject, args), (reference, _tensors(args))


def routing_balance_bias_in_gates():
    """The load-balancing bias, meant only for choosing experts, also ends up in the gate values."""
    args = (*_moe_inputs(28), np.array([0.2, -0.1, 0.05, -0.15], dtype=np.float32))

    def subject(x, router, w_in, w_out, bias):
        scores = jax.nn.sigmoid(jnp.dot(x, router))
        ranked = scores + bias
        _, chosen = jax.lax.top_k(ranked, 2)
        gates = jnp.take_along_axis(ranked, chosen, axis=-1)  # here
        gates = 2.5 * gates / gates.sum(-1, keepdims=True)
        dispatch = jax.nn.one_hot(chosen, EXPERTS, dtype=x.dtype)
        y = jax.vmap(_mlp_j)(jnp.einsum("tke,td->etd", dispatch, x), w_in, w_out)
        return jnp.einsum("tk,tke,etd->td", gates, dispatch, y)

    def reference(x, router, w_in, w_out, bias):
        scores = jax.nn.sigmoid(jnp.dot(x, router))
        ranked = scores + bias
        gates = jnp.where(ranked >= jnp.sort(ranked, axis=-1)[:, -2:-1], scores, 0.0)
        gates = 2.5 * gates / gates.sum(-1, keepdims=True)
        return sum(gates[:, e, None] * _mlp_j(x, w_in[e], w_out[e]) for e in range(EXPERTS))

    return (subject, args), (reference, args)


def routing_second_choices_share_slots():
    """Second choices are numbered from slot 0 of each expert's buffer and collide with first choices."""
    args = _moe_inputs(29)
    capacity = 8

    def subject(x, router, w_in, w_out):
        top, chosen = jax.lax.top_k(jax.nn.softmax(jnp.dot(x, router)), 2)
        gates = top / top.sum(-1, keepdims=True)
        first = jax.nn.one_hot(chosen[:, 0], EXPERTS, dtype=jnp.int32)
        second = jax.nn.one_hot(chosen[:, 1], EXPERTS, dtype=jnp.int32)
        slot1 = jnp.cumsum(first, axis=0) - 1
        slot2 = jnp.cumsum(second, axis=0) - 1  # here
        send1 = first[..., None] * jax.nn.one_hot(slot1, capacity, dtype=x.dtype)
        send2 = second[..., None] * jax.nn.one_hot(slot2, capacity, dtype=x.dtype)
        buffers = jnp.einsum("tec,td->ecd", send1 + send2, x)
        y = jax.vmap(_mlp_j)(buffers, w_in, w_out)
        combine = gates[:, 0, None, None] * send1 + gates[:, 1, None, None] * send2
        return jnp.einsum("tec,ecd->td", combine, y)

    return (subject, args), (_dense_moe_j, args)


# Sharding


def sharding_row_parallel_bias_per_rank():
    """Every rank of a row-parallel layer adds the whole bias before the all-reduce."""
    rng = np.random.default_rng(30)
    args = (_normal(rng, 2, 5, DIM), _dense(rng, HIDDEN, DIM), _normal(rng, HIDDEN, scale=0.2))
    args += (_dense(rng, DIM, HIDDEN), _normal(rng, DIM, scale=0.2))
    world = 2

    def subject(x, w1, b1, w2, b2):
        normed = F.layer_norm(x, (DIM,))
        partials = []
        for rank in range(world):
            h = F.gelu(F.linear(normed, w1.chunk(world)[rank], b1.chunk(world)[rank]))
            partials.append(F.linear(h, w2.chunk(world, dim=1)[rank], b2))  # here
        return x + torch.stack(partials).sum(0)

    def reference(x, w1, b1, w2, b2):
        return x + F.linear(F.gelu(F.linear(F.layer_norm(x, (DIM,)), w1, b1)), w2, b2)

    return (subject, _tensors(args)), (reference, _tensors(args))


def sharding_fused_gate_up_cut_whole():
    """A fused gate-and-up matrix is cut as one block, so one rank holds only gates and the other only ups."""
    rng = np.random.default_rng(31)
    args = (_normal(rng, 6, DIM), _dense(rng, DIM, 24), _dense(rng, 12, DIM))
    world = 2

    def swiglu(x, w_gate_up, w_down):
        gate, up = (x @ w_gate_up).chunk(2, dim=-1)
        return (F.silu(gate) * up) @ w_down

    def load_shard(w_gate_up, w_down, rank):
        fused = w_gate_up.view(DIM, world, 2, -1)[:, rank]  # here
        return fused.reshape(DIM, -1), w_down.chunk(world, dim=0)[rank]

    def subject(x, w_gate_up, w_down):
        normed = _rms_t(x)
        return x + sum(swiglu(normed, *load_shard(w_gate_up, w_down, rank)) for rank in range(world))

    def reference(x, w_gate_up, w_down):
        return x + swiglu(_rms_t(x), w_gate_up, w_down)

    return (subject, _tensors(args)), (reference, _tensors(args))


def sharding_kv_heads_replicated_round_robin():
    """With more ranks than key-value heads, the heads are dealt out in turn instead of to neighbours."""
    rng = np.random.default_rng(32)
    world, kv_heads = 4, 2
    args = (_normal(rng, 2, 5, DIM), *_attn_weights(rng, heads=4, kv_heads=kv_heads))

    def shard(weights, rank):
        wq, wk, wv, wo = weights
        kv_rank = rank % kv_heads  # here
        wk, wv = wk.chunk(kv_heads, dim=1)[kv_rank], wv.chunk(kv_heads, dim=1)[kv_rank]
        return wq.chunk(world, dim=1)[rank], wk, wv, wo.chunk(world, dim=0)[rank]

    def subject(x, *weights):
        out = torch.zeros_like(x)
        for rank in range(world):
            out += _attention_t(x, shard(weights, rank), _causal_t(5), torch.arange(5))
        return out

    def reference(x, *weights):
        return _attention_j(x, weights, _causal_j(5), jnp.arange(5))

    return (subject, _tensors(args)), (reference, args)


def sharding_vocab_loss_local_maximum():
    """A vocabulary-parallel loss shifts each shard's logits by that shard's own maximum."""
    rng = np.random.default_rng(33)
    args = (_normal(rng, 7, DIM), _dense(rng, DIM, VOCAB), _tokens(rng, 7))
    world = 4
    per_rank = VOCAB // world

    def rank_loss(hidden, head, labels):
        logits = hidden @ head
        peak = logits.max(axis=-1, keepdims=True)  # here
        shifted = logits - peak
        total = jax.lax.psum(jnp.exp(shifted).sum(-1), "model")
        local_labels = labels - jax.lax.axis_index("model") * per_rank
        target = (shifted * jax.nn.one_hot(local_labels, per_rank, dtype=logits.dtype)).sum(-1)
        return jnp.log(total) - jax.lax.psum(target, "model")

    def subject(x, head, labels):
        shards = jnp.stack(jnp.split(head, world, axis=1))
        return jax.vmap(rank_loss, in_axes=(None, 0, None), axis_name="model")(_rms_j(x), shards, labels)[0]

    def reference(x, head, labels):
        return optax.softmax_cross_entropy_with_integer_labels(_rms_j(x) @ head, labels)

    return (subject, args), (reference, args)


def sharding_replicas_average_their_means():
    """Data-parallel replicas with different numbers of real tokens each normalise by their own count."""
    rng = np.random.default_rng(34)
    weight = (np.arange(6) < np.array([[6], [5], [2], [3]])).astype(np.float32)
    x, labels = _normal(rng, 4, 6, DIM), _tokens(rng, 4, 6)
    params = (_dense(rng, DIM, HIDDEN), _dense(rng, HIDDEN, VOCAB))

    def replica(params, x, labels, weight):
        def summed_loss(params):
            nll = optax.softmax_cross_entropy_with_integer_labels(_mlp_j(x, *params), labels)
            return jnp.sum(nll * weight)

        grads = jax.grad(summed_loss)(params)
        count = jnp.sum(weight)  # here
        return jax.lax.pmean(jax.tree.map(lambda g: g / count, grads), "data")

    def subject(params, *batch):
        shards = [jnp.reshape(a, (2, -1, *a.shape[1:])) for a in batch]
        grads = jax.vmap(replica, in_axes=(None, 0, 0, 0), axis_name="data")(params, *shards)
        return tuple(g[0] for g in grads)

    def reference(w_in, w_out, x, labels, weight):
        params = _trainable_t([w_in, w_out])
        nll = F.cross_entropy(_mlp_t(x, *params).flatten(0, 1), labels.flatten(), reduction="none")
        return torch.autograd.grad((nll * weight.flatten()).sum() / weight.sum(), params)

    return (subject, (params, x, labels, weight)), (reference, _tensors((*params, x, labels, weight)))


def sharding_ring_attention_no_rescale():
    """Ring attention rescales its running sum for a new maximum but not its running output."""
    rng = np.random.default_rng(35)
    args = (_normal(rng, 1, 8, DIM), *_attn_weights(rng))
    world, size = 2, 4

    def ring(rank, q, keys, values):
        q_pos = rank * size + jnp.arange(size)
        peak = jnp.full((1, size, 2, 1), -1e9, q.dtype)
        total, acc = jnp.zeros_like(peak), jnp.zeros_like(q)
        for hop in range(world):
            source = (rank - hop) % world
            visible = q_pos[:, None] >= source * size + jnp.arange(size)
            scores = jnp.einsum("bqhd,bkhd->bqhk", q, keys[source]) / math.sqrt(HEAD_DIM)
            scores = jnp.where(visible[:, None], scores, -1e9)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            p, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = total * decay + p.sum(-1, keepdims=True)
            acc = acc + jnp.einsum("bqhk,bkhd->bqhd", p, values[source])  # here
            peak = new_peak
        return _merge_j(acc / total)

    def subject(x, wq, wk, wv, wo):
        shards = [_qkv_j(part, wq, wk, wv) for part in jnp.split(x, world, axis=1)]
        queries, keys, values = zip(*shards, strict=True)
        return jnp.concatenate([ring(r, queries[r], keys, values) @ wo for r in range(world)], axis=1)

    def reference(x, *weights):
        return _attention_j(x, weights, _causal_j(8))

    return (subject, args), (reference, args)


# Optimisers


def optimiser_adam_correction_outside_root():
    """A hand-written AdamW divides by the second bias correction after the square root, not under it."""
    args = _regression_inputs(36)
    lr, beta1, beta2, eps, decay = 0.02, 0.9, 0.95, 1e-8, 0.1

    @torch.no_grad()
    def update(p, grad, m, v, step):
        p.mul_(1 - lr * decay)
        m.mul_(beta1).add_(grad, alpha=1 - beta1)
        v.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denom = v.sqrt() / (1 - beta2**step) + eps  # here
        p.addcdiv_(m, denom, value=-lr / (1 - beta1**step))

    def subject(xs, ys, *params):
        params = _trainable_t(params)
        moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in params]
        for step, (x, y) in enumerate(zip(xs, ys, strict=True), start=1):
            grads = torch.autograd.grad(_loss_t(params, x, y), params)
            for p, grad, (m, v) in zip(params, grads, moments, strict=True):
                update(p, grad, m, v, step)
        return tuple(p.detach() for p in params)

    def reference(xs, ys, *params):
        adamw = partial(torch.optim.AdamW, lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)
        return _fit_t(adamw, xs, ys, params)

    return (subject, _tensors(args)), (reference, _tensors(args))


def optimiser_clipping_scales_up():
    """Hand-written gradient clipping also stretches gradients that are already under the limit."""
    args = _regression_inputs(37)
    lr, momentum, max_norm = 0.1, 0.9, 2.0

    def clip(grads):
        norm = torch.sqrt(sum(g.square().sum() for g in grads))
        scale = max_norm / (norm + 1e-6)  # here
        return [g * scale for g in grads]

    def subject(xs, ys, *params):
        velocity = [torch.zeros_like(p) for p in params]
        for x, y in zip(xs, ys, strict=True):
            params = _trainable_t(params)
            grads = clip(torch.autograd.grad(_loss_t(params, x, y), params))
            velocity = [momentum * v + g for v, g in zip(velocity, grads, strict=True)]
            params = [p.detach() - lr * v for p, v in zip(params, velocity, strict=True)]
        return tuple(params)

    def reference(xs, ys, *params):
        return _fit_t(partial(torch.optim.SGD, lr=lr, momentum=momentum), xs, ys, params, max_norm)

    return (subject, _tensors(args)), (reference, _tensors(args))


def optimiser_schedule_counts_micro_batches():
    """With gradient accumulation, the learning rate decays for each micro-batch instead of each update."""
    args = _regression_inputs(38, steps=3)
    base_lr, gamma, accumulate = 0.2, 0.8, 2

    def subject(xs, ys, *params):
        params = _trainable_t(params)
        micro_batches = zip(xs.reshape(-1, 4, 6), ys.reshape(-1, 4, 3), strict=True)
        for i, (x, y) in enumerate(micro_batches):
            (_loss_t(params, x, y) / accumulate).backward()
            if (i + 1) % accumulate == 0:
                lr = base_lr * gamma**i  # here
                with torch.no_grad():
                    for p in params:
                        p -= lr * p.grad
                        p.grad = None
        return tuple(p.detach() for p in params)

    def reference(xs, ys, *params):
        params = _trainable_t(params)
        optimizer = torch.optim.SGD(params, lr=base_lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
        for x, y in zip(xs, ys, strict=True):
            optimizer.zero_grad()
            _loss_t(params, x, y).backward()
            optimizer.step()
            scheduler.step()
        return tuple(p.detach() for p in params)

    return (subject, _tensors(args)), (reference, _tensors(args))


def optimiser_decay_chained_before_adam():
    """An optax chain adds weight decay before Adam's scaling, giving an L2 penalty instead of AdamW."""
    args = _regression_inputs(39, steps=3)
    lr, weight_decay = 0.02, 0.1

    def subject(xs, ys, *params):
        adam = optax.scale_by_adam(b1=0.9, b2=0.95)
        decay = optax.add_decayed_weights(weight_decay)
        tx = optax.chain(decay, adam, optax.scale_by_learning_rate(lr))  # here
        return _fit_j(tx, xs, ys, params)

    def reference(xs, ys, *params):
        adamw = partial(torch.optim.AdamW, lr=lr, betas=(0.9, 0.95), weight_decay=weight_decay)
        return _fit_t(adamw, xs, ys, params)

    return (subject, args), (reference, _tensors(args))


def optimiser_rmsprop_epsilon_under_root():
    """A JAX RMSprop puts epsilon under the square root where PyTorch adds it afterwards."""
    args = _regression_inputs(40)
    lr, alpha, eps = 0.01, 0.9, 1e-4

    def apply(p, grad, mean_square):
        step = grad / jnp.sqrt(mean_square + eps)  # here
        return p - lr * step

    def subject(xs, ys, *params):
        squares = jax.tree.map(jnp.zeros_like, params)
        for x, y in zip(xs, ys, strict=True):
            grads = jax.grad(_loss_j)(params, x, y)
            squares = jax.tree.map(lambda s, g: alpha * s + (1 - alpha) * g**2, squares, grads)
            params = jax.tree.map(apply, params, grads, squares)
        return params

    def reference(xs, ys, *params):
        return _fit_t(partial(torch.optim.RMSprop, lr=lr, alpha=alpha, eps=eps), xs, ys, params)

    return (subject, args), (reference, _tensors(args))
