"""One call of an ATen op as a function of arrays. It writes only to copies, and so can run again."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from opdiff.cases import DTYPES, Array, dtype_of, identical, widen
from opdiff.cases.memory import aligned_empty
from opdiff.graph import Op, Role, is_float, wide_dtype, widened
from opdiff.graph.op import Export
from opdiff.graph.primitives import truths
from opdiff.graph.primitives.sums import sum_of
from opdiff.graph.torch import catalogue
from opdiff.graph.torch.attention import attention_results, is_attention
from opdiff.graph.torch.geometry import Geometry, dtype_name, to_numpy
from opdiff.graph.torch.inner import steps_of
from opdiff.graph.torch.leaves import tensors_in
from opdiff.graph.torch.trials import safe_indices, settings_of
from opdiff.judge.apart import norm_apart
from opdiff.judge.expectation import Expectation
from opdiff.runners.cutting import Cut
from opdiff.runners.device_errors import raise_if_out_of_memory

_COPIES = ("clone", "_to_copy", "copy")
_MOVES = (*_COPIES, "cat", "stack", "flip", "roll", "repeat")
_LOOKUPS = ("embedding", "index_select", "index", "gather")
"""These read a few rows of what may be a large table, which is therefore not widened."""
_PLACINGS = ("where", "masked_fill", "index_put", "index_copy", "scatter", "constant_pad_nd", "tril", "triu")
_PADDINGS = ("reflection_pad", "replication_pad")
_BINARY = ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
"""A Python number that one of these takes as `other` is an operand, as a literal is in JAX."""
_FILLS = ("copy", "fill", "zero", "normal", "uniform", "bernoulli", "exponential", "random")
"""In place, these read only the shape of the tensor that they write."""
_ADDS = ("addcdiv", "addcmul", "lerp", "index_add", "scatter_add", "add", "sub", "adam", "adamw", "sgd")
_LARGE, _HUGE = 1 << 16, 1 << 24
"""In elements."""
_SUSPECT = 8
"""A fused op that is this many roundings from float64 may be so because its problem is ill-conditioned."""


class Slot(NamedTuple):
    """It stands for a tensor or an operand among the arguments."""

    operand: int | None
    """None for a tensor of which only the shape counts."""
    geometry: Geometry | None = None
    """None for a Python number."""
    device: str = "cpu"
    is_written: bool = False


def aten_name(function: Any) -> str:
    return str(function.overloadpacket.__name__.removesuffix("_"))


def operands_of(function: Any, given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The tensors and numbers that are its operands, in their order and by the argument that holds them."""
    aten = aten_name(function)
    operands = {name: tensors_in(given[name]) for name in (*catalogue.OPERAND_ORDERS.get(aten, ()), *given)}
    if aten in _BINARY and not operands["other"]:
        is_whole = type(given["other"]) is int and given["self"].is_floating_point()
        operands["other"] = [float(given["other"]) if is_whole else given["other"]]
    fills = aten in _FILLS and function.overloadpacket.__name__ != aten
    if fills or aten.endswith("_like") or aten.startswith("new_"):
        operands["self"] = []
    return operands | {name: [] for name in _outs(function) if name in operands}


@cache
def _outs(function: Any) -> list[str]:
    return [one.name for one in function._schema.arguments if one.is_out]


@cache
def _defaults(function: Any) -> dict[str, Any]:
    arguments = (one for one in function._schema.arguments if "Tensor" not in str(one.type))
    return {one.name: one.default_value for one in arguments if one.has_default_value()}


