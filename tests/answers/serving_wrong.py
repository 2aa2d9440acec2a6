"""Serving and training programs that each depart from their reference on one marked line."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F

from tests.answers.serving_parts import (
    _experts,
    _j_attend,
    _j_block,
    _j_causal,
    _j_decoder,
    _j_dense_moe,
    _j_finish,
    _j_fit,
    _j_heads,
    _j_loss,
    _j_mix,
    _j_predict,
    _j_qkv,
    _j_rms,
    _j_rope,
    _j_route,
    _j_scores,
    _j_values,
    _layer,
    _net,
    _rand,
    _t_attend,
    _t_block,
    _t_causal,
    _t_decoder,
    _t_dense_moe,
    _t_expert,
    _t_finish,
    _t_fit,
    _t_heads,
    _t_leaves,
    _t_loss,
    _t_merge,
    _t_mlp,
    _t_qkv,
    _t_rms,
    _t_rope,
    _t_route,
    _t_values,
    _tokens,
    _torch,
    _training,
    _weights,
)

# KV caches


def cache_length_read_from_first_layer():
    """The second layer takes its rotary offset from a cache that the first layer has already extended."""

    class Cache:
        def __init__(self):
            self.keys, self.values = {}, {}

        def length(self, layer=0):
            return self.keys[layer].shape[-2] if layer in self.keys else 0

        def update(self, layer, k, v):
            if layer in self.keys:
                k = torch.cat([self.keys[layer], k], dim=-2)
                v = torch.cat([self.values[layer], v], dim=-2)
            self.keys[layer], self.values[layer] = k, v
            return k, v

    def forward(layers, x, cache):
        n = x.shape[1]
        for i, p in enumerate(layers):
            q, k, v = _t_qkv(p, x)
            pos = torch.arange(n) + cache.length()  # here
            q, k = _t_rope(q, pos), _t_rope(k, pos)
            k, v = cache.update(i, k, v)
            x = _t_finish(p, x, _t_attend(q, k, v, _t_causal(k.shape[-2])[-n:]))
        return x

    def subject(layers, x):
        cache = Cache()
        return torch.cat([forward(layers, part, cache) for part in x.split([4, 1, 1], dim=1)], dim=1)

    args = [_layer(1), _layer(2)], _rand(3, 2, 6, 16)
    return (subject, _torch(args)), (_t_decoder, _torch(args))


def chunked_prefill_mask_aligned_top_left():
    """A later chunk of the prompt gets a causal mask that ignores the keys already in the cache."""

    def subject(layers, x):
        (p,) = layers
        keys, values, outs = [], [], []
        for start in range(0, x.shape[1], 4):
            chunk = x[:, start : start + 4]
            pos = torch.arange(start, start + 4)
            q, k, v = _t_qkv(p, chunk)
            keys.append(_t_rope(k, pos))
            values.append(v)
            k, v = torch.cat(keys, dim=2), torch.cat(values, dim=2)
            mask = torch.ones(4, k.shape[2], dtype=torch.bool).tril()  # here
            context = F.scaled_dot_product_attention(_t_rope(q, pos), k, v, attn_mask=mask)
            outs.append(_t_finish(p, chunk, context))
        return torch.cat(outs, dim=1)

    args = [_layer(4)], _rand(5, 2, 8, 16)
    return (subject, _torch(args)), (_j_decoder, args)


def sliding_cache_keeps_one_too_many():
    """The sliding cache keeps a full window of past tokens, so each new token sees one key too many."""
    window = 3

    def subject(layers, x):
        (p,) = layers
        past, outs = None, []
        for t in range(x.shape[1]):
            token, pos = x[:, t : t + 1], torch.tensor([t])
            q, k, v = _t_qkv(p, token)
            kv = torch.stack([_t_rope(k, pos), v])
            if past is not None:
                kv = torch.cat([past, kv], dim=-2)
            outs.append(_t_finish(p, token, _t_attend(_t_rope(q, pos), kv[0], kv[1])))
            past = kv[..., -window:, :]  # here
        return torch.cat(outs, dim=1)

    def reference(layers, x):
        return _t_decoder(layers, x, window)

    args = [_layer(6, kv_width=8)], _rand(7, 1, 6, 16)
    return (subject, _torch(args)), (reference, _torch(args))


def static_cache_attends_unwritten_slot():
    """The mask of a preallocated cache is built from the advanced index and lets in one empty slot."""

    def subject(layers, x):
        (p,) = layers
        size = 8

        def step(carry, token):
            keys, values, index = carry
            token = token[:, None]
            q, k, v = _j_qkv(p, token)
            q, k = _j_rope(q, index[None]), _j_rope(k, index[None])
            keys = jax.lax.dynamic_update_slice_in_dim(keys, k, index, axis=1)
            values = jax.lax.dynamic_update_slice_in_dim(values, v, index, axis=1)
            index = index + 1
            valid = jnp.arange(size) <= index  # here
            out = _j_finish(p, token, _j_attend(q, keys, values, valid))
            return (keys, values, index), out[:, 0]

        empty = jnp.zeros((x.shape[0], size, 4, 4), x.dtype)
        _, outs = jax.lax.scan(step, (empty, empty, jnp.array(0)), jnp.swapaxes(x, 0, 1))
        return jnp.swapaxes(outs, 0, 1)

    args = [_layer(8)], _rand(9, 2, 6, 16)
    return (subject, args), (_j_decoder, args)


def prefill_caches_keys_before_rotation():
    """Prefill hands the decoder its keys as they were before the rotary embedding."""

    def prefill(p, x):
        pos = jnp.arange(x.shape[1])
        q, k, v = _j_qkv(p, x)
        q_rot, k_rot = _j_rope(q, pos), _j_rope(k, pos)
        cache = {"k": jnp.pad(k, ((0, 0), (0, 3), (0, 0), (0, 0)))}  # here
        cache["v"] = jnp.pad(v, ((0, 0), (0, 3), (0, 0), (0, 0)))
        return _j_finish(p, x, _j_attend(q_rot, k_rot, v, _j_causal(x.shape[1]))), cache

    def decode(p, token, cache, t):
        pos = jnp.array([t])
        q, k, v = _j_qkv(p, token)
        keys = cache["k"].at[:, t].set(_j_rope(k, pos)[:, 0])
        values = cache["v"].at[:, t].set(v[:, 0])
        context = _j_attend(_j_rope(q, pos), keys, values, jnp.arange(keys.shape[1]) <= t)
        return _j_finish(p, token, context), {"k": keys, "v": values}

    def subject(layers, x):
        out, cache = prefill(layers[0], x[:, :4])
        outs = [out]
        for t in range(4, 7):
            out, cache = decode(layers[0], x[:, t : t + 1], cache, t)
            outs.append(out)
        return jnp.concatenate(outs, axis=1)

    args = [_layer(10, kv_width=8)], _rand(11, 2, 7, 16)
    return (subject, args), (_t_decoder, _torch(args))


def paged_cache_writes_to_logical_page():
    """New keys and values go to the logical page number, while attention reads through the page table."""
    page_size = 2

    def subject(layers, x):
        (p,) = layers
        table = jnp.array([0, 3, 1])
        pool = jnp.zeros((4, page_size, 2, 4, 4), x.dtype)
        outs = []
        for t in range(x.shape[0]):
            token, pos = x[t : t + 1], jnp.array([t])
            q, k, v = _j_qkv(p, token)
            entry = jnp.concatenate([_j_rope(k, pos), v])
            page, offset = divmod(t, page_size)
            pool = pool.at[page, offset].set(entry)  # here
            kv = pool[table].reshape(-1, 2, 4, 4)
            context = _j_attend(_j_rope(q, pos), kv[:, 0], kv[:, 1], jnp.arange(kv.shape[0]) <= t)
            outs.append(_j_finish(p, token, context))
        return jnp.concatenate(outs)

    args = [_layer(12)], _rand(13, 6, 16)
    return (subject, args), (_j_decoder, args)


# Masks


def keep_mask_cast_to_float():
    """A keep-mask is cast to the model's dtype, so fused attention adds it to the scores."""

    def subject(layers, x):
        n = x.shape[1]
        pos = torch.arange(n)
        mask = _t_causal(n)[None, None]
        mask = mask.to(device=x.device, dtype=x.dtype)  # here
        for p in layers:
            q, k, v = _t_qkv(p, x)
            q, k = _t_rope(q, pos), _t_rope(k, pos)
            x = _t_finish(p, x, F.scaled_dot_product_attention(q, k, v, attn_mask=mask))
        return x

    args = [_layer(14), _layer(15)], _rand(16, 2, 5, 16)
    return (subject, _torch(args)), (_t_decoder, _torch(args))


