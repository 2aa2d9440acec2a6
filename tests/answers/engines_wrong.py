"""Programs with one mistake each; the line that has to change is marked."""

import math

import jax
import jax.numpy as jnp
import numpy as np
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
    rotate_half,
    run_optax,
    run_torch_optimizer,
    split_heads,
    tensors,
)

# KV caches


def decode_with_growing_cache():
    """A prefill and three rotary decode steps against one pass over the whole sequence."""
    args = tensors(1, (2, 7, 16), (16, 48), scale=0.6)

    def subject(x, w_qkv):
        past_k, past_v = x.new_zeros(2, 2, 0, 8), x.new_zeros(2, 2, 0, 8)
        outputs = []
        for chunk in x.split([4, 1, 1, 1], dim=1):
            q, k, v = (split_heads(t, 2) for t in (chunk @ w_qkv).chunk(3, dim=-1))
            past_len = past_k.shape[1]  # here
            positions = past_len + torch.arange(chunk.shape[1])
            q, k = rope(q, positions), rope(k, positions)
            past_k = torch.cat([past_k, k], dim=2)
            past_v = torch.cat([past_v, v], dim=2)
            keep = causal(past_k.shape[2])[-chunk.shape[1] :]
            outputs.append(merge_heads(attend(q, past_k, past_v, keep)))
        return torch.cat(outputs, dim=1)

    def reference(x, w_qkv):
        q, k, v = (split_heads(t, 2) for t in (x @ w_qkv).chunk(3, dim=-1))
        return merge_heads(rope_attention(q, k, v))

    return (subject, args), (reference, args)


