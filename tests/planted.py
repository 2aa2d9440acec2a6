"""Ops with faults put in on purpose, as a plugin."""

import ctypes
import itertools
import os
import signal
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.judge.truth import Rule, Truth
from opdiff.ops.pointwise import unary
from opdiff.ops.record import Variant
from opdiff.ops.shapes import Shapes, one_array
from opdiff.runners.jax_runner import JaxRunner


def planted(name, function, **fields):
    """Each claims to negate."""
    defaults = {"torch": "neg", "truth": np.negative, "exact": lambda x: -x, "dtypes": ("float32",)}
    shapes = Shapes(("64",), accepts=one_array)
    return unary(name, function, category="planted", **{**defaults, "shapes": shapes, **fields})


def off_by(ulp):
    def function(x):
        moved = lax.bitcast_convert_type(lax.bitcast_convert_type(-x, jnp.int32) + ulp, x.dtype)
        return jnp.where((jnp.abs(x) > 2**-100) & (jnp.abs(x) < 2.0**100), moved, -x)

    return function


def needles(x):
    """In float32 alone, but for the zero."""
    result = -x
    if x.dtype == jnp.float32:
        result = jnp.where(x == 1.2345678, jnp.nan, jnp.where(x == 0.75, -0.750002, result))
    return jnp.where(lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) == -(2**31), x, result)


def on_host(action):
    """Acts only on `special` inputs, so that the op's other cases must still run."""

    def function(x):
        if np.isinf(x).any():
            action()
        return jnp.negative(x)

    return function


def hang(x):
    return lax.while_loop(lambda y: jnp.isinf(y).any(), lambda y: y + 1, -x)


def killed_once():
    """As the kernel kills a process when memory runs out."""
    marker = Path(os.environ["PLANTED_MARKER"])
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def fail(x):
    raise ValueError('=HYPERLINK("x") | <b>bold</b> \x1b[31m')


def slowly(x):
    time.sleep(0.03)
    return jnp.negative(x)


_calls = itertools.count(1)


def wobbling(x):
    """One step off in every second call."""
    return off_by(next(_calls) % 2)(jnp.asarray(x))


def poison():
    """As CUDA after an illegal address, when every later call in the process fails."""

    def fail(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access")

    JaxRunner._outputs = fail
    fail()


@jax.custom_jvp
def wrong_slope(x):
    return -x


wrong_slope.defjvp(lambda primals, tangents: (-primals[0], -1.001 * tangents[0]))


@jax.custom_batching.custom_vmap
def batch_dependent(x):
    return -x


batch_dependent.def_vmap(lambda size, batched, x: (off_by(int(size > 3))(x), True))


@jax.custom_batching.custom_vmap
def wrong_in_a_batch(x):
    return -x


wrong_in_a_batch.def_vmap(lambda size, batched, x: (off_by(40)(x), True))


def no_kernel(*_):
    raise NotImplementedError("no kernel for this")


def says_unsupported(*_):
    raise RuntimeError("UNIMPLEMENTED: this is not supported")


def in_the_second_call(action):
    """`special` inputs are one draw, so every other call is a repeat."""
    calls = itertools.count()
    return lambda x: action(x) if next(calls) % 2 else jnp.negative(x)


def by_size(x):
    """Off by `PLANTED_ULP` on ordinary inputs, and by 1000 on huge ones."""
    return jnp.where(jnp.abs(x) > 1e6, off_by(1000)(x), off_by(int(os.environ.get("PLANTED_ULP", "0")))(x))


OPS = (
    planted("healthy", lax.neg),
    planted("off_by_5", off_by(5)),
    planted("off_by_20", off_by(20)),
    planted("drifting", lambda x: off_by(int(os.environ.get("PLANTED_ULP", "0")))(x)),
    planted("one_nan", lambda x: (-x).at[5].set(jnp.nan)),
    planted("two_faults", lambda x: off_by(20)(x).at[5].set(jnp.nan)),
    planted("flipped_zero", lambda x: jnp.where(lax.bitcast_convert_type(x, jnp.int32) << 1 == 0, x, -x)),
    planted("needles", needles, dtypes=("float32", "float64")),
    planted("wrong_in_every_dtype", lambda x: -1.001 * x, dtypes=("float32", "float64")),
    planted("two_outputs", lambda x: (-1.001 * x, -1.5 * x), truth=lambda x: (-x, -x)),
    planted("wrong_twin", lax.neg, torch=lambda torch, x: -x * (1 + 2**-16)),
    planted("no_twin", off_by(20), torch=no_kernel),
    planted(
        "twin_fails_if_empty", lax.neg, torch=lambda torch, x: torch.amax(x.T, 1), shapes=Shapes(("0x8",))
    ),
    planted("no_subject", no_kernel),
    planted("raises", fail),
    planted("adds_none", lambda x: x + None),
    planted("says_unsupported", says_unsupported),
    planted("twin_says_unsupported", lax.neg, torch=says_unsupported),
    planted("twin_adds_none", lax.neg, torch=lambda torch, x: x + None),
    planted("no_such_dtype", lambda x: lax.population_count(x)),
    planted("loses_its_kernel", lambda x: no_kernel() if "PLANTED_LOSS" in os.environ else -x),
    planted("new_and_wrong", lambda x: no_kernel() if "PLANTED_LOSS" in os.environ else x),
    planted("no_truth", lax.neg, truth=None, exact=None),
    planted("undefined", lax.neg, truth=lambda x: Truth(-x, undefined=x > 1)),
    planted("raises_later", in_the_second_call(fail), stages_itself=True),
    planted("shrinks_later", in_the_second_call(lambda x: -jnp.asarray(x)[1:]), stages_itself=True),
    planted("by_size", by_size),
    planted("broken_truth", lax.neg, truth=fail),
    planted("wobbles", wobbling, stages_itself=True),
    planted("wrong_slope", lambda x: wrong_slope(x)),
    planted("batch_dependent", lambda x: batch_dependent(x)),
    planted("wrong_in_a_batch", lambda x: wrong_in_a_batch(x)),
    planted("embeds", lambda x: -x + (np.arange(512.0, dtype=np.float32) * x[0]).min() * 0),
    planted("broken_inputs", lax.neg, prepare=fail),
    planted("hangs", hang),
    planted("dawdles", on_host(lambda: time.sleep(2.5)), stages_itself=True, shapes=Shapes(("7",))),
    planted("segfaults", on_host(lambda: ctypes.string_at(0)), stages_itself=True),
    planted("poisons", on_host(poison), stages_itself=True),
    planted("exits", on_host(lambda: os._exit(1)), stages_itself=True),
    planted("killed_once", on_host(killed_once), stages_itself=True),
    planted(
        "slow",
        slowly,
        stages_itself=True,
        rule=Rule.EXACT,
        variants=tuple(Variant(f"v{number}", quick=True) for number in range(24)),
        shapes=Shapes(("8192",)),
    ),
)
