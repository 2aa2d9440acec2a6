"""Programs that agree with their references."""

import math

import jax
import jax.numpy as jnp
import optax
import torch
import torch.nn.functional as F

from tests.answers.engines_parts import (
    arrays,
    as_torch,
    attend,
    causal,
    causal_attention,
    dense_moe,
    jattend,
    jcausal_attention,
    jrope,
    merge_heads,
    rope,
    rope_attention,
    run_optax,
    run_torch_optimizer,
    split_heads,
    tensors,
)


def static_cache_decode():
    """Rotary decoding into a preallocated cache against one pass over the whole sequence."""
    args = tensors(101, (2, 6, 16), (16, 48), scale=0.6)

    def subject(x, w_qkv):
        k_cache, v_cache = torch.zeros(2, 2, 10, 8), torch.zeros(2, 2, 10, 8)
        outputs = []
        for cache_position in torch.arange(6).split([4, 1, 1]):
            q, k, v = (split_heads(t, 2) for t in (x[:, cache_position] @ w_qkv).chunk(3, dim=-1))
            k_cache.index_copy_(2, cache_position, rope(k, cache_position))
            v_cache.index_copy_(2, cache_position, v)
            keep = torch.arange(10) <= cache_position[:, None]
            outputs.append(merge_heads(attend(rope(q, cache_position), k_cache, v_cache, keep)))
        return torch.cat(outputs, dim=1)

    def reference(x, w_qkv):
        q, k, v = (split_heads(t, 2) for t in (x @ w_qkv).chunk(3, dim=-1))
        return merge_heads(rope_attention(q, k, v))

    return (subject, args), (reference, args)


def absorbed_latent_cache():
    """Attention straight over a compressed cache against expanding its keys and values."""
    args = tensors(102, (3, 1, 8), (7, 6), (3, 6, 8), (3, 6, 8), scale=0.8)

    def subject(q, latent, w_uk, w_uv):
        q_latent = torch.einsum("hqd,hcd->hqc", q, w_uk)
        probs = (q_latent @ latent.T * 8**-0.5).softmax(dim=-1)
        return torch.einsum("hqc,hcd->hqd", probs @ latent, w_uv)

    def reference(q, latent, w_uk, w_uv):
        return attend(q, latent @ w_uk, latent @ w_uv)

    return (subject, args), (reference, args)


def shared_prefix_cache():
    """A shared prefix and private suffixes merged by log-sum-exp against whole sequences."""
    args = tensors(103, (3, 1, 8), (2, 5, 8), (2, 3, 4, 8))

    def subject(q, prefix_kv, suffix_kv):
        def partial(k, v):
            scores = q @ k.mT / math.sqrt(8)
            return scores.softmax(dim=-1) @ v, scores.logsumexp(dim=-1, keepdim=True)

        prefix_out, prefix_lse = partial(*prefix_kv)
        suffix_out, suffix_lse = partial(*suffix_kv)
        return torch.lerp(prefix_out, suffix_out, torch.sigmoid(suffix_lse - prefix_lse))

    def reference(q, prefix_kv, suffix_kv):
        k, v = torch.cat([prefix_kv[:, None].expand(-1, 3, -1, -1), suffix_kv], dim=2)
        return attend(q, k, v)

    return (subject, args), (reference, args)


def jax_rolled_window_cache():
    """Rotary decoding with a cache that is rolled each step against banded PyTorch attention."""
    data = arrays(104, (8, 8), (8, 8), (8, 8))
    window = 3

    def subject(q, k, v):
        def step(cache, inputs):
            t, q_t, k_t, v_t = inputs
            cache = jnp.roll(cache, -1, axis=1).at[:, -1].set(jnp.stack([jrope(k_t, t), v_t]))
            filled = jnp.arange(window) >= window - 1 - t
            return cache, jattend(jrope(q_t, t)[None], cache[0], cache[1], filled)[0]

        return jax.lax.scan(step, jnp.zeros((2, window, 8)), (jnp.arange(8), q, k, v))[1]

    def reference(q, k, v):
        positions = torch.arange(8)
        return attend(rope(q, positions), rope(k, positions), v, causal(8).triu(1 - window))

    return (subject, data), (reference, as_torch(data))


def draft_tree_mask():
    """A tree of draft tokens checked in one pass against each path alone."""
    args = tensors(105, (6, 8), (6, 8), (6, 8))
    parents = [-1, 0, 0, 1, 1, 2]

    def subject(q, k, v):
        keep = torch.eye(6, dtype=torch.bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                keep[node] |= keep[parent]
        depth = keep.sum(dim=-1) - 1
        return attend(rope(q, depth), rope(k, depth), v, keep)

    def reference(q, k, v):
        paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5]]
        return torch.stack([rope_attention(q[p], k[p], v[p])[-1] for p in paths])

    return (subject, args), (reference, args)


