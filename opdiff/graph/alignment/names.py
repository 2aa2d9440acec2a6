"""Which outputs of the two programs a caller would take for one another, whatever their values."""

import re
from collections import defaultdict

from opdiff.cases import Dims
from opdiff.graph import Trace
from opdiff.graph.alignment.arguments import Arguments
from opdiff.graph.program import CHANGED, TRAINED

Path = tuple[str, ...]
_PART = re.compile(r"\[\d+\]|\w+")


def namesakes(port: Trace, original: Trace, arguments: Arguments) -> dict[int, int]:
    """For the place of an output of the port, that of the original's with its name or its position."""
    ours, theirs = ([_path(one.name) for one in trace.outputs] for trace in (port, original))
    by_name = _by_name(ours, theirs)
    free = (at for at in _by_position(port, original, arguments) if at not in by_name.values())
    return {at: at for at in free if _is_positional(ours[at]) or _is_positional(theirs[at])} | by_name


def _path(name: str) -> Path:
    """It is the same for `output['mean']` and `output.mean`. An index keeps its brackets."""
    return tuple(_PART.findall(name)[1:])


def _is_positional(path: Path) -> bool:
    return all(part.startswith("[") for part in path)


def _by_name(ours: list[Path], theirs: list[Path]) -> dict[int, int]:
    """One side may nest its outputs more deeply, as in `(loss, {"mean": ...})`."""
    ends = [
        (our, their)
        for our, left in enumerate(ours)
        for their, right in enumerate(theirs)
        if not (_is_positional(left) or _is_positional(right)) and left[-len(right) :] == right[-len(left) :]
    ]
    same = {our: their for our, their in ends if ours[our] == theirs[their]}
    ends = [(our, their) for our, their in ends if our not in same and their not in same.values()]
    lefts, rights = ([pair[side] for pair in ends] for side in (0, 1))
    return same | {our: their for our, their in ends if lefts.count(our) == rights.count(their) == 1}


def _by_position(port: Trace, original: Trace, arguments: Arguments) -> list[int]:
    """The places at which a caller who unpacks both results gets arrays of one size, if that holds at all.

    Entries of a dictionary have no place. Nor have gradients or updates of weights that the two programs
    hold in another order.
    """
    if any(ours.size != theirs.size for ours, theirs in zip(port.returned, original.returned, strict=False)):
        return []
    shapes = [port.nodes[at].value.shape for at in arguments.ours]
    orders: dict[Dims, list[int]] = defaultdict(list)
    for pair in sorted(arguments.pairs, key=lambda one: one.ours):
        orders[shapes[pair.ours]].append(pair.theirs)
    has_gradient = any(node.place.is_backward for node in port.nodes)
    reordered = {shape for shape, order in orders.items() if has_gradient and order != sorted(order)}
    return [
        at
        for at, (ours, theirs) in enumerate(zip(port.outputs, original.outputs, strict=False))
        if "['" not in ours.name + theirs.name and port.returned[at].shape not in reordered
    ]


def drop_lone_effects(port: Trace, original: Trace) -> None:
    """What a call leaves in its arguments is only compared if the other leaves as many arrays of that size.

    An update of a weight always is. Anything else may be scratch space.
    """
    kinds = _kinds(port), _kinds(original)
    for trace, ours, theirs in zip((port, original), kinds, kinds[::-1], strict=True):
        kept = [
            at
            for at, kind in enumerate(ours)
            if kind[0] != CHANGED or ours.count(kind) == theirs.count(kind) or (TRAINED, *kind[1:]) in theirs
        ]
        trace.outputs = [trace.outputs[at] for at in kept]
        trace.returned = [trace.returned[at] for at in kept]


def _kinds(trace: Trace) -> list[tuple[str, bool, int]]:
    pairs = zip(trace.outputs, trace.returned, strict=True)
    return [(one.name.partition(".")[0], one.name.endswith(".grad"), real.size) for one, real in pairs]
