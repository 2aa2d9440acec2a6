"""The user's settings of JAX, XLA and PyTorch. Each is set aside, refused, or honoured and recorded."""

import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax

from opdiff.errors import Refusal

# These check or stop a program, or run another one than `jax.jit` does. Each has JAX's default here.
_SET_ASIDE: dict[str, Any] = {
    **dict.fromkeys(("disable_jit", "no_tracing", "no_execution", "debug_nans", "debug_infs"), False),
    **dict.fromkeys(("enable_checks", "check_tracer_leaks", "check_static_indices"), False),
    **dict.fromkeys(("debug_key_reuse", "thread_guard", "disallow_mesh_context_manager"), False),
    **dict.fromkeys(("legacy_prng_key", "numpy_rank_promotion"), "allow"),
    **{f"error_checking_behavior_{kind}": "ignore" for kind in ("nan", "divide", "oob")},
    **{f"transfer_guard_{way}": None for way in ("host_to_device", "device_to_device", "device_to_host")},
    "transfer_guard": None,
    "array_garbage_collection_guard": None,
    "numpy_dtype_promotion": "standard",
    "traceback_in_locations_limit": 100,
}
# `backend=` and `cache_dir=` take their place.
_OURS = ("platforms", "platform_name", "default_device", "num_cpu_devices", "enable_compilation_cache")
# With the first two `torch.compile` would run eagerly, and the last turns warnings into errors.
_VARIABLES_SET_ASIDE = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "PYTHONWARNINGS")
_XLA_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")
_ALWAYS_RECORDED = ("jax_default_matmul_precision", "jax_threefry_partitionable", "jax_default_prng_impl")
_TORCH_VARIABLES = re.compile(
    r"ATEN_CPU_CAPABILITY|(ONEDNN|DNNL)_(DEFAULT_FPMATH_MODE|MAX_CPU_ISA)|MKL_(CBWR|ENABLE_INSTRUCTIONS)|"
    r"CUBLAS_WORKSPACE_CONFIG|NVIDIA_TF32_OVERRIDE|TORCH_(ALLOW_TF32|BLAS_PREFER|LINALG_PREFER|CUDNN)_\w+|"
    r"TORCHINDUCTOR_(?!CACHE_DIR)\w+"
)
_BEFORE_PLUGINS = dict(jax.config.values)
_TRIAL = "import jax; jax.jit(abs)(1.0)"


def _is_honoured(option: str) -> bool:
    return option.removeprefix("jax_") not in (*_SET_ASIDE, *_OURS)


def set_aside() -> list[str]:
    """The variables of this process that opdiff does not obey."""
    names = [f"JAX_{name.upper()}" for name in (*_SET_ASIDE, "platform_name")]
    return [name for name in (*names, *_VARIABLES_SET_ASIDE) if name in os.environ]


def honoured() -> dict[str, str]:
    """The variables that set JAX's other options, which a cluster's workers must get too."""
    names = (option.upper() for option in jax.config.values if _is_honoured(option))
    return {name: os.environ[name] for name in names if name in os.environ}


def recorded() -> dict[str, str]:
    """XLA's flags, and the options that a variable or a plugin has set."""
    options = {
        option: str(value)
        for option, value in jax.config.values.items()
        if option in _ALWAYS_RECORDED
        or (
            _is_honoured(option)
            and (option.upper() in os.environ or value != _BEFORE_PLUGINS.get(option, value))
        )
    }
    return {**{name: os.environ.get(name, "") for name in _XLA_VARIABLES}, **options}


def torch_variables() -> dict[str, str]:
    """Those that can change PyTorch's numbers."""
    return {name: value for name, value in os.environ.items() if _TORCH_VARIABLES.fullmatch(name)}


def for_path(path: str) -> dict[str, Any]:
    """JAX 0.12 passes a constant of over 1 kB as an argument, and `path=constant` would fold nothing."""
    limit = "jax_embedded_constants_max_bytes"
    return {limit: -1} if path == "constant" and limit in jax.config.values else {}


def reset_options() -> None:
    """Again after any code of the user's has been imported, since that may set them too."""
    current = jax.config.values
    for name, default in _SET_ASIDE.items():
        if current.get(f"jax_{name}", default) != default:
            jax.config.update(f"jax_{name}", default)


def reset_variables() -> None:
    if "PYTHONWARNINGS" in os.environ:
        warnings.resetwarnings()
    for name in _VARIABLES_SET_ASIDE:
        os.environ.pop(name, None)
    if jax.config.values["jax_platform_name"]:
        jax.config.update("jax_platform_name", "")


@contextmanager
def own_options() -> Iterator[None]:
    """For a user's program, whose changes to JAX's options must not outlast it."""
    before = dict(jax.config.values)
    reset_options()
    try:
        yield
    finally:
        for option, value in jax.config.values.items():
            if before.get(option, value) != value:
                jax.config.update(option, before[option])


def check_xla_flags() -> None:
    if (flags := os.environ.get("XLA_FLAGS", "").strip()) and (complaint := _complaint_about(flags)):
        raise Refusal(f"XLA does not start with XLA_FLAGS={flags}: {complaint}")


@cache
def _complaint_about(flags: str) -> str:
    """In a process of its own, since XLA answers a bad flag by ending it."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    variables |= {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    ended = subprocess.run(
        [sys.executable, "-c", _TRIAL], env=variables, capture_output=True, text=True, errors="replace"
    )
    # XLA starts a line with its severity, and ends that prefix with a bracket.
    lines = [line for line in ended.stderr.splitlines() if line.strip()]
    said = [line.partition("] ")[2] for line in lines if line[0] in "EF" and "] " in line] or lines[-1:]
    return (said or ["it gave no reason"])[0][:400] if ended.returncode else ""
