"""Running the case of a finding again, on other inputs or in another form."""

from collections.abc import Sequence
from dataclasses import dataclass

from opdiff.cases import Array
from opdiff.engine.kinds.outcomes import Judge
from opdiff.engine.kinds.sides import Side
from opdiff.judge import Blame, Fault, Status
from opdiff.runners.program import Runnable


@dataclass(frozen=True)
class Trial:
    sides: Sequence[Side]
    """The subject, then the baseline if it is at hand and has a part in the finding."""
    judge: Judge
    fault: Fault

    @property
    def program(self) -> Runnable:
        return self.sides[0].program

    def fault_on(self, inputs: Sequence[Array]) -> Fault | None:
        """The same kind of fault, if these inputs still show it."""
        outcomes = [side.run(inputs) for side in self.sides]
        if any(outcome.status is not Status.RECORDED for outcome in outcomes):
            return None
        try:
            faults = self.judge(inputs, [outcome.outputs for outcome in outcomes]).faults
        except (ValueError, IndexError):
            return None  # The op does not take operands of these shapes.
        blame = self.fault.blame if len(self.sides) == 2 else Blame.SUBJECT
        kind = (self.fault.cause, blame, self.fault.output)
        return next((one for one in faults if (one.cause, one.blame, one.output) == kind), None)
