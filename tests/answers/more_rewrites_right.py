"""PyTorch rewrites that compute the same mathematics as their references and differ only by rounding.

Every public function returns ``(rewrite_fn, rewrite_args), (reference_fn, reference_args)``.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


def _trained(module):
    """Move every parameter and running statistic off its initial value, and switch to eval mode."""
    with torch.no_grad():
        for param in module.parameters():
            param.add_(0.15 * torch.randn_like(param))
        for name, buffer in module.named_buffers():
            if name.endswith("running_mean"):
                buffer.normal_(0.0, 0.5)
            elif name.endswith("running_var"):
                buffer.uniform_(0.4, 1.8)
    return module.eval()


def _weight(*shape):
    return torch.randn(*shape) / math.sqrt(shape[-1])


def _split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def _join_heads(x):
    return x.transpose(1, 2).flatten(2)


def latent_attention_absorbed():
    """Latent attention with the up-projections absorbed into query and output, against expanded keys."""
    torch.manual_seed(201)

    def expanded(x, wq, w_down, w_key, w_value, wo):
        latent = F.rms_norm(F.linear(x, w_down), (12,), eps=1e-6)
        q = _split_heads(F.linear(x, wq), 4)
        k, v = _split_heads(F.linear(latent, w_key), 4), _split_heads(F.linear(latent, w_value), 4)
        return F.linear(_join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)), wo)

    def absorbed(x, wq, w_down, w_key, w_value, wo):
        latent = F.rms_norm(x @ w_down.T, (12,), eps=1e-6)
        q = torch.einsum("bshd,hdc->bshc", (x @ wq.T).unflatten(-1, (4, 8)), w_key.view(4, 8, 12))
        scores = torch.einsum("bshc,btc->bhst", q, latent) * 8**-0.5
        scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(1)
        context = torch.einsum("bhst,btc->bshc", scores.softmax(-1), latent)
        return torch.einsum("bshc,hdc->bshd", context, w_value.view(4, 8, 12)).flatten(2) @ wo.T

    weights = (_weight(32, 24), _weight(12, 24), _weight(32, 12), _weight(32, 12), _weight(24, 32))
    args = (torch.randn(2, 9, 24), *weights)
    return (absorbed, args), (expanded, args)


def online_attention_with_sinks():
    """Base-two online attention with a learned sink per head, against a softmax with an extra column."""
    torch.manual_seed(202)

    def extra_column(q, k, v, sinks):
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        column = sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat((scores, column), dim=-1).softmax(-1)[..., :-1] @ v

    def online(q, k, v, sinks):
        log2e = math.log2(math.e)
        q = q * (log2e / math.sqrt(q.shape[-1]))
        peak = (sinks * log2e).view(1, -1, 1, 1).expand(*q.shape[:3], 1)
        total, acc = torch.ones_like(peak), torch.zeros_like(q)
        for keys, values in zip(k.split(8, dim=2), v.split(8, dim=2), strict=True):
            scores = q @ keys.mT
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            carry, weights = torch.exp2(peak - new_peak), torch.exp2(scores - new_peak)
            total = total * carry + weights.sum(-1, keepdim=True)
            acc = acc * carry + weights @ values
            peak = new_peak
        return acc / total

    args = (torch.randn(2, 3, 6, 8), torch.randn(2, 3, 21, 8), torch.randn(2, 3, 21, 8), torch.randn(3))
    return (online, args), (extra_column, args)


def three_branches_in_one_kernel():
    """Three normalised branches collapsed into one convolution, against the multi-branch block."""
    torch.manual_seed(203)

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Sequential(nn.Conv2d(6, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6))
            self.point = nn.Sequential(nn.Conv2d(6, 6, 1, bias=False), nn.BatchNorm2d(6))
            self.skip = nn.BatchNorm2d(6)

        def forward(self, x):
            return F.relu(self.wide(x) + self.point(x) + self.skip(x))

    blocks = _trained(nn.Sequential(Branches(), Branches()))

    def fold(kernel, bn):
        gain = bn.weight / (bn.running_var + bn.eps).sqrt()
        return kernel * gain[:, None, None, None], bn.bias - gain * bn.running_mean

    def collapsed(x):
        identity = torch.eye(6, dtype=x.dtype).view(6, 6, 1, 1)
        for block in blocks:
            k3, b3 = fold(block.wide[0].weight, block.wide[1])
            k1, b1 = fold(block.point[0].weight, block.point[1])
            k0, b0 = fold(identity, block.skip)
            x = F.conv2d(x, k3 + F.pad(k1 + k0, (1, 1, 1, 1)), b3 + b1 + b0, padding=1).relu()
        return x

    x = torch.randn(2, 6, 8, 8)
    return (collapsed, (x,)), (blocks, (x,))


def decomposed_adapter_merged():
    """A magnitude-and-direction adapter merged into its weight, against rescaling the activations."""
    torch.manual_seed(204)

    def unmerged(x, weight, bias, down, up, magnitude):
        ratio = magnitude / torch.linalg.vector_norm(weight + 2.0 * up @ down, dim=1)
        base = F.linear(x, weight)
        return base + bias + (ratio - 1) * base + ratio * 2.0 * F.linear(F.linear(x, down), up)

    def merged(x, weight, bias, down, up, magnitude):
        direction = F.normalize(torch.addmm(weight, up, down, alpha=2.0), dim=1)
        return F.linear(x, magnitude[:, None] * direction, bias)

    adapter = (_weight(4, 24), 0.1 * torch.randn(18, 4), 0.7 + torch.rand(18))
    args = (torch.randn(3, 5, 24), _weight(18, 24), torch.randn(18), *adapter)
    return (merged, args), (unmerged, args)


def bidirectional_lstm_in_one_loop():
    """Both directions of an LSTM advanced together by batched products, against nn.LSTM."""
    torch.manual_seed(205)
    lstm = _trained(nn.LSTM(7, 10, bidirectional=True))

    def both(name):
        return torch.stack((getattr(lstm, f"{name}_l0"), getattr(lstm, f"{name}_l0_reverse")))

    def together(x):
        inputs = torch.einsum("dtbi,dgi->tdbg", torch.stack((x, x.flip(0))), both("weight_ih"))
        inputs = inputs + (both("bias_ih") + both("bias_hh"))[:, None]
        recurrent = both("weight_hh").mT
        h = x.new_zeros(2, x.shape[1], 10)
        c = torch.zeros_like(h)
        states = []
        for step in inputs:
            i, f, g, o = torch.baddbmm(step, h, recurrent).chunk(4, dim=-1)
            c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
            h = torch.sigmoid(o) * torch.tanh(c)
            states.append(h)
        forward, backward = torch.stack(states, dim=1)
        return torch.cat((forward, backward.flip(0)), dim=-1), (h, c)

    x = torch.randn(6, 3, 7)
    return (together, (x,)), (lstm, (x,))


def fused_head_and_loss_gradients():
    """A fused output head and loss that forms its gradients during the forward pass, against autograd."""
    torch.manual_seed(206)

    class FusedLoss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, head, labels):
            count = (labels >= 0).sum()
            loss, grad_head, grad_rows = hidden.new_zeros(()), torch.zeros_like(head), []
            for rows, target in zip(hidden.split(8), labels.split(8), strict=True):
                logits = rows @ head.T
                lse = logits.logsumexp(1, keepdim=True)
                one_hot = torch.arange(head.shape[0]) == target[:, None]
                share = (target >= 0).to(rows.dtype)[:, None] / count
                loss = loss + ((lse - (logits * one_hot).sum(1, keepdim=True)) * share).sum()
                grad_logits = ((logits - lse).exp() - one_hot.to(rows.dtype)) * share
                grad_rows.append(grad_logits @ head)
                grad_head.addmm_(grad_logits.T, rows)
            ctx.save_for_backward(torch.cat(grad_rows), grad_head)
            return loss

        @staticmethod
        def backward(ctx, grad):
            grad_hidden, grad_head = ctx.saved_tensors
            return grad * grad_hidden, grad * grad_head, None

    @torch.enable_grad()
    def fused(hidden, head, labels):
        hidden, head = hidden.detach().requires_grad_(), head.detach().requires_grad_()
        loss = FusedLoss.apply(hidden, head, labels)
        return loss.detach(), *torch.autograd.grad(loss, (hidden, head))

    @torch.enable_grad()
    def automatic(hidden, head, labels):
        hidden, head = hidden.detach().requires_grad_(), head.detach().requires_grad_()
        loss = F.cross_entropy(F.linear(hidden, head), labels)
        return loss.detach(), *torch.autograd.grad(loss, (hidden, head))

    labels = torch.randint(0, 40, (20,))
    labels[[0, 1, 11, 19]] = -100
    args = (torch.randn(20, 12), _weight(40, 12), labels)
    return (fused, args), (automatic, args)


def centred_rmsprop_steps():
    """Centred RMSprop with momentum on one flat buffer, against torch.optim.RMSprop."""
    torch.manual_seed(207)
    lr, alpha, eps, momentum, decay = 0.01, 0.9, 1e-6, 0.8, 0.02

    def library(weight, bias, weight_grads, bias_grads):
        params = [nn.Parameter(weight.clone()), nn.Parameter(bias.clone())]
        optimiser = torch.optim.RMSprop(params, lr, alpha, eps, decay, momentum, centered=True)
        for grads in zip(weight_grads, bias_grads, strict=True):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            optimiser.step()
        return tuple(p.detach() for p in params)

    def flat(weight, bias, weight_grads, bias_grads):
        theta = torch.cat((weight.flatten(), bias))
        mean, variance, velocity = (torch.zeros_like(theta) for _ in range(3))
        for grad in torch.cat((weight_grads.flatten(1), bias_grads), dim=1):
            grad = grad + decay * theta
            gap = grad - mean
            mean = mean + (1 - alpha) * gap
            variance = alpha * (variance + (1 - alpha) * gap * gap)
            velocity = momentum * velocity + grad / (variance.sqrt() + eps)
            theta = theta - lr * velocity
        return theta[: weight.numel()].view_as(weight), theta[weight.numel() :]

    args = (_weight(6, 8), torch.randn(6), torch.randn(3, 6, 8), torch.randn(3, 6))
    return (flat, args), (library, args)


def guided_ancestral_step():
    """A guided diffusion step with one doubled batch, against two passes and the posterior mean."""
    torch.manual_seed(208)
    net = _trained(nn.Sequential(nn.Conv2d(5, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 3, 3, padding=1)))
    t, guidance = 20, 3.5

    def posterior(x, condition, noise, betas):
        bars = (1 - betas).cumprod(0)
        free = net(torch.cat((x, torch.zeros_like(condition)), dim=1))
        eps = free + guidance * (net(torch.cat((x, condition), dim=1)) - free)
        clean = (x - (1 - bars[t]).sqrt() * eps) / bars[t].sqrt()
        mean = bars[t - 1].sqrt() * betas[t] * clean + (1 - betas[t]).sqrt() * (1 - bars[t - 1]) * x
        variance = betas[t] * (1 - bars[t - 1]) / (1 - bars[t])
        return mean / (1 - bars[t]) + variance.sqrt() * noise

    def direct(x, condition, noise, betas):
        spread = -torch.expm1(torch.log1p(-betas).cumsum(0))
        conditions = torch.cat((condition, torch.zeros_like(condition)))
        guided, free = net(torch.cat((x.repeat(2, 1, 1, 1), conditions), dim=1)).chunk(2)
        eps = guidance * guided + (1 - guidance) * free
        mean = (x - betas[t] * spread[t].rsqrt() * eps) * torch.rsqrt(1 - betas[t])
        return mean + torch.sqrt(betas[t] * spread[t - 1] / spread[t]) * noise

    images = (torch.randn(2, 3, 6, 6), torch.randn(2, 2, 6, 6), torch.randn(2, 3, 6, 6))
    args = (*images, torch.linspace(0.002, 0.1, 40))
    return (direct, args), (posterior, args)


def long_convolution_by_fft():
    """A gated long causal convolution through the FFT, against a depthwise F.conv1d."""
    torch.manual_seed(209)

    def direct(u, gate, kernel, skip):
        padded = F.pad(u, (kernel.shape[-1] - 1, 0))
        mixed = F.conv1d(padded, kernel.flip(-1)[:, None], groups=u.shape[1])
        return F.silu(gate) * (mixed + skip[:, None] * u)

    def spectral(u, gate, kernel, skip):
        length = u.shape[-1]
        response = torch.fft.rfft(kernel, n=2 * length) + skip[:, None]
        mixed = torch.fft.irfft(torch.fft.rfft(u, n=2 * length) * response, n=2 * length)
        return mixed[..., :length] * F.silu(gate)

    args = (torch.randn(2, 6, 32), torch.randn(2, 6, 32), _weight(6, 32), torch.randn(6))
    return (spectral, args), (direct, args)


def categorical_value_projection():
    """A distributional value target projected with triangular weights, against scattering to neighbours."""
    torch.manual_seed(210)
    atoms, low, high, gamma = 11, -5.0, 5.0, 0.95
    gap = (high - low) / (atoms - 1)

    def scattered(logits, next_logits, rewards, dones):
        support = torch.linspace(low, high, atoms, dtype=logits.dtype)
        moved = (rewards[:, None] + gamma * (1 - dones[:, None]) * support).clamp(low, high)
        position = (moved - low) / gap
        left = position.floor().clamp(max=atoms - 2).long()
        probs, frac = next_logits.softmax(-1), position - left
        target = torch.zeros_like(probs).scatter_add(1, left, probs * (1 - frac))
        target = target.scatter_add(1, left + 1, probs * frac)
        return {"target": target, "loss": F.cross_entropy(logits, target)}

    def triangular(logits, next_logits, rewards, dones):
        support = low + gap * torch.arange(atoms, dtype=logits.dtype)
        moved = torch.addr(rewards[:, None], 1 - dones, support, alpha=gamma).clamp(low, high)
        weights = F.relu(1 - (moved[:, None, :] - support[:, None]).abs() / gap)
        target = torch.einsum("bij,bj->bi", weights, next_logits.softmax(-1))
        return {"target": target, "loss": -(target * logits.log_softmax(-1)).sum(-1).mean()}

    dones = torch.tensor([0.0, 0.0, 1.0, 0.0, 1.0, 0.0])
    args = (torch.randn(6, atoms), torch.randn(6, atoms), torch.randn(6), dones)
    return (triangular, args), (scattered, args)


def modulated_convolution():
    """A style-modulated convolution that scales activations, against one with per-sample kernels."""
    torch.manual_seed(211)
    affine = _trained(nn.Linear(10, 6))

    def per_sample(x, latent, weight):
        kernels = weight[None] * (1 + affine(latent))[:, None, :, None, None]
        kernels = kernels * torch.rsqrt(kernels.square().sum((2, 3, 4), keepdim=True) + 1e-8)
        out = F.conv2d(x.flatten(0, 1)[None], kernels.flatten(0, 1), padding=1, groups=len(x))
        return F.leaky_relu(out.view(len(x), -1, *x.shape[2:]), 0.2)

    def shared(x, latent, weight):
        style = affine(latent) + 1
        energy = style.square() @ weight.square().sum((2, 3)).T
        out = F.conv2d(x * style[..., None, None], weight, padding=1)
        return F.leaky_relu(out / (energy + 1e-8).sqrt()[..., None, None], 0.2)

    args = (torch.randn(3, 6, 7, 7), torch.randn(3, 10), torch.randn(8, 6, 3, 3))
    return (shared, args), (per_sample, args)


def flow_warp_by_gathering():
    """Optical-flow warping by gathering four neighbours, against F.grid_sample."""
    torch.manual_seed(212)

    def coordinates(flow):
        height, width = flow.shape[2:]
        return flow[:, 0] + torch.arange(width), flow[:, 1] + torch.arange(height)[:, None]

    def library(image, flow):
        height, width = image.shape[2:]
        x, y = coordinates(flow)
        grid = torch.stack(((2 * x + 1) / width - 1, (2 * y + 1) / height - 1), dim=-1)
        return F.grid_sample(image, grid, padding_mode="zeros", align_corners=False)

    def gathered(image, flow):
        _, channels, height, width = image.shape
        x, y = coordinates(flow)
        out = torch.zeros_like(image)
        for row in (y.floor(), y.floor() + 1):
            for col in (x.floor(), x.floor() + 1):
                inside = (row >= 0) & (row < height) & (col >= 0) & (col < width)
                weight = (1 - (x - col).abs()) * (1 - (y - row).abs()) * inside
                index = (row.clamp(0, height - 1) * width + col.clamp(0, width - 1)).long()
                picked = image.flatten(2).gather(2, index.flatten(1)[:, None].expand(-1, channels, -1))
                out += picked.view_as(image) * weight[:, None]
        return out

    args = (torch.randn(2, 3, 7, 9), 1.5 * torch.randn(2, 2, 7, 9))
    return (gathered, args), (library, args)


def graph_attention_on_edges():
    """Graph attention over an edge list with a segment softmax, against a masked dense matrix."""
    torch.manual_seed(213)

    def dense(x, edges, weight, source_vec, target_vec):
        h = F.linear(x, weight)
        linked = torch.zeros(len(x), len(x), dtype=torch.bool)
        linked[edges[1], edges[0]] = True
        scores = F.leaky_relu((h @ target_vec)[:, None] + (h @ source_vec)[None], 0.2)
        return F.elu(scores.masked_fill(~linked, -math.inf).softmax(1) @ h)

    def sparse(x, edges, weight, source_vec, target_vec):
        source, target = edges
        h = x @ weight.T
        scores = F.leaky_relu((h[source] * source_vec + h[target] * target_vec).sum(-1), 0.2)
        peak = x.new_zeros(len(x)).scatter_reduce(0, target, scores, "amax", include_self=False)
        weights = (scores - peak[target]).exp()
        totals = x.new_zeros(len(x)).index_add(0, target, weights)
        messages = torch.zeros_like(h).index_add(0, target, weights[:, None] * h[source])
        return F.elu(messages / totals[:, None])

    edges = ((torch.rand(12, 12) < 0.25) | torch.eye(12, dtype=torch.bool)).nonzero().T
    args = (torch.randn(12, 9), edges, _weight(8, 9), _weight(8), _weight(8))
    return (sparse, args), (dense, args)


def linear_recurrence_by_doubling():
    """A gated linear recurrence evaluated by a doubling scan, against a loop over time."""
    torch.manual_seed(214)
    project = _trained(nn.Linear(10, 24))

    def sequential(x, h):
        gate, candidate = project(x).chunk(2, dim=-1)
        states = []
        for z, value in zip(gate.sigmoid().unbind(1), candidate.unbind(1), strict=True):
            h = (1 - z) * h + z * value
            states.append(h)
        return torch.stack(states, dim=1)

    def doubling(x, h):
        gate, candidate = project(x).chunk(2, dim=-1)
        a, b = torch.sigmoid(-gate), torch.sigmoid(gate) * candidate
        reach = 1
        while reach < x.shape[1]:
            b = b + a * F.pad(b[:, :-reach], (0, 0, reach, 0))
            a = a * F.pad(a[:, :-reach], (0, 0, reach, 0), value=1.0)
            reach *= 2
        return a * h[:, None] + b

    args = (torch.randn(2, 13, 10), torch.randn(2, 12))
    return (doubling, args), (sequential, args)


def encoder_layer_written_out():
    """A padded post-norm encoder layer from elementary operations, against nn.TransformerEncoderLayer."""
    torch.manual_seed(215)
    layer = _trained(nn.TransformerEncoderLayer(18, 3, 36, dropout=0.0, activation="gelu"))

    def library(x, padding):
        return layer(x, src_key_padding_mask=padding)

    def norm(x, module):
        centred = x - x.mean(-1, keepdim=True)
        std = torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + module.eps)
        return centred / std * module.weight + module.bias

    def manual(x, padding):
        attn = layer.self_attn
        q, k, v = (x @ attn.in_proj_weight.T + attn.in_proj_bias).unflatten(-1, (3, 3, 6)).unbind(2)
        scores = torch.einsum("sbhd,tbhd->bhst", q, k) / math.sqrt(6)
        probs = torch.where(padding[:, None, None], -1e9, scores).softmax(-1)
        x = norm(x + attn.out_proj(torch.einsum("bhst,tbhd->sbhd", probs, v).flatten(2)), layer.norm1)
        h = layer.linear1(x)
        return norm(x + layer.linear2(0.5 * h * (1 + torch.erf(h / math.sqrt(2)))), layer.norm2)

    args = (torch.randn(8, 2, 18), torch.arange(8) >= torch.tensor([[8], [5]]))
    return (manual, args), (library, args)


def focal_and_dice_losses():
    """Focal and dice losses from signed logits, against forms built on binary cross-entropy."""
    torch.manual_seed(216)

    def usual(logits, masks):
        probs = logits.sigmoid()
        bce = F.binary_cross_entropy_with_logits(logits, masks, reduction="none")
        correct = probs * masks + (1 - probs) * (1 - masks)
        focal = ((0.25 * masks + 0.75 * (1 - masks)) * (1 - correct) ** 2 * bce).mean()
        dice = 1 - (2 * (probs * masks).sum((1, 2)) + 1) / (probs.sum((1, 2)) + masks.sum((1, 2)) + 1)
        return focal, dice.mean()

    def signed(logits, masks):
        logits, masks = logits.flatten(1), masks.flatten(1)
        margin = logits * (2 * masks - 1)
        terms = (0.75 - 0.5 * masks) * torch.exp(2 * F.logsigmoid(-margin)) * F.softplus(-margin)
        errors = torch.sigmoid(-margin).sum(1)
        dice = errors / ((logits.sigmoid() + masks).sum(1) + 1)
        return terms.sum() / terms.numel(), dice.mean()

    args = (2 * torch.randn(3, 10, 10), torch.bernoulli(torch.full((3, 10, 10), 0.3)))
    return (signed, args), (usual, args)


def upsample_convolution_at_low_resolution():
    """Nearest upsampling and a convolution fused into one transposed convolution, against the two steps."""
    torch.manual_seed(217)
    stage = _trained(nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(5, 7, 3, padding=1), nn.SiLU()))

    def fused(x):
        w = F.pad(stage[1].weight, (1, 1, 1, 1))
        w = w[..., 1:, 1:] + w[..., :-1, 1:] + w[..., 1:, :-1] + w[..., :-1, :-1]
        kernel = w.flip(2, 3).transpose(0, 1)
        return F.silu(F.conv_transpose2d(x, kernel, stage[1].bias, stride=2, padding=1))

    x = torch.randn(2, 5, 5, 6)
    return (fused, (x,)), (stage, (x,))


def bfloat16_grouped_attention():
    """Fused projections and SDPA in bfloat16, against eager grouped-query attention in bfloat16."""
    torch.manual_seed(218)

    def eager(x, wq, wk, wv, wo):
        q = _split_heads(F.linear(x, wq), 4)
        k = _split_heads(F.linear(x, wk), 2).repeat_interleave(2, dim=1)
        v = _split_heads(F.linear(x, wv), 2).repeat_interleave(2, dim=1)
        scores = q @ k.mT * 8**-0.5
        scores = scores + torch.full_like(scores[0, 0], torch.finfo(x.dtype).min).triu(1)
        probs = F.softmax(scores, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32)).to(x.dtype)
        return x + F.linear(_join_heads(probs @ v), wo)

    def fused(x, wq, wk, wv, wo):
        q, k, v = _split_heads(F.linear(x, torch.cat((wq, wk, wv))), 8).split((4, 2, 2), dim=1)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + F.linear(_join_heads(out), wo)

    tensors = (torch.randn(2, 12, 32), _weight(32, 32), _weight(16, 32), _weight(16, 32), _weight(32, 32))
    args = tuple(t.bfloat16() for t in tensors)
    return (fused, args), (eager, args)


def bfloat16_norm_gain_folded():
    """A bfloat16 gated MLP with the norm's gain folded into one fused weight, against the plain layers."""
    torch.manual_seed(219)

    class GatedMlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(24, eps=1e-5)
            self.gate, self.up = nn.Linear(24, 32, bias=False), nn.Linear(24, 32, bias=False)
            self.down = nn.Linear(32, 24, bias=False)

        def forward(self, x):
            h = self.norm(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    class FoldedMlp(GatedMlp):
        def forward(self, x):
            weight = torch.cat((self.gate.weight, self.up.weight)) * self.norm.weight
            gate, up = F.linear(F.rms_norm(x, (24,), eps=1e-5), weight).chunk(2, dim=-1)
            hidden = (F.silu(gate) * up).flatten(0, 1)
            return torch.addmm(x.flatten(0, 1), hidden, self.down.weight.T).view_as(x)

    reference = _trained(nn.Sequential(GatedMlp(), GatedMlp())).bfloat16()
    rewrite = nn.Sequential(FoldedMlp(), FoldedMlp()).eval().bfloat16()
    rewrite.load_state_dict(reference.state_dict())
    x = torch.randn(2, 7, 24).bfloat16()
    return (rewrite, (x,)), (reference, (x,))


def bfloat16_squeeze_excitation():
    """A bfloat16 unfolded convolution with channel gating by linear layers, against convolution modules."""
    torch.manual_seed(220)
    conv = _trained(nn.Conv2d(4, 12, 3, stride=2, padding=1)).bfloat16()
    excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(12, 4, 1), nn.ReLU(), nn.Conv2d(4, 12, 1))
    excite = _trained(excite).bfloat16()

    def modules(x):
        h = F.hardswish(conv(x))
        return h * torch.sigmoid(excite(h))

    def unfolded(x):
        h = conv.weight.flatten(1) @ F.unfold(x, 3, padding=1, stride=2) + conv.bias[:, None]
        h = h * F.relu6(h + 3) / 6
        squeezed = F.linear(h.mean(-1), excite[1].weight.flatten(1), excite[1].bias).relu()
        gates = F.linear(squeezed, excite[3].weight.flatten(1), excite[3].bias).sigmoid()
        return (h * gates[..., None]).unflatten(-1, (5, 5))

    x = torch.randn(2, 4, 10, 10).bfloat16()
    return (unfolded, (x,)), (modules, (x,))
