"""The shapes that an op runs in, by suite."""

from collections.abc import Callable
from dataclasses import dataclass

from opdiff.cases import Dims
from opdiff.settings import Suite


@dataclass(frozen=True)
class Shapes:
    quick: tuple[str, ...]
    more: tuple[str, ...] = ()
    """What `full` adds to `quick`."""
    grid: tuple[str, ...] = ()
    """jax-op-diff's shapes, for the ops that it has."""
    accepts: Callable[[tuple[Dims, ...]], bool] | None = None
    """Whether the op can take a shape that a user names and that is not listed here."""

    def of(self, suite: Suite) -> tuple[str, ...]:
        return {Suite.FULL: self.quick + self.more, Suite.GRID: self.grid}.get(suite, self.quick)

    @property
    def listed(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.quick + self.more + self.grid))


def one_array(dims: tuple[Dims, ...]) -> bool:
    return len(dims) == 1


def has_last_axis(dims: tuple[Dims, ...]) -> bool:
    return len(dims) == 1 and len(dims[0]) >= 1 and dims[0][-1] >= 1


GRID_ARRAYS = ("8", "16", "1024", "4096", "4x4", "8x8", "128x128", "512x512", "2x3x64", "4x8x16x32")

# 4099 is past 4096 and no multiple of a vector; 7 runs wholly in a kernel's scalar tail.
UNARY = Shapes(("4099",), ("7", "scalar", "0", "1", "2x1x3x2x5x3"), ("scalar", *GRID_ARRAYS), one_array)
BINARY = Shapes(("4099", "7"), UNARY.more[1:], UNARY.grid, one_array)
# A long axis finds size thresholds; a short one keeps the bound of a sum tight.
LAST_AXIS = Shapes(("4099", "33x7"), ("1", "0x5", "2x1x3x2x5x19"), GRID_ARRAYS, has_last_axis)
# For dearer kernels, whose degenerate shapes run in a few dtypes only.
LONG_AND_SHORT = Shapes(LAST_AXIS.quick, (), GRID_ARRAYS, has_last_axis)
DEGENERATE = Shapes(LAST_AXIS.more)
# An axis other than the last gets another kernel, which is vectorised across the rows.
COLUMNS = Shapes(("4099x3",), ("7x67",))
