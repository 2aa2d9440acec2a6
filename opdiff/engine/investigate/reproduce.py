"""Writing a finding's script, and running it before saying that it reproduces."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdiff.cases import Array, dtype_of
from opdiff.engine.investigate.calls import jax_calls, torch_calls
from opdiff.engine.investigate.trial import Trial
from opdiff.engine.kinds.sides import Side
from opdiff.judge import FAILURES, Blame, Cause, Fault, scalar
from opdiff.report import script
from opdiff.runners.program import configured

_FATAL = (Cause.CRASH, Cause.TIMEOUT)
_START_SECONDS = 60.0


@dataclass(frozen=True)
class Repro:
    trial: Trial
    inputs: Sequence[Array]
    fault: Fault
    claim: str
    versions: str
    hang_seconds: float

    @property
    def start_seconds(self) -> float:
        """The script of a crash or a hang starts Python and its framework, which is no kernel's time."""
        return _START_SECONDS if self.fault.cause in _FATAL else 0.0

    def written(self) -> tuple[str, bool] | None:
        """The first script that fails as the finding says, or else the first that could be written."""
        first = None
        if not script.fits_a_script(self.inputs):
            return None
        with configured(self.trial.program.options):
            for text in self._scripts():
                if self._reproduces(text):
                    return text, True
                first = first or text
        return (first, False) if first else None

    @property
    def _blamed(self) -> Side:
        return self.trial.sides[-1 if self.fault.blame is Blame.BASELINE else 0]

    def _operands(self, side: Side) -> list[Array]:
        return list(self.inputs) if side.program.rows_per_call else [one[0, ...] for one in self.inputs]

    def _calls(self, side: Side, name: str) -> Iterator[list[str]]:
        spec, output = side.runner.spec, 0 if side.program.is_observed else self.fault.output
        # Writing a call may run it, so it is not given the values that kill a process.
        operands = [
            np.ones_like(one) if self.fault.cause in FAILURES else one for one in self._operands(side)
        ]
        if spec.framework == "jax":
            yield from jax_calls(side.program, spec.path, operands, output, name)
        elif spec.framework == "torch":
            yield from torch_calls(side.runner, side.program, spec.path, operands, output, name)

    def _scripts(self) -> Iterator[str]:
        trial, fault, side = self.trial, self.fault, self._blamed
        program = side.program
        compares = fault.blame in (Blame.NEITHER, Blame.UNKNOWN) and fault.cause not in FAILURES
        live = compares and len(trial.sides) == 2 and not (program.is_observed or program.rows_per_call)
        options = {key: value for key, value in program.options.items() if value or key != "jax_enable_x64"}
        specs = (one.runner.spec for one in (trial.sides if live else [side]))
        platform = next((one.backend.platform for one in specs if one.framework == "jax"), None)
        options = {**options, "jax_default_device": platform} if platform else {}
        seen_with = f"{self.versions} on {side.site.device} ({side.site.runner})"
        alarm = f"faulthandler.dump_traceback_later({self.hang_seconds:g}, exit=True)"
        before = [alarm] if fault.cause is Cause.TIMEOUT else []
        for ours in self._calls(side, "result"):
            for theirs in self._calls(trial.sides[1], "theirs") if live else [[]]:
                lines = [*before, *ours, *theirs, *self._check(ours, compares, live)]
                yield script.script(self.claim, seen_with, options, self._operands(side), lines)

    def _check(self, call: list[str], compares: bool, live: bool) -> list[str]:
        fault, program = self.fault, self._blamed.program
        if fault.cause in FAILURES:
            return []
        if fault.cause in (Cause.DTYPE, Cause.SHAPE):
            return script.of_layout(fault, "theirs" if live else "")
        if fault.cause is Cause.UNSTABLE:
            return script.against_itself(call[-1], len(self.inputs), fault.batch)
        outputs = self._blamed.run(self.inputs).outputs
        if program.is_observed:
            return script.against_record(fault, outputs[0] if program.rows_per_call else outputs[0][0, ...])
        place = (fault.place or 0) % outputs[fault.output].size
        if compares:
            other = script.element("theirs", place) if live else script.number(fault.baseline_value)
            return script.against_other(fault, place, other)
        return script.against_truth(fault, dtype_of(outputs[fault.output]), place)

    def _reproduces(self, text: str) -> bool:
        fault = self.fault
        if fault.cause in _FATAL:
            ended = subprocess.run(
                [sys.executable, "-"], input=text, text=True, capture_output=True, check=False
            )
            return "Timeout" in ended.stderr if fault.cause is Cause.TIMEOUT else ended.returncode < 0
        # In this process, which holds the device, and has loaded the libraries already.
        variables: dict[str, Any] = {}
        try:
            with configured({"jax_default_device": None}):
                exec(compile(text, "repro.py", "exec"), variables)
        except SystemExit:
            return self._is_the_value(variables["got"])
        except Exception as error:
            return fault.cause is Cause.ERROR and any(
                type(error).__name__ in one for one in fault.errors.values()
            )
        return False

    def _is_the_value(self, got: Any) -> bool:
        if self._blamed.program.is_observed or self.fault.cause in (Cause.DTYPE, Cause.SHAPE, Cause.UNSTABLE):
            return True
        # As text too, since a NaN equals nothing.
        return bool(got == self.fault.wrong_value) or repr(scalar(got)) == repr(self.fault.wrong_value)