def paged_cache_decode():
    """One decode step over a paged cache against attention over contiguous keys."""
    args = tensors(2, (2, 1, 8), (2, 10, 8), (2, 10, 8))
    block_size = 4

    def subject(q, k, v):
        block_tables = torch.tensor([[5, 1, 3], [0, 6, 2]])
        k_pool, v_pool = torch.zeros(8 * block_size, 8), torch.zeros(8 * block_size, 8)
        length = k.shape[1]
        positions = torch.arange(length)
        blocks = block_tables[:, positions // block_size]
        slots = blocks * block_tables.shape[1] + positions % block_size  # here
        k_pool[slots.flatten()] = k.flatten(0, 1)
        v_pool[slots.flatten()] = v.flatten(0, 1)
        keys = k_pool.view(-1, block_size, 8)[block_tables].flatten(1, 2)
        values = v_pool.view(-1, block_size, 8)[block_tables].flatten(1, 2)
        return attend(q, keys[:, :length], values[:, :length])

    def reference(q, k, v):
        return attend(q, k, v)

    return (subject, args), (reference, args)


def beam_search_cache_reorder():
    """A beam-search step that reorders its cache against recomputing from the surviving histories."""
    args = tensors(3, (6, 4, 8), (6, 1, 8), (8, 8), (8, 8), scale=0.7)
    parents = [[2, 0, 0], [1, 1, 2]]

    def subject(history, new, w_k, w_v):
        batch, beams = 2, 3
        cache = {"k": history @ w_k, "v": history @ w_v}
        offsets = torch.arange(batch)[:, None] * batch  # here
        beam_idx = (torch.tensor(parents) + offsets).view(batch * beams)
        cache = {name: t.index_select(0, beam_idx) for name, t in cache.items()}
        k = torch.cat([cache["k"], new @ w_k], dim=1)
        v = torch.cat([cache["v"], new @ w_v], dim=1)
        return attend(new, k, v)

    def reference(history, new, w_k, w_v):
        grouped = history.view(2, 3, 4, 8)
        survivors = torch.stack([grouped[b, p] for b, row in enumerate(parents) for p in row])
        full = torch.cat([survivors, new], dim=1)
        return attend(new, full @ w_k, full @ w_v)

    return (subject, args), (reference, args)


def grouped_query_cache():
    """A decode step with two cached key heads for six query heads against the built-in grouped attention."""
    args = tensors(4, (2, 6, 1, 8), (2, 2, 2, 5, 8), (2, 2, 2, 1, 8))

    def subject(q, past_kv, new_kv):
        kv = torch.cat([past_kv, new_kv], dim=3)
        _, batch, kv_heads, length, dim = kv.shape
        n_rep = q.shape[1] // kv_heads
        kv = kv[:, :, None].expand(2, batch, n_rep, kv_heads, length, dim)  # here
        k, v = kv.reshape(2, batch, kv_heads * n_rep, length, dim)
        return merge_heads(attend(q, k, v))

    def reference(q, past_kv, new_kv):
        k, v = torch.cat([past_kv, new_kv], dim=3)
        return merge_heads(F.scaled_dot_product_attention(q, k, v, enable_gqa=True))

    return (subject, args), (reference, args)


def speculative_rollback():
    """Decoding after a partly rejected draft against a pass over only the accepted tokens."""
    args = tensors(5, (5, 8), (3, 8), (1, 8), (8, 16), scale=0.7)
    accepted = 1

    def subject(prompt, draft, correction, w_kv):
        class Cache:
            def __init__(self, capacity):
                self.store = torch.zeros(capacity, 16)
                self.length = 0

            def append(self, kv):
                self.store[self.length : self.length + len(kv)] = kv
                self.length += len(kv)
                return self.store[: self.length].chunk(2, dim=-1)

        cache = Cache(12)
        cache.append(prompt @ w_kv)
        cache.append(draft @ w_kv)
        cache.length -= accepted  # here
        k, v = cache.append(correction @ w_kv)
        return attend(correction, k, v)

    def reference(prompt, draft, correction, w_kv):
        tokens = torch.cat([prompt, draft[:accepted], correction])
        k, v = (tokens @ w_kv).chunk(2, dim=-1)
        return attend(correction, k, v)

    return (subject, args), (reference, args)


def jax_ring_buffer_decode():
    """Scanned decoding with a ring buffer against banded attention."""
    args = arrays(6, (9, 8), (9, 8), (9, 8))
    window = 4

    def subject(q, k, v):
        def step(cache, inputs):
            k_cache, v_cache, index = cache
            q_t, k_t, v_t = inputs
            slot = index  # here
            k_cache = jax.lax.dynamic_update_slice(k_cache, k_t[None], (slot, 0))
            v_cache = jax.lax.dynamic_update_slice(v_cache, v_t[None], (slot, 0))
            filled = jnp.arange(window) <= index
            out = jattend(q_t[None], k_cache, v_cache, filled)
            return (k_cache, v_cache, index + 1), out[0]

        empty = jnp.zeros((window, 8))
        return jax.lax.scan(step, (empty, empty, 0), (q, k, v))[1]

    def reference(q, k, v):
        distance = jnp.arange(9)[:, None] - jnp.arange(9)
        return jattend(q, k, v, (distance >= 0) & (distance < window))

    return (subject, args), (reference, args)


def jax_reused_cache_slot():
    """A new request in a batch slot that an earlier one used, against the new request alone."""
    args = arrays(7, (2, 6, 16), (3, 16), (1, 8))

    def subject(old_kv, new_kv, q):
        cache = jnp.zeros((2, 8, 16)).at[:, :6].set(old_kv)
        lengths = jnp.array([6, 6])
        slot, n = 1, new_kv.shape[0]
        cache = cache.at[slot, :n].set(new_kv)
        lengths = lengths.at[slot].add(n)  # here
        keep = jnp.arange(8)[None, :] < lengths[:, None]
        k, v = jnp.split(cache[slot], 2, axis=-1)
        return jattend(q, k, v, keep[slot])

    def reference(old_kv, new_kv, q):
        k, v = jnp.split(new_kv, 2, axis=-1)
        return jattend(q, k, v)

    return (subject, args), (reference, args)


# Masks


def chunked_prefill():
    """Prefill in chunks of three against one causal pass."""
    args = tensors(8, (2, 9, 8), (2, 9, 8), (2, 9, 8))

    def subject(q, k, v):
        outputs = []
        for start in range(0, q.shape[1], 3):
            end = start + 3
            scores = q[:, start:end] @ k[:, :end].mT * q.shape[-1] ** -0.5
            bias = torch.full((3, end), float("-inf")).triu(diagonal=1)  # here
            probs = F.softmax(scores + bias, dim=-1)
            outputs.append(probs @ v[:, :end])
        return torch.cat(outputs, dim=1)

    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return (subject, args), (reference, args)


def fused_attention_key_mask():
    """Fused attention with a tokenizer-style mask against eager attention."""
    mask = torch.tensor([[1.0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    args = (*tensors(9, (2, 6, 16), (16, 48), (16, 16), scale=0.5), mask)

    def subject(x, w_qkv, w_o, attention_mask):
        q, k, v = (split_heads(t, 4) for t in (x @ w_qkv).chunk(3, dim=-1))
        attn_mask = attention_mask[:, None, None, :].to(q.dtype)  # here
        context = F.scaled_dot_product_attention(q, k, v, attn_mask=attn_mask)
        return x + merge_heads(context) @ w_o

    def reference(x, w_qkv, w_o, attention_mask):
        q, k, v = (split_heads(t, 4) for t in (x @ w_qkv).chunk(3, dim=-1))
        context = attend(q, k, v, attention_mask[:, None, None, :] > 0)
        return x + merge_heads(context) @ w_o

    return (subject, args), (reference, args)


def packed_documents_attention():
    """Attention over three packed documents against each document alone."""
    args = tensors(10, (2, 10, 8), (2, 10, 8), (2, 10, 8))

    def subject(q, k, v):
        cu_seqlens = torch.tensor([0, 3, 8, 10])
        index = torch.arange(q.shape[1])
        document = torch.bucketize(index, cu_seqlens[1:])  # here
        same_document = document[:, None] == document[None, :]
        keep = same_document & (index[:, None] >= index[None, :])
        return attend(q, k, v, keep)

    def reference(q, k, v):
        pieces = zip(*(t.split([3, 5, 2], dim=1) for t in (q, k, v)), strict=True)
        return torch.cat([causal_attention(*piece) for piece in pieces], dim=1)

    return (subject, args), (reference, args)


def alternating_local_layers():
    """Two layers, one local and one global, against a JAX version of the same stack."""
    data = arrays(11, (8, 8), (2, 8, 24), scale=0.6)
    window = 3

    def subject(x, weights):
        ones = torch.ones(len(x), len(x), dtype=torch.bool)
        global_mask = ones.tril()
        too_far = ones.tril(diagonal=-window - 1)  # here
        local_mask = global_mask & ~too_far
        for layer, w in enumerate(weights):
            q, k, v = (F.layer_norm(x, (8,)) @ w).chunk(3, dim=-1)
            x = x + attend(q, k, v, global_mask if layer % 2 else local_mask)
        return x

    def reference(x, weights):
        distance = jnp.arange(8)[:, None] - jnp.arange(8)
        for w, reach in zip(weights, (window, 8), strict=True):
            q, k, v = jnp.split(jax.nn.standardize(x, epsilon=1e-5) @ w, 3, axis=-1)
            x = x + jattend(q, k, v, (distance >= 0) & (distance < reach))
        return x

    return (subject, as_torch(data)), (reference, data)


def jax_prefix_lm():
    """Prefix-LM attention against a bidirectional prefix and a causal suffix worked out separately."""
    args = arrays(12, (2, 7, 8), (2, 7, 8), (2, 7, 8))
    prefix = 3

    def subject(q, k, v):
        index = jnp.arange(q.shape[1])
        is_prefix = index < prefix
        lower = index[:, None] >= index[None, :]
        keep = lower | is_prefix[:, None]  # here
        logits = jnp.einsum("hqd,hkd->hqk", q, k) / math.sqrt(8)
        probs = jax.nn.softmax(jnp.where(keep, logits, -1e30))
        return jnp.einsum("hqk,hkd->hqd", probs, v)

    def reference(q, k, v):
        head = jattend(q[:, :prefix], k[:, :prefix], v[:, :prefix])
        return jnp.concatenate([head, jcausal_attention(q, k, v)[:, prefix:]], axis=1)

    return (subject, args), (reference, args)


def jax_softcapped_attention():
    """Causal attention with soft-capped logits against a PyTorch version."""
    data = arrays(13, (2, 6, 8), (2, 6, 8), (2, 6, 8))
    cap = 3.0

    def subject(q, k, v):
        def softcap(t):
            return cap * jnp.tanh(t / cap)

        logits = jnp.einsum("hqd,hkd->hqk", q * 8**-0.5, k)
        bias = jnp.where(jnp.tri(6, dtype=bool), 0.0, -1e9)
        logits = softcap(logits + bias)  # here
        return jax.nn.softmax(logits, axis=-1) @ v

    def reference(q, k, v):
        scores = torch.tanh(q @ k.mT / math.sqrt(8) / cap) * cap
        return scores.masked_fill(~causal(6), float("-inf")).softmax(dim=-1) @ v

    return (subject, data), (reference, as_torch(data))


# Positions


def interleaved_rotary():
    """Rotary embedding with real tables against the complex-number form."""
    args = tensors(14, (2, 6, 8), (2, 6, 8), (2, 6, 8))

    def subject(q, k, v):
        def rotate_every_two(x):
            return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)

        inv_freq = 1.0 / 10000 ** (torch.arange(0, 8, 2).float() / 8)
        freqs = torch.outer(torch.arange(6).float(), inv_freq)
        emb = torch.cat((freqs, freqs), dim=-1)  # here
        cos, sin = emb.cos(), emb.sin()
        q = q * cos + rotate_every_two(q) * sin
        k = k * cos + rotate_every_two(k) * sin
        return causal_attention(q, k, v)

    def reference(q, k, v):
        angles = torch.outer(torch.arange(6).float(), 10000 ** (-torch.arange(4) / 4))
        cis = torch.polar(torch.ones_like(angles), angles)

        def turn(x):
            return torch.view_as_real(torch.view_as_complex(x.reshape(2, 6, 4, 2)) * cis).flatten(-2)

        return causal_attention(turn(q), turn(k), v)

    return (subject, args), (reference, args)


def partial_rotary():
    """Rotary embedding on half of each head against a JAX version."""
    data = arrays(15, (2, 12, 16), (2, 12, 16))

    def subject(q, k):
        head_dim = q.shape[-1]
        rotary_dim = int(head_dim * 0.5)
        exponent = torch.arange(0, rotary_dim, 2).float() / head_dim  # here
        freqs = torch.outer(torch.arange(q.shape[1]).float(), 1.0 / 10000**exponent)
        emb = torch.cat([freqs, freqs], dim=-1)

        def apply(x):
            x_rot, x_pass = x[..., :rotary_dim], x[..., rotary_dim:]
            x_rot = x_rot * emb.cos() + rotate_half(x_rot) * emb.sin()
            return torch.cat([x_rot, x_pass], dim=-1)

        return apply(q) @ apply(k).mT / math.sqrt(head_dim)

    def reference(q, k):
        q, k = (jnp.concatenate([jrope(t[..., :8], jnp.arange(12)), t[..., 8:]], -1) for t in (q, k))
        return jnp.einsum("hqd,hkd->hqk", q, k) / 4.0

    return (subject, as_torch(data)), (reference, data)


def left_padded_learned_positions():
    """A left-padded batch with learned positions against each prompt alone."""
    args = tensors(16, (3, 6, 8), (10, 8), (8, 24), scale=0.6)
    lengths = [6, 4, 2]

    def subject(x, position_table, w_qkv):
        attention_mask = torch.tensor([[0] * (6 - n) + [1] * n for n in lengths])
        position_ids = attention_mask.cumsum(-1)  # here
        position_ids = position_ids.masked_fill(attention_mask == 0, 1)
        hidden = x + F.embedding(position_ids, position_table)
        q, k, v = (hidden @ w_qkv).chunk(3, dim=-1)
        keep = causal(6) & attention_mask.bool()[:, None, :]
        return attend(q, k, v, keep)[:, -1]

    def reference(x, position_table, w_qkv):
        rows = []
        for row, n in zip(x, lengths, strict=True):
            hidden = row[-n:] + position_table[:n]
            rows.append(causal_attention(*(hidden @ w_qkv).chunk(3, dim=-1))[-1])
        return torch.stack(rows)

    return (subject, args), (reference, args)


def relative_bias_while_decoding():
    """A learned relative bias for the two newest tokens against the last rows of a full pass."""
    args = tensors(17, (2, 7, 8), (2, 7, 8), (2, 7, 8), (5, 2))

    def subject(q, k, v, table):
        q = q[:, -2:]
        q_len, k_len = q.shape[1], k.shape[1]
        context_position = torch.arange(q_len)[:, None]  # here
        memory_position = torch.arange(k_len)[None, :]
        bucket = (context_position - memory_position).clamp(0, len(table) - 1)
        bias = F.embedding(bucket, table).permute(2, 0, 1)
        scores = (q @ k.mT + bias).masked_fill(~causal(k_len)[-q_len:], float("-inf"))
        return scores.softmax(dim=-1) @ v

    def reference(q, k, v, table):
        index = torch.arange(7)
        bias = table[(index[:, None] - index).clamp(0, 4)].permute(2, 0, 1)
        scores = (q @ k.mT + bias).masked_fill(~causal(7), float("-inf"))
        return (scores.softmax(dim=-1) @ v)[:, -2:]

    return (subject, args), (reference, args)


def jax_alibi():
    """Causal attention with ALiBi slopes against a PyTorch version."""
    data = arrays(18, (4, 7, 8), (4, 7, 8), (4, 7, 8))

    def subject(q, k, v):
        heads, length, dim = q.shape
        ratio = 2.0 ** (-8.0 / heads)
        slopes = ratio ** jnp.arange(heads)  # here
        relative = jnp.arange(length)[None, :] - jnp.arange(length)[:, None]
        logits = jnp.einsum("hqd,hkd->hqk", q, k) / math.sqrt(dim)
        logits = logits + slopes[:, None, None] * relative
        return jax.nn.softmax(jnp.where(relative <= 0, logits, -jnp.inf)) @ v

    def reference(q, k, v):
        slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])
        distance = torch.arange(7)[:, None] - torch.arange(7)
        bias = (-slopes.view(4, 1, 1) * distance).masked_fill(distance < 0, float("-inf"))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)

    return (subject, data), (reference, as_torch(data))


