"""The usual mistakes. A remedy is tried on the port's own values, and only offered if they then agree."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import scipy  # It loads `optimize` only when that is used.

from opdiff.cases import Array, Dims
from opdiff.checks.port.functions import DEFAULT_CALLS, functions_of, meaning_of, worded_for
from opdiff.checks.port.segment import Explanation, Segment
from opdiff.graph import Change, Op, Role, Trace, is_float
from opdiff.graph.values import MASKED, TOLERANCE, agree, is_distinctive, numbers

# The original's value may be a table that was rounded to float32.
_TABLE_TOLERANCE = 1e-6
_MOST_LITERALS = 12
_MOST_DIGITS = 5


def remedy_for(segment: Segment) -> Explanation | None:
    if not is_float(segment.value) or segment.value.dtype.kind == "c":
        return None
    kinds = (
        _function,
        _bessel,
        _padding,
        _kernel,
        _epsilon_place,
        _literal,
        _setting,
        _rotary_pairing,
        _mask,
        _factor,
        _counts,
    )
    return next((remedy for kind in kinds for remedy in kind(segment)), None)


def _function(segment: Segment) -> Iterator[Explanation]:
    """Another activation, another form of one, another axis of a softmax or another way to resize."""
    matching, port = segment.matching, segment.matching.port
    call = port.call_around(segment.end)
    # The two may part inside the library's function, whose result then comes later.
    ours = {at: port.nodes[at].value for at in call} | dict(port.rerun({segment.end: segment.value}, call))
    wanted = ours | dict(port.rerun({segment.end: segment.wanted}, call))
    operands = {one for at in call for one in port.nodes[at].inputs if one not in call}
    operands |= {at for at in segment.ours if at in matching.matches}
    latest = [port.nodes[at].value for at in sorted(operands, reverse=True)[:4]]
    for x, end in product(filter(is_distinctive, latest), dict.fromkeys([call[-1], segment.end])):
        called = port.nodes[end].place.call
        results = dict(functions_of(numbers(x), ours[end].shape, called))
        has, needs = _name_of(ours[end], results), _name_of(wanted[end], results)
        if (
            needs
            and has != needs
            and agree(results[needs], wanted[end])
            and (has or called.startswith("jax."))
        ):
            yield Explanation(
                segment.end, *_advice(called, *(worded_for(port.framework, one) for one in (has, needs)))
            )


def _advice(called: str, has: str, needs: str) -> tuple[str, dict[str, Any]]:
    if has == DEFAULT_CALLS.get(called) and (meaning := meaning_of(called, needs)):
        return "meaning", meaning
    return "function", {"ours": has or called, "theirs": needs}


def _name_of(value: Array, results: dict[str, Array]) -> str:
    return next((name for name, one in results.items() if agree(one, value, tolerance=_TABLE_TOLERANCE)), "")


def _bessel(segment: Segment) -> Iterator[Explanation]:
    """A sum of N terms divided by N on one side, and by N - 1 on the other."""
    port = segment.matching.port
    for at, node in segment.unmatched.items():
        divisor = port.nodes[node.inputs[-1]].value if node.op.name == "div" else np.empty(0)
        if not (divisor.size and np.ptp(divisor) == 0 and divisor.flat[0] % 1 == 0):
            continue
        count = int(divisor.flat[0])
        for other in (count - 1, count + 1):
            if segment.agrees_with({at: partial(_divided, other)}):
                facts = {"ours": count, "theirs": other, "ddof": int(other < count)}
                if meaning := meaning_of(node.place.call, f"ddof={facts['ddof']}"):
                    yield Explanation(at, "meaning", meaning)
                yield Explanation(
                    at, "ddof" if node.place.call.endswith((".var", ".std")) else "divisor", facts
                )


def _divided(count: int, total: Array, _: Array) -> Array:
    return total / count


def other_paddings(port: Trace, at: int) -> Iterator[tuple[dict[str, Any], Array]]:
    """The result of a convolution or a pooling with each other way to pad its spatial axes alike."""
    op = port.nodes[at].op
    if "padding" not in op.params or "window_strides" not in op.params:
        return
    params, padding = op.params, tuple(map(tuple, op.params["padding"]))
    window = params.get("window_dimensions") or [
        port.operands(at)[1].shape[axis] for axis in _kernel_axes(op)
    ]
    spatial = [axis for axis, length in enumerate(window) if length > 1]
    span = (max(window) - 1) * max(params.get("rhs_dilation") or params.get("window_dilation") or [1])
    halves = {span // 2, (span + 1) // 2, span, (span + 1) // 2 - 1, 0}
    for pads in sorted(product(halves - {-1}, repeat=2), key=lambda pads: pads[0] != pads[1]):
        other = tuple(pads if axis in spatial else one for axis, one in enumerate(padding))
        if other != padding:
            facts = {"ours": str([padding[axis] for axis in spatial]), "theirs": str([pads] * len(spatial))}
            yield facts, op.with_params(padding=other).widest(port.operands(at))[0]


def _kernel_axes(convolution: Op) -> Dims:
    """The spatial axes of its second operand."""
    return tuple(convolution.catalogue_params["dimension_numbers"][1][2:])


def _padding(segment: Segment) -> Iterator[Explanation]:
    port = segment.matching.port
    for at, node in segment.unmatched.items():
        for facts, value in other_paddings(port, at):
            if value.shape == node.value.shape and segment.agrees_with({at: value}):
                yield Explanation(at, "padding", facts)


def _kernel(segment: Segment) -> Iterator[Explanation]:
    """A convolution whose kernel is flipped, or has its height and width exchanged."""
    port = segment.matching.port
    for at, node in segment.unmatched.items():
        if node.op.name == "conv_general_dilated" and "dimension_numbers" in node.op.catalogue_params:
            x, kernel, *bias = port.operands(at)
            axes = _kernel_axes(node.op)
            forms = {
                "flipped kernel": np.flip(kernel, axes),
                "turned kernel": kernel.swapaxes(axes[0], axes[-1]),
            }
            for reason, form in forms.items():
                if form.shape == kernel.shape and segment.agrees_with(
                    {at: port.nodes[at].wide(x, form, *bias)}
                ):
                    yield Explanation(at, reason, {})


def _epsilon_place(segment: Segment) -> Iterator[Explanation]:
    """Inside a square root or outside it."""
    nodes = segment.matching.port.nodes
    for at, node in segment.unmatched.items():
        if (
            node.op.name != "add"
            or not is_float(node.value)
            or not (small := [one for one in node.inputs if nodes[one].value.size == 1])
        ):
            continue
        epsilon, other = nodes[small[-1]].value, nodes[node.inputs[node.inputs.index(small[-1]) - 1]]
        facts = {"epsilon": float(epsilon.flat[0])}
        if other.op.name == "sqrt":
            if segment.agrees_with({at: np.sqrt(other.value**2 + epsilon)}):
                yield Explanation(at, "epsilon outside", facts)
        elif segment.agrees_with({at: (np.sqrt(numbers(other.value)) + epsilon) ** 2}):
            yield Explanation(at, "epsilon inside", facts)


def _literal(segment: Segment) -> Iterator[Explanation]:
    """One number, such as an epsilon, a scale or a rotary base. The shortest that fits comes first."""
    port, fits = segment.matching.port, []
    literals = [
        at
        for at, node in segment.unmatched.items()
        if not node.inputs and node.value.size == 1 and is_float(node.value)
    ]
    for at in literals[-_MOST_LITERALS:]:
        like = port.nodes[at].value
        if fit := _fitted(segment, float(like.flat[0]), at, partial(np.full, like.shape)):
            fits.append((fit[0], -at, fit[1]))
    for _, at, value in sorted(fits):
        old, reader = float(port.nodes[-at].value.flat[0]), -at
        while port.nodes[reader].role is not Role.COMPUTE and reader != segment.end:
            reader = next(one for one in port.consumers[reader] if one in segment.ours)
        is_epsilon = port.nodes[reader].op.name in ("add", "max") and max(abs(old), abs(value)) <= 1e-2
        # A ReLU whose threshold must lie below all values is a step too many.
        if is_epsilon or port.nodes[reader].op.name not in ("max", "min"):
            yield Explanation(reader, "epsilon" if is_epsilon else "number", {"ours": old, "theirs": value})


def _setting(segment: Segment) -> Iterator[Explanation]:
    """One argument of one op, such as a fused norm's epsilon or a reduction's axis."""
    port = segment.matching.port

    def result(at: int, name: str, value: Any) -> Array:
        node = port.nodes[at]
        changed = node.op.with_params(**{name: value}).widest(port.operands(at))[node.result]
        return changed if changed.shape == node.value.shape else node.value

    settings = [(at, *one) for at, node in segment.unmatched.items() for one in node.op.settings.items()]
    for at, name, (ours, *others) in settings[: -_MOST_LITERALS - 1 : -1]:
        change = partial(result, at, name)
        fit = None if others else _fitted(segment, float(ours), at, change)
        for theirs in [fit[1]] if fit else (one for one in others if segment.agrees_with({at: change(one)})):
            call = port.nodes[at].place.call.partition("(")[0]
            yield Explanation(at, "setting", {"call": call, "name": name, "ours": ours, "theirs": theirs})


def _fitted(
    segment: Segment, start: float, at: int, value_for: Callable[[float], Array]
) -> tuple[int, float] | None:
    """The number that makes the segment agree, with its count of digits. `value_for` gives a node's value."""
    wanted = numbers(segment.wanted)
    gaps = np.nan_to_num(np.abs(segment.value - wanted), posinf=0) * (wanted > MASKED)
    place = gaps.argmax()

    def changes(value: float) -> dict[int, Change]:
        return {at: value_for(float(value))}

    def miss(value: float) -> float:
        return float(segment.with_changes(changes(value)).flat[place] - wanted.flat[place])

    # A base or a scale may be off by orders of magnitude, where only a search by its logarithm converges.
    roots = [root_of(miss, start), np.exp(root_of(lambda power: miss(np.exp(power)), np.log(start)))]
    # What is as near as a rounded table already would take any number for a remedy.
    is_far = not agree(segment.value, wanted, tolerance=1e3 * _TABLE_TOLERANCE)
    for tolerance, root in product((TOLERANCE, _TABLE_TOLERANCE)[: 1 + is_far], filter(np.isfinite, roots)):
        if segment.agrees_with(changes(root), tolerance):
            written = sorted(segment.matching.original.scalars, key=lambda one: abs(one - root))[:1]
            forms = [
                *((0, one) for one in written),
                (0, 0.0),
                *((n, float(f"{root:.{n}g}")) for n in range(1, 18)),
            ]
            fit = next(one for one in forms if segment.agrees_with(changes(one[1]), tolerance))
            # Some number fits any one value, so there it has to be a short one.
            return fit if wanted.size > 2 or fit[0] <= _MOST_DIGITS else None
    return None


