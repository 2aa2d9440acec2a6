"""What differs at a mistake in a port, and what would correct it, in words."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Sentence(NamedTuple):
    """Templates that take a mistake's facts."""

    what: str
    remedy: str = ""
    """It has been tried on the port's values, except for the way out of random numbers."""


_REPLACED = "With the original's {theirs} in its place, what follows agrees"
SENTENCES = {
    "meaning": Sentence("{name}: {what}", "{cure} agrees"),
    "function": Sentence("it computes {ours}, and the original does not", "{theirs} agrees"),
    "setting": Sentence("{call} has {name}={ours!r}, and the original does not", "{name}={theirs!r} agrees"),
    "ddof": Sentence("the variance divides by {ours}, and the original's by {theirs}", "ddof={ddof} agrees"),
    "divisor": Sentence("it divides by {ours}, and the original by {theirs}", "Dividing by {theirs} agrees"),
    "padding": Sentence("it pads by {ours}, and the original otherwise", "padding={theirs} agrees"),
    "flipped kernel": Sentence(
        "its kernel is flipped against the original's", "Reversing the kernel's spatial axes agrees"
    ),
    "turned kernel": Sentence(
        "it reads its kernel's height as the width", "Exchanging the kernel's spatial axes agrees"
    ),
    "counts": Sentence(
        "the original's mean leaves out padded or masked elements",
        "Dividing each sum by its own count, from {least} to {most}, agrees",
    ),
    "epsilon inside": Sentence(
        "the epsilon is inside the square root, and the original's is outside", "sqrt(x) + {epsilon:g} agrees"
    ),
    "epsilon outside": Sentence(
        "the epsilon is outside the square root, and the original's is inside", "sqrt(x + {epsilon:g}) agrees"
    ),
    "epsilon": Sentence(
        "its epsilon is {ours:g}, and the original has another", "An epsilon of {theirs:.12g} agrees"
    ),
    "number": Sentence(
        "it computes with {ours:.9g}, and the original does not", "{theirs:.12g} in its place agrees"
    ),
    "pairs halves": Sentence(
        "it rotates the two halves of the last axis, and the original its neighbours",
        "Pairing x[..., ::2] with x[..., 1::2] agrees",
    ),
    "pairs neighbours": Sentence(
        "it rotates neighbours along the last axis, and the original its two halves",
        "Pairing the first half with the second agrees",
    ),
    "mask": Sentence("it masks {ours} of {size} elements, and the original {theirs}, or in other places"),
    "factor": Sentence("it is off by a constant factor", "Multiplying by {factor:.9g} agrees"),
    "random": Sentence(
        "{draws} random numbers here, as a live dropout does, and the two do not draw the same",
        "Turn it off (eval(), deterministic=True), or pass both the same mask or noise as an argument",
    ),
    "transposed": Sentence(
        "{argument} is the original's {theirs} with its axes in the wrong order", _REPLACED
    ),
    "flipped": Sentence("{argument} is the original's {theirs}, flipped", _REPLACED),
    "shuffled": Sentence("{argument} has the numbers of the original's {theirs} in another order", _REPLACED),
    "swapped": Sentence("{argument} holds the original's {holds}, where that uses {theirs}", _REPLACED),
    "initial": Sentence(
        "{argument} is {value:g} throughout, as if it was never loaded from {theirs}", _REPLACED
    ),
    "other values": Sentence("{argument} has other values than the original's {theirs}", _REPLACED),
    "arguments": Sentence(
        "{count} of its {total} arguments ({our_list}) have other values than the original's ({their_list}), "
        "as when no checkpoint is loaded or each side draws its own inputs"
    ),
    "exchanged": Sentence("it uses {first} and {second} in each other's place", "Exchanging them agrees"),
    "order": Sentence("it has the right numbers in the wrong places, as after a wrong reshape or transpose"),
    "other operand": Sentence("it uses {first}, where the original uses {second}"),
    "other weights": Sentence("it uses {our_list}, where the original uses {their_list}"),
    "other mask": Sentence("its mask is not the original's{until}"),
    "other indices": Sentence("its integers are not the original's{until}"),
    "missing step": Sentence("a step of the original's is missing {between}: {steps}"),
    "extra step": Sentence("the original has no such step{until}"),
    "differs": Sentence("its values are not the original's{until}"),
    "parts": Sentence("its values are the first that are no part of the original's"),
    "other elements": Sentence("it picks other elements than the original does"),
    "named number": Sentence(
        "its {name} is {ours:.9g}, and the original has another", "{name}={theirs:.12g} agrees"
    ),
    "operand order": Sentence("its {op} has its operands in the wrong order", "Exchanging them agrees"),
    "other op": Sentence("its {op} is the wrong operation", "{theirs} in its place agrees"),
    "step too many": Sentence("its {op} is a step that the original does not take", "Leaving it out agrees"),
    "negated": Sentence("its {op} has the wrong sign or sense", "Negating it agrees"),
    "offset": Sentence("a position or a count is off", "Adding {offset} agrees"),
    "slice offset": Sentence(
        "its slice of axis {axis} starts in the wrong place", "Moving it by {offset} agrees"
    ),
    "slice end": Sentence(
        "its slice of axis {axis} starts in the wrong place", "Taking the {end} elements agrees"
    ),
    "element order": Sentence(
        "it has the right numbers in the wrong places", "{How} {along} of its result agrees"
    ),
    "operand arranged": Sentence(
        "it has the numbers of {operand} in the wrong places", "{How} {along} of that agrees"
    ),
    "wrong operand": Sentence(
        "it uses {first}, where the original uses another value", "With {second}, it agrees"
    ),
    "missing factor": Sentence("a factor is missing from {first}", "Multiplying that by {second} agrees"),
    "not normalised": Sentence("its {op} does not sum to 1", "Dividing by the sum over the last axis agrees"),
    "in place": Sentence(
        "its {op} overwrites a value that {reader} still reads", "Computing it out of place agrees"
    ),
    "spare factor": Sentence(
        "its value changes the {op} at {reader}, and the original has no such change",
        "Leaving it out there agrees",
    ),
    "added mask": Sentence(
        "its mask of 0 and 1 is added to the values, and so hides none", "0 and -inf in their place agree"
    ),
    "amsgrad": Sentence(
        "AMSGrad's order: it corrects each second moment for its bias before the maximum, as Optax does",
        "Taking the maximum first and correcting it afterwards, as torch.optim does, agrees",
    ),
    "running variance": Sentence(
        "its running variance divides by {ours}, and the original's by {theirs}. PyTorch's is unbiased",
        "Multiplying the variance by {ours}/{theirs} there agrees",
    ),
    "tie": Sentence(
        "{count} operands of its {op} lie on a kink, where each side takes the slope of its convention",
        "Moving them off the kink agrees",
    ),
    "table": Sentence(
        "{argument}, a table that was built before the run, differs from the one that the original builds",
        _REPLACED,
    ),
    "alias": Sentence("it detaches a tensor with no copy, so {writer} reads what it has overwritten"),
    "inverse": Sentence("it indexes with a permutation where its inverse belongs", "Its argsort agrees"),
    "inclusive sum": Sentence("its cumulative sum includes each element itself", "Subtracting that agrees"),
    "fitted": Sentence(
        "{unknown} has {ours:.6g} where the original's outputs need {theirs:.6g}",
        "With {fitted} there, the outputs agree",
    ),
    "added again": Sentence("it adds {operand} once for each of {count} parts", "Adding it once agrees"),
    "unresolved": Sentence(
        "its values are not the original's, and none of the original's in their place helps"
    ),
    "transposed output": Sentence("{ours} is the transpose of the original's {theirs}"),
    "misnamed output": Sentence("{ours} holds what the original returns as {theirs}"),
    "cut output": Sentence("{ours} has the shape {shapes[0]}, and the original's {theirs} has {shapes[1]}"),
    "less accurate": Sentence(
        "the mathematics agree, but {ours} is far less accurate than the original's {theirs}. "
        "mode=accuracy looks for the line"
    ),
    "narrower": Sentence("the mathematics agree, but {what} in {ours}, and the original in {theirs}"),
}
_ADDITIONS = {
    "others": "The same goes for {}",
    "worked_out": "That number is worked out at {}",
    "calls": "The original has {}",
    "tables": "It indexes {}",
    "lacking": "The port has no copy of the original's {}",
    "strangers": "The original has no copy of its {}",
}
PROBES = {
    "weights": "with other numbers in {names}, which are constant",
    "mask": "with the last position of {names} masked",
    "scaled": "with {names} multiplied by {factor:g}, which reaches the bound {bound:g} at {line}",
}
_MOST_NAMES = 4


