"""One configuration: the command line over the files over the defaults."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from opdiff.cli.keys import BASELINE_BACKEND, GROUPS, PATH_KEYS, RUN_DIR, SWEEP_DIR, is_hydras, leaves
from opdiff.cli.sources import Layer, Sources, without_hydra
from opdiff.errors import Refusal, first_line
from opdiff.names import fold, suggestion
from opdiff.settings import PATHS

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:)?\s*\.*([\w.-]+)")
_MOST_ROUNDS = 10


@dataclass(frozen=True)
class Choices:
    options: dict[str, str | None]
    """For each group that the command line or a file's plain value chooses."""
    layers: list[Layer]


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def choose_options(sources: Sources, typed: Mapping[str, str]) -> Choices:
    """A file may choose an option whose own file chooses more, so this goes on until nothing changes."""
    given = {
        key: None if fold(text) == "null" and key not in GROUPS else sources.option(key, unquoted(text))
        for key, text in typed.items()
        if sources.chooses(key, text)
    }
    options = given
    for _ in range(_MOST_ROUNDS):
        layers = sources.layers(options)
        last: dict[str, Layer] = {}
        for layer in layers:
            last = {group: one for group, one in last.items() if group not in layer.file.overridden}
            last |= dict.fromkeys(layer.file.options, layer)
        chosen: dict[str, str | None] = {}
        for group, layer in last.items():
            if group not in given:
                text = layer.file.options[group]
                if "${" in text:
                    text = _interpolated(text, sources.compose(options), _values(sources, typed))
                chosen[group] = sources.option(group, text, f" in {layer.file.path}")
        if chosen | given == options:
            return Choices(options, layers)
        options = chosen | given
    raise Refusal("the config files choose each other's options in a circle. Choose each group in one file.")


def _interpolated(text: str, config: DictConfig, values: Mapping[str, str]) -> str:
    _update(config, {**values, "_option": text})
    return str(config._option.name if isinstance(config._option, DictConfig) else config._option)


def _values(sources: Sources, typed: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in typed.items() if not sources.chooses(key, text)}


def configure(sources: Sources, typed: Mapping[str, str], choices: Choices, multirun: bool) -> DictConfig:
    """Values stay the text that was typed, since Hydra's grammar rejects many paths. `convert` reads them."""
    _check_keys(sources, choices.layers, typed)
    config = sources.compose(choices.options)
    _forget_replaced_options(sources, config, choices)
    _complete(sources, config)
    values = _values(sources, typed)
    own = {key: values.pop(key) for key in list(values) if key.startswith(BASELINE_BACKEND)}
    _update(config, values)
    _place_subject(config)
    _place_baseline(sources, config, choices.options.get(BASELINE_BACKEND))
    _update(config, own)
    config.hydra.job.override_dirname = ",".join(
        sorted(f"{key}={typed[key]}" for key in typed if _named(key))
    )
    _place_output(config, [typed, {key for layer in choices.layers for key in layer.values}], multirun)
    return config


def _named(key: str) -> bool:
    """Whether a key goes into `${hydra.job.override_dirname}`, which is part of a path."""
    return key not in PATH_KEYS and not is_hydras(key)


def _check_keys(sources: Sources, layers: Sequence[Layer], typed: Mapping[str, str]) -> None:
    """Hydra lets a file add any key, so a misspelt one would do nothing."""
    texts = [*(layer.file.text for layer in layers), *typed.values()]
    used = {name for text in texts for name in _REFERENCE.findall(text)} - {*sources.keys, *GROUPS}
    for layer in layers:
        file = layer.file
        for key, relative in zip(layer.values, file.values, strict=True):
            helps = key[0] == "_" or any(f".{name}." in f".{key}." for name in used)
            if key in sources.keys or is_hydras(key) or helps:
                continue
            if (
                file.package is None
                and relative != key
                and not key.startswith(("backend", "baseline", "cluster"))
            ):
                raise Refusal(
                    f'{file.path} sets "{key}", which is no key. Start it with "# @package _global_".'
                )
            near = suggestion(key, [*sources.keys, *sources.groups, "defaults"])
            raise Refusal(
                f'there is no key "{key}", which {file.path} sets.{near} `opdiff --help` shows them all.'
            )
    merged = {key: value for layer in layers for key, value in layer.values.items()}
    for key, value in merged.items():
        # A merge would keep the default.
        if value == "???" and key not in typed:
            raise Refusal(f"{key} is ??? in the config files, so it must be given. Add {key}=VALUE.")


