"""The folder of `--config-dir`, as a source of configs for Hydra.

Hydra's own reader misses `# @package` after a BOM, takes `Seed` and `tolerance.ulp32` for new keys, and lets
`backend: gpu` replace the backend's fields with a word.
"""

import codecs
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from opdiff.cli.keys import GROUPS, HYDRA_VALUES, SWEEP_PARAMS, check_hydras, is_hydras, leaves
from opdiff.errors import Refusal
from opdiff.names import fold, suggestion


@dataclass
class ConfigFile:
    path: Path
    text: str
    package: str | None
    defaults: list[Any] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    """By dotted key, relative to the file's package."""
    options: dict[str, str] = field(default_factory=dict)
    """The groups that it chooses by a plain value, such as `backend: gpu`."""
    spelt_out: set[str] = field(default_factory=set)
    """Those of them that it chooses by `name`, among the option's other fields, as `--cfg job` prints it."""
    hydra: dict[str, Any] = field(default_factory=dict)
    """The keys that say whether and what to sweep."""

    @property
    def overridden(self) -> list[str]:
        """The groups that its defaults list overrides."""
        keys = [str(key).split() for entry in self.defaults if isinstance(entry, dict) for key in entry]
        return [words[-1].lstrip("/") for words in keys if "override" in words]


class Folder(FileConfigSource):
    def __init__(self, typed: str, name: str | None, keys: Collection[str]) -> None:
        """`name` is that of `--config-name`, and `keys` are opdiff's own."""
        self.shown, self._keys = Path(os.path.expanduser(typed)), keys
        super().__init__("command-line", f"file://{self.shown.absolute()}")
        if self.shown.is_file():
            raise Refusal(f"{typed} is a file. Write {flags_for(self.shown)}.")
        if not self.available():
            raise Refusal(f"the config folder {typed} does not exist. --config-dir takes a folder.")
        self.groups, self.names = self._groups(), self.list("", ObjectType.CONFIG)
        self.primary = self._find(name) if name else "config"

    def _groups(self, parent: str = "") -> list[str]:
        """Not a walk of the whole tree, since this may be a project's root."""
        found = []
        for path in sorted(Path(self.path, parent).glob("[!.]*/")):
            group, has_options = parent + path.name, any(path.glob("*.yaml"))
            if group != "hydra" and (has_options or any(path.glob("*/*.yaml"))):
                found += [group] if has_options else []
                found += self._groups(f"{group}/")
        return found

    def _find(self, typed: str) -> str:
        name = re.sub(r"\.ya?ml$", "", typed, flags=re.IGNORECASE)
        if os.path.isabs(name):
            raise Refusal(f"--config-name takes a name, not a path. Write {flags_for(Path(typed))}.")
        names = self.names
        for one in (name, *(one for one in names if fold(one) == fold(name))):
            if self.is_config(one) or one == "config":
                return one
        for path in self.shown.iterdir():
            if fold(path.stem) == fold(name) and path.is_file():
                raise Refusal(f"{path} is not read, because Hydra reads only .yaml files. Rename it.")
        there = f"It has {', '.join(names)}." if names else "It has no .yaml file."
        raise Refusal(f"there is no {name}.yaml in {self.shown}.{suggestion(name, names)} {there}")

    def chooses(self, key: str, value: object) -> bool:
        """Whether this names an option of one of the folder's groups. `model` can be a group and a key."""
        return key in self.groups and (key not in self._keys or self.is_config(f"{key}/{value}"))

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.read(config_path)
        config = OmegaConf.create({"defaults": file.defaults})
        for key, value in file.values.items():
            OmegaConf.update(config, key, value)
        return ConfigResult(self.provider, self.full_path(), config, {"package": file.package})

    def read(self, config_path: str) -> ConfigFile:
        path = self.shown / self._normalize_file_name(config_path)
        text, content = _parse(path)
        header = re.search(r"^\s*#\s*@package\s+(\S+)", text, re.MULTILINE)
        file = ConfigFile(path, text, header[1] if header else None)
        listed = next((content.pop(key) for key in list(content) if fold(str(key)) == "defaults"), None)
        file.defaults = _defaults(path, listed or [], config_path == self.primary)
        group = config_path.rpartition("/")[0]
        package = (file.package or group.replace("/", ".")).removeprefix("_global_").strip(".")
        prefix = f"{package}." if package else ""
        seen = set()
        for typed, value in leaves(content, prefix):
            known = fold(typed) in (*self._keys, *GROUPS) or is_hydras(fold(typed))
            key = fold(typed) if known else typed
            if key in seen:
                raise Refusal(f"{path} sets {key} twice. Keep one.")
            seen.add(key)
            if self._is_value(file, key, value, group):
                file.values[key[len(prefix) :]] = value
        return file

    def _is_value(self, file: ConfigFile, key: str, value: Any, own_group: str) -> bool:
        """False for a key that Hydra must not merge. `file` takes note of it instead."""
        group = key.removesuffix(".name")
        if value is None and any(one.startswith(f"{key}.") for one in (*self._keys, *HYDRA_VALUES)):
            return False  # A heading with nothing under it.
        if is_hydras(key):
            check_hydras(key, value, f" in {file.path}")
            if key.startswith(SWEEP_PARAMS) and isinstance(value, list):
                value = f"[{','.join(map(str, value))}]"
            file.hydra[key] = value
            return key in HYDRA_VALUES
        if group == own_group or not (group in GROUPS or self.chooses(key, value)):
            return True
        if value is None or isinstance(value, list):
            raise Refusal(f"{key} in {file.path} takes one value. To sweep it, use {SWEEP_PARAMS}{key}.")
        file.options[group if group in GROUPS else key] = str(value)
        if group != key:
            file.spelt_out.add(group)
        return False


def flags_for(path: Path) -> str:
    return f"--config-dir {path.parent} --config-name {path.stem}"


def _parse(path: Path) -> tuple[str, dict[Any, Any]]:
    try:
        data = path.read_bytes()
        # PowerShell's `>` writes UTF-16.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    stream = StringIO(text)
    stream.name = path.name  # For YAML's messages.
    try:
        content = OmegaConf.to_container(OmegaConf.load(stream))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise Refusal(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except OSError:  # OmegaConf's answer to a file that holds one number.
        content = None
    if not isinstance(content, dict):
        raise Refusal(f"{path} holds no settings. Write a `key: value` on each line.")
    return text, content


def _defaults(path: Path, entries: Any, primary: bool) -> list[Any]:
    """The defaults list, with the `config` and `_self_` that the main file may leave out."""
    if not isinstance(entries, list):
        raise Refusal(f"defaults in {path} must be a list, such as [config, _self_].")
    includes = any(
        entry.keys() & GROUPS if isinstance(entry, dict) else entry != "_self_" for entry in entries
    )
    if primary and not includes:
        entries = ["config", *entries]
    return entries if "_self_" in entries or not entries else [*entries, "_self_"]
