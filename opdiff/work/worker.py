"""The runners of this process, which last for all of its batches."""

import importlib.metadata
import importlib.util
import platform
import re
from functools import cache
from pathlib import Path

from opdiff.errors import Refusal
from opdiff.ops.catalogue import catalogue
from opdiff.runners.base import Runner
from opdiff.runners.jax_runner import JaxRunner
from opdiff.settings import RunnerSpec
from opdiff.store.record import Site
from opdiff.work.cache import cache_folder
from opdiff.work.order import Post, Profile

_LIBRARIES = ("numpy", "scipy", "ml_dtypes", "gmpy2")
_EXTRAS = {
    "torch": ("torch", "comparing with PyTorch", "torch"),
    "tf": ("tensorflow", "comparing with TensorFlow", "tensorflow-cpu"),
    "tpu": ("libtpu", "the TPU compiler", '"jax[tpu]"'),
}


def require(extra: str) -> None:
    module, purpose, package = _EXTRAS[extra]
    if importlib.util.find_spec(module) is None:
        raise Refusal(
            f"{purpose} needs it installed: pip install {package}, or opdiff's extra [{extra}]."
            + " mode=jax-only and mode=accuracy work without it." * (extra == "torch")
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


class Worker:
    def __init__(self, post: Post, node: str) -> None:
        self.ops = catalogue(post.plugins)
        specs = [post.runner, *([post.baseline] if post.baseline else [])]
        self.runners = [_open(spec) for spec in specs]
        self._others: dict[RunnerSpec, Runner] = {}
        model, features = _cpu()
        self.sites = [
            Site(
                spec.label,
                model if spec.backend.platform == "cpu" else runner.device,
                spec.backend.resource,
                node,
            )
            for spec, runner in zip(specs, self.runners, strict=True)
        ]
        software = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        for runner in self.runners:
            software |= runner.provenance()
        hardware = {"runner": post.runner.label, "device": self.sites[0].device, "cpu": model, "node": node}
        self.profile = Profile(software, hardware)
        for runner, site in zip(self.runners, self.sites, strict=True):
            if isinstance(runner, JaxRunner):
                identity = {**runner.provenance(), "device": site.device, "cpu": model + features}
                runner.keep_programs_in(cache_folder(post.cache_dir, identity) if post.cache_dir else None)

    def also(self, spec: RunnerSpec) -> Runner:
        """Another path on the same device."""
        if spec not in self._others:
            self._others[spec] = _open(spec)
        return self._others[spec]

    def forget_programs(self) -> None:
        for runner in (*self.runners, *self._others.values()):
            runner.forget_programs()


@cache
def worker_for(post: Post, node: str) -> Worker:
    return Worker(post, node)
