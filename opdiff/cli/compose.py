"""From `KEY=VALUE` arguments to one Hydra configuration for each point of a multirun."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import product
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from opdiff.errors import Refusal, first_line
from opdiff.names import choose, fold, suggestion

_GROUPS = ("mode", "backend", "baseline", "suite", "cluster")
_BASELINE_BACKEND = "baseline.backend"
_ALIASES = {"cuda": "gpu", "rocm": "gpu", "pytorch": "torch", "tensorflow": "tf", "record": "jax-only"}
_FOLDER_KEYS = ("out", "dump_dir", "report_dir", "from_dumps", "cache_dir", "lowering.dir")
_PATH_KEYS = (*_FOLDER_KEYS, "known", "accept", "model", "baseline.model")
_MULTIRUN = ("-m", "--multirun")
_SWEEP_FUNCTION = re.compile(r"(range|choice|sort|shuffle)\(.*\)")
_OUTER_COMMA = re.compile(r",(?![^\[]*\])")


@dataclass(frozen=True)
class Point:
    config: dict[str, Any]
    swept: tuple[str, ...]
    """Its own value of each key that has several."""


def compose_points(arguments: Sequence[str]) -> list[Point]:
    multirun = bool(set(_MULTIRUN) & set(arguments))
    with initialize_config_module("opdiff.conf", version_base="1.3"):
        plain = compose("config")
        backend_keys = [_BASELINE_BACKEND, *_leaves(plain.backend, f"{_BASELINE_BACKEND}.")]
        keys = [*_GROUPS, *_leaves(plain), *backend_keys]
        keys = [key for key in dict.fromkeys(keys) if not key.endswith(".name")]
        typed = dict(_split(argument, keys) for argument in arguments if argument not in _MULTIRUN)
        choices = {key: _choices(key, text) if multirun else [text] for key, text in typed.items()}
        points = []
        for values in product(*choices.values()):
            chosen = dict(zip(choices, values, strict=True))
            swept = tuple(f"{key}={text}" for key, text in chosen.items() if len(choices[key]) > 1)
            points.append(Point(_configure(chosen), swept))
        return points


def show_config(point: Point) -> str:
    return OmegaConf.to_yaml(point.config)


def _leaves(config: DictConfig, prefix: str = "") -> Iterator[str]:
    for key, value in config.items_ex(resolve=False):
        if isinstance(value, DictConfig):
            yield from _leaves(value, f"{prefix}{key!s}.")
        else:
            yield f"{prefix}{key!s}"


def _split(argument: str, keys: Sequence[str]) -> tuple[str, str]:
    typed, equals, text = argument.partition("=")
    # Hydra's `+key` would add a misspelt key in silence.
    key = fold(typed.lstrip("+-"))
    if not equals or typed.startswith("-"):
        example = (
            f"{key}={text or 'VALUE'}" if key in keys else "KEY=VALUE, and lists as [a,b] with no blanks"
        )
        raise Refusal(f'"{argument}" is not a setting. Write {example}; `opdiff --help` has examples.')
    if key not in keys:
        raise Refusal(f'there is no key "{typed}".{suggestion(key, keys)} `opdiff --help` shows them all.')
    return key, text


def _choices(key: str, text: str) -> list[str]:
    if not _SWEEP_FUNCTION.fullmatch(text):
        quoted = _unquoted(text) != text and "," + text[0] not in text
        return [text] if quoted else list(dict.fromkeys(part.strip() for part in _OUTER_COMMA.split(text)))
    try:
        return list(OverridesParser.create().parse_override(f"key={text}").sweep_string_iterator())
    except HydraException as error:
        raise Refusal(f"{key}={text} is not a sweep: {first_line(error)}") from error


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _option(key: str, text: str) -> str:
    group = key.rpartition(".")[2]
    names = sorted(file.name.removesuffix(".yaml") for file in files("opdiff.conf").joinpath(group).iterdir())
    if "," in text:
        raise Refusal(f"{key} takes one value. To run each of {text} in turn, add -m.")
    aliases = {alias: name for alias, name in _ALIASES.items() if name in names}
    return choose(key, _unquoted(text), names, aliases)


def _configure(chosen: Mapping[str, str]) -> dict[str, Any]:
    """Values stay the text that was typed, since Hydra's grammar rejects many paths. `convert` reads them."""
    groups = [f"{key}={_option(key, text)}" for key, text in chosen.items() if key in _GROUPS]
    config = compose("config", groups)
    values = {key: text for key, text in chosen.items() if key not in (*_GROUPS, _BASELINE_BACKEND)}
    own = {key: values.pop(key) for key in list(values) if key.startswith(_BASELINE_BACKEND)}
    _update(config, values)
    if _BASELINE_BACKEND in chosen:
        backend = compose(
            "config", [f"backend={_option(_BASELINE_BACKEND, chosen[_BASELINE_BACKEND])}"]
        ).backend
    elif config.baseline.name != "jax" and config.backend.name == "tpu":
        backend = compose("config", ["backend=cpu"]).backend
    else:
        backend = config.backend
    config.baseline.backend = backend
    _update(config, own)
    try:
        return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise Refusal(f"a setting cannot be resolved: {first_line(error)}") from error


def _update(config: DictConfig, values: Mapping[str, str]) -> None:
    for key, text in values.items():
        try:
            OmegaConf.update(config, key, _unquoted(text if key in _PATH_KEYS else text.strip()), merge=False)
        except OmegaConfBaseException as error:
            raise Refusal(f"{key} cannot be {text!r}: {first_line(error)}") from error
