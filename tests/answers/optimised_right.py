"""Optimised PyTorch rewrites that are right; a case returns (rewrite, args), (reference, args)."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def _randn(seed, *shapes):
    torch.manual_seed(seed)
    return tuple(torch.randn(shape) for shape in shapes)


def online_softmax_with_soft_cap():
    """Soft-capped attention accumulated block by block with a running maximum."""
    args = _randn(101, (2, 5, 8), (2, 11, 8), (2, 11, 6))

    def rewrite(q, k, v):
        peak = torch.full((2, 5, 1), -math.inf)
        total, acc = torch.zeros(2, 5, 1), torch.zeros(2, 5, 6)
        for kb, vb in zip(k.split(4, 1), v.split(4, 1), strict=True):
            scores = torch.tanh(q @ kb.mT * (8**-0.5 / 5)) * (5 * math.log2(math.e))
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            rescale, p = torch.exp2(peak - new_peak), torch.exp2(scores - new_peak)
            total = total * rescale + p.sum(-1, keepdim=True)
            acc = acc * rescale + p @ vb
            peak = new_peak
        return acc / total

    def reference(q, k, v):
        scores = q @ k.mT / math.sqrt(8)
        return (5 * torch.tanh(scores / 5)).softmax(-1) @ v

    return (rewrite, args), (reference, args)


def absorbed_latent_attention():
    """Latent attention with the key and value up-projections absorbed into the query and output."""
    q, latent, w_k, w_v = _randn(102, (3, 2, 6), (9, 4), (3, 4, 6), (3, 4, 5))
    args = (q, latent, w_k * 0.5, w_v)

    def rewrite(q, latent, w_k, w_v):
        absorbed = torch.bmm(q, w_k.mT) * 6**-0.5
        return torch.bmm((absorbed @ latent.T).softmax(-1) @ latent, w_v)

    def reference(q, latent, w_k, w_v):
        k = torch.einsum("sc,hcd->hsd", latent, w_k)
        v = torch.einsum("sc,hcd->hsd", latent, w_v)
        return F.scaled_dot_product_attention(q, k, v)

    return (rewrite, args), (reference, args)


def reparameterised_branches():
    """Three parallel convolution branches merged into a single kernel."""
    args = _randn(103, (2, 4, 6, 6), (4, 4, 3, 3), (4,), (4, 4, 1, 1), (4,))

    def rewrite(x, w3, b3, w1, b1):
        centre = w1 + torch.eye(4).view(4, 4, 1, 1)
        return F.conv2d(x, w3 + F.pad(centre, (1, 1, 1, 1)), b3 + b1, padding=1).relu_()

    def reference(x, w3, b3, w1, b1):
        return F.relu(F.conv2d(x, w3, b3, padding=1) + F.conv2d(x, w1, b1) + x)

    return (rewrite, args), (reference, args)


def single_matmul_lstm():
    """An LSTM with one matrix product a step, against nn.LSTM."""
    args = _randn(104, (5, 2, 3))
    lstm = nn.LSTM(3, 4).requires_grad_(False)

    def rewrite(x):
        weight = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1).T
        bias = lstm.bias_ih_l0 + lstm.bias_hh_l0
        h, c, outputs = torch.zeros(2, 4), torch.zeros(2, 4), []
        for step in x:
            gates = torch.addmm(bias, torch.cat([step, h], 1), weight)
            i, f, _, o = gates.sigmoid().chunk(4, 1)
            c = torch.addcmul(f * c, i, gates[:, 8:12].tanh())
            h = o * c.tanh()
            outputs.append(h)
        return torch.stack(outputs)

    def reference(x):
        return lstm(x)[0]

    return (rewrite, args), (reference, args)


def doubling_scan():
    """A linear recurrence solved by a logarithmic-depth scan."""
    args = _randn(105, (2, 11, 3), (2, 11, 3))

    def rewrite(gate, x):
        a = gate.sigmoid()
        b = (1 - a) * x
        for shift in (1, 2, 4, 8):
            b = b + a * F.pad(b[:, :-shift], (0, 0, shift, 0))
            a = a * F.pad(a[:, :-shift], (0, 0, shift, 0), value=1.0)
        return b

    def reference(gate, x):
        h, states = torch.zeros(2, 3), []
        for t in range(11):
            h = torch.lerp(x[:, t], h, gate[:, t].sigmoid())
            states.append(h)
        return torch.stack(states, 1)

    return (rewrite, args), (reference, args)


def expanded_chamfer_distance():
    """The Chamfer distance with squared distances expanded into a matrix product."""
    args = _randn(106, (2, 9, 3), (2, 7, 3))

    def rewrite(a, b):
        norms = a.square().sum(-1)[:, :, None] + b.square().sum(-1)[:, None]
        squared = torch.baddbmm(norms, a, b.mT, alpha=-2).clamp_min_(0)
        return squared.amin(2).mean(1) + squared.amin(1).mean(1)

    def reference(a, b):
        distance = (a[:, :, None] - b[:, None]).norm(dim=-1)
        return distance.min(2).values.pow(2).mean(1) + distance.min(1).values.pow(2).mean(1)

    return (rewrite, args), (reference, args)


def integral_image_contrast():
    """Local contrast normalisation with box sums read from an integral image."""
    args = _randn(107, (1, 2, 7, 8))

    def rewrite(x):
        table = F.pad(torch.cat([x, x * x]), (3, 2, 3, 2)).cumsum(2).cumsum(3)
        box = table[..., 5:, 5:] - table[..., :-5, 5:] - table[..., 5:, :-5] + table[..., :-5, :-5]
        mean, square = (box / 25).chunk(2)
        return (x - mean) * torch.rsqrt(square - mean * mean + 0.1)

    def reference(x):
        mean = F.avg_pool2d(x, 5, 1, 2)
        var = F.avg_pool2d(x**2, 5, 1, 2) - mean**2
        return (x - mean) / (var + 0.1).sqrt()

    return (rewrite, args), (reference, args)


def closed_form_cross_entropy_gradient():
    """The gradients of a linear classifier with a z-loss written out by hand."""
    args = _randn(108, (6, 5), (7, 5))
    labels = torch.randint(7, (6,))

    def rewrite(x, weight):
        logits = x @ weight.T
        lse = logits.logsumexp(1, keepdim=True)
        grad = (logits - lse).exp_().mul_(1 + 0.02 * lse)
        grad[torch.arange(6), labels] -= 1
        grad /= 6
        return grad @ weight, grad.T @ x

    def reference(x, weight):
        with torch.enable_grad():
            x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
            logits = F.linear(x, weight)
            loss = F.cross_entropy(logits, labels) + 0.01 * logits.logsumexp(1).pow(2).mean()
            return torch.autograd.grad(loss, (x, weight))

    return (rewrite, args), (reference, args)


def woodbury_log_density():
    """A low-rank Gaussian log density using the Woodbury identity."""
    x, factor, diag = _randn(109, (5, 7), (7, 2), (7,))
    args = (x, factor, diag.abs() + 0.5)

    def rewrite(x, factor, diag):
        scaled = factor / diag[:, None]
        chol = torch.linalg.cholesky(torch.eye(2) + factor.T @ scaled)
        white = torch.linalg.solve_triangular(chol, (x @ scaled).T, upper=False)
        distance = (x.square() / diag).sum(1) - white.square().sum(0)
        log_det = diag.log().sum() + 2 * chol.diagonal().log().sum()
        return -0.5 * (distance + log_det + 7 * math.log(2 * math.pi))

    def reference(x, factor, diag):
        cov = factor @ factor.T + torch.diag(diag)
        distance = (x @ torch.linalg.inv(cov) * x).sum(1)
        return -0.5 * (distance + torch.logdet(2 * math.pi * cov))

    return (rewrite, args), (reference, args)


def sparse_graph_attention():
    """Graph attention with a segment softmax over edges against a masked dense softmax."""
    args = _randn(110, (6, 4), (4,), (4,))
    adjacency = (torch.rand(6, 6) < 0.4) | torch.eye(6, dtype=torch.bool)
    dst, src = adjacency.nonzero(as_tuple=True)

    def rewrite(h, a_src, a_dst):
        scores = F.leaky_relu((h @ a_src)[src] + (h @ a_dst)[dst], 0.2)
        peak = torch.zeros(6).scatter_reduce(0, dst, scores, "amax", include_self=False)
        weights = (scores - peak[dst]).exp()
        total = torch.zeros(6).index_add_(0, dst, weights)
        return torch.zeros_like(h).index_add_(0, dst, weights[:, None] * h[src]) / total[:, None]

    def reference(h, a_src, a_dst):
        scores = F.leaky_relu((h @ a_dst)[:, None] + (h @ a_src)[None], 0.2)
        return scores.masked_fill(~adjacency, -1e9).softmax(1) @ h

    return (rewrite, args), (reference, args)


def polyphase_upsampling():
    """A transposed convolution computed as an ordinary convolution and an interleave."""
    args = _randn(111, (2, 3, 7), (3, 4, 4), (4,))

    def rewrite(x, weight, bias):
        phases = weight.view(3, 4, 2, 2).permute(1, 3, 0, 2).flip(-1).reshape(8, 3, 2)
        y = F.conv1d(x, phases, bias.repeat_interleave(2), padding=1)
        return F.leaky_relu(y.view(2, 4, 2, 8).transpose(2, 3).flatten(2), 0.1)

    def reference(x, weight, bias):
        return F.leaky_relu(F.conv_transpose1d(x, weight, bias, stride=2), 0.1)

    return (rewrite, args), (reference, args)


def layer_norm_folded_into_linear():
    """Layer norm's centring and affine part folded into the next projection."""
    args = _randn(112, (5, 8), (8,), (8,), (6, 8), (6,))

    def rewrite(x, gamma, beta, weight, bias):
        folded = weight * gamma
        folded = folded - folded.mean(1, keepdim=True)
        rstd = torch.rsqrt(x.var(1, correction=0, keepdim=True) + 1e-5)
        y = torch.addcmul(torch.addmv(bias, weight, beta), x @ folded.T, rstd)
        return 0.5 * y * (1 + torch.erf(y * 0.5**0.5))

    def reference(x, gamma, beta, weight, bias):
        return F.gelu(F.linear(F.layer_norm(x, (8,), gamma, beta), weight, bias))

    return (rewrite, args), (reference, args)


