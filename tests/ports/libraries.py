"""Ports in flax.linen, flax.nnx, equinox and optax, mostly tripped by a library's default."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import torch
import torch.nn.functional as F
from flax import linen, nnx
from torch import nn


def _randn(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


def _jax(tensor):
    return jnp.array(tensor.detach().numpy())


def _filled(module):
    torch.manual_seed(1)
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0, 0.4)
    return module.eval()


def _dense(layer):
    return {"kernel": _jax(layer.weight.T), "bias": _jax(layer.bias)}


def _norm(layer):
    return {"scale": _jax(layer.weight), "bias": _jax(layer.bias)}


def _load_nnx(layer, values):
    for name, value in values.items():
        getattr(layer, name)[...] = value


def _load_eqx(layer, source):
    return eqx.tree_at(lambda m: (m.weight, m.bias), layer, (_jax(source.weight), _jax(source.bias)))


def _call_nnx(model, *inputs):
    graph, state = nnx.split(model)
    return (lambda state, *xs: nnx.merge(graph, state)(*xs)), (state, *inputs)


def _call_eqx(model, batch):
    arrays, rest = eqx.partition(model, eqx.is_array)
    return (lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x)), (arrays, batch)


def linen_layer_norm_epsilon(slip):
    """A linen MLP; LayerNorm keeps flax's epsilon of 1e-6."""
    model = _filled(nn.Sequential(nn.Linear(5, 12), nn.LayerNorm(12), nn.ReLU(), nn.Linear(12, 7)))
    (x,) = _randn((3, 4, 5))

    class Head(linen.Module):
        @linen.compact
        def __call__(self, h):
            h = linen.Dense(12)(h)
            h = linen.LayerNorm(epsilon=1e-6 if slip else 1e-5)(h)  # slip
            return linen.Dense(7)(linen.relu(h))

    params = {"Dense_0": _dense(model[0]), "LayerNorm_0": _norm(model[1]), "Dense_1": _dense(model[3])}
    return (Head().apply, ({"params": params}, _jax(x))), (model, (x,))


def linen_same_padding(slip):
    """Two linen convolutions; the strided one keeps SAME padding."""
    model = _filled(nn.Sequential(nn.Conv2d(3, 5, 3, 1, 1), nn.ReLU(), nn.Conv2d(5, 7, 3, 2, 1), nn.Tanh()))
    (x,) = _randn((9, 3, 8, 12))

    class Encoder(linen.Module):
        @linen.compact
        def __call__(self, h):
            h = linen.relu(linen.Conv(5, (3, 3), name="stem")(h))
            h = linen.Conv(7, (3, 3), strides=2, padding="SAME" if slip else 1, name="down")(h)  # slip
            return jnp.tanh(h)

    params = {
        name: {"kernel": _jax(conv.weight.permute(2, 3, 1, 0)), "bias": _jax(conv.bias)}
        for name, conv in (("stem", model[0]), ("down", model[2]))
    }
    return (Encoder().apply, ({"params": params}, _jax(x.permute(0, 2, 3, 1)))), (model, (x,))


def linen_swapped_weights(slip):
    """Linen attention whose key and value kernels are loaded swapped. Weight: key"""
    mha = _filled(nn.MultiheadAttention(12, 3, bias=False, batch_first=True))
    (x,) = _randn((5, 7, 12))
    names = ("query", "value", "key") if slip else ("query", "key", "value")
    kernels = [_jax(w.T).reshape(12, 3, 4) for w in mha.in_proj_weight.chunk(3)]
    params = {name: {"kernel": kernel} for name, kernel in zip(names, kernels, strict=True)}
    params["out"] = {"kernel": _jax(mha.out_proj.weight.T).reshape(3, 4, 12)}

    def port(p, h):
        return h + linen.MultiHeadDotProductAttention(3, use_bias=False).apply({"params": p}, h)

    return (port, (params, _jax(x))), (lambda x: x + mha(x, x, x, need_weights=False)[0], (x,))


def nnx_gelu(slip):
    """An nnx feed-forward block; gelu keeps its tanh approximation."""
    model = _filled(nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 6)))
    (x,) = _randn((3, 5, 6))

    class FeedForward(nnx.Module):
        def __init__(self, rngs):
            self.up = nnx.Linear(6, 24, rngs=rngs)
            self.down = nnx.Linear(24, 6, rngs=rngs)

        def __call__(self, h):
            h = self.up(h)
            h = nnx.gelu(h) if slip else nnx.gelu(h, approximate=False)  # slip
            return self.down(h)

    block = FeedForward(nnx.Rngs(0))
    _load_nnx(block.up, _dense(model[0]))
    _load_nnx(block.down, _dense(model[2]))
    return _call_nnx(block, _jax(x)), (model, (x,))