def jax_packed_sinusoids():
    """Sinusoidal positions for packed documents against each document alone."""
    args = arrays(19, (9, 8), (8, 8))

    def embed(positions):
        angles = positions[:, None] * jnp.exp(-math.log(10000.0) * jnp.arange(4) / 4)
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)

    def subject(x, w):
        lengths = jnp.array([4, 2, 3])
        segment_ids = jnp.repeat(jnp.arange(3), lengths, total_repeat_length=9)
        starts = jnp.concatenate([jnp.zeros(1, jnp.int32), lengths[:-1]])  # here
        positions = jnp.arange(9) - starts[segment_ids]
        return jax.nn.gelu((x + embed(positions)) @ w)

    def reference(x, w):
        documents = [d + embed(jnp.arange(len(d))) for d in jnp.split(x, [4, 6])]
        return jax.nn.gelu(jnp.concatenate(documents) @ w)

    return (subject, args), (reference, args)


# Padding


def last_token_reward():
    """A reward head on a left-padded batch against each sequence alone."""
    args = tensors(20, (3, 6, 8), (8, 8), (8, 2))
    lengths = [3, 6, 5]

    def subject(x, w, head):
        mask = torch.tensor([[0] * (6 - n) + [1] * n for n in lengths])
        hidden = torch.tanh(x @ w)
        hidden = hidden + attend(hidden, hidden, hidden, causal(6) & mask.bool()[:, None])
        last = mask.sum(dim=1) - 1  # here
        pooled = hidden[torch.arange(len(x)), last]
        return pooled @ head

    def reference(x, w, head):
        rows = []
        for row, n in zip(x, lengths, strict=True):
            hidden = torch.tanh(row[-n:] @ w)
            rows.append((hidden + causal_attention(hidden, hidden, hidden))[-1])
        return torch.stack(rows) @ head

    return (subject, args), (reference, args)


