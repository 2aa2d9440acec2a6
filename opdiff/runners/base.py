"""What all runners share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from opdiff.cases import Array
from opdiff.errors import Poisoned, Unchecked, first_line
from opdiff.judge import Status
from opdiff.runners.device_errors import raise_if_out_of_memory, raise_if_poisoned
from opdiff.runners.missing_kernels import REFUSAL
from opdiff.runners.program import Runnable
from opdiff.settings import RunnerSpec
from opdiff.store import Outcome


class Runner(ABC):
    spec: RunnerSpec
    device: str
    """The kind of chip, as the framework names it."""

    def run(self, program: Runnable, inputs: Sequence[Array]) -> Outcome:
        try:
            return Outcome(Status.RECORDED, self._outputs(program, inputs))
        except Exception as error:
            raise_if_poisoned(error)
            raise_if_out_of_memory(error)
            if not (lacks_kernel := self._lacks_kernel(error)):
                try:
                    self._touch_device()
                except Exception:
                    raise Poisoned(first_line(error)) from error
            return failure(error, lacks_kernel)

    def _touch_device(self) -> None:  # noqa: B027
        """Send a number to the device and back."""

    @abstractmethod
    def provenance(self) -> dict[str, str]:
        """The versions and flags that can change a number."""

    def compile_ahead(self, programs: Sequence[Runnable], threads: int) -> None:  # noqa: B027
        """Only for speed: `run` gives the same bits without it, and reports what does not compile."""

    def stablehlo(self, program: Runnable, target: str) -> str:
        """The case's program for a platform, with its source locations."""
        raise NotImplementedError("this runner has no StableHLO")

    @abstractmethod
    def forget_programs(self) -> None:
        """Free the compiled programs. Later batches have others, and thousands would fill the worker."""

    @abstractmethod
    def _outputs(self, program: Runnable, inputs: Sequence[Array]) -> tuple[Array, ...]: ...

    @abstractmethod
    def _lacks_kernel(self, error: Exception) -> bool: ...


def failure(error: Exception, lacks_kernel: bool) -> Outcome:
    reason = first_line(error, REFUSAL if lacks_kernel else None)
    reason = reason.removeprefix("NotImplementedError: ").removeprefix("Unchecked: ")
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
