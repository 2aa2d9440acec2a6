"""Telling the flags, which are Hydra's, from the `KEY=VALUE` arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opdiff.errors import Refusal
from opdiff.names import choose

SWITCHES = {
    "multirun": ("--multirun", "-m"),
    "show_config": ("--show-config",),
    "resolve": ("--resolve",),
    "shell_completion": ("--shell-completion", "-sc"),
}
WITH_VALUE = {
    "config_dir": ("--config-dir", "-cd", "--config-path", "-cp"),
    "config_name": ("--config-name", "-cn"),
    "cfg": ("--cfg", "-c"),
    "package": ("--package", "-p"),
    "info": ("--info", "-i"),
}
CHOICES = {"cfg": ("job", "hydra", "all"), "info": ("all", "config", "defaults", "searchpath")}
FIELDS = {flag: field for field, flags in (SWITCHES | WITH_VALUE).items() for flag in flags}


@dataclass(frozen=True)
class Flags:
    overrides: tuple[str, ...]
    """Every argument that is neither a flag nor a flag's value."""
    multirun: bool = False
    show_config: bool = False
    resolve: bool = False
    shell_completion: bool = False
    config_dir: str | None = None
    config_name: str | None = None
    cfg: str | None = None
    package: str | None = None
    info: str | None = None

    @property
    def runs_nothing(self) -> bool:
        return bool(self.show_config or self.cfg or self.info or self.shell_completion)


def read_flags(arguments: Sequence[str]) -> Flags:
    """Not argparse, which would take `--co` for a flag and answer `--mode=replay` with its usage."""
    rest, overrides = list(arguments), []
    given: dict[str, Any] = {}
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        field = FIELDS.get(flag, "")
        if field in SWITCHES and not equals:
            given[field] = True
        elif field in WITH_VALUE:
            # A setting after the flag means that its value was left out. A folder may have any name.
            if not equals and rest and rest[0][:1] != "-" and (field == "config_dir" or "=" not in rest[0]):
                value = rest.pop(0)
            given[field] = _value(flag, field, value)
        else:
            overrides.append(argument)
    if given.keys() & {"resolve", "package"} and "cfg" not in given:
        raise Refusal("--resolve and --package go with --cfg. Add --cfg job.")
    return Flags(tuple(overrides), **given)


def _value(flag: str, field: str, value: str) -> str:
    if field == "info":
        return choose(flag, value or "all", CHOICES[field], {"defaults_tree": "defaults"})
    if not value:
        example = {"config_dir": "FOLDER", "cfg": "job"}.get(field, "NAME")
        raise Refusal(f"{flag} needs a value. Write {flag} {example}.")
    return choose(flag, value, CHOICES[field]) if field in CHOICES else value
