"""Which transforms an op takes, in which dtypes and shapes, and what each is held to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np

from opdiff.cases import NO_TRANSFORM, Array, Case, Operand, Values
from opdiff.cases.dtypes import WIDE_FLOATS
from opdiff.cases.inputs import make_inputs
from opdiff.judge import Rule
from opdiff.judge.expectation import Expectation
from opdiff.ops import jax_op_diff
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import Shapes, one_array
from opdiff.ops.transforms.calculus import WEIGHTS, Calculus, Derivative
from opdiff.ops.transforms.differences import Differences
from opdiff.ops.transforms.jacobian import WeightedTruth
from opdiff.ops.transforms.slopes import Slopes

ROWS = 8
"""`vmap` takes this many draws in one call."""
_DERIVATIVES = {"jvp": Derivative(False), "grad": Derivative(True), "grad2": Derivative(True, order=2)}
_ROW_BY_ROW = {"vmap": NO_TRANSFORM, "jvp_vmap": "jvp", "grad_vmap": "grad"}
TRANSFORMS = (NO_TRANSFORM, *_DERIVATIVES, *_ROW_BY_ROW)

# Each element costs several MPFR values. 67 has a vector body and a scalar tail.
_SLOPE_SHAPES = Shapes(("67",), accepts=one_array)
# Each element costs two values of the truth, and float64 can only stand in for narrower formats.
_JACOBIAN_ELEMENTS = range(8, 1200)
_JACOBIAN_DTYPES = ("float32", "bfloat16")


@dataclass(frozen=True, kw_only=True, eq=False)
class Transformed(Op):
    """`jax` and `torch` are still the plain op's. A runner applies `vmap`, and then `differentiated`."""

    plain: Op
    derivative: Derivative | None
    batched: bool

    def differentiated(self, calculus: Calculus, function: Function, case: Case) -> Function:
        if self.derivative is None:
            return function
        derive = self.derivative.of_elements if self.pointwise else self.derivative.weighted
        return derive(calculus, function, self.moving(case))

    def moving(self, case: Case) -> list[int]:
        return [at for at, one in enumerate(self.plain.operands_of(case)) if one.dtype.is_inexact]

    def _weights(self, case: Case) -> list[Operand]:
        return [Operand((WEIGHTS,), case.dtype, Values())] if self.derivative and not self.pointwise else []

    def operands_of(self, case: Case) -> Sequence[Operand]:
        return [*self.plain.operands_of(case), *self._weights(case)]

    def families(self, case: Case) -> tuple[str, ...]:
        families = tuple(name for name in self.plain.families(case) if name not in self.traps)
        if self.derivative and not self.pointwise:
            # Differences cannot tell a slope among values of any size.
            return tuple(name for name in families if name != "wide")
        # Complex truths are only differentiable where they need not guard against overflow.
        return families[:2] if self.derivative and case.dtype.is_complex else families

    def inputs(self, case: Case, seed: int) -> tuple[Array, ...]:
        def drawn(seed: int) -> tuple[Array, ...]:
            operands = self.plain.inputs(case, seed)
            weights = make_inputs(self._weights(case), "normal", seed)
            return (*operands, *(np.repeat(one, len(operands[0]), 0) for one in weights))

        first = drawn(seed)
        if not self.batched:
            return first
        draws = len(first[0])
        count = math.ceil(draws / ROWS) * ROWS
        more = [drawn(seed + step) for step in range(1, math.ceil(count / draws))]
        return tuple(np.concatenate(column)[:count] for column in zip(first, *more, strict=True))

    def expectation(self, case: Case) -> Expectation:
        if self.derivative is None:
            return self.plain.expectation(case)
        plain, moving = self.plain.bare_expectation(case), self.moving(case)
        assert plain.truth is not None
        if self.pointwise and self.in_library:
            return Expectation(case.dtype, Rule.COMPOSITE, Differences(plain.truth, moving, case.dtype), True)
        if plain.exact is None:
            is_hard = case.inputs != "normal" or self.in_library
            truth = WeightedTruth(
                plain.truth,
                plain.rule,
                self.derivative.reverse,
                moving,
                case.dtype,
                is_hard,
                self.plain.is_normwise,
            )
            return Expectation(case.dtype, Rule.ELEMENTWISE, truth)
        slopes = Slopes(plain.exact, self.derivative, moving, case.dtype, plain.rule is Rule.COMPOSITE)
        return Expectation(case.dtype, Rule.ELEMENTWISE, slopes, pointwise=True)