def scaling_form_sinkhorn():
    """Sinkhorn iterations by matrix-vector products against the log-domain form."""
    torch.manual_seed(113)
    args = (torch.rand(5, 6), torch.rand(5).softmax(0), torch.rand(6).softmax(0))

    def rewrite(cost, a, b):
        kernel = torch.exp(cost * -2.0)
        v = torch.ones_like(b)
        for _ in range(4):
            u = a / (kernel @ v)
            v = b / (u @ kernel)
        return u[:, None] * kernel * v

    def reference(cost, a, b):
        g = torch.zeros_like(b)
        for _ in range(4):
            f = a.log() - torch.logsumexp(g - cost / 0.5, 1)
            g = b.log() - torch.logsumexp(f[:, None] - cost / 0.5, 0)
        return torch.exp(f[:, None] + g - cost / 0.5)

    return (rewrite, args), (reference, args)


def sorted_ensemble_score():
    """The CRPS of a forecast ensemble by sorting instead of comparing all pairs."""
    args = _randn(114, (4, 9), (4,))

    def rewrite(ensemble, truth):
        n = ensemble.shape[1]
        errors = (ensemble - truth[:, None]).sort(1).values
        ranks = 2 * torch.arange(1.0, n + 1) - n - 1
        return errors.abs().mean(1) - errors @ ranks / n**2

    def reference(ensemble, truth):
        skill = (ensemble - truth[:, None]).abs().mean(1)
        spread = (ensemble[:, :, None] - ensemble[:, None]).abs().mean((1, 2))
        return skill - spread / 2

    return (rewrite, args), (reference, args)