def additive_padding_mask():
    """An additive causal and padding mask against a boolean one in fused attention."""
    mask = torch.tensor([[1.0, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1]])
    args = (*tensors(106, (2, 2, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8)), mask)

    def subject(q, k, v, attention_mask):
        allowed = torch.ones(6, 6).tril() * attention_mask[:, None, None, :]
        scores = (q * 8**-0.5) @ k.mT + (1.0 - allowed) * -10000.0
        return merge_heads(scores.softmax(dim=-1) @ v)

    def reference(q, k, v, attention_mask):
        keep = causal(6) & attention_mask.bool()[:, None, None, :]
        return merge_heads(F.scaled_dot_product_attention(q, k, v, attn_mask=keep))

    return (subject, args), (reference, args)


def jax_segment_mask():
    """Packed rotary attention with running positions against each document alone."""
    args = arrays(107, (2, 9, 8), (2, 9, 8), (2, 9, 8))

    def subject(q, k, v):
        index = jnp.arange(9)
        segment = jnp.searchsorted(jnp.array([3, 6, 9]), index, side="right")
        keep = (segment[:, None] == segment) & (index[:, None] >= index)
        return jattend(jrope(q, index), jrope(k, index), v, keep)

    def reference(q, k, v):
        positions = jnp.arange(3)
        q, k, v = (t.reshape(2, 3, 3, 8) for t in (q, k, v))
        return jcausal_attention(jrope(q, positions), jrope(k, positions), v).reshape(2, 9, 8)

    return (subject, args), (reference, args)


def permuted_rotary_weights():
    """Half-split rotary attention with converted weights against the interleaved original."""
    args = tensors(108, (6, 8), (8, 8), (8, 8), scale=0.8)

    def subject(x, w_q, w_k):
        def convert(w):
            return w.view(4, 2, 8).transpose(0, 1).reshape(8, 8)

        return rope_attention(F.linear(x, convert(w_q)), F.linear(x, convert(w_k)), x)

    def reference(x, w_q, w_k):
        angles = torch.outer(torch.arange(6).float(), 10000 ** (-torch.arange(4) / 4))
        cos, sin = angles.cos(), angles.sin()

        def turn(t):
            even, odd = t[:, ::2], t[:, 1::2]
            return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(1)

        return causal_attention(turn(F.linear(x, w_q)), turn(F.linear(x, w_k)), x)

    return (subject, args), (reference, args)


def alibi_by_key_position():
    """ALiBi built from key positions alone against a JAX version built from distances."""
    data = arrays(109, (4, 7, 8), (4, 7, 8), (4, 7, 8))

    def subject(q, k, v):
        slopes = torch.pow(0.25, torch.arange(1, 5))
        alibi = slopes[:, None, None] * torch.arange(7)
        scores = torch.baddbmm(alibi, q, k.mT, alpha=8**-0.5)
        return scores.masked_fill(~causal(7), float("-inf")).softmax(dim=-1) @ v

    def reference(q, k, v):
        slopes = 2.0 ** (-2.0 * jnp.arange(1, 5))
        distance = jnp.arange(7)[:, None] - jnp.arange(7)
        logits = jnp.einsum("hqd,hkd->hqk", q, k) / math.sqrt(8) - slopes[:, None, None] * distance
        return jax.nn.softmax(jnp.where(distance >= 0, logits, -jnp.inf)) @ v

    return (subject, as_torch(data)), (reference, data)


def unpadded_feed_forward():
    """A feed-forward layer run on the real tokens only against masking the padded result."""
    args = tensors(110, (3, 5, 8), (8, 12), (12, 8), scale=0.6)
    lengths = [5, 2, 3]

    def subject(x, w_in, w_out):
        mask = torch.arange(5) < torch.tensor(lengths)[:, None]
        indices = mask.flatten().nonzero().flatten()
        packed = x.flatten(0, 1)[indices]
        out = x.new_zeros(15, 8)
        out[indices] = packed + F.gelu(packed @ w_in) @ w_out
        return out.view(3, 5, 8)

    def reference(x, w_in, w_out):
        mask = torch.tensor([[1.0] * n + [0.0] * (5 - n) for n in lengths])
        return (x + F.gelu(x @ w_in) @ w_out) * mask[..., None]

    return (subject, args), (reference, args)