class AtenOp(Op):
    def __init__(
        self, function: Any, given: Mapping[str, Any], positional: int, written: Collection[str]
    ) -> None:
        """`given` and `written` go by the arguments' names. It is made before the call changes a geometry."""
        self.aten, operands = aten_name(function), operands_of(function, given)
        self.function, self.positional, self._slots = function, positional, list[Slot]()
        held = {name: some for name, some in operands.items() if some or tensors_in(given[name])}
        slots = {
            name: self._with_slots(given[name], name in written, bool(some)) for name, some in held.items()
        }
        self.arguments = {**given, **slots}
        self.plain = {name: one for name, one in given.items() if one is not None and not tensors_in(one)}
        """The arguments that hold no tensor."""
        params = {name: one for name, one in self.plain.items() if name not in slots}
        role = Role.MOVE if self.aten in _MOVES else Role.COMPUTE
        super().__init__(catalogue.name_of(self.aten, params), role, params)
        self._ranks = [len(one.geometry.shape) for one in self._slots if one.geometry]
        if any(self._ranks[:1]) and (self.name.startswith("reduce_") or "softmax" in self.name):
            params["axes"] = catalogue.axes_of(params, self._ranks[0])
        if function.namespace != "aten":  # A custom op may take float64 and still compute in float32.
            self.roundoff = DTYPES["float32"].roundoff
        self.adds = self.aten.removeprefix("_foreach_").removeprefix("_fused_") in _ADDS
        self.only_copies = self.aten in (*_LOOKUPS, *_PLACINGS) or self.aten[:-2] in _PADDINGS
        self.is_in_place = any(one.is_written for one in self._slots[:1])
        self._cut: Cut | None = None
        self.results: Sequence[Geometry] = ()
        self.kept: list[Array] = []
        """The real results, where another run may not give them."""
        self._ranges: dict[int, range] = {}
        """By operand, the indices that are safe for a kernel which does not check them."""
        self._may_reshape, self._default_dtype = False, torch.get_default_dtype()

    def _with_slots(self, value: Any, is_written: bool, is_read: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._with_slots(one, is_written, is_read) for one in value]
        if value is None:
            return value
        slot = Slot(len(self._slots) if is_read else None)
        if isinstance(value, torch.Tensor):
            slot = Slot(slot.operand, Geometry.of(value), str(value.device), is_written)
        self._slots += [slot] if is_read else []
        return slot

    def note_results(self, operands: Sequence[Any], results: Sequence[Any], has_drawn: bool) -> None:
        self.results, self.is_random = list(map(Geometry.of, results)), has_drawn
        if has_drawn or torch.Tag.dynamic_output_shape in self.function.tags:
            self.kept = [to_numpy(one).copy() for one in results]
        self._ranges = safe_indices(self.aten, operands, results[0])
        self.runs_kernel = not (has_drawn or "empty" in self.aten)
        if self.aten in _COPIES and len(self._dtypes) > 1:
            self.name = "convert_element_type"
            self.role = Role.MOVE if all(DTYPES[one].is_inexact for one in self._dtypes) else Role.COMPUTE
        if self.aten in (*catalogue.DOTS, "convolution") and self._dtypes == {"float32"}:
            self._cut = self._measured_cut(operands, results[0])

    @property
    def _dtypes(self) -> set[str]:
        return {one.dtype for one in (*self.results, *(slot.geometry for slot in self._slots)) if one}

    # Running it.

    def real(self, operands: Sequence[Any]) -> list[Any]:
        with default_dtype(self._default_dtype):
            results = None if self.is_random else self._arrays(self.on_tensors(self._tensors(operands)))
        return self.kept if results is None else results

    def wide(self, operands: Sequence[Any]) -> list[Any] | None:
        if self.aten == "native_dropout" and self.is_random:
            return [widen(operands[0]) * self.kept[1] / (1 - self.params["p"]), self.kept[1]]
        if self.is_random:  # In float64 it would draw other numbers.
            return None if operands else list(map(widened, self.kept))
        if self.aten in _COPIES and self._only_holds(operands[0]):
            return [np.broadcast_to(operands[0], self.results[0].shape)]
        if (
            self.aten == "mm"
            and operands[1].size > _HUGE
            and operands[1].itemsize < 8
            and is_float(operands[1])
        ):
            return [self._product_in_blocks(*operands)]
        try:
            with default_dtype(torch.float64):
                results = self._arrays(self._in_float64(self._tensors(operands, is_wide=True)))
        except Exception as error:  # A custom op may refuse float64 in any way.
            raise_if_out_of_memory(error)
            return None
        return results and list(map(widened, results))

    def widest(self, operands: Sequence[Any]) -> list[Any]:
        """A trial may give it an index out of range, or the like. Its results are then zeros."""
        ends = (
            (int(end), safe)
            for at, safe in self._ranges.items()
            for end in (operands[at].min(), operands[at].max())
        )
        try:
            if all(end in safe for end, safe in ends):
                results = self.wide(operands) if self._indexes_on_a_card else super().widest(operands)
                if results := results or self.kept:
                    return results
        except (RuntimeError, IndexError) as error:
            raise_if_out_of_memory(error)
        return [np.zeros(one.shape, wide_dtype(DTYPES[one.dtype].numpy)) for one in self.results]

    @cached_property
    def _indexes_on_a_card(self) -> bool:
        """There a bad index would end the user's CUDA context, so its float64 form runs on the CPU."""
        is_indexing = self.only_copies or self.aten.startswith(("index", "scatter", "nll_loss", "embedding"))
        return is_indexing and any(one.device != "cpu" for one in self._slots)

    def _product_in_blocks(self, *operands: Array) -> Array:
        """A vocabulary's matrix is the largest weight by far, and is not widened whole."""
        left, right = (
            slot.geometry.tensor(one)
            for slot, one in zip(self._slots, operands, strict=True)
            if slot.geometry
        )
        result = np.empty(self.results[0].shape, wide_dtype(operands[1].dtype))
        left, step = _in_wide_memory(left), max(_HUGE // 4 // len(right), 1)
        for start in range(0, right.shape[1], step):
            result[:, start : start + step] = to_numpy(left @ _in_wide_memory(right[:, start : start + step]))
        return result

    def _only_holds(self, operand: Array) -> bool:
        """Whether a copy keeps the operand's numbers, once no dtype rounds them."""
        kinds = {(one.is_inexact, one.is_complex) for one in map(DTYPES.__getitem__, self._dtypes)}
        return len(kinds) == 1 and is_float(operand) and operand.ndim <= len(self.results[0].shape)

    def _in_float64(self, tensors: Sequence[Any]) -> list[Any]:
        if not is_attention(self.aten):
            return self.on_tensors(tensors, _wide_dtype)
        results = attention_results(self.aten, self._filled(tensors, _wide_dtype)[0])
        # The others only serve its own backward kernel, whose form in float64 does without them.
        others = self.results[len(results) :]
        return [*results, *(torch.zeros(one.shape, dtype=getattr(torch, one.dtype)) for one in others)]

    def _tensors(self, operands: Sequence[Array], is_wide: bool = False, first: int = 0) -> list[Any]:
        def tensor(slot: Slot, array: Array) -> Any:
            if not slot.geometry:
                return array.item()
            array = np.asarray(
                array, None if is_wide and is_float(array) else DTYPES[slot.geometry.dtype].numpy
            )
            given = slot.geometry.tensor(array).to(
                "cpu" if is_wide and self._indexes_on_a_card else slot.device
            )
            return _in_wide_memory(given) if is_wide and self.aten not in _LOOKUPS else given

        return list(map(tensor, self._slots[first:], operands[first:]))

    def _filled(
        self, tensors: Sequence[Any], dtype_for: Callable[[Any], Any]
    ) -> tuple[dict[str, Any], list[Any]]:
        """The arguments by name, and the tensors among them that the op writes."""
        written = []

        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(filled, value))
            if not isinstance(value, Slot):
                return dtype_for(value) if isinstance(value, torch.dtype) else value
            if value.operand is None:
                assert value.geometry is not None
                dtype = dtype_for(getattr(torch, value.geometry.dtype))
                given = torch.empty_strided(
                    value.geometry.shape, value.geometry.strides, dtype=dtype, device=value.device
                )
            else:
                given = tensors[value.operand]
                given = given.clone() if value.is_written and given is not None else given
            written.extend([given] if value.is_written else [])
            return given

        return {name: filled(one) for name, one in self.arguments.items()}, written

    def on_tensors(
        self, tensors: Sequence[Any], dtype_for: Callable[[Any], Any] = lambda one: one
    ) -> list[Any]:
        given, written = self._filled(tensors, dtype_for)
        items = list(given.items())
        returned = self.function(
            *(one for _, one in items[: self.positional]), **dict(items[self.positional :])
        )
        return results_of(self.aten, written, returned)

    def _arrays(self, tensors: Sequence[Any]) -> list[Array] | None:
        """None if they have other shapes than the real results, as those of `nonzero` may."""
        results = list(map(to_numpy, tensors))
        if [one.shape for one in results] != [one.shape for one in self.results] and not self._may_reshape:
            return None
        # What an empty tensor holds differs from run to run.
        return list(map(np.zeros_like, results)) if "empty" in self.aten else results

    def inner_steps(self, operands: Sequence[Any], result: Array) -> Iterator[tuple[str, Array]]:
        if (steps := steps_of(self.aten)) and not self.is_random and is_float(result):
            # The steps of a product with a bias read only that, and its weight may be large.
            unread = 2 if self.name in ("dot_general", "conv_general_dilated") else 0
            tensors = [*[None] * unread, *self._tensors(operands, True, unread)]
            given, _ = self._filled(tensors, _wide_dtype)
            tensor = self.results[0].tensor(result).to(self._slots[0].device)
            yield from ((name, to_numpy(value)) for name, value in steps(self.function, tensor, given))

    # Judging it.

    @property
    def _settings(self) -> Mapping[str, Any]:
        return _defaults(self.function) | {
            name: one for name, one in self.params.items() if name in self.plain
        }

    @property
    def settings(self) -> Mapping[str, Sequence[Any]]:
        return settings_of(self.function, self.aten, self._settings, max(self._ranks, default=0))

    def with_params(self, /, **params: Any) -> Op:
        other = copy.copy(self)
        other.arguments, other._may_reshape = {**self.arguments, **params}, True
        return other

    @cached_property
    def _form(self) -> dict[str, Any] | None:
        """Its parameters in the catalogue, if that has this very op."""
        if self.function.namespace != "aten" or len(self._ranks) < len(self._slots):
            return None
        if self.is_cast:
            return {"new_dtype": self.results[0].dtype} if self.aten == "_to_copy" else None
        if truths.has_unique_result(self.name) and (len(self._dtypes) > 1 or self.results[1:]):
            return None
        is_pointwise = torch.Tag.pointwise in self.function.tags and self.role is Role.COMPUTE
        return catalogue.params_of(self.name, self._settings, self._ranks, is_pointwise)

    @property
    def catalogue_params(self) -> Mapping[str, Any]:
        if self._form is not None:
            return self._form
        return {name: one if isinstance(one, int | str) else str(one) for name, one in self.plain.items()}

    def expectation(self) -> Expectation | None:
        return self._expectation

    @cached_property
    def _expectation(self) -> Expectation | None:
        if self._form is None:
            return None
        shapes = [one.geometry for one in self._slots if one.geometry]
        operands = [np.broadcast_to(np.zeros((), DTYPES[one.dtype].numpy), one.shape) for one in shapes]
        return truths.expectation_of(self.name, self._form, operands, DTYPES[self.results[0].dtype])

    def references(self, operands: Sequence[Any]) -> list[Any]:
        if self._form is not None and not truths.has_unique_result(self.name):
            return []
        if self._form and (function := sum_of(self.name, self._form, operands, self.results[0])):
            return [function(*operands)]
        references = list(map(widened, self.wide(operands) or []))
        if is_attention(self.aten) and references:
            count = 3 if "backward" in self.aten else 1
            references[count:] = map(widened, self.real(operands)[count:])
        return references

    def fair_errors(
        self, operands: Sequence[Any], results: Sequence[Any], references: Sequence[Any]
    ) -> list[float]:
        """Each operand is moved by one rounding of the kernel's arithmetic, to see what follows.

        A reduction of n terms may also be as far off as a plain sum of them, whose error grows as √n.
        So may a weight's gradient, which sums n rows. A sum's bound is n times what moving its terms does.
        """
        floats = [one for one in results if is_float(one)]
        roundoffs = [dtype_of(one).roundoff if is_float(one) else 0.0 for one in results]
        pairs = zip(results, references, roundoffs, strict=False)
        if not floats or all(norm_apart(real, wide) <= _SUSPECT * unit for real, wide, unit in pairs):
            return []
        signs, narrowest, single = np.random.default_rng(0), max(roundoffs), DTYPES["float32"].roundoff

        def nudged(slot: Slot, array: Array) -> Array:
            # A kernel may round a Python number to the dtype of its result.
            step = min(narrowest, single) if slot.geometry else narrowest
            return (
                np.asarray(widen(array) * (1 + step * signs.choice([-1, 1], array.shape)))
                if is_float(array)
                else array
            )

        moved = self.references(list(map(nudged, self._slots, operands)))
        is_reduction = torch.Tag.reduction in self.function.tags or self.aten == "_foreach_norm"
        largest = max(one.size for one in operands) if is_reduction else 0
        summed = operands[0].size if "backward" in self.aten else 0
        return [
            max(
                norm_apart(new, old) * max(summed / (old.size or 1) / 4, 1),
                unit,
                (largest / (old.size or 1)) ** 0.5 * min(unit, single) / 4,
            )
            for new, old, unit in zip(moved, references, roundoffs, strict=False)
        ]

    @property
    def exported(self) -> Export:
        from opdiff.graph.torch.stored import exported_op

        return exported_op(self, len(self._slots))

    def cut_on(self, chip: str) -> Cut | None:
        return self._cut

    def _measured_cut(self, operands: Sequence[Any], result: Any) -> Cut | None:
        """The format to which a setting lets a product cut its operands, if that changes a bit here."""
        backends = (
            (torch.backends.cudnn, torch.backends.cuda) if result.is_cuda else (torch.backends.mkldnn,) * 2
        )
        setting = backends[0].conv if self.aten == "convolution" else backends[1].matmul
        # The older getters raise once this one has been set.
        if not (cut := {"tf32": Cut("tf32"), "bf16": Cut("bfloat16")}.get(chosen := setting.fp32_precision)):
            return None
        setting.fp32_precision = "ieee"
        try:
            return None if identical(to_numpy(self.on_tensors(operands)[0]), to_numpy(result)) else cut
        finally:
            setting.fp32_precision = chosen