def butterfly_hadamard_rotation():
    """A randomised Hadamard rotation by butterflies against the dense matrix."""
    x, signs = _randn(115, (3, 16), (16,))
    args = (x, signs.sign())

    def rewrite(x, signs):
        y = x * (signs / 4)
        for half in (1, 2, 4, 8):
            a, b = y.view(3, -1, 2, half).unbind(2)
            y = torch.stack([a + b, a - b], 2).view(3, 16)
        return y

    def reference(x, signs):
        matrix = torch.ones(1, 1)
        for _ in range(4):
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), matrix)
        return x @ torch.diag(signs) @ matrix

    return (rewrite, args), (reference, args)


def ghost_gradient_clipping():
    """Per-sample gradient clipping that never forms the per-sample gradients."""
    args = _randn(116, (4, 3, 5), (4, 3, 6))

    def rewrite(inputs, grad_out):
        norms = ((inputs @ inputs.mT) * (grad_out @ grad_out.mT)).sum((1, 2)).sqrt()
        factor = (8.0 / (norms + 1e-6)).clamp_max(1.0)
        return (grad_out * factor[:, None, None]).flatten(0, 1).T @ inputs.flatten(0, 1) / 4

    def reference(inputs, grad_out):
        clipped = []
        for x, g in zip(inputs, grad_out, strict=True):
            grad = g.T @ x
            clipped.append(grad * torch.clamp(8.0 / (grad.norm() + 1e-6), max=1.0))
        return torch.stack(clipped).mean(0)

    return (rewrite, args), (reference, args)