def _forget_replaced_options(sources: Sources, config: DictConfig, choices: Choices) -> None:
    """The fields of a GPU, spelt out in a file, must not turn `backend=cpu` back into a GPU."""
    for file in (layer.file for layer in choices.layers):
        for group in sorted(file.spelt_out & choices.options.keys()):
            if (option := choices.options[group]) and option != sources.option(group, file.options[group]):
                fields = None if group == BASELINE_BACKEND else sources.alone(group, option)[group]
                OmegaConf.update(config, group, fields, merge=False)


def _complete(sources: Sources, config: DictConfig) -> None:
    """An option of the folder takes the place of one of opdiff's, and may leave out what that one sets."""
    with open_dict(config):
        config.setdefault("suite", "quick")
        config.setdefault("mode", "compare")
        config.setdefault("framework", None)
        if "dump" not in config:
            config.dump = sources.alone("mode", sources.option("mode", str(config.mode))).get("dump", True)
    present = dict(leaves(without_hydra(config)))
    for key in sources.keys:
        if key not in present and not key.startswith(BASELINE_BACKEND):
            group = key.partition(".")[0]
            base = {"backend": "gpu", "baseline": "torch", "cluster": "attach"}.get(group)
            if base and "path" in present:
                raise Refusal(
                    f"the chosen {group} has no {key}. Base its file on one, as in `defaults: [{base}]`."
                )
            raise Refusal(f"nothing sets {key}. Start the file with `defaults: [config, _self_]`.")


def _place_subject(config: DictConfig) -> None:
    """`framework` and `path` follow each other. Here, so that `${path}` and `--show-config` have them."""
    framework, path, model = (
        None if (text := fold(str(config[key]))) in ("", "null", "none") else text
        for key in ("framework", "path", "model")
    )
    if not framework:
        config.framework = framework = "torch" if model and path in ("compile", "compiled") else "jax"
    if not path:
        config.path = PATHS["jax" if framework == "jax" else "torch"][0]


def _place_baseline(sources: Sources, config: DictConfig, option: str | None) -> None:
    backend = config.backend
    on_tpu = backend.name == "tpu" or (backend.name not in ("cpu", "gpu") and backend.platform == "tpu")
    if option or (on_tpu and config.baseline.name != "jax"):
        backend = sources.alone("backend", option or "cpu").backend
    fields = config.baseline.get("backend") or {}
    with open_dict(config):
        config.baseline.backend = backend
        # Fields that come with a name are a whole option, from a defaults list.
        if not (option and "name" in fields):
            config.baseline.backend.merge_with(fields)


def _place_output(config: DictConfig, setters: Sequence[Collection[str]], multirun: bool) -> None:
    """Hydra's folder is `out`. `setters` has the keys of the command line, then those of the files."""
    folders = (SWEEP_DIR, RUN_DIR) if multirun else (RUN_DIR, SWEEP_DIR)
    keys = next((keys for keys in setters if any(key in keys for key in ("out", *folders))), ())
    key = next((key for key in folders if key in keys), None)
    config.hydra.runtime.output_dir = f"${{{key or folders[0]}}}"
    HydraConfig.instance().set_config(config)  # For `${hydra:...}`.
    if not key:
        return
    folder = OmegaConf.select(config, key)
    if "out" in keys and config.out != folder:
        raise Refusal(f"{key} is another name for out, and the two differ. Keep only out.")
    config.out = str(folder).replace("${", r"\${")


def _update(config: DictConfig, values: Mapping[str, str]) -> None:
    for key, text in values.items():
        try:
            value = unquoted(text if key in PATH_KEYS else text.strip())
            OmegaConf.update(config, key, value, merge=False, force_add=True)
        except OmegaConfBaseException as error:
            raise Refusal(f"{key} cannot be {text!r}: {first_line(error)}") from error