def padded_sequence_logprobs():
    """Summed next-token log-probabilities of a padded batch against each sequence alone."""
    args = tensors(21, (3, 6, 8), (8, 11), scale=0.7)
    rows = [[4, 7, 2, 9, 1, 3], [5, 5, 8, 1], [6, 2, 10]]

    def subject(hidden, lm_head):
        ids = torch.tensor([row + [0] * (6 - len(row)) for row in rows])
        attention_mask = ids != 0
        logprobs = (hidden @ lm_head)[:, :-1].log_softmax(dim=-1)
        token_logprobs = logprobs.gather(-1, ids[:, 1:, None]).squeeze(-1)
        loss_mask = attention_mask[:, :-1]  # here
        return (token_logprobs * loss_mask).sum(dim=-1)

    def reference(hidden, lm_head):
        totals = []
        for h, row in zip(hidden, rows, strict=True):
            logits = h[: len(row) - 1] @ lm_head
            totals.append(-F.cross_entropy(logits, torch.tensor(row[1:]), reduction="sum"))
        return torch.stack(totals)

    return (subject, args), (reference, args)


def padded_convolution_stack():
    """Two convolutions and mean pooling over a padded batch against each utterance alone."""
    args = tensors(22, (3, 4, 8), (2, 4, 4, 3), (2, 4), scale=0.7)
    lengths = [8, 5, 3]

    def subject(x, kernels, biases):
        mask = (torch.arange(8) < torch.tensor(lengths)[:, None]).float()[:, None]
        x = x * mask
        for kernel, bias in zip(kernels, biases, strict=True):
            x = F.gelu(F.conv1d(x, kernel, bias, padding=1))  # here
        return (x * mask).sum(dim=-1) / mask.sum(dim=-1)

    def reference(x, kernels, biases):
        pooled = []
        for row, n in zip(x, lengths, strict=True):
            h = row[None, :, :n]
            for kernel, bias in zip(kernels, biases, strict=True):
                h = F.gelu(F.conv1d(h, kernel, bias, padding=1))
            pooled.append(h.mean(dim=-1))
        return torch.cat(pooled)

    return (subject, args), (reference, args)


