"""From the arguments to one Hydra configuration for each point of a multirun."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from opdiff.cli.configure import choose_options, configure, unquoted
from opdiff.cli.flags import read_flags
from opdiff.cli.keys import HYDRA_VALUES, RUN_MODE, SWEEP_PARAMS, check_hydras, is_hydras
from opdiff.cli.sources import Layer, Sources, without_hydra
from opdiff.errors import Refusal, first_line
from opdiff.names import fold, matches, split_commas, suggestion

NOW_VARIABLE = "OPDIFF_NOW"
"""In the environment, the time that `${now:...}` gives, so that two processes can agree on a folder."""
_SWEEP_FUNCTION = re.compile(r"(range|choice|sort|shuffle|glob)\(.*\)")


@dataclass(frozen=True)
class Point:
    config: dict[str, Any]
    swept: tuple[str, ...]
    """Its own value of each key that has several."""
    unresolved: dict[str, Any]
    options: dict[str, str | None]
    multirun: bool
    now: datetime


def compose_points(arguments: Sequence[str]) -> list[Point]:
    flags = read_flags(arguments)
    sources = Sources(flags)
    with _resolving() as now:
        given = dict(_split(argument, sources) for argument in flags.overrides)
        typed = {key: text for key, text in given.items() if not is_hydras(key) or key in HYDRA_VALUES}
        single = {key: text for key, text in typed.items() if not _may_sweep(text)}
        in_files = _sweep_keys(choose_options(sources, single).layers)
        multirun, typed = _with_sweep(sources, flags.multirun, in_files, given, typed)
        values = {key: _values(sources, key, text, multirun) for key, text in typed.items()}
        points = []
        for combination in product(*values.values()):
            chosen = dict(zip(values, combination, strict=True))
            choices = choose_options(sources, chosen)
            if _sweep_keys(choices.layers) != in_files:
                raise Refusal("a swept option cannot set hydra.mode or hydra.sweeper.params. Run it alone.")
            _check_typed_keys(sources, chosen, choices.layers)
            config = configure(sources, chosen, choices, multirun)
            swept = tuple(f"{key}={text}" for key, text in chosen.items() if len(values[key]) > 1)
            resolved, unresolved = without_hydra(config, resolve=True), without_hydra(config)
            points.append(Point(resolved, swept, unresolved, choices.options, multirun, now))
        return points


@contextmanager
def _resolving() -> Iterator[datetime]:
    """Every point gets the same `${now:...}`, and a caller that uses Hydra gets its own state back."""
    try:
        now = datetime.fromisoformat(os.environ.get(NOW_VARIABLE) or datetime.now().isoformat())
    except ValueError:
        raise Refusal(f"{NOW_VARIABLE} is not a time. Write one such as 2030-01-31T12:00:00.") from None
    callers = HydraConfig.instance().cfg
    OmegaConf.register_new_resolver("now", lambda pattern: now.strftime(pattern), replace=True)
    try:
        yield now
    except OmegaConfBaseException as error:
        raise Refusal(f"a setting cannot be resolved: {first_line(error)}") from error
    finally:
        HydraConfig.instance().cfg = callers
        setup_globals()


def _split(argument: str, sources: Sources) -> tuple[str, str]:
    typed, equals, text = argument.partition("=")
    # Hydra's `+key` would add a misspelt key in silence.
    key = sources.spelling(typed.lstrip("+-~"))
    if typed.startswith("~"):
        raise Refusal(f'"{argument}" is not a setting. To take back what a file sets, write {key}=null.')
    if not equals or typed.startswith("-"):
        known = key in sources.keys or key in sources.groups
        example = f"{key}={text or 'VALUE'}" if known else "KEY=VALUE, and lists as [a,b] with no blanks"
        raise Refusal(f'"{argument}" is not a setting. Write {example}; `opdiff --help` has examples.')
    if is_hydras(key):
        check_hydras(key, unquoted(text))
    return key, text


def _check_typed_keys(sources: Sources, typed: Mapping[str, str], layers: Sequence[Layer]) -> None:
    in_files = [key for layer in layers for key in layer.values]
    # A name follows from its option.
    keys = [key for key in (*sources.groups, *sources.keys, *in_files) if not key.endswith(".name")]
    for key in typed:
        if key not in keys and not is_hydras(key):
            raise Refusal(f'there is no key "{key}".{suggestion(key, keys)} `opdiff --help` shows them all.')


def _sweep_keys(layers: Sequence[Layer]) -> dict[str, Any]:
    found = {key: value for layer in layers for key, value in layer.file.hydra.items()}
    return {key: value for key, value in found.items() if key == RUN_MODE or key.startswith(SWEEP_PARAMS)}


def _with_sweep(
    sources: Sources, flag: bool, in_files: Mapping[str, Any], given: Mapping[str, str], typed: dict[str, str]
) -> tuple[bool, dict[str, str]]:
    """Whether this is a multirun, and the typed keys over those of `hydra.sweeper.params`."""
    keys = {**in_files, **given}
    params = dict(
        _split(f"{key.removeprefix(SWEEP_PARAMS)}={value}", sources)
        for key, value in keys.items()
        if key.startswith(SWEEP_PARAMS)
    )
    if flag or fold(str(keys.get(RUN_MODE))) == "multirun":
        return True, params | typed
    if params.keys() - typed.keys() and RUN_MODE not in given:
        raise Refusal("hydra.sweeper.params needs a multirun. Add -m, or hydra.mode=RUN to leave it unused.")
    return False, typed


def _may_sweep(text: str) -> bool:
    return "," in text or bool(_SWEEP_FUNCTION.fullmatch(text))


def _values(sources: Sources, key: str, text: str, multirun: bool) -> list[str]:
    if not multirun or is_hydras(key):
        if key in sources.groups and text.startswith("glob("):
            raise Refusal(f"{key}={text} is a sweep. Add -m.")
        return [text]
    if not _SWEEP_FUNCTION.fullmatch(text):
        quoted = unquoted(text) != text and "," + text[0] not in text
        return [text] if quoted else list(dict.fromkeys(split_commas(text)))
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        glob = override.value()
        return (
            _globbed(sources, key, glob) if isinstance(glob, Glob) else list(override.sweep_string_iterator())
        )
    except HydraException as error:
        raise Refusal(f"{key}={text} is not a sweep: {first_line(error)}") from error


def _globbed(sources: Sources, key: str, glob: Glob) -> list[str]:
    if key not in sources.groups:
        groups = ", ".join(sources.groups)
        raise Refusal(
            f"glob() sweeps a group ({groups}), and {key} is none. A filter takes a glob such as exp*."
        )
    options = sources.options(key)
    names = [name for name in options if matches(name, glob.include) and not matches(name, glob.exclude)]
    if not names:
        raise Refusal(f"the glob leaves no option of {key}. There are {', '.join(options)}.")
    return names
