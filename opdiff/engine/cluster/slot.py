"""One reserved device and the lasting worker that serves it."""

import uuid
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from opdiff.engine.cluster.forking.launch import can_be_forked
from opdiff.engine.cluster.forking.setup_worker import SERVER_VARIABLE
from opdiff.engine.cluster.nodes import bundle
from opdiff.engine.cluster.remote import retire
from opdiff.engine.cluster.variables import slot_variables
from opdiff.engine.worker.config import WorkerConfig


@cache
def _remote(function: Callable[..., Any]) -> Any:
    # Ray would run a crashing task four times, and hide which attempt died of what.
    return ray.remote(max_retries=0, max_calls=1 if function is retire else 0)(function)


def on_node(node: str, function: Callable[..., Any], variables: Mapping[str, str]) -> Any:
    """A Ray task that needs the node's disk and none of its resources."""
    placed = NodeAffinitySchedulingStrategy(node, soft=False)
    runtime_env = {"env_vars": dict(variables)} if variables else None
    return _remote(function).options(num_cpus=0, scheduling_strategy=placed, runtime_env=runtime_env)


class Slot:
    """A placement group keeps the device ours between tasks, and shows the autoscaler what is wanted."""

    def __init__(self, config: WorkerConfig, variables: Mapping[str, str], server: Path | None) -> None:
        self.config = config
        self.node = ""
        self.ready = False
        backend = config.runner.backend
        self._group = placement_group([bundle(backend)])
        own = slot_variables(config.runner, config.runs_jax)
        # Ray reuses a worker only for the same environment, so the slot's name ties its tasks to one process.
        self._variables = {**variables, **own, "OPDIFF_SLOT": uuid.uuid4().hex}
        if server and can_be_forked(backend):
            self._variables[SERVER_VARIABLE] = str(server)

    def find_node(self) -> bool:
        """Whether Ray has placed the slot."""
        state = placement_group_table(self._group)
        self.node = state["bundles_to_node_id"][0] if state["state"] == "CREATED" else ""
        return bool(self.node)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        backend = self.config.runner.backend
        held = {backend.resource: backend.chips}
        task = _remote(function).options(
            num_cpus=held.pop("CPU", 0),
            num_gpus=held.pop("GPU", 0),
            resources=held,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=0),
            runtime_env={"env_vars": self._variables},
        )
        return task.remote(*arguments)

    def release(self) -> None:
        """This also ends a task that is still running."""
        remove_placement_group(self._group)
