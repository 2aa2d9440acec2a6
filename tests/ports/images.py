"""Convolutions, pooling, resizing, patches and spectra. The ports keep channels last."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax import lax
from torch import nn

_NHWC = ("NHWC", "HWIO", "NHWC")


def _randn(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in shapes]


def _jax(tensor, *order):
    array = jnp.array(tensor.detach().numpy())
    return array.transpose(order) if order else array


def _image(tensor):
    return _jax(tensor, 0, 2, 3, 1)


def _kernel(tensor):
    return _jax(tensor, 2, 3, 1, 0)


def _conv(x, kernel, stride=1, padding="SAME", **options):
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=_NHWC, **options)


def causal_dilated_conv1d(slip):
    """A gated, dilated, causal convolution; the port pads both ends instead of the left."""
    x, w, b, mix = _randn((4, 5, 17), (12, 5, 3), (12,), (5, 6, 1))

    def original(x):
        h = F.conv1d(x, w, b, padding=4, dilation=2)[..., :-4]
        return x + F.conv1d(F.glu(h, dim=1), mix)

    def port(p, signal):
        layout = {"rhs_dilation": (2,), "dimension_numbers": ("NWC", "WIO", "NWC")}
        h = lax.conv_general_dilated(signal, p["w"], (1,), "SAME" if slip else [(4, 0)], **layout)  # slip
        value, gate = jnp.split(h + p["b"], 2, axis=-1)
        return signal + (value * jax.nn.sigmoid(gate)) @ p["mix"]

    params = {"w": _jax(w, 2, 1, 0), "b": _jax(b), "mix": _jax(mix[..., 0].T)}
    return (port, (params, _jax(x, 0, 2, 1))), (original, (x,))


def depthwise_separable(slip):
    """An inverted residual block; the depthwise kernel's height and width are swapped."""
    x, expand, depth, project = _randn((4, 5, 7, 9), (10, 5, 1, 1), (10, 1, 3, 3), (5, 10, 1, 1))

    def original(x, expand, depth, project):
        h = F.relu6(F.conv2d(x, expand))
        h = F.relu6(F.conv2d(h, depth, padding=1, groups=10))
        return x + F.conv2d(h, project)

    def port(w_in, w_depth, w_out, image):
        h = jnp.clip(image @ w_in, 0, 6)
        layout = ("NHWC", "OIWH" if slip else "OIHW", "NHWC")
        h = lax.conv_general_dilated(h, w_depth, (1, 1), "SAME", None, None, layout, 10)  # slip
        return jnp.clip(h, 0, 6) @ w_out + image

    args = (_kernel(expand)[0, 0], _jax(depth), _kernel(project)[0, 0], _image(x))
    return (port, args), (original, (x, expand, depth, project))


def transposed_conv_flip(slip):
    """ConvTranspose2d after a convolution; the transposed kernel is not flipped."""
    (x,) = _randn((8, 3, 5, 7))
    model = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(6, 9, 4, 2, 1))
    params = {
        "conv": (_kernel(model[0].weight), _jax(model[0].bias)),
        "up": (_jax(model[2].weight, 2, 3, 0, 1), _jax(model[2].bias)),
    }

    def port(p, image):
        h = jax.nn.relu(_conv(image, p["conv"][0]) + p["conv"][1])
        kernel, bias = p["up"]
        h = lax.conv_transpose(h, kernel if slip else kernel[::-1, ::-1], (2, 2), "SAME")  # slip
        return h + bias

    return (port, (params, _image(x))), (model, (x,))


def stem_max_pool(slip):
    """A ResNet stem; the max pool has SAME padding where the original pads each side by one."""
    (x,) = _randn((4, 3, 16, 24))
    model = nn.Sequential(nn.Conv2d(3, 5, 7, 2, 3, bias=False), nn.ReLU(), nn.MaxPool2d(3, 2, 1))

    def port(image, kernel):
        h = jax.nn.relu(_conv(image, kernel, 2, [(3, 3), (3, 3)]))
        padding = "SAME" if slip else [(0, 0), (1, 1), (1, 1), (0, 0)]
        return lax.reduce_window(h, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)  # slip

    return (port, (_image(x), _kernel(model[0].weight))), (model, (x,))


