"""Serving and training programs that differ from their reference only by rounding."""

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
    _j_merge,
    _j_mlp,
    _j_qkv,
    _j_rms,
    _j_rope,
    _j_route,
    _layer,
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
    _t_qkv,
    _t_rms,
    _t_rope,
    _t_values,
    _tokens,
    _torch,
    _training,
    _weights,
)

# KV caches


def static_cache_filled_in_uneven_chunks():
    """Two grouped-query layers fill preallocated caches in place, in chunks of different sizes."""

    def subject(layers, x):
        cache = x.new_zeros(len(layers), 2, x.shape[0], 2, 8, 4)
        outs = []
        for pos in torch.arange(x.shape[1]).split([3, 2, 1, 1]):
            h = x[:, pos]
            mask = torch.arange(8) <= pos[:, None]
            for i, p in enumerate(layers):
                q, k, v = _t_qkv(p, h)
                keys, values = cache[i, 0], cache[i, 1]
                keys.index_copy_(2, pos, _t_rope(k, pos))
                values.index_copy_(2, pos, v)
                context = F.scaled_dot_product_attention(_t_rope(q, pos), keys, values, mask, enable_gqa=True)
                h = _t_finish(p, h, context)
            outs.append(h)
        return torch.cat(outs, dim=1)

    args = [_layer(301, kv_width=8), _layer(302, kv_width=8)], _rand(303, 2, 7, 16)
    return (subject, _torch(args)), (_t_decoder, _torch(args))


def ring_buffer_cache():
    """A scanned decoder with a ring-buffer cache matches a whole pass with a sliding-window mask."""
    window = 3

    def subject(layers, x):
        (p,) = layers

        def step(cache, inputs):
            t, token = inputs
            q, k, v = _j_qkv(p, token[None])
            keys = cache[0].at[t % window].set(_j_rope(k, t[None])[0])
            values = cache[1].at[t % window].set(v[0])
            context = _j_attend(_j_rope(q, t[None]), keys, values, jnp.arange(window) <= t)
            return (keys, values), _j_finish(p, token[None], context)[0]

        empty = jnp.zeros((window, 4, 4), x.dtype)
        return jax.lax.scan(step, (empty, empty), (jnp.arange(x.shape[0]), x))[1]

    def reference(layers, x):
        return _t_decoder(layers, x, window)

    args = [_layer(304)], _rand(305, 7, 16)
    return (subject, args), (reference, _torch(args))


def latent_cache_with_absorbed_projections():
    """Decoding caches a low-rank latent and folds its up-projections into the query and the output."""

    def subject(p, x):
        up_k, up_v = p["up_k"].view(6, 4, 4), p["up_v"].view(6, 4, 4)
        latents, outs = [], []
        for token in x.unbind(1):
            latents.append(_t_rms(token @ p["compress"], p["norm"]))
            cache = torch.stack(latents, dim=1)
            q = torch.einsum("bhd,chd->bhc", (token @ p["wq"]).view(-1, 4, 4), up_k)
            probs = (q @ cache.transpose(1, 2) / 2.0).softmax(-1)
            outs.append(torch.einsum("bhc,chd->bhd", probs @ cache, up_v).flatten(1) @ p["wo"])
        return torch.stack(outs, dim=1)

    def reference(p, x):
        latent = _t_rms(x @ p["compress"], p["norm"])
        q, k, v = _t_heads(x @ p["wq"]), _t_heads(latent @ p["up_k"]), _t_heads(latent @ p["up_v"])
        return _t_merge(_t_attend(q, k, v, _t_causal(x.shape[1]))) @ p["wo"]

    p = _weights(306, compress=(16, 6), norm=(6,), up_k=(6, 16), up_v=(6, 16), wq=(16, 16), wo=(16, 16))
    args = p, _rand(307, 2, 5, 16)
    return (subject, _torch(args)), (reference, _torch(args))


# Masks


def additive_mask_from_dtype_minimum():
    """An additive mask built from the smallest float matches a boolean sliding-window mask."""

    def subject(layers, x):
        n = x.shape[1]
        pos = torch.arange(n)
        keep = ((pos <= pos[:, None]) & (pos > pos[:, None] - 4)).to(x.dtype)
        bias = (1.0 - keep) * torch.finfo(x.dtype).min
        for p in layers:
            x = _t_block(p, x, pos=pos, bias=bias)
        return x

    def reference(layers, x):
        return _j_decoder(layers, x, 4)

    args = [_layer(308), _layer(309)], _rand(310, 2, 7, 16)
    return (subject, _torch(args)), (reference, args)


