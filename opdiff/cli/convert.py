"""From a configuration, whose values may be any typed text, to checked settings.

The dataclasses of `settings` are the structured config. This file adds spellings, ranges and messages.
"""

import math
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from enum import EnumType
from pathlib import Path
from typing import Any, get_args

from opdiff.cli.compose import Point
from opdiff.errors import Refusal
from opdiff.names import choose, fold, select, split_list
from opdiff.settings import (
    FRAMEWORKS,
    GPU_CARDS,
    PATHS,
    SUBJECTS,
    TARGETS,
    TPU_CHIPS,
    Backend,
    Mode,
    RunnerSpec,
    Screen,
    Settings,
)

_CHOICES = {"resource": ("CPU", "GPU", "TPU"), "platform": ("cpu", "gpu", "tpu"), "tpu": tuple(TPU_CHIPS)}
_CHOICES |= {"cluster.name": ("local", "attach", "inline"), "lowering.gpu": GPU_CARDS}
_ALIASES = {"cuda": "gpu", "rocm": "gpu", "compiled": "compile", "compile": "compiled"}
_ALIASES |= {"savedmodel": "saved_model", "pytorch": "torch", "yes": "true", "on": "true", "1": "true"}
_ALIASES |= {"no": "false", "off": "false", "0": "false"}
# Any other number is at least 1.
_LEAST = {"seed": 0, "investigate": 0, "wait": 0, "retries": 0, "timeout": 0.001}
_LEAST |= {"ulp32": 0.5, "ulp16": 0.5, "ulp8": 0.5}
_MOST = {"timeout": 1e6}


def _structured(schema: Any, values: Mapping[str, Any], prefix: str = "", **given: Any) -> Any:
    """An instance of a dataclass of `settings`. The fields that are not `given` come from `values`."""
    for field in (one for one in fields(schema) if one.name not in given):
        name, own_key = field.name, field.metadata.get("key", field.name)
        key, typed = prefix + own_key, values[own_key]
        kind, *others = get_args(field.type) or [field.type]
        if type(None) in others and fold(str(typed)) in ("", "null", "none"):
            given[name] = None
        elif is_dataclass(kind):
            given[name] = _structured(kind, typed, "" if name == "selection" else f"{key}.")
        elif kind in (str, Path):
            given[name] = _names(key, typed) if ... in others else _text(key, name, typed, kind)
        else:
            given[name] = _converted(key, name, str(typed), kind)
    return schema(**given)


def _converted(key: str, name: str, typed: str, kind: Any) -> Any:
    """A flag, a choice or a number, in the type of its field."""
    if kind is bool:
        return _choice(key, typed, ("true", "false")) == "true"
    if isinstance(kind, EnumType):
        return kind(_choice(key, typed, list(kind)))
    number, least, most = math.nan, _LEAST.get(name, 1), _MOST.get(name, math.inf)
    with suppress(ValueError):
        number = float(typed)
    if not (math.isfinite(number) and least <= number <= most):
        limits = f"of at least {least:g}" if math.isinf(most) else f"from {least:g} to {most:g}"
        hint = " To sweep it, add -m." if "," in typed else ""
        raise Refusal(f'{key} cannot be "{typed}". It takes a number {limits}.{hint}')
    if kind is int and not number.is_integer():
        raise Refusal(f'{key} cannot be "{typed}". It takes a whole number.')
    return kind(typed if typed.isdecimal() else number)  # A float would lose the last digits of a seed.


def _choice(key: str, typed: str, names: Collection[str]) -> str:
    return choose(key, typed, names, _ALIASES)


def _text(key: str, name: str, value: Any, kind: type) -> Path | str:
    if isinstance(value, list | dict):
        raise Refusal(f"{key} takes one value, not {value}.")
    typed = "" if value is None else str(value)
    if kind is str:
        names = _CHOICES.get(key) or _CHOICES.get(name)
        return _choice(key, typed, names) if names else typed
    if not typed.strip():
        raise Refusal(f"{key} is empty. It takes a path.")
    return Path(os.path.expanduser(typed))


def _names(key: str, value: Any) -> tuple[str, ...]:
    # A filter's default is null, which is also how the command line takes back a file's filter.
    if key != "lowering.targets" and (value is None or fold(str(value)) == "null"):
        return ()
    if isinstance(value, list):
        # YAML reads the bare glob `[1-6]` as a list, so a list goes the way of typed text.
        value = f"[{','.join(str(name) for name in value if name is not None)}]"
    if value is None or not (names := split_list(str(value))):
        raise Refusal(f"{key} is empty, so it selects nothing. Give it a value or leave it out.")
    return tuple(names)


def axes_of(key: str, value: Any) -> tuple[int | None, ...] | None:
    """From `[null,0]` as it is typed, or as a file or a caller gives it."""
    if value is None or fold(str(value)) in ("null", "none"):
        return None
    entries = [one.strip() for one in str(value).strip().strip("[]()").rstrip(", ").split(",")]
    try:
        return tuple(None if fold(one) in ("null", "none") else int(one) for one in entries)
    except ValueError:
        raise Refusal(
            f'{key} cannot be "{value}". It takes an axis or null for each argument, as in [null,0].'
        ) from None


