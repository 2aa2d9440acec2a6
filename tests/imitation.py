"""A CPU that passes for a chip and errs as its maker says that it does, for runs with `cluster=inline`."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir

from opdiff.cases.dtypes import map_parts
from opdiff.engine.cluster import session
from opdiff.engine.worker.process import worker_for
from opdiff.runners import jax_runner

PRIMITIVES = {"div": lax.div_p, "sqrt": lax.sqrt_p, "reciprocal": lax.integer_pow_p}


def _approximate(primitive, ulp):
    """A lowering rule whose float32 results are up to `ulp` off. Narrower ones are those, rounded again."""
    exact = mlir._lowerings[primitive].rule

    def approximation(*operands, **params):
        with jax.enable_x64():
            wide = primitive.bind(*(one.astype(jnp.float64) for one in operands), **params)
            single = wide.astype(jnp.float32)
            moved = (wide * (1 + (ulp - 0.501) * 2.0**-24)).astype(jnp.float32)
            return jnp.where(jnp.isfinite(moved), moved, single).astype(operands[0].dtype)

    def rule(context, *operands, **params):
        dtype = context.avals_out[0].dtype
        is_affected = dtype.name in ("float32", "bfloat16", "float16") and params.get("y", -1) == -1
        lower = mlir.lower_fun(approximation, multiple_results=False) if is_affected else exact
        return lower(context, *operands, **params)

    return mlir.LoweringRuleEntry(rule, inline=True)


def _in_pairs(outputs, bits):
    """`JaxRunner._outputs` with each float64 held as the sum of two float32, of which 49 bits are right."""

    def held(part):
        if bits < 49:
            mantissa, exponent = np.frexp(part)
            part = np.ldexp(np.rint(np.ldexp(mantissa, bits)), exponent - bits)
        high = part.astype(np.float32)
        pair = np.where(
            np.isfinite(high) & (high != part), high + (part - high).astype(np.float32).astype(float), high
        )
        return np.where(np.abs(pair) < 2.0**-126, 0 * pair, pair)

    def narrowed(arrays):
        with np.errstate(all="ignore"):
            is_wide = [one.dtype in (np.float64, np.complex128) for one in arrays]
            return tuple(
                np.asarray(map_parts(held, one), one.dtype) if wide else one
                for one, wide in zip(arrays, is_wide, strict=True)
            )

    return lambda runner, program, inputs: narrowed(outputs(runner, program, narrowed(inputs)))


@contextmanager
def imitated(chip, pair_bits=None, **ulp):
    """Gives the arguments for a run. `ulp` has the largest error of each of `PRIMITIVES` that is to err."""
    cpu = jax.devices("cpu")[0]
    rules = {PRIMITIVES[name]: _approximate(PRIMITIVES[name], most) for name, most in ulp.items()}
    with ExitStack() as stack:
        for forget in (jax.clear_caches, worker_for.cache_clear):
            forget()
            stack.callback(forget)
        stack.enter_context(mock.patch.dict(session._DEVICE_FILES, clear=True))
        stack.enter_context(mock.patch.object(jax_runner, "open_device", lambda _: cpu))
        # A process that asked for a TPU would load libtpu where that is installed.
        stack.enter_context(mock.patch.object(jax_runner, "environment", lambda *_: {"JAX_PLATFORMS": "cpu"}))
        stack.enter_context(mock.patch.dict(mlir._platform_specific_lowerings["cpu"], rules))
        if pair_bits:
            outputs = _in_pairs(jax_runner.JaxRunner._outputs, pair_bits)
            stack.enter_context(mock.patch.object(jax_runner.JaxRunner, "_outputs", outputs))
        yield f"backend={chip}", "cache_dir=null"
