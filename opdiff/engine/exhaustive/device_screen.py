"""The screen of an exhaustive sweep, on the device: inputs and results stay there unless they are doubtful.

Its reference is the op itself in float64, which is not independent. The caller checks it on `sample`.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opdiff.cases import Array
from opdiff.engine.exhaustive.screen import FLOAT32
from opdiff.judge.profile import BIN_EDGES
from opdiff.ops.record import Function

_SAMPLE = 1024
# XLA on a CPU stores each intermediate array. Those of a whole block take 450 MB, and these fit the cache.
_CPU_PIECE = 2**14


@dataclass(frozen=True)
class Screened:
    doubtful: Array
    """Places in the block."""
    results: Array
    """At those places."""
    beyond: Array
    """Of the other elements, as in `ErrorProfile`."""
    worst: int
    worst_ulp: float
    sample: Array
    """Places in the block."""
    sample_reference: Array


class DeviceScreen:
    def __init__(
        self, function: Function, block: int, safe: float, bounds: tuple[float, float] | None
    ) -> None:
        # Programs of their own, so that the op is compiled exactly as a plain `jax.jit` call compiles it.
        self._inputs = jax.jit(partial(_inputs, block))
        self._op = jax.jit(function)
        self._reference = jax.jit(lambda x: function(x.astype(jnp.float64)))
        piece = _CPU_PIECE if jax.default_backend() == "cpu" else block
        self._measure = jax.jit(partial(_measure, safe, bounds, piece))
        stride = block // _SAMPLE
        # With an odd step within each stride, so that the sample's low bits vary.
        self._sample = np.append(np.arange(_SAMPLE) * stride + np.arange(_SAMPLE) * 40503 % stride, block - 1)

    def __call__(self, first_pattern: int, always: Array) -> Screened:
        """The elements at the places `always` count as doubtful."""
        with jax.enable_x64(False):
            x = self._inputs(np.uint32(first_pattern))
            result = self._op(x)
        with jax.enable_x64(True):
            doubtful, *summary = self._measure(result, self._reference(x), self._sample, always)
            beyond, worst, worst_ulp, sample_reference, at_always = jax.device_get(summary)
        places, results = always, at_always
        if len(x) - beyond[0] > len(np.unique(always)):
            places = np.flatnonzero(np.asarray(doubtful))
            results = np.asarray(result)[places]
        places, first = np.unique(places, return_index=True)
        return Screened(
            places, results[first], beyond, int(worst), float(worst_ulp), self._sample, sample_reference
        )


def _inputs(block: int, first_pattern: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(first_pattern + lax.iota(jnp.uint32, block), jnp.float32)


def _measure(
    safe: float,
    bounds: tuple[float, float] | None,
    piece: int,
    result: jax.Array,
    reference: jax.Array,
    sample: jax.Array,
    always: jax.Array,
) -> tuple[jax.Array, ...]:
    is_always = jnp.zeros(result.shape, bool).at[always].set(True)
    pieces = [array.reshape(-1, piece) for array in (result, reference, is_always)]
    doubtful, beyond, largest = lax.map(lambda one: _summary(safe, *_errors(safe, bounds, *one)), pieces)
    # Finding where the largest error is costs more than its size, so only the worst piece is searched.
    at = largest.argmax()
    _, errors = _errors(safe, bounds, *(array[at] for array in pieces))
    worst = at * piece + errors.argmax()
    return doubtful.reshape(-1), beyond.sum(0), worst, largest[at], reference[sample], result[always]


def _errors(
    safe: float,
    bounds: tuple[float, float] | None,
    result: jax.Array,
    reference: jax.Array,
    is_always: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Which elements are doubtful, and each error in ULP, with -1 for those."""
    wide, size = _widen(result), jnp.abs(reference)
    exponent_field = lax.bitcast_convert_type(size, jnp.uint64) & np.uint64(0x7FF << 52)
    binade = jnp.clip(
        lax.bitcast_convert_type(exponent_field, jnp.float64), FLOAT32.smallest_normal, 2.0**127
    )
    errors = jnp.abs(wide - reference) / (binade * 2.0**-23)
    same_sign = jnp.signbit(wide) == jnp.signbit(reference)
    unsized = (jnp.isnan(wide) & jnp.isnan(reference)) | (jnp.isinf(wide) & same_sign & (size >= 2.0**128))
    passes = (errors < max(safe, 0.5 - 2.0**-20 if safe == 0 else 0)) & (size <= FLOAT32.largest)
    passes &= (wide != 0) | (same_sign & (errors < 0.25))
    if bounds:
        passes &= (wide >= bounds[0]) & (wide <= bounds[1])
    doubtful = ~(passes | unsized) | is_always
    return doubtful, jnp.where(doubtful, -1, jnp.where(unsized, 0, errors))


def _summary(safe: float, doubtful: jax.Array, errors: jax.Array) -> tuple[jax.Array, ...]:
    edges = [edge for edge in (-1.0, *BIN_EDGES) if edge < max(safe, 0.5)]
    beyond = jnp.stack([(errors > edge).sum(dtype=jnp.int32) for edge in edges])
    return doubtful, jnp.pad(beyond, (0, len(BIN_EDGES) + 1 - len(edges))), errors.max()


def _widen(result: jax.Array) -> jax.Array:
    """From the bits where it is subnormal, since a cast may flush it."""
    bits = lax.bitcast_convert_type(result, jnp.uint32)
    magnitude = bits & np.uint32(0x7FFFFFFF)
    tiny = magnitude.astype(jnp.float64) * FLOAT32.smallest
    return jnp.where(magnitude < 2**23, jnp.where(bits == magnitude, tiny, -tiny), result.astype(jnp.float64))
