"""A comparison as a verdict with a fault for each slip, and that as rows of the results."""

import re
from dataclasses import replace

import numpy as np

from opdiff.cases import DTYPES, Array, Case, Dims, dtype_of, identical, in_pieces, widen
from opdiff.cases.case import shape_label
from opdiff.cases.memory import largest
from opdiff.judge import Blame, Cause, Diagnosis, Fault, Status, Verdict
from opdiff.judge.distance import distance, gaps_between
from opdiff.model.formula import norm_apart, value_at
from opdiff.model.source import source_of, users_frame
from opdiff.port.compare import Comparison
from opdiff.port.matching import Matching
from opdiff.port.outputs import real_outputs
from opdiff.port.pairing import Pair
from opdiff.port.slip import Slip
from opdiff.port.trace import Node, Trace
from opdiff.port.values import TOLERANCE, numbers, scale_of
from opdiff.report.ports import CATEGORY, Agreement
from opdiff.report.rows import case_cells, verdict_cells
from opdiff.report.schema import DISTANCES, Row, faults_of

WHOLE_PORT = Case(CATEGORY, "default", "bool", "scalar", "all")
"""The one case that a pair of programs is planned as."""
_OUTPUTS = replace(WHOLE_PORT, op="output", variant="missing")
_MOST_CASTS = 8
_POSITIONAL = re.compile(r"output\[\d+\]")


def verdict_of(result: Comparison) -> Verdict:
    reals = real_outputs(result.matching.port), real_outputs(result.matching.original)
    pairs = [pair.aligned(*reals) for pair in result.pairs]
    pieces = (
        (widen(left), widen(right), dtype_of(left)) for pair in pairs for left, right in in_pieces(*pair)
    )
    figures: Row = {**distance(list(gaps_between(pieces))), "all_close": not result.slips}
    figures["line_matches"] = _line_matches(result.matching)
    is_exact = all(left.dtype == right.dtype and identical(left, right) for left, right in pairs)
    status = Status.DIFF if result.slips else Status.EXACT if is_exact else Status.CLOSE
    faults = tuple(_fault(result, slip) for slip in result.slips)
    agreement = _agreement(result, pairs)
    return Verdict(status, faults, figures, "\n".join(agreement.lines()), unchecked=agreement.unchecked())


def _line_matches(matching: Matching) -> list[Row]:
    """`Matching.coverage` by source line, with the original's lines that each of the port's matches."""
    lines: dict[tuple[str, str], Row] = {}
    sides: list[tuple[str, Trace, dict[int, list[int]]]] = [
        ("subject", matching.port, matching.twins),
        ("baseline", matching.original, {at: [] for at in matching.covered}),
    ]
    for side, trace, twins in sides:
        for at in sorted(trace.ancestors([one.node for one in trace.outputs])):
            if trace.nodes[at].counts and (source := source_of(trace.nodes[at].stack)):
                empty = {"side": side, "source": source, "matched": 0, "computed": 0, "twins": []}
                line = lines.setdefault((side, source), empty)
                line["computed"] += 1
                line["matched"] += at in twins
                theirs = (source_of(matching.original.nodes[one].stack) for one in twins.get(at, [])[:1])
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
    return Agreement(
        slips=len(result.slips),
        stops_early=any(slip.is_last for slip in result.slips),
        coverage=matching.coverage(),
        arguments=(len(set(given) - set(arguments.our_rest)), len(given)),
        gap=max((norm_apart(*pair) for pair in pairs), default=None),
        errors=rounding.errors if rounding else None,
        has_ties=bool(rounding and rounding.has_ties),
        is_less_accurate=bool(rounding and rounding.is_less_accurate),
        casts=casts,
        rounded=list(dict.fromkeys(_place(port, at) for at in result.rounded)),
        uncompared=(
            _unpaired(port, {pair.ours for pair in result.pairs}, outputs.our_rest),
            _unpaired(original, {pair.theirs for pair in result.pairs}, outputs.their_rest),
        ),
        moved=[one for one in names if one[0] != one[1] and all(map(_POSITIONAL.fullmatch, one))],
        turned=[_turned(result, pair) for pair in outputs.pairs if not pair.layout.is_plain],
        not_finite=sum(int((~np.isfinite(left) & ~np.isfinite(right)).sum()) for left, right in pairs),
    )


