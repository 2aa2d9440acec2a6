"""JAX's options that choose another stream of random numbers, which is as right as the first."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from opdiff.cases import Array
from opdiff.graph.jax import jaxprs
from opdiff.graph.jax.op import EquationOp
from opdiff.judge.apart import all_identical


def changed_option(
    op: EquationOp, operands: Sequence[Array], now: Sequence[Array], before: Sequence[Array]
) -> str:
    """The option that accounts for an equation's other results in a dump, if one does."""
    if not op.has_keys:
        return ""
    if [one.shape for one in now] != [one.shape for one in before]:
        return "jax_default_prng_impl" if any(map(jaxprs.is_key, op.result_types)) else ""
    if all_identical(now, before):
        return ""
    primitive, params = op.equation.primitive, op.equation.params

    def bind(keys: Sequence[Any]) -> Any:
        """Bind it outside of the equation's own context, which holds the option's value."""
        return jax.tree.leaves(primitive.bind(*keys, **primitive.get_bind_params(params)))

    with jax.threefry_partitionable(not op.equation.ctx.threefry_partitionable):
        other = list(map(np.asarray, op.on_bits(*operands, bind=bind)))
    return "jax_threefry_partitionable" if all_identical(other, before) else ""
