"""Derivatives in two ways, both in float64: as JAX's rules give them, and from a function's own values."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.cases import Array, widen
from opdiff.graph import Differences, Graph, Point, widened
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.build import Builder
from opdiff.graph.jax.inside import program_inside
from opdiff.graph.jax.op import key_of
from opdiff.graph.jax.places import is_jax_s_own_stop
from opdiff.graph.jax.retrace import Retrace
from opdiff.graph.jax.wide import Widening, on_the_cpu_with_x64
from opdiff.graph.program import weights_for

_POINTS = "opdiff_points"


class WithoutRules(Retrace):
    """The calls whose `key_of` is among the `dropped` are differentiated through their bodies."""

    def __init__(self, dropped: Collection[Any]) -> None:
        self._dropped = dropped

    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        is_kept = jaxprs.has_custom_rule(equation) or equation.primitive.name in (
            "custom_linear_solve",
            "shard_map",
        )
        if is_kept and key_of(equation) not in self._dropped:
            return jaxprs.bind(equation, operands)
        return super().equation(equation, operands)


class _AtThreePoints(Retrace):
    """Under a `vmap` over points, `stop_gradient` gives the first point's value to all."""

    def equation(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name == "stop_gradient" and not is_jax_s_own_stop(equation):
            return [lax.all_gather(operands[0], _POINTS)[0]]
        if jaxprs.has_custom_rule(equation):  # What its body stops is none of its values' business.
            return jaxprs.bind(equation, operands)
        if (inner := program_inside(equation)) is not None:
            return self.run(inner, operands)
        return super().equation(equation, operands)


class JaxSlopes:
    """The slopes of a function that gives a list, by the operands whose positions are `moving`."""

    def __init__(
        self, function: Callable[..., Sequence[Any]], operands: Point, moving: Sequence[int], builder: Builder
    ) -> None:
        self._builder = builder
        self._function, self.operands, self.moving = partial(_with_parts, function), operands, moving
        self.program = jax.make_jaxpr(self._function)(*operands)
        self.outputs = {
            at: one
            for at, one in enumerate(self.program.out_avals)
            if jaxprs.is_inexact(one) and one.dtype.kind != "c"
        }
        self.weights = [weights_for(one.shape, at) for at, one in self.outputs.items()]

    def _floats(self, function: Callable[..., Sequence[Any]], operands: Point, moved: Point) -> list[Any]:
        outputs = function(*self._with_moved(operands, moved))
        return [outputs[at] for at in self.outputs]

    def _with_moved(self, operands: Point, moved: Point) -> list[Any]:
        given = dict(zip(self.moving, moved, strict=True))
        return [given.get(at, one) for at, one in enumerate(operands)]

    @cached_property
    def _backward(self) -> Any:
        """The jaxpr of the gradient, from the operands and then the outputs' weights."""

        def gradient(operands: Point, factors: Point) -> Any:
            start = [operands[at] for at in self.moving]
            outputs, pull = jax.vjp(lambda *moved: self._floats(self._function, operands, moved), *start)
            return pull([jnp.asarray(one, like.dtype) for one, like in zip(factors, outputs, strict=True)])

        return jax.make_jaxpr(gradient)(list(self.operands), self.weights)

    def backward(self) -> Graph:
        return self._builder.graph(self._backward, [*self.operands, *self.weights])

    def gradient(self, point: Point, factors: Point | None = None) -> list[Array]:
        return self._wide_backward(*point, *(self.weights if factors is None else factors))

    @cached_property
    def _wide_backward(self) -> Callable[..., list[Array]]:
        return _in_float64(self._backward)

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
    jitted = jax.jit(lambda *arrays: Widening().program(program, arrays))

    def run(*arrays: Any) -> list[Array]:
        with on_the_cpu_with_x64():
            return list(map(np.asarray, jitted(*map(widened, arrays))))

    return run


def _with_parts(function: Callable[..., Sequence[Any]], *operands: Any) -> list[Any]:
    """The outputs, followed by the real and the imaginary part of each complex one."""
    outputs = function(*operands)
    complex_ones = [one for one in outputs if jaxprs.is_inexact(one) and one.dtype.kind == "c"]
    return [*outputs, *(part for one in complex_ones for part in (one.real, one.imag))]
