"""All ops: those of the family modules, and those of the user's plugins."""

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache
from types import ModuleType

from opdiff.errors import Refusal, first_line
from opdiff.ops import families
from opdiff.ops.library import families as library
from opdiff.ops.record import MalformedOp, Op


def _modules_of(package: ModuleType) -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]


def _gathered(package: ModuleType, table: str) -> dict[str, str]:
    return {key: text for module in _modules_of(package) for key, text in getattr(module, table, {}).items()}


def by_name(ops: Iterable[Op]) -> dict[str, Op]:
    named: dict[str, Op] = {}
    for op in ops:
        if not isinstance(op, Op):
            raise MalformedOp(f"OPS holds {op!r}, which is not an Op")
        if named.setdefault(op.name, op) is not op:
            raise MalformedOp(f'op "{op.name}", field "name": another op has this name')
    return named


BUILT_IN = by_name(
    op for package in (families, library) for module in _modules_of(package) for op in module.OPS
)
EXCLUDED: Mapping[str, str] = _gathered(families, "EXCLUDED")
"""Functions of `jax.lax` that have no op, each with its reason."""
LIBRARY_EXCLUDED: Mapping[str, str] = _gathered(library, "EXCLUDED")
"""The same for the library's modules."""
SAME_AS: Mapping[str, str] = _gathered(library, "SAME_AS")
"""Functions of the library that only call a function of `jax.lax`, each with that op's name."""


@cache
def catalogue(plugins: tuple[str, ...] = ()) -> Mapping[str, Op]:
    ops = BUILT_IN
    for plugin in plugins:
        try:
            ops = by_name([*ops.values(), *importlib.import_module(plugin).OPS])
        except Exception as error:
            raise Refusal(f'plugin "{plugin}" cannot be loaded: {first_line(error)}') from error
    return ops