def jax_padded_vocabulary():
    """Cross-entropy with the vocabulary padded to a multiple of eight against the plain one."""
    args = arrays(23, (6, 8), (11, 8), scale=0.6)
    labels = np.array([3, 10, 0, 7, 7, 1])

    def subject(hidden, embedding):
        vocab = embedding.shape[0]
        table = jnp.pad(embedding, ((0, -vocab % 8), (0, 0)))
        logits = hidden @ table.T
        real = jnp.arange(table.shape[0]) < vocab
        logits = jnp.where(real, logits, 0.0)  # here
        log_z = jax.nn.logsumexp(logits, axis=-1)
        return log_z - jnp.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]

    def reference(hidden, embedding):
        return optax.softmax_cross_entropy_with_integer_labels(jnp.dot(hidden, embedding.T), labels)

    return (subject, args), (reference, args)


def jax_backward_rnn_with_padding():
    """The backward half of a bidirectional RNN on a padded batch against each sequence alone."""
    args = arrays(24, (3, 5, 4), (4, 6), (6, 6), scale=0.6)
    lengths = (5, 3, 2)

    def subject(x, w_x, w_h):
        valid = jnp.arange(5)[:, None] < jnp.array(lengths)

        def cell(h, inputs):
            x_t, valid_t = inputs
            new_h = jnp.tanh(x_t @ w_x + h @ w_h)
            return jnp.where(valid_t[:, None], new_h, h), None

        steps = (jnp.flip(jnp.swapaxes(x, 0, 1), axis=0), valid)  # here
        final, _ = jax.lax.scan(cell, jnp.zeros((3, 6)), steps)
        return final

    def reference(x, w_x, w_h):
        finals = []
        for row, n in zip(x, lengths, strict=True):
            h = jnp.zeros(6)
            for t in reversed(range(n)):
                h = jnp.tanh(jnp.dot(row[t], w_x) + h @ w_h)
            finals.append(h)
        return jnp.stack(finals)

    return (subject, args), (reference, args)


# Expert routing