def results_of(aten: str, written: Sequence[Any], returned: Any) -> list[Any]:
    """The tensors that a call has returned or written, each once."""
    results = list({id(one): one for one in (*tensors_in(returned), *written)}.values())
    return [results[at] for at in catalogue.RESULT_ORDERS.get(aten, range(len(results)))]


def _in_wide_memory(tensor: Any) -> Any:
    """glibc does not reuse PyTorch's aligned blocks, so each use of a weight would take new memory."""
    dtype, geometry = _wide_dtype(tensor.dtype), Geometry.of(tensor)
    if (
        dtype == tensor.dtype
        or not tensor.is_cpu
        or tensor.numel() < _LARGE
        or geometry.span != tensor.numel()
    ):
        return tensor.to(dtype)
    memory = aligned_empty((geometry.span,), DTYPES[dtype_name(dtype)].numpy)
    return torch.from_numpy(memory).as_strided(geometry.shape, geometry.strides).copy_(tensor)


def _wide_dtype(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


@contextmanager
def default_dtype(dtype: Any) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Outside(Op):
    """A tensor that was computed where no tape sees it, such as in NumPy or by a Triton kernel."""

    def __init__(self, name: str, values: Sequence[Array]) -> None:
        super().__init__(name, roundoff=max(dtype_of(one).roundoff if is_float(one) else 0 for one in values))
        self.kept = list(values)

    def real(self, operands: Sequence[Any]) -> list[Any]:
        return self.kept

    @property
    def exported(self) -> Export:
        return None, "it is computed outside of PyTorch's operators"
