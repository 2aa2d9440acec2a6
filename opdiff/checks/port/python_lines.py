"""The line that works out a number in plain Python, where no op shows it."""

import ast
import linecache
from contextlib import suppress

from opdiff.checks.port.mistake import Mistake
from opdiff.graph import source_of, users_frame
from opdiff.graph.alignment.frontier import Frontier
from opdiff.loading import is_installed


def python_line(frontier: Frontier, at: int) -> str:
    """The line that works out a number which this node gets from Python, or else the one that passes it."""
    node, passing = frontier.port.nodes[at], passing_line(frontier, at)
    file, _, line = passing.rpartition(":")
    with_ops = {source_of([one]) for one in frontier.port.frames}
    earlier = _assignments_read(file, int(line or 0), node.place.call.partition("(")[0].rpartition(".")[2])
    plain = [one for one in earlier if f"{file}:{one}" not in with_ops]
    return f"{file}:{max(plain)}" if plain else passing


def passing_line(frontier: Frontier, at: int) -> str:
    """The node's own line. In a helper that the original calls too, its numbers come from the caller."""
    stack = frontier.port.nodes[at].place.stack
    frame = users_frame(stack)
    if frontier.port.source(at) in frontier.their_lines and not is_installed(frame):
        frame = next((one for one in stack if one not in frontier.original.frames), frame)
    return source_of([frame])


def trace_number(frontier: Frontier, mistake: Mistake) -> None:
    """A number that was confirmed at its use is named there, with the line that works it out."""
    mistake.source = passing_line(frontier, mistake.ours)
    if (line := python_line(frontier, mistake.ours)) != mistake.source:
        mistake.facts["worked_out"] = [line]


def _assignments_read(file: str, line: int, op: str) -> list[int]:
    """The earlier lines of its function that do arithmetic for a variable which this op gets."""
    with suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(file)))
        functions = (one for one in ast.walk(tree) if isinstance(one, ast.FunctionDef))
        around = (one for one in functions if one.lineno < line <= (one.end_lineno or 0))
        parts = list(ast.walk(max(around, key=lambda one: one.lineno)))
        read = _names_passed([one for one in parts if getattr(one, "lineno", 0) == line], op)
        return [
            one.lineno
            for one in parts
            if isinstance(one, ast.Assign | ast.AugAssign)
            and one.lineno < line
            and any(map(_is_arithmetic, ast.walk(one.value)))
            and read & _names(list(ast.walk(one)), ast.Store)
        ]
    return []


def _names_passed(parts: list[ast.AST], op: str) -> set[str]:
    """Where a line does arithmetic of its own on a variable, as in `n - 1`, that is the likelier mistake."""
    parts = next((list(ast.walk(one)) for one in parts if op and _called(one) == op), parts)
    pairs = ((one.left, one.right) for one in parts if isinstance(one, ast.BinOp))
    changed = [one for pair in pairs if any(isinstance(one, ast.Constant) for one in pair) for one in pair]
    return _names(parts, ast.Load) - _names(list(changed), ast.Load)


def _names(parts: list[ast.AST], use: type[ast.expr_context]) -> set[str]:
    return {one.id for one in parts if isinstance(one, ast.Name) and isinstance(one.ctx, use)}


def _is_arithmetic(part: ast.AST) -> bool:
    return isinstance(part, ast.BinOp | ast.IfExp) or _called(part) in ("min", "max")


def _called(part: ast.AST) -> str:
    return ast.unparse(part.func).rpartition(".")[2] if isinstance(part, ast.Call) else ""
