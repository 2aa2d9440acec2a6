"""From the patterns in a selection to the names that they mean."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from opdiff.engine.index.aliases import ops_named
from opdiff.engine.index.data import Names
from opdiff.errors import Refusal
from opdiff.names import check_shape, dtype_meant, fold, select
from opdiff.settings import Mode, Selection, Settings, Suite

_SEE_LIST = "`opdiff mode=list` shows them all."


class NothingSelected(Refusal):
    """Every name exists, but no case has them all."""


def refuse_typos(settings: Settings, selections: Iterable[Selection], names: Names) -> None:
    """A dump or a model may have names that the catalogue lacks, so theirs are checked later."""
    if not (settings.mode is Mode.REPLAY or settings.model):
        for selection in selections:
            resolved(selection, names)


def resolved(selection: Selection, names: Names, stored: Collection[tuple[str, str, str]] = ()) -> Selection:
    """`stored` has the op, variant and category of the cases of a dump, which may have other names."""

    def resolve(what: str, patterns: Sequence[str], among: Iterable[str], hint: str = "") -> tuple[str, ...]:
        return tuple(select(what, patterns, dict.fromkeys(among), hint)) if patterns else ()

    ops, variants, categories = zip(*stored, strict=True) if stored else ((), (), ())
    with_library = selection.suite in (Suite.LIBRARY, Suite.FULL)
    for pattern in selection.shapes:
        check_shape(pattern)
    named = (name for typed in selection.ops for name in ops_named(typed, names, ops, with_library))
    dtypes = [dtype_meant(typed, names.dtype_aliases) for typed in selection.dtypes]
    return replace(
        selection,
        ops=tuple(dict.fromkeys(named)),
        categories=resolve("category", selection.categories, [*names.categories.values(), *categories]),
        variants=resolve("variant", selection.variants, [*names.variants, *variants], _SEE_LIST),
        dtypes=resolve("dtype", dtypes, names.dtypes),
        shapes=tuple(map(fold, selection.shapes)),
        inputs=resolve("input family", selection.inputs, names.inputs),
        transforms=resolve("transform", selection.transforms, names.transforms),
    )


def is_allowed(name: str, names: Collection[str]) -> bool:
    """Whether a resolved filter lets a name pass."""
    return not names or name in names
