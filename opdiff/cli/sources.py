"""What there is to compose: opdiff's own configs and those of `--config-dir`, through Hydra's loader."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from opdiff.cli.flags import Flags
from opdiff.cli.folder import ConfigFile, Folder, flags_for
from opdiff.cli.keys import BASELINE_BACKEND, GROUPS, check_hydras, is_hydras, leaves
from opdiff.errors import Refusal
from opdiff.names import choose, fold

_ALIASES = {"cuda": "gpu", "rocm": "gpu", "pytorch": "torch", "tensorflow": "tf", "record": "jax-only"}
_OWN = files("opdiff.conf")


@dataclass(frozen=True)
class Layer:
    """One of the folder's files in a composition."""

    file: ConfigFile
    values: dict[str, Any]
    """By whole key, with the package that Hydra gave the file."""


class Sources:
    def __init__(self, flags: Flags) -> None:
        version.setbase("1.3")
        self.loader = ConfigLoaderImpl(create_config_search_path("pkg://opdiff.conf"))
        Hydra("opdiff", self.loader)  # Registers Hydra's resolvers and the job's name.
        plain = without_hydra(self._load("config", []))
        plain["baseline"]["backend"] = plain["backend"]
        self.keys = [key for key, _ in leaves(plain)]
        self.groups, self.name = list(GROUPS), "config"
        self.folder: Folder | None = None
        if flags.config_dir:
            self.folder = Folder(flags.config_dir, flags.config_name, self.keys)
            # Where Hydra puts it: after the application's own configs, and before the schemas.
            self.loader.repository.sources.insert(-1, self.folder)
            self.groups += [group for group in self.folder.groups if group not in GROUPS]
            self.name = self.folder.primary
        elif flags.config_name and flags.config_name not in ("config", "config.yaml"):
            raise Refusal(f"--config-name needs a folder. Write {flags_for(Path(flags.config_name))}.")

    def chooses(self, key: str, text: str) -> bool:
        return key in GROUPS or bool(self.folder and self.folder.chooses(key, text))

    def options(self, key: str) -> list[str]:
        group = "backend" if key == BASELINE_BACKEND else key
        return self.loader.repository.get_group_options(group, ObjectType.CONFIG)

    def option(self, key: str, text: str, where: str = "") -> str:
        """The option that a typed name means."""
        if "," in text:
            raise Refusal(f"{key}{where} takes one value. To run each of {text} in turn, add -m.")
        return choose(key + where, text, self.options(key), _ALIASES)

    def alone(self, group: str, option: str) -> DictConfig:
        """opdiff's defaults with one option chosen."""
        return self._load("config", [f"{group}='{option}'"])

    def compose(self, options: Mapping[str, str | None]) -> DictConfig:
        """With Hydra's own node. None takes a group out."""
        return self._load(self.name, self._overrides(options))

    def defaults(self, options: Mapping[str, str | None]) -> list[ResultDefault]:
        """What is merged, in order. A group that must be chosen, and is not yet, is left out."""
        with _refusing():
            overrides = self._overrides(options)
            return self.loader.compute_defaults_list(self.name, overrides, RunMode.MULTIRUN).defaults

    def layers(self, options: Mapping[str, str | None]) -> list[Layer]:
        if not self.folder:
            return []
        layers = []
        for default in self.defaults(options):
            path, prefix = str(default.config_path), f"{default.package}." if default.package else ""
            if not self.folder.is_config(path):
                group, _, option = path.rpartition("/")
                if is_hydras(group) and option != "default":
                    check_hydras(group, option)
            elif not (own := _OWN.joinpath(path.removesuffix(".yaml") + ".yaml")).is_file():
                file = self.folder.read(path)
                layers.append(Layer(file, {prefix + key: value for key, value in file.values.items()}))
            elif path != "config" or self.name == "config":  # Beside a named file, it may be another tool's.
                theirs = self.folder.shown / (path.removesuffix(".yaml") + ".yaml")
                if theirs.read_bytes() != own.read_bytes():
                    raise Refusal(f"{theirs} is hidden by opdiff's own {path}. Give it another name.")
        return layers

    def _overrides(self, options: Mapping[str, str | None]) -> list[str]:
        """Hydra wants `+` exactly where a group is not in the defaults list. Here either spelling works."""
        listed = set(GROUPS)
        if options.keys() - listed:
            with _refusing():
                found = self.loader.compute_defaults_list(self.name, [], RunMode.MULTIRUN)
            listed |= found.overrides.known_choices.keys()
        return [
            f"~{group}" if option is None else f"{'' if group in listed else '+'}{group}='{option}'"
            for group, option in options.items()
            if group != BASELINE_BACKEND and (option is not None or group in listed)
        ]

    def _load(self, name: str, overrides: list[str]) -> DictConfig:
        with _refusing():
            return self.loader.load_configuration(name, overrides, RunMode.RUN)

    def spelling(self, key: str) -> str:
        """The key or group that a typed one means. One that is neither may be a file's own, and stays."""
        if is_hydras(fold(key)):
            return fold(key)
        return next((one for one in (*self.groups, *self.keys) if fold(one) == fold(key)), key)


def without_hydra(config: DictConfig, resolve: bool = False) -> dict[str, Any]:
    """Key by key, since Hydra's node cannot be resolved outside one of its jobs."""
    values = {str(key): value for key, value in config.items_ex(resolve=False) if key != "hydra"}
    if resolve:
        # `???` is OmegaConf's missing value, but also a glob.
        values |= {key: config[key] for key in values if not OmegaConf.is_missing(config, key)}
    return {
        key: OmegaConf.to_container(value, resolve=resolve) if OmegaConf.is_config(value) else value
        for key, value in values.items()
    }


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Refusal("a config file includes itself. Take it out of the defaults list.") from None
    # Hydra answers some malformed defaults lists with a ValueError or an assertion.
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
        text = (str(error) or str(error.__cause__ or "a defaults list is malformed")).partition(
            "Config search"
        )[0]
        raise Refusal(f"the config files do not compose: {' '.join(text.split())}") from error
