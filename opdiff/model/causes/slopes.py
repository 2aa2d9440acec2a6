"""Derivatives in two ways, both in float64: as JAX's rules give them, and from a function's own values."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.cases import Array, widen
from opdiff.model import jaxprs
from opdiff.model.functions import is_jax_s_own_stop
from opdiff.model.inside.programs import program_inside
from opdiff.model.inside.retrace import Retrace
from opdiff.model.wide import on_the_cpu_with_x64, program_in_float64

Point = Sequence[Any]
"""A function's operands, of which the floats may be float64."""
_POINTS = "opdiff_points"
_LARGEST_STEP, _STEP_FACTOR = 1e-3, 32
_ROUNDINGS = 16 * np.finfo(np.float64).eps


def is_float(value: Any) -> bool:
    return jaxprs.is_inexact(value) and value.dtype.kind != "c"


def is_complex(value: Any) -> bool:
    return jaxprs.is_inexact(value) and value.dtype.kind == "c"


def _with_parts(function: Callable[..., Sequence[Any]], *operands: Any) -> list[Any]:
    """The outputs, followed by the real and the imaginary part of each complex one."""
    outputs = function(*operands)
    return [*outputs, *(part for one in outputs if is_complex(one) for part in (one.real, one.imag))]


def weights(shape: tuple[int, ...], output: int) -> Array:
    """With these, the outputs are summed to the one number whose gradient is checked."""
    return np.cos(np.arange(int(np.prod(shape))) + output, dtype=np.float32).reshape(shape)


def sizes_of(array: Array) -> Array:
    """By which each element is moved. One that is not finite stays."""
    sizes = np.nan_to_num(np.abs(widen(array)), posinf=0)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return np.asarray(np.where(np.isfinite(array), np.where(sizes > 0, sizes, typical), 0))


def aside(point: Point, moving: Sequence[int], distance: float) -> list[Any]:
    """A point at this relative distance, at which the `moving` operands have no ties and no zeros."""
    moved = list(point)
    for at in moving:
        steps = np.random.default_rng(at).uniform(0.5, 1, point[at].shape) * sizes_of(point[at])
        moved[at] = np.asarray(widen(point[at]) + distance * steps)
    return moved


class Differences(NamedTuple):
    """Of each float output, along one direction."""

    value: Array
    left: Array
    right: Array

    @property
    def slope(self) -> Array:
        return (self.left + self.right) / 2


class WithoutRules(Retrace):
    """Calls with these equations are differentiated through their bodies."""

    def __init__(self, dropped: Collection[Any] = ()) -> None:
        self._dropped = dropped

    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        is_kept = equation.primitive.name in (*jaxprs.CUSTOM_RULES, "custom_linear_solve", "shard_map")
        if is_kept and equation not in self._dropped:
            return jaxprs.bind(equation, operands)
        return super().equation(equation, operands)


class _AtThreePoints(Retrace):
    """Under a `vmap` over points, `stop_gradient` gives the first point's value to all."""

    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name == "stop_gradient" and not is_jax_s_own_stop(equation):
            return [lax.all_gather(operands[0], _POINTS)[0]]
        if name == "reduce_precision":
            return operands
        if name in jaxprs.CUSTOM_RULES:  # What its body stops is none of its values' business.
            return jaxprs.bind(equation, operands)
        if (inner := program_inside(equation)) is not None:
            return self.run(inner, operands)
        return super().equation(equation, operands)


class Slopes:
    """Of `function`, which gives a list, with respect to the operands whose numbers are `moving`."""

    def __init__(
        self, function: Callable[..., Sequence[Any]], operands: Point, moving: Sequence[int]
    ) -> None:
        self._function, self.operands, self.moving = partial(_with_parts, function), operands, moving
        self.program = jax.make_jaxpr(self._function)(*operands)
        self.outputs = {at: one for at, one in enumerate(self.program.out_avals) if is_float(one)}
        self.weights = [weights(one.shape, at) for at, one in self.outputs.items()]

    def _floats(self, function: Callable[..., Sequence[Any]], operands: Point, moved: Point) -> list[Any]:
        outputs = function(*self.with_moved(operands, moved))
        return [outputs[at] for at in self.outputs]

    def with_moved(self, operands: Point, moved: Point) -> list[Any]:
        given = dict(zip(self.moving, moved, strict=True))
        return [given.get(at, one) for at, one in enumerate(operands)]

    @cached_property
    def backward(self) -> Any:
        """The jaxpr of the gradient, from the operands and then the outputs' weights."""

        def gradient(operands: Point, factors: Point) -> Any:
            start = [operands[at] for at in self.moving]
            outputs, pull = jax.vjp(lambda *moved: self._floats(self._function, operands, moved), *start)
            return pull([jnp.asarray(one, like.dtype) for one, like in zip(factors, outputs, strict=True)])

        return jax.make_jaxpr(gradient)(list(self.operands), self.weights)

    def real_gradient(self) -> list[Array]:
        run = jax.jit(lambda *arrays: jax.core.eval_jaxpr(*jaxprs.opened(self.backward), *arrays))
        return list(map(np.asarray, run(*self.operands, *self.weights)))

    def gradient(self, point: Point, factors: Point | None = None) -> list[Array]:
        return self._wide_backward(*point, *(self.weights if factors is None else factors))

    @cached_property
    def _wide_backward(self) -> Callable[..., list[Array]]:
        return _in_float64(self.backward)

    @cached_property
    def _wide_values(self) -> Callable[..., list[Array]]:
        def at_points(operands: Point, moved: Point) -> Any:
            def values(*arrays: Any) -> list[Any]:
                return _AtThreePoints().run(self.program, arrays)

            return jax.vmap(lambda some: self._floats(values, operands, some), axis_name=_POINTS)(moved)

        three = [
            jax.ShapeDtypeStruct((3, *self.operands[at].shape), self.operands[at].dtype) for at in self.moving
        ]
        return _in_float64(jax.make_jaxpr(at_points)(list(self.operands), three))

    def differences(self, point: Point, direction: Point, step: float) -> list[Differences]:
        """`direction` has an array for each moving operand."""
        starts = [widen(point[at]) for at in self.moving]
        moved = [
            np.stack([x, x - step * way, x + step * way]) for x, way in zip(starts, direction, strict=True)
        ]
        with np.errstate(all="ignore"):
            return [
                Differences(here, (here - before) / step, (after - here) / step)
                for here, before, after in self._wide_values(*point, *moved)
            ]


