"""The keys that need more than a value: groups, paths and Hydra's own."""

from collections.abc import Iterator, Mapping
from typing import Any

from opdiff.errors import Refusal
from opdiff.names import fold

BASELINE_BACKEND = "baseline.backend"
GROUPS = ("mode", "backend", "baseline", "suite", "cluster", BASELINE_BACKEND)
_FOLDER_KEYS = ("out", "dump_dir", "report_dir", "from_dumps", "cache_dir", "lowering.dir")
RUN_DIR, SWEEP_DIR, RUN_MODE = "hydra.run.dir", "hydra.sweep.dir", "hydra.mode"
PATH_KEYS = (*_FOLDER_KEYS, "known", "accept", "model", "baseline.model", RUN_DIR, SWEEP_DIR)
HYDRA_VALUES = (RUN_DIR, SWEEP_DIR, "hydra.job.name")
SWEEP_PARAMS = "hydra.sweeper.params."
# The values that describe what opdiff does anyway.
_HARMLESS = {
    RUN_MODE: ("RUN", "MULTIRUN", "null"),
    "hydra.job.chdir": ("false", "null"),
    "hydra.output_subdir": ("null",),
    "hydra.verbose": ("false",),
    "hydra/job_logging": ("default", "disabled", "none"),
    "hydra/hydra_logging": ("default", "disabled", "none"),
    "hydra/launcher": ("basic",),
    "hydra/sweeper": ("basic",),
}


def leaves(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_hydras(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def check_hydras(key: str, value: object, where: str = "") -> None:
    """Hydra launches nothing here, so a key that opdiff does not act on would be ignored in silence."""
    if key in HYDRA_VALUES or key.startswith(SWEEP_PARAMS):
        return
    if key not in _HARMLESS:
        raise Refusal(
            f"{key}{where} has no effect, because opdiff runs its jobs itself. "
            "Leave it out; out= says where results go, and cluster= where jobs run."
        )
    if fold("null" if value is None else str(value)) not in map(fold, _HARMLESS[key]):
        raise Refusal(f'{key}{where} cannot be "{value}" in opdiff. It takes {", ".join(_HARMLESS[key])}.')
