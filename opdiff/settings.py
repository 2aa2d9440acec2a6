"""What a run was asked to do, as frozen data. Defaults and their meaning are in `conf/`."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from opdiff.machine import memory_bytes

FRAMEWORKS = {"jax": "JAX", "torch": "PyTorch", "tf": "TensorFlow"}
SUBJECTS = ("jax", "torch")
PREVIEWS = {"like_tpu": "tpu", "like_gpu": "gpu"}
"""The paths on which a CPU cuts the operands of dots and convolutions, and the chip that each stands for."""
PATHS = {
    "jax": ("jit", "eager", "constant", "export", *PREVIEWS),
    "torch": ("eager", "compile"),
    "tf": ("eager", "graph", "compiled", "saved_model"),
}
TARGETS = ("cpu", "cuda", "rocm", "tpu")
TPU_CHIPS = {"v2": "2x2", "v3": "2x2", "v4": "2x2x1", "v5e": "2x2", "v5p": "2x2x1", "v6e": "2x2"}
"""For each kind of TPU, the topology of one host."""
GPU_CARDS = ("a100", "h100", "b200")
# Without these, libtpu and Ray ask Google's metadata address which TPU this is, with no timeout.
PRETENDED_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_NAME": "pretended",
    "TPU_WORKER_ID": "0",
    "TPU_TOPOLOGY": "2x2",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


class Mode(StrEnum):
    COMPARE = "compare"
    JAX_ONLY = "jax-only"
    REPLAY = "replay"
    ACCURACY = "accuracy"
    LOWERING = "lowering"
    LIST = "list"
    REPORT = "report"


class Suite(StrEnum):
    QUICK = "quick"
    GRID = "grid"
    FULL = "full"
    LIBRARY = "library"


class FailOn(StrEnum):
    NEVER = "never"
    DIFF = "diff"
    BITS = "bits"


class Screen(StrEnum):
    """Where an exhaustive float32 sweep takes its first look at the results."""

    AUTO = "auto"
    HOST = "host"
    DEVICE = "device"


@dataclass(frozen=True)
class Backend:
    """Where a runner runs. Ray places it by `resource`; the framework opens `platform`."""

    name: str = "cpu"
    resource: str = "CPU"
    platform: str = "cpu"
    chips: int = 1
    accelerator_type: str | None = None
    compile_threads: int | None = 1
    """None is one for each core of the node."""


@dataclass(frozen=True)
class RunnerSpec:
    framework: str = "jax"
    backend: Backend = Backend()
    path: str = "jit"

    @property
    def previewed_chip(self) -> str | None:
        return PREVIEWS.get(self.path)

    @property
    def label(self) -> str:
        """Such as `jax:tpu:jit`. It names the platform that computes, not the resource that is held."""
        return f"{self.framework}:{self.backend.platform}:{self.path}"


@dataclass(frozen=True)
class Selection:
    """The suite, and the patterns that replace its choices. An empty tuple leaves the choice alone."""

    suite: Suite = Suite.QUICK
    ops: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tolerance:
    """The error in ULP that an elementwise op may have, by the width of its result."""

    ulp32: float = 16.0
    ulp16: float = 3.0
    ulp8: float = 1.0

    def for_bits(self, bits: int) -> float:
        return self.ulp32 if bits >= 32 else self.ulp16 if bits == 16 else self.ulp8


@dataclass(frozen=True)
class Limits:
    cases: int
    case_bytes: int
    given_model_bytes: int | None = field(metadata={"key": "model_bytes"})
    cache_bytes: int

    @property
    def model_bytes(self) -> int:
        """Unless it is given, the memory of the node that asks, which need not be the driver's."""
        return memory_bytes() if self.given_model_bytes is None else self.given_model_bytes


@dataclass(frozen=True)
class Cluster:
    name: str
    address: str | None
    workers: int | None
    wait: float
    retries: int


@dataclass(frozen=True)
class Lowering:
    dir: Path
    targets: tuple[str, ...]
    tpu: str | None
    """The kind of TPU to compile for, with none at hand."""
    gpu: str | None
    """The same for a GPU."""
    constant_bytes: int


@dataclass(frozen=True)
class Settings:
    mode: Mode
    subject: RunnerSpec
    baseline: RunnerSpec | None
    selection: Selection
    seed: int
    tolerance: Tolerance
    screen: Screen
    lowering: Lowering
    investigate: float
    timeout: float
    limits: Limits
    cluster: Cluster
    dump: bool
    dump_dir: Path
    report_dir: Path
    from_dumps: Path
    cache_dir: str | None
    known: Path | None
    accept: Path | None
    plugins: tuple[str, ...]
    model: str | None
    baseline_model: str | None
    trust_programs: bool
    fail_on: FailOn
    command: str
    checks_derivative: bool = False
    """`transforms=grad` with a model, where it selects nothing."""
    batch_axes: tuple[int | None, ...] | None = None
    causal_axes: tuple[int | None, ...] | None = None
    swept: tuple[str, ...] = ()
    """In a multirun, this point's own `KEY=VALUE` for each key that has several."""