def rows_per_call(op: Op) -> int:
    """0 for an op that takes one draw at a time."""
    return ROWS if isinstance(op, Transformed) and op.batched else 0


def row_by_row(case: Case) -> Case | None:
    """The same case without its `vmap`, if it has one."""
    return replace(case, transform=_ROW_BY_ROW[case.transform]) if case.transform in _ROW_BY_ROW else None


def op_of(ops: Mapping[str, Op], case: Case) -> Op | None:
    if case.variant == jax_op_diff.VARIANT:
        return jax_op_diff.PARTS.get(case.op)
    return transformed(ops[case.op], case.transform) if case.op in ops else None


@cache
def transformed(op: Op, transform: str) -> Op | None:
    """None if the op has no cases under this transform."""
    if transform == NO_TRANSFORM:
        return op
    if transform not in TRANSFORMS or op.stages_itself:
        return None
    derivative = _DERIVATIVES.get(_ROW_BY_ROW.get(transform, transform))
    variants = _differentiable(op, derivative) if derivative else op.variants
    if not (variants and op.operands_of(_first_case(op, op.variants[0]))):
        return None
    record = {field.name: getattr(op, field.name) for field in fields(Op)}
    record["variants"] = variants
    return Transformed(**record, plain=op, derivative=derivative, batched=transform in _ROW_BY_ROW)


def _first_case(op: Op, variant: Variant, shape: str = "") -> Case:
    shape = shape or (variant.shapes or op.shapes).quick[0]
    return Case(op.name, variant.name, (variant.dtypes or op.dtypes)[0], shape, "normal")


def _differentiable(op: Op, derivative: Derivative) -> tuple[Variant, ...]:
    if not (op.differentiable and op.truth) or op.observe:
        return ()
    if op.in_library:
        return _of_library(op) if derivative.order == 1 else ()
    if op.pointwise:
        return _elementwise(op, derivative) if op.exact else ()
    return _small(op) if derivative.order == 1 else ()


def _of_library(op: Op) -> tuple[Variant, ...]:
    """Another layout or meaning has no other rule for its derivative."""
    own = [one for one in op.variants if not (one.layout or one.families == ())] or op.variants[:1]
    if not op.pointwise:
        return _small(replace(op, variants=tuple(own)))
    floats = (one for one in own if "float32" in (one.dtypes or op.dtypes))
    return tuple(replace(one, dtypes=("float32",), shapes=_SLOPE_SHAPES) for one in floats)


def _elementwise(op: Op, derivative: Derivative) -> tuple[Variant, ...]:
    """One variant for each set of parameters. None broadcasts, since that makes a gradient a sum."""
    wanted = (*WIDE_FLOATS, "complex64") if derivative.order == 1 else WIDE_FLOATS
    variants: dict[str, Variant] = {}
    for variant in op.variants:
        dtypes = tuple(name for name in variant.dtypes or op.dtypes if name in wanted)
        if dtypes and len(_first_case(op, variant).dims) == 1:
            variants.setdefault(
                op.stored_params(variant.name), replace(variant, dtypes=dtypes, shapes=_SLOPE_SHAPES)
            )
    return tuple(variants.values())


def _small(op: Op) -> tuple[Variant, ...]:
    """The variants of `quick`, each in its first shape whose Jacobian is cheap."""
    variants = []
    for variant in (op.variants[0], *(one for one in op.variants[1:] if one.quick)):
        dtypes = tuple(name for name in _JACOBIAN_DTYPES if name in (variant.dtypes or op.dtypes))
        for shape in (variant.shapes or op.shapes).listed if dtypes else ():
            operands = op.operands_of(replace(_first_case(op, variant, shape), dtype_name=dtypes[0]))
            if sum(math.prod(one.dims) for one in operands if one.dtype.is_inexact) in _JACOBIAN_ELEMENTS:
                variants.append(replace(variant, dtypes=dtypes, shapes=Shapes((shape,))))
                break
    return tuple(variants)
