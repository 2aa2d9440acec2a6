"""What `--show-config`, `--cfg` and `--info` print."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from opdiff.cli.compose import Point
from opdiff.cli.flags import Flags
from opdiff.cli.keys import PATH_KEYS
from opdiff.cli.sources import Sources
from opdiff.errors import Refusal
from opdiff.names import fold, is_list, split_list, suggestion


def show(points: Sequence[Point], flags: Flags) -> str:
    if flags.info:
        return "---\n".join(_info(point, flags) for point in points)
    return "---\n".join(
        _cfg(point, flags) if flags.cfg else OmegaConf.to_yaml(point.config) for point in points
    )


def _cfg(point: Point, flags: Flags) -> str:
    job = _as_values(point.config if flags.resolve else point.unresolved)
    # The rest of Hydra's node has no effect on a run.
    folder = {"dir": point.config["out"]}
    hydra = {"hydra": {"mode": "MULTIRUN" if point.multirun else "RUN", "run": folder, "sweep": folder}}
    node = {"hydra": hydra, "all": hydra | job}.get(flags.cfg or "job", job)
    if flags.package in (None, "_global_"):
        return OmegaConf.to_yaml(node)
    package = fold(str(flags.package))
    for name in package.split("."):
        if not isinstance(node, dict) or name not in node:
            near = suggestion(name, node) if isinstance(node, dict) else ""
            raise Refusal(f'--package cannot be "{flags.package}".{near} It takes a key that --cfg prints.')
        node = node[name]
    if isinstance(node, dict | list):
        return f"# @package {package}\n{OmegaConf.to_yaml(node)}"
    return f"{'null' if node is None else node}\n"


def _as_values(node: Any, key: str = "") -> Any:
    """Typed text as the number, flag or list that a file would hold."""
    if isinstance(node, dict):
        return {name: _as_values(value, f"{key}.{name}".lstrip(".")) for name, value in node.items()}
    if not isinstance(node, str) or (key in PATH_KEYS and node != "null"):
        return node
    if is_list(node):
        return split_list(node)
    with suppress(HydraException):
        value = OverridesParser.create().parse_override(f"key={node}").value()
        if value is None or isinstance(value, int | float):
            return value
    return node


def _info(point: Point, flags: Flags) -> str:
    sources = Sources(flags)
    merged = [one.config_path for one in sources.defaults(point.options)]
    parts = {
        "searchpath": [source.full_path() for source in sources.loader.get_sources()],
        "defaults": [path for path in merged if not str(path).startswith("hydra/")],
        "config": _as_values(point.unresolved),
    }
    return OmegaConf.to_yaml({name: part for name, part in parts.items() if flags.info in (name, "all")})
