"""Running a jaxpr one equation at a time, beside its float64 shadow."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from opdiff.cases import dtype_of
from opdiff.judge import Fault
from opdiff.model import formula, jaxprs, residuals, truths
from opdiff.model.equation import EquationProgram, Programs, is_storable
from opdiff.model.inside.programs import program_inside
from opdiff.model.jaxprs import is_inexact
from opdiff.model.liveness import Flags, Liveness, has_effects
from opdiff.model.loops import Loops
from opdiff.model.place import Place
from opdiff.model.source import ModelSource
from opdiff.model.spill import release_stowed, stowed
from opdiff.model.value import Growth, History, Maker, Value

SUMS = ("add", "add_any", "sub")
_TESTS_FOR_NAN = ("eq", "ne", "is_finite")
_CLIPS = ("max", "min", "clamp")
_PASS_ON = (*truths.MOVES, "convert_element_type", "dynamic_slice", "dynamic_update_slice", "gather")


@dataclass
class Step:
    """One equation as it ran."""

    primitive: str
    number: int
    place: Place
    is_dead: bool = False
    """No output depends on it."""
    program: EquationProgram | None = None
    """None if it works on something else than arrays."""
    operands: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    values: Sequence[Value] = ()
    """The outputs with their shadows."""
    inside: Sequence[Any] = ()
    """For an equation that stands for a program: the outputs of that, run op by op."""
    faults: list[Fault] = field(default_factory=list)
    harm: float = 0.0
    takes_noise: bool = False
    """An operand is mathematically 0, as the gradient of a bias before a norm is."""
    inherited: float = 0.0
    """The largest relative error of its operands."""
    growth: Sequence[Growth] = ()
    """The lines that it comes from."""

    def maker(self, real: Any, swallowed: float | None = None) -> Maker:
        return Maker(self.primitive, self.number, self.place, real.dtype.name, real.shape, swallowed)


class Walk:
    stays_inside = False
    """It goes on with what the body of a `shard_map` or a Pallas kernel gave op by op."""

    def __init__(
        self,
        source: ModelSource,
        keep: Callable[[Step], None] = lambda _: None,
        programs: Programs | None = None,
    ) -> None:
        """Walks of one model can share their compiled `programs`."""
        self.source, self._keep = source, keep
        self.programs = programs or Programs()
        self.loops = Loops(self.run)
        self._numbers, self._liveness = count(1), Liveness()
        self.harmful_origins: set[int] = set()
        """Equations whose NaN or infinities turned into wrong finite values."""
        self.unshadowed: set[str] = set()
        self.mask_lines: set[str] = set()
        """Those that take the logarithm of a mask."""
        self.sums: Counter[str] = Counter()
        """By line, how many sums it made."""

    def whole(self, program: Any, operands: Sequence[Value]) -> list[Value]:
        """`operands` are the program's constants and then its arguments."""
        return self.run(*jaxprs.with_constants(program, operands))

    def run(
        self, program: Any, arguments: Sequence[Value], outer: Place | None = None, used: Flags | None = None
    ) -> list[Value]:
        """`used` says which of its outputs the model's outputs depend on."""
        every = (True,) * len(jaxprs.opened(program)[0].outvars)
        live, around = self._liveness.of(program, every if used is None else used), outer or Place()

        def step(equation: Any, operands: list[Value]) -> list[Value]:
            return self._step(equation, operands, around.of(equation, self.source), live[equation])

        return jaxprs.evaluate(program, arguments, step, _as_value)

    def _step(self, equation: Any, operands: list[Value], place: Place, used: Flags) -> list[Value]:
        name = equation.primitive.name
        if (inner := jaxprs.called(equation)) is not None:
            return self.run(inner, operands, place, used)
        if name == "custom_linear_solve":
            return self.run(*jaxprs.solver(equation, operands), place, used)
        if name == "cond":
            return self.run(equation.params["branches"][int(operands[0].real)], operands[1:], place, used)
        if name in ("scan", "while"):
            return (self.loops.scan if name == "scan" else self.loops.while_)(equation, operands, place, used)
        inside = self.run(inner, operands, place, used) if (inner := program_inside(equation)) else []
        if inside and self.stays_inside:
            return inside
        step = Step(name, next(self._numbers), place, not (any(used) or has_effects(equation)))
        if equation.outvars and all(is_storable(one.aval) for one in (*equation.invars, *equation.outvars)):
            step.values = self._compute(step, equation, operands)
        else:
            outputs = zip(
                jaxprs.bind(equation, [one.real for one in operands]), equation.outvars, strict=True
            )
            # Such as a read of a reference. As a JAX array, it would not widen to float64.
            step.values = [
                _as_value(one, name.aval) if is_storable(name.aval) else Value(one) for one, name in outputs
            ]
        if inside:  # Its faults are those of the lines in it.
            step.inside, step.faults, step.harm = [one.real for one in inside], [], 0.0
            pairs = zip(step.values, inside, strict=True)
            step.values = [replace(ours, history=its.history, maker=its.maker) for ours, its in pairs]
        self._keep(step)
        release_stowed()
        return list(step.values)

    def _compute(self, step: Step, equation: Any, operands: list[Value]) -> list[Value]:
        reals = step.operands = [one.real for one in operands]
        program = step.program = self.programs.of(equation, reals)
        moves_exact_values = step.primitive in truths.MOVES and all(one.shadow is None for one in operands)
        step.outputs = program.run(reals)
        release_stowed()
        if not moves_exact_values:  # Such as a transposed weight, which is soon used and freed.
            step.outputs = list(map(stowed, step.outputs))
        shadows: Sequence[Any] = [None] * len(step.outputs)
        if not any(map(is_inexact, step.outputs)):
            self._note_decisions(step, operands)
        elif not moves_exact_values:
            shadows = list(map(stowed, self._shadows(step, program, operands)))
        history = History.of(operands)
        # Integers keep their real values, so the shadow takes the same branches and indices.
        return [
            self._examined(step, operands, at, np.broadcast_to(shadow, real.shape))
            if shadow is not None and is_inexact(real)
            else Value(real, None, history.then(real))
            for at, (real, shadow) in enumerate(zip(step.outputs, shadows, strict=True))
        ]

    def _shadows(self, step: Step, program: EquationProgram, operands: list[Value]) -> Sequence[Any]:
        """None for an output whose shadow starts anew."""
        shadows = program.in_float64([one.best for one in operands], step.operands)
        kept = (
            residuals.alike(step.primitive, operands[0].best if operands else None, step.outputs, shadows)
            if shadows
            else [None] * len(step.outputs)
        )
        if any(shadow is None for shadow in kept):
            self.unshadowed.add(step.primitive)
        return kept

    def _note_decisions(self, step: Step, operands: list[Value]) -> None:
        """The shadow cannot show the harm that a NaN or an overflow does to an index or a branch."""
        for one in operands:
            if one.history.origin and not step.is_dead:
                overflowed = (np.isfinite(one.best) & ~np.isfinite(one.real)).any()
                if overflowed or (step.primitive not in _TESTS_FOR_NAN and np.isnan(one.real).any()):
                    self.harmful_origins.add(one.history.origin)

    def _examined(self, step: Step, operands: list[Value], at: int, shadow: Any) -> Value:
        assert step.program is not None
        real, history = step.outputs[at], History.of(operands)
        error = formula.error_of(real, shadow)
        pointwise = getattr(step.program.expectation(step.operands), "pointwise", False)
        if formula.is_log_of_mask(step.primitive, operands, real):
            self.mask_lines.add(step.place.line)
            history = replace(history, is_log_masked=True)
        elif not history.origin and (fault := formula.new_non_finite(operands, real, shadow, pointwise)):
            step.faults.append(fault)
            history = replace(history, origin=step.number)
        elif not history.is_victim:
            unrounded = partial(output_in_float64, step.program, step.operands, at)
            if found := formula.amplified(operands, real, shadow, error, unrounded):
                if not history.origin:
                    step.faults.append(found[0])
                    step.harm = found[1]
                    step.takes_noise = any(
                        formula.is_noise(one.real, one.best, dtype_of(one.real)) for one in operands
                    )
                elif not step.is_dead:
                    self.harmful_origins.add(history.origin)
                history = replace(history, is_victim=True)
        value = Value(real, shadow, history.then(real, error), error)
        step.inherited = max((one.error for one in operands), default=0.0)
        step.growth = list(history.growth.values())
        return value.credited(step.inherited, self._maker(step, operands, real))

    def _maker(self, step: Step, operands: list[Value], real: Any) -> Maker | None:
        if step.primitive in SUMS:
            self.sums[step.place.line] += 1
            maker = step.maker(real, formula.swallowed(operands, real))
            return replace(maker, adds_constant=real.ndim > 0 and any(map(_is_constant, operands)))
        if step.primitive in ("scatter-add", "scatter-sub") or _is_decay(step):
            return step.maker(real, 0.0)
        earlier = max((one.maker for one in operands if one.maker), key=lambda one: one.number, default=None)
        sums = [one.maker for one in operands if one.maker and one.maker.swallowed is not None]
        if step.primitive in _CLIPS and sums:
            return sums[0]
        if step.primitive not in _PASS_ON:
            return step.maker(real)
        is_cast = step.primitive == "convert_element_type"
        if is_cast and earlier and earlier.swallowed is not None:
            return replace(earlier, dtype=real.dtype.name)  # A sum that is stored in another dtype.
        return step.maker(real) if is_cast else earlier


def _is_constant(value: Value) -> bool:
    return value.real.ndim == 0 and value.maker is None


def _is_decay(step: Step) -> bool:
    """A product with a number just below 1 is an update too."""
    factors = (one for one in step.operands if one.ndim == 0 and one.dtype.kind != "c")
    return step.primitive == "mul" and any(0.99 < float(one) < 1 for one in factors)


def _as_value(constant: Any, aval: Any) -> Value:
    return constant if isinstance(constant, Value) else Value(jaxprs.as_array(constant, aval))


def output_in_float64(program: EquationProgram, operands: Sequence[Any], at: int) -> Any:
    outputs = program.in_float64(operands, operands)
    return outputs and outputs[at]
