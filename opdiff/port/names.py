"""Which outputs of the two programs a caller would take for one another, whatever their values."""

import re
from itertools import combinations

from opdiff.port.arguments import Arguments
from opdiff.port.trace import Trace

Path = tuple[str, ...]


def namesakes(port: Trace, original: Trace, arguments: Arguments) -> dict[int, int]:
    """For the place of an output of the port, that of the original's with its name and its size."""
    ours, theirs = ([_path(one.name) for one in trace.outputs] for trace in (port, original))
    found = _by_name(ours, theirs) | _by_position(port, original, arguments)
    return {
        our: their
        for our, their in found.items()
        if port.outputs[our].real.size == original.outputs[their].real.size
    }


def _path(name: str) -> Path:
    """The same for `output['mean']` and `output.mean`."""
    return tuple(re.findall(r"\w+", name)[1:])


def _is_positional(path: Path) -> bool:
    return all(part.isdigit() for part in path)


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


def _by_position(port: Trace, original: Trace, arguments: Arguments) -> dict[int, int]:
    """In two tuples of the same shapes, nothing but its place tells an output from another.

    Gradients and updated weights are left out if the two programs take those weights in another order.
    """
    ours, theirs = (
        [(_path(one.name), one.real.shape) for one in trace.outputs] for trace in (port, original)
    )
    if [shape for _, shape in ours] != [shape for _, shape in theirs]:
        return {}
    shapes = [port.nodes[at].value.shape for at in arguments.ours]
    reordered = {
        shapes[first.ours]
        for first, second in combinations(arguments.pairs, 2)
        if shapes[first.ours] == shapes[second.ours]
        and (first.ours < second.ours) != (first.theirs < second.theirs)
    }
    return {
        at: at
        for at, ((our_path, shape), (their_path, _)) in enumerate(zip(ours, theirs, strict=True))
        if _is_positional(our_path) and our_path == their_path and shape not in reordered
    }
