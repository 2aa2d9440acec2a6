"""Making the index of a catalogue."""

from collections.abc import Iterator, Mapping

from opdiff.cache import remember
from opdiff.cases import DTYPES
from opdiff.cases.dtypes import ALIASES, COMPLEX, FLOATS, INTEGERS, SIGNED, UNSIGNED
from opdiff.cases.inputs import FAMILIES
from opdiff.engine.index.data import Description, Index, Names
from opdiff.engine.index.stored import index_path, stored_index
from opdiff.ops.catalogue import EXCLUDED, LIBRARY_EXCLUDED, SAME_AS, catalogue
from opdiff.ops.record import Op
from opdiff.ops.transforms.transformed import TRANSFORMS
from opdiff.settings import Settings

_GROUPS = {
    "floats": FLOATS,
    "float8s": tuple(name for name in FLOATS if DTYPES[name].bits == 8),
    "signed float8s": tuple(name for name in FLOATS if DTYPES[name].bits == 8 and DTYPES[name].has_zero),
    "complex": COMPLEX,
    "integers": INTEGERS,
    "signed integers": SIGNED,
    "unsigned integers": UNSIGNED,
}


def index_for(settings: Settings) -> Index:
    """It is stored for the next command."""
    if not (index := stored_index(settings)):
        ops = catalogue(settings.plugins)
        excluded = [*sorted(EXCLUDED.items()), *sorted(LIBRARY_EXCLUDED.items())]
        index = Index(names_of(ops), {name: _description(op) for name, op in ops.items()}, excluded)
        if path := index_path(settings):
            remember(path, index)
    return index


def names_of(ops: Mapping[str, Op]) -> Names:
    return Names(
        categories={name: op.category for name, op in ops.items()},
        in_library=frozenset(name for name, op in ops.items() if op.in_library),
        aliases=list(_aliases(ops)),
        left_out=LIBRARY_EXCLUDED,
        variants=[variant.name for op in ops.values() for variant in op.variants],
        dtypes=list(DTYPES),
        dtype_aliases=ALIASES,
        inputs=[*FAMILIES, *(trap for op in ops.values() for trap in op.traps)],
        transforms=TRANSFORMS,
    )


def _aliases(ops: Mapping[str, Op]) -> Iterator[tuple[str, str]]:
    yield from ((alias, name) for alias, name in SAME_AS.items() if name in ops)
    for op in ops.values():
        own = [op.name] if op.in_library else [f"jax.lax.{one}" for one in (op.name, *op.covers)]
        twin = [f"torch.{op.torch}"] if isinstance(op.torch, str) else []
        yield from ((alias, op.name) for alias in (*own, *op.aliases, *twin))


def _description(op: Op) -> Description:
    variants = [
        f"{one.name} {op.stored_params(one.name)}: {' '.join((one.shapes or op.shapes).listed)}"
        for one in op.variants
    ]
    rule = f"rule {op.rule}. {op.notes}".strip()
    return Description(bool(op.truth), bool(op.torch), frozenset(_dtypes(op)), _takes(op), rule, variants)


def _dtypes(op: Op) -> set[str]:
    return {name for variant in op.variants for name in variant.dtypes or op.dtypes}


def _takes(op: Op) -> str:
    left, groups = _dtypes(op), []
    for group, names in _GROUPS.items():
        if left >= set(names):
            left -= set(names)
            groups.append(group)
    parts = [", ".join([*(name for name in DTYPES if name in left), *groups])]
    parts += [f"also covers {', '.join(op.covers)}"] if op.covers else []
    return "; ".join(parts if op.jax else [*parts, "not in this JAX"])