def prefix_mask_includes_first_target():
    """The bidirectional prefix of a prefix language model reaches one token into the target."""

    def subject(p, x, prefix):
        pos = torch.arange(x.shape[1])
        causal = pos[:, None] >= pos
        in_prefix = pos <= prefix[:, None]  # here
        mask = causal | in_prefix[:, None, None, :]
        return _t_block(p, x, mask, pos)

    def reference(p, x, prefix):
        pos = jnp.arange(x.shape[1])
        group = jnp.cumsum(pos >= prefix[:, None], axis=1)
        mask = group[:, None, :] <= group[:, :, None]
        return _j_block(p, x, mask[:, None], pos)

    args = _layer(17), _rand(18, 2, 7, 16), np.array([2, 4])
    return (subject, _torch(args)), (reference, args)


def local_and_global_layers_swapped():
    """The sliding window is applied on the odd layers instead of the even ones."""

    def subject(layers, x):
        pos = torch.arange(x.shape[1])
        distance = pos[:, None] - pos
        for i, p in enumerate(layers):
            mask = distance >= 0
            mask = mask & (distance < 3) if i % 2 else mask  # here
            x = _t_block(p, x, mask, pos)
        return x

    def reference(layers, x):
        n = x.shape[1]
        for p, window in zip(layers, (3, None), strict=True):
            x = _t_block(p, x, _t_causal(n, window), torch.arange(n))
        return x

    args = [_layer(19), _layer(20)], _rand(21, 2, 7, 16)
    return (subject, _torch(args)), (reference, _torch(args))


