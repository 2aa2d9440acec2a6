"""A comparison as a verdict with a fault for each mistake, and that as rows of the results."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdiff.cases import DTYPES, Array, Case, Dims, identical, in_pieces
from opdiff.cases.case import shape_label
from opdiff.cases.memory import largest
from opdiff.checks.port.compare import Comparison
from opdiff.checks.port.mistake import Mistake
from opdiff.checks.result import CheckResult
from opdiff.graph import Maker, Place, Role, Trace, TracedNode, users_frame
from opdiff.graph.alignment.matching import Matching
from opdiff.graph.alignment.pairing import Pair
from opdiff.graph.values import TOLERANCE, scale_of
from opdiff.judge import Blame, Cause, Diagnosis, Fault, Status, Verdict
from opdiff.judge.apart import distance_figures, gaps, norm_apart, value_at
from opdiff.report.ports import CATEGORY, Agreement
from opdiff.report.rows import case_cells, verdict_cells
from opdiff.report.schema import DISTANCES, Row, faults_of

WHOLE_PORT = Case(CATEGORY, "default", "bool", "scalar", "all")
"""The one case that a pair of programs is planned as."""
_OUTPUTS = replace(WHOLE_PORT, op="output", variant="missing")
_MOST_CASTS = 8
_POSITIONAL = re.compile(r"output\[\d+\]")


def verdict_of(result: Comparison, others: Sequence[CheckResult] = (), notes: Sequence[str] = ()) -> Verdict:
    """`others` are the results of the checks that follow a comparison."""
    reals = result.matching.port.returned, result.matching.original.returned
    pairs = [pair.aligned(*reals) for pair in result.pairs]
    faults = [_fault(result, mistake) for mistake in result.mistakes]
    faults += [_fault_of_check(one, at) for at, one in enumerate(others, len(faults) + 1) if one.fault]
    figures: Row = {**distance_figures(pairs), "all_close": not faults}
    figures["line_matches"] = _line_matches(result.matching)
    is_exact = all(identical(*pair) for pair in pairs)
    status = Status.DIFF if faults else Status.EXACT if is_exact else Status.CLOSE
    agreement = replace(_agreement(result, pairs), verdicts=[one.diagnosis for one in faults])
    unchecked = [agreement.unchecked(), *(one.note for one in others if one.is_unchecked)]
    lines = [*(f"Note: {one}." for one in dict.fromkeys(notes)), *agreement.lines()]
    return Verdict(
        status, tuple(faults), figures, "\n".join(lines), unchecked="; ".join(filter(None, unchecked))
    )


def _line_matches(matching: Matching) -> list[Row]:
    """`Matching.coverage` by source line, with the original's lines that each of the port's matches."""
    lines: dict[tuple[str, str], Row] = {}
    sides: list[tuple[str, Trace, dict[int, list[int]]]] = [
        ("subject", matching.port, matching.matches),
        ("baseline", matching.original, {at: [] for at in matching.covered}),
    ]
    for side, trace, matches in sides:
        for at in sorted(trace.ancestors(trace.ends)):
            if trace.nodes[at].counts and (source := trace.nodes[at].place.line):
                empty = {"side": side, "source": source, "matched": 0, "computed": 0, "twins": []}
                line = lines.setdefault((side, source), empty)
                line["computed"] += 1
                line["matched"] += at in matches
                theirs = (matching.original.nodes[one].place.line for one in matches.get(at, [])[:1])
                line["twins"] += [one for one in theirs if one and one not in line["twins"]]
    return list(lines.values())


def _agreement(result: Comparison, pairs: list[tuple[Array, Array]]) -> Agreement:
    matching, outputs, rounding = result.matching, result.outputs, result.rounding
    port, original, arguments = matching.port, matching.original, matching.arguments
    casts = [
        (_place(port, cast.ours), cast.formats[0], _place(original, cast.theirs), cast.formats[1])
        for cast in (rounding.casts[:_MOST_CASTS] if rounding else ())
    ]
    given = [at for at in arguments.ours if port.nodes[at].value.size > 1]
    names = [(port.outputs[pair.ours].name, original.outputs[pair.theirs].name) for pair in outputs.pairs]
    is_probed = any("probe" in one.facts for one in result.mistakes)
    return Agreement(
        mistakes=len(result.mistakes),
        stops_early=any(mistake.is_last for mistake in result.mistakes),
        is_patched=result.is_patched,
        coverage=matching.coverage(),
        arguments=(len(set(given) - set(arguments.our_rest)), len(given)),
        gap=max((norm_apart(*pair) for pair in pairs), default=None),
        errors=rounding.errors if rounding and not is_probed else None,
        has_ties=bool(rounding and rounding.has_ties),
        is_less_accurate=bool(rounding and rounding.is_less_accurate),
        casts=casts,
        rounded=list(
            dict.fromkeys([*(_place(port, at) for at in result.rounded), *_opaque_lines(port, original)])
        ),
        uncompared=(
            _unpaired(port, {pair.ours for pair in result.pairs}, outputs.our_rest),
            _unpaired(original, {pair.theirs for pair in result.pairs}, outputs.their_rest),
        ),
        moved=[one for one in names if one[0] != one[1] and all(map(_POSITIONAL.fullmatch, one))],
        turned=[_turned(result, pair) for pair in outputs.pairs if not pair.layout.is_plain],
        unprobed=result.unprobed,
        not_finite=sum(int((~np.isfinite(left) & ~np.isfinite(right)).sum()) for left, right in pairs),
    )


def _opaque_lines(*traces: Trace) -> Iterator[str]:
    """The lines of the steps that have no form in float64, and of the literals whose value is a guess."""
    for trace in traces:
        nodes = (trace.nodes[at] for at in trace.ancestors(trace.ends))
        yield from (
            node.place.line or "an output"
            for node in nodes
            if node.roundoff and (node.inputs or _is_guess(node))
        )


def _is_guess(node: TracedNode) -> bool:
    return node.role is Role.LITERAL and bool((DTYPES[node.dtype].round(node.value) != node.value).any())


def _unpaired(trace: Trace, paired: set[int], rest: list[int]) -> list[str]:
    return [f"{trace.outputs[at].name} {trace.returned[at].shape}" for at in rest if at not in paired]


def _turned(result: Comparison, pair: Pair) -> tuple[str, Dims, Dims]:
    port, original = result.matching.port, result.matching.original
    shapes = (
        port.returned[pair.ours][pair.our_part].shape,
        original.returned[pair.theirs][pair.their_part].shape,
    )
    return port.outputs[pair.ours].name, *shapes


def _place(trace: Trace, at: int) -> str:
    node = trace.nodes[at]
    return node.name if node.name and not node.inputs else trace.source(trace.with_a_line(at))


def _fault(result: Comparison, mistake: Mistake) -> Fault:
    """Its facts hold the cells of its row too, since a task gives one row for a case."""
    ours = result.matching.port.nodes[mistake.ours]
    theirs = None if mistake.theirs is None else result.matching.original.nodes[mistake.theirs]
    facts = {**mistake.facts, "places": mistake.places, "others": list(mistake.arguments)[1:]}
    number = result.mistakes.index(mistake) + 1
    places = ours.place, theirs.place if theirs else Place()
    case = _case(Maker(ours.op.name, number, ours.place, ours.format, ours.value.shape), mistake.reason)
    facts["cells"] = _cells(case, number, *places, mistake.share) | {"source": mistake.source}
    if theirs and theirs.place.module and result.matching.port.framework == "jax":
        facts["cells"]["module"] = theirs.place.module  # A path says more than a scope.
    fault = Fault(Cause.VALUE, Blame.NEITHER, reason=mistake.reason, facts=facts, diagnosis=Diagnosis.PORT)
    return _at_worst(fault, *mistake.values, ours) if mistake.values and mistake.values[0].size else fault


def _fault_of_check(result: CheckResult, number: int) -> Fault:
    assert result.fault is not None
    case = _case(replace(result.maker, number=number), result.variant)
    cells = _cells(case, number, result.maker.place, result.other or Place(), result.share)
    return replace(result.fault, facts={"places": 1, **result.fault.facts, "cells": cells})


def _cells(case: Case, number: int, ours: Place, theirs: Place, share: float | None) -> Row:
    return {
        **case_cells(case),
        "source": ours.line,
        "stack": " < ".join(ours.stack),
        "equation": number,
        "baseline_source": theirs.line,
        "baseline_stack": " < ".join(theirs.stack),
        "function": ours.call.partition("(")[0],
        "module": ours.module or theirs.module,
        "share": share,
    }


def _case(maker: Maker, kind: str) -> Case:
    """It is named by its op, its function and its kind, which an edit elsewhere does not move."""
    function = users_frame(maker.place.stack).rpartition(" (")[2]
    op, variant = (
        re.sub(r"\W+", "_", one, flags=re.ASCII).strip("_").lower()
        for one in (maker.op, f"{function} {kind}")
    )
    dtype = maker.dtype if maker.dtype in DTYPES else "float32"
    return Case(
        "slice" if op.isdigit() else op, variant, dtype, shape_label([maker.shape]), f"slip{maker.number}"
    )


def _at_worst(fault: Fault, ours: Array, theirs: Array, node: TracedNode) -> Fault:
    size, place = largest(gaps, ours, theirs)
    scale, dtype = scale_of(theirs), DTYPES.get(node.format, DTYPES["float32"])
    count = sum(np.count_nonzero(gaps(*pieces) > TOLERANCE * scale) for pieces in in_pieces(ours, theirs))
    # In ULP of the array's typical size, which gives `accept=` a bound.
    ulp = float(size / dtype.spacing(np.array([scale]))[0]) if dtype.is_inexact else None
    return replace(
        fault,
        elements=int(count),
        ulp=ulp if ulp is not None and np.isfinite(ulp) else None,
        subject_value=value_at(ours, place),
        baseline_value=value_at(theirs, place),
        index=tuple(map(int, place)),
    )


def rows_of_mistakes(row: Row) -> list[Row]:
    """A row for each mistake in the place of the comparison's own, and one for what it left unchecked.

    The first keeps its notes.
    """
    rows: list[Row] = []
    for fault in (one for one in faults_of(row) if "cells" in one.facts):
        facts = dict(fault.facts)
        cells = facts.pop("cells")
        verdict = Verdict(Status.DIFF, (replace(fault, facts=facts),), note="" if rows else row["notes"])
        rows.append({**row, **verdict_cells(verdict), **cells, "verdict": fault.diagnosis})
    unchecked = {**row, **verdict_cells(Verdict.not_checked(row["unchecked"])), **case_cells(_OUTPUTS)}
    unchecked |= dict.fromkeys(("all_close", "line_matches", *DISTANCES))
    return [*(rows or [{**row, "unchecked": ""}]), *([unchecked] if row["unchecked"] else [])]
