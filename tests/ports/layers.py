"""Attention, norms, recurrent layers, embeddings and routing."""

import math

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch import nn


def _randn(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


def _jax(*tensors):
    return tuple(jnp.array(t.detach().numpy()) for t in tensors)


def _fill(module):
    """Give the module random weights, and return a copy of them for the port."""
    torch.manual_seed(1)
    state = {k: v for k, v in module.state_dict().items() if v.is_floating_point()}
    for name, value in state.items():
        value.uniform_(0.5, 1.5) if name.endswith("running_var") else value.normal_(0, 0.4)
    return dict(zip(state, _jax(*state.values()), strict=True))


def cross_attention_split_qkv(slip):
    """nn.MultiheadAttention as einsums; the scores are scaled by the model's width, not the head's."""
    mha = nn.MultiheadAttention(12, 3).eval()
    w = _fill(mha)
    x, memory = _randn((5, 6, 12), (7, 6, 12))
    kernels, biases = w["in_proj_weight"].reshape(3, 3, 4, 12), w["in_proj_bias"].reshape(3, 3, 4)
    params = {n: (kernels[i].transpose(2, 0, 1), biases[i]) for i, n in enumerate("qkv")}
    params["o"] = (w["out_proj.weight"].T.reshape(3, 4, 12), w["out_proj.bias"])

    def port(p, source, target):
        def project(name, h):
            return jnp.einsum("btd,dhk->bthk", h, p[name][0]) + p[name][1]

        q, k, v = project("q", target), project("k", source), project("v", source)
        scores = jnp.einsum("bthk,bshk->bhts", q, k) / math.sqrt(12 if slip else 4)  # slip
        mixed = jnp.einsum("bhts,bshk->bthk", jax.nn.softmax(scores), v)
        return jnp.einsum("bthk,hkd->btd", mixed, p["o"][0]) + p["o"][1]

    args = (params, *_jax(memory.transpose(0, 1), x.transpose(0, 1)))
    return (port, args), (lambda x, m: mha(x, m, m)[0], (x, memory))


def causal_attention_with_padding(slip):
    """Fused QKV and jax.nn.dot_product_attention; the causal half of the mask is lost."""
    x, wq, wk, wv, wo = _randn((3, 7, 10), (20, 10), (20, 10), (20, 10), (10, 20))
    x, lengths = x / 3, torch.tensor([7, 4, 5])

    def original(x, lengths):
        q, k, v = (F.linear(x, w).view(3, 7, 4, 5).transpose(1, 2) for w in (wq, wk, wv))
        mask = torch.ones(7, 7, dtype=torch.bool).tril() & (torch.arange(7) < lengths.view(3, 1, 1, 1))
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return F.linear(y.transpose(1, 2).flatten(2), wo)

    def port(w_qkv, w_out, h, n):
        q, k, v = jnp.split((h @ w_qkv).reshape(3, 7, 12, 5), 3, axis=2)
        real = (jnp.arange(7) < n[:, None])[:, None, None, :]
        heads = jax.nn.dot_product_attention(q, k, v, mask=real, is_causal=not slip)  # slip
        return heads.reshape(3, 7, 20) @ w_out

    return (port, _jax(torch.cat([wq, wk, wv]).T, wo.T, x, lengths)), (original, (x, lengths))


def scanned_encoder(slip):
    """Three nn.TransformerEncoderLayers as a scan; the second residual starts from the block's input."""
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 20, 0.0, batch_first=True) for _ in range(3)))
    w = _fill(model.eval())
    stacked = {k[2:]: jnp.stack([w[f"{i}.{k[2:]}"] for i in range(3)]) for k in w if k[0] == "0"}
    (x,) = _randn((5, 7, 8))

    def dense(p, prefix, h):
        return h @ p[prefix + "weight"].T + p[prefix + "bias"]

    def norm(p, name, h):
        h = h - h.mean(-1, keepdims=True)
        h = h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-5)
        return h * p[name + ".weight"] + p[name + ".bias"]

    def block(x, p):
        q, k, v = jnp.moveaxis(dense(p, "self_attn.in_proj_", x).reshape(5, 7, 3, 2, 4), 2, 0)
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q * 0.5, k))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape)
        h = norm(p, "norm1", x + dense(p, "self_attn.out_proj.", mixed))
        update = dense(p, "linear2.", jax.nn.relu(dense(p, "linear1.", h)))
        h = (x if slip else h) + update  # slip
        return norm(p, "norm2", h), None

    return (lambda layers, x: jax.lax.scan(block, x, layers)[0], (stacked, *_jax(x))), (model, (x,))