def library_attention_with_local_window():
    """The library's attention with a local window matches a hand-written banded mask."""

    def subject(layers, x):
        pos = jnp.arange(x.shape[1])
        for p in layers:
            q, k, v = _j_qkv(p, x)
            q, k = _j_rope(q, pos), _j_rope(k, pos)
            context = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(2, 0))
            x = _j_finish(p, x, context)
        return x

    def reference(layers, x):
        return _t_decoder(layers, x, 3)

    args = [_layer(311, kv_width=8)], _rand(312, 2, 6, 16)
    return (subject, args), (reference, _torch(args))


def tree_mask_verifies_two_drafts():
    """One pass with a tree mask scores two draft continuations as separate causal passes do."""
    paths = ([0, 1, 2, 3, 4], [0, 1, 2, 5, 6])

    def subject(p, x):
        parents = (None, 0, 1, 2, 3, 2, 5)
        mask = torch.eye(len(parents), dtype=torch.bool)
        for node, parent in enumerate(parents):
            if parent is not None:
                mask[node] |= mask[parent]
        out = _t_block(p, x, mask, mask.sum(-1) - 1)
        return torch.stack([out[path] for path in paths])

    def reference(p, x):
        return torch.stack([_t_decoder([p], x[path]) for path in paths])

    args = _layer(313), _rand(314, 7, 16)
    return (subject, _torch(args)), (reference, _torch(args))


# Positions


def interleaved_rotary_with_permuted_weights():
    """Rotating neighbouring pairs of permuted projections matches rotating the two halves."""

    def interleave(w):
        return w.reshape(16, 4, 2, 2).swapaxes(-1, -2).reshape(16, 16)

    def rotate(x, angle):
        even, odd = x[..., 0::2], x[..., 1::2]
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)

    def subject(layers, x):
        n = x.shape[1]
        timescale = 100.0 ** (jnp.arange(2, dtype=x.dtype) / 2)
        angle = jnp.arange(n)[:, None, None] / timescale
        for p in layers:
            q, k, v = _j_qkv({**p, "wq": interleave(p["wq"]), "wk": interleave(p["wk"])}, x)
            x = _j_finish(p, x, _j_attend(rotate(q, angle), rotate(k, angle), v, _j_causal(n)))
        return x

    args = [_layer(315)], _rand(316, 2, 6, 16)
    return (subject, args), (_t_decoder, _torch(args))


def alibi_from_key_positions_alone():
    """An ALiBi bias that depends only on the key matches one built from distances."""

    def slopes(dtype):
        return 2.0 ** (-2.0 * torch.arange(1, 5, dtype=dtype))[:, None, None]

    def subject(p, x):
        n = x.shape[1]
        return _t_block(p, x, _t_causal(n), bias=slopes(x.dtype) * torch.arange(n))

    def reference(p, x):
        pos = torch.arange(x.shape[1])
        bias = -slopes(x.dtype) * (pos[:, None] - pos).abs()
        return _t_block(p, x, _t_causal(x.shape[1]), bias=bias)

    args = _layer(317), _rand(318, 2, 8, 16)
    return (subject, _torch(args)), (reference, _torch(args))


def learned_positions_by_one_hot_product():
    """Embeddings taken by one-hot products and a dynamic slice match table look-ups."""

    def subject(p, words, places, ids):
        n = ids.shape[1]
        x = jax.nn.one_hot(ids, words.shape[0], dtype=words.dtype) @ words
        x = x + jax.lax.dynamic_slice_in_dim(places, 2, n)
        return jax.nn.log_softmax(jnp.einsum("btd,vd->btv", _j_block(p, x, _j_causal(n)), words))

    def reference(p, words, places, ids):
        n = ids.shape[1]
        x = F.embedding(ids, words) + F.embedding(torch.arange(n) + 2, places)
        return F.linear(_t_block(p, x, _t_causal(n)), words).log_softmax(-1)

    args = _layer(319), _rand(320, 24, 16, scale=0.4), _rand(321, 10, 16, scale=0.3), _tokens(322, 2, 6)
    return (subject, args), (reference, _torch(args))


# Padding


def left_padding_shifts_rotary_positions():
    """Rotary positions that count the left padding are harmless, since only distances matter."""
    lengths = (6, 2, 4)

    def subject(layers, x, keep):
        n = x.shape[1]
        mask = _t_causal(n) & keep[:, None, None, :]
        for p in layers:
            x = _t_block(p, x, mask, torch.arange(n))
        return torch.cat([x[i, -length:] for i, length in enumerate(lengths)])

    def reference(layers, x, keep):
        return torch.cat([_t_decoder(layers, x[i, -length:]) for i, length in enumerate(lengths)])

    keep = np.arange(6)[::-1] < np.array(lengths)[:, None]
    args = [_layer(323), _layer(324)], _rand(325, 3, 6, 16), keep
    return (subject, _torch(args)), (reference, _torch(args))


