"""Small changes to one op of the port, of the kinds that mend most mistakes.

An edit is tried on values and never on source. It is made to each round and layer that runs its line.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from opdiff.cases import Array
from opdiff.checks.port.functions import ACTIVATIONS, worded_for
from opdiff.checks.port.wiring import made_from
from opdiff.graph import Role, Trace, is_float, widened

Values = Callable[[int], Array]
"""It gives a node's value in the edited run."""
Rule = Callable[[int, Values], Array]
"""It computes an edited node."""

_OTHER_OPS: dict[str, dict[str, Any]] = {
    "add": {"-": np.subtract},
    "sub": {"+": np.add},
    "mul": {"/": np.divide},
    "div": {"*": np.multiply},
    "lt": {"<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    "le": {"<": np.less, ">=": np.greater_equal, "==": np.equal},
    "gt": {">=": np.greater_equal, "<": np.less, "<=": np.less_equal},
    "ge": {">": np.greater, "<=": np.less_equal, "==": np.equal},
    "eq": {"!=": np.not_equal},
    "ne": {"==": np.equal},
    "max": {"a minimum": np.minimum},
    "min": {"a maximum": np.maximum},
    **{name: {"|": np.bitwise_or} for name in ("and", "bitwise_and")},
    **{name: {"&": np.bitwise_and} for name in ("or", "bitwise_or")},
}
_ORDERED = ("sub", "div", "concatenate", "select_n")
_OFFSETS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, 6, -6, 7, -7, 8, -8)
_IN_SCOPE, _MOST_IN_SCOPE = 60, 16
"""A value that a line could have named is among so many nodes before it, and so many of those are tried."""


class Edit(NamedTuple):
    reason: str
    """A key of `report.mistakes.SENTENCES`, which takes the `facts`."""
    facts: Mapping[str, Any]
    rule: Rule
    is_by_round: bool = False
    """Whether it may hold for one round alone, as an offset does that grows with the position."""
    blames: int | None = None
    """The node whose line is at fault, if that is not the edited one."""


