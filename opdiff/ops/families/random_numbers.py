"""Random numbers from a fixed key, which are meant to be the same on every backend."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax
from scipy import special

from opdiff.cases import DTYPES, POSITIVE, Array, Case, Operand
from opdiff.cases.dtypes import WIDE_FLOATS
from opdiff.cases.subset import SomeValues
from opdiff.judge import Rule, Truth
from opdiff.ops.record import Function, Op, Variant
from opdiff.ops.shapes import Shapes, one_array
from opdiff.ops.threefry import random_bits

_WORDS = ("uint32", "uint8", "uint16", "uint64")
_KEYS = SomeValues(besides_normal=("wide", "special"))
_KEY = Operand((2,), DTYPES["uint32"], _KEYS)
_GPU_KERNEL = "jax_threefry_gpu_kernel_lowering"
_ONE_SHAPE = Shapes(("4099",), accepts=one_array)


def _layouts(dtypes: tuple[str, ...], quick: bool, shapes: Shapes = _ONE_SHAPE) -> tuple[Variant, ...]:
    """Both ways to assign counters, each unrolled and, on a GPU, as a kernel of its own."""

    def variant(name: str, partitionable: bool, kernel: bool, **fields: Any) -> Variant:
        config = {"jax_threefry_partitionable": partitionable, **({_GPU_KERNEL: True} if kernel else {})}
        return Variant(name, {"partitionable": partitionable}, jax_config=config, **fields)

    variants = (
        variant("default", True, False),
        variant("unpartitioned", False, False, shapes=shapes, quick=quick),
        variant("gpu_kernel", True, True, dtypes=dtypes[:1], shapes=shapes, quick=quick),
        variant("gpu_kernel_unpartitioned", False, True, dtypes=dtypes[:1], shapes=shapes),
    )
    return variants if _GPU_KERNEL in jax.config.values else variants[:2]


def _key(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _bits(key: Array, partitionable: bool, case: Case) -> Array:
    return random_bits(key, case.dims[0], case.dtype.bits, partitionable)


def _uniform(key: Array, partitionable: bool, case: Case) -> Array:
    """The top bits fill the mantissa of a number in [1, 2), from which 1 is taken."""
    mantissa = case.dtype.precision - 1
    width = 8 if mantissa < 8 else case.dtype.bits
    bits = random_bits(key, case.dims[0], width, partitionable)
    return np.asarray((bits >> np.uint64(width - mantissa)) * 2.0**-mantissa)


def _normal(key: Array, partitionable: bool, case: Case) -> Truth:
    """The inverse of the normal distribution function, at a uniform number strictly inside (-1, 1)."""
    inside = 2 * _uniform(key, partitionable, case) - (1 - case.dtype.roundoff)
    value = math.sqrt(2) * special.erfinv(inside)
    slope = math.sqrt(math.pi / 2) * np.exp(value * value / 2)
    return Truth(value, scale=np.abs(value) + np.abs(inside) * slope)


def _sampler(name: str, truth: Function, rule: Rule, dtypes: tuple[str, ...], **fields: Any) -> Op:
    sample = getattr(jax.random, name)
    defaults = {"shapes": _ONE_SHAPE, "variants": _layouts(dtypes, quick=name == "bits")}
    return Op(
        name=f"random_{name}",
        category="random",
        jax=lambda key, partitionable, case: sample(_key(key), case.dims[0], case.dtype.numpy),
        torch=None,
        truth=truth,
        rule=rule,
        operands=lambda case, partitionable: [_KEY],
        dtypes=dtypes,
        **{**defaults, **fields},
    )


def _generate(state: Any, algorithm: str, case: Case) -> Any:
    return lax.rng_bit_generator(state, case.dims[0], case.dtype.numpy, lax.RandomAlgorithm[algorithm])


def _draws_within(start: Any, case: Case) -> Any:
    samples = lax.rng_uniform(start, start + 8, case.dims[0])
    # The upper end is let in, because a sample just under it may round to it.
    return (start <= samples) & (samples <= start + 8)


_FLOATS = ("float32", *(name for name in WIDE_FLOATS if name != "float32"))
_GAMMA_SHAPES = Shapes(("515",), accepts=one_array)

OPS = (
    _sampler(
        "bits",
        _bits,
        Rule.EXACT,
        _WORDS,
        shapes=Shapes(("4099",), ("scalar", "0", "2x1x3x2x5x3"), accepts=one_array),
    ),
    _sampler("uniform", _uniform, Rule.EXACT, (*_FLOATS, "float8_e4m3fn", "float8_e5m2")),
    _sampler("normal", _normal, Rule.COMPOSITE, _FLOATS),
    Op(
        name="random_gamma",
        category="random",
        jax=lambda key, alpha, partitionable: jax.random.gamma(_key(key), alpha, dtype=alpha.dtype),
        torch=None,
        truth=None,
        rule=Rule.ELEMENTWISE,
        operands=lambda case, partitionable: [
            _KEY,
            Operand(case.dims[0], case.dtype, SomeValues(POSITIVE, besides_normal=("uniform",))),
        ],
        dtypes=("float32", "float64"),
        shapes=_GAMMA_SHAPES,
        variants=_layouts(_FLOATS, quick=False, shapes=_GAMMA_SHAPES),
        # A small sample is a high power of a rounded number, so healthy backends share few of its digits.
        observe=lambda outputs, key, alpha, partitionable: outputs[0] + alpha + 1,
        notes="what is compared is sample + alpha + 1, which puts errors on the distribution's scale",
    ),
    Op(
        name="rng_bit_generator",
        category="unmapped",
        jax=_generate,
        torch=None,
        truth=None,
        rule=Rule.EXACT,
        operands=lambda case, algorithm: [Operand((4,), DTYPES["uint32"], _KEYS)],
        dtypes=_WORDS,
        shapes=Shapes(("4099",), ("3x5x2",), accepts=one_array),
        variants=tuple(
            Variant(name, {"algorithm": f"RNG_{name.upper()}"}) for name in ("three_fry", "philox", "default")
        ),
        notes="StableHLO promises the same bits from one implementation, but not from two",
    ),
    Op(
        name="rng_uniform",
        category="unmapped",
        jax=_draws_within,
        torch=None,
        truth=lambda start, case: np.ones(case.dims[0], bool),
        rule=Rule.EXACT,
        operands=lambda case: [Operand((), case.dtype, SomeValues(besides_normal=("uniform",)))],
        dtypes=("float32", "float64", "int32"),
        shapes=_ONE_SHAPE,
        notes="it draws from hidden state, so what is compared is whether each sample is in its interval",
    ),
)