def soft_cap_applied_over_the_mask():
    """Soft-capping comes after the additive mask and lifts masked scores back to a finite value."""
    cap = 4.0

    def subject(p, x):
        q, k, v = _j_qkv(p, x)
        bias = jnp.where(_j_causal(x.shape[1]), 0.0, -1e9)
        scores = _j_scores(q, k)
        scores = cap * jnp.tanh((scores + bias) / cap)  # here
        return _j_finish(p, x, _j_mix(jax.nn.softmax(scores), v))

    def reference(p, x):
        q, k, v = _t_qkv(p, x)
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        scores = torch.tanh(scores / cap) * cap
        scores = scores.masked_fill(~_t_causal(x.shape[1]), -math.inf)
        return _t_finish(p, x, scores.softmax(-1) @ v)

    args = _layer(22), _rand(23, 2, 6, 16)
    return (subject, args), (reference, _torch(args))


def chunked_local_mask_not_causal():
    """The mask for chunked local attention replaces the causal mask instead of narrowing it."""
    chunk = 4

    def make_mask(n, local):
        rows = jax.lax.broadcasted_iota(jnp.int32, (n, n), 0)
        cols = jax.lax.broadcasted_iota(jnp.int32, (n, n), 1)
        mask = cols <= rows
        if local:
            mask = rows // chunk == cols // chunk  # here
        return mask

    def subject(layers, x):
        n = x.shape[1]
        x = _j_block(layers[0], x, make_mask(n, local=False))
        return _j_block(layers[1], x, make_mask(n, local=True))

    def reference(layers, x):
        x = _j_block(layers[0], x, _j_causal(x.shape[1]))
        pieces = x.reshape(-1, chunk, x.shape[-1])
        return _j_block(layers[1], pieces, _j_causal(chunk)).reshape(x.shape)

    args = [_layer(24), _layer(25)], _rand(26, 2, 8, 16)
    return (subject, args), (reference, args)


def cross_attention_mask_on_query_axis():
    """The encoder's mask is broadcast along the queries, which goes unnoticed as both lengths are equal."""

    def subject(p, x, memory, keep):
        q = _j_heads(_j_rms(x, p["attn_norm"]) @ p["wq"])
        k, v = _j_heads(memory @ p["wk"]), _j_heads(memory @ p["wv"])
        mask = keep[:, None, :, None]  # here
        return _j_finish(p, x, _j_attend(q, k, v, mask))

    def reference(p, x, memory, keep):
        q = _t_heads(_t_rms(x, p["attn_norm"]) @ p["wq"])
        k, v = _t_heads(memory @ p["wk"]), _t_heads(memory @ p["wv"])
        context = F.scaled_dot_product_attention(q, k, v, attn_mask=keep[:, None, None, :])
        return _t_finish(p, x, context)

    args = _layer(27), _rand(28, 2, 6, 16), _rand(29, 2, 6, 16), np.arange(6) < np.array([[6], [4]])
    return (subject, args), (reference, _torch(args))


# Positions


def rotary_tables_interleaved_for_half_rotation():
    """The rotary tables repeat each frequency in place although the rotation pairs the two halves."""

    def rotate_half(x):
        a, b = x.chunk(2, dim=-1)
        return torch.cat([-b, a], dim=-1)

    def subject(layers, x):
        n = x.shape[1]
        inv_freq = 1.0 / 100.0 ** (torch.arange(0, 4, 2, dtype=x.dtype) / 4)
        freqs = torch.outer(torch.arange(n, dtype=x.dtype), inv_freq)
        angles = freqs.repeat_interleave(2, dim=-1)  # here
        cos, sin = angles.cos(), angles.sin()
        for p in layers:
            q, k, v = _t_qkv(p, x)
            q = q * cos + rotate_half(q) * sin
            k = k * cos + rotate_half(k) * sin
            x = _t_finish(p, x, _t_attend(q, k, v, _t_causal(n)))
        return x

    args = [_layer(30)], _rand(31, 2, 6, 16)
    return (subject, _torch(args)), (_j_decoder, args)


def learned_positions_lose_reserved_rows():
    """The decoding step forgets that the first two rows of the position table are reserved."""
    reserved = 2

    def subject(p, words, places, ids):
        prompt = 4
        x = F.embedding(ids[:, :prompt], words) + F.embedding(torch.arange(prompt) + reserved, places)
        q, keys, values = _t_qkv(p, x)
        outs = [_t_finish(p, x, _t_attend(q, keys, values, _t_causal(prompt)))]
        for t in range(prompt, ids.shape[1]):
            position = torch.tensor([keys.shape[2]])  # here
            x = F.embedding(ids[:, t : t + 1], words) + F.embedding(position, places)
            q, k, v = _t_qkv(p, x)
            keys, values = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2)
            outs.append(_t_finish(p, x, _t_attend(q, keys, values)))
        return torch.cat(outs, dim=1) @ words.T

    def reference(p, words, places, ids):
        n = ids.shape[1]
        x = F.embedding(ids, words) + F.embedding(torch.arange(n) + reserved, places)
        return _t_block(p, x, _t_causal(n)) @ words.T

    args = _layer(32), _rand(33, 24, 16, scale=0.5), _rand(34, 10, 16, scale=0.3), _tokens(35, 2, 6)
    return (subject, _torch(args)), (reference, _torch(args))


