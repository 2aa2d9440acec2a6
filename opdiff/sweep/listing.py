"""`mode=list`: what the catalogue covers, and what it leaves out."""

from opdiff.cases import DTYPES
from opdiff.cases.dtypes import COMPLEX, FLOATS, INTEGERS, SIGNED, UNSIGNED
from opdiff.kinds.selection import NothingSelected, check_names, chosen_ops
from opdiff.ops.catalogue import EXCLUDED, LIBRARY_EXCLUDED, catalogue
from opdiff.ops.record import Op
from opdiff.report.console import aligned
from opdiff.settings import Settings
from opdiff.terminal import Terminal

_GROUPS = {
    "floats": FLOATS,
    "float8s": tuple(name for name in FLOATS if DTYPES[name].bits == 8),
    "signed float8s": tuple(name for name in FLOATS if DTYPES[name].bits == 8 and DTYPES[name].has_zero),
    "complex": COMPLEX,
    "integers": INTEGERS,
    "signed integers": SIGNED,
    "unsigned integers": UNSIGNED,
}
_FEW = 8


def show_catalogue(settings: Settings, terminal: Terminal) -> None:
    every = catalogue(settings.plugins)
    selection = check_names(settings.selection, every)
    ops = [
        op
        for op in chosen_ops(selection, every)
        if not selection.dtypes or set(selection.dtypes) & _dtypes(op)
    ]
    if not ops:
        raise NothingSelected("no op has all of these filters.")
    rows = [
        [op.name, op.category, "truth" if op.truth else "-", "torch" if op.torch else "-", _describe(op)]
        for op in sorted(ops, key=lambda op: (op.category, op.name))
    ]
    for line in aligned([["op", "category", "truth", "twin", "dtypes"], *rows], widest=32):
        terminal.say(line)
    for op in ops if len(ops) <= _FEW else ():
        terminal.say()
        terminal.say(f"{op.name}: rule {op.rule}. {op.notes}".strip(), "bold")
        for variant in op.variants:
            shapes = " ".join((variant.shapes or op.shapes).listed)
            terminal.say(f"  {variant.name} {op.stored_params(variant.name)}: {shapes}")
    if len(ops) == len(every):
        terminal.say()
        terminal.say("Functions of jax.lax and of the library that are excluded", "bold")
        for line in aligned([*sorted(EXCLUDED.items()), *sorted(LIBRARY_EXCLUDED.items())], widest=32):
            terminal.say(line)
    terminal.say()
    terminal.say(f"{len(ops)} of {len(every)} ops. ops=NAME shows an op's variants and shapes.")


def _dtypes(op: Op) -> set[str]:
    return {name for variant in op.variants for name in variant.dtypes or op.dtypes}


def _describe(op: Op) -> str:
    left, groups = _dtypes(op), []
    for group, names in _GROUPS.items():
        if left >= set(names):
            left -= set(names)
            groups.append(group)
    parts = [", ".join([*(name for name in DTYPES if name in left), *groups])]
    parts += [f"also covers {', '.join(op.covers)}"] if op.covers else []
    return "; ".join(parts if op.jax else [*parts, "not in this JAX"])
