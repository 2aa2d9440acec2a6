"""One call of an ATen op as a function of arrays. It writes only to copies, and so can run again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from opdiff.cases import DTYPES, Array
from opdiff.graph import Op, Role, is_float, widened
from opdiff.graph.primitives import truths
from opdiff.graph.torch.geometry import Geometry, to_numpy
from opdiff.graph.torch.inner import steps_of
from opdiff.graph.torch.leaves import tensors_in
from opdiff.judge.expectation import Expectation
from opdiff.runners.cutting import Cut
from opdiff.runners.device_errors import raise_if_out_of_memory

_MOVES = ("clone", "_to_copy", "copy", "cat", "stack", "flip", "roll", "repeat")
_LOOKUPS = ("embedding", "index_select", "index", "gather")
"""These read a few rows of what may be a large table, which is therefore not widened."""
_DOTS = ("mm", "addmm", "bmm", "baddbmm")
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
    "dot_general": " ".join(_DOTS),
    "conv_general_dilated": "convolution",
    "softmax": "_softmax _safe_softmax",
    "log_softmax": "_log_softmax",
    "transpose": "permute t",
    "reshape": "view _unsafe_view",
    "broadcast_in_dim": "expand",
    "concatenate": "cat",
    "rev": "flip",
}
"""By the catalogue's name, ATen's where they differ."""
_NAMES = {aten: name for name, some in _ATEN_NAMES.items() for aten in some.split()}
_ORDERS = {"rsub": ("other", "self"), "where": ("condition", "other", "self")}
_ORDERS |= {"addmm": ("mat1", "mat2", "self"), "baddbmm": ("batch1", "batch2", "self")}
"""The arguments in the catalogue's order, where ATen has another."""
_BINARY = ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
"""A Python number that one of these takes as `other` is an operand, as a literal is in JAX."""


class _Slot(NamedTuple):
    """It stands for an operand among the arguments."""

    operand: int
    geometry: Geometry | None
    """None for a Python number."""
    device: Any = None
    is_written: bool = False


def aten_name(function: Any) -> str:
    return str(function.overloadpacket.__name__.removesuffix("_"))


