"""ATen's ops in the catalogue's terms: their names, the order of their operands and their parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

DOTS = ("mm", "addmm", "bmm", "baddbmm")
_ATEN_NAMES = {
    "logistic": "sigmoid",
    "sub": "rsub",
    "max": "maximum",
    "min": "minimum",
    "select_n": "where",
    "top_k": "topk",
    "reduce_sum": "sum",
    "reduce_prod": "prod",
    "reduce_max": "amax max",
    "reduce_min": "amin min",
    "dot_general": " ".join(DOTS),
    "conv_general_dilated": "convolution",
    "softmax": "_softmax _safe_softmax",
    "log_softmax": "_log_softmax",
    "transpose": "permute t",
    "reshape": "view _unsafe_view",
    "broadcast_in_dim": "expand",
    "concatenate": "cat",
    "split": "split_with_sizes unbind",
    "rev": "flip",
    "qr": "linalg_qr",
    "svd": "_linalg_svd",
    "eigh": "_linalg_eigh",
    "eig": "linalg_eig",
}
"""By the catalogue's name, ATen's where they differ."""
_NAMES = {aten: name for name, some in _ATEN_NAMES.items() for aten in some.split()}
OPERAND_ORDERS = {"rsub": ("other", "self"), "where": ("condition", "other", "self")}
OPERAND_ORDERS |= {"addmm": ("mat1", "mat2", "self"), "baddbmm": ("batch1", "batch2", "self")}
"""The arguments in the catalogue's order, where ATen has another."""
RESULT_ORDERS = {"_linalg_eigh": (1, 0), "_linalg_svd": (1, 0, 2)}
_OTHER_MEANINGS = ("clamp", "sign", "round", "real", "imag", "conj")
"""JAX's primitives of these names take other operands, or give another result for some."""


def name_of(aten: str, settings: Mapping[str, Any]) -> str:
    return "conv_transpose" if settings.get("transposed") else _NAMES.get(aten, aten)


def axes_of(settings: Mapping[str, Any], rank: int) -> list[int]:
    """Those that a reduction or a softmax runs along."""
    axes = range(rank) if settings.get("dim") in (None, []) else np.ravel(settings["dim"])
    return [int(axis) % rank for axis in axes]


def params_of(
    name: str, settings: Mapping[str, Any], ranks: Sequence[int], is_pointwise: bool
) -> dict[str, Any] | None:
    """The parameters with which the catalogue's op is this one, or None if there are none.

    `ranks` are those of its operands, and `settings` its other arguments, with their defaults.
    """
    if settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1 or not ranks:
        return None
    rank = ranks[0]
    if is_pointwise:
        is_plain = all(one is None for key, one in settings.items() if key != "alpha")
        return {} if is_plain and name not in _OTHER_MEANINGS else None
    if name == "dot_general":
        batch = [0] if rank == 3 else []
        return {"dimension_numbers": [[[rank - 1], [rank - 2]], [batch, batch]]}
    if name.startswith("reduce_") and rank:
        return {"axes": axes_of(settings, rank), "keepdims": settings.get("keepdim", False)}
    if name in ("cumsum", "cumprod") and rank:
        return {"axis": settings["dim"] % rank, "reverse": False}
    if name == "conv_general_dilated":
        return _convolution(settings, rank)
    return _factorisation(name, settings)


def _convolution(settings: Mapping[str, Any], rank: int) -> dict[str, Any]:
    strides, pads, dilation = (
        np.broadcast_to(settings[key], rank - 2).tolist() for key in ("stride", "padding", "dilation")
    )
    return {
        "dimension_numbers": [list(range(rank))] * 3,
        "window_strides": strides,
        "padding": [[one, one] for one in pads],
        "lhs_dilation": [1] * (rank - 2),
        "rhs_dilation": dilation,
        "batch_group_count": 1,
        "feature_group_count": settings["groups"],
    }


def _factorisation(name: str, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    if name == "qr" and settings["mode"] != "r":
        return {"pivoting": False, "full_matrices": settings["mode"] == "complete"}
    if name == "svd" and settings["compute_uv"]:
        return {"compute_uv": True, "full_matrices": settings["full_matrices"]}
    if name == "eigh" and settings["compute_v"]:
        return {"lower": settings["UPLO"] == "L"}
    if name == "eig":
        return {"compute_left_eigenvectors": False, "compute_right_eigenvectors": True}
    return None
