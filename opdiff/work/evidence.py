"""The programs behind a finding, as the subject's own device compiled them."""

from contextlib import suppress
from functools import partial

from opdiff.cases.case import Case
from opdiff.cases.ranges import Range
from opdiff.ops.record import Op
from opdiff.runners.jax_runner import JaxRunner
from opdiff.store.record import Record
from opdiff.work.bench import Bench


def programs_of(bench: Bench, op: Op, case: Case, stored: Record | None) -> dict[str, str]:
    """By file name. A program that cannot be lowered or compiled has its error in the finding already."""
    runner, files = bench.worker.runners[0], {}
    assert isinstance(runner, JaxRunner)
    inputs = bench.inputs(op, _sample_of(case), stored)
    for name, optimised in (("stablehlo.mlir", False), ("optimised.hlo", True)):
        with suppress(Exception):
            text = bench.guarded(case, name, partial(runner.program_text, op, case, inputs, optimised))
            if isinstance(text, str):
                files[name] = text
    return files


def _sample_of(case: Case) -> Case:
    """A range has no inputs of its own, and its program takes any."""
    return (
        Case(case.op, case.variant, case.dtype_name, case.shape, "normal")
        if isinstance(case, Range)
        else case
    )
