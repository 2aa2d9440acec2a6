"""JAX's options that choose another stream of random numbers, which is as right as the first."""

from collections.abc import Sequence
from typing import Any

import jax

from opdiff.cases import Array
from opdiff.model.equation import stored_form
from opdiff.model.jaxprs import is_key
from opdiff.model.kernel import all_identical
from opdiff.model.recorded import types_of


def changed_option(
    equation: Any, operands: Sequence[Any], now: Sequence[Any], before: Sequence[Array]
) -> str:
    """The option that accounts for an equation's other results in a dump, if one does."""
    ours = list(map(stored_form, now))
    if not any(map(is_key, (*operands, *now))):
        return ""
    if types_of(ours) != types_of(before):
        return "jax_default_prng_impl" if any(map(is_key, now)) else ""
    if all_identical(ours, before):
        return ""
    # Not in the equation's own context, which holds the option's value.
    with jax.threefry_partitionable(not equation.ctx.threefry_partitionable):
        outputs = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    other = list(map(stored_form, jax.tree.leaves(outputs)))
    return "jax_threefry_partitionable" if all_identical(other, before) else ""