class Editor:
    """Each of its methods yields the edits of one kind that fit a node."""

    def __init__(self, port: Trace, original: Trace) -> None:
        self._port, self._nodes, self._original = port, port.nodes, original

    @property
    def kinds(self) -> list[list[Callable[[int], Iterator[Edit]]]]:
        """In groups, the likelier first."""
        one_op = [self._other_op, self._other_function, self._other_setting, self._mean, self._added_mask]
        conventions = [self._maximum_first, self._unbiased]
        missing = [self._missing_factor, self._shared_operand, self._negated, self._normalised]
        return [
            [*one_op, *conventions, self._off_by_one, self._dropped],
            [self._other_integer, self._shifted, self._other_transpose, self._offset],
            [self._other_grouping, self._other_operand, self._other_total],
            [self._rearranged_operand, *missing],
        ]

    def _operands(self, at: int, values: Values) -> list[Array]:
        return [values(one) for one in self._nodes[at].inputs]

    def _of_operands(self, function: Callable[..., Any]) -> Rule:
        return lambda at, values: function(*map(widened, self._operands(at, values)))

    def _of_result(self, function: Callable[[Array], Any]) -> Rule:
        return lambda at, values: function(widened(self._nodes[at].wide(*self._operands(at, values))))

    def _of_operand(self, which: int, function: Callable[[Array, int, Values], Any]) -> Rule:
        def rule(at: int, values: Values) -> Array:
            operands = self._operands(at, values)
            old = operands[which]
            operands[which] = fitted(function(widened(old), at, values), old)
            return self._nodes[at].wide(*operands)

        return rule

    # The op itself.

    def _other_op(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        facts = {"op": node.op.name}
        if node.op.name in _ORDERED and len(node.inputs) == 2 + (node.op.name == "select_n"):
            yield Edit(
                "operand order",
                facts,
                lambda at, values: self._nodes[at].wide(*_swapped(self._operands(at, values))),
            )
        for name, function in _OTHER_OPS.get(node.op.name, {}).items() if len(node.inputs) == 2 else ():
            yield Edit("other op", {**facts, "theirs": name}, self._of_operands(function))

    def _dropped(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        for which, one in enumerate(node.inputs[:3]) if not node.op.is_cast else ():
            operand = self._nodes[one].value
            if operand.shape == node.value.shape and is_float(operand) == is_float(node.value):
                # A scale or a shift that was computed for this step is likelier to be wrong than to be spare.
                others = (self._port.origin(other) for other in node.inputs if other != one)
                small = (
                    one
                    for one in others
                    if self._nodes[one].is_new and self._nodes[one].value.size < operand.size
                )
                blames = next((one for one in small if self._port.source(one) != node.place.line), None)
                facts = {"op": node.op.name, "reader": node.place.line}
                rule = self._of_operands(partial(_nth, which))
                yield Edit("spare factor" if blames else "step too many", facts, rule, blames=blames)

    def _added_mask(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        if node.op.is_cast and is_float(node.value) and self._nodes[node.inputs[0]].value.dtype == bool:
            yield Edit("added mask", {}, self._of_result(lambda x: np.where(x, 0.0, -np.inf)))

    def _maximum_first(self, at: int) -> Iterator[Edit]:
        """AMSGrad keeps the largest second moment. Optax corrects each for its bias first, and PyTorch afterwards."""
        if self._nodes[at].op.name == "max" and self._correction(at) is not None:
            yield Edit("amsgrad", {}, self._corrected_afterwards)

    def _correction(self, at: int) -> tuple[int, float] | None:
        """For a maximum, the operand that is divided by one number, and that number."""
        for which, one in enumerate(self._nodes[at].inputs):
            quotient = self._nodes[one]
            if (
                quotient.op.name == "div"
                and (by := self._nodes[quotient.inputs[1]].value).size == 1
                and quotient.value.size > 1
            ):
                return which, float(by.flat[0])
        return None

    def _corrected_afterwards(self, at: int, values: Values) -> Array:
        if not (now := self._correction(at)):
            raise ValueError("it has no correction")
        new, old = (self._nodes[at].inputs[one] for one in (now[0], 1 - now[0]))
        before = self._correction(old) if self._nodes[old].op.name == "max" else None
        return np.maximum(values(new), values(old) * (before or now)[1] / now[1])

    def _unbiased(self, at: int) -> Iterator[Edit]:
        """PyTorch's norms keep a running variance that divides by N - 1, and Flax's one that divides by N."""
        node = self._nodes[at]
        for which, one in enumerate(node.inputs) if node.op.name == "mul" and node.value.ndim == 1 else ():
            if (
                (value := self._nodes[one].value).shape == node.value.shape
                and self._nodes[one].is_new
                and (value >= 0).all()
            ):
                summed = (self._nodes[one] for one in self._port.ancestors([one], most=12)[::-1])
                total = next((one for one in summed if one.op.name in ("reduce_sum", "mean", "var")), None)
                if total and (count := self._nodes[total.inputs[0]].value.size // total.value.size) > 1:
                    for ours, theirs in ((count, count - 1), (count - 1, count)):
                        rule = self._of_operand(which, lambda x, *_, by=ours / theirs: x * by)  # type: ignore[misc]
                        yield Edit("running variance", {"ours": ours, "theirs": theirs}, rule)

    def _other_function(self, at: int) -> Iterator[Edit]:
        """At the last op of a library's activation."""
        call = self._port.call_around(at)
        name = self._nodes[at].place.call.partition("(")[0].rpartition(".")[2]
        if (
            at == call[-1]
            and name
            and any(name in one for one in ACTIVATIONS)
            and self._argument_of(at) is not None
        ):
            for theirs, function in ACTIVATIONS.items():
                facts = {
                    "ours": self._nodes[at].place.call,
                    "theirs": worded_for(self._port.framework, theirs),
                }
                yield Edit("function", facts, partial(self._activated, function))

    def _argument_of(self, at: int) -> int | None:
        call = self._port.call_around(at)
        outside = (one for inner in call for one in self._nodes[inner].inputs if one not in call)
        return next(
            (one for one in outside if self._nodes[one].value.shape == self._nodes[at].value.shape), None
        )

    def _activated(self, function: Callable[[Array], Array], at: int, values: Values) -> Array:
        return function(widened(values(self._argument_of(at) or 0)))

    def _other_setting(self, at: int) -> Iterator[Edit]:
        call = self._nodes[at].place.call.partition("(")[0]
        for name, (ours, *others) in self._nodes[at].op.settings.items():
            for theirs in (one for one in others if one != ours):
                facts = {"call": call, "name": name, "ours": ours, "theirs": theirs}
                yield Edit("setting", facts, partial(self.with_setting, name, theirs))

    def with_setting(self, name: str, value: Any, at: int, values: Values) -> Array:
        node = self._nodes[at]
        return node.op.with_params(**{name: value}).widest(self._operands(at, values))[node.result]

    def _mean(self, at: int) -> Iterator[Edit]:
        name = self._nodes[at].op.name
        if name in ("reduce_sum", "mean") and is_float(self._nodes[at].value):

            def rule(at: int, values: Values) -> Array:
                total = self._nodes[at].wide(*(operands := self._operands(at, values)))
                return total * (operands[0].size / total.size) ** (1 if name == "mean" else -1)

            yield Edit("other op", {"op": name, "theirs": "a sum" if name == "mean" else "a mean"}, rule)

    def _negated(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        if node.role is Role.COMPUTE and node.value.dtype.kind != "u":
            function = np.logical_not if node.value.dtype == bool else np.negative
            yield Edit("negated", {"op": node.op.name}, self._of_result(function))

    # Positions.

    def _is_whole(self, at: int) -> bool:
        """Whether it makes positions or counts, also as floats."""
        node = self._nodes[at]
        if (
            node.role not in (Role.COMPUTE, Role.LITERAL)
            or node.value.dtype.kind in "bc"
            or node.op.only_copies
        ):
            return False
        is_range = node.op.name in ("iota", "arange") or node.role is Role.LITERAL
        return not is_float(node.value) or (is_range and bool((widened(node.value) % 1 == 0).all()))

    def _offsets(self, at: int, offsets: Sequence[int]) -> Iterator[Edit]:
        for offset in offsets if self._is_whole(at) else ():
            yield Edit(
                "offset", {"offset": offset}, self._of_result(partial(_moved_by, offset)), is_by_round=True
            )
        node = self._nodes[at]
        for which, one in enumerate(node.inputs) if node.op.only_copies else ():
            for offset in offsets if self._nodes[one].value.dtype.kind == "i" else ():
                rule = self._of_operand(which, lambda x, *_, by=offset: _moved_by(by, x))  # type: ignore[misc]
                yield Edit("offset", {"offset": offset}, rule, is_by_round=True)

    def _off_by_one(self, at: int) -> Iterator[Edit]:
        return self._offsets(at, _OFFSETS[:2])

    def _offset(self, at: int) -> Iterator[Edit]:
        return self._offsets(at, _OFFSETS[2:])

    def _other_integer(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        if node.role is Role.LITERAL and node.value.size == 1 and node.value.dtype.kind == "i":
            for theirs in sorted({*self._their_integers} - {node.value.item()}):
                facts = {"ours": node.value.item(), "theirs": theirs}
                yield Edit("number", facts, self._of_result(partial(np.full_like, fill_value=theirs)))

    @cached_property
    def _their_integers(self) -> set[int]:
        literals = (
            one.value for one in self._original.nodes if one.role is Role.LITERAL and one.value.size == 1
        )
        given = [one for node in self._original.nodes for one in node.op.params.values() if type(one) is int]
        return {*[*dict.fromkeys([*(one.item() for one in literals if one.dtype.kind == "i"), *given])][:16]}

    def _shifted(self, at: int) -> Iterator[Edit]:
        """A slice that starts elsewhere."""
        node = self._nodes[at]
        if node.role is not Role.MOVE or len(node.inputs) != 1 or node.siblings or node.result or node.is_row:
            return
        whole = self._nodes[node.inputs[0]].value
        for axis, taken in enumerate(self._places_taken(at) if 0 < node.value.size < whole.size else ()):
            room = whole.shape[axis] - 1 - int(np.ptp(taken))
            for offset in (*(one for one in _OFFSETS if abs(one) <= room), np.inf, -np.inf) if room else ():
                reason = "slice offset" if np.isfinite(offset) else "slice end"
                facts = {"axis": axis, "offset": offset, "end": "last" if offset > 0 else "first"}
                yield Edit(reason, facts, partial(self._slice, axis, offset), is_by_round=True)

    def _places_taken(self, at: int) -> tuple[Array, ...]:
        whole = self._nodes[self._nodes[at].inputs[0]].value
        flat = np.arange(whole.size, dtype=float if is_float(whole) or whole.dtype == bool else whole.dtype)
        return np.unravel_index(self._nodes[at].wide(flat.reshape(whole.shape)).astype(int), whole.shape)

    def _slice(self, axis: int, offset: float, at: int, values: Values) -> Array:
        whole, places = values(self._nodes[at].inputs[0]), list(self._places_taken(at))
        places[axis] = places[axis] + int(
            np.clip(offset, -places[axis].min(), whole.shape[axis] - 1 - places[axis].max())
        )
        return whole[tuple(places)]

    # The order of elements.

    def _other_transpose(self, at: int) -> Iterator[Edit]:
        kind = {"transpose": "transposing", "rev": "flipping"}.get(self._nodes[at].op.name)
        return self._in_other_orders(at, [kind] if kind else [])

    def _other_grouping(self, at: int) -> Iterator[Edit]:
        """For a move that splits, repeats or joins axes."""
        node = self._nodes[at]
        if node.role is Role.MOVE:
            before = self._nodes[node.inputs[0]].value
            if node.inputs[1:] or node.value.size > before.size or node.value.ndim > before.ndim:
                yield from self._in_other_orders(at, ["regrouping"])

    def _in_other_orders(self, at: int, kinds: Sequence[str]) -> Iterator[Edit]:
        for facts, function in _orders(self._nodes[at].value.shape, kinds):
            yield Edit("element order", facts, self._of_result(function))

    def _rearranged_operand(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        is_reader = (node.role is Role.COMPUTE or node.inputs[1:]) and not node.op.only_copies
        for which, one in enumerate(node.inputs[:3]) if is_reader else ():
            for facts, function in _orders(
                self._nodes[one].value.shape, ("flipping", "transposing", "rolling")
            ):
                facts = {**facts, "operand": made_from(self._port, one)}
                yield Edit("operand arranged", facts, self._of_operand(which, lambda x, *_, f=function: f(x)))  # type: ignore[misc]

    # Other values.

    @cached_property
    def _instances(self) -> dict[Any, list[int]]:
        found = defaultdict(list)
        for at, site in enumerate(self._port.sites):
            found[site].append(at)
        return found

    @cached_property
    def _arguments(self) -> list[int]:
        return [at for at, node in enumerate(self._nodes) if node.role is Role.ARGUMENT][:_IN_SCOPE]

    def _in_scope(self, at: int) -> Iterator[tuple[int, Callable[[int, Values], Array]]]:
        """Recent values and small arguments, each with the way to find its like in another round."""
        recent = [one for one in range(at - 1, max(at - _IN_SCOPE, 0) - 1, -1) if self._nodes[one].value.size]
        seen: set[Any] = set()
        for one in (*recent, *(one for one in self._arguments if one < at - _IN_SCOPE)):
            node, instances = self._nodes[one], self._instances[self._port.sites[one]]
            if (
                node.role is not Role.LITERAL
                and (key := (self._port.origin(one), node.value.shape, node.value.strides)) not in seen
            ):
                seen.add(key)
                back = bisect_left(instances, at) - instances.index(one)
                yield one, partial(_earlier, instances, back)

    def _other_operand(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        if node.role is Role.MOVE and not node.inputs[1:]:
            before = self._nodes[node.inputs[0]]
            if before.inputs and node.value.size >= before.value.size:
                return
        for which, old in enumerate(node.inputs[:3]):
            operand = self._nodes[old].value
            fitting = (
                (one, find)
                for one, find in self._in_scope(at)
                if one != old
                and _kind(value := self._nodes[one].value) == _kind(operand)
                and value.shape == operand.shape
            )
            for one, find in list(fitting)[:_MOST_IN_SCOPE]:
                facts = {"first": made_from(self._port, old), "second": made_from(self._port, one)}
                rule = self._of_operand(which, lambda _, at, values, find=find: find(at, values))  # type: ignore[misc]
                writer = self._nodes[self._port.origin(old)]
                if writer.op.is_in_place and self._port.origin(one) in map(
                    self._port.origin, writer.inputs[:1]
                ):
                    yield Edit(
                        "in place",
                        {"op": writer.op.name, "reader": node.place.line},
                        rule,
                        blames=self._port.origin(old),
                    )
                else:
                    yield Edit("wrong operand", facts, rule)

    def _other_total(self, at: int) -> Iterator[Edit]:
        """A sum over the last axis of another value, which may be of another length."""
        node = self._nodes[at]
        for one, find in self._in_scope(at) if node.op.name == "reduce_sum" else ():
            other, old = self._nodes[one].value, self._nodes[node.inputs[0]].value
            if other.shape[:-1] == old.shape[:-1] != other.shape != old.shape and is_float(other):
                facts = {"first": made_from(self._port, node.inputs[0]), "second": made_from(self._port, one)}
                yield Edit("wrong operand", facts, partial(self._total, find))

    def _total(self, find: Rule, at: int, values: Values) -> Array:
        return widened(find(at, values)).sum(-1).reshape(self._nodes[at].value.shape)

    def _normalised(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        if node.role is Role.COMPUTE and is_float(node.value) and node.value.ndim and (node.value >= 0).all():
            yield Edit(
                "not normalised",
                {"op": node.op.name},
                self._of_result(lambda x: x / x.sum(-1, keepdims=True)),
            )

    def _missing_factor(self, at: int) -> Iterator[Edit]:
        node = self._nodes[at]
        if node.role is not Role.COMPUTE or node.op.name not in (
            "add",
            "sub",
            "reduce_sum",
            "mean",
            "add_any",
            "index_add",
            "scatter-add",
        ):
            return
        for which, old in enumerate(node.inputs):
            shape = self._nodes[old].value.shape
            if not is_float(self._nodes[old].value) or self._nodes[old].role is Role.LITERAL:
                continue
            fitting = [
                (one, find, form)
                for one, find in self._in_scope(at)
                for form in _broadcasts(self._nodes[one].value.shape, shape)
                if one != old
            ]
            for one, find, form in fitting[:_MOST_IN_SCOPE]:
                facts = {"first": made_from(self._port, old), "second": made_from(self._port, one)}
                rule = self._of_operand(which, partial(_scaled, find, form))
                yield Edit("missing factor", facts, rule)

    def _shared_operand(self, at: int) -> Iterator[Edit]:
        """A term that each shard adds, although the whole has it once."""
        node, count = self._nodes[at], len(self._instances[self._port.sites[at]])
        for which, old in enumerate(node.inputs) if node.op.name in ("add", "dot_general") else ():
            if self._port.is_argument(old) and (node.op.name == "add" or which == 2):
                for parts in sorted({count, 2, 4, len(node.value) if node.value.ndim else 1} - {1}):
                    facts = {"operand": made_from(self._port, old), "count": parts}
                    yield Edit("added again", facts, self._of_operand(which, lambda x, *_, n=parts: x / n))  # type: ignore[misc]


def fitted(value: Any, like: Array) -> Array:
    """It raises ValueError if the value cannot take that one's place."""
    return np.broadcast_to(
        np.asarray(value, None if is_float(like) and is_float(value) else widened(like).dtype), like.shape
    )


def _kind(value: Array) -> str:
    return "f" if is_float(value) else value.dtype.kind


def _nth(which: int, *operands: Array) -> Array:
    return operands[which]


def _swapped(operands: list[Array]) -> list[Array]:
    return [*operands[:-2], operands[-1], operands[-2]]


def _moved_by(offset: int, positions: Array) -> Array:
    """The positions of padding would become negative, and any will do for those."""
    moved = positions + offset
    return np.maximum(moved, 0) if positions.size > 1 and positions.min() >= 0 and offset < -1 else moved


def _earlier(instances: Sequence[int], back: int, at: int, values: Values) -> Array:
    return values(instances[max(bisect_left(instances, at) - back, 0)])


def _scaled(find: Callable[[int, Values], Array], trailing: int, x: Array, at: int, values: Values) -> Array:
    factor = widened(find(at, values))
    return x * factor.reshape(factor.shape + (1,) * trailing)


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> Iterator[int]:
    """The numbers of axes that a factor may get at its end, to fit."""
    for trailing in range(len(onto) - len(shape) + 1 if shape else 1):
        if all(ours in (1, its) for ours, its in zip(shape[::-1], onto[::-1][trailing:], strict=False)):
            yield trailing


def _orders(
    shape: tuple[int, ...], kinds: Sequence[str]
) -> Iterator[tuple[dict[str, Any], Callable[[Array], Array]]]:
    """Other orders of the elements of an array with this shape, each with what it does to which axes."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    for axis in axes if "flipping" in kinds else ():
        yield {"how": "flipping", "axes": [axis]}, partial(np.flip, axis=axis)
    for first, second in combinations(axes, 2) if "transposing" in kinds else ():
        if shape[first] == shape[second]:
            yield (
                {"how": "exchanging", "axes": [first, second]},
                partial(np.swapaxes, axis1=first, axis2=second),
            )
    for axis, steps in product(axes if "rolling" in kinds else (), _OFFSETS[:4]):
        yield {"how": f"rolling by {steps}", "axes": [axis]}, partial(np.roll, shift=steps, axis=axis)
    for first, last in (
        [*zip(axes, axes[1:], strict=False), *zip(axes, axes, strict=True)] if "regrouping" in kinds else ()
    ):
        size = shape[first] * (shape[last] if last > first else 1)
        groups = (
            {shape[first], shape[last]} if last > first else {one for one in range(2, 9) if size % one == 0}
        )
        for count in sorted({*groups, *(size // one for one in groups)} - {1, size}):
            yield (
                {"how": f"interleaving {count} groups of", "axes": sorted({first, last})},
                partial(_regrouped, first, last, count),
            )


def _regrouped(first: int, last: int, count: int, x: Array) -> Array:
    return (
        x.reshape(*x.shape[:first], count, -1, *x.shape[last + 1 :])
        .swapaxes(first, first + 1)
        .reshape(x.shape)
    )