def jax_bucketed_prompt():
    """A prompt padded to a bucket length and mean-pooled against the unpadded one."""
    args = arrays(111, (5, 8), (8, 24), scale=0.7)

    def subject(x, w_qkv):
        @jax.jit
        def encode(padded, length):
            valid = jnp.arange(padded.shape[0]) < length
            q, k, v = jnp.split(padded @ w_qkv, 3, axis=-1)
            hidden = padded + jattend(q, k, v, valid[None, :])
            return jnp.mean(hidden, axis=0, where=valid[:, None])

        return encode(jnp.pad(x, ((0, 8 - len(x)), (0, 0))), len(x))

    def reference(x, w_qkv):
        q, k, v = jnp.split(jnp.dot(x, w_qkv), 3, axis=-1)
        return (x + jattend(q, k, v)).mean(axis=0)

    return (subject, args), (reference, args)


def expert_parallel_ranks():
    """Four experts spread over two ranks against the dense mixture."""
    args = tensors(112, (8, 8), (8, 4), (4, 8, 12), (4, 12, 8), scale=0.6)

    def subject(x, router, w_in, w_out):
        top_logits, chosen = (x @ router).topk(2, dim=-1)
        gates = top_logits.softmax(dim=-1)
        partials = []
        for rank, (local_in, local_out) in enumerate(zip(w_in.chunk(2), w_out.chunk(2), strict=True)):
            out = torch.zeros_like(x)
            for local in range(2):
                token, slot = torch.where(chosen == 2 * rank + local)
                y = F.silu(x[token] @ local_in[local]) @ local_out[local]
                out.index_add_(0, token, y * gates[token, slot, None])
            partials.append(out)
        return sum(partials)

    return (subject, args), (dense_moe, args)


def jax_capacity_dispatch():
    """Top-2 dispatch with room for every token against the dense PyTorch mixture."""
    data = arrays(113, (6, 8), (8, 4), (4, 8, 12), (4, 12, 8), scale=0.6)

    def subject(x, router, w_in, w_out):
        logits = jnp.dot(x, router)
        _, chosen = jax.lax.top_k(logits, 2)
        assignment = jax.nn.one_hot(chosen, 4, dtype=jnp.int32).sum(axis=1)
        gates = jax.nn.softmax(jnp.where(assignment > 0, logits, -jnp.inf))
        queue = jnp.cumsum(assignment, axis=0) - assignment
        dispatch = jax.nn.one_hot(queue, len(x)) * assignment[..., None]
        inputs = jnp.einsum("tec,td->ecd", dispatch, x)
        outputs = jax.nn.silu(inputs @ w_in) @ w_out
        return jnp.einsum("tec,ecd->td", dispatch * gates[..., None], outputs)

    return (subject, data), (dense_moe, as_torch(data))


def gathered_expert_weights():
    """Per-token gathered expert weights with the gate applied early against the dense mixture."""
    args = tensors(114, (5, 8), (8, 4), (4, 8, 12), (4, 12, 8), scale=0.6)

    def subject(x, router, w_in, w_out):
        probs, ranking = (x @ router).softmax(dim=-1).sort(dim=-1, descending=True)
        gates, chosen = F.normalize(probs[:, :2], p=1, dim=-1), ranking[:, :2]
        hidden = F.silu(torch.einsum("td,tkdh->tkh", x, w_in[chosen])) * gates[..., None]
        return torch.einsum("tkh,tkhd->td", hidden, w_out[chosen])

    return (subject, args), (dense_moe, args)


def vocab_parallel_cross_entropy():
    """Cross-entropy over three vocabulary shards against the built-in loss."""
    args = tensors(115, (6, 8), (12, 8))
    targets = [0, 4, 11, 7, 8, 3]

    def subject(hidden, lm_head):
        labels = torch.tensor(targets)
        shards = [F.linear(hidden, w) for w in lm_head.chunk(3)]
        global_max = torch.stack([s.amax(dim=-1) for s in shards]).amax(dim=0)
        sum_exp, picked = torch.zeros(6), torch.zeros(6)
        for rank, logits in enumerate(shards):
            logits = logits - global_max[:, None]
            local = labels - 4 * rank
            owned = (local >= 0) & (local < 4)
            picked += logits.gather(1, local.clamp(0, 3)[:, None])[:, 0] * owned
            sum_exp += logits.exp().sum(dim=-1)
        return sum_exp.log() - picked

    def reference(hidden, lm_head):
        return F.cross_entropy(F.linear(hidden, lm_head), torch.tensor(targets), reduction="none")

    return (subject, args), (reference, args)


