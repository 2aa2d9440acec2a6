"""What all runners share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from opdiff.cases import Array
from opdiff.errors import Unchecked, first_line
from opdiff.judge import Status
from opdiff.runners.program import Program
from opdiff.settings import RunnerSpec
from opdiff.store import Outcome

_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED: Out of memory|^OutOfMemoryError")


class Runner(ABC):
    spec: RunnerSpec
    device: str
    """The kind of chip, as the framework names it."""

    def run(self, program: Program, inputs: Sequence[Array]) -> Outcome:
        try:
            return Outcome(Status.RECORDED, self._outputs(program, inputs))
        except Exception as error:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(first_line(error)):
                # A full device says nothing about the op, so the batch is tried again.
                raise MemoryError(first_line(error)) from error
            return failure(error, self._lacks_kernel(error))

    @abstractmethod
    def provenance(self) -> dict[str, str]:
        """The versions and flags that can change a number."""

    def compile_ahead(self, programs: Sequence[Program], threads: int) -> None:  # noqa: B027
        """Only for speed: `run` gives the same bits without it, and reports what does not compile."""

    def stablehlo(self, program: Program, target: str) -> str:
        """The case's program for a platform, with its source locations."""
        raise NotImplementedError("this runner has no StableHLO")

    @abstractmethod
    def forget_programs(self) -> None:
        """Free the compiled programs. Later batches have others, and thousands would fill the worker."""

    @abstractmethod
    def _outputs(self, program: Program, inputs: Sequence[Array]) -> tuple[Array, ...]: ...

    @abstractmethod
    def _lacks_kernel(self, error: Exception) -> bool: ...


def failure(error: Exception, lacks_kernel: bool) -> Outcome:
    reason = first_line(error).removeprefix("NotImplementedError: ").removeprefix("Unchecked: ")
    status = Status.UNSUPPORTED if lacks_kernel else Status.ERROR
    return Outcome(status, reason=reason, is_unchecked=isinstance(error, Unchecked))


def each_draw(
    call: Callable[..., Sequence[Array]], inputs: Sequence[Array], rows: int = 0
) -> tuple[Array, ...]:
    """Call once per draw, so that the program sees the case's own shapes, and stack each output.

    A function under `vmap` takes `rows` draws in each call.
    """
    draws = len(inputs[0]) if inputs else 1
    if rows:
        outputs = [call(*(array[at : at + rows] for array in inputs)) for at in range(0, draws, rows)]
        return tuple(np.concatenate(column) for column in zip(*outputs, strict=True))
    outputs = [call(*(array[draw, ...] for array in inputs)) for draw in range(draws)]
    return tuple(np.stack(column) if draws > 1 else column[0][None] for column in zip(*outputs, strict=True))
