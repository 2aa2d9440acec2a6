"""Running tasks on Ray, on workers that can die and nodes that can vanish."""

import hashlib
import logging
import pickle
import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, RuntimeEnvSetupError, WorkerCrashedError

from opdiff.cache import prune
from opdiff.engine.cluster import nodes, remote
from opdiff.engine.cluster.pool import Pool
from opdiff.engine.cluster.retry import after_death, after_loss
from opdiff.engine.cluster.slot import Slot, on_node
from opdiff.engine.worker.config import Profile, WorkerConfig
from opdiff.engine.worker.task import Attempt, Result, Task
from opdiff.engine.worker.watch import take_evidence
from opdiff.errors import DeviceBusy, Refusal, Unfinished, first_line
from opdiff.identity import build
from opdiff.settings import Cluster
from opdiff.store import Dump
from opdiff.store.hdf5 import Unreadable

log = logging.getLogger(__name__)
_probe = remote.make_probe()
_SURVEY_SECONDS = 1.0
_FILE_TASK_SECONDS = 60.0
# A killed worker's TPU stays busy for about 2.4 s.
_TPU_RELEASE_SECONDS = 4.0


@dataclass(frozen=True)
class _Running:
    slot: Slot
    attempt: Attempt | None
    """None for the probe with which a slot starts."""
    name: str = ""


