"""From a configuration, whose values may be any typed text, to checked settings."""

import math
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from opdiff.cli.compose import Point
from opdiff.errors import Refusal
from opdiff.names import choose, fold, select
from opdiff.settings import (
    FRAMEWORKS,
    PATHS,
    TARGETS,
    TPU_CHIPS,
    Backend,
    Cluster,
    FailOn,
    Limits,
    Lowering,
    Mode,
    RunnerSpec,
    Screen,
    Selection,
    Settings,
    Suite,
    Tolerance,
)

_PATH_ALIASES = {"compiled": "compile", "compile": "compiled", "savedmodel": "saved_model"}
_FLAGS = {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}
_TPU_CHIPS = (1, 2, 4, 8)


class _Reader:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def raw(self, key: str) -> Any:
        return reduce(getitem, key.split("."), self._config)

    def text(self, key: str) -> str | None:
        value = self.raw(key)
        return None if value is None or fold(str(value)) in ("", "null", "none") else str(value)

    def choice(self, key: str, names: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
        return choose(key, str(self.raw(key)), names, aliases)

    def flag(self, key: str) -> bool:
        return self.choice(key, ("true", "false"), _FLAGS) == "true"

    def names(self, key: str) -> tuple[str, ...]:
        value = self.raw(key)
        if isinstance(value, str):
            listed = value.startswith("[") and value.endswith("]")
            value = (value[1:-1] if listed else value).split(",")
            if not (value := [name for part in value if (name := part.strip().strip("'\""))]):
                raise Refusal(f"{key} is empty, so it selects nothing. Give it a value or leave it out.")
        return tuple(value or ())

    def number(self, key: str, least: float, most: float = math.inf) -> float:
        try:
            number = float(self.raw(key))
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and least <= number <= most):
            limits = f"of at least {least:g}" if math.isinf(most) else f"from {least:g} to {most:g}"
            hint = " To sweep it, add -m." * ("," in str(self.raw(key)))
            raise Refusal(f'{key} cannot be "{self.raw(key)}". It takes a number {limits}.{hint}')
        return number

    def whole(self, key: str, least: int) -> int:
        number, text = self.number(key, least), str(self.raw(key))
        if not number.is_integer():
            raise Refusal(f'{key} cannot be "{text}". It takes a whole number.')
        return int(text) if text.isdecimal() else int(number)

    def whole_or_none(self, key: str, least: int) -> int | None:
        return self.whole(key, least) if self.text(key) else None

    def folder(self, key: str) -> Path:
        if not str(self.raw(key)).strip():
            raise Refusal(f"{key} is empty. It takes a path.")
        return Path(os.path.expanduser(self.raw(key)))

    def file(self, key: str) -> Path | None:
        return self.folder(key) if self.text(key) else None

    def runner(self, framework: str, backend_key: str, path_key: str) -> RunnerSpec:
        backend = Backend(
            name=self.raw(f"{backend_key}.name"),
            resource=self.choice(f"{backend_key}.resource", ("CPU", "GPU", "TPU")),
            platform=self.choice(
                f"{backend_key}.platform", ("cpu", "gpu", "tpu"), {"cuda": "gpu", "rocm": "gpu"}
            ),
            chips=self.whole(f"{backend_key}.chips", 1),
            accelerator_type=(self.text(f"{backend_key}.accelerator_type") or "").upper() or None,
            compile_threads=self.whole_or_none(f"{backend_key}.compile_threads", 1),
        )
        if backend.resource == "TPU" and backend.chips not in _TPU_CHIPS:
            raise Refusal(
                f"{backend_key}.chips cannot be {backend.chips}: a task holds 1, 2, 4 or 8 TPU chips."
            )
        if framework != "jax" and backend.platform == "tpu":
            raise Refusal(
                f"{FRAMEWORKS[framework]} does not run on a TPU here. "
                "Choose baseline.backend=cpu or gpu, or baseline=jax."
            )
        aliases = {typed: path for typed, path in _PATH_ALIASES.items() if path in PATHS[framework]}
        return RunnerSpec(framework, backend, self.choice(path_key, PATHS[framework], aliases))

    def lowering(self) -> Lowering:
        typed = ["cuda" if fold(name) == "gpu" else name for name in self.names("lowering.targets")]
        return Lowering(
            folder=self.folder("lowering.dir"),
            targets=tuple(select("target", typed, TARGETS)),
            tpu=self.text("lowering.tpu") and self.choice("lowering.tpu", TPU_CHIPS),
            constant_bytes=self.whole("lowering.constant_bytes", 1),
        )

    def cluster(self) -> Cluster:
        cluster = Cluster(
            name=self.raw("cluster.name"),
            address=self.text("cluster.address"),
            workers=self.whole_or_none("cluster.workers", 1),
            wait=self.number("cluster.wait", 0),
            retries=self.whole("cluster.retries", 0),
        )
        if cluster.name == "attach" and not cluster.address:
            raise Refusal(
                "cluster=attach needs an address. Set cluster.address=HOST:PORT (or auto) or RAY_ADDRESS."
            )
        if cluster.name != "attach" and cluster.address:
            raise Refusal(
                f"cluster={cluster.name} takes no address. Add cluster=attach to use {cluster.address}."
            )
        return cluster