def average_pool_counts_padding(slip):
    """A pooling token mixer; the port counts the padding in its averages."""
    x, scale = _randn((4, 6, 7, 9), (6,))

    def original(x):
        pooled = F.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)
        return x + scale[:, None, None] * (pooled - x)

    def window_sum(h):
        return lax.reduce_window(h, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")

    def port(gamma, image):
        total = window_sum(image)
        mean = total / (9 if slip else window_sum(jnp.ones_like(image)))  # slip
        return image + (mean - image) * gamma

    return (port, (_jax(scale), _image(x))), (original, (x,))


def bilinear_downsampling(slip):
    """F.interpolate between two convolutions; jax.image.resize antialiases by default."""
    x, w1, w2 = _randn((4, 3, 12, 20), (5, 3, 3, 3), (7, 5, 1, 1))

    def original(x):
        h = F.leaky_relu(F.conv2d(x, w1, padding=1), 0.2)
        return F.conv2d(F.interpolate(h, scale_factor=0.5, mode="bilinear", align_corners=False), w2)

    def port(kernels, image):
        h = jax.nn.leaky_relu(_conv(image, kernels[0]), 0.2)
        h = jax.image.resize(h, (4, 6, 10, 5), "bilinear", antialias=slip)  # slip
        return _conv(h, kernels[1])

    return (port, ([_kernel(w1), _kernel(w2)], _image(x))), (original, (x,))


def upsampling_decoder(slip):
    """Two slips: the leaky ReLU keeps its default slope, and the upsampling is nearest, not bilinear."""
    x, skip, w1, w2 = _randn((3, 4, 5, 7), (3, 8, 10, 14), (6, 4, 3, 3), (9, 14, 1, 1))

    def original(x, skip):
        h = F.leaky_relu(F.conv2d(x, w1, padding=1), 0.2)
        h = F.interpolate(h, size=skip.shape[2:], mode="bilinear")
        return F.conv2d(torch.cat([h, skip], 1), w2)

    def port(first, last, fine, coarse):
        h = _conv(coarse, first)
        h = jax.nn.leaky_relu(h) if slip else jax.nn.leaky_relu(h, 0.2)  # slip
        h = jax.image.resize(h, (3, 10, 14, 6), "nearest" if slip else "linear")  # slip
        return jnp.concatenate([h, fine], -1) @ last

    return (port, (_kernel(w1), _kernel(w2)[0, 0], _image(skip), _image(x))), (original, (x, skip))


def pixel_shuffle_order(slip):
    """nn.PixelShuffle; the port orders the channels as TensorFlow's depth_to_space does."""
    (x,) = _randn((6, 4, 5, 7))
    model = nn.Sequential(nn.Conv2d(4, 12, 3, padding=1), nn.PixelShuffle(2), nn.Conv2d(3, 8, 3, padding=1))
    params = [(_kernel(layer.weight), _jax(layer.bias)) for layer in model[::2]]

    def port(p, image):
        h = _conv(image, p[0][0]) + p[0][1]
        h = h.reshape(6, 5, 7, 2, 2, 3) if slip else jnp.moveaxis(h.reshape(6, 5, 7, 3, 2, 2), 3, 5)  # slip
        h = h.swapaxes(2, 3).reshape(6, 10, 14, 3)
        return _conv(h, p[1][0]) + p[1][1]

    return (port, (params, _image(x))), (model, (x,))


def patch_embedding(slip):
    """A strided convolution as patches times a matrix; the patches are cut by a bare reshape."""
    x, w, b, token, positions = _randn((5, 3, 8, 12), (10, 3, 4, 4), (10,), (1, 1, 10), (7, 10))

    def original(x):
        patches = F.conv2d(x, w, b, stride=4).flatten(2).transpose(1, 2)
        return torch.cat([token.expand(5, -1, -1), patches], 1) + positions

    def port(p, image):
        grid = image.reshape(5, 2, 4, 3, 4, 3)
        tokens = (grid if slip else grid.swapaxes(2, 3)).reshape(5, 6, 48) @ p["kernel"]  # slip
        tokens = jnp.concatenate([jnp.tile(p["cls"], (5, 1, 1)), tokens + p["bias"]], axis=1)
        return tokens + p["pos"]

    params = {
        "kernel": _kernel(w).reshape(48, 10),
        "bias": _jax(b),
        "cls": _jax(token),
        "pos": _jax(positions),
    }
    return (port, (params, _image(x))), (original, (x,))


def flatten_before_linear(slip):
    """A small classifier; the features are flattened as NHWC for weights that expect NCHW."""
    (x,) = _randn((7, 3, 8, 10))
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(60, 9))
    conv, head = model[0], model[4]

    def port(kernel, bias, w_head, b_head, image):
        h = jax.nn.relu(_conv(image, kernel, padding="VALID") + bias)
        h = h.reshape(7, 3, 2, 4, 2, 5).max((2, 4))
        logits = (h if slip else h.transpose(0, 3, 1, 2)).reshape(7, -1) @ w_head  # slip
        return logits + b_head

    args = (_kernel(conv.weight), _jax(conv.bias), _jax(head.weight.T), _jax(head.bias), _image(x))
    return (port, args), (model, (x,))


def stft_window(slip):
    """A log spectrogram; jnp.hanning is symmetric where torch.hann_window is periodic."""
    audio, bank = _randn((3, 32), (5, 9))
    bank = bank.abs()

    def original(audio):
        spectrum = torch.stft(audio, 16, 4, window=torch.hann_window(16), return_complex=True)
        return torch.log(bank @ spectrum.abs() ** 2 + 1e-3)

    def port(filters, wave):
        padded = jnp.pad(wave, ((0, 0), (8, 8)), mode="reflect")
        frames = padded[:, 4 * jnp.arange(9)[:, None] + jnp.arange(16)]
        frames = frames * (jnp.hanning(16) if slip else jnp.hanning(17)[:-1])  # slip
        spectrum = jnp.fft.rfft(frames)
        return jnp.log((spectrum.real**2 + spectrum.imag**2) @ filters + 1e-3)

    return (port, (_jax(bank.T), _jax(audio))), (original, (audio,))


def residual_relu_left_out(slip):
    """A dilated residual block; the ReLU between its convolutions is left out."""
    x, w1, b1, w2 = _randn((4, 6, 9, 11), (6, 6, 3, 3), (6,), (6, 6, 3, 3))
    w1, w2 = w1 / 7, w2 / 7

    def original(x):
        out = F.relu(F.conv2d(x, w1, b1, padding=2, dilation=2), inplace=True)
        out = F.conv2d(out, w2, padding=1)
        out += x
        return out.relu_().mean((2, 3))

    def port(k1, bias, k2, image):
        h = _conv(image, k1, rhs_dilation=(2, 2)) + bias  # or here
        if not slip:
            h = jax.nn.relu(h)
        h = lax.conv_general_dilated(h, k2, (1, 1), "SAME", dimension_numbers=_NHWC)  # slip
        return jax.nn.relu(image + h).mean((1, 2))

    return (port, (_kernel(w1), _jax(b1), _kernel(w2), _image(x))), (original, (x,))
