"""ResNet-50 in Flax linen, with images as NHWC and kernels as HWIO."""

from functools import partial

import flax.linen as nn
import inputs
import jax
import jax.numpy as jnp
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

DEPTHS = (3, 4, 6, 3)
WIDTHS = (64, 128, 256, 512)

Conv = partial(nn.Conv, use_bias=False)
BatchNorm = partial(nn.BatchNorm, use_running_average=True, epsilon=1e-5)


def load():
    state = load_file(hf_hub_download(inputs.RESNET, "model.safetensors"))

    def kernel(name):
        # From OIHW to HWIO.
        return {"kernel": state[f"{name}.convolution.weight"].transpose(2, 3, 1, 0)}

    def affine(name):
        return {"scale": state[f"{name}.normalization.weight"], "bias": state[f"{name}.normalization.bias"]}

    def moments(name):
        mean = state[f"{name}.normalization.running_mean"]
        var = state[f"{name}.normalization.running_var"]
        return {"mean": mean, "var": var}

    stem = "resnet.embedder.embedder"
    params = {"stem_conv": kernel(stem), "stem_norm": affine(stem)}
    stats = {"stem_norm": moments(stem)}
    for stage, depth in enumerate(DEPTHS):
        for index in range(depth):
            source = f"resnet.encoder.stages.{stage}.layers.{index}"
            block = f"stage{stage}_block{index}"
            params[block], stats[block] = {}, {}
            for n in (1, 2, 3):
                params[block][f"conv{n}"] = kernel(f"{source}.layer.{n - 1}")
                params[block][f"norm{n}"] = affine(f"{source}.layer.{n - 1}")
                stats[block][f"norm{n}"] = moments(f"{source}.layer.{n - 1}")
            if index == 0:
                params[block]["skip_conv"] = kernel(f"{source}.shortcut")
                params[block]["skip_norm"] = affine(f"{source}.shortcut")
                stats[block]["skip_norm"] = moments(f"{source}.shortcut")
    params["head"] = {"kernel": state["classifier.1.weight"].T, "bias": state["classifier.1.bias"]}
    return jax.tree.map(jnp.asarray, {"params": params, "batch_stats": stats})


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = Conv(self.width, (1, 1), name="conv1")(x)
        y = BatchNorm(name="norm1")(y)
        y = nn.relu(y)
        y = Conv(self.width, (3, 3), strides=self.stride, padding=1, name="conv2")(y)
        y = BatchNorm(name="norm2")(y)
        y = nn.relu(y)
        y = Conv(4 * self.width, (1, 1), name="conv3")(y)
        y = BatchNorm(name="norm3")(y)
        if x.shape != y.shape:
            x = Conv(4 * self.width, (1, 1), strides=self.stride, name="skip_conv")(x)
            x = BatchNorm(name="skip_norm")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = Conv(64, (7, 7), strides=2, padding=3, name="stem_conv")(image)
        x = BatchNorm(name="stem_norm")(x)
        x = nn.relu(x)
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for stage, (depth, width) in enumerate(zip(DEPTHS, WIDTHS, strict=True)):
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                x = Bottleneck(width, stride, name=f"stage{stage}_block{index}")(x)
        x = jnp.mean(x, axis=(1, 2))
        return nn.Dense(1000, name="head")(x)


def classify(variables, image):
    return ResNet().apply(variables, image)


def loss(params, stats, image, label):
    logits = classify({"params": params, "batch_stats": stats}, image)
    return optax.softmax_cross_entropy_with_integer_labels(logits, label).mean()


def forward():
    image = inputs.image().transpose(0, 2, 3, 1)
    return classify, (load(), jnp.asarray(image))


def gradient():
    _, (variables, image) = forward()
    label = jnp.asarray(inputs.label())
    return jax.value_and_grad(loss), (variables["params"], variables["batch_stats"], image, label)
