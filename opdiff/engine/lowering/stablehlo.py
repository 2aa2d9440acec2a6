"""Reading StableHLO as text: what in it is no difference, and what in it deserves a remark."""

import math
import re
from collections import Counter
from functools import cache

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_ALIAS = re.compile(r"^(#loc\d*) = (.*)\n?", re.M)
# A location is an alias, or a name or file with at most one location within it.
_LOCATION = re.compile(rf" loc\((?:{_QUOTED}|\((?:{_QUOTED}|[^()])*\)|[^()])*\)")
_DEFINED = re.compile(
    r"^\s*(?:module|func\.func (?:public|private)|sdy\.mesh) (@[\w.$-]+|@" + _QUOTED + ")", re.M
)
_SYMBOL = re.compile(r"@[\w.$-]+|@" + _QUOTED)
_RESULT_NAMES = re.compile(rf" \{{jax\.result_info = {_QUOTED}\}}|jax\.result_info = {_QUOTED}, ")
_OPERATION = re.compile(r'^\s*(?:%\S+ = )"?((?:stablehlo|chlo|mhlo)\.\w+).* loc\((#loc\d*|unknown)\)$', re.M)
_TENSOR = r"tensor<((?:\d+x)+)(complex<)?[a-z]+(\d+)"
_CONSTANT = re.compile(rf'constant dense<["\[].*> : {_TENSOR}')
# JAX 0.12 hands a large constant to the program as a hidden argument.
_HOISTED = re.compile(rf"{_TENSOR}\w*>+ \{{[^}}]*jax\.const = true")
_PARTITIONS = re.compile(r"mhlo\.num_partitions = (\d+)")


def without_locations(text: str) -> str:
    return _LOCATION.sub("", _ALIAS.sub("", text))


def canonical(text: str) -> list[str]:
    """Its lines without comments and source locations, and with generated names numbered in order."""
    text = _RESULT_NAMES.sub("", without_locations(text))
    names = {name: f"@symbol{number}" for number, name in enumerate(dict.fromkeys(_DEFINED.findall(text)))}
    text = _SYMBOL.sub(lambda symbol: names.get(symbol[0], symbol[0]), text)
    return [line.rstrip() for line in text.splitlines() if line.strip() and not line.startswith("//")]


def partitions(text: str) -> int:
    return int(found[1]) if (found := _PARTITIONS.search(text)) else 1


def largest_constant(text: str) -> int:
    """In bytes. A constant that is written as one repeated value does not count."""
    sizes = [
        math.prod(map(int, dims.split("x")[:-1])) * math.ceil(int(bits) / 8) * (2 if is_complex else 1)
        for dims, is_complex, bits in (*_CONSTANT.findall(text), *_HOISTED.findall(text))
    ]
    return max(sizes, default=0)


def without_source(text: str) -> Counter[str]:
    """The operations that a profile could not lead back to a line.

    One in a private function needs only a name, since it takes its line from the call.
    """
    aliases = dict(_ALIAS.findall(text))

    @cache
    def names_a_file(alias: str) -> bool:
        location = aliases.get(alias, "")
        return bool(re.search(r'":\d+', location)) or any(map(names_a_file, re.findall(r"#loc\d*", location)))

    main, _, private = text.partition("func.func private")
    unnamed = [one for one in _OPERATION.findall(private) if '"' not in aliases.get(one[1], "")]
    operations = [*_OPERATION.findall(main), *unnamed]
    return Counter(
        name for name, alias in operations if name != "stablehlo.constant" and not names_a_file(alias)
    )