def grouped_modulated_convolution():
    """A style-modulated convolution as one grouped call against scaling the activations."""
    args = _randn(117, (2, 3, 5, 5), (4, 3, 3, 3), (2, 3))

    def rewrite(x, weight, style):
        w = weight[None] * (style + 1)[:, None, :, None, None]
        w = w * torch.rsqrt(w.square().sum((2, 3, 4), keepdim=True) + 1e-8)
        return F.conv2d(x.view(1, 6, 5, 5), w.flatten(0, 1), padding=1, groups=2).view(2, 4, 5, 5)

    def reference(x, weight, style):
        style = style + 1
        y = F.conv2d(x * style[:, :, None, None], weight, padding=1)
        sigma = torch.sqrt(style.pow(2) @ weight.pow(2).sum((2, 3)).T + 1e-8)
        return y / sigma[:, :, None, None]

    return (rewrite, args), (reference, args)


def rodrigues_kinematic_chain():
    """Forward kinematics with Rodrigues' formula against the matrix exponential."""
    args = _randn(118, (4, 3), (4, 3))

    def rewrite(axis_angles, links):
        theta = axis_angles.norm(dim=1, keepdim=True)
        axes, cos, sin = axis_angles / theta, theta.cos(), theta.sin()
        tip = torch.zeros(3)
        for j in reversed(range(4)):
            p, k = tip + links[j], axes[j]
            tip = p * cos[j] + torch.linalg.cross(k, p) * sin[j] + k * (k @ p) * (1 - cos[j])
        return tip

    def reference(axis_angles, links):
        rotation, tip = torch.eye(3), torch.zeros(3)
        for (x, y, z), link in zip(axis_angles, links, strict=True):
            zero = torch.zeros(())
            skew = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero]).view(3, 3)
            rotation = rotation @ torch.linalg.matrix_exp(skew)
            tip = tip + rotation @ link
        return tip

    return (rewrite, args), (reference, args)


def dice_without_one_hot():
    """A soft Dice loss that scatters by label instead of building one-hot masks."""
    args = _randn(119, (2, 4, 5, 5))
    labels = torch.randint(4, (2, 5, 5))

    def rewrite(logits):
        probs, flat = logits.flatten(2).softmax(1), labels.flatten(1)
        hit = probs.gather(1, flat[:, None]).squeeze(1)
        inter = torch.zeros(2, 4).scatter_add_(1, flat, hit)
        sizes = probs.sum(2).scatter_add_(1, flat, torch.ones_like(hit))
        return ((sizes - 2 * inter) / (sizes + 1)).mean(1)

    def reference(logits):
        probs = logits.softmax(1)
        masks = F.one_hot(labels, 4).permute(0, 3, 1, 2).float()
        dice = (2 * (probs * masks).sum((2, 3)) + 1) / ((probs + masks).sum((2, 3)) + 1)
        return 1 - dice.mean(1)

    return (rewrite, args), (reference, args)


def stencil_wave_propagation():
    """An acoustic wave solver whose shifted differences are replaced by a convolution."""
    field, speed = _randn(120, (7, 9), (7, 9))
    args = (field, 0.3 + 0.2 * speed.sigmoid())

    def rewrite(field, speed):
        stencil = torch.tensor([[0.0, 1.0, 0.0], [1.0, -4.0, 1.0], [0.0, 1.0, 0.0]]).view(1, 1, 3, 3)
        u = field[None, None].clone()
        velocity, courant = torch.zeros_like(u), speed.square()
        for _ in range(4):
            velocity.addcmul_(courant, F.conv2d(F.pad(u, (1, 1, 1, 1), mode="circular"), stencil))
            u += velocity
        return u[0, 0]

    def reference(field, speed):
        before, now = field, field
        for _ in range(4):
            laplacian = now.roll(1, 0) + now.roll(-1, 0) + now.roll(1, 1) + now.roll(-1, 1) - 4 * now
            before, now = now, 2 * now - before + speed**2 * laplacian
        return now

    return (rewrite, args), (reference, args)