def operands_of(function: Any, given: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The tensors and numbers that are its operands, in their order and by the argument that holds them."""
    operands = {name: tensors_in(given[name]) for name in _ORDERS.get(aten_name(function), given)}
    if aten_name(function) in _BINARY and not operands["other"]:
        operands["other"] = [given["other"]]
    return operands | {name: tensors_in(one) for name, one in given.items() if name not in operands}


class AtenOp(Op):
    def __init__(
        self, function: Any, given: Mapping[str, Any], positional: int, written: Sequence[Any]
    ) -> None:
        """`given` has its arguments by name. It is made before the call, which may change their geometry."""
        self.aten, operands = aten_name(function), operands_of(function, given)
        super().__init__(_NAMES.get(self.aten, self.aten), Role.MOVE if self.aten in _MOVES else Role.COMPUTE)
        self._function, self._positional, self._slots = function, positional, list[_Slot]()
        slots = {name: self._with_slots(given[name], written) for name, some in operands.items() if some}
        self._given = {**given, **slots}
        self.plain = {name: one for name, one in given.items() if one is not None and not tensors_in(one)}
        """The arguments that hold no tensor."""
        self.params = {name: one for name, one in self.plain.items() if name not in slots}
        tensors = tensors_in(list(given.values()))
        if tensors and tensors[0].ndim and (self.name.startswith("reduce_") or "softmax" in self.name):
            axes = (
                np.ravel(given.get("dim", ()))
                if given.get("dim") not in (None, [])
                else range(tensors[0].ndim)
            )
            self.params["axes"] = [int(axis) % tensors[0].ndim for axis in axes]
        if function.namespace != "aten":  # A custom op may take float64 and still compute in float32.
            self.roundoff = DTYPES["float32"].roundoff
        self._cut = _cut_of(self.aten, tensors)
        self._results: Sequence[Geometry] = ()
        self._kept: list[Array] = []
        """The real results, where another run may not give them."""

    def _with_slots(self, value: Any, written: Sequence[Any]) -> Any:
        if isinstance(value, list | tuple):
            return [self._with_slots(one, written) for one in value]
        if value is None:
            return value
        slot = _Slot(len(self._slots), None)
        if isinstance(value, torch.Tensor):
            slot = _Slot(slot.operand, Geometry.of(value), value.device, any(value is one for one in written))
        self._slots.append(slot)
        return self._slots[-1]

    def note_results(self, results: Sequence[Any], has_drawn: bool) -> None:
        self._results, self.is_random = list(map(Geometry.of, results)), has_drawn
        if has_drawn or torch.Tag.dynamic_output_shape in self._function.tags:
            self._kept = [to_numpy(one).copy() for one in results]
        if self.aten in ("_to_copy", "copy") and len(self._dtypes) > 1:
            self.name = "convert_element_type"

    @property
    def _dtypes(self) -> set[str]:
        return {one.dtype for one in (*self._results, *(slot.geometry for slot in self._slots)) if one}

    def real(self, operands: Sequence[Any]) -> list[Any]:
        pairs = zip(operands, self._slots, strict=False)
        arrays = [
            np.asarray(one, DTYPES[slot.geometry.dtype].numpy) if slot.geometry else one
            for one, slot in pairs
        ]
        results = None if self.is_random else self._call(arrays, lambda dtype: dtype)
        return self._kept if results is None else results

    def wide(self, operands: Sequence[Any]) -> list[Any] | None:
        if self.is_random:  # In float64 it would draw other numbers.
            return list(map(widened, self._kept))
        try:
            with _float64_by_default():
                results = self._call(
                    operands if self.aten in _LOOKUPS else list(map(widened, operands)), _wide_dtype
                )
        except Exception as error:  # A custom op may refuse float64 in any way.
            raise_if_out_of_memory(error)
            return None
        return results and list(map(widened, results))

    def _arguments(self, arrays: Sequence[Array], dtype_for: Any) -> tuple[dict[str, Any], list[Any]]:
        """The arguments by name, and the tensors among them that the op writes."""
        tensors = [
            slot.geometry.tensor(arrays[slot.operand], slot.is_written).to(slot.device)
            if slot.geometry
            else arrays[slot.operand].item()
            for slot in self._slots
        ]

        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(filled, value))
            if isinstance(value, _Slot):
                return tensors[value.operand]
            return dtype_for(value) if isinstance(value, torch.dtype) else value

        written = [tensors[slot.operand] for slot in self._slots if slot.is_written]
        return {name: filled(one) for name, one in self._given.items()}, written

    def _call(self, arrays: Sequence[Array], dtype_for: Any) -> list[Array] | None:
        """The results, or None if they have other shapes than the real ones, as those of `nonzero` may."""
        given, written = self._arguments(arrays, dtype_for)
        items = list(given.items())
        with torch.no_grad():
            returned = self._function(
                *(one for _, one in items[: self._positional]), **dict(items[self._positional :])
            )
        results = list(map(to_numpy, results_of(written, returned)))
        if [one.shape for one in results] != [one.shape for one in self._results]:
            return None
        # What an empty tensor holds differs from run to run.
        return list(map(np.zeros_like, results)) if "empty" in self.aten else results

    def expectation(self) -> Expectation | None:
        is_plain = not self.params and len(self._dtypes) == 1 and self.role is Role.COMPUTE
        if not (is_plain and torch.Tag.pointwise in self._function.tags):
            return None
        dtype = DTYPES[self._results[0].dtype]
        return truths.expectation_of(self.name, {}, [np.empty(1, dtype.numpy)], dtype)

    def inner_steps(self, operands: Sequence[Any], result: Array) -> Iterator[tuple[str, Array]]:
        if (steps := steps_of(self.aten)) and not self.is_random and is_float(result):
            given, _ = self._arguments(list(map(widened, operands)), _wide_dtype)
            tensor = self._results[0].tensor(result).to(self._slots[0].device)
            yield from ((name, to_numpy(value)) for name, value in steps(self._function, tensor, given))

    def cut_on(self, chip: str) -> Cut | None:
        return self._cut


def results_of(written: Sequence[Any], returned: Any) -> list[Any]:
    """The tensors that a call has returned or written, each once."""
    return list({id(one): one for one in (*tensors_in(returned), *written)}.values())


def _wide_dtype(dtype: Any) -> Any:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


@contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _cut_of(op: str, operands: Sequence[Any]) -> Cut | None:
    """The format to which PyTorch's settings let a float32 dot or convolution cut its operands."""
    if op not in (*_DOTS, "convolution") or operands[0].dtype != torch.float32:
        return None
    # The older getters raise once one of these has been set.
    if op == "convolution":
        setting = torch.backends.cudnn.conv if operands[0].is_cuda else torch.backends.mkldnn.conv
    else:
        setting = torch.backends.cuda.matmul if operands[0].is_cuda else torch.backends.mkldnn.matmul
    return {"tf32": Cut("tf32"), "bf16": Cut("bfloat16")}.get(setting.fp32_precision)