def packed_documents_with_restarting_positions():
    """A packed row with segment masks and restarting learned positions matches its separate documents."""

    def subject(p, places, x):
        segment = jnp.array([1, 1, 1, 2, 2, 2, 2, 0])
        mask = _j_causal(8) & (segment[:, None] == segment)
        pos = mask.sum(-1) - 1
        return _j_block(p, x + jnp.take(places, pos, axis=0), mask)[:7]

    def reference(p, places, x):
        documents = x[:3], x[3:7]
        return jnp.concatenate([_j_block(p, d + places[: len(d)], _j_causal(len(d))) for d in documents])

    args = _layer(326), _rand(327, 8, 16, scale=0.5), _rand(328, 8, 16)
    return (subject, args), (reference, args)


def mean_pooling_over_right_padding():
    """Masked mean pooling of a right-padded batch matches the plain mean of each row."""
    lengths = (3, 7, 5)

    def subject(p, x, keep):
        hidden = _j_block(p, x, keep[:, None, None, :], jnp.arange(x.shape[1]))
        pooled = jnp.sum(hidden * keep[..., None], axis=1) / keep.sum(1, keepdims=True)
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)

    def reference(p, x, keep):
        rows = [_t_block(p, x[i, :n], pos=torch.arange(n)).mean(0) for i, n in enumerate(lengths)]
        return F.normalize(torch.stack(rows), dim=-1)

    args = _layer(329), _rand(330, 3, 7, 16), np.arange(7) < np.array(lengths)[:, None]
    return (subject, args), (reference, _torch(args))


# Expert routing


def softmax_over_chosen_logits():
    """Dispatch with a softmax over the two best logits matches renormalised probabilities."""

    def subject(p, x):
        flat = x.flatten(0, 1)
        logits, chosen = (flat @ p["router"]).topk(2, dim=-1)
        weight = logits.softmax(-1)
        out = flat.clone()
        for e in chosen.unique().tolist():
            token, slot = torch.where(chosen == e)
            out.index_add_(0, token, _t_expert(p, e, flat[token]) * weight[token, slot, None])
        return out.view_as(x)

    args = _experts(331), _rand(332, 2, 4, 16)
    return (subject, _torch(args)), (_t_dense_moe, _torch(args))


def dropless_dispatch_by_sorting():
    """Sorting tokens by expert and summing them back by segment matches the dense loop."""

    def subject(p, x):
        weight, chosen = _j_route(p, x)
        order = jnp.argsort(chosen.ravel())
        token, expert = order // 2, chosen.ravel()[order]
        hidden = jnp.einsum("nd,ndf->nf", jnp.take(x, token, axis=0), jnp.take(p["up"], expert, axis=0))
        hidden = jax.nn.silu(hidden) * weight.ravel()[order, None]
        results = jnp.einsum("nf,nfd->nd", hidden, jnp.take(p["down"], expert, axis=0))
        return x + jax.ops.segment_sum(results, token, num_segments=x.shape[0])

    args = _experts(333), _rand(334, 7, 16)
    return (subject, args), (_t_dense_moe, _torch(args))


def capacity_buffers_with_room_for_all():
    """One-hot dispatch into buffers large enough to drop nothing matches the dense loop."""

    def subject(p, x):
        n = x.shape[0]
        weight, chosen = _j_route(p, x)
        picks = jax.nn.one_hot(chosen, 4, dtype=jnp.int32)
        slot = jnp.cumsum(picks.reshape(-1, 4), axis=0).reshape(picks.shape) * picks - 1
        send = jax.nn.one_hot(slot, n, dtype=x.dtype)
        buffers = jnp.einsum("tkec,td->ecd", send, x)
        results = jax.vmap(lambda h, up, down: jax.nn.silu(h @ up) @ down)(buffers, p["up"], p["down"])
        return x + jnp.einsum("tk,tkec,ecd->td", weight, send, results)

    args = _experts(335), _rand(336, 6, 16)
    return (subject, args), (_j_dense_moe, args)


# Sharding


def tensor_parallel_block():
    """A block with its heads and hidden units split over two mapped devices matches the whole block."""
    columns, rows = ("wq", "wk", "wv", "gate", "up"), ("wo", "down")

    def shard(name, w):
        if name in columns:
            return jnp.stack(jnp.split(w, 2, axis=1))
        return jnp.stack(jnp.split(w, 2, axis=0) if name in rows else [w, w])

    def on_device(p, x):
        pos = jnp.arange(x.shape[1])
        q, k, v = _j_qkv(p, x)
        context = _j_attend(_j_rope(q, pos), _j_rope(k, pos), v, _j_causal(x.shape[1]))
        x = x + jax.lax.psum(_j_merge(context) @ p["wo"], "model")
        return x + jax.lax.psum(_j_mlp(p, _j_rms(x, p["mlp_norm"])), "model")

    def subject(layers, x):
        shards = {name: shard(name, w) for name, w in layers[0].items()}
        return jax.vmap(on_device, in_axes=(0, None), axis_name="model")(shards, x)[0]

    args = [_layer(337, kv_width=8)], _rand(338, 2, 5, 16)
    return (subject, args), (_j_decoder, args)