def alibi_extra_slopes_for_six_heads():
    """With a head count that is no power of two, the extra ALiBi slopes use consecutive, not odd, powers."""

    def slopes(heads, dtype):
        closest = 2 ** math.floor(math.log2(heads))
        main = (2.0 ** (-8 / closest)) ** torch.arange(1, closest + 1, dtype=dtype)
        powers = torch.arange(1, heads - closest + 1, dtype=dtype)  # here
        return torch.cat([main, (2.0 ** (-4 / closest)) ** powers])

    def subject(p, x):
        pos = torch.arange(x.shape[1])
        bias = slopes(6, x.dtype)[:, None, None] * (pos - pos[:, None])
        return _t_block(p, x, _t_causal(x.shape[1]), bias=bias)

    def reference(p, x):
        pos = torch.arange(x.shape[1])
        slope = torch.tensor([2.0**-e for e in (2, 4, 6, 8, 1, 3)], dtype=x.dtype)
        bias = slope[:, None, None] * (pos - pos[:, None])
        return _t_block(p, x, _t_causal(x.shape[1]), bias=bias)

    args = _layer(36, width=24), _rand(37, 2, 8, 24)
    return (subject, _torch(args)), (reference, _torch(args))


def partial_rotary_spaced_by_head_size():
    """Only half of each head is rotated, but the frequencies are spaced for the whole head."""
    head, rotary = 8, 4

    def embed(x, pos):
        fraction = jnp.arange(0, rotary, 2, dtype=x.dtype) / head  # here
        angle = pos[:, None, None] / 100.0**fraction
        a, b, rest = jnp.split(x, [rotary // 2, rotary], axis=-1)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    def subject(p, x):
        pos = jnp.arange(x.shape[1])
        q, k, v = _j_qkv(p, x, head)
        return _j_finish(p, x, _j_attend(embed(q, pos), embed(k, pos), v, _j_causal(x.shape[1])))

    def reference(p, x):
        pos = torch.arange(x.shape[1])
        q, k, v = _t_qkv(p, x, head)
        q = torch.cat([_t_rope(q[..., :rotary], pos), q[..., rotary:]], dim=-1)
        k = torch.cat([_t_rope(k[..., :rotary], pos), k[..., rotary:]], dim=-1)
        return _t_finish(p, x, _t_attend(q, k, v, _t_causal(x.shape[1])))

    args = _layer(38), _rand(39, 2, 7, 16)
    return (subject, args), (reference, _torch(args))


def interpolated_positions_floored():
    """Linear rotary scaling divides the integer positions with a floor division."""
    factor = 2

    def subject(layers, x):
        n = x.shape[1]
        pos = jnp.arange(n)
        scaled = pos // factor  # here
        for p in layers:
            x = _j_block(p, x, pos[:, None] >= pos, scaled)
        return x

    def reference(layers, x):
        n = x.shape[1]
        pos = jnp.arange(n, dtype=x.dtype) * (1.0 / factor)
        for p in layers:
            x = _j_block(p, x, _j_causal(n), pos)
        return x

    args = [_layer(40), _layer(41)], _rand(42, 1, 8, 16)
    return (subject, args), (reference, args)


def relative_bias_direction_reversed():
    """The learned relative bias is looked up by query minus key instead of key minus query."""
    reach = 3

    def subject(p, table, x):
        pos = jnp.arange(x.shape[1])
        relative = pos[:, None] - pos[None, :]  # here
        bucket = jnp.clip(relative, -reach, reach) + reach
        bias = jnp.einsum("qkb,bh->hqk", jax.nn.one_hot(bucket, 2 * reach + 1, dtype=x.dtype), table)
        return _j_block(p, x, bias=bias)

    def reference(p, table, x):
        query, key = torch.arange(x.shape[1])[:, None], torch.arange(x.shape[1])[None, :]
        bucket = (key - query).clamp(-reach, reach) + reach
        return _t_block(p, x, bias=F.embedding(bucket, table).permute(2, 0, 1))

    args = _layer(43), _rand(44, 7, 4), _rand(45, 2, 6, 16)
    return (subject, args), (reference, _torch(args))


# Padding


def left_padding_counted_as_positions():
    """A left-padded batch numbers its learned positions from the first column, padding included."""
    lengths = (6, 3, 5)

    def subject(p, words, places, ids):
        keep = ids != 0
        pos = torch.arange(ids.shape[1]).expand_as(ids)  # here
        x = words[ids] + places[pos]
        out = _t_block(p, x, _t_causal(ids.shape[1]) & keep[:, None, None, :])
        return torch.cat([out[i, -n:] for i, n in enumerate(lengths)])

    def reference(p, words, places, ids):
        rows = [words[ids[i, -n:]] + places[:n] for i, n in enumerate(lengths)]
        return torch.cat([_t_block(p, row, _t_causal(len(row))) for row in rows])

    ids = _tokens(46, 3, 6) * (np.arange(6)[::-1] < np.array(lengths)[:, None])
    args = _layer(47), _rand(48, 24, 16), _rand(49, 8, 16, scale=0.5), ids
    return (subject, _torch(args)), (reference, _torch(args))


def last_token_pooling_assumes_right_padding():
    """A classifier finds the last token by counting real tokens, though the batch is padded on the left."""
    lengths = (4, 7, 5)

    def subject(p, head, x, keep):
        pos = (keep.cumsum(-1) - 1).clamp(min=0)
        hidden = _t_block(p, x, _t_causal(x.shape[1]) & keep[:, None, None, :], pos)
        last = keep.sum(-1) - 1  # here
        return hidden[torch.arange(x.shape[0]), last] @ head

    def reference(p, head, x, keep):
        return torch.stack([_t_decoder([p], x[i, -n:])[-1] @ head for i, n in enumerate(lengths)])

    keep = np.arange(7)[::-1] < np.array(lengths)[:, None]
    args = _layer(50), _rand(51, 16, 3, scale=0.25), _rand(52, 3, 7, 16), keep
    return (subject, _torch(args)), (reference, _torch(args))


def packed_boundary_token_in_previous_document():
    """Document ids derived from cumulative lengths put each first token in the document before it."""
    lengths = (3, 2, 3)

    def subject(layers, x):
        ends = torch.tensor(lengths).cumsum(0)
        index = torch.arange(x.shape[0])
        document = torch.bucketize(index, ends)  # here
        mask = _t_causal(x.shape[0]) & (document[:, None] == document)
        pos = torch.cat([torch.arange(n) for n in lengths])
        for p in layers:
            x = _t_block(p, x, mask, pos)
        return x

    def reference(layers, x):
        return torch.cat([_t_decoder(layers, document) for document in x.split(lengths)])

    args = [_layer(53)], _rand(54, 8, 16)
    return (subject, _torch(args)), (reference, _torch(args))


def packed_loss_crosses_documents():
    """The next-token loss of a packed row also scores each document's first token from the one before."""

    def logits(p, words, ids, mask, pos):
        return _j_block(p, jnp.take(words, ids, axis=0), mask, pos) @ words.T

    def subject(p, words, ids):
        segment = jnp.array([1, 1, 1, 2, 2, 2, 2, 0])
        pos = jnp.array([0, 1, 2, 0, 1, 2, 3, 0])
        mask = _j_causal(8) & (segment[:, None] == segment)
        scores = logits(p, words, ids, mask, pos)
        nll = optax.softmax_cross_entropy_with_integer_labels(scores[:-1], ids[1:])
        counted = segment[1:] != 0  # here
        return jnp.sum(nll * counted) / jnp.sum(counted)

    def reference(p, words, ids):
        losses = []
        for document in (ids[:3], ids[3:7]):
            n = len(document)
            scores = logits(p, words, document, _j_causal(n), jnp.arange(n))
            losses.append(optax.softmax_cross_entropy_with_integer_labels(scores[:-1], document[1:]))
        return jnp.concatenate(losses).mean()

    args = _layer(55), _rand(56, 24, 16, scale=0.4), _tokens(57, 8) * (np.arange(8) < 7)
    return (subject, args), (reference, args)


def convolution_reads_padding():
    """Padded frames are not zeroed before the convolution that follows attention, so they leak in."""
    lengths = (7, 4)

    def subject(p, kernel, x, keep):
        hidden = _j_block(p, x, keep[:, None, None, :])
        frames = _j_rms(hidden, p["mlp_norm"])  # here
        mixed = jax.lax.conv_general_dilated(
            frames, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )
        out = hidden + jax.nn.silu(mixed)
        return jnp.concatenate([out[i, :n] for i, n in enumerate(lengths)])

    def reference(p, kernel, x, keep):
        outs = []
        for i, n in enumerate(lengths):
            hidden = _t_block(p, x[i, :n])
            mixed = F.conv1d(_t_rms(hidden, p["mlp_norm"]).T, kernel.permute(2, 1, 0), padding=1)
            outs.append(hidden + F.silu(mixed.T))
        return torch.cat(outs)

    keep = np.arange(7) < np.array(lengths)[:, None]
    args = _layer(58), _rand(59, 3, 16, 16, scale=0.15), _rand(60, 2, 7, 16), keep
    return (subject, args), (reference, _torch(args))


def decode_position_from_padded_length():
    """After a left-padded prefill, every row continues from the padded length instead of its own."""
    lengths = (5, 3)

    def subject(p, prompt, keep, new):
        pos = jnp.maximum(jnp.cumsum(keep, axis=1) - 1, 0)
        _, keys, values = _j_qkv(p, prompt)
        keys = _j_rope(keys, pos)
        next_pos = jnp.full((keep.shape[0], 1), keep.shape[1])  # here
        outs = []
        for t in range(new.shape[1]):
            token = new[:, t : t + 1]
            q, k, v = _j_qkv(p, token)
            keys = jnp.concatenate([keys, _j_rope(k, next_pos)], axis=1)
            values = jnp.concatenate([values, v], axis=1)
            keep = jnp.pad(keep, ((0, 0), (0, 1)), constant_values=True)
            context = _j_attend(_j_rope(q, next_pos), keys, values, keep[:, None, None, :])
            outs.append(_j_finish(p, token, context))
            next_pos = next_pos + 1
        return jnp.concatenate(outs, axis=1)

    def reference(p, prompt, keep, new):
        rows = [jnp.concatenate([prompt[i, -n:], new[i]]) for i, n in enumerate(lengths)]
        return jnp.stack([_j_decoder([p], row)[-new.shape[1] :] for row in rows])

    keep = np.arange(5)[::-1] < np.array(lengths)[:, None]
    args = _layer(61), _rand(62, 2, 5, 16), keep, _rand(63, 2, 2, 16)
    return (subject, args), (reference, args)


# Expert routing


def expert_outputs_overwrite_each_other():
    """Each expert's result is copied into the output, replacing that of the token's other expert."""

    def subject(p, x):
        flat = x.flatten(0, 1)
        weight, chosen = _t_route(p, flat)
        out = torch.zeros_like(flat)
        for e in range(4):
            token, slot = torch.where(chosen == e)
            result = _t_expert(p, e, flat[token]) * weight[token, slot, None]
            out.index_copy_(0, token, result)  # here
        return x + out.view_as(x)

    args = _experts(64), _rand(65, 2, 4, 16)
    return (subject, _torch(args)), (_t_dense_moe, _torch(args))


def sorted_tokens_permuted_again():
    """Tokens sorted by expert are put back with the sorting permutation instead of its inverse."""

    def subject(p, x):
        weight, chosen = _t_route(p, x)
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=4).tolist()
        groups = x[order // 2].split(counts)
        results = torch.cat([_t_expert(p, e, group) for e, group in enumerate(groups)])
        restored = results[order]  # here
        return x + (restored.view(-1, 2, x.shape[-1]) * weight[..., None]).sum(1)

    args = _experts(66), _rand(67, 7, 16)
    return (subject, _torch(args)), (_j_dense_moe, args)


def top_k_weights_not_renormalised():
    """The two chosen router probabilities are used as they are, without being scaled to sum to one."""

    def subject(p, x):
        probs = F.softmax(F.linear(x, p["router"].T), dim=-1)
        top = torch.topk(probs, 2, dim=-1)
        gates = top.values.to(x.dtype)  # here
        hidden = F.silu(torch.einsum("td,tkdf->tkf", x, p["up"][top.indices]))
        results = torch.einsum("tkf,tkfd->tkd", hidden, p["down"][top.indices])
        return x + torch.einsum("tk,tkd->td", gates, results)

    args = _experts(68), _rand(69, 6, 16)
    return (subject, _torch(args)), (_t_dense_moe, _torch(args))


def balancing_bias_leaks_into_gates():
    """The load-balancing bias, meant only for choosing experts, also ends up in the gate values."""

    def subject(p, x):
        scores = jax.nn.sigmoid(x @ p["router"])
        biased = scores + p["bias"]
        _, chosen = jax.lax.top_k(biased, 2)
        gates = jnp.take_along_axis(biased, chosen, axis=-1)  # here
        gates = gates / gates.sum(-1, keepdims=True)
        hidden = jax.nn.silu(jnp.einsum("td,tkdf->tkf", x, jnp.take(p["up"], chosen, axis=0)))
        results = jnp.einsum("tkf,tkfd->tkd", hidden, jnp.take(p["down"], chosen, axis=0))
        return x + jnp.sum(gates[..., None] * results, axis=1)

    def reference(p, x):
        scores = torch.sigmoid(x @ p["router"])
        chosen = (scores + p["bias"]).topk(2).indices
        gates = scores * F.one_hot(chosen, 4).sum(1)
        gates = gates / gates.sum(-1, keepdim=True)
        return x + sum(gates[:, e, None] * _t_expert(p, e, x) for e in range(4))

    args = _experts(70), _rand(71, 8, 16)
    return (subject, args), (reference, _torch(args))


def second_choices_reuse_buffer_slots():
    """Second choices are numbered from the start of each expert's buffer and collide with first choices."""

    def subject(p, x):
        capacity = x.shape[0]
        weight, chosen = _j_route(p, x)
        first = jax.nn.one_hot(chosen[:, 0], 4, dtype=jnp.int32)
        second = jax.nn.one_hot(chosen[:, 1], 4, dtype=jnp.int32)
        first_slot = jnp.cumsum(first, axis=0) - 1
        second_slot = jnp.cumsum(second, axis=0) - 1  # here
        send_first = first[..., None] * jax.nn.one_hot(first_slot, capacity, dtype=x.dtype)
        send_second = second[..., None] * jax.nn.one_hot(second_slot, capacity, dtype=x.dtype)
        buffers = jnp.einsum("tec,td->ecd", send_first + send_second, x)
        results = jax.nn.silu(buffers @ p["up"]) @ p["down"]
        combine = weight[:, 0, None, None] * send_first + weight[:, 1, None, None] * send_second
        return x + jnp.einsum("tec,ecd->td", combine, results)

    args = _experts(72), _rand(73, 6, 16)
    return (subject, args), (_j_dense_moe, args)


# Sharding


def row_parallel_bias_added_by_every_rank():
    """Every rank adds the output bias before the partial results are summed."""

    def subject(p, x):
        partials = []
        shards = zip(p["w1"].chunk(2, dim=1), p["b1"].chunk(2), p["w2"].chunk(2, dim=0), strict=True)
        for w1, b1, w2 in shards:
            hidden = F.gelu(x @ w1 + b1)
            partials.append(hidden @ w2 + p["b2"])  # here
        return F.layer_norm(x + torch.stack(partials).sum(0), (16,), p["norm"])

    def reference(p, x):
        hidden = F.gelu(x @ p["w1"] + p["b1"])
        return F.layer_norm(x + (hidden @ p["w2"] + p["b2"]), (16,), p["norm"])

    args = _weights(74, w1=(16, 24), b1=(24,), w2=(24, 16), b2=(16,), norm=(16,)), _rand(75, 2, 5, 16)
    return (subject, _torch(args)), (reference, _torch(args))


def fused_gate_and_up_split_as_one_matrix():
    """A fused gate and up projection is cut into contiguous shards, so one rank gets only gate columns."""
    world = 2

    def shard(p, rank):
        fused = p["gate_up"].unflatten(1, (world, 2, -1))[:, rank].flatten(1)  # here
        return fused, p["down"].chunk(world, dim=0)[rank]

    def mlp(h, fused, down):
        gate, up = (h @ fused).chunk(2, dim=-1)
        return (F.silu(gate) * up) @ down

    def subject(p, x):
        h = _t_rms(x, p["norm"])
        return x + sum(mlp(h, *shard(p, rank)) for rank in range(world))

    def reference(p, x):
        return x + mlp(_t_rms(x, p["norm"]), p["gate_up"], p["down"])

    args = _weights(76, norm=(16,), gate_up=(16, 24), down=(12, 16)), _rand(77, 2, 5, 16)
    return (subject, _torch(args)), (reference, _torch(args))


def replicated_kv_head_on_wrong_rank():
    """With more ranks than key-value heads, the heads are dealt round-robin instead of in runs."""
    world, kv_heads = 4, 2

    def subject(layers, x):
        (p,) = layers
        pos = torch.arange(x.shape[1])
        h = _t_rms(x, p["attn_norm"])
        total = torch.zeros_like(x)
        for rank in range(world):
            wq, wo = p["wq"].chunk(world, dim=1)[rank], p["wo"].chunk(world, dim=0)[rank]
            wk, wv = (p[name].chunk(kv_heads, dim=1)[rank % kv_heads] for name in ("wk", "wv"))  # here
            q, k, v = _t_heads(h @ wq), _t_heads(h @ wk), _t_heads(h @ wv)
            context = _t_attend(_t_rope(q, pos), _t_rope(k, pos), v, _t_causal(len(pos)))
            total = total + _t_merge(context) @ wo
        x = x + total
        return x + _t_mlp(p, _t_rms(x, p["mlp_norm"]))

    args = [_layer(78, kv_width=8)], _rand(79, 2, 5, 16)
    return (subject, _torch(args)), (_t_decoder, _torch(args))


def sharded_norm_uses_local_statistics():
    """A norm over a tensor-parallel hidden axis takes its mean square from the local shard alone."""

    def on_device(up, scale, down, x):
        hidden = jax.nn.silu(x @ up)
        mean_square = jnp.mean(hidden**2, axis=-1, keepdims=True)  # here
        hidden = hidden * jax.lax.rsqrt(mean_square + 1e-6) * scale
        return x + jax.lax.psum(hidden @ down, "model")

    def subject(p, x):
        shards = p["up"].reshape(16, 2, 12), p["norm"].reshape(2, 12), p["down"].reshape(2, 12, 16)
        return jax.vmap(on_device, in_axes=(1, 0, 0, None), axis_name="model")(*shards, x)[0]

    def reference(p, x):
        return x + _t_rms(F.silu(x @ p["up"]), p["norm"]) @ p["down"]

    args = _weights(80, up=(16, 24), norm=(24,), down=(24, 16)), _rand(81, 5, 16)
    return (subject, args), (reference, _torch(args))


def data_parallel_mean_of_means():
    """Each replica divides by its own count of valid examples before the gradients are averaged."""

    def summed_loss(p, x, y, valid):
        return jnp.sum(jnp.mean((_j_predict(p, x) - y) ** 2, axis=-1) * valid)

    def subject(p, x, y, valid):
        def replica(x, y, valid):
            count = jnp.sum(valid)  # here
            grads = jax.grad(lambda p: summed_loss(p, x, y, valid) / count)(p)
            return jax.lax.pmean(grads, "data")

        shards = x.reshape(2, 4, -1), y.reshape(2, 4, -1), valid.reshape(2, 4)
        grads = jax.vmap(replica, axis_name="data")(*shards)
        return _j_values(jax.tree.map(lambda w, g: w - 0.5 * g[0], p, grads))

    def reference(p, x, y, valid):
        grads = jax.grad(lambda p: summed_loss(p, x, y, valid) / jnp.sum(valid))(p)
        return _j_values(jax.tree.map(lambda w, g: w - 0.5 * g, p, grads))

    args = _net(82), _rand(83, 8, 6), _rand(84, 8, 3), np.array([1, 1, 1, 1, 1, 0, 1, 0], np.float32)
    return (subject, args), (reference, args)


def ring_attention_accumulator_not_rescaled():
    """When the running maximum grows, ring attention rescales its denominator but not its numerator."""
    world = 2

    def subject(p, x):
        shards = jnp.split(x, world)
        qkv = [_j_qkv(p, shard) for shard in shards]
        outs = []
        for rank, shard in enumerate(shards):
            q = qkv[rank][0]
            peak = jnp.full((4, len(shard), 1), -1e30, x.dtype)
            total = jnp.zeros_like(peak)
            acc = jnp.zeros((4, len(shard), 4), x.dtype)
            for hop in range(world):
                _, k, v = qkv[(rank - hop) % world]
                scores = _j_scores(q, k)
                new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
                shrink, mass = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
                total = total * shrink + mass.sum(-1, keepdims=True)
                acc = acc + jnp.einsum("hqk,khd->hqd", mass, v)  # here
                peak = new_peak
            outs.append(_j_finish(p, shard, jnp.swapaxes(acc / total, 0, 1)))
        return jnp.concatenate(outs)

    args = _layer(85), _rand(86, 6, 16)
    return (subject, args), (_j_block, args)


# Optimisers


def adam_second_moment_corrected_with_beta1():
    """A hand-written Adam corrects the bias of its second moment with the first moment's decay rate."""

    class Adam:
        def __init__(self, params, lr, betas=(0.9, 0.99), eps=1e-8):
            self.params, self.lr, self.betas, self.eps = params, lr, betas, eps
            self.moments = [(torch.zeros_like(w), torch.zeros_like(w)) for w in params]
            self.updates = 0

        def zero_grad(self):
            for w in self.params:
                w.grad = None

        @torch.no_grad()
        def step(self):
            b1, b2 = self.betas
            self.updates += 1
            for w, (m, v) in zip(self.params, self.moments, strict=True):
                m.mul_(b1).add_(w.grad, alpha=1 - b1)
                v.mul_(b2).addcmul_(w.grad, w.grad, value=1 - b2)
                m_hat = m / (1 - b1**self.updates)
                v_hat = v / (1 - b1**self.updates)  # here
                w.sub_(self.lr * m_hat / (v_hat.sqrt() + self.eps))

    def subject(p, xs, ys):
        return _t_fit(p, xs, ys, lambda params: Adam(params, lr=0.05))

    def reference(p, xs, ys):
        return _t_fit(p, xs, ys, lambda params: torch.optim.Adam(params, lr=0.05, betas=(0.9, 0.99)))

    args = _training(87, steps=3)
    return (subject, _torch(args)), (reference, _torch(args))


def nesterov_looks_ahead_with_old_velocity():
    """The Nesterov update is formed from the velocity as it was before this step's gradient."""
    lr, momentum = 0.1, 0.9

    def subject(p, xs, ys):
        p = _t_leaves(p)
        velocity = {name: torch.zeros_like(w) for name, w in p.items()}
        for x, y in zip(xs, ys, strict=True):
            grads = torch.autograd.grad(_t_loss(p, x, y), list(p.values()))
            with torch.no_grad():
                for (name, w), grad in zip(p.items(), grads, strict=True):
                    fresh = momentum * velocity[name] + grad
                    update = grad + momentum * velocity[name]  # here
                    velocity[name] = fresh
                    w -= lr * update
        return _t_values(p)

    def reference(p, xs, ys):
        return _t_fit(p, xs, ys, lambda params: torch.optim.SGD(params, lr, momentum, nesterov=True))

    args = _training(88, steps=3)
    return (subject, _torch(args)), (reference, _torch(args))


def weight_decay_not_scaled_by_learning_rate():
    """Decoupled weight decay is subtracted without being multiplied by the learning rate."""
    lr, decay = 0.05, 0.1

    def subject(p, xs, ys):
        adam = optax.scale_by_adam()
        state = adam.init(p)
        for x, y in zip(xs, ys, strict=True):
            grads = jax.grad(_j_loss)(p, x, y)
            steps, state = adam.update(grads, state)
            p = jax.tree.map(lambda w, step: w - lr * step - decay * w, p, steps)  # here
        return _j_values(p)

    def reference(p, xs, ys):
        return _t_fit(p, xs, ys, lambda params: torch.optim.AdamW(params, lr, weight_decay=decay))

    args = _training(89, steps=3)
    return (subject, args), (reference, _torch(args))


def rmsprop_epsilon_under_the_root():
    """RMSprop adds its epsilon under the square root, where the reference adds it outside."""
    lr, alpha, eps = 0.02, 0.9, 1e-3

    def precondition(grad, mean_square):
        return grad * jax.lax.rsqrt(mean_square + eps)  # here

    def subject(p, xs, ys):
        def step(carry, batch):
            p, nu = carry
            grads = jax.grad(_j_loss)(p, *batch)
            nu = jax.tree.map(lambda n, g: alpha * n + (1 - alpha) * g * g, nu, grads)
            updates = jax.tree.map(precondition, grads, nu)
            return (jax.tree.map(lambda w, u: w - lr * u, p, updates), nu), None

        (p, _), _ = jax.lax.scan(step, (p, jax.tree.map(jnp.zeros_like, p)), (xs, ys))
        return _j_values(p)

    def reference(p, xs, ys):
        return _t_fit(p, xs, ys, lambda params: torch.optim.RMSprop(params, lr, alpha, eps))

    args = _training(90)
    return (subject, args), (reference, _torch(args))


def cosine_decay_length_includes_warmup():
    """The cosine phase is spread over all steps instead of those left after the warm-up."""
    peak, warmup, total = 0.2, 2, 5

    def schedule(count):
        ramp = (count + 1) / warmup
        progress = (count - warmup) / total  # here
        return peak * jnp.where(count < warmup, ramp, 0.5 * (1 + jnp.cos(jnp.pi * progress)))

    def subject(p, xs, ys):
        return _j_fit(p, xs, ys, optax.sgd(schedule, momentum=0.9))

    def factor(step):
        if step < warmup:
            return (step + 1) / warmup
        return 0.5 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup)))

    def reference(p, xs, ys):
        return _t_fit(
            p,
            xs,
            ys,
            lambda params: torch.optim.SGD(params, peak, momentum=0.9),
            lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor),
        )

    args = _training(91, steps=total)
    return (subject, args), (reference, _torch(args))