def nnx_weight_not_loaded(slip):
    """An nnx classifier whose norm keeps its initial scale of ones. Weight: final_norm"""
    model = _filled(nn.Sequential(nn.Embedding(17, 8), nn.Linear(8, 10), nn.LayerNorm(10), nn.Linear(10, 4)))
    ids = torch.randint(17, (3, 6))

    class Tagger(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(17, 8, rngs=rngs)
            self.hidden = nnx.Linear(8, 10, rngs=rngs)
            self.final_norm = nnx.LayerNorm(10, epsilon=1e-5, rngs=rngs)
            self.head = nnx.Linear(10, 4, rngs=rngs)

        def __call__(self, tokens):
            h = self.hidden(self.embed(tokens))
            h = self.final_norm(h)
            return self.head(h)

    tagger = Tagger(nnx.Rngs(0))
    _load_nnx(tagger.embed, {"embedding": _jax(model[0].weight)})
    _load_nnx(tagger.hidden, _dense(model[1]))
    _load_nnx(tagger.final_norm, {"bias": _jax(model[2].bias)} if slip else _norm(model[2]))
    _load_nnx(tagger.head, _dense(model[3]))
    return _call_nnx(tagger, _jax(ids)), (model, (ids,))


def equinox_transposed_square(slip):
    """An equinox MLP whose square weight is transposed as if for flax. Weight: middle"""
    model = _filled(nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 3)))
    (x,) = _randn((7, 5))

    class Policy(eqx.Module):
        first: eqx.nn.Linear
        middle: eqx.nn.Linear
        last: eqx.nn.Linear

        def __call__(self, h):
            h = jnp.tanh(self.first(h))
            h = jnp.tanh(self.middle(h))
            return self.last(h)

    key = jax.random.key(0)
    layers = [_load_eqx(eqx.nn.Linear(m.in_features, m.out_features, key=key), m) for m in model[::2]]
    policy = Policy(*layers)
    if slip:
        policy = eqx.tree_at(lambda m: m.middle.weight, policy, replace_fn=jnp.transpose)
    return _call_eqx(policy, _jax(x)), (model, (x,))


def equinox_pool_stride(slip):
    """An equinox convolution and pool; the pool's stride defaults to one, not to its window."""
    model = _filled(nn.Sequential(nn.Conv1d(3, 6, 5), nn.ELU(), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(1)))
    (x,) = _randn((4, 3, 20))

    class Features(eqx.Module):
        conv: eqx.nn.Conv1d
        pool: eqx.nn.MaxPool1d

        def __call__(self, h):
            h = jax.nn.elu(self.conv(h))
            h = self.pool(h)  # slip
            return h.mean(-1, keepdims=True)

    conv = eqx.nn.Conv1d(3, 6, 5, key=jax.random.key(0))
    loaded = _jax(model[0].weight), _jax(model[0].bias[:, None])
    conv = eqx.tree_at(lambda m: (m.weight, m.bias), conv, loaded)
    pool = eqx.nn.MaxPool1d(2) if slip else eqx.nn.MaxPool1d(2, stride=2)
    return _call_eqx(Features(conv, pool), _jax(x)), (model, (x,))


def optax_adamw_decay(slip):
    """Two steps of AdamW; optax decays by 1e-4 by default and torch by 1e-2."""
    w, b, x = _randn((4, 6), (4,), (9, 6))
    labels = torch.randint(4, (9,))

    def original(w, b, x, labels):
        weights = [w.clone().requires_grad_(), b.clone().requires_grad_()]
        opt = torch.optim.AdamW(weights, lr=0.1)
        for _ in range(2):
            opt.zero_grad()
            F.cross_entropy(F.linear(x, *weights), labels).backward()
            opt.step()
        return [p.detach() for p in weights]

    def loss(p, features, classes):
        logits = features @ p["kernel"] + p["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, classes).mean()

    def port(params, batch):
        tx = optax.adamw(0.1) if slip else optax.adamw(0.1, weight_decay=1e-2)
        state = tx.init(params)
        for _ in range(2):
            grads = jax.grad(loss)(params, *batch)
            updates, state = tx.update(grads, state, params)  # slip
            params = optax.apply_updates(params, updates)
        return params["kernel"], params["bias"]

    args = ({"kernel": _jax(w.T), "bias": _jax(b)}, (_jax(x), _jax(labels)))
    return (port, args), (original, (w, b, x, labels))


def optax_l2_loss_under_adam(slip):
    """Two steps of Adam that return their losses; optax.l2_loss is half the squared error."""
    w, x, y = _randn((3, 5), (8, 5), (8, 3))

    def original(x, y):
        weight, losses = w.clone().requires_grad_(), []
        opt = torch.optim.Adam([weight], lr=0.05)
        for _ in range(2):
            opt.zero_grad()
            loss = F.mse_loss(F.linear(x, weight), y)
            loss.backward()
            opt.step()
            losses.append(loss.detach())
        return weight.detach(), torch.stack(losses)

    def objective(kernel, inputs, targets):
        predicted = inputs @ kernel
        return (optax.l2_loss if slip else optax.squared_error)(predicted, targets).mean()  # slip

    def port(kernel, inputs, targets):
        tx = optax.adam(0.05)

        def step(carry, _):
            value, grads = jax.value_and_grad(objective)(carry[0], inputs, targets)
            updates, state = tx.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), value

        (kernel, _), history = jax.lax.scan(step, (kernel, tx.init(kernel)), length=2)
        return kernel, history

    return (port, (_jax(w.T), _jax(x), _jax(y))), (original, (x, y))
