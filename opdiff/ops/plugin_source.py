"""A digest of the plugins' source, with that of the user's other modules that they import."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from opdiff.loading import is_installed


def plugin_digest(plugins: Sequence[str]) -> str:
    """Imports are read from the source, so those inside a function count too. Other libraries do not."""
    packages = {name.partition(".")[0] for name in plugins}
    sources: dict[str, bytes] = {}
    waiting, seen = list(plugins), set(plugins)
    while waiting:
        for spec in _specs(waiting.pop(), packages):
            if spec.name not in sources and spec.has_location and spec.origin:
                sources[spec.name] = Path(spec.origin).read_bytes().replace(b"\r\n", b"\n")
                waiting += (fresh := set(_imports(spec, sources[spec.name])) - seen)
                seen |= fresh
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


def _specs(name: str, packages: set[str]) -> Iterator[ModuleSpec]:
    """Of a module and the packages around it, without importing any."""
    top, *parts = name.split(".")
    spec = None
    if top not in (*sys.stdlib_module_names, "opdiff"):
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)
    if spec is None or (top not in packages and is_installed(spec.origin or "")):
        return
    yield spec
    for part in parts:
        if not (spec := PathFinder.find_spec(f"{spec.name}.{part}", spec.submodule_search_locations or [])):
            return
        if top not in packages and is_installed(spec.origin or ""):
            return
        yield spec


def _imports(spec: ModuleSpec, source: bytes) -> Iterator[str]:
    with suppress(SyntaxError, ValueError, ImportError):  # An extension, or a module that is never imported.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (one.name for one in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
                yield from (f"{module}.{one.name}" for one in node.names)
