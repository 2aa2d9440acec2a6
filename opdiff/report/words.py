"""A fault in words."""

import math
from typing import Any

import numpy as np

from opdiff.judge import Fault, Summary
from opdiff.judge.fault import Shown, literal
from opdiff.judge.float_pair import FLOAT_PAIR
from opdiff.judge.summation import CUT_OPERANDS, NARROW_ACCUMULATOR, SHORT_ACCUMULATOR
from opdiff.report import mistakes

_APART = "{share:.0%} of {name} differs, {how_far}"
REASONS = {
    "other meaning": "{what}. {remedy}",
    "second run": "in a second run",
    "other batch": "in a batch of {size}, not {rows}",
    "amplifies": "its operands were already rounded, and it turns their relative error of {inherited:.2g} "
    "into {passed_on:.2g}, {factor:.0f} times as much",
    "stops being finite": "where values stop being finite",
    FLOAT_PAIR: "right for a pair of float32",
    NARROW_ACCUMULATOR: "errors of the size that a short accumulator in {dtype} gives",
    "past float pair": "even for a pair of float32",
    "cut": "cut to {cut}, this line alone moves the output {how_far}",
    "fused": f"a plain call of the model against its op-by-op run: {_APART}",
    "fused lines": f"{{count}} equations ({{ops}}) at {{lines}} are worse when compiled together: {_APART}",
    "other bits": "{ours} on {shapes[0]} rounds otherwise than the other side's {theirs} on {shapes[1]}",
    "fused bits": "{who} gives other bits where {count} ops ({ops}) at {lines} are compiled together",
    "plain bits": "{who} gives other bits in a plain call than op by op, and no few ops show that",
    "sees other rows": "it sees other rows{how}: {name} for {part} alone differs {how_far}, in float64",
    "sees later": "it sees later positions{how}: {name} for {part} alone differs {how_far}, in float64",
    "bad input": "in {name}; not finite: {count} of its {size} values, and by them {reached} of the outputs'",
    "bad choice": "in {name}, and it decides the result of {choice}",
    "lost update": "rounding swallows the update of {share:.0%} of the elements, most of all in {name}",
    "swallows": "its last round leaves {share:.0%} of the elements unmoved, which moves {name} {how_far}",
    "piles up": "errors pile up over its rounds, and move {name} {how_far}",
    "rounds off": "what it rounds off moves {name} {how_far}",
    "unexplained": "rounding moves {name} {how_far}, and no single line answers for that",
    "never finite": "the infinities of a mask or a constant fill all of {name}",
    "other choice": "rounding changes {count} of its {size} choices, which moves {name} {how_far}",
    "other integers": "rounding changes {count} of its {size} choices, and with them {norm:.0%} of {name}",
    "rounded table": "its table was rounded while tracing, and one rounding moves {name} {how_far}",
    "loses float64": "even in float64, one rounding of each value before it moves {name} {how_far}",
    "unwritten": "{name} depends on memory that the kernel never wrote",
    "other stream": "the random numbers are others, since {option} has changed",
    "wrong rule": "the derivative by {name}: the rule disagrees with the values {how_far}",
    "wrong rule along": "the derivative in a random direction: it disagrees with the values {how_far}",
    "wrong branch": "the derivative by {name} is that of a branch which holds at this very value alone",
    "false kink": "the derivative by {name} is taken at a kink of this op, but the whole is smooth there",
    "derivative not finite": "the derivative by {name} stops being finite here, where the values are smooth",
    "no derivative": "the derivative by {name} stops being finite here, although the values are finite",
    "runners": f"the two runners' outputs: {_APART}",
    "changed": f"{_APART}; it was {{before:.2g}} from float64, and is {{now:.2g}}",
    "other mathematics": f"{_APART}, in float64 too: it computes something else, or takes another branch",
    "lowered otherwise": "for {target} on {host} with JAX {jax}, against {other_host} with JAX {other_jax}",
    "lowered elsewhere": "for {target} with JAX {jax}, against {other_host} with JAX {other_jax}",
}
_FORMATS = {8: ", as in bfloat16", 11: ", as in TF32"}
_FAILED_STEPS = {"opdiff": "the op's record or opdiff itself"}
# This many digits tell any two values of up to 32 bits apart.
_MOST_OPERANDS = 8
_DIGITS = 9


