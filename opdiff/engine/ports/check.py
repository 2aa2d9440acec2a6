"""From two programs to a verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdiff.checks.bits import other_bits
from opdiff.checks.fusion import Fusion, fusion_of
from opdiff.checks.port.compare import Comparison, compare
from opdiff.checks.result import WHOLE, CheckResult
from opdiff.checks.run import Run
from opdiff.engine.ports.verdict import verdict_of
from opdiff.graph import Program, Trace
from opdiff.graph.alignment.arguments import pair_arguments
from opdiff.graph.alignment.names import drop_lone_effects
from opdiff.graph.alignment.outputs import likeliest_pairs, noise_of, pair_outputs
from opdiff.graph.alignment.steering import steered_trace
from opdiff.judge import Verdict
from opdiff.settings import Limits, Tolerance


def trace_of(program: Program, limits: Limits, **options: Any) -> Trace:
    with program.source.blamed("cannot be run"), np.errstate(all="ignore"):
        return steered_trace(program, limits, **options)


@dataclass(frozen=True)
class PortCheck:
    limits: Limits
    tolerance: Tolerance
    wants_bits: bool = False
    chip: str | None = None
    """The one to preview, if any."""
    script_of: Callable[[Program, Fusion], dict[str, object]] = lambda *_: {}

    def verdict(self, program: Program, original: Trace, theirs: Program | None) -> Verdict:
        """`theirs` is what the original was traced from, unless it comes from a dump."""
        with np.errstate(all="ignore"):
            result = compare(trace_of(program, self.limits, chip=self.chip, beside=original), original)
            others = self._fusion(program, result)
            if self.wants_bits and not (result.mistakes or others or self.chip):
                others = self._bits(program, theirs)
            return verdict_of(result, others, [*program.notes, *(theirs.notes if theirs else ())])

    def _fusion(self, program: Program, result: Comparison) -> list[CheckResult]:
        """A port that is less accurate for no reason in its own code may be so by its compiler."""
        vague = [one for one in result.mistakes if one.reason == "less accurate"]
        is_suspect = vague or (result.rounding and result.rounding.is_less_accurate and not result.mistakes)
        if not (is_suspect and program.is_compiled and not self.chip):
            return []
        if not (fusion := fusion_of(Run.of(program.graph()), program.outputs(), self.tolerance)):
            return []
        result.mistakes = [one for one in result.mistakes if one not in vague]
        fault = replace(fusion.fault, facts={**fusion.fault.facts, **self.script_of(program, fusion)})
        maker = replace(WHOLE, place=fusion.place, dtype=fusion.dtype or WHOLE.dtype)
        return [CheckResult("fusion", maker, fault, fusion.share)]

    def _bits(self, program: Program, theirs: Program | None) -> list[CheckResult]:
        if theirs is None:
            why = "a dump holds the original's values in float64, so its ops' bits cannot be compared"
            return [CheckResult.not_checked("bits", WHOLE, why)]
        graphs = program.graph(), theirs.graph()
        port, original = (Trace.of(one, self.limits, opens_ops=False) for one in graphs)
        drop_lone_effects(port, original)
        outputs = pair_outputs(
            port, original, pair_arguments(port, original), (noise_of(port), noise_of(original))
        )
        pairs = [*outputs.pairs, *likeliest_pairs(port.wide_outputs, original.wide_outputs, outputs)]
        return other_bits(port, original, pairs, graphs)
