"""`mode=list`: what the catalogue covers, and what it leaves out."""

from opdiff.engine.index.data import Index
from opdiff.engine.index.resolve import NothingSelected, is_allowed, resolved
from opdiff.settings import Settings
from opdiff.terminal import Terminal, aligned

_FEW = 8


def show_catalogue(index: Index, settings: Settings, terminal: Terminal) -> None:
    selection, categories = resolved(settings.selection, index.names), index.names.categories
    ops = {
        name: op
        for name, op in index.descriptions.items()
        if is_allowed(name, selection.ops)
        and (op.has_twin or settings.subject.framework == "jax")
        and is_allowed(categories[name], selection.categories)
        and any(is_allowed(dtype, selection.dtypes) for dtype in op.dtypes)
    }
    if not ops:
        twin = "" if settings.subject.framework == "jax" else " and a twin for framework=torch"
        raise NothingSelected(f"no op has all of these filters{twin}.")
    rows = [
        [name, categories[name], "truth" if op.has_truth else "-", "torch" if op.has_twin else "-", op.takes]
        for name, op in sorted(ops.items(), key=lambda item: (categories[item[0]], item[0]))
    ]
    for line in aligned([["op", "category", "truth", "twin", "dtypes"], *rows], widest=32):
        terminal.say(line)
    for name, op in ops.items() if len(ops) <= _FEW else ():
        terminal.say()
        terminal.say(f"{name}: {op.rule}", "bold")
        for line in op.variants:
            terminal.say(f"  {line}")
    if len(ops) == len(categories):
        terminal.say()
        terminal.say("Functions of jax.lax and of the library that are excluded", "bold")
        for line in aligned(index.excluded, widest=32):
            terminal.say(line)
    terminal.say()
    terminal.say(f"{len(ops)} of {len(categories)} ops. ops=NAME shows an op's variants and shapes.")