class RayPool(Pool):
    def __init__(
        self,
        configs: Sequence[WorkerConfig],
        inbox: Path,
        cluster: Cluster,
        variables: Mapping[str, str],
        server: Path | None,
    ) -> None:
        super().__init__(configs, inbox)
        self._cluster, self._variables, self._server = cluster, variables, server
        self._shares_disk = cluster.name == "local"
        # A resumed run gets the same token, and so clears what a killed driver left on the nodes.
        token = hashlib.sha256(f"{socket.gethostname()}:{inbox.resolve()}".encode()).hexdigest()[:16]
        self._scratch = str(inbox.resolve()) if self._shares_disk else f"opdiff-shards-{token}"
        self._slots: list[Slot] = []
        self._running: dict[Any, _Running] = {}
        self._profiles: dict[WorkerConfig, Profile] = {}
        self._used_nodes: set[str] = set()
        self._surveyed = -_SURVEY_SECONDS
        self._last_placed = dict.fromkeys(configs, time.monotonic())
        self._failed_starts = 0

    def start(self) -> dict[WorkerConfig, Profile]:
        while len(self._profiles) < len(self.configs):
            self._step()
        return self._profiles

    def size(self, config: WorkerConfig) -> int:
        return max(len(self._slots_of(config)), 1)

    def _next_result(self) -> tuple[Task[Any], Result]:
        while True:
            self._dispatch()
            if ended := self._step():
                return ended

    def _slots_of(self, config: WorkerConfig) -> list[Slot]:
        return [slot for slot in self._slots if slot.config == config]

    def _dispatch(self) -> None:
        busy = {running.slot for running in self._running.values()}
        for slot in self._slots:
            if slot.ready and slot not in busy and self.waiting[slot.config]:
                attempt, name = self.waiting[slot.config].popleft(), uuid.uuid4().hex
                task = attempt.task
                sent = (
                    attempt
                    if self._shares_disk
                    else replace(attempt, task=replace(task, stored=task.stored.loaded()))
                )
                reference = slot.submit(remote.run, sent, self._scratch, name)
                self._running[reference] = _Running(slot, attempt, name)

    def _step(self) -> tuple[Task[Any], Result] | None:
        if time.monotonic() - self._surveyed >= _SURVEY_SECONDS:
            self._survey()
        if not self._running:
            time.sleep(_SURVEY_SECONDS / 20)
            self._probe_placed()
            return None
        ended, _ = ray.wait(list(self._running), timeout=_SURVEY_SECONDS / 4)
        if not ended:
            return None
        running = self._running.pop(ended[0])
        if running.attempt is None:
            self._admit(running.slot, ended[0])
            return None
        try:
            result = ray.get(ended[0])
        except RayError as error:
            self._recover(running, running.attempt, error)
            return None
        if result.log.strip():
            log.info("From the batch that starts with %s:\n%s", running.attempt.task.cases[0].id, result.log)
        self._dispatch()  # The worker need not wait for its shard to travel.
        try:
            return running.attempt.task, self._fetch(running.slot.node, result)
        except (RayError, Unreadable) as error:
            self._recover(running, running.attempt, error)
            return None

    def _survey(self) -> None:
        """Keep a slot for every chip in the cluster, as nodes come and go."""
        self._surveyed, cluster_nodes = time.monotonic(), ray.nodes()
        alive = {node["NodeID"] for node in cluster_nodes if node["Alive"]}
        for slot in [slot for slot in self._slots if slot.node and slot.node not in alive]:
            self._drop(slot)
        # A worker that needs a certain type of chip chooses first.
        for config in sorted(self.configs, key=lambda config: not config.runner.backend.accelerator_type):
            backend = config.runner.backend
            room = nodes.capacity(cluster_nodes, backend)
            rivals = [other.runner.backend for other in self.configs if other != config]
            if any(rival.resource == backend.resource for rival in rivals) and not (
                backend.accelerator_type and all(rival.accelerator_type for rival in rivals)
            ):
                room = (room + 1) // 2
            wanted = max(min(room, config.most_workers or self._cluster.workers or room), 1)
            self._slots += [
                Slot(config, self._variables, self._server)
                for _ in range(wanted - len(self._slots_of(config)))
            ]
            self._check_placed(config, room, cluster_nodes)
        self._probe_placed()

    def _check_placed(self, config: WorkerConfig, room: int, cluster_nodes: Sequence[nodes.Node]) -> None:
        if any(slot.node for slot in self._slots_of(config)):
            self._last_placed[config] = time.monotonic()
            return
        waited = time.monotonic() - self._last_placed[config]
        if waited >= (max(self._cluster.wait, _FILE_TASK_SECONDS / 2) if room else self._cluster.wait):
            problem = (
                f"no node has {nodes.describe(config.runner.backend)}{' free' if room else ''} after "
                f"{self._cluster.wait:g} s. The cluster has {nodes.offer(cluster_nodes)}. "
                "Raise cluster.wait if the autoscaler needs longer."
            )
            raise (Unfinished if len(self._profiles) == len(self.configs) else Refusal)(problem)

    def _probe_placed(self) -> None:
        for slot in self._slots:
            if not slot.node and slot.find_node():
                nodes.capacity(ray.nodes(), slot.config.runner.backend)  # A new node may be one to refuse.
                self._used_nodes.add(slot.node)
                self._running[slot.submit(_probe, build(), pickle.dumps(slot.config))] = _Running(slot, None)

    def _admit(self, slot: Slot, probe: Any) -> None:
        where = f"node {slot.node[:8]}"
        try:
            answer = ray.get(probe)
        except (RayTaskError, RuntimeEnvSetupError) as error:
            cause = first_line(getattr(error, "cause", error))
            raise Refusal(f"a worker cannot start on {where}: {cause}") from error
        except RayError as error:
            self._failed_starts += 1
            if self._failed_starts > self._most_starts():
                raise Unfinished(f"workers keep dying as they start: {first_line(error)}") from error
            self._drop(slot)
            return
        if isinstance(answer, DeviceBusy) and self._failed_starts < self._most_starts():
            # An earlier pool's worker may still hold it. libtpu tries once, so this takes a new process.
            self._failed_starts += 1
            self._drop(slot)
            time.sleep(_TPU_RELEASE_SECONDS / max(len(self._slots), 1))
            return
        if isinstance(answer, Refusal):
            raise answer
        if isinstance(answer, str):
            theirs = "no opdiff" if answer == "none" else f"opdiff version {answer}"
            raise Refusal(
                f"{where} has {theirs}, and this is version {build()}. Install the same on every node."
            )
        first = self._profiles.setdefault(slot.config, answer)
        for name in {**first.software, **answer.software}:
            if first.software.get(name) != (value := answer.software.get(name)):
                raise Refusal(
                    f"node {answer.hardware['node']} has {name} {value!r} and node "
                    f"{first.hardware['node']} has {first.software.get(name)!r}. One run cannot mix them."
                )
        slot.ready, self._failed_starts = True, 0

    def _most_starts(self) -> int:
        return (self._cluster.retries + 1) * len(self._slots)

    def _drop(self, slot: Slot) -> None:
        """Give up a slot. What it was running goes back in the queue, and the next survey replaces it."""
        if slot not in self._slots:
            return
        self._slots.remove(slot)
        slot.release()
        self._last_placed[slot.config] = time.monotonic()
        for reference in [key for key, running in self._running.items() if running.slot is slot]:
            if attempt := self._running.pop(reference).attempt:
                self._again(after_loss(attempt, "its node was lost", self._cluster.retries))

    def _again(self, attempt: Attempt) -> None:
        self.waiting[attempt.task.worker].appendleft(attempt)

    def _recover(self, running: _Running, attempt: Attempt, error: Exception) -> None:
        slot, retries = running.slot, self._cluster.retries
        log.warning("The batch that starts with %s failed: %s", attempt.task.cases[0].id, error)
        if isinstance(error, WorkerCrashedError):
            try:
                death = self._examine(running)
            except RayError as lost:
                error = lost
            else:
                log.warning(death.log)
                self._again(after_death(attempt, death, retries))
                time.sleep(_TPU_RELEASE_SECONDS if slot.config.runner.backend.platform == "tpu" else 0)
                return
        cause = first_line(error.cause if isinstance(error, RayTaskError) else error)
        self._again(after_loss(attempt, f"of {cause}", retries))
        if not isinstance(error, RayTaskError | OutOfMemoryError | Unreadable):
            self._drop(slot)

    def _examine(self, running: _Running) -> Any:
        if self._shares_disk:
            return take_evidence(self.inbox / running.name)
        examine = on_node(running.slot.node, remote.examine, self._variables).remote(
            self._scratch, running.name
        )
        return ray.get(examine, timeout=_FILE_TASK_SECONDS)

    def _fetch(self, node: str, result: Result) -> Result:
        if result.shard is None or self._shares_disk:
            return result
        arrived = self.inbox / result.shard.name
        # One task for each piece, since only a private option keeps a generator from filling Ray's store.
        take_piece, size = on_node(node, remote.take_piece, self._variables), remote.PIECE_BYTES
        with arrived.open("wb") as file:
            while size == remote.PIECE_BYTES:
                size = file.write(ray.get(take_piece.remote(result.shard, file.tell())))
        with Dump(arrived) as shard:
            shard.verify()
            shard.section("index")
        return replace(result, shard=arrived)

    def __exit__(self, *_: object) -> None:
        cache_dir, cache_bytes = self.configs[0].cache_dir, self.configs[0].cache_bytes
        if self._shares_disk and cache_dir:
            prune(cache_dir, cache_bytes)
        try:
            self._free_devices()
            if not self._shares_disk:
                tidying = [
                    on_node(node, remote.tidy, self._variables).remote(self._scratch, cache_dir, cache_bytes)
                    for node in self._used_nodes
                ]
                ray.wait(tidying, num_returns=len(tidying), timeout=_FILE_TASK_SECONDS)
        except RayError as error:
            log.warning("The nodes were not tidied: %s", error)

    def _free_devices(self) -> None:
        busy = {running.slot for running in self._running.values()}
        leaving = [slot.submit(remote.retire) for slot in self._slots if slot.node and slot not in busy]
        ray.wait(leaving, num_returns=len(leaving), timeout=_FILE_TASK_SECONDS / 6)
        for slot in self._slots:
            slot.release()
