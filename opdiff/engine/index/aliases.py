"""The ops that a typed name means, in any of the spellings that people know."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from opdiff.engine.index.data import Names
from opdiff.errors import Refusal
from opdiff.names import fold, is_glob, matches, suggestion

_SPELLINGS = {"jax.numpy.": "jnp.", "f.": "torch.nn.functional.", "nn.functional.": "torch.nn.functional."}
_SPELLINGS |= {"lax.": "jax.lax.", "jsp.": "jax.scipy."}
_NEAR = 0.8


def _spelled(name: str) -> str:
    name = fold(name)
    return next(
        (full + name.removeprefix(short) for short, full in _SPELLINGS.items() if name.startswith(short)),
        name,
    )


def _endings(name: str) -> Iterator[str]:
    parts = fold(name).split(".")
    return (".".join(parts[at:]) for at in range(len(parts)))


def _tables(names: Names) -> list[dict[str, list[str]]]:
    """JAX's names, and then PyTorch's, each with the ops that it means."""
    ours: dict[str, list[str]] = defaultdict(list)
    theirs: dict[str, list[str]] = defaultdict(list)
    for alias, name in names.aliases:
        for ending in _endings(alias):
            (theirs if alias.startswith("torch.") else ours)[ending].append(name)
    return [ours, theirs]


def ops_named(typed: str, names: Names, stored: Collection[str], with_library: bool) -> list[str]:
    """An op's own name wins, a plugin's too. Without a dot, a glob only reaches the library if told to."""
    pattern, ops = _spelled(typed), dict.fromkeys([*names.categories, *stored])
    found = [name for name in ops if matches(name, [typed, pattern])]
    if is_glob(pattern) and not with_library and "." not in pattern:
        found = [name for name in found if name in stored or name not in names.in_library] or found
    if found:
        return found
    tables = _tables(names)
    for table in tables:
        if pattern in table:
            return list(dict.fromkeys(table[pattern]))
    reason = next((why for name, why in names.left_out.items() if pattern in _endings(name)), "")
    near = f" It is left out: {reason}." if reason else suggestion(typed, [*ops, *tables[0]], _NEAR)
    raise Refusal(
        f'no op matches "{typed}".{near} `opdiff mode=list` shows them all, '
        "and model= checks any function of yours."
    )