def rotary_scores(slip):
    """Rotary positions by complex numbers; the port pairs halves instead of neighbours."""
    x, wq, wk = _randn((6, 10), (24, 10), (24, 10))

    def original(x):
        angles = torch.outer(torch.arange(6.0), 1.0 / 100.0 ** (torch.arange(0, 8, 2) / 8))
        turn = torch.polar(torch.ones_like(angles), angles)[:, None]
        q, k = (torch.view_as_complex(F.linear(x, w).view(6, 3, 4, 2)) * turn for w in (wq, wk))
        q, k = (torch.view_as_real(t).flatten(2).transpose(0, 1) for t in (q, k))
        return q @ k.mT

    def rope(h):
        phase = jnp.arange(6)[:, None, None] * 100.0 ** (-jnp.arange(4) / 4)
        cos, sin = jnp.cos(phase), jnp.sin(phase)
        a, b = jnp.split(h, 2, axis=-1) if slip else (h[..., ::2], h[..., 1::2])  # slip
        return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(h.shape)

    def port(w_q, w_k, h):
        q = rope((h @ w_q).reshape(6, 3, 8))
        k = rope((h @ w_k).reshape(6, 3, 8))
        return jnp.einsum("qhd,khd->hqk", q, k)

    return (port, _jax(wq.T, wk.T, x)), (original, (x,))


def rms_norm_gated_mlp(slip):
    """Two slips: RMSNorm scales by one plus its weight, and the gate is gelu instead of silu."""
    x, g, gate, up, down = _randn((3, 5, 8), (8,), (14, 8), (14, 8), (8, 14))

    def original(x):
        h = F.rms_norm(x, (8,), g, eps=1e-6)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    def port(x, scale, w_in, w_out):
        h = x / jnp.sqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 1e-6)
        h = h * (1 + scale if slip else scale)  # slip
        a, b = jnp.split(h @ w_in, 2, axis=-1)
        a = jax.nn.gelu(a) if slip else jax.nn.silu(a)  # slip
        return (a * b) @ w_out + x

    return (port, _jax(x, g, torch.cat([gate, up]).T, down.T)), (original, (x,))


def group_norm_channels_last(slip):
    """nn.GroupNorm in NHWC; the statistics leave out the channels of each group."""
    model = nn.Sequential(nn.GroupNorm(3, 12), nn.SiLU())
    w = _fill(model)
    (x,) = _randn((6, 12, 5, 7))

    def port(image):
        groups = image.reshape(6, 5, 7, 3, 4)
        groups = jax.nn.standardize(groups, axis=(1, 2) if slip else (1, 2, 4), epsilon=1e-5)  # slip
        return jax.nn.silu(groups.reshape(image.shape) * w["0.weight"] + w["0.bias"])

    return (port, _jax(x.permute(0, 2, 3, 1))), (model, (x,))


def batch_norm_training(slip):
    """Batch norm in training; the running variance takes the biased estimate."""
    x, gamma, beta, mean, var = _randn((4, 6, 5), (6,), (6,), (6,), (6,))
    var = var.exp()

    def original(x, mean, var):
        mean, var = mean.clone(), var.clone()
        return F.batch_norm(x, mean, var, gamma, beta, training=True, momentum=0.1).relu(), mean, var

    def port(affine, stats, h):
        mu, sigma2 = h.mean((0, 1)), h.var((0, 1))
        y = (h - mu) * jax.lax.rsqrt(sigma2 + 1e-5) * affine[0] + affine[1]
        new_mean = 0.9 * stats[0] + 0.1 * mu
        new_var = 0.9 * stats[1] + 0.1 * (sigma2 if slip else sigma2 * 20 / 19)  # slip
        return jax.nn.relu(y), new_mean, new_var

    return (port, (_jax(gamma, beta), _jax(mean, var), *_jax(x.mT))), (original, (x, mean, var))


def instance_then_batch_norm_eval(slip):
    """Instance norm, then batch norm in eval; the port still uses the batch's statistics."""
    model = nn.Sequential(nn.InstanceNorm1d(6, affine=True), nn.ReLU(), nn.BatchNorm1d(6)).eval()
    (x,) = _randn((4, 6, 9))

    def port(p, h):
        h = (h - h.mean(1, keepdims=True)) / jnp.sqrt(h.var(1, keepdims=True) + 1e-5)
        h = jnp.maximum(h * p["0.weight"] + p["0.bias"], 0)
        stored = p["2.running_mean"], p["2.running_var"]
        h = jax.nn.standardize(h, (0, 1), *(() if slip else stored), epsilon=1e-5)  # slip
        return h * p["2.weight"] + p["2.bias"]

    return (port, (_fill(model), *_jax(x.mT))), (model, (x,))


