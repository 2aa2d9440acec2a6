"""Opening JAX's device, and saying why one did not open."""

import importlib.metadata
import logging
import re
from logging.handlers import BufferingHandler
from typing import Any

import jax

from opdiff.errors import DeviceBusy, Refusal, first_line

_BUSY = re.compile(r"already in use|[Dd]evice or resource busy|libtpu.*lockfile")


def open_device(platform: str) -> Any:
    # JAX only logs why a plugin did not load, and goes on without it.
    log, logger = BufferingHandler(capacity=1000), logging.getLogger("jax")
    logger.addHandler(log)
    way_out = " A PyTorch model or sweep needs only framework=torch." if platform == "gpu" else ""
    try:
        device = jax.devices()[0]
    except (RuntimeError, AssertionError) as error:
        problem = f"JAX cannot open a {platform} here: {first_line(error, _BUSY)}"
        if _BUSY.search(str(error)):
            raise DeviceBusy(problem) from error
        raise Refusal(f"{problem.rstrip('.')}.{way_out}") from error
    finally:
        logger.removeHandler(log)
    if device.platform != platform:
        errors = [one.exc_info[1] for one in log.buffer if one.exc_info and one.exc_info[1]]
        why = f" {_why_no_gpu(errors).rstrip('.')}.{way_out}" if platform == "gpu" else ""
        raise Refusal(
            f"JAX finds no {platform} here, only a {device.platform}, and opdiff never falls back.{why}"
        )
    return device


def _why_no_gpu(logged: list[BaseException]) -> str:
    if logged:
        return f"Its plugin did not load: {first_line(logged[0])}"
    if not importlib.metadata.entry_points(group="jax_plugins"):
        return 'It has no GPU plugin: pip install "jax[cuda13]", or opdiff\'s extra [gpu].'
    try:
        jax.devices("cuda")
    except RuntimeError as error:
        if "failed to initialize" in str(error):
            return first_line(error)
    return "Its plugin sees no card. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
