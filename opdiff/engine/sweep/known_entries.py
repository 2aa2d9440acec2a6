"""The known entries of a command: reading them against the catalogue, and writing them for `accept=`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from opdiff.cases.inputs import FAMILIES
from opdiff.engine.sweep.folders import check_writable
from opdiff.errors import Refusal
from opdiff.names import check_shape, matches, select, suggestion
from opdiff.ops.catalogue import catalogue
from opdiff.ops.record import Op
from opdiff.ops.transforms.transformed import TRANSFORMS
from opdiff.report.accepting import acceptances, as_file, as_written
from opdiff.report.known import BOUNDS, Known
from opdiff.report.known_file import conventions, read_known
from opdiff.report.review import Review
from opdiff.settings import Settings


def entries_of(settings: Settings) -> list[Known]:
    entries, ops = read_known(settings.known) if settings.known else [], catalogue(settings.plugins)
    for entry in entries:
        try:
            _check_names(entry, ops)
        except Refusal as error:
            raise Refusal(f"the known file {entry.origin}: {error}") from error
    return [*conventions(), *entries]


def _check_names(entry: Known, ops: Mapping[str, Op]) -> None:
    """A misspelt name would match nothing, or after `!` everything."""
    select("transform", _names(entry.transform), TRANSFORMS)
    for shape in _names(entry.shape):
        check_shape(shape)
    if entry.case or entry.in_function or entry.category in (("model",), ("preview",), ("request",)):
        return  # A run gave it these names.
    _check_spelling("op", entry.op, ops, likeness=0.6)
    _check_spelling(
        "category", entry.category, {"model", "port", "preview", *(op.category for op in ops.values())}
    )
    # The variants and traps of an op that this run does not have are unknown.
    own = [op for op in ops.values() if not entry.op or matches(op.name, entry.op)]
    _check_spelling("variant", entry.variant, {variant.name for op in own for variant in op.variants})
    bounded = [name for key in BOUNDS if isinstance(bound := getattr(entry, key), Mapping) for name in bound]
    _check_spelling(
        "input family", [*entry.inputs, *bounded], {*FAMILIES, *(one for op in own for one in op.traps)}
    )


def _names(patterns: Iterable[str]) -> list[str]:
    return [pattern.removeprefix("!") for pattern in patterns]


def _check_spelling(
    what: str, patterns: Iterable[str], names: Collection[str], likeness: float = 0.8
) -> None:
    """A name that is near none may be a plugin's or a dump's, which this run need not have."""
    for name in _names(patterns):
        if name.isidentifier() and name not in names and (hint := suggestion(name, sorted(names), likeness)):
            raise Refusal(f'there is no {what} "{name}".{hint}')


def check_acceptable(path: Path) -> None:
    """Before the sweep, whose findings would otherwise be lost."""
    if path.is_dir():
        raise Refusal(f"accept={path} is a folder. It takes the name of a file to write.")
    check_writable(path.resolve().parent)
    if path.exists():
        try:
            read_known(path)
        except Refusal as error:
            raise Refusal(f"accept= would replace a file that it did not write, since {error}") from error


def accept(path: Path, reviews: Sequence[Review], read: Iterable[Known]) -> tuple[int, int]:
    """Give the numbers of new and earlier entries. Those that still hold stay, to replace the old file."""
    stale = {entry for review in reviews for entry in review.stale}
    kept = [as_written(one) for one in read if not one.shipped and one not in stale]
    fresh = list({repr(entry): entry for review in reviews for entry in acceptances(review)}.values())
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(as_file([*kept, *fresh]), encoding="utf-8")
    draft.replace(path)
    return len(fresh), len(kept)