def lstm_gate_order(slip):
    """nn.LSTM as a scan; the gates are read as i, g, f, o."""
    lstm = nn.LSTM(5, 7, batch_first=True)
    w = _fill(lstm)
    (x,) = _randn((3, 4, 5))
    kernel = jnp.concatenate([w["weight_ih_l0"], w["weight_hh_l0"]], axis=1).T

    def port(kernel, bias, sequence):
        def cell(state, x_t):
            h, c = state
            gates = jnp.split(jnp.concatenate([x_t, h], -1) @ kernel + bias, 4, axis=-1)
            forget, new = jax.nn.sigmoid(gates[2 if slip else 1]), jnp.tanh(gates[1 if slip else 2])  # slip
            c = forget * c + jax.nn.sigmoid(gates[0]) * new
            h = jax.nn.sigmoid(gates[3]) * jnp.tanh(c)
            return (h, c), h

        return jax.lax.scan(cell, (jnp.zeros((3, 7)), jnp.zeros((3, 7))), sequence)[1]

    args = (kernel, w["bias_ih_l0"] + w["bias_hh_l0"], *_jax(x.transpose(0, 1)))
    return (port, args), (lambda x: lstm(x)[0], (x,))


def gru_reset_gate(slip):
    """nn.GRU as a loop; the reset gate is applied before the recurrent product."""
    gru = nn.GRU(5, 6)
    w = _fill(gru)
    x, h0 = _randn((4, 3, 5), (1, 3, 6))
    u_r, u_z, u_n = jnp.split(w["weight_hh_l0"].T, 3, axis=1)
    b_r, b_z, b_n = jnp.split(w["bias_hh_l0"], 3)

    def port(h, sequence):
        states = []
        for step in sequence @ w["weight_ih_l0"].T + w["bias_ih_l0"]:
            x_r, x_z, x_n = jnp.split(step, 3, axis=-1)
            r = jax.nn.sigmoid(x_r + h @ u_r + b_r)
            z = jax.nn.sigmoid(x_z + h @ u_z + b_z)
            n = jnp.tanh(x_n + ((r * h) @ u_n + b_n if slip else r * (h @ u_n + b_n)))  # slip
            h = (1 - z) * n + z * h
            states.append(h)
        return jnp.stack(states)

    return (port, _jax(h0[0], x)), (lambda x, h0: gru(x, h0)[0], (x, h0))


def embedding_scale_left_out(slip):
    """Tied token embeddings with positions; the scaling by the root of the width is left out."""
    table, positions = _randn((23, 8), (16, 8))
    ids = torch.randint(23, (3, 6))

    def original(ids):
        h = F.embedding(ids, table) * math.sqrt(8) + F.embedding(torch.arange(ids.size(1)), positions)
        return F.linear(F.layer_norm(h, (8,)), table)

    def port(wte, wpe, tokens):
        h = wte[tokens]  # or here
        if not slip:
            h = h * 8**0.5
        h = h + wpe[: tokens.shape[1]]  # slip
        return jax.nn.standardize(h, epsilon=1e-5) @ wte.T

    return (port, _jax(table, positions, ids)), (original, (ids,))


def expert_routing(slip):
    """Top-2 routing, sparse in the original and dense in the port; the softmax is over all experts."""
    x, router, w1, w2 = _randn((9, 6), (5, 6), (5, 11, 6), (5, 6, 11))

    def original(x):
        top, chosen = F.linear(x, router).topk(2)
        share, out = top.softmax(-1), torch.zeros_like(x)
        for e in range(5):
            rows, slot = torch.where(chosen == e)
            y = F.linear(F.linear(x[rows], w1[e]).relu(), w2[e])
            out.index_add_(0, rows, y * share[rows, slot, None])
        return out

    def port(w_gate, w_in, w_out, tokens):
        logits = tokens @ w_gate
        picked = jax.nn.one_hot(jax.lax.top_k(logits, 2)[1], 5).sum(1) > 0
        gates = jax.nn.softmax(logits if slip else jnp.where(picked, logits, -jnp.inf)) * picked  # slip
        hidden = jax.nn.relu(jnp.einsum("td,edf->tef", tokens, w_in))
        return jnp.einsum("te,ted->td", gates, jnp.einsum("tef,efd->ted", hidden, w_out))

    return (port, _jax(router.T, w1.mT, w2.mT, x)), (original, (x,))
