"""A PyTorch function as a function of NumPy arrays, as it is or in float64, for the test of a kernel."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import jax
import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from opdiff.cases import DTYPES, Array, DType
from opdiff.graph.torch.geometry import dtype_name, to_numpy

_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def is_pytorchs(value: Any) -> bool:
    """Whether it is a part of PyTorch, or a tensor, module, op, autograd function or compiled function."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] == "torch"
    homes = [one.__module__ for one in (value if isinstance(value, type) else type(value)).__mro__]
    homes.append(getattr(value, "__module__", ""))
    return any(str(home).partition(".")[0] == "torch" for home in homes) or (
        callable(value) and hasattr(value, "_torchdynamo_orig_callable")
    )


def as_array(leaf: Any) -> Any:
    """A tensor as a NumPy array, and anything else as it is."""
    return to_numpy(leaf) if is_tensor(leaf) and dtype_name(leaf.dtype) in DTYPES else leaf


def wanting_gradients(leaves: Sequence[Any]) -> list[bool]:
    """Those that require a gradient, as in `gradcheck`, or all if the user has marked none.

    A parameter requires one by default, which says nothing about the other tensors.
    """
    own = [isinstance(one, torch.nn.Parameter) for one in leaves]
    marks = [is_tensor(one) and one.requires_grad for one in leaves]
    is_marked = any(mark and not is_own for mark, is_own in zip(marks, own, strict=True))
    return [mark or not (is_marked or is_own) for mark, is_own in zip(marks, own, strict=True)]


def shared_weights(fn: Any, reference: Any) -> dict[str, Any]:
    """The parameters of one module that the other has too."""
    ours = _weights(fn)
    return {name: ours[name] for name in _partners(ours, _weights(reference))}


def unshared_weights(fn: Any, reference: Any) -> list[str]:
    """The names of the others that are trained."""
    shared = shared_weights(fn, reference)
    return [name for name, one in _weights(fn).items() if one.requires_grad and name not in shared]


def _partners(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, str]:
    """Their name for each of ours with the same values: the same name, or else the only one that fits."""
    fitting = {
        name: [
            other for other, its in theirs.items() if one.shape == its.shape and torch.equal(one, its.to(one))
        ]
        for name, one in ours.items()
    }
    same = {name: name for name, some in fitting.items() if name in some}
    others = {
        name: [one for one in some if one not in same] for name, some in fitting.items() if name not in same
    }
    wanted = [one for some in others.values() for one in some]
    return same | {name: some[0] for name, some in others.items() if len(some) == 1 == wanted.count(some[0])}


def _weights(function: Any) -> dict[str, Any]:
    named = function.named_parameters() if isinstance(function, torch.nn.Module) else ()
    # `torch.compile` adds this level to a module.
    return {name.replace("_orig_mod.", ""): one for name, one in named}


class TorchCall:
    """Each call gets new tensors that lie as the `given` ones do, so the function may write to them.

    `tree` makes the arguments, and the weights that replace a module's own, from a list of leaves.
    A module's other floats are cast to `cast`.
    """

    def __init__(self, function: Any, tree: Any, given: Sequence[Any], cast: DType | None = None) -> None:
        self._function, self._tree, self._given, self._cast = function, tree, given, cast
        tensors = filter(is_tensor, (*given, *_weights(function).values()))
        self._own_names = _partners(tree.unflatten(given)[1], _weights(function))
        self._device = next((one.device for one in tensors), torch.get_default_device())

    def result(self, leaves: Sequence[Any]) -> Any:
        tensors = list(map(self._tensor, leaves, self._given, map(self._requires_grad, self._given)))
        with self._context():
            result = self._call(tensors)
        return jax.tree.map(lambda leaf: np.array(as_array(leaf)), result)

    def gradients(
        self, leaves: Sequence[Any], places: Sequence[int], cotangents: Sequence[Array]
    ) -> dict[int, Array]:
        """The vjp, for those of the leaves at `places` that autograd reaches."""
        with torch.inference_mode(False), torch.enable_grad():
            tensors = [
                self._tensor(leaf, given, at in places)
                for at, (leaf, given) in enumerate(zip(leaves, self._given, strict=True))
            ]
            # Edges stay where they are if the function writes to a tensor. And given tensors,
            # `grad` would leave the mode that widens a backward pass.
            inputs = [get_gradient_edge(tensors[at]) for at in places]
            with self._context():
                pairs = zip(jax.tree.leaves(self._call(tensors)), cotangents, strict=True)
                live = [(one, weight) for one, weight in pairs if is_tensor(one) and one.requires_grad]
                if not live:
                    return {}
                outputs = [get_gradient_edge(one) for one, _ in live]
                # PyTorch's cotangent is the conjugate of JAX's.
                weights = [_from_numpy(weight).conj().resolve_conj().to(one) for one, weight in live]
                found = torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
        return {at: np.array(to_numpy(one)) for at, one in zip(places, found, strict=True) if one is not None}

    @contextmanager
    def _context(self) -> Iterator[None]:
        with ExitStack() as stack:
            if dynamo := sys.modules.get("torch._dynamo"):
                # After a few dtypes and shapes, a compiled function would silently run eagerly.
                stack.enter_context(dynamo.config.patch(recompile_limit=sys.maxsize))
            yield

    def _call(self, tensors: list[Any]) -> Any:
        args, weights = self._tree.unflatten(tensors)
        if not isinstance(module := self._function, torch.nn.Module):
            return _as_tree(self._function(*args))
        new = {id(one): self._own_copy(one) for one in (*module.parameters(), *module.buffers())}
        own = _weights(module)
        new |= {id(own[name]): weights[shared] for shared, name in self._own_names.items()}
        # Each layer once: given one under two names, `functional_call` does not put its weights back.
        state = {
            name: new[id(one)]
            for prefix, layer in module.named_modules()
            for named in (layer.named_parameters, layer.named_buffers)
            for name, one in named(prefix, recurse=False, remove_duplicate=False)
        }
        return _as_tree(torch.func.functional_call(module, state, args, tie_weights=False))

    def _own_copy(self, tensor: Any) -> Any:
        dtype = getattr(torch, self._cast.name) if self._cast and _is_wide_float(tensor) else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    def _requires_grad(self, given: Any) -> bool:
        """Without a backward pass too, since a kernel may then take another path."""
        return is_tensor(given) and given.requires_grad

    def _tensor(self, leaf: Any, given: Any, requires_grad: bool) -> Any:
        if not isinstance(leaf, np.ndarray | jax.Array) or leaf.dtype.name not in DTYPES:
            return leaf
        if isinstance(given, jax.Array) and leaf.dtype == np.int32:
            leaf = np.asarray(leaf, np.int64)  # Each framework's default, which labels must have.
        values = _from_numpy(leaf).requires_grad_(requires_grad)
        # A copy, because autograd forbids writing to a leaf.
        return self._memory_for(values, given).copy_(values)

    def _memory_for(self, values: Any, given: Any) -> Any:
        if not is_tensor(given) or _overlaps_itself(given):
            return torch.empty_like(values, device=given.device if is_tensor(given) else self._device)
        size = given.storage_offset() + 1
        size += sum(max(n - 1, 0) * step for n, step in zip(given.shape, given.stride(), strict=True))
        # A kernel that ignores the strides then reads NaN, and not what the memory happened to hold.
        gap = np.nan if _is_wide_float(values) else 0
        memory = torch.full([size], gap, dtype=values.dtype, device=given.device)
        return memory.as_strided(given.shape, given.stride(), given.storage_offset()).detach()


