"""The op record. Everything that the engine knows of an op is in it."""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import gmpy2
import numpy as np

from opdiff.cases import DTYPES, Array, Case, DType, Operand, Values, widen
from opdiff.cases.inputs import FAMILIES, Source, families_of, make_inputs
from opdiff.judge import Rule
from opdiff.judge.expectation import Expectation
from opdiff.names import is_shape
from opdiff.ops.shapes import Shapes

Function = Callable[..., Any]
DEFAULT = "default"
_MAIN_DTYPES = ("float32", "bfloat16", "complex64", "int32", "uint32", "bool")
_NAME = re.compile(r"[a-z][a-z0-9_]*")


class MalformedOp(ValueError):
    """An op record that cannot be right. The message names the op and the field."""


@dataclass(frozen=True)
class Variant:
    """One setting of what changes an op's kernel. The first variant of an op is in every suite."""

    name: str = DEFAULT
    params: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for all of the op's functions. Plain JSON values and tuples, because dumps store them."""
    dtypes: tuple[str, ...] | None = None
    shapes: Shapes | None = None
    quick: bool = False
    jax_config: Mapping[str, Any] = field(default_factory=dict)
    """JAX options in force while it runs. By default, x64 is on for 64-bit operands only."""
    families: tuple[str, ...] | None = None
    """The input families that it keeps, besides `normal`. By default, all."""
    layout: str = ""
    """A key of `ops.layouts.LAYOUTS`: how PyTorch's operands lie in memory. JAX has no say in that."""
    difference: "Difference | None" = None
    """The two sides define this call otherwise."""


