"""Every float32 bit pattern, in ranges that run as cases of their own."""

from collections.abc import Iterator
from dataclasses import dataclass

from opdiff.cases.case import Case

RANGES = 256
RANGE_PATTERNS = 2**32 // RANGES
BINADE_PATTERNS = 2**23
# Blocks that fit the CPU's caches, and blocks that keep a GPU busy. Neither spans two binades.
HOST_BLOCK, DEVICE_BLOCK = 2**17, BINADE_PATTERNS


@dataclass(frozen=True, slots=True)
class Range(Case):
    """The patterns whose top byte is `part`. The shape is that of one call."""

    part: int = 0

    @property
    def whole(self) -> Case:
        return Case(self.op, self.variant, self.dtype_name, self.shape, self.inputs, self.transform)

    @property
    def id(self) -> str:
        return f"{self.whole.id}@{self.part:02x}"

    @property
    def program(self) -> tuple[str, ...]:
        """Each range counts as a program, so that those of one op spread over all workers."""
        return *self.whole.program, str(self.part)

    @property
    def block(self) -> int:
        return int(self.shape)

    def block_starts(self) -> range:
        return range(self.part * RANGE_PATTERNS, (self.part + 1) * RANGE_PATTERNS, self.block)


def ranges_of(op: str, variant: str, block: int) -> Iterator[Range]:
    return (Range(op, variant, "float32", str(block), "exhaustive", part=part) for part in range(RANGES))