def sorted_expert_dispatch():
    """Tokens sorted by expert and put back against the dense mixture."""
    args = tensors(25, (7, 8), (8, 4), (4, 8, 12), (4, 12, 8), scale=0.6)

    def subject(x, router, w_in, w_out):
        weights, experts = (x @ router).softmax(dim=-1).topk(2, dim=-1)
        weights = weights / weights.sum(dim=-1, keepdim=True)
        order = experts.flatten().argsort(stable=True)
        counts = experts.flatten().bincount(minlength=4).tolist()
        groups = x[order // 2].split(counts)
        outputs = torch.cat([F.silu(g @ w_in[e]) @ w_out[e] for e, g in enumerate(groups)])
        restored = outputs[order]  # here
        return (restored.view(len(x), 2, -1) * weights[..., None]).sum(dim=1)

    return (subject, args), (dense_moe, args)


def looped_experts():
    """A loop over experts against the dense mixture."""
    args = tensors(26, (8, 8), (8, 4), (4, 8, 12), (4, 12, 8), scale=0.6)

    def subject(x, router, w_in, w_out):
        top_logits, selected = (x @ router).topk(2, dim=-1)
        routing_weights = top_logits.softmax(dim=-1)
        expert_mask = F.one_hot(selected, num_classes=4).permute(2, 1, 0)
        final = torch.zeros_like(x)
        for e in range(4):
            rank, token = torch.where(expert_mask[e])
            y = F.silu(x[token] @ w_in[e]) @ w_out[e]
            y = y * routing_weights[token, rank, None]
            final.index_copy_(0, token, y)  # here
        return final

    return (subject, args), (dense_moe, args)


def bias_corrected_router():
    """Sigmoid routing whose balancing bias only steers the choice, against a JAX version."""
    data = arrays(27, (6, 8), (8, 6), (6,), (6, 8, 8), scale=0.5)

    def subject(x, router, correction, experts):
        scores = torch.sigmoid(x @ router)
        scores_for_choice = scores + correction
        chosen = scores_for_choice.topk(2, dim=-1).indices
        weights = scores_for_choice.gather(1, chosen)  # here
        weights = 2.5 * weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        outputs = torch.einsum("td,tkdh->tkh", x, experts[chosen])
        return (weights[..., None] * outputs).sum(dim=1)

    def reference(x, router, correction, experts):
        scores = jax.nn.sigmoid(jnp.dot(x, router))
        _, chosen = jax.lax.top_k(scores + correction, 2)
        gates = scores * jax.nn.one_hot(chosen, 6).sum(axis=1)
        gates = 2.5 * gates / gates.sum(axis=-1, keepdims=True)
        return jnp.einsum("te,td,edh->th", gates, x, experts)

    return (subject, as_torch(data)), (reference, data)


def load_balancing_loss():
    """The auxiliary balancing loss of two layers against a sum over experts."""
    args = tensors(28, (2, 10, 8), (2, 8, 4))

    def subject(hidden, routers):
        losses = []
        for h, router in zip(hidden, routers, strict=True):
            probs = F.softmax(h @ router, dim=-1)
            assigned = F.one_hot(probs.topk(2, dim=-1).indices, 4).float()
            tokens_per_expert = assigned.sum(dim=1).mean(dim=0)
            prob_per_expert = probs.mean()  # here
            losses.append(4 * torch.sum(tokens_per_expert * prob_per_expert))
        return torch.stack(losses)

    def reference(hidden, routers):
        probs = torch.bmm(hidden, routers).softmax(dim=-1)
        chosen = probs.topk(2, dim=-1).indices
        return 4 * sum((chosen == e).any(-1).float().mean(1) * probs[..., e].mean(1) for e in range(4))

    return (subject, args), (reference, args)


def jax_switch_capacity():
    """Top-1 dispatch with a capacity of three against a token-by-token PyTorch loop."""
    data = arrays(29, (12, 8), (8, 3), (3, 8, 8), scale=0.7)
    capacity = 3

    def subject(x, router, experts):
        probs = jax.nn.softmax(jnp.dot(x, router))
        assignment = jax.nn.one_hot(probs.argmax(axis=-1), 3, dtype=jnp.int32)
        queue = jnp.cumsum(assignment, axis=0)  # here
        dispatch = jax.nn.one_hot(queue, capacity) * assignment[..., None]
        inputs = jnp.einsum("tec,td->ecd", dispatch, x)
        outputs = jnp.tanh(jnp.einsum("ecd,edh->ech", inputs, experts))
        combine = dispatch * probs[..., None]
        return x + jnp.einsum("tec,ech->th", combine, outputs)

    def reference(x, router, experts):
        gates, chosen = (x @ router).softmax(dim=-1).max(dim=-1)
        used, rows = [0, 0, 0], []
        for token, gate, e in zip(x, gates, chosen.tolist(), strict=True):
            used[e] += 1
            rows.append(token + gate * torch.tanh(token @ experts[e]) if used[e] <= capacity else token)
        return torch.stack(rows)

    return (subject, data), (reference, as_torch(data))


def jax_flattened_top2():
    """Top-2 routing over a flat list of token and expert pairs against the dense PyTorch mixture."""
    data = arrays(30, (6, 8), (8, 4), (4, 8, 12), (4, 12, 8), scale=0.6)

    def subject(x, router, w_in, w_out):
        tokens = x.shape[0]
        top_logits, chosen = jax.lax.top_k(jnp.dot(x, router), 2)
        gates = jax.nn.softmax(top_logits).reshape(-1, 1)
        expert_ids = chosen.reshape(-1)
        token_ids = jnp.tile(jnp.arange(tokens), 2)  # here
        inputs = jnp.take(x, token_ids, axis=0)
        hidden = jax.nn.silu(jnp.einsum("nd,ndh->nh", inputs, jnp.take(w_in, expert_ids, axis=0)))
        outputs = jnp.einsum("nh,nhd->nd", hidden, jnp.take(w_out, expert_ids, axis=0))
        return jax.ops.segment_sum(gates * outputs, token_ids, num_segments=tokens)

    return (subject, data), (dense_moe, as_torch(data))


# Sharding


def tensor_parallel_mlp():
    """An MLP split over two ranks against the whole one."""
    args = tensors(31, (5, 8), (16, 8), (16,), (8, 16), (8,), scale=0.6)

    def subject(x, w_up, b_up, w_down, b_down):
        world_size = 2
        partials = []
        for rank in range(world_size):
            local = slice(rank * 8, (rank + 1) * 8)
            hidden = F.gelu(F.linear(x, w_up[local], b_up[local]))
            partials.append(F.linear(hidden, w_down[:, local], b_down))  # here
        reduced = torch.stack(partials).sum(dim=0)
        return F.layer_norm(x + reduced, (8,))

    def reference(x, w_up, b_up, w_down, b_down):
        hidden = F.gelu(F.linear(x, w_up, b_up))
        return F.layer_norm(x + F.linear(hidden, w_down, b_down), (8,))

    return (subject, args), (reference, args)


def sharded_fused_gate_up():
    """A fused gate and up projection loaded onto two ranks against the whole SwiGLU."""
    args = tensors(32, (5, 8), (24, 8), (8, 12), scale=0.6)

    def subject(x, gate_up, down):
        tp = 2
        gate_up_shards = gate_up.view(tp, 2, -1, 8)  # here
        down_shards = down.chunk(tp, dim=1)
        out = torch.zeros_like(x)
        for w_fused, w_down in zip(gate_up_shards, down_shards, strict=True):
            gate, up = F.linear(x, w_fused.flatten(0, 1)).chunk(2, dim=-1)
            out += F.linear(F.silu(gate) * up, w_down)
        return out

    def reference(x, gate_up, down):
        gate, up = F.linear(x, gate_up).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, down)

    return (subject, args), (reference, args)


