"""One-line constructors for the library's functions, which share their names with NumPy and SciPy."""

import ast
import importlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from opdiff.cases import Array, Case, Terms, Values
from opdiff.cases.inputs import Source
from opdiff.cases.values import POSITIVE
from opdiff.judge import Rule
from opdiff.judge.expectation import Expectation
from opdiff.judge.truth import as_truths
from opdiff.ops.library.bounds import Bound, conditioned, pairwise
from opdiff.ops.record import DEFAULT, Difference, Function, Op, Variant
from opdiff.ops.shapes import Shapes

CATEGORY = "library"
NARROW_FLOATS = ("float32", "bfloat16", "float16")
"""A truth in float64 can judge these."""
MODULES = {
    "jnp.linalg": ("jax.numpy.linalg", "numpy.linalg"),
    "jnp.fft": ("jax.numpy.fft", "numpy.fft"),
    "jnp": ("jax.numpy", "numpy"),
    "jax.nn": ("jax.nn", None),
    "jax.scipy.special": ("jax.scipy.special", "scipy.special"),
    "jax.scipy.linalg": ("jax.scipy.linalg", "scipy.linalg"),
    "jax.image": ("jax.image", None),
}
"""By the start of an op's name: JAX's module, and the one whose function of that name is the truth."""
DEFAULTS, LIKE_TORCH, LARGE = "defaults", "like_torch", "large"
_FLOAT32, _TERMS = ("float32",), (Terms(),)


def _plainly(f: Function, *operands: Any) -> Any:
    return f(*operands)


@dataclass(frozen=True)
class Call:
    """How the function is called. Each is `call(f, *operands)`, where `f` is that side's function."""

    jax: Function = _plainly
    torch: Function | None = None
    """By default as in JAX. It may raise NotImplementedError."""
    truth: Function | None = None
    """By default as in JAX."""
    shapes: tuple[str, ...] = ()
    """By default the op's."""


@dataclass(frozen=True)
class Meaning:
    """The function of this name means something else in PyTorch."""

    what: str
    cure: str
    defaults: Call
    """As a porter would call both sides."""
    cured: Call
    """With the cure in JAX and in the truth. PyTorch is called as before."""
    suffix: str = ""
    """Ends the names of its two variants, if the op has several meanings."""


@dataclass(frozen=True, eq=False)
class _Side:
    """One side's function under each variant's call."""

    function: Any
    calls: Mapping[str, Function]
    name: str = ""

    def __call__(self, *operands: Any, call: str = DEFAULT) -> Any:
        return self.calls[call](self.function, *operands)


class _Twin(_Side):
    def __call__(self, torch: Any, *tensors: Any, call: str = DEFAULT) -> Any:  # type: ignore[override]
        return self.calls[call](attrgetter(self.function)(torch), *tensors)


@dataclass(frozen=True, kw_only=True, eq=False)
class LibraryOp(Op):
    """Its `truth` gives bare values, and the bound comes from their conditioning."""

    bound: Bound | None = None
    """None for an elementwise op that is held to a number of ULP."""
    terms: int | None = None
    """How many terms make each result. By default, as many as the largest operand has along an axis."""

    @property
    def is_normwise(self) -> bool:
        return self.bound is Bound.BY_NORM

    def operands_of(self, case: Case) -> Sequence[Any]:
        operands = super().operands_of(case)
        return (
            [replace(one, source=Terms(domain=POSITIVE)) for one in operands]
            if case.variant == LARGE
            else operands
        )

    def expectation(self, case: Case) -> Expectation:
        return replace(self.bare_expectation(case), truth=partial(self._bounded, case))

    def bare_expectation(self, case: Case) -> Expectation:
        return super().expectation(case)

    def _bounded(self, case: Case, *operands: Array) -> Any:
        assert self.truth is not None
        truth = self.bind(self.truth, case)
        if case.variant == LARGE:
            return pairwise(truth(*operands))
        if self.bound is None:
            truths = as_truths(truth(*operands))
        else:
            longest = max((length for one in operands for length in one.shape), default=1)
            truths = conditioned(
                truth, operands, self.bound, case.dtype, 1 if self.pointwise else self.terms or longest
            )
        is_disputed = self.variant(case.variant).difference is not None
        return [replace(one, disputed=True) for one in truths] if is_disputed else truths


class _Code(str):
    """Stands for an array while a call is written down."""

    def __repr__(self) -> str:
        return str(self)


