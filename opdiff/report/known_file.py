"""Files of known differences."""

from collections.abc import Callable
from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import Requirement

from opdiff.cases import DTYPES
from opdiff.cases.dtypes import dtype_pattern
from opdiff.errors import Refusal
from opdiff.judge import FAILURES, Blame, Cause, Diagnosis
from opdiff.names import choose, fold, select, suggestion
from opdiff.report.known import BOUNDS, NO_BASELINE, Action, Known, Patterns
from opdiff.settings import PATHS, Mode

FORMAT_VERSION = 1
KEYS = [field.name for field in fields(Known) if field.name not in ("origin", "shipped")]
_PACKAGES = ("jax", "jaxlib", "torch", "tensorflow")
_RUNNERS = [
    f"{name}:{chip}:{path}" for name in PATHS for chip in ("cpu", "gpu", "tpu") for path in PATHS[name]
]


class _Loader(yaml.BaseLoader):
    """Every scalar is text, so `no` and `1e3` mean what the key says. No repeated key or tag is dropped."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.startswith("!"):
            problem = f'{node.tag} is a tag in YAML. To exclude a name, quote it: "{node.tag.rstrip(",]")}"'
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if (name := fold(str(key.value))) in mapping:
                raise yaml.MarkedYAMLError(problem=f'"{name}" appears twice', problem_mark=key.start_mark)
            mapping[name] = self.construct_object(value, deep=True)
        return mapping


def conventions() -> list[Known]:
    return parse_known(
        files("opdiff.conf").joinpath("conventions.yaml").read_bytes(), "conventions", shipped=True
    )


def read_known(path: Path) -> list[Known]:
    try:
        return parse_known(path.read_bytes(), str(path), shipped=False)
    except OSError as error:
        raise Refusal(f"the known file {path} cannot be read: {error.strerror}.") from error


def parse_known(data: bytes, name: str, shipped: bool = False) -> list[Known]:
    try:
        document = yaml.load(data, _Loader) or {}
    except yaml.YAMLError as error:
        raise Refusal(f"the known file {name} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not isinstance(document.get("known") or [], list):
        raise Refusal(f'the known file {name} must have a list of entries under "known".')
    version = document.get("format_version", str(FORMAT_VERSION))
    if version != str(FORMAT_VERSION):
        raise Refusal(
            f"the known file {name} has format version {version}, and this opdiff reads {FORMAT_VERSION}. "
            "Upgrade opdiff."
        )
    for key in set(document) - {"format_version", "known"}:
        raise Refusal(f'the known file {name} has an unknown key "{key}".{suggestion(key, ["known"])}')
    entries = []
    for number, entry in enumerate(document.get("known") or [], start=1):
        origin = f"{name}, entry {number}"
        try:
            entries.append(_entry(entry, origin, shipped))
        except Refusal as error:
            raise Refusal(f"the known file {origin}: {error}") from error
    return entries


def _entry(entry: Any, origin: str, shipped: bool) -> Known:
    if not isinstance(entry, dict):
        raise Refusal("it must be a mapping with a reason.")
    values: dict[str, Any] = {}
    for key, value in entry.items():
        if key not in KEYS:
            raise Refusal(f'there is no key "{key}".{suggestion(key, KEYS)}')
        is_by_family = key in BOUNDS and isinstance(value, dict)
        texts = list(value.values()) if is_by_family else value if isinstance(value, list) else [value]
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise Refusal(f'"{key}" is empty or nested. Give it a value or leave it out.')
        if key in _SCALARS and isinstance(value, list):
            raise Refusal(f'"{key}" takes one value, not a list.')
        try:
            if is_by_family:
                values[key] = {family: _bound(text) for family, text in value.items()}
            else:
                values[key] = _SCALARS[key](value.strip()) if key in _SCALARS else _patterns(key, texts)
        except ValueError:
            form = "a requirement such as jax<0.12" if key == "version" else "a number of at least 0"
            raise Refusal(f"{key} cannot be {value!r}. It takes {form}.") from None
    if "reason" not in values:
        raise Refusal("it needs a reason.")
    known = Known(origin, shipped=shipped, **values)
    causes = {cause for cause in known.cause if cause in list(Cause)}
    if known.action is Action.ACCEPT and causes & set(FAILURES):
        raise Refusal(f"the cause {min(causes & set(FAILURES))} needs action: expect_error.")
    causes.discard(Cause.UNCHECKED)
    if known.action is Action.EXPECT_ERROR and causes - set(FAILURES):
        raise Refusal(f"the cause {min(causes - set(FAILURES))} needs action: accept.")
    if known.action is Action.SKIP and (known.cause or known.blame or known.verdict):
        raise Refusal("a skipped case is never run, so it has no cause, blame or verdict to match.")
    return known


def _patterns(key: str, texts: list[str]) -> Patterns | tuple[Requirement, ...]:
    if key == "version":
        requirements = tuple(Requirement(text.strip().lower()) for text in texts)
        select("package", [one.name for one in requirements], _PACKAGES)
        return requirements
    names: Any = {"dtype": DTYPES, "cause": list(Cause), "blame": list(Blame), "runner": _RUNNERS}
    names |= {"baseline": [*_RUNNERS, NO_BASELINE], "verdict": list(Diagnosis), "mode": list(Mode)}
    patterns = []
    for text in (part.strip() for listed in texts for part in listed.split(",")):
        pattern = fold(text.removeprefix("!"))
        pattern = dtype_pattern(pattern) if key == "dtype" else pattern
        if key in names:
            select(key, [pattern], list(filter(None, names[key])))
        patterns.append(f"!{pattern}" if text.startswith("!") else pattern)
    return tuple(patterns)


def _bound(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


_SCALARS: dict[str, Callable[[str], Any]] = {
    "reason": str,
    "message": str,
    "case": fold,
    "action": lambda text: Action(choose("action", text, list(Action))),
    "once": lambda text: choose("once", text, ["true", "false"], {"yes": "true", "no": "false"}) == "true",
    **dict.fromkeys(BOUNDS, _bound),
}