def to_settings(point: Point, arguments: Sequence[str]) -> Settings:
    read = _Reader(point.config)
    mode = Mode(read.raw("mode"))
    read.folder("out")
    baseline = read.runner(read.raw("baseline.name"), "baseline.backend", "baseline.path")
    subject = read.runner("jax", "backend", "path")
    lowers_too = mode is Mode.LOWERING and baseline.framework != "torch" and baseline != subject
    if mode is Mode.LOWERING and subject.path != "jit":
        raise Refusal(f"mode=lowering lowers what jit runs, so it takes no path={subject.path}.")
    if mode is Mode.LOWERING and read.text("lowering.tpu") and subject.backend.platform == "tpu":
        raise Refusal("lowering.tpu pretends a TPU, so it runs on backend=cpu or gpu.")
    if read.text("model") and (
        mode not in (Mode.JAX_ONLY, Mode.ACCURACY, Mode.COMPARE)
        or (mode is Mode.COMPARE and baseline.framework != "jax")
    ):
        raise Refusal(
            "model= works with mode=accuracy, mode=jax-only and baseline=jax. A replay needs only its dump."
        )
    filters = {key: read.names(key) for key in vars(Selection()) if key != "suite"}
    return Settings(
        mode=mode,
        subject=subject,
        baseline=baseline if mode is Mode.COMPARE or lowers_too else None,
        selection=Selection(Suite(read.raw("suite")), **filters),
        seed=read.whole("seed", 0),
        tolerance=Tolerance(**{key: read.number(f"tolerance.{key}", 0.5) for key in vars(Tolerance())}),
        screen=Screen(read.choice("screen", list(Screen))),
        lowering=read.lowering(),
        investigate=read.number("investigate", 0),
        timeout=read.number("timeout", 0.001, 1e6),
        limits=Limits(**{key: read.whole(f"limits.{key}", 1) for key in point.config["limits"]}),
        cluster=read.cluster(),
        dump=read.flag("dump"),
        dump_dir=read.folder("dump_dir"),
        report_dir=read.folder("report_dir"),
        from_dumps=read.folder("from_dumps"),
        # `~` stays, because it means the home folder on each node.
        cache_dir=cache
        if (cache := read.text("cache_dir")) is None or cache[0] == "~"
        else os.path.abspath(cache),
        known=read.file("known"),
        accept=read.file("accept"),
        plugins=read.names("plugins"),
        model=read.text("model"),
        trust_programs=read.flag("trust_programs"),
        fail_on=FailOn(read.choice("fail_on", list(FailOn))),
        command=shlex.join(["opdiff", *arguments]),
        swept=point.swept,
    )
