"""`opdiff.explain`: what `model=` finds, in the calling process."""

import importlib.metadata
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import pyarrow as pa

from opdiff.cli.compose import compose_points
from opdiff.cli.convert import axes_of, to_settings
from opdiff.engine.models.capture import Capture
from opdiff.engine.models.examination import Asked, capture_examined
from opdiff.engine.models.records import Draft, as_draws
from opdiff.engine.models.stored import StoredEquation
from opdiff.engine.plan.workload import FINDING_TYPES
from opdiff.engine.ports.check import PortCheck, trace_of
from opdiff.engine.ports.verdict import WHOLE_PORT, rows_of_mistakes
from opdiff.errors import Refusal
from opdiff.graph import Program
from opdiff.graph.axes import Axes
from opdiff.graph.frameworks import program_of
from opdiff.graph.source import ModelSource
from opdiff.judge import Blame, Question
from opdiff.judge.stability import instability
from opdiff.report.known_file import conventions
from opdiff.report.ports import CATEGORY
from opdiff.report.review import review
from opdiff.report.rows import result_row
from opdiff.report.schema import Row, to_table
from opdiff.report.tables import findings_table
from opdiff.runners.options import own_options
from opdiff.settings import Settings
from opdiff.store import Site


def explain(
    fn: Callable[..., Any],
    *args: Any,
    baseline: tuple[Any, Sequence[Any]] | None = None,
    grad: bool = False,
    batch_axes: Sequence[int | None] | None = None,
    causal_axes: Sequence[int | None] | None = None,
    bits: bool = False,
) -> pa.Table:
    """The findings on a PyTorch or JAX function and what was not checked, as in `findings.csv`.

    With `baseline`, the `(fn, args)` of a program in either framework, they say where `fn` departs from that.
    With `batch_axes` or `causal_axes`, which have an axis or None for each argument, a row must not see other
    rows, nor a position later ones. With either, `bits` also names the ops that round otherwise.
    With `grad`, its derivative is also held to its own values, as with `transforms=grad`. It writes no files.
    """
    given = {"batch_axes": batch_axes, "causal_axes": causal_axes}
    axes = tuple(Axes(key, one) for key in given if (one := axes_of(key, given[key])) is not None)
    if axes and baseline is not None:
        raise Refusal("batch_axes and causal_axes hold one function to itself, so leave out the baseline.")
    if bits and baseline is None and not axes:
        raise Refusal("bits=True compares two runs. Give it a baseline, batch_axes or causal_axes.")
    if grad and baseline is not None:
        raise Refusal(
            "grad=True checks one function. To compare two gradients, let both programs return them."
        )
    settings = to_settings(compose_points([])[0], [])
    source = ModelSource("", "", os.getcwd())
    with own_options(), jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        if baseline is None:
            rows = _model_rows(program_of(source, fn, args), settings, Asked(grad, axes, bits))
        else:
            rows = _port_rows(source, fn, args, baseline, settings, bits)
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    return findings_table(review("", to_table(rows), conventions(), {"subject": versions}, FINDING_TYPES))


def _site(program: Program) -> Site:
    return Site(program.label, "", "", "")


def _model_rows(program: Program, settings: Settings, asked: Asked) -> list[Row]:
    rows = []

    def judge(draft: Draft) -> None:
        record = draft.record
        equation = StoredEquation(record, Question(settings.tolerance), draft.facts)
        verdict = equation.live_verdict()
        if draft.rerun and equation.live:
            fault = instability(record.inputs, equation.live, as_draws(draft.rerun()), Blame.SUBJECT)
            verdict = verdict.with_faults([fault] if fault else [])
        verdict = equation.with_captured(verdict)
        rows.append(
            {
                **result_row(record.case, record.category, verdict, _site(program), None),
                **equation.cells(verdict),
                "is_live": True,
            }
        )

    capture_examined(Capture(program, settings.tolerance, settings.limits, judge), asked)
    return rows


def _port_rows(
    source: ModelSource, fn: Any, args: tuple[Any, ...], baseline: Any, settings: Settings, bits: bool
) -> list[Row]:
    if not (
        isinstance(baseline, tuple | list) and len(baseline) == 2 and isinstance(baseline[1], tuple | list)
    ):
        raise Refusal("baseline takes (fn, args), where args is a tuple.")
    theirs = program_of(replace(source, title="the original"), baseline[0], tuple(baseline[1]), ())
    original = trace_of(theirs, settings.limits)
    ours = program_of(source, fn, args, original.scalars)
    verdict = PortCheck(settings.limits, settings.tolerance, bits).verdict(ours, original, theirs)
    return rows_of_mistakes(result_row(WHOLE_PORT, CATEGORY, verdict, _site(ours), _site(theirs)))