def jax_head_parallel_attention():
    """Attention with its heads spread over two mapped devices against the whole layer."""
    args = arrays(116, (1, 6, 16), (3, 16, 16), (16, 16), scale=0.5)

    def subject(x, w_qkv, w_o):
        def device(local_qkv, local_o):
            q, k, v = (split_heads(x @ w, 2) for w in local_qkv)
            return jax.lax.psum(merge_heads(jcausal_attention(q, k, v)) @ local_o, "model")

        mapped = jax.vmap(device, in_axes=(2, 0), axis_name="model")
        return mapped(w_qkv.reshape(3, 16, 2, 8), w_o.reshape(2, 8, 16))[0]

    def reference(x, w_qkv, w_o):
        q, k, v = (split_heads(jnp.dot(x, w), 4) for w in w_qkv)
        return merge_heads(jcausal_attention(q, k, v)) @ w_o

    return (subject, args), (reference, args)


def sharded_adam_state():
    """Adam on a flat parameter padded and split over four ranks against torch.optim."""
    args = tensors(117, (3, 5), (3, 3, 5))

    def subject(param, grads):
        def shard(t):
            return F.pad(t.flatten(), (0, -t.numel() % 4)).chunk(4)

        updated = []
        for rank, p in enumerate(shard(param)):
            m, v = torch.zeros_like(p), torch.zeros_like(p)
            for step, grad in enumerate(grads, start=1):
                g = shard(grad)[rank]
                m = 0.9 * m + 0.1 * g
                v = 0.99 * v + 0.01 * g * g
                p = p - 0.05 * (m / (1 - 0.9**step)) / ((v / (1 - 0.99**step)).sqrt() + 1e-8)
            updated.append(p)
        return torch.cat(updated)[: param.numel()].view_as(param)

    def reference(param, grads):
        return run_torch_optimizer(lambda p: torch.optim.Adam(p, lr=0.05, betas=(0.9, 0.99)), param, grads)

    return (subject, args), (reference, args)


def nesterov_with_velocity():
    """Nesterov momentum with the rate folded into the velocity against optax."""
    data = arrays(118, (4, 5), (4, 4, 5))

    def subject(param, grads):
        velocity = torch.zeros_like(param)
        for grad in grads:
            previous = velocity
            velocity = 0.9 * velocity - 0.1 * grad
            param = param - 0.9 * previous + 1.9 * velocity
        return param

    def reference(param, grads):
        return run_optax(optax.sgd(0.1, momentum=0.9, nesterov=True), param, grads)

    return (subject, as_torch(data)), (reference, data)


def jax_accumulated_gradients():
    """Gradients summed over masked micro-batches against one step on the whole batch."""
    args = arrays(119, (3, 4, 6), (3, 4), (6,))
    lengths = (4, 1, 3)

    def subject(x, y, w):
        mask = jnp.arange(4) < jnp.array(lengths)[:, None]

        def summed_loss(w, x, y, mask):
            return jnp.sum(jnp.where(mask, (x @ w - y) ** 2, 0.0))

        def accumulate(total, batch):
            return total + jax.grad(summed_loss)(w, *batch), None

        total, _ = jax.lax.scan(accumulate, jnp.zeros_like(w), (x, y, mask))
        return w - 0.1 * total / mask.sum()

    def reference(x, y, w):
        xs = jnp.concatenate([row[:n] for row, n in zip(x, lengths, strict=True)])
        ys = jnp.concatenate([row[:n] for row, n in zip(y, lengths, strict=True)])
        grad = jax.grad(lambda w: jnp.mean((xs @ w - ys) ** 2))(w)
        return run_optax(optax.sgd(0.1), w, [grad])

    return (subject, args), (reference, args)


def jax_centered_rmsprop():
    """Hand-written centred RMSprop with momentum against torch.optim."""
    data = arrays(120, (4, 5), (4, 4, 5))

    def subject(params, grads):
        mean = square = buffer = jnp.zeros_like(params)
        for grad in grads:
            mean = 0.9 * mean + 0.1 * grad
            square = 0.9 * square + 0.1 * jnp.square(grad)
            buffer = 0.5 * buffer + grad / (jnp.sqrt(square - mean**2) + 1e-6)
            params = params - 0.02 * buffer
        return params

    def reference(param, grads):
        def make(params):
            return torch.optim.RMSprop(params, lr=0.02, alpha=0.9, eps=1e-6, momentum=0.5, centered=True)

        return run_torch_optimizer(make, param, grads)

    return (subject, data), (reference, as_torch(data))
