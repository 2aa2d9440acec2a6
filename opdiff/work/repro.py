"""Writing a finding's script, and running it before saying that it reproduces."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdiff.cases.dtypes import Array, dtype_of
from opdiff.judge.oracle import show
from opdiff.judge.verdict import Blame, Cause, Fault
from opdiff.ops.transforms.transformed import rows_per_call
from opdiff.report.known import FAILURES
from opdiff.repro import script
from opdiff.repro.calls import jax_calls, torch_calls
from opdiff.runners.jax_program import configured, options_of
from opdiff.work.bench import Contender
from opdiff.work.trial import Trial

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
        with configured(options_of(self.trial.op, self.trial.case)):
            for text in self._scripts():
                if self._reproduces(text):
                    return text, True
                first = first or text
        return (first, False) if first else None

    @property
    def _blamed(self) -> Contender:
        return self.trial.sides[-1 if self.fault.blame is Blame.BASELINE else 0]

    def _operands(self, who: Contender) -> list[Array]:
        return list(self.inputs) if rows_per_call(who.op) else [one[0, ...] for one in self.inputs]

    def _calls(self, who: Contender, name: str) -> Iterator[list[str]]:
        framework, _, path = who.site.runner.split(":")
        observed = who.op.observe is not None
        # Writing a call may run it, so it is not given the values that kill a process.
        operands = [np.ones_like(one) if self.fault.cause in FAILURES else one for one in self._operands(who)]
        arguments = (who.op, who.case, path, operands, 0 if observed else self.fault.output, name)
        if framework != "tf":
            yield from jax_calls(*arguments) if framework == "jax" else torch_calls(who.runner, *arguments)

    def _scripts(self) -> Iterator[str]:
        trial, fault, who = self.trial, self.fault, self._blamed
        compares = fault.blame in (Blame.NEITHER, Blame.UNKNOWN) and fault.cause not in FAILURES
        live = compares and len(trial.sides) == 2 and not (who.op.observe or rows_per_call(who.op))
        options = {
            key: value
            for key, value in options_of(who.op, who.case).items()
            if value or key != "jax_enable_x64"
        }
        options["jax_default_device"] = who.site.runner.split(":")[1]
        seen_with = f"{self.versions} on {who.site.device} ({who.site.runner})"
        before = [f"faulthandler.dump_traceback_later({self.hang_seconds:g}, exit=True)"] * (
            fault.cause is Cause.TIMEOUT
        )
        for ours in self._calls(who, "result"):
            for theirs in self._calls(trial.sides[1], "theirs") if live else [[]]:
                lines = [*before, *ours, *theirs, *self._check(ours, compares, live)]
                yield script.script(
                    self.claim, seen_with, options if who.site.is_jax else {}, self._operands(who), lines
                )

    def _check(self, call: list[str], compares: bool, live: bool) -> list[str]:
        fault, who = self.fault, self._blamed
        if fault.cause in FAILURES:
            return []
        if fault.cause in (Cause.DTYPE, Cause.SHAPE):
            return script.of_layout(fault, "result", "theirs" * live)
        if fault.cause is Cause.UNSTABLE:
            return script.against_itself(call[-1], len(self.inputs), fault.batch)
        outputs = who.runner.run(who.op, who.case, self.inputs).outputs
        if who.op.observe:
            return script.against_record(fault, outputs[0] if rows_per_call(who.op) else outputs[0][0, ...])
        place = (fault.place or 0) % outputs[fault.output].size
        if compares:
            other = (
                script.element("theirs", place)
                if live
                else script.number(script.parsed(fault.baseline_value))
            )
            return script.against_other(fault, place, other)
        return script.against_truth(fault, dtype_of(outputs[fault.output]), "result", place)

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
            return fault.cause is Cause.ERROR and f"{type(error).__name__}" in fault.detail
        return False

    def _is_the_value(self, got: Any) -> bool:
        seen = self.fault.wrong_value
        if self._blamed.op.observe or self.fault.cause in (Cause.DTYPE, Cause.SHAPE, Cause.UNSTABLE):
            return True
        with suppress(ValueError):
            return show(np.asarray(got)[()]) == seen or got == script.parsed(seen)
        return False