def _runner(framework: str, values: Mapping[str, Any], prefix: str = "") -> RunnerSpec:
    backend = _structured(Backend, values["backend"], f"{prefix}backend.")
    if backend.resource == "TPU" and backend.chips not in (1, 2, 4, 8):
        raise Refusal(
            f"{prefix}backend.chips cannot be {backend.chips}: a task holds 1, 2, 4 or 8 TPU chips."
        )
    key = "baseline" if prefix else "framework"
    if framework != "jax" and backend.platform == "tpu":
        raise Refusal(
            f"{FRAMEWORKS[framework]} does not run on a TPU here. "
            f"Choose {prefix}backend=cpu or gpu, or {key}=jax."
        )
    backend = replace(backend, accelerator_type=backend.accelerator_type and backend.accelerator_type.upper())
    path = str(values["path"])
    owners = [one for one in SUBJECTS if fold(path) in PATHS[one]]
    if owners and framework in SUBJECTS and framework not in owners:
        raise Refusal(
            f"{prefix}path={path} needs {key}={owners[0]}. "
            f"{FRAMEWORKS[framework]} takes {', '.join(PATHS[framework])}."
        )
    spec = RunnerSpec(framework, backend, _choice(f"{prefix}path", path, PATHS[framework]))
    if spec.previewed_chip and backend.platform != "cpu":
        raise Refusal(f"{prefix}path={spec.path} is a preview on the CPU, so it needs {prefix}backend=cpu.")
    return spec


def to_settings(point: Point, arguments: Sequence[str]) -> Settings:
    config = point.config
    _text("out", "out", config["out"], Path)
    framework = _choice("baseline.name", str(config["baseline"]["name"]), FRAMEWORKS)
    baseline = _runner(framework, config["baseline"], "baseline.")
    subject = _runner(_choice("framework", str(config["framework"]), SUBJECTS), config)
    lowers_too = (
        fold(str(config["mode"])) == Mode.LOWERING and baseline.framework != "torch" and baseline != subject
    )
    given: dict[str, Any] = {
        "command": shlex.join(["opdiff", *arguments]),
        "swept": point.swept,
        "checks_derivative": False,
        **{key: axes_of(key, config[key]) for key in ("batch_axes", "causal_axes")},
    }
    original = config["baseline"]["model"]
    read = _structured(
        Settings,
        {**config, "selection": config, "baseline_model": original},
        subject=subject,
        baseline=None,
        **given,
    )
    if read.mode is Mode.COMPARE and (read.batch_axes or read.causal_axes) and not read.baseline_model:
        read = replace(read, mode=Mode.ACCURACY, dump=False)  # The model is its own baseline.
    if read.mode is Mode.COMPARE or lowers_too or read.baseline_model:
        read = replace(read, baseline=baseline)
    is_sweep = read.mode is Mode.COMPARE and not (read.model or read.baseline_model)
    if is_sweep and subject.framework == "torch" and baseline == subject:
        # The default baseline is then the subject itself, and they would agree on every wrong answer.
        read = replace(read, mode=Mode.ACCURACY, baseline=None)
    if read.model and subject.previewed_chip and read.mode is Mode.COMPARE and not read.baseline_model:
        read = _as_preview(read)
    if read.model and not (
        read.baseline_model or subject.previewed_chip or read.mode in (Mode.REPLAY, Mode.LOWERING)
    ):
        read = _with_derivative(read)
    _check(read)
    targets = select(
        "target", ["cuda" if fold(one) == "gpu" else one for one in read.lowering.targets], TARGETS
    )
    # `~` stays, because it means the home folder on each node.
    cache = (
        read.cache_dir
        if read.cache_dir is None or read.cache_dir[0] == "~"
        else os.path.abspath(read.cache_dir)
    )
    return replace(read, lowering=replace(read.lowering, targets=tuple(targets)), cache_dir=cache)


def _with_derivative(settings: Settings) -> Settings:
    asked = select(
        "transform", settings.selection.transforms, ("none", "grad"), "A model takes none and grad."
    )
    return replace(
        settings, selection=replace(settings.selection, transforms=()), checks_derivative="grad" in asked
    )


def _as_preview(settings: Settings) -> Settings:
    """A model's preview is held to the plain run, whichever of these modes asks for it."""
    assert settings.baseline is not None
    if settings.baseline.framework == "jax" and settings.baseline.label != "jax:cpu:jit":
        raise Refusal(f"a model's preview is held to jax:cpu:jit, not to {settings.baseline.label}.")
    return replace(settings, mode=Mode.ACCURACY, baseline=None, dump=False)


def _check_compiled_model(settings: Settings) -> None:
    if not (settings.lowering.gpu or settings.lowering.tpu) or settings.baseline:
        raise Refusal("mode=lowering takes model= with lowering.gpu or lowering.tpu, and no baseline.")
    _check_unfiltered(settings, "a model is compiled")


