"""The usual slips. Each cure is tried on the port's own values, and only offered if the two then agree."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product, takewhile
from typing import Any

import numpy as np

from opdiff.cases import Array
from opdiff.port import float64
from opdiff.port.functions import DEFAULT_CALLS, functions_of, meaning_of
from opdiff.port.jax_trace import JaxTrace
from opdiff.port.stretch import Explanation, Stretch, constant
from opdiff.port.trace import Role
from opdiff.port.values import MASKED, TOLERANCE, agree, is_float, is_telling, numbers

# The original's value may be a table that was rounded to float32.
_TABLE_TOLERANCE = 1e-6
_MOST_LITERALS = 12
_MOST_DIGITS = 5


def cure_of(stretch: Stretch) -> Explanation | None:
    if not is_float(stretch.value) or stretch.value.dtype.kind == "c":
        return None
    kinds = (
        _function,
        _bessel,
        _padding,
        _kernel,
        _epsilon_place,
        _literal,
        _rotary_pairing,
        _mask,
        _factor,
        _counts,
    )
    return next((cure for kind in kinds for cure in kind(stretch)), None)


def _call_around(port: JaxTrace, at: int) -> list[int]:
    """The nodes next to one that come from the same call of the same library function."""
    node = port.nodes[at]

    def is_same(other: int) -> bool:
        return (
            bool(node.call) and port.nodes[other].call == node.call and port.nodes[other].stack == node.stack
        )

    before = takewhile(is_same, range(at - 1, -1, -1))
    after = takewhile(is_same, range(at + 1, len(port.nodes)))
    return sorted([*before, at, *after])


def _function(stretch: Stretch) -> Iterator[Explanation]:
    """Another activation, another form of one, another axis of a softmax or another way to resize."""
    matching, port = stretch.matching, stretch.matching.port
    call = _call_around(port, stretch.end)
    # The two may part inside the library's function, whose result then comes later.
    ours, wanted = (_rest_of_call(port, call, stretch.end, one) for one in (stretch.value, stretch.wanted))
    operands = {one for at in call for one in port.nodes[at].inputs if one not in call}
    operands |= {at for at in stretch.ours if at in matching.twins}
    latest = [port.nodes[at].value for at in sorted(operands, reverse=True)[:4]]
    for x, end in product(filter(is_telling, latest), dict.fromkeys([call[-1], stretch.end])):
        called = port.nodes[end].call
        results = dict(functions_of(numbers(x), ours[end].shape, called))
        has, needs = _name_of(ours[end], results), _name_of(wanted[end], results)
        if needs and has != needs and agree(results[needs], wanted[end]) and (has or called):
            yield Explanation(stretch.end, *_advice(called, has, needs))


def _advice(called: str, has: str, needs: str) -> tuple[str, dict[str, Any]]:
    if has == DEFAULT_CALLS.get(called) and (meaning := meaning_of(called, needs)):
        return "meaning", meaning
    return "function", {"ours": has or called, "theirs": needs}


def _rest_of_call(port: JaxTrace, call: list[int], start: int, value: Array) -> dict[int, Array]:
    values = {start: value}
    for at in call[call.index(start) + 1 :]:
        values[at] = port.steps[at](
            *(values.get(one, port.nodes[one].value) for one in port.nodes[at].inputs)
        )
    return values


def _name_of(value: Array, results: dict[str, Array]) -> str:
    return next((name for name, one in results.items() if agree(one, value, tolerance=_TABLE_TOLERANCE)), "")


def _bessel(stretch: Stretch) -> Iterator[Explanation]:
    """A sum of N terms divided by N on one side, and by N - 1 on the other."""
    port = stretch.matching.port
    for at, node in stretch.unmatched.items():
        divisor = port.nodes[node.inputs[-1]].value if node.op == "div" else np.empty(0)
        if not (divisor.size and np.ptp(divisor) == 0 and divisor.flat[0] % 1 == 0):
            continue
        count = int(divisor.flat[0])
        for other in (count - 1, count + 1):
            if stretch.agrees_with({at: partial(_divided, other)}):
                facts = {"ours": count, "theirs": other, "ddof": int(other < count)}
                if meaning := meaning_of(node.call, f"ddof={facts['ddof']}"):
                    yield Explanation(at, "meaning", meaning)
                yield Explanation(at, "ddof" if node.call.endswith((".var", ".std")) else "divisor", facts)


def _divided(count: int, total: Array, _: Array) -> Array:
    return total / count


def other_paddings(port: JaxTrace, at: int) -> Iterator[tuple[dict[str, Any], Callable[..., Array]]]:
    """A convolution or a pooling, with each other way to pad its spatial axes alike."""
    equation = port.equations.get(at)
    if equation is None or "padding" not in equation.params or "window_strides" not in equation.params:
        return
    params, padding = equation.params, tuple(map(tuple, equation.params["padding"]))
    window = params.get("window_dimensions") or [
        equation.invars[1].aval.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]
    ]
    spatial = [axis for axis, length in enumerate(window) if length > 1]
    span = (max(window) - 1) * max(params.get("rhs_dilation") or params.get("window_dilation") or [1])
    halves = {span // 2, (span + 1) // 2, span, (span + 1) // 2 - 1, 0}
    for pads in sorted(product(halves - {-1}, repeat=2), key=lambda pads: pads[0] != pads[1]):
        other = tuple(pads if axis in spatial else one for axis, one in enumerate(padding))
        if other != padding:
            function = float64.in_xla(equation.replace(params={**params, "padding": other}), wide=True)
            facts = {"ours": str([padding[axis] for axis in spatial]), "theirs": str([pads] * len(spatial))}
            yield facts, partial(_only_result, function)


def _only_result(function: float64.Function, *operands: Array) -> Array:
    return function(*operands)[0]


def _padding(stretch: Stretch) -> Iterator[Explanation]:
    port = stretch.matching.port
    for at, node in stretch.unmatched.items():
        for facts, function in other_paddings(port, at):
            value = function(*(port.nodes[one].value for one in node.inputs))
            if value.shape == node.value.shape and stretch.agrees_with({at: constant(value)}):
                yield Explanation(at, "padding", facts)


def _kernel(stretch: Stretch) -> Iterator[Explanation]:
    """A convolution whose kernel is flipped, or has its height and width exchanged."""
    port = stretch.matching.port
    for at, node in stretch.unmatched.items():
        if node.op == "conv_general_dilated":
            x, kernel = (port.nodes[one].value for one in node.inputs)
            axes = port.equations[at].params["dimension_numbers"].rhs_spec[2:]
            forms = {
                "flipped kernel": np.flip(kernel, axes),
                "turned kernel": kernel.swapaxes(axes[0], axes[-1]),
            }
            for reason, form in forms.items():
                if form.shape == kernel.shape and stretch.agrees_with(
                    {at: constant(port.steps[at](x, form))}
                ):
                    yield Explanation(at, reason, {})


def _epsilon_place(stretch: Stretch) -> Iterator[Explanation]:
    """Inside a square root or outside it."""
    nodes = stretch.matching.port.nodes
    for at, node in stretch.unmatched.items():
        if (
            node.op != "add"
            or not is_float(node.value)
            or not (small := [one for one in node.inputs if nodes[one].value.size == 1])
        ):
            continue
        epsilon, other = nodes[small[-1]].value, nodes[node.inputs[node.inputs.index(small[-1]) - 1]]
        facts = {"epsilon": float(epsilon.flat[0])}
        if other.op == "sqrt":
            if stretch.agrees_with({at: constant(np.sqrt(other.value**2 + epsilon))}):
                yield Explanation(at, "epsilon outside", facts)
        elif stretch.agrees_with({at: constant((np.sqrt(numbers(other.value)) + epsilon) ** 2)}):
            yield Explanation(at, "epsilon inside", facts)


def _literal(stretch: Stretch) -> Iterator[Explanation]:
    """One number, such as an epsilon, a scale or a rotary base. The shortest that cures it comes first."""
    port, fits = stretch.matching.port, []
    literals = [
        at
        for at, node in stretch.unmatched.items()
        if not node.inputs and node.value.size == 1 and is_float(node.value)
    ]
    for at in literals[-_MOST_LITERALS:]:
        if fit := _fitted(stretch, at):
            fits.append((fit[0], -at, fit[1]))
    for _, at, value in sorted(fits):
        old, reader = float(port.nodes[-at].value.flat[0]), -at
        while port.nodes[reader].role is not Role.COMPUTE and reader != stretch.end:
            reader = next(one for one in port.consumers[reader] if one in stretch.ours)
        is_epsilon = port.nodes[reader].op in ("add", "max") and max(abs(old), abs(value)) <= 1e-2
        # A ReLU whose threshold must lie below all values is a step too many.
        if is_epsilon or port.nodes[reader].op not in ("max", "min"):
            yield Explanation(reader, "epsilon" if is_epsilon else "number", {"ours": old, "theirs": value})


def _fitted(stretch: Stretch, at: int) -> tuple[int, float] | None:
    """The value of a literal that makes the stretch agree, with its number of digits."""
    like, wanted = stretch.matching.port.nodes[at].value, numbers(stretch.wanted)
    gaps = np.nan_to_num(np.abs(stretch.value - wanted), posinf=0) * (wanted > MASKED)
    place, start = gaps.argmax(), float(like.flat[0])

    def changes(value: float) -> dict[int, Callable[..., Array]]:
        return {at: constant(np.full(like.shape, value))}

    def miss(value: float) -> float:
        return float(stretch.with_changes(changes(value)).flat[place] - wanted.flat[place])

    # A base or a scale may be off by orders of magnitude, where only a search by its logarithm converges.
    roots = [_root(miss, start), np.exp(_root(lambda power: miss(np.exp(power)), np.log(start)))]
    # What is as near as a rounded table already would take any number for a cure.
    is_far = not agree(stretch.value, wanted, tolerance=1e3 * _TABLE_TOLERANCE)
    for tolerance, root in product((TOLERANCE, _TABLE_TOLERANCE)[: 1 + is_far], filter(np.isfinite, roots)):
        if stretch.agrees_with(changes(root), tolerance):
            written = sorted(stretch.matching.original.scalars, key=lambda one: abs(one - root))[:1]
            forms = [
                *((0, one) for one in written),
                (0, 0.0),
                *((n, float(f"{root:.{n}g}")) for n in range(1, 18)),
            ]
            fit = next(one for one in forms if stretch.agrees_with(changes(one[1]), tolerance))
            # Some number fits any one value, so there it has to be a short one.
            return fit if wanted.size > 2 or fit[0] <= _MOST_DIGITS else None
    return None


def _root(function: Callable[[float], float], start: float) -> float:
    """By the secant method. It gives NaN, or a point that is no root, where it fails."""
    points = [start, start * 1.25 or 1e-3]
    values = list(map(function, points))
    while len(points) < 30 and values[-1] and values[-1] != values[-2] and np.isfinite(values[-1]):
        points.append(points[-1] - values[-1] * (points[-1] - points[-2]) / (values[-1] - values[-2]))
        values.append(function(points[-1]))
    return points[-1]


def _rotary_pairing(stretch: Stretch) -> Iterator[Explanation]:
    """Neighbours along the last axis on one side, and its two halves on the other."""
    port, by_width = stretch.matching.port, defaultdict(list)
    for at in (at for at in stretch.ours[:-1] if not stretch.matching.depth[at]):
        shape = port.nodes[at].value.shape
        if shape and shape[-1] % 2 == 0 and any(_is_cut(port, later) for later in port.consumers[at]):
            by_width[shape[-1]].append(at)
    # A query and a key may both be rotated before anything can be compared.
    for width, places in by_width.items():
        halves_first = np.arange(width).reshape(-1, 2).T.ravel()
        for reason, order in (("pairs halves", halves_first), ("pairs neighbours", np.argsort(halves_first))):
            rotated = stretch.with_changes({at: constant(port.nodes[at].value[..., order]) for at in places})
            forms = [rotated, *([rotated[..., np.argsort(order)]] if rotated.shape[-1:] == (width,) else [])]
            if any(agree(form, stretch.wanted, tolerance=_TABLE_TOLERANCE) for form in forms):
                yield Explanation(
                    next(at for at in port.consumers[places[0]] if _is_cut(port, at)), reason, {}
                )


def _is_cut(port: JaxTrace, at: int) -> bool:
    return port.nodes[at].op in ("slice", "split", "gather", "reshape")


def _mask(stretch: Stretch) -> Iterator[Explanation]:
    ours, theirs = stretch.value <= MASKED, stretch.wanted <= MASKED
    either = ours | theirs
    if (ours != theirs).any() and agree(
        np.where(either, 0, stretch.value), np.where(either, 0, stretch.wanted)
    ):
        facts = {"ours": int(ours.sum()), "theirs": int(theirs.sum()), "size": ours.size}
        yield Explanation(stretch.end, "mask", facts)


def _factor(stretch: Stretch) -> Iterator[Explanation]:
    ours, theirs = numbers(stretch.value), numbers(stretch.wanted)
    place = np.nan_to_num(np.abs(ours) * (ours > MASKED), posinf=0).argmax()
    if (
        ours.size > 2
        and np.isfinite(factor := theirs.flat[place] / ours.flat[place])
        and agree(ours * factor, theirs)
    ):
        yield Explanation(stretch.end, "factor", {"factor": float(factor)})


def _counts(stretch: Stretch) -> Iterator[Explanation]:
    """A mean that divides by one count, where the original leaves out padding or masked elements."""
    port = stretch.matching.port
    node = port.nodes[stretch.end]
    if node.op == "div" and stretch.value.size > 2:
        total, count = (port.nodes[one].value for one in node.inputs)
        wanted = np.rint(np.nan_to_num(total / stretch.wanted, nan=1.0))
        if not (count % 1).any() and wanted.min() >= 1 and agree(total / wanted, stretch.wanted):
            yield Explanation(stretch.end, "counts", {"least": int(wanted.min()), "most": int(wanted.max())})
