"""`-sc`: completion in bash, zsh and fish. The shell scripts are Hydra's, and the candidates are opdiff's."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import TextIO

from hydra._internal.hydra import Hydra
from hydra.plugins.completion_plugin import CompletionPlugin

from opdiff.cli.flags import CHOICES, FIELDS, WITH_VALUE, Flags, read_flags
from opdiff.cli.keys import GROUPS, PATH_KEYS, RUN_DIR, SWEEP_DIR
from opdiff.cli.sources import Sources
from opdiff.errors import Refusal
from opdiff.names import choose
from opdiff.settings import GPU_CARDS, PATHS, SUBJECTS, TPU_CHIPS, FailOn, Screen

_VALUES: dict[str, Sequence[str]] = {
    "framework": SUBJECTS,
    "path": [path for framework in SUBJECTS for path in PATHS[framework]],
    "baseline.path": [path for paths in PATHS.values() for path in paths],
    "fail_on": list(FailOn),
    "screen": list(Screen),
    "lowering.tpu": list(TPU_CHIPS),
    "lowering.gpu": GPU_CARDS,
    "dump": ("true", "false"),
    "trust_programs": ("true", "false"),
}


def complete(flags: Flags, out: TextIO) -> None:
    asked = [
        found for one in flags.overrides if (found := re.fullmatch("(install|uninstall|query)=(.*)", one))
    ]
    if len(asked) != 1:
        raise Refusal('-sc takes install=SHELL or uninstall=SHELL, as in eval "$(opdiff -sc install=bash)".')
    action, shell = asked[0][1], choose("the shell", asked[0][2], ("bash", "zsh", "fish"))
    if action == "query":
        candidates = _query(os.environ.get("COMP_LINE", "opdiff "), flags)
        print(*candidates, sep="\n" if shell == "fish" else " ", file=out)
        return
    (plugin,) = Hydra.get_shell_to_plugin_map(Sources(flags).loader)[shell]
    # Hydra names the command after this, and under `python -m opdiff` would take over Python's completion.
    program, sys.argv[0] = sys.argv[0], "opdiff"
    try:
        with redirect_stdout(out):
            getattr(plugin, action)()
    finally:
        sys.argv[0] = program


def _query(line: str, flags: Flags) -> list[str]:
    *before, word = re.split(r"\s+", line.lstrip())
    flag, equals, _ = word.partition("=")
    start = flag + equals if equals else ""
    if after_flag := bool(before) and FIELDS.get(before[-1]) in WITH_VALUE:
        flag, start = before.pop(), ""
    # A half-typed line is no reason to write into the user's prompt.
    with suppress(Refusal, OSError):
        typed = read_flags([os.path.expandvars(one.strip("'\"")) for one in before[1:]])
        sources = Sources(replace(typed, config_dir=typed.config_dir or flags.config_dir, config_name=None))
        if equals or after_flag:
            values = _values(sources, FIELDS.get(flag) or flag.lstrip("+"), word.removeprefix(start))
            return sorted({start + value for value in values if (start + value).startswith(word)})
        return sorted({name for name in _names(sources, word) if name.startswith(word)})
    return []


def _names(sources: Sources, word: str) -> Iterator[str]:
    if word.startswith("-"):
        yield from (*FIELDS, "--help", "--version")
    elif word.startswith("+"):
        yield from (f"+{group}=" for group in sources.groups if group not in GROUPS)
    else:
        for key in (*sources.groups, *sources.keys, RUN_DIR, SWEEP_DIR):
            # One level at a time, as in Hydra.
            rest, dot, _ = key[len(word) :].partition(".")
            if not key.endswith(".name"):
                yield key[: len(word)] + rest + (dot or "=")


def _values(sources: Sources, key: str, typed: str) -> Sequence[str]:
    if key in PATH_KEYS or key == "config_dir":
        paths = CompletionPlugin.complete_files(typed if os.path.dirname(typed) else f"./{typed}")
        return [
            *(path if typed.startswith("./") else path.removeprefix("./") for path in paths),
            *sources.options(key),
        ]
    if key == "config_name":
        return sources.folder.names if sources.folder else []
    # In a sweep, the value after the last comma.
    earlier = typed[: typed.rfind(",") + 1]
    values = sources.options(key) if key in sources.groups else {**_VALUES, **CHOICES}.get(key, ())
    return [earlier + value for value in values]