def vocab_parallel_embedding():
    """An embedding split by rows over three ranks against the whole table."""
    args = tensors(33, (12, 8), (8,))
    tokens = [[1, 4, 11, 7, 0], [8, 3, 5, 9, 2]]

    def subject(table, gain):
        ids = torch.tensor(tokens)
        partials = []
        for rank, shard in enumerate(table.chunk(3)):
            start = rank * len(shard)
            end = start + len(shard)
            outside = (ids < start) | (ids > end)  # here
            local_ids = (ids - start).clamp(0, len(shard) - 1)
            partials.append(F.embedding(local_ids, shard).masked_fill(outside[..., None], 0.0))
        return F.rms_norm(sum(partials), (8,), gain, eps=1e-6)

    def reference(table, gain):
        return F.rms_norm(F.embedding(torch.tensor(tokens), table), (8,), gain, eps=1e-6)

    return (subject, args), (reference, args)


def ring_attention_merge():
    """Attention accumulated over three key shards against attention over all keys."""
    args = tensors(34, (2, 4, 8), (2, 9, 8), (2, 9, 8))

    def subject(q, k, v):
        running_max = torch.full((2, 4, 1), float("-inf"))
        denominator = torch.zeros(2, 4, 1)
        acc = torch.zeros_like(q)
        for k_shard, v_shard in zip(k.chunk(3, dim=1), v.chunk(3, dim=1), strict=True):
            scores = q @ k_shard.mT / math.sqrt(8)
            new_max = torch.maximum(running_max, scores.amax(dim=-1, keepdim=True))
            correction = torch.exp(running_max - new_max)
            p = torch.exp(scores - new_max)
            denominator = denominator + p.sum(dim=-1, keepdim=True)  # here
            acc = acc * correction + p @ v_shard
            running_max = new_max
        return acc / denominator

    def reference(q, k, v):
        return attend(q, k, v)

    return (subject, args), (reference, args)


