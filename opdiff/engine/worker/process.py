"""The runners of this process, which last for all of its batches."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from opdiff.cache import Content, cache_folder
from opdiff.engine.worker.config import Profile, WorkerConfig
from opdiff.errors import Refusal
from opdiff.identity import build
from opdiff.ops.catalogue import catalogue
from opdiff.ops.plugin_source import plugin_digest
from opdiff.runners import options
from opdiff.runners.base import Runner
from opdiff.runners.jax_runner import JaxRunner
from opdiff.settings import RunnerSpec
from opdiff.store import Site

_LIBRARIES = ("numpy", "scipy", "ml_dtypes", "gmpy2")
_NUMPY_VARIABLES = ("NPY_", "OPENBLAS_", "MKL_", "OMP_", "GLIBC_")
_EXTRAS = {
    "torch": ("torch", "running PyTorch", "torch"),
    "tf": ("tensorflow", "comparing with TensorFlow", "tensorflow-cpu"),
    "gpu-compiler": ("jax_cuda13_plugin", "the GPU compiler", '"jax[cuda13-local]" nvidia-cuda-nvcc'),
    "tpu": ("libtpu", "the TPU compiler", '"jax[tpu]"'),
}


def require(extra: str) -> None:
    module, purpose, package = _EXTRAS[extra]
    if importlib.util.find_spec(module) is None:
        without = " JAX's mode=jax-only and mode=accuracy work without it." if extra == "torch" else ""
        raise Refusal(
            f"{purpose} needs it installed: pip install {package}, or opdiff's extra [{extra}].{without}"
        )


def _open(spec: RunnerSpec) -> Runner:
    if spec.framework == "jax":
        return JaxRunner(spec)
    require(spec.framework)
    if spec.framework == "tf":
        from opdiff.runners.tf_runner import TfRunner

        return TfRunner(spec)
    from opdiff.runners.torch_runner import TorchRunner

    return TorchRunner(spec)


@cache
def _cpu() -> tuple[str, str]:
    """The model, and the features that XLA compiles for."""
    listing = Path("/proc/cpuinfo").read_text()
    model, features = (
        re.search(rf"^(?:{key})\s*: (.*)", listing, re.M) for key in ("model name|CPU part", "flags|Features")
    )
    return model[1] if model else platform.machine(), features[1] if features else ""


def _judge_identity() -> dict[str, str]:
    """What can change a truth or a verdict, beside the versions that a profile has."""
    return {
        "opdiff": build(),
        "python": sys.version,
        "mpmath": importlib.metadata.version("mpmath"),
        "libc": " ".join(platform.libc_ver()),
        "cpu": " ".join(_cpu()),
        **{name: value for name, value in os.environ.items() if name.startswith(_NUMPY_VARIABLES)},
    }


class Worker:
    def __init__(self, config: WorkerConfig, node: str) -> None:
        options.check_xla_flags()
        options.reset_variables()
        options.reset_options()
        self.ops = catalogue(config.plugins)
        options.reset_options()
        self.specs = [config.runner, *([config.baseline] if config.baseline else [])]
        opened = [
            None if config.has_original and one.framework == "torch" else _open(one) for one in self.specs
        ]
        self.runners = [one for one in opened if one]
        self._others: dict[RunnerSpec, Runner] = {}
        model, features = _cpu()
        self.sites = []
        for spec, runner in zip(self.specs, opened, strict=True):
            device = model if spec.backend.platform == "cpu" else runner.device if runner else "gpu"
            self.sites.append(Site(spec.label, device, spec.backend.resource, node))
        software = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        software |= {"plugins": plugin_digest(config.plugins)} if config.plugins else {}
        if config.runs_models and importlib.util.find_spec("torch"):
            software |= {"torch": importlib.metadata.version("torch"), **options.torch_variables()}
        for runner in self.runners:
            software |= runner.provenance()
        hardware = {"runner": config.runner.label, "device": self.sites[0].device, "cpu": model, "node": node}
        self.profile = Profile(software, hardware)
        self.verdict_folder = (
            cache_folder(config.cache_dir, Content.VERDICTS, {**software, **_judge_identity()})
            if config.cache_dir
            else None
        )
        for runner, site in zip(opened, self.sites, strict=True):
            if isinstance(runner, JaxRunner):
                identity = {**runner.provenance(), "device": site.device, "cpu": model + features}
                runner.keep_programs_in(
                    cache_folder(config.cache_dir, Content.PROGRAMS, identity) if config.cache_dir else None
                )

    def site_of(self, runner: str, side: int = 0) -> Site:
        """For a user's program, which chooses its framework, and in PyTorch its device too."""
        site, platform = self.sites[side], runner.split(":")[1]
        if platform != site.runner.split(":")[1]:
            site = replace(site, device=self.profile.hardware["cpu"] if platform == "cpu" else platform)
        return replace(site, runner=runner)

    def described(self, framework: str) -> str:
        return f"{framework} {importlib.metadata.version(framework)} on {self.sites[0].device}"

    def other_path(self, spec: RunnerSpec) -> Runner:
        """A further runner on the same device."""
        if spec not in self._others:
            self._others[spec] = _open(spec)
        return self._others[spec]

    def forget_programs(self) -> None:
        for runner in (*self.runners, *self._others.values()):
            runner.forget_programs()


@cache
def worker_for(config: WorkerConfig, node: str) -> Worker:
    return Worker(config, node)
