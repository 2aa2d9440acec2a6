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
from opdiff.runners.jax_runner import JaxRunner, use_cache
from opdiff.settings import RunnerSpec
from opdiff.store.record import Site
from opdiff.work.cache import cache_folder
from opdiff.work.order import Post, Profile

_LIBRARIES = ("numpy", "scipy", "ml_dtypes", "gmpy2")


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise Refusal(
            "comparing with PyTorch needs it installed: pip install torch, or opdiff's extra [torch]. "
            "mode=jax-only and mode=accuracy work without it."
        )


def _open(spec: RunnerSpec) -> Runner:
    if spec.framework == "jax":
        return JaxRunner(spec)
    require_torch()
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
        if post.runner.framework == "jax":
            identity = {
                **self.runners[0].provenance(),
                "device": self.sites[0].device,
                "cpu": model + features,
            }
            use_cache(cache_folder(post.cache_dir, identity) if post.cache_dir else None)


@cache
def worker_for(post: Post, node: str) -> Worker:
    return Worker(post, node)
