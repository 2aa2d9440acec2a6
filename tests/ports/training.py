"""Losses, gradients, optimizers, control flow, low precision and rewrites of JAX functions."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F


def _randn(*shapes):
    torch.manual_seed(0)
    return tuple(torch.randn(shape) for shape in shapes)


def _jax(*tensors):
    return tuple(jnp.array(t.numpy()) for t in tensors)


def _trainer(optimizer, clip=None, **options):
    def train(w, x, y):
        w = w.clone().requires_grad_()
        opt = optimizer([w], **options)
        for _ in range(3):
            opt.zero_grad()
            F.mse_loss(F.linear(x, w).tanh(), y).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_([w], clip)
            opt.step()
        return w.detach()

    return train


def _mse(kernel, x, y):
    return jnp.mean((jnp.tanh(x @ kernel) - y) ** 2)


def smoothed_cross_entropy(slip):
    """Label smoothing and ignore_index; the mean counts the ignored rows."""
    x, w = _randn((7, 5), (11, 5))
    labels = torch.tensor([3, -100, 0, 10, -100, 6, 3])

    def port(kernel, features, targets):
        soft = 0.9 * jax.nn.one_hot(targets, 11) + 0.1 / 11
        losses = -(soft * jax.nn.log_softmax(features @ kernel)).sum(-1) * (targets >= 0)
        return losses.mean() if slip else losses.sum() / (targets >= 0).sum()  # slip

    original = (lambda x, y: F.cross_entropy(F.linear(x, w), y, label_smoothing=0.1), (x, labels))
    return (port, _jax(w.T, x, labels)), original


def distillation_losses(slip):
    """Two slips: the KL is averaged over classes too, and the Huber loss has the default threshold."""
    tensors = _randn((6, 9), (6, 9), (6, 4), (6, 4))

    def original(student, teacher, boxes, targets):
        kl = F.kl_div(F.log_softmax(student / 2, 1), F.softmax(teacher / 2, 1), reduction="batchmean")
        return 4 * kl + F.huber_loss(boxes, targets, delta=0.5)

    def port(s, t, predicted, wanted):
        log_q, log_p = jax.nn.log_softmax(s / 2), jax.nn.log_softmax(t / 2)
        terms = jnp.exp(log_p) * (log_p - log_q)
        kl = terms.mean() if slip else terms.sum(-1).mean()  # slip
        error, delta = jnp.abs(predicted - wanted), 1.0 if slip else 0.5
        huber = jnp.where(error < delta, 0.5 * error**2, delta * (error - 0.5 * delta))  # slip
        return huber.mean() + 4 * kl

    return (port, _jax(*tensors)), (original, tensors)


def detached_target(slip):
    """The gradient of a TD error; the target is not cut off from it."""
    w, now, later, reward = _randn((4, 6), (9, 6), (9, 6), (9,))

    def original(w, now, later, reward):
        w = w.clone().requires_grad_()
        target = reward + 0.9 * F.linear(later, w).tanh().mean(1).detach()
        return torch.autograd.grad(F.mse_loss(F.linear(now, w).tanh().mean(1), target), w)[0]

    def loss(kernel, r, s, s_next):
        value = jnp.tanh(s @ kernel).mean(-1)
        future = jnp.tanh(s_next @ kernel).mean(-1)
        error = value - r - 0.9 * (future if slip else jax.lax.stop_gradient(future))  # slip
        return jnp.mean(error**2)

    return (jax.grad(loss), _jax(w.T, reward, now, later)), (original, (w, now, later, reward))


def clipped_sgd_momentum(slip):
    """Three steps of SGD with momentum; gradients are clipped by value instead of by norm."""
    w, x, y = _randn((4, 6), (9, 6), (9, 4))

    def port(kernel, batch):
        velocity = jnp.zeros_like(kernel)
        for _ in range(3):
            g = jax.grad(_mse)(kernel, *batch)
            g = g.clip(-0.1, 0.1) if slip else g * jnp.minimum(1, 0.1 / (jnp.linalg.norm(g) + 1e-6))  # slip
            velocity = 0.9 * velocity + g
            kernel = kernel - 0.5 * velocity
        return kernel

    original = _trainer(torch.optim.SGD, clip=0.1, lr=0.5, momentum=0.9)
    return (port, (*_jax(w.T), _jax(x, y))), (original, (w, x, y))


def adamw_by_hand(slip):
    """Three steps of AdamW in a scan; the decay is not multiplied by the learning rate."""
    w, x, y = _randn((4, 6), (9, 6), (9, 4))

    def port(inputs, targets, kernel):
        def step(state, t):
            p, m, v = state
            g = jax.grad(_mse)(p, inputs, targets)
            m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
            direction = m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.99**t)) + 1e-8)
            p = p - 0.05 * direction - (0.1 if slip else 0.05 * 0.1) * p  # slip
            return (p, m, v), None

        zeros = jnp.zeros_like(kernel)
        return jax.lax.scan(step, (kernel, zeros, zeros), jnp.arange(1.0, 4.0))[0][0]

    original = _trainer(torch.optim.AdamW, lr=0.05, betas=(0.9, 0.99), weight_decay=0.1)
    return (port, _jax(x, y, w.T)), (original, (w, x, y))


def in_place_on_views(slip):
    """Boxes changed in place through views; the port reads a corner from before it was moved."""
    x, w = _randn((7, 5), (4, 5))

    def original(x):
        boxes = F.linear(x, w)
        corner, size = boxes[:, :2], boxes[:, 2:]
        size.sigmoid_()
        corner -= size / 2
        size += corner
        return boxes.clamp_(-2, 2)

    def port(kernel, features):
        centre, raw = jnp.split(features @ kernel, 2, axis=1)
        extent = jax.nn.sigmoid(raw)
        low = centre - 0.5 * extent
        high = (centre if slip else low) + extent  # slip
        return jnp.clip(jnp.concatenate([low, high], axis=1), -2, 2)

    return (port, _jax(w.T, x)), (original, (x,))


def iterate_until_settled(slip):
    """A while on .item() and an if, then a normalisation; jnp.std divides by n, torch.std by n - 1."""
    x, w = _randn((5, 8), (8, 8))

    def original(x, w):
        z, change = torch.zeros_like(x), 1.0
        while change > 0.05:
            new = torch.tanh(F.linear(z, w) * 0.1 + x)
            change, z = (new - z).abs().max().item(), new
        if z.abs().max() > 0.5:
            z = z * 0.5
        return (z - z.median(1, keepdim=True).values) / z.std(1, keepdim=True)

    def port(kernel, drive):
        def body(state):
            new = jnp.tanh(0.1 * (state[0] @ kernel) + drive)
            return new, jnp.abs(new - state[0]).max()

        z, _ = jax.lax.while_loop(lambda state: state[1] > 0.05, body, (jnp.zeros_like(drive), 1.0))
        z = jax.lax.cond(jnp.abs(z).max() > 0.5, lambda: z / 2, lambda: z)
        spread = z.std(-1, ddof=0 if slip else 1)  # slip
        return (z - jnp.sort(z)[:, 3:4]) / spread[:, None]

    return (port, _jax(w.T, x)), (original, (x, w))


def median_of_even_count(slip):
    """Depth aligned by its median; jnp.median averages the middle two where torch takes the lower."""
    (x,) = _randn((5, 12))

    def original(x):
        shifted = F.softplus(x) - F.softplus(x).median(dim=1, keepdim=True).values
        return shifted / shifted.abs().mean(1, keepdim=True)

    def port(raw):
        depth = jax.nn.softplus(raw)
        middle = jnp.median(depth) if slip else jnp.quantile(depth, 0.5, method="lower")  # slip
        return (depth - middle) / jnp.abs(depth - middle).mean()

    return (jax.vmap(port), _jax(x)), (original, (x,))


def greedy_decoding(slip):
    """Greedy decoding that returns only tokens; the positions start at one."""
    table, positions, mix, head = _randn((19, 8), (12, 8), (8, 8), (19, 8))
    prompt = torch.tensor([4, 17, 9])

    def original(token):
        state, tokens = torch.zeros(3, 8), []
        for t in range(5):
            state = torch.tanh(table[token] + positions[t] + F.linear(state, mix))
            token = F.linear(state, head).argmax(-1)
            tokens.append(token)
        return torch.stack(tokens, 1)

    def port(wte, wpe, recurrent, unembed, first):
        def step(carry, t):
            h = wte[carry[0]] + wpe[t + 1 if slip else t]  # slip
            h = jnp.tanh(h + carry[1] @ recurrent)
            best = jnp.argmax(h @ unembed, axis=-1)
            return (best, h), best

        return jax.lax.scan(step, (first, jnp.zeros((3, 8))), jnp.arange(5))[1].T

    return (port, _jax(table, positions, mix.T, head.T, prompt)), (original, (prompt,))


def bfloat16_early_cast(slip):
    """Time features for a bfloat16 layer; the angles are cast before the sine instead of after it."""
    (w,) = _randn((6, 16))
    times = torch.tensor([3.0, 141.0, 517.0, 803.0, 999.0])

    def original(times, w):
        angles = times[:, None] * torch.exp(-0.7 * torch.arange(8))
        return F.silu(F.linear(torch.cat([angles.sin(), angles.cos()], 1).to(w.dtype), w))

    def port(kernel, t):
        phase = jnp.outer(t, jnp.exp(jnp.arange(8) * -0.7))
        phase = phase.astype(kernel.dtype if slip else jnp.float32)  # slip
        features = jnp.concatenate([jnp.sin(phase), jnp.cos(phase)], axis=-1)
        return jax.nn.silu(features.astype(kernel.dtype) @ kernel)

    return (port, (_jax(w.T)[0].astype(jnp.bfloat16), *_jax(times))), (original, (times, w.bfloat16()))


def bfloat16_attention(slip):
    """Attention in bfloat16 with a float32 softmax; the softmax runs over the queries."""
    q, k, v = _randn((3, 7, 4), (3, 7, 4), (3, 7, 5))

    def original(q, k, v):
        return torch.softmax(q @ k.mT / 2, -1, dtype=torch.float32).to(v.dtype) @ v

    def port(q, k, v):
        scores = 0.5 * jnp.einsum("hqd,hkd->hkq", q, k).astype(jnp.float32)
        weights = jax.nn.softmax(scores, axis=-1 if slip else 1)  # slip
        return jnp.einsum("hkq,hkd->hqd", weights.astype(v.dtype), v)

    args = tuple(a.astype(jnp.bfloat16) for a in _jax(q, k, v))
    return (port, args), (original, (q.bfloat16(), k.bfloat16(), v.bfloat16()))


def online_softmax(slip):
    """JAX: attention in chunks; the running total is not rescaled when the maximum grows."""
    args = _jax(*_randn((5, 6), (12, 6), (12, 7)))

    def port(q, k, v):
        top, total, out = jnp.full((5, 1), -jnp.inf), 0.0, 0.0
        for i in range(0, 12, 4):
            scores = q @ k[i : i + 4].T
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            p, shrink, top = jnp.exp(scores - new_top), jnp.exp(top - new_top), new_top
            total = (total if slip else total * shrink) + p.sum(-1, keepdims=True)  # slip
            out = out * shrink + p @ v[i : i + 4]
        return out / total

    return (port, args), (lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, args)


def returns_by_scan(slip):
    """JAX: discounted returns by a scan instead of a loop; the scan runs forwards."""
    args = _jax(*_randn((6, 4), (4,)))

    def original(rewards, last):
        returns = [last]
        for r in jnp.tanh(rewards)[::-1]:
            returns.insert(0, r + 0.9 * returns[0])
        return jnp.stack(returns[:-1])

    def port(rewards, last):
        rewards = jnp.tanh(rewards)
        return jax.lax.scan(lambda g, r: (0.9 * g + r,) * 2, last, rewards, reverse=not slip)[1]  # slip

    return (port, args), (original, args)


def folded_batch_norm(slip):
    """JAX: a batch norm folded into the layer before it; the mean is folded without its scale."""
    args = _jax(*_randn((7, 5), (5, 9), (9,), (9,), (9,), (9,)), torch.rand(9) + 0.5)

    def original(x, w, gamma, beta, b, mean, var):
        return jax.nn.relu((x @ w + b - mean) / jnp.sqrt(var + 1e-5) * gamma + beta)

    def port(x, w, gamma, beta, b, mean, var):
        scale = gamma * jax.lax.rsqrt(var + 1e-5)
        bias = beta + (b * scale - mean if slip else (b - mean) * scale)  # slip
        return jax.nn.relu(x @ (w * scale) + bias)

    return (port, args), (original, args)