@dataclass(frozen=True)
class Difference:
    what: str
    """A sentence without its full stop."""
    cure: str
    """What to write in JAX to get PyTorch's result. Another variant of the op tests it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """Each function is called with the variant's params, and with `case=` if it has such a parameter."""

    name: str
    category: str
    jax: Function | None
    """`jax(*operands)`. None if the installed JAX lacks the function."""
    torch: str | Function | None
    """A name under `torch`, or `torch(torch, *tensors)`, which may raise NotImplementedError."""
    truth: Function | None
    """`truth(*operands)` on one draw of widened operands: an array or `Truth` for each output."""
    rule: Rule
    operands: tuple[Source, ...] | Callable[..., Sequence[Operand]]
    """A source for each operand, in the case's dtype and shapes, or `operands(case)`."""
    dtypes: tuple[str, ...]
    shapes: Shapes
    variants: tuple[Variant, ...] = (Variant(),)
    main_dtypes: tuple[str, ...] | None = None
    """The dtypes of `quick`: float32 and bfloat16, or else the most common one that the op takes."""
    pointwise: bool = False
    """Each element of the one output depends on one element of each operand."""
    monotonic: bool | Function = False
    """In no binade does its truth both rise and fall, or have a number between two NaNs. For a unary op.

    True is kept as the truth that it was said of, so that a copy with another truth does not inherit it.
    """
    exact: str | Function | None = None
    """For a pointwise op: a name under `gmpy2`, or `exact(*scalars)` on MPFR or MPC values."""
    observe: Function | None = None
    """`observe(outputs, *operands)`: what is judged in place of outputs that are not unique."""
    prepare: Function | None = None
    """`prepare(*operands)`: the widened operands, all draws at once, made fit for the op."""
    traps: Mapping[str, Callable[[DType], tuple[int, ...] | None]] = field(default_factory=dict)
    """Operand values that may raise or kill a process. Each is an input family of its own."""
    stages_itself: bool = False
    """`jax` gets NumPy arrays and calls `jax.jit` itself, to test how values enter a program."""
    differentiable: bool = True
    """False if the op defines its derivative to be something else than the slope of its values."""
    is_chain: bool = False
    """Several ops in one program. Its baseline is the subject's framework running them one by one."""
    covers: tuple[str, ...] = ()
    """Functions of `jax.lax` that this op tests besides the one that it is named after."""
    aliases: tuple[str, ...] = ()
    """Other full names that `ops=` takes for it, such as `torch.var`."""
    in_library: bool = False
    """It is left out of the default run, and of a glob that has no dot."""
    revision: int = 1
    """Raise it when stored outputs stop being comparable with what `jax` now computes."""
    notes: str = ""

    def __post_init__(self) -> None:
        for name, problem in self._problems():
            raise MalformedOp(f'op "{self.name}", field "{name}": {problem}')
        is_claimed = self.truth is not None and (self.monotonic is True or self.monotonic is self.truth)
        object.__setattr__(self, "monotonic", self.truth if is_claimed else False)

    def _problems(self) -> Iterator[tuple[str, str]]:
        for name in ("name", "category"):
            value = getattr(self, name)
            if not (
                isinstance(value, str)
                and all(map(_NAME.fullmatch, value.split(".") if self.in_library else [value]))
            ):
                yield name, f"{value!r} is not a lower-case identifier"
        for name in ("jax", "torch", "truth", "exact", "observe", "prepare"):
            value = getattr(self, name)
            if not (
                value is None or callable(value) or (name in ("torch", "exact") and isinstance(value, str))
            ):
                yield name, f"{value!r} is not a function"
        if isinstance(self.exact, str) and not hasattr(gmpy2, self.exact):
            yield "exact", f"gmpy2 has no function {self.exact!r}"
        if not isinstance(self.rule, Rule):
            yield "rule", f"{self.rule!r} is not a Rule"
        if self.exact and not self.pointwise:
            yield "exact", "only a pointwise op can have one"
        if (
            self.pointwise
            and self.truth
            and self.rule is Rule.ELEMENTWISE
            and not (self.exact or self.in_library)
        ):
            yield "exact", "an elementwise op needs one, to judge float64 and to confirm findings"
        sources = isinstance(self.operands, tuple) and all(isinstance(one, Source) for one in self.operands)
        if not (sources or callable(self.operands)):
            yield "operands", "it is neither a tuple of sources nor a function"
        if not (isinstance(self.revision, int) and self.revision >= 1):
            yield "revision", f"{self.revision!r} is not a positive integer"
        if taken := set(self.traps) & set(FAMILIES):
            yield "traps", f"{taken.pop()!r} is already an input family"
        yield from _choice_problems("", self.dtypes, self.shapes)
        if self.main_dtypes is not None and not set(self.main_dtypes) <= set(self.dtypes):
            yield "main_dtypes", "they are not all among the op's dtypes"
        yield from self._variant_problems()

    def _variant_problems(self) -> Iterator[tuple[str, str]]:
        if not (self.variants and all(isinstance(variant, Variant) for variant in self.variants)):
            yield "variants", "it needs one or more Variant records"
        names = [variant.name for variant in self.variants]
        for variant in self.variants:
            where = f"variants[{variant.name}]."
            if names.count(variant.name) > 1 or not _NAME.fullmatch(variant.name):
                yield where + "name", "it is repeated or not a lower-case identifier"
            yield from _choice_problems(where, variant.dtypes or self.dtypes, variant.shapes or self.shapes)
            try:
                json.dumps(dict(variant.params))
            except TypeError as error:
                yield where + "params", f"{error}, so a dump could not store it"

    @property
    def quick_dtypes(self) -> tuple[str, ...]:
        if self.main_dtypes is not None:
            return self.main_dtypes
        common = tuple(name for name in _MAIN_DTYPES if name in self.dtypes) or self.dtypes
        return common[:2] if common[:2] == _MAIN_DTYPES[:2] else common[:1]

    def variant(self, name: str) -> Variant:
        return {variant.name: variant for variant in self.variants}[name]

    def stored_params(self, variant: str) -> str:
        """What a dump keeps of a variant, to tell later whether it still means the same."""
        chosen = self.variant(variant)
        return json.dumps({**chosen.params, **chosen.jax_config}, sort_keys=True)

    def bind(self, function: Function, case: Case) -> Function:
        params = self.variant(case.variant).params
        return partial(function, **params, **({"case": case} if _takes_case(function) else {}))

    def operands_of(self, case: Case) -> Sequence[Operand]:
        if callable(self.operands):
            return self.operands(case, **self.variant(case.variant).params)
        dims = case.dims if len(case.dims) > 1 else case.dims * len(self.operands)
        return [Operand(one, case.dtype, source) for one, source in zip(dims, self.operands, strict=True)]

    def operand_bytes(self, case: Case) -> int:
        return sum(math.prod(one.dims) * one.dtype.numpy.itemsize for one in self.operands_of(case))

    def families(self, case: Case) -> tuple[str, ...]:
        """The input families of a case's program. Traps come once for a dtype: a crash costs a process."""
        first = case.variant == self.variants[0].name and case.shape == self.shapes.quick[0]
        traps = [name for name, values in self.traps.items() if first and values(case.dtype) is not None]
        kept = self.variant(case.variant).families
        offered = families_of(self.operands_of(case))
        return (*(one for one in offered if kept is None or one in ("normal", *kept)), *traps)

    def inputs(self, case: Case, seed: int) -> tuple[Array, ...]:
        operands = self.operands_of(case)
        if case.inputs in self.traps:
            values = self.traps[case.inputs](case.dtype) or ()
            pairs = zip(operands, values, strict=True)
            return tuple(one.dtype.narrow(np.full((1, *one.dims), value)) for one, value in pairs)
        arrays = make_inputs(operands, case.inputs, seed)
        if self.prepare is None:
            return arrays
        with np.errstate(all="ignore"):
            prepared = self.bind(self.prepare, case)(*map(widen, arrays))
            return tuple(one.dtype.narrow(array) for one, array in zip(operands, prepared, strict=True))

    @property
    def is_normwise(self) -> bool:
        """Its errors are those of operands that are off by a rounding of their largest element."""
        return False

    def bare_expectation(self, case: Case) -> Expectation:
        """One whose truth need not have bounds, for differences of its values."""
        return self.expectation(case)

    def expectation(self, case: Case) -> Expectation:
        exact = self.exact and (
            _from_gmpy2(self.exact) if isinstance(self.exact, str) else self.bind(self.exact, case)
        )
        sources = [operand.source for operand in self.operands_of(case)]
        return Expectation(
            dtype=case.dtype,
            # Only real arithmetic is promised to be correctly rounded.
            rule=Rule.ELEMENTWISE if self.rule is Rule.ROUNDED and case.dtype.is_complex else self.rule,
            truth=self.truth and self.bind(self.truth, case),
            pointwise=self.pointwise,
            exact=exact or None,
            observe=self.observe and self.bind(self.observe, case),
            edges=tuple(
                edge for one in sources if isinstance(one, Values) for edge in one.edge_values(case.dtype)
            ),
        )


def _from_gmpy2(name: str) -> Function:
    function: Function = getattr(gmpy2, name)
    return function


def _choice_problems(where: str, dtypes: Any, shapes: Any) -> Iterator[tuple[str, str]]:
    if not (isinstance(dtypes, tuple) and dtypes):
        yield where + "dtypes", f"{dtypes!r} is not a tuple of one or more names"
    for name in dtypes:
        if name not in DTYPES:
            yield where + "dtypes", f"there is no dtype {name!r}"
    if not (isinstance(shapes, Shapes) and shapes.quick):
        yield where + "shapes", "it needs a Shapes record with one or more quick shapes"
    for label in shapes.listed:
        if not is_shape(label):
            yield where + "shapes", f"{label!r} is not a shape such as scalar, 4x4 or 4x8__8x4"


@cache
def _takes_case(function: Function) -> bool:
    return (inspect.isfunction(function) or isinstance(function, partial)) and "case" in inspect.signature(
        function
    ).parameters