def jax_synced_batch_norm():
    """Batch norm over four mapped replicas against batch norm of the whole batch."""
    args = arrays(35, (12, 6), (6, 6), (6,))

    def subject(x, w, gain):
        def replica(batch):
            h = batch @ w
            mean = jax.lax.pmean(h.mean(axis=0), "data")
            var = jax.lax.pmean(h.var(axis=0), "data")  # here
            return jax.nn.relu((h - mean) * jax.lax.rsqrt(var + 1e-5) * gain)

        return jax.vmap(replica, axis_name="data")(x.reshape(4, 3, 6)).reshape(12, 6)

    def reference(x, w, gain):
        h = jnp.dot(x, w)
        return jax.nn.relu((h - h.mean(axis=0)) * jax.lax.rsqrt(h.var(axis=0) + 1e-5) * gain)

    return (subject, args), (reference, args)


# Optimisers


def handwritten_adamw():
    """Four hand-written AdamW steps against torch.optim."""
    args = tensors(36, (4, 6), (4, 4, 6))
    lr, beta1, beta2, eps, decay = 0.05, 0.9, 0.95, 1e-8, 0.1

    def subject(param, grads):
        param = param.clone()
        exp_avg, exp_avg_sq = torch.zeros_like(param), torch.zeros_like(param)
        for step, grad in enumerate(grads, start=1):
            param.mul_(1 - lr * decay)
            exp_avg.lerp_(grad, 1 - beta1)
            exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            correction1 = 1 - beta1**step
            correction2 = 1 - beta2**step
            denom = (exp_avg_sq.sqrt() / correction2).add_(eps)  # here
            param.addcdiv_(exp_avg, denom, value=-lr / correction1)
        return param

    def reference(param, grads):
        def make(params):
            return torch.optim.AdamW(params, lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay)

        return run_torch_optimizer(make, param, grads)

    return (subject, args), (reference, args)


def clipped_momentum_sgd():
    """Momentum SGD with global-norm clipping against the optax chain."""
    data = arrays(37, (4, 5), (5,), (3, 4, 5), (3, 5))

    def subject(w, b, w_grads, b_grads):
        params = [w.clone(), b.clone()]
        buffers = [torch.zeros_like(p) for p in params]
        for grads in zip(w_grads, b_grads, strict=True):
            norms = torch.stack([g.norm() for g in grads])
            total_norm = norms.sum()  # here
            clip = (2.0 / (total_norm + 1e-6)).clamp(max=1.0)
            for p, buf, g in zip(params, buffers, grads, strict=True):
                buf.mul_(0.9).add_(g * clip)
                p.sub_(buf, alpha=0.2)
        return tuple(params)

    def reference(w, b, w_grads, b_grads):
        tx = optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.2, momentum=0.9))
        return run_optax(tx, (w, b), zip(w_grads, b_grads, strict=True))

    return (subject, as_torch(data)), (reference, data)


def accumulated_token_loss():
    """An SGD step accumulated over micro-batches of unequal token counts against one large batch."""
    args = tensors(38, (3, 4, 6), (6, 5))
    targets = [[1, 4, 0, 2], [3, -100, -100, -100], [2, 2, -100, -100]]

    def subject(x, w):
        w = w.detach().clone().requires_grad_()
        labels = torch.tensor(targets)
        counts = (labels != -100).sum(dim=1)
        for features, target, count in zip(x, labels, counts, strict=True):
            loss = F.cross_entropy(features @ w, target, reduction="sum")
            loss = loss / (count * len(x))  # here
            loss.backward()
        return (w - 0.5 * w.grad).detach()

    def reference(x, w):
        w = w.detach().clone().requires_grad_()
        F.cross_entropy(x.flatten(0, 1) @ w, torch.tensor(targets).flatten()).backward()
        return (w - 0.5 * w.grad).detach()

    return (subject, args), (reference, args)


def jax_assembled_adamw():
    """AdamW assembled from optax pieces against torch.optim."""
    data = arrays(39, (4, 5), (3, 4, 5))

    def subject(params, grads):
        adam = optax.scale_by_adam(b1=0.9, b2=0.99)
        state = adam.init(params)
        for grad in grads:
            direction, state = adam.update(grad, state)
            update = -0.05 * direction - 0.1 * params  # here
            params = optax.apply_updates(params, update)
        return params

    def reference(param, grads):
        def make(params):
            return torch.optim.AdamW(params, lr=0.05, betas=(0.9, 0.99), weight_decay=0.1)

        return run_torch_optimizer(make, param, grads)

    return (subject, data), (reference, as_torch(data))


def jax_scanned_lion():
    """Lion in a scan against optax."""
    args = arrays(40, (5, 6), (6, 5, 6))
    lr, b1, b2, decay = 0.05, 0.9, 0.99, 0.1

    def subject(params, grads):
        def step(carry, grad):
            p, momentum = carry
            direction = jnp.sign(b1 * momentum + (1 - b1) * grad)
            p = p - lr * (direction + decay * p)
            momentum = b1 * momentum + (1 - b1) * grad  # here
            return (p, momentum), None

        (params, _), _ = jax.lax.scan(step, (params, jnp.zeros_like(params)), grads)
        return params

    def reference(params, grads):
        return run_optax(optax.lion(lr, b1=b1, b2=b2, weight_decay=decay), params, grads)

    return (subject, args), (reference, args)
