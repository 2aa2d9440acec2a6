"""The values inside PyTorch's fused ops, which a port computes one by one.

They only help to place a mistake. The op's own result in float64 is what the run goes on with.
Each function takes the op's result and its arguments by name, and yields a chain of steps.
"""

from collections.abc import Callable, Iterator
from typing import Any

Steps = Iterator[tuple[str, Any]]


def _normalised(x: Any, mean: Any, variance: Any, eps: float, weight: Any) -> Steps:
    yield "variance + eps", variance + eps
    yield "deviation", (deviation := (variance + eps).sqrt())
    yield "1 / deviation", 1 / deviation
    yield "normalised", (normalised := (x - mean) / deviation)
    if weight is not None:
        yield "scaled", normalised.reshape(weight[0]) * weight[1]


def _by_statistics(x: Any, axes: list[int], eps: float, weight: Any) -> Steps:
    yield "mean", (mean := x.mean(axes, keepdim=True))
    yield "centred", x - mean
    yield "variance", (variance := (x - mean).square().mean(axes, keepdim=True))
    yield from _normalised(x, mean, variance, eps, weight)


def _by_channel(vector: Any, like: Any) -> Any:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _layer_norm(_: Any, input: Any, normalized_shape: Any, weight: Any, eps: float, **__: Any) -> Steps:
    scale = None if weight is None else (input.shape, weight)
    return _by_statistics(input, list(range(-len(normalized_shape), 0)), eps, scale)


def _group_norm(_: Any, input: Any, weight: Any, group: int, eps: float, **__: Any) -> Steps:
    scale = None if weight is None else (input.shape, _by_channel(weight, input))
    return _by_statistics(input.reshape(len(input), group, -1), [2], eps, scale)


def _batch_norm(_: Any, input: Any, weight: Any, training: bool = False, **given: Any) -> Steps:
    scale = None if weight is None else (input.shape, _by_channel(weight, input))
    eps = given["eps" if "eps" in given else "epsilon"]
    if training:
        return _by_statistics(input, [0, *range(2, input.ndim)], eps, scale)
    mean, variance = (_by_channel(given[name], input) for name in ("running_mean", "running_var"))
    return _normalised(input, mean, variance, eps, scale)


def _softmax(_: Any, self: Any, dim: int, **__: Any) -> Steps:
    yield "shifted", (shifted := self - self.amax(dim, keepdim=True))
    yield "exp", (powers := shifted.exp())
    yield "sum", powers.sum(dim, keepdim=True)


def _addmm(result: Any, self: Any, beta: float = 1, **_: Any) -> Steps:
    yield "product", result - beta * self


def _convolution(result: Any, bias: Any, **_: Any) -> Steps:
    if bias is not None:
        yield "without bias", result - _by_channel(bias, result)


def _addcmul(_: Any, tensor1: Any, tensor2: Any, value: float = 1, **__: Any) -> Steps:
    yield "product", tensor1 * tensor2
    yield "scaled", value * tensor1 * tensor2


def _addcdiv(_: Any, tensor1: Any, tensor2: Any, value: float = 1, **__: Any) -> Steps:
    yield "quotient", tensor1 / tensor2
    yield "scaled", value * tensor1 / tensor2


_BY_OP: dict[str, Callable[..., Steps]] = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "convolution": _convolution,
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), _batch_norm),
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
}


def steps_of(op: str) -> Callable[[Any, Any, dict[str, Any]], Steps] | None:
    """For an op that has inner steps, a function of the op itself, its result and its arguments."""
    if op in _BY_OP:
        return lambda _, result, given: _BY_OP[op](result, **given)
    return _terms if "loss" in op and "backward" not in op else None


def _terms(function: Any, _: Any, given: dict[str, Any]) -> Steps:
    if given.get("reduction", 1) and any(one.name == "reduction" for one in function._schema.arguments):
        terms = function(**{**given, "reduction": 0})
        yield "terms", terms[0] if isinstance(terms, tuple) else terms
