"""Which equations the outputs depend on."""

from typing import Any

from opdiff.model import jaxprs

Flags = tuple[bool, ...]


def has_effects(equation: Any) -> bool:
    """Such as a write to a reference. A print changes no number."""
    return any(not type(one).__name__.endswith("DebugEffect") for one in equation.effects)


class Liveness:
    def __init__(self) -> None:
        self._known: dict[tuple[Any, Flags], tuple[dict[Any, Flags], Flags]] = {}

    def of(self, program: Any, used: Flags) -> dict[Any, Flags]:
        """For each equation, which of its results are needed for the `used` outputs of the program."""
        return self._analysed(program, used)[0]

    def _analysed(self, program: Any, used: Flags) -> tuple[dict[Any, Flags], Flags]:
        """With the same flags for the program's arguments."""
        jaxpr, _ = jaxprs.opened(program)
        if (jaxpr, used) not in self._known:
            live, results = _flagged(jaxpr.outvars, used), {}
            for equation in reversed(jaxpr.eqns):
                wanted = tuple(name in live for name in equation.outvars)
                results[equation], operands = self._through(equation, wanted)
                live |= _flagged(equation.invars, operands)
            self._known[jaxpr, used] = results, tuple(name in live for name in jaxpr.invars)
        return self._known[jaxpr, used]

    def _arguments(self, program: Any, used: Flags) -> Flags:
        return self._analysed(program, used)[1]

    def _through(self, equation: Any, used: Flags) -> tuple[Flags, Flags]:
        """The flags of its results, which for a loop include what later rounds need, and of its operands."""
        name, params = equation.primitive.name, equation.params
        is_live = any(used) or has_effects(equation)
        if is_live and (inner := jaxprs.called(equation)) is not None:
            return used, self._arguments(inner, used)
        if is_live and name == "cond":
            branches = (self._arguments(one, used) for one in params["branches"])
            return used, (True, *map(any, zip(*branches, strict=True)))
        if is_live and name == "scan":
            return self._loop(params["jaxpr"], used, *jaxprs.scan_counts(equation))
        if is_live and name == "while":
            tested, fixed = self._arguments(params["cond_jaxpr"], (True,)), params["cond_nconsts"]
            used = _either(used, tested[fixed:])
            used, operands = self._loop(params["body_jaxpr"], used, params["body_nconsts"], len(used))
            return used, (*tested[:fixed], *operands)
        return used, (is_live,) * len(equation.invars)

    def _loop(self, body: Any, used: Flags, fixed: int, carried: int) -> tuple[Flags, Flags]:
        while True:
            operands = self._arguments(body, used)
            carry = _either(used[:carried], operands[fixed : fixed + carried])
            if carry == used[:carried]:
                return used, (*operands[:fixed], *carry, *operands[fixed + carried :])
            used = (*carry, *used[carried:])


def _either(left: Flags, right: Flags) -> Flags:
    return tuple(map(any, zip(left, right, strict=True)))


def _flagged(names: Any, flags: Flags) -> set[Any]:
    return set(jaxprs.variables([name for name, flag in zip(names, flags, strict=True) if flag]))