def root_of(function: Callable[[float], float], start: float, steps: int = 30) -> float:
    """It gives NaN, or a point that is no root, where the search fails."""
    if not np.isfinite(start):
        return np.nan
    with warnings.catch_warnings(action="ignore"):
        return float(
            scipy.optimize.newton(
                function, start, x1=start * 1.25 or 1e-3, tol=1e-300, maxiter=steps, disp=False
            )
        )


def shortest(number: float) -> float:
    return float(f"{number:.{_MOST_DIGITS + 1}g}")


def _rotary_pairing(segment: Segment) -> Iterator[Explanation]:
    """Neighbours along the last axis on one side, and its two halves on the other."""
    port, by_width = segment.matching.port, defaultdict(list)
    for at in (at for at in segment.ours[:-1] if not segment.matching.depth[at]):
        shape = port.nodes[at].value.shape
        if shape and shape[-1] % 2 == 0 and any(_is_cut(port, later) for later in port.consumers[at]):
            by_width[shape[-1]].append(at)
    # A query and a key may both be rotated before anything can be compared.
    for width, places in by_width.items():
        halves_first = np.arange(width).reshape(-1, 2).T.ravel()
        for reason, order in (("pairs halves", halves_first), ("pairs neighbours", np.argsort(halves_first))):
            rotated = segment.with_changes({at: port.nodes[at].value[..., order] for at in places})
            forms = [rotated, *([rotated[..., np.argsort(order)]] if rotated.shape[-1:] == (width,) else [])]
            if any(agree(form, segment.wanted, tolerance=_TABLE_TOLERANCE) for form in forms):
                yield Explanation(
                    next(at for at in port.consumers[places[0]] if _is_cut(port, at)), reason, {}
                )


