"""What a trial may change about an ATen op. A kernel that trusts its arguments would crash on more."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

_FLAGS = {"align_corners", "count_include_pad", "ceil_mode", "descending", "largest", "training", "upper"}
_FLAGS |= {"accumulate", "include_self", "right"}
_FACTORS = ("alpha", "beta", "value", "exponent", "threshold", "delta", "min", "max", "min_val", "max_val")
_OTHER_SETTINGS = {
    "approximate": ("none", "tanh"),
    "correction": (0, 1),
    "diagonal": (0, 1, -1),
    "reduction": (1, 2),
}
"""With the two above, the arguments that are safe to change. A kernel may trust a size that it is given."""
_ALONG_ANY_AXIS = {"_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "linalg_vector_norm", "glu"}
_ALONG_ANY_AXIS |= {"cumsum", "cumprod", "sort", "topk", "flip", "roll"}
_ALONG_ANY_AXIS |= {"cat", "stack", "gather", "scatter", "index_select"}
"""These and the reductions check a `dim`. Another kernel, such as an FFT's, may crash on a negative one."""
_TRUSTING = ("max_pool", "ctc_loss", "embedding_bag")
"""Even on a CPU, these write or read wherever their indices point."""


def settings_of(function: Any, aten: str, given: Mapping[str, Any], rank: int) -> dict[str, list[Any]]:
    """As `Op.settings` has them."""
    others: dict[str, Any] = dict(_OTHER_SETTINGS)
    if aten in _ALONG_ANY_AXIS or torch.Tag.reduction in function.tags:
        others["dim"] = range(-rank, 0)
    found: dict[str, list[Any]] = {}
    for name, value in given.items():
        if isinstance(value, list):
            choices = _other_lists(name, value) or [[one] for one in others.get(name, ())]
            found[name] = [value, *choices] if choices else []
        elif isinstance(value, bool):
            found[name] = [value, not value] if name in _FLAGS else []
        elif name in others or isinstance(value, float) or (name in _FACTORS and value is not None):
            found[name] = [value, *others.get(name, ())]
    return {name: some for name, some in found.items() if some}


def _other_lists(name: str, value: list[int]) -> list[list[int]]:
    """A roll in the other direction, and padding that is on the other side or on both."""
    if name == "pad":
        sides = list(zip(value[::2], value[1::2], strict=True))
        halves = [((left + right) // 2, (left + right + 1) // 2) for left, right in sides]
        return [[one for pair in form for one in pair] for form in ([one[::-1] for one in sides], halves)]
    return [[-one for one in value]] if name == "shifts" else []


def safe_indices(aten: str, operands: Sequence[Any], result: Any) -> dict[int, range]:
    """By operand: those up to the real run's largest, or for a pooling's gradient all of one plane."""
    if not any(name in aten for name in _TRUSTING):
        return {}
    plane = result.shape[-3 if "3d" in aten else -2 :].numel() if "pool" in aten else 0
    return {
        at: range(min(int(one.min()), 0), max(int(one.max()) + 1, plane))
        for at, one in enumerate(operands)
        if one.numel() and not one.is_floating_point()
    }
