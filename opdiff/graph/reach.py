"""The objects that a function can reach from its arguments, its closure and its globals."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from opdiff.loading import is_installed

_ATOMS = (str, bytes, int, float, complex, type, type(None))


def reachable(function: Any, arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each object once and the nearest first, with an expression that gives it from `fn` and `args`."""
    seen: dict[int, Any] = {}
    waiting = deque([("args", arguments), ("fn", function)])
    while waiting:
        code, value = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield code, value
            waiting.extend((code + step, one) for step, one in _parts(value) if not isinstance(one, _ATOMS))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Those of an object that may hold a model's state. Loggers, locks and a compiler's objects have none."""
    module = type(value).__module__
    is_plumbing = module.partition(".")[0] in sys.stdlib_module_names or module.startswith(("torch._", "jax"))
    if isinstance(value, ModuleType) or (is_plumbing and not _is_holder(value)):
        return None
    return getattr(value, "__dict__", None)


def _is_holder(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) or hasattr(type(value), "named_modules")


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for at, (key, one) in enumerate(value.items()):
            yield f"[{key!a}]" if isinstance(key, str | int) else f"[<key {at}>]", one
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{at}]", one) for at, one in enumerate(value))
    elif isinstance(value, partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("args", "keywords", "func"))
    elif isinstance(value, MethodType):
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif isinstance(value, CellType):
        with suppress(ValueError):  # It is empty.
            yield ".cell_contents", value.cell_contents
    elif isinstance(value, FunctionType):
        yield from ((".__closure__", value.__closure__), (".__defaults__", value.__defaults__))
        names = () if is_installed(value.__code__.co_filename) else _names_in(value.__code__)
        held = value.__globals__
        yield from ((f".__globals__[{name!a}]", held[name]) for name in names if name in held)
    yield from ((f".__dict__[{name!a}]", one) for name, one in (attributes_of(value) or {}).items())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for one in code.co_consts if isinstance(one, CodeType) for name in _names_in(one))
