"""The variables that choose JAX's backend. They are known without importing JAX."""

from opdiff.settings import RunnerSpec

HOST_DEVICES = 4


def environment(spec: RunnerSpec, runs_jax: bool = True) -> dict[str, str]:
    """Variables that must be set before JAX first computes, because it fixes its backend once."""
    platform = spec.backend.platform if runs_jax else "cpu"
    return {
        # `gpu` is CUDA or ROCm, whichever is installed, and JAX_PLATFORMS cannot say that.
        # Beside a TPU the CPU stays open, for a model's shadow in float64.
        "JAX_PLATFORMS": {"cpu": "cpu", "gpu": "", "tpu": "tpu,cpu"}[platform],
        "JAX_NUM_CPU_DEVICES": str(HOST_DEVICES),
        # JAX would take 75% of the card and starve PyTorch beside it.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Where libtpu is installed but not wanted, it must not ask a cloud's metadata address for a TPU.
        **({} if platform == "tpu" else {"TPU_SKIP_MDS_QUERY": "1"}),
    }
