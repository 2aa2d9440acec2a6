"""Convolutions: plain, transposed, unshared, and the extraction of their patches."""

import math
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from opdiff.cases import Array, Dims
from opdiff.cases.contractions import PAIRED_TERMS
from opdiff.cases.dtypes import BOOL
from opdiff.judge import Rule, Truth, magnitudes
from opdiff.ops.contraction import (
    KERNEL_DTYPES,
    SUMMABLE,
    contract,
    precision,
    refuse_widening,
    sum_of_products,
    widening,
)
from opdiff.ops.convolution import Geometry, Pads, channels_first, dilated, named_pads, torch_pad
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import Shapes

_CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")
_NUMERICS = ("precision", "preferred_element_type")


def _numerics(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _NUMERICS if name in options}


def _in_layout(convolve: Function, permute: Function, lhs: Any, rhs: Any, options: dict[str, Any]) -> Any:
    """Call `convolve(lhs, rhs, groups)`, which knows only channels first and groups of features."""
    image, kernel, result = channels_first(options.get("dimension_numbers"), lhs.ndim)
    lhs, groups = permute(lhs, image), options.get("feature_group_count", 1)
    if batch_groups := options.get("batch_group_count"):
        split = lhs.reshape(batch_groups, -1, *lhs.shape[1:]).swapaxes(0, 1)
        lhs, groups = split.reshape(len(split), -1, *lhs.shape[2:]), batch_groups
    return permute(convolve(lhs, permute(rhs, kernel), groups), np.argsort(result).tolist())


