"""The ops that a typed name means, in any of the spellings that people know."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from opdiff.errors import Refusal
from opdiff.names import fold, is_glob, matches, suggestion
from opdiff.ops.catalogue import LIBRARY_EXCLUDED, SAME_AS
from opdiff.ops.record import Op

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


def _tables(ops: Mapping[str, Op]) -> list[dict[str, list[str]]]:
    """JAX's names, and then PyTorch's, each with the ops that it means."""
    ours: dict[str, list[str]] = defaultdict(list)
    theirs: dict[str, list[str]] = defaultdict(list)
    named = [(alias, op) for alias, op in SAME_AS.items() if op in ops]
    for op in ops.values():
        own = [op.name] if op.in_library else [f"jax.lax.{one}" for one in (op.name, *op.covers)]
        twin = [f"torch.{op.torch}"] if isinstance(op.torch, str) else []
        named += [(alias, op.name) for alias in (*own, *op.aliases, *twin)]
    for alias, name in named:
        for ending in _endings(alias):
            (theirs if alias.startswith("torch.") else ours)[ending].append(name)
    return [ours, theirs]


def ops_named(typed: str, ops: Mapping[str, Op], stored: Collection[str], with_library: bool) -> list[str]:
    """An op's own name wins, a plugin's too. Without a dot, a glob only reaches the library if told to."""
    pattern, names = _spelled(typed), dict.fromkeys([*ops, *stored])
    found = [name for name in names if matches(name, [typed, pattern])]
    if is_glob(pattern) and not with_library and "." not in pattern:
        found = [name for name in found if name in stored or not ops[name].in_library] or found
    if found:
        return found
    tables = _tables(ops)
    for table in tables:
        if pattern in table:
            return list(dict.fromkeys(table[pattern]))
    reason = next((why for name, why in LIBRARY_EXCLUDED.items() if pattern in _endings(name)), "")
    near = f" It is left out: {reason}." if reason else suggestion(typed, [*names, *tables[0]], _NEAR)
    raise Refusal(
        f'no op matches "{typed}".{near} `opdiff mode=list` shows them all, '
        "and model= checks any function of yours."
    )