def _in_float64(program: Any) -> Callable[..., list[Array]]:
    jitted = jax.jit(lambda *arrays: program_in_float64(program, arrays))

    def run(*arrays: Any) -> list[Array]:
        with on_the_cpu_with_x64():
            wide = (widen(np.asarray(one)) if jaxprs.is_inexact(one) else one for one in arrays)
            return list(map(np.asarray, jitted(*wide)))

    return run


class Mismatch(NamedTuple):
    """Along one direction, of the weighted sum of the outputs that are smooth there."""

    by_rule: float
    by_values: float
    error: float
    """Relative to the size of the terms. 0 if the two agree within what the differences can tell."""

    @property
    def gap(self) -> float:
        return abs(self.by_rule - self.by_values)


def mismatch(slopes: Slopes, point: Point, step: float, tolerance: float, gain: float = 1) -> Mismatch | None:
    """It is None if no output is smooth, or the gradient is not finite.

    `gain` multiplies the cotangents, in which a rule must be linear. A saturated function hardly moves, so a
    short step sees only its rounding. A gap that a longer step closes was such noise.
    """
    found = _median(slopes, point, step, tolerance, gain)
    while (found is None or found.error) and (step := step * _STEP_FACTOR) <= _LARGEST_STEP:
        longer = _median(slopes, point, step, tolerance, gain)
        if found and not (longer and 4 * longer.gap < found.gap):
            break
        found = longer
    return found


def _median(slopes: Slopes, point: Point, step: float, tolerance: float, gain: float) -> Mismatch | None:
    found = [_along(slopes, point, step, tolerance, gain, np.random.default_rng(seed)) for seed in range(3)]
    measured = sorted(filter(None, found), key=lambda one: one.error)
    # A step across a kink may spoil one direction, and a wrong rule may hide in one.
    return measured[len(measured) // 2] if measured else None


def _along(
    slopes: Slopes, point: Point, step: float, tolerance: float, gain: float, random: Any
) -> Mismatch | None:
    direction = [sizes_of(point[at]) * random.standard_normal(point[at].shape) for at in slopes.moving]
    factors, by_values, squares, doubt = [], 0.0, 0.0, 0.0
    fine, coarse = (slopes.differences(point, direction, one) for one in (step, 3 * step))
    for weight, one, other in zip(slopes.weights, fine, coarse, strict=True):
        with np.errstate(all="ignore"):
            noise = _ROUNDINGS * np.abs(one.value) / step
            gap = np.abs(one.right - one.left) + np.abs(one.slope - other.slope)
            is_smooth = gap <= 0.01 * np.abs(one.slope) + noise
        if not other.slope.any():  # It may be a difference of terms of size 1, which hide a slope this small.
            noise = np.fmax(noise, _ROUNDINGS / step)
        factors.append(np.where(is_smooth, gain * weight, 0))
        terms = (weight * np.where(is_smooth, one.slope, 0)).ravel()
        by_values, squares = by_values + terms.sum(), squares + terms @ terms
        doubt += float(np.linalg.norm(np.where(is_smooth, gap + noise, 0)))
    with np.errstate(all="ignore"):
        products = [
            (part * way / gain).ravel()
            for part, way in zip(slopes.gradient(point, factors), direction, strict=True)
        ]
    by_rule = float(sum(one.sum() for one in products))
    if not (np.isfinite(by_rule) and any(one.any() for one in factors)):
        return None
    size = max(np.sqrt(squares), np.sqrt(sum(one @ one for one in products)))
    is_wrong = abs(by_rule - by_values) > tolerance * size + 4 * doubt
    return Mismatch(by_rule, float(by_values), float(abs(by_rule - by_values) / size) if is_wrong else 0.0)
