"""Matching the names that people type against the names that exist."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from fnmatch import translate
from functools import lru_cache
from itertools import pairwise

from opdiff.errors import Refusal

# A list may hold a glob, so brackets nest once.
_BRACKETS = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
_BARE_GLOB = re.compile(r"\[(![^\[\],]+|[\d-]*\d-\d[\d-]*|[a-z]-[a-z])\]", re.IGNORECASE)
_SHAPE_PART = r"(scalar|\d+(x\d+)*)"
_SHAPE = re.compile(rf"{_SHAPE_PART}(__{_SHAPE_PART})*", re.ASCII)


def fold(name: str) -> str:
    """Letter case, outer blanks and the choice of `-` or `_` never tell two names apart."""
    folded = name.strip().lower()
    if "[" not in folded:
        return folded.replace("-", "_")
    return re.sub(r"(\[!?)([^\[\]]+)\]|-", _fold_dashes, folded)


def _fold_dashes(found: re.Match[str]) -> str:
    """Between two characters in a glob's brackets, as in `[1-6]`, a dash is a range and stays."""
    return f"{found[1]}{re.sub('^-|-$', '_', found[2])}]" if found[1] else "_"


def matches(name: str, patterns: Iterable[str]) -> bool:
    globs = tuple(patterns)
    return bool(globs and _any_of(globs).match(fold(name)))


@lru_cache(maxsize=1 << 15)  # A known file has globs of its own in each entry.
def _any_of(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(translate(fold(glob)) for glob in globs))


def split_commas(text: str) -> list[str]:
    """The parts between the commas that are outside brackets."""
    cuts = [found.start() for found in re.finditer(f"{_BRACKETS}|,", text) if found[0] == ","]
    return [text[start + 1 : end].strip() for start, end in pairwise([-1, *cuts, len(text)])]


def is_list(text: str) -> bool:
    """`[a,b]` and `[16]` are lists. `[1-6]`, `[!1]` and `[a-c]*[12]` are globs."""
    return bool(re.fullmatch(_BRACKETS, text)) and not _BARE_GLOB.fullmatch(text)


def split_list(text: str) -> list[str]:
    """The names and globs in `a`, `a,b` or `[a,b]`."""
    parts = split_commas(text[1:-1] if is_list(text) else text)
    return [name for part in parts if (name := part.strip("'\""))]


def file_name(text: str) -> str:
    """A name that is safe, and the same, on every file system. Texts that differ get names that differ."""
    name = text.replace("/", "-")
    if re.fullmatch(r"[a-z0-9][a-z0-9_=,.@-]{0,159}", name) and "-" not in text:
        return name
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
    return f"{re.sub(r'[^a-z0-9_=,-]', '_', name.lower())[:100].lstrip('-')}-{digest}"


def is_glob(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


def is_shape(label: str) -> bool:
    return _SHAPE.fullmatch(label) is not None


def check_shape(pattern: str) -> None:
    if not (is_glob(pattern) or is_shape(fold(pattern))):
        raise Refusal(f'"{pattern}" is not a shape. Write scalar, 4099, 4x4, 4x8__8x4 or a glob.')


def dtype_meant(typed: str, aliases: Mapping[str, str]) -> str:
    bare = fold(typed).rpartition(".")[2]
    return aliases.get(bare, bare)


def suggestion(typed: str, names: Collection[str], likeness: float = 0.6) -> str:
    """A sentence that offers the nearest name, with a leading blank; empty if none is near."""
    swapped_letters = [name for name in names if sorted(fold(name)) == sorted(fold(typed))]
    nearest = swapped_letters or get_close_matches(fold(typed), list(names), 1, likeness)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def choose(what: str, typed: str, names: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
    """The one name that `typed` means. An alias counts only if its name is among `names`."""
    spellings = {alias: name for alias, name in (aliases or {}).items() if name in names}
    spellings |= {fold(name): name for name in names}
    if fold(typed) not in spellings:
        raise Refusal(f'{what} cannot be "{typed}".{suggestion(typed, names)} It takes {", ".join(names)}.')
    return spellings[fold(typed)]


def select(what: str, patterns: Iterable[str], names: Collection[str], hint: str = "") -> list[str]:
    """The names that the patterns match, in the order of `names`. Each pattern must match one."""
    patterns = list(patterns)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            way_out = hint or f"There are {', '.join(names)}."
            raise Refusal(f'no {what} matches "{pattern}".{suggestion(pattern, names)} {way_out}')
    return [name for name in names if matches(name, patterns)]