class WideTorchCall(TorchCall):
    """The same on the CPU, with every float in float64: arguments, weights, casts and new tensors."""

    def __init__(self, function: Any, tree: Any, given: Sequence[Any], epsilon: float) -> None:
        """`epsilon` is for an `rms_norm` that has none, and would take that of float64."""
        super().__init__(function, tree, given)
        self._epsilon = epsilon

    def _requires_grad(self, given: Any) -> bool:
        return False

    @contextmanager
    def _context(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_Widening(self._epsilon))
            yield

    def _memory_for(self, values: Any, given: Any) -> Any:
        return torch.empty_like(values, dtype=_wide_dtype(values.dtype))


class _Widening(TorchFunctionMode):
    """It lies above autograd, which therefore sees only float64."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self._epsilon = epsilon
        self._copies: dict[int, tuple[Any, Any]] = {}
        """By its id, a narrow tensor and its one wide copy, so that a write to it is read back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__array__:
            raise TypeError("it hands a tensor to NumPy")
        kwargs = kwargs or {}
        if func in (torch.rms_norm, torch.nn.functional.rms_norm):
            eps = args[3] if args[3:] else kwargs.get("eps")
            args, kwargs = args[:3], {**kwargs, "eps": self._epsilon if eps is None else eps}
        func = torch.Tensor.double if func in _CASTS else func
        result = func(*self._wide(args), **{name: self._wide(one) for name, one in kwargs.items()})
        return self._wide(result) if is_tensor(result) else result

    def _wide(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._wide, value))
        if isinstance(value, torch.dtype | type(torch.FloatTensor)):
            return _wide_dtype(getattr(value, "dtype", value))
        if not is_tensor(value) or (value.is_cpu and value.dtype == _wide_dtype(value.dtype)):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to("cpu", _wide_dtype(value.dtype))
        return self._copies[id(value)][1]


def _wide_dtype(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _is_wide_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.itemsize > 1)


def _from_numpy(array: Any) -> Any:
    """As bytes, because the bridge lacks bfloat16 and float8."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.asarray(array).flatten().view(np.uint8)).view(dtype).reshape(array.shape)


def _overlaps_itself(tensor: Any) -> bool:
    """Whether elements may share memory, as after `expand`, and so cannot take values of their own."""
    span = 0
    for step, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and step <= span:
            return True
        span += (length - 1) * step
    return False


def _as_tree(result: Any) -> Any:
    """With the containers that JAX does not know, such as the result of `torch.sort`, as plain ones."""
    if isinstance(result, jax.Array):
        raise TypeError("it returns a JAX array")
    if isinstance(result, Mapping):
        return {key: _as_tree(one) for key, one in result.items()}
    if isinstance(result, tuple | list):
        make: Callable[..., Any] = getattr(result, "_make", tuple)
        return make(map(_as_tree, result))
    return result