def _sentence(reason: str, facts: Mapping[str, Any]) -> Sentence:
    return SENTENCES["named number" if reason == "number" and facts.get("name") else reason]


def sentence(reason: str, facts: Mapping[str, Any]) -> str:
    parts = [_sentence(reason, facts).what.format_map({**_phrases(facts), **facts})]
    parts += [template.format(some(facts[key])) for key, template in _ADDITIONS.items() if facts.get(key)]
    if facts.get("is_guess"):
        parts.append("No change that was tried mends it, so this line is only the likeliest")
    if probe := facts.get("probe"):
        inputs = PROBES[probe["kind"]].format_map({**probe, "names": some(probe["names"])})
        parts.append(f"The given inputs hide it. It shows {inputs}")
    return ". ".join([*parts, *([_apart(**facts["apart"])] if "apart" in facts else [])])


def _apart(axis: int, places: list[int], is_tail: bool) -> str:
    where = f"from index {places[0]} on" if is_tail else f"only at index {some(list(map(str, places)))}"
    return f"The outputs differ {where} along axis {axis}"


def remedy(reason: str, facts: Mapping[str, Any]) -> str:
    text = (
        _sentence(reason, facts).remedy.format_map({**_phrases(facts), **facts})
        if reason in SENTENCES
        else ""
    )
    return (
        f"{text} for the first values that differ, but not for all"
        if text and facts.get("is_partial")
        else text
    )


def some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _unknown(facts: Mapping[str, Any]) -> str:
    if (op := facts.get("op")) in ("literal", "argument"):
        return "it"
    return f"{'an operand' if facts.get('is_operand') else 'the result'} of its {op}"


def _phrases(facts: Mapping[str, Any]) -> dict[str, str]:
    after, before, axes = facts.get("after"), facts.get("next"), facts.get("axes", [])
    return {
        "unknown": _unknown(facts),
        "fitted": "that number" if facts.get("count") == 1 else f"{facts.get('count')} other numbers",
        "How": facts.get("how", "").capitalize(),
        "along": f"{'axes' if axes[1:] else 'axis'} {' and '.join(map(str, axes))}",
        "until": f", up to {facts['last']}" if facts.get("last") else "",
        "between": f"between {after} and {before}" if after and before and after != before else "here",
        "what": f"it holds {facts['name']}" if facts.get("name") else "it computes here",
        **{f"{side}_list": some(facts.get(f"{side}_names", [])) for side in ("our", "their")},
        "draws": "both draw" if facts.get("sides") == "both" else f"the {facts.get('sides')} draws",
    }