def _unpaired(trace: Trace, paired: set[int], rest: list[int]) -> list[str]:
    return [f"{trace.outputs[at].name} {trace.outputs[at].real.shape}" for at in rest if at not in paired]


def _turned(result: Comparison, pair: Pair) -> tuple[str, Dims, Dims]:
    ours, theirs = result.matching.port.outputs[pair.ours], result.matching.original.outputs[pair.theirs]
    return ours.name, ours.real[pair.our_part].shape, theirs.real[pair.their_part].shape


def _place(trace: Trace, at: int) -> str:
    node = trace.nodes[at]
    return node.name if node.name and not node.inputs else trace.source(trace.with_a_line(at))


def _fault(result: Comparison, slip: Slip) -> Fault:
    """Its facts hold the cells of its row too, since a task gives one row for a case."""
    ours = result.matching.port.nodes[slip.ours]
    theirs = None if slip.theirs is None else result.matching.original.nodes[slip.theirs]
    facts = {**slip.facts, "places": slip.places, "others": list(slip.arguments)[1:]}
    facts["cells"] = {
        **case_cells(_case(slip, ours, result.slips.index(slip) + 1)),
        "source": slip.source,
        "stack": " < ".join(ours.stack),
        "equation": result.slips.index(slip) + 1,
        "baseline_source": source_of(theirs.stack) if theirs else "",
        "baseline_stack": " < ".join(theirs.stack) if theirs else "",
        "function": ours.call,
        "module": next((node.name for node in (theirs, ours) if node and node.inputs and node.name), ""),
        "share": slip.share,
    }
    fault = Fault(Cause.VALUE, Blame.NEITHER, reason=slip.reason, facts=facts, diagnosis=Diagnosis.PORT)
    return _at_worst(fault, *slip.values, ours) if slip.values and slip.values[0].size else fault


def _case(slip: Slip, node: Node, number: int) -> Case:
    """Named by its op, its function and its kind, which an edit elsewhere does not move."""
    function = users_frame(node.stack).rpartition(" (")[2]
    op, variant = (
        re.sub(r"\W+", "_", one, flags=re.ASCII).strip("_").lower()
        for one in (node.op, f"{function} {slip.reason}")
    )
    dtype = node.format if node.format in DTYPES else "float32"
    return Case(
        "slice" if op.isdigit() else op, variant, dtype, shape_label([node.value.shape]), f"slip{number}"
    )


def _at_worst(fault: Fault, ours: Array, theirs: Array, node: Node) -> Fault:
    def gaps(left: Array, right: Array) -> Array:
        left, right = numbers(left), numbers(right)
        is_same = (left == right) | (np.isnan(left) & np.isnan(right))
        return np.where(is_same, 0, np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf))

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


def rows_of_slips(row: Row) -> list[Row]:
    """A row for each slip in the place of the comparison's own, and one for what it left unchecked.

    The first keeps its notes.
    """
    rows: list[Row] = []
    for fault in (one for one in faults_of(row) if one.diagnosis is Diagnosis.PORT):
        facts = dict(fault.facts)
        cells = facts.pop("cells")
        verdict = Verdict(Status.DIFF, (replace(fault, facts=facts),), note="" if rows else row["notes"])
        rows.append({**row, **verdict_cells(verdict), **cells, "verdict": Diagnosis.PORT})
    unchecked = {**row, **verdict_cells(Verdict.not_checked(row["unchecked"])), **case_cells(_OUTPUTS)}
    unchecked |= dict.fromkeys(("all_close", "line_matches", *DISTANCES))
    return [*(rows or [{**row, "unchecked": ""}]), *([unchecked] if row["unchecked"] else [])]