def value(shown: Shown, short: bool = False) -> str:
    if shown is None or isinstance(shown, tuple):
        return "; ".join(shown or ())
    if short and isinstance(shown, complex):
        imag = value(shown.imag, short)
        return f"{value(shown.real, short)}{'' if imag.startswith('-') else '+'}{imag}j"
    decimals = repr(shown).partition(".")[2].partition("e")[0]
    return f"{shown:.{_DIGITS}g}" if short and len(decimals) >= _DIGITS else literal(shown)


def worst_input(fault: Fault, short: bool = False) -> str:
    elements = ", ".join(value(one, short) for one in fault.inputs)
    # An optimiser's fused op takes all weights at once.
    shown = [
        one
        for at, one in enumerate(fault.operands)
        if at < _MOST_OPERANDS or one.nans[0] or one.infinities[0]
    ]
    more = [f"{count} more"] if (count := len(fault.operands) - len(shown)) else []
    return elements or "; ".join([*(_operand(one, short) for one in shown), *more])


def _operand(operand: Summary, short: bool) -> str:
    if operand.values is not None:
        values = ", ".join(value(one, short) for one in operand.values)
        return f"[{values}]" if operand.shape else values
    parts = [f"{'x'.join(map(str, operand.shape))} values"]
    for name, (count, first) in (("NaN", operand.nans), ("infinite", operand.infinities)):
        if count:
            parts.append(f"one {name} at {first}" if count == 1 else f"{count} {name}")
    return ", ".join(parts)


def circumstances(fault: Fault) -> str:
    """Which output it is in, and how it came about."""
    output = fault.label or (f"output {fault.output}" if fault.outputs > 1 else "")
    errors = "; ".join(f"{_FAILED_STEPS.get(step, step)}: {error}" for step, error in fault.errors.items())
    return ", ".join(filter(None, [output, errors, _reason(fault)]))


def _reason(fault: Fault) -> str:
    if fault.reason in mistakes.SENTENCES:
        return mistakes.sentence(fault.reason, fault.facts)
    if fault.reason in (CUT_OPERANDS, SHORT_ACCUMULATOR):
        return _summation(fault.reason, **fault.facts)
    lists = {key: mistakes.some(one) for key, one in fault.facts.items() if key in ("ops", "lines")}
    far = how_far(fault.facts.get("norm", 0))
    if fault.reason not in REASONS:
        return fault.reason
    return REASONS[fault.reason].format(
        **{**fault.facts, **lists}, how_far=far, how=_along(fault.facts.get("axes", []))
    )


def _along(axes: list[int]) -> str:
    return f" along {'axes' if axes[1:] else 'axis'} {', '.join(map(str, axes))}" if axes else ""


def how_far(norm: float) -> str:
    return f"by {norm:.2g} of its norm" if math.isfinite(norm) else "infinitely far"


def _summation(
    reason: str, bits: int, rounding: str, which: int | None = None, is_measured: bool = True
) -> str:
    if reason == SHORT_ACCUMULATOR:
        return f"a short accumulator, {rounding} to {'' if is_measured else 'about '}{bits} bits"
    operands = "operands" if which is None else f"operand {which}"
    return f"{operands} {rounding} to {bits} bits{_FORMATS.get(bits, '')}"


def detail(fault: Fault) -> str:
    draw = "" if fault.draw is None else f"draw {fault.draw}"
    element = f"element {list(fault.index)}" if fault.index else ""
    return ", ".join(filter(None, [circumstances(fault), draw, element]))


def cell(fault: Fault) -> dict[str, Any]:
    """The fault as the column `faults` and a model's dump hold it."""
    numbers = ("cause", "blame", "elements", "excess", "ulp", "bits_kept", "error")
    return {
        **{name: getattr(fault, name) for name in numbers},
        "worst_input": worst_input(fault),
        **{name: value(getattr(fault, name)) for name in ("subject_value", "baseline_value", "true_value")},
        "detail": detail(fault),
        **{name: getattr(fault, name) for name in ("output", "place", "slack", "batch")},
        "verdict": fault.diagnosis,
    }


def failed_assertion(fault: Fault, shape: tuple[int, ...]) -> str:
    values = f"{value(fault.subject_value)}, should be {value(fault.true_value)}"
    if fault.place is None:
        return f"{fault.cause}: {values}"
    index = list(map(int, np.unravel_index(fault.place, shape)))
    size = f", up to {fault.ulp:.3g} ULP" if fault.ulp else ""
    given = f", input {worst_input(fault)}" if fault.inputs else ""
    count = f"{fault.elements} of {math.prod(shape)} elements"
    return f"{fault.cause}: {count}{size}. Worst at index {index}{given}: {values}"