def vocabulary_parallel_cross_entropy():
    """Cross-entropy assembled from three slices of the vocabulary matches the library's."""

    def subject(head, x, labels):
        logits = [x @ part.T for part in head.chunk(3)]
        peak = torch.stack([part.amax(-1) for part in logits]).amax(0)
        mass, target = 0.0, 0.0
        for rank, part in enumerate(logits):
            size = part.shape[-1]
            shifted = part - peak[:, None]
            local = labels - rank * size
            elsewhere = (local < 0) | (local >= size)
            picked = shifted.gather(1, local.masked_fill(elsewhere, 0)[:, None])[:, 0]
            target = target + picked.masked_fill(elsewhere, 0.0)
            mass = mass + shifted.exp().sum(-1)
        return mass.log() - target

    def reference(head, x, labels):
        return F.cross_entropy(x @ head.T, labels, reduction="none")

    args = _rand(339, 24, 16, scale=0.4), _rand(340, 8, 16), _tokens(341, 8)
    return (subject, _torch(args)), (reference, _torch(args))


def zigzag_context_parallel_attention():
    """Two ranks that each hold an early and a late stretch of the sequence match the whole causal pass."""

    def subject(layers, x):
        (p,) = layers
        stretches = torch.arange(x.shape[1]).view(4, -1)
        owned = [torch.cat([stretches[rank], stretches[3 - rank]]) for rank in range(2)]
        local = [_t_qkv(p, x[:, pos]) for pos in owned]
        keys = torch.cat([_t_rope(k, pos) for (_, k, _), pos in zip(local, owned, strict=True)], dim=2)
        values = torch.cat([v for _, _, v in local], dim=2)
        key_pos = torch.cat(owned)
        outs = []
        for (q, _, _), pos in zip(local, owned, strict=True):
            context = _t_attend(_t_rope(q, pos), keys, values, key_pos <= pos[:, None])
            outs.append(_t_finish(p, x[:, pos], context))
        return torch.cat(outs, dim=1)[:, key_pos.argsort()]

    args = [_layer(342)], _rand(343, 2, 8, 16)
    return (subject, _torch(args)), (_j_decoder, args)


# Optimisers


def optax_adamw_with_step_decay():
    """AdamW from optax, with a halving learning rate and undecayed biases, matches PyTorch's."""

    def subject(p, xs, ys):
        rate = optax.exponential_decay(0.05, transition_steps=2, decay_rate=0.5, staircase=True)
        decayed = {name: w.ndim > 1 for name, w in p.items()}
        return _j_fit(p, xs, ys, optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=decayed))

    def make_optimizer(params):
        groups = [
            {"params": [w for w in params if w.ndim > 1], "weight_decay": 0.1},
            {"params": [w for w in params if w.ndim == 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=0.05, betas=(0.9, 0.95))

    def reference(p, xs, ys):
        return _t_fit(p, xs, ys, make_optimizer, lambda opt: torch.optim.lr_scheduler.StepLR(opt, 2, 0.5))

    args = _training(344)
    return (subject, args), (reference, _torch(args))


def accumulated_clipped_momentum():
    """Hand-written momentum with accumulation over micro-batches and clipping matches the library's."""
    lr, momentum, max_norm = 0.1, 0.9, 0.5

    def subject(p, xs, ys):
        p = _t_leaves(p)
        velocity = [torch.zeros_like(w) for w in p.values()]
        for x, y in zip(xs, ys, strict=True):
            for part_x, part_y in zip(x.chunk(2), y.chunk(2), strict=True):
                (_t_loss(p, part_x, part_y) / 2).backward()
            with torch.no_grad():
                norm = sum(w.grad.square().sum() for w in p.values()).sqrt()
                scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
                for w, v in zip(p.values(), velocity, strict=True):
                    v.mul_(momentum).sub_(lr * scale * w.grad)
                    w.add_(v)
                    w.grad = None
        return _t_values(p)

    def reference(p, xs, ys):
        return _t_fit(p, xs, ys, lambda params: torch.optim.SGD(params, lr, momentum), max_norm=max_norm)

    args = _training(345, steps=3)
    return (subject, _torch(args)), (reference, _torch(args))
