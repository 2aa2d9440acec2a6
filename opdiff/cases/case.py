"""The case: one op on one set of inputs."""

from collections.abc import Iterable
from dataclasses import dataclass

from opdiff.cases.dtypes import DTYPES, DType

Dims = tuple[int, ...]

NO_TRANSFORM = "none"
WHOLE_MODEL = "model"
"""The op of the case that runs all of a model in one program."""


def parse_shape(label: str) -> tuple[Dims, ...]:
    """`4x8__8x4` is ((4, 8), (8, 4)), and `scalar` is ((),)."""
    return tuple(() if part == "scalar" else tuple(map(int, part.split("x"))) for part in label.split("__"))


def shape_label(dims: Iterable[Dims]) -> str:
    return "__".join("x".join(map(str, one)) or "scalar" for one in dims) or "scalar"


@dataclass(frozen=True, slots=True)
class Case:
    """With the seed, a case fixes the input bits."""

    op: str
    variant: str
    dtype_name: str
    shape: str
    inputs: str
    transform: str = NO_TRANSFORM

    @property
    def id(self) -> str:
        plain = f"{self.op}/{self.variant}/{self.dtype_name}/{self.shape}/{self.inputs}"
        return plain if self.transform == NO_TRANSFORM else f"{plain}/{self.transform}"

    @property
    def program(self) -> tuple[str, ...]:
        """Cases with the same program share one compilation."""
        return self.op, self.variant, self.dtype_name, self.shape, self.transform

    @property
    def dtype(self) -> DType:
        return DTYPES[self.dtype_name]

    @property
    def dims(self) -> tuple[Dims, ...]:
        return parse_shape(self.shape)