def _is_cut(port: Trace, at: int) -> bool:
    return port.nodes[at].op.name in ("slice", "split", "gather", "reshape")


def _mask(segment: Segment) -> Iterator[Explanation]:
    ours, theirs = segment.value <= MASKED, segment.wanted <= MASKED
    either = ours | theirs
    if (ours != theirs).any() and agree(
        np.where(either, 0, segment.value), np.where(either, 0, segment.wanted)
    ):
        facts = {"ours": int(ours.sum()), "theirs": int(theirs.sum()), "size": ours.size}
        yield Explanation(segment.end, "mask", facts)


def _factor(segment: Segment) -> Iterator[Explanation]:
    if (factor := segment.factor()) is not None:
        yield Explanation(segment.end, "factor", {"factor": factor})


def _counts(segment: Segment) -> Iterator[Explanation]:
    """A mean that divides by one count, where the original leaves out padding or masked elements."""
    port = segment.matching.port
    node = port.nodes[segment.end]
    if node.op.name == "div" and segment.value.size > 2:
        total, count = port.operands(segment.end)
        wanted = np.rint(np.nan_to_num(total / segment.wanted, nan=1.0))
        if not (count % 1).any() and wanted.min() >= 1 and agree(total / wanted, segment.wanted):
            yield Explanation(segment.end, "counts", {"least": int(wanted.min()), "most": int(wanted.max())})