def _check_previewed_model(settings: Settings) -> None:
    if settings.mode is not Mode.ACCURACY or settings.dump:
        raise Refusal(f"a model's preview writes no dump. Use path={settings.subject.path} in mode=accuracy.")
    _check_unfiltered(settings, "a model is previewed")


def _check_model(settings: Settings) -> None:
    mode, baseline = settings.mode, settings.baseline
    if baseline and baseline.previewed_chip:
        raise Refusal(f"a model's preview is path={baseline.path}, not baseline.path={baseline.path}.")
    is_jax = settings.subject.framework == "jax"
    if mode not in (Mode.JAX_ONLY, Mode.ACCURACY, Mode.REPLAY) and not (
        mode is Mode.COMPARE and is_jax and baseline and baseline.framework == "jax"
    ):
        two_runners = " A JAX model also runs on two runners, with baseline=jax." if is_jax else ""
        raise Refusal(
            f"model= works with baseline.model=, mode=accuracy, mode=record and mode=replay.{two_runners}"
        )
    if mode is Mode.REPLAY and settings.dump:
        raise Refusal("mode=replay writes no dump of a model that it traces anew. Use mode=record for that.")
    if mode is Mode.REPLAY:
        _check_whole_programs(settings)


def _check_port(settings: Settings) -> None:
    assert settings.baseline is not None
    if settings.mode is not (Mode.COMPARE if settings.model else Mode.JAX_ONLY):
        raise Refusal(
            "baseline.model= goes with model= in mode=compare, or alone in mode=record. "
            "A replay takes the original from its dump."
        )
    if settings.baseline.framework == "tf":
        raise Refusal("baseline.model= takes a PyTorch or a JAX program, so leave out baseline=tf.")
    _check_whole_programs(settings)


def _check_whole_programs(settings: Settings) -> None:
    """Two programs are compared whole, JAX's under `jit` and PyTorch's on either of its paths."""
    for prefix, runner in (("", settings.subject), ("baseline.", settings.baseline)):
        is_previewed = not prefix and settings.subject.previewed_chip and settings.model
        if runner and runner.framework == "jax" and runner.path != "jit" and not is_previewed:
            raise Refusal(f"two programs are compared with {prefix}path=jit, not {runner.path}.")
    _check_unfiltered(settings, "two programs are compared")


def _check_unfiltered(settings: Settings, what: str) -> None:
    for key, names in vars(settings.selection).items():
        if names and key != "suite":
            raise Refusal(f"{what} whole, so {key}= has nothing to select. Leave it out.")


def _check_torch(settings: Settings) -> None:
    if settings.mode is Mode.LOWERING:
        raise Refusal("mode=lowering compares JAX's StableHLO, and framework=torch has none.")
    if settings.baseline and settings.baseline.framework == "tf":
        raise Refusal("baseline=tf runs JAX's programs, so it needs framework=jax.")
    if settings.screen is Screen.DEVICE:
        raise Refusal("screen=device is a JAX program, so framework=torch needs screen=host.")


def _check(settings: Settings) -> None:
    """Refuse settings that are each valid, but not together."""
    mode, subject, cluster = settings.mode, settings.subject, settings.cluster
    if subject.framework == "torch":
        _check_torch(settings)
    if mode is Mode.LOWERING and subject.path != "jit":
        raise Refusal(f"mode=lowering lowers what jit runs, so it takes no path={subject.path}.")
    if mode is Mode.LOWERING and settings.lowering.tpu and subject.backend.platform == "tpu":
        raise Refusal("lowering.tpu pretends a TPU, so it runs on backend=cpu or gpu.")
    if mode is Mode.LOWERING and settings.lowering.gpu and subject.backend.platform == "tpu":
        raise Refusal("lowering.gpu runs on backend=cpu or gpu.")
    is_one_model = settings.model and not (settings.baseline or subject.previewed_chip)
    if (settings.batch_axes or settings.causal_axes) and not (
        is_one_model and mode in (Mode.ACCURACY, Mode.JAX_ONLY)
    ):
        raise Refusal(
            "batch_axes and causal_axes hold one model= to itself, in mode=accuracy or mode=record."
        )
    if settings.baseline_model:
        _check_port(settings)
    elif settings.model and mode is Mode.LOWERING:
        _check_compiled_model(settings)
    elif settings.model and subject.previewed_chip and mode is not Mode.REPLAY:
        _check_previewed_model(settings)
    elif settings.model:
        _check_model(settings)
    if cluster.name == "attach" and not cluster.address:
        raise Refusal(
            "cluster=attach needs an address. Set cluster.address=HOST:PORT (or auto) or RAY_ADDRESS."
        )
    if cluster.name != "attach" and cluster.address:
        raise Refusal(
            f"cluster={cluster.name} takes no address. Add cluster=attach to use {cluster.address}."
        )