def _convolution_truth(lhs: Array, rhs: Array, **options: Any) -> Truth:
    def convolve(image: Array, kernel: Array, groups: int) -> Array:
        return Geometry.of(image.shape[2:], kernel.shape[2:], **options).convolve(image, kernel, groups)

    features = rhs.shape[channels_first(options.get("dimension_numbers"), rhs.ndim)[1][0]]
    product = partial(_in_layout, convolve, np.transpose, options=options)
    return sum_of_products(product, lhs, rhs, rhs.size // features, **_numerics(options))


def _torch_convolution(torch: Any, lhs: Any, rhs: Any, **options: Any) -> Any:
    def convolve(image: Any, kernel: Any, groups: int) -> Any:
        geometry = Geometry.of(image.shape[2:], kernel.shape[2:], **options)
        image, padding = geometry.torch_padded(torch, image)
        function = getattr(torch.nn.functional, f"conv{image.ndim - 2}d")
        return function(image, kernel, None, geometry.strides, padding, geometry.rhs_dilation, groups)

    refuse_widening(options)
    return _in_layout(convolve, torch.permute, lhs, rhs, options)


def _same_by_default(function: Function) -> Function:
    def call(lhs: Any, *rhs: Any, precision: str | None = None, **options: Any) -> Any:
        options["precision"] = precision and lax.Precision(precision)
        return function(lhs, *rhs, **{"window_strides": (1,) * (lhs.ndim - 2), "padding": "SAME", **options})

    return call


def _transposed_pads(window: Dims, strides: Dims, padding: str | Pads, **options: Any) -> Pads:
    """The padding of the dilated image. A named one gives the shape of the forward convolution's input."""
    reaches = dilated(window, options.get("rhs_dilation", (1, 1)))
    if not isinstance(padding, str):
        if not options.get("use_consistent_padding"):
            return padding
        return tuple((k - 1 - low, k - 1 - high) for k, (low, high) in zip(reaches, padding, strict=True))
    pads = []
    for reach, stride in zip(reaches, strides, strict=True):
        low, high = named_pads(padding, stride, reach, stride)
        pads.append((reach - 1 - low, reach - 1 - high + max(stride - reach, 0)))
    return tuple(pads)


def _plain_kernel(rhs: Any, flip: Function, options: dict[str, Any]) -> Any:
    return flip(rhs, (0, 1)).swapaxes(2, 3) if options.get("transpose_kernel") else rhs


def _transposed_truth(lhs: Array, rhs: Array, **options: Any) -> Truth:
    plain = {**options, "padding": _transposed_pads(rhs.shape[:2], **options)}
    return _convolution_truth(
        lhs,
        _plain_kernel(rhs, np.flip, options),
        lhs_dilation=options["strides"],
        dimension_numbers=_CHANNELS_LAST,
        **plain,
    )


def _torch_transposed(torch: Any, lhs: Any, rhs: Any, **options: Any) -> Any:
    refuse_widening(options)
    window, dilation = rhs.shape[:2], options.get("rhs_dilation", (1, 1))
    kernel = _plain_kernel(rhs, torch.flip, options).flip(0, 1).permute(2, 3, 0, 1)
    whole = torch.nn.functional.conv_transpose2d(
        lhs.permute(0, 3, 1, 2), kernel, stride=options["strides"], dilation=dilation
    )
    axes = zip(dilated(window, dilation), _transposed_pads(window, **options), strict=True)
    surplus = tuple((low + 1 - reach, high + 1 - reach) for reach, (low, high) in axes)
    return torch_pad(torch, whole, surplus).permute(0, 2, 3, 1)


def _patches(lhs: Array, filter_shape: Dims, **options: Any) -> Array:
    patches = Geometry.of(lhs.shape[2:], filter_shape, **options).patches(lhs)
    return patches.reshape(len(lhs), -1, *patches.shape[3:])


def _patches_truth(lhs: Array, **options: Any) -> Truth:
    patches = _patches(lhs, **options)
    return Truth(patches, scale=magnitudes(patches))


def _torch_patches(torch: Any, lhs: Any, filter_shape: Dims, **options: Any) -> Any:
    geometry = Geometry.of(lhs.shape[2:], filter_shape, **options)
    image, padding = geometry.torch_padded(torch, lhs)
    columns = torch.nn.functional.unfold(
        image, filter_shape, geometry.rhs_dilation, padding, geometry.strides
    )
    reach = dilated(filter_shape, geometry.rhs_dilation)[0]
    return columns.unflatten(2, ((image.shape[2] + 2 * padding[0] - reach) // geometry.strides[0] + 1, -1))


_UNSHARED = "nkhw,okhw->nohw"


def _local_truth(lhs: Array, rhs: Array, **options: Any) -> Truth:
    terms = lhs.shape[1] * math.prod(options["filter_shape"])
    patches = _patches(lhs, **options)
    return sum_of_products(partial(contract, _UNSHARED), patches, rhs, terms, **_numerics(options))


def _torch_local(torch: Any, lhs: Any, rhs: Any, **options: Any) -> Any:
    return torch.einsum(_UNSHARED, _torch_patches(torch, lhs, **options), rhs)


def _image_and_kernel(dims: tuple[Dims, ...]) -> bool:
    if len(dims) != 2 or not 3 <= len(dims[0]) == len(dims[1]) <= 5:
        return False
    return dims[0][1] == dims[1][1] and 0 not in dims[0][1:] + dims[1]


def _variant(name: str, *shapes: str, quick: bool = False, **params: Any) -> Variant:
    return Variant(name, params, KERNEL_DTYPES, Shapes(shapes[:1], shapes[1:]) if shapes else None, quick)


def _convolution(name: str, jax: Function, shapes: Shapes, *variants: Variant, **fields: Any) -> Op:
    defaults = {
        "category": "unmapped",
        "torch": _torch_convolution,
        "truth": _convolution_truth,
        "operands": (PAIRED_TERMS, PAIRED_TERMS),
        "dtypes": tuple(name for name in SUMMABLE if name not in BOOL),
    }
    return Op(name=name, jax=jax, rule=Rule.SUM, shapes=shapes, variants=variants, **{**defaults, **fields})


def _settings(shapes: Shapes, **params: Any) -> tuple[Variant, ...]:
    """One geometry, at the backend's precision and at the highest."""
    return Variant(params=params), precision("highest", Shapes(shapes.quick), **params)


_SMALL = "2x3x9x11__5x3x3x2"
# Enough channels for tensor cores and blocked kernels.
_DEEP = "2x64x8x8__32x64x3x3"
_PLAIN = Shapes((_SMALL,))
_TRANSPOSED = Shapes(("2x5x6x3__3x2x3x4",))
_IMAGE = Shapes(("2x3x7x6",))
_LOCAL = Shapes(("2x3x7x6__4x18x7x6",))
_UNEVEN = ((2, 0), (1, 3))
_DOUBLING: dict[str, Any] = {"strides": (2, 2), "padding": "SAME"}
_SKIPPING: dict[str, Any] = {
    "filter_shape": (3, 2),
    "window_strides": (2, 1),
    "rhs_dilation": (1, 2),
    "padding": "VALID",
}

OPS = (
    _convolution(
        "conv_general_dilated",
        _same_by_default(lax.conv_general_dilated),
        Shapes((_SMALL,), ("2x3x19__4x3x4",), ("1x1x16__1x1x3", "1x3x32x32__16x3x3x3"), _image_and_kernel),
        Variant("precision_highest", {"precision": "highest"}),
        _variant("default", _SMALL, _DEEP, "1x1x4099__1x1x3", "0x3x5x5__2x3x3x3", quick=True),
        precision("high", Shapes((_DEEP,))),
        precision("default", Shapes((_DEEP,))),
        Variant("precision_highest_deep", {"precision": "highest"}, ("float32",), Shapes((_DEEP,))),
        _variant("volume", "1x2x5x6x7__3x2x2x3x2"),
        _variant("pointwise", "2x19x5x7__9x19x1x1"),
        _variant("strided", _SMALL, window_strides=(2, 3)),
        _variant("valid", _SMALL, padding="VALID"),
        _variant("same_lower", _SMALL, padding="SAME_LOWER"),
        _variant("negative_padding", _SMALL, padding=((-1, 2), (3, -2))),
        _variant("dilated_image", _SMALL, padding=_UNEVEN, lhs_dilation=(2, 3)),
        _variant("dilated_kernel", _SMALL, rhs_dilation=(2, 3)),
        _variant("grouped", "2x6x9x7__9x2x3x3", feature_group_count=3, quick=True),
        _variant("depthwise", "2x8x9x7__8x1x3x3", feature_group_count=8),
        _variant("batch_grouped", "6x3x9x7__4x3x3x2", batch_group_count=2),
        _variant("channels_last", "2x9x11x3__3x2x3x5", dimension_numbers=_CHANNELS_LAST, quick=True),
        _variant(
            "scrambled",
            "9x3x11x2__2x5x3x3",
            dimension_numbers=("HCWN", "WOIH", "CWNH"),
            window_strides=(2, 1),
        ),
        *widening(_PLAIN),
        category="linalg",
    ),
    _convolution("conv", _same_by_default(lax.conv), _PLAIN, *_settings(_PLAIN, window_strides=(2, 1))),
    _convolution(
        "conv_with_general_padding",
        _same_by_default(lax.conv_with_general_padding),
        _PLAIN,
        *_settings(_PLAIN, window_strides=(1, 2), padding=_UNEVEN, lhs_dilation=(2, 1), rhs_dilation=(1, 2)),
    ),
    _convolution(
        "conv_transpose",
        lax.conv_transpose,
        _TRANSPOSED,
        *_settings(_TRANSPOSED, **_DOUBLING),
        _variant("valid", strides=(2, 3), padding="VALID"),
        _variant("dilated_kernel", rhs_dilation=(2, 3), **_DOUBLING),
        _variant("transposed_kernel", "2x5x6x3__3x2x4x3", transpose_kernel=True, **_DOUBLING),
        _variant("padded", strides=(2, 1), padding=_UNEVEN),
        _variant("forward_padded", strides=(2, 1), padding=((1, 1), (0, 1)), use_consistent_padding=True),
        torch=_torch_transposed,
        truth=_transposed_truth,
    ),
    _convolution(
        "conv_general_dilated_local",
        _same_by_default(lax.conv_general_dilated_local),
        _LOCAL,
        *_settings(_LOCAL, filter_shape=(3, 2)),
        _variant("strided", "2x3x7x6__4x18x3x4", **_SKIPPING),
        torch=_torch_local,
        truth=_local_truth,
    ),
    _convolution(
        "conv_general_dilated_patches",
        _same_by_default(lax.conv_general_dilated_patches),
        _IMAGE,
        *_settings(_IMAGE, filter_shape=(3, 2)),
        _variant("strided", **_SKIPPING),
        torch=_torch_patches,
        truth=_patches_truth,
        operands=(PAIRED_TERMS,),
    ),
)

EXCLUDED = dict.fromkeys(
    (
        "conv_dimension_numbers",
        "conv_general_permutations",
        "conv_general_shape_tuple",
        "conv_shape_tuple",
        "conv_transpose_shape_tuple",
    ),
    "works out the shapes or axes of a convolution, and computes no array",
)