def as_source(function: Function | None, params: Mapping[str, Any], count: int) -> str:
    """A library op's call as Python, on `x0` and so on. Empty if it does more than call its function."""
    if not (isinstance(function, _Side) and function.name):
        return ""

    def written(*arguments: Any, **keywords: Any) -> _Code:
        parts = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in keywords.items())]
        return _Code(f"{function.name}({', '.join(parts)})")

    try:
        code = replace(function, function=written)(*(_Code(f"x{at}") for at in range(count)), **params)
        ast.parse(code)
    except Exception:
        return ""
    return code if isinstance(code, _Code) else ""


def _found(name: str, side: int) -> Any:
    """JAX's function of this name, or NumPy's or SciPy's. None if there is none."""
    start, _, last = name.rpartition(".")
    module = MODULES[start][side] if start in MODULES else None
    # A deprecated function is tested for as long as it is there, and the user has not asked for it.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return module and getattr(importlib.import_module(module), last, None)


def function(
    name: str,
    torch: str | None = None,
    call: Call | Function = _plainly,
    *,
    truth: Function | None = None,
    jax: Function | None = None,
    operands: Any = _TERMS,
    shapes: Sequence[str] = ("5x7",),
    dtypes: tuple[str, ...] = NARROW_FLOATS,
    bound: Bound | None = Bound.BY_ELEMENT,
    calls: Mapping[str, Call | Function] | None = None,
    meanings: Sequence[Meaning] = (),
    families: tuple[str, ...] | None = None,
    layouts: Sequence[str] = (),
    large: str = "",
    same: Sequence[str] = (),
    **others: Any,
) -> Op:
    """`torch` is a name under `torch`. `jax` and `truth` are found by `name` unless they are given.

    `calls` are further variants, `large` is the shape of a case of 2^24 terms, and `same` has the names of
    functions that JAX defines as this one.
    """
    every = {
        key: one if isinstance(one, Call) else Call(one)
        for key, one in {DEFAULT: call, **(calls or {})}.items()
    }
    differences = {DEFAULTS + one.suffix: Difference(one.what, one.cure) for one in meanings}
    for one in meanings:
        theirs = one.defaults.torch or one.defaults.jax
        every[DEFAULTS + one.suffix] = one.defaults
        every[LIKE_TORCH + one.suffix] = replace(one.cured, torch=theirs, shapes=one.defaults.shapes)
    variants = [_variant(key, one, families, differences.get(key), dtypes) for key, one in every.items()]
    variants += [
        Variant(one, dtypes=dtypes[:1], quick=True, families=families, layout=one) for one in layouts
    ]
    variants += [Variant(LARGE, dtypes=_FLOAT32, shapes=Shapes((large,)), families=())] if large else []
    ours = jax or _found(name, 0)
    return LibraryOp(
        name=name,
        category=CATEGORY,
        jax=ours and _Side(ours, {key: one.jax for key, one in every.items()}, "" if jax else name),
        torch=torch and _Twin(torch, {key: one.torch or one.jax for key, one in every.items()}),
        truth=_Side(truth or _found(name, 1), {key: one.truth or one.jax for key, one in every.items()}),
        rule={None: Rule.ELEMENTWISE, Bound.EXACT: Rule.EXACT}.get(bound, Rule.COMPOSITE),
        bound=bound,
        operands=operands,
        dtypes=dtypes,
        shapes=Shapes(tuple(shapes)),
        variants=tuple(variants),
        aliases=(*same, *([f"torch.{torch}"] if torch else [])),
        in_library=True,
        **others,
    )


def _variant(
    name: str,
    call: Call,
    families: tuple[str, ...] | None,
    difference: Difference | None,
    dtypes: tuple[str, ...],
) -> Variant:
    params, shapes = {} if name == DEFAULT else {"call": name}, Shapes(call.shapes) if call.shapes else None
    # One case is enough to show another meaning.
    families = () if name.startswith((DEFAULTS, LIKE_TORCH)) else families
    some = None if name == DEFAULT else dtypes[:1]
    return Variant(name, params, some, shapes, quick=True, families=families, difference=difference)


def elementwise(
    name: str,
    torch: str | None = None,
    *operands: Source,
    call: Call | Function = _plainly,
    bound: Bound | None = None,
    **others: Any,
) -> Op:
    """With one `Values()` unless `operands` are given. It has one output."""
    given = operands or (Values(),)
    return function(
        name, torch, call, operands=given, shapes=("4099",), bound=bound, pointwise=True, **others
    )
