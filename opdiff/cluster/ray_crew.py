"""Running batches as Ray tasks, on workers that can die and nodes that can vanish."""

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

from opdiff.cluster import nodes, tasks
from opdiff.cluster.crew import Assignment, Crew
from opdiff.cluster.retry import after_death, after_loss
from opdiff.cluster.slot import Slot, on_node
from opdiff.errors import Refusal, Unfinished, first_line
from opdiff.identity import build
from opdiff.settings import Cluster
from opdiff.store.hdf5 import Unreadable
from opdiff.store.reader import Dump
from opdiff.work.cache import prune
from opdiff.work.order import Batch, Post, Profile, Yield
from opdiff.work.watch import take_evidence

log = logging.getLogger(__name__)
_probe = tasks.make_probe()
_SURVEY_SECONDS = 1.0
_CHORE_SECONDS = 60.0
# A killed worker's TPU stays busy for about 2.4 s.
_TPU_RELEASE_SECONDS = 4.0


@dataclass(frozen=True)
class _Flight:
    slot: Slot
    assignment: Assignment | None
    """None for the probe with which a slot starts."""
    name: str = ""


class RayCrew(Crew):
    def __init__(
        self, posts: Sequence[Post], inbox: Path, cluster: Cluster, variables: Mapping[str, str]
    ) -> None:
        super().__init__(posts, inbox)
        self._cluster, self._variables = cluster, variables
        self._shares_disk = cluster.name == "local"
        # The same for a run that goes on, so that it clears what a killed driver left on the nodes.
        token = hashlib.sha256(f"{socket.gethostname()}:{inbox.resolve()}".encode()).hexdigest()[:16]
        self._scratch = str(inbox.resolve()) if self._shares_disk else f"opdiff-shards-{token}"
        self._slots: list[Slot] = []
        self._flights: dict[Any, _Flight] = {}
        self._profiles: dict[Post, Profile] = {}
        self._used_nodes: set[str] = set()
        self._surveyed = -_SURVEY_SECONDS
        self._last_placed = dict.fromkeys(posts, time.monotonic())
        self._failed_starts = 0

    def start(self) -> dict[Post, Profile]:
        while len(self._profiles) < len(self.posts):
            self._step()
        return self._profiles

    def size(self, post: Post) -> int:
        return max(len(self._slots_of(post)), 1)

    def collect(self) -> tuple[Batch, Yield]:
        while True:
            self._dispatch()
            if ended := self._step():
                return ended

    def _slots_of(self, post: Post) -> list[Slot]:
        return [slot for slot in self._slots if slot.post == post]

    def _dispatch(self) -> None:
        busy = {flight.slot for flight in self._flights.values()}
        for slot in self._slots:
            if slot.ready and slot not in busy and self.waiting[slot.post]:
                assignment, name = self.waiting[slot.post].popleft(), uuid.uuid4().hex
                stored = assignment.stored if self._shares_disk else assignment.stored.loaded()
                task = slot.submit(tasks.run, assignment.batch, stored, self._scratch, name)
                self._flights[task] = _Flight(slot, assignment, name)

    def _step(self) -> tuple[Batch, Yield] | None:
        if time.monotonic() - self._surveyed >= _SURVEY_SECONDS:
            self._survey()
        if not self._flights:
            time.sleep(_SURVEY_SECONDS / 20)
            self._probe_placed()
            return None
        ended, _ = ray.wait(list(self._flights), timeout=_SURVEY_SECONDS / 4)
        if not ended:
            return None
        flight = self._flights.pop(ended[0])
        if flight.assignment is None:
            self._admit(flight.slot, ended[0])
            return None
        try:
            result = ray.get(ended[0])
        except RayError as error:
            self._recover(flight, flight.assignment, error)
            return None
        if isinstance(result, Refusal):
            raise result
        if result.log.strip():
            log.info(
                "From the batch that starts with %s:\n%s", flight.assignment.batch.cases[0].id, result.log
            )
        self._dispatch()  # The worker need not wait for its shard to travel.
        try:
            return flight.assignment.batch, self._fetch(flight.slot.node, result)
        except (RayError, Unreadable) as error:
            self._recover(flight, flight.assignment, error)
            return None

    def _survey(self) -> None:
        """Keep a slot for every chip in the cluster, as nodes come and go."""
        self._surveyed, cluster_nodes = time.monotonic(), ray.nodes()
        alive = {node["NodeID"] for node in cluster_nodes if node["Alive"]}
        for slot in [slot for slot in self._slots if slot.node and slot.node not in alive]:
            self._drop(slot)
        # A post that needs a certain type of chip chooses first.
        for post in sorted(self.posts, key=lambda post: not post.runner.backend.accelerator_type):
            backend = post.runner.backend
            room = nodes.capacity(cluster_nodes, backend)
            rivals = [other.runner.backend for other in self.posts if other != post]
            if any(rival.resource == backend.resource for rival in rivals) and not (
                backend.accelerator_type and all(rival.accelerator_type for rival in rivals)
            ):
                room = (room + 1) // 2
            wanted = max(min(room, post.most_workers or self._cluster.workers or room), 1)
            self._slots += [Slot(post, self._variables) for _ in range(wanted - len(self._slots_of(post)))]
            self._check_placed(post, room, cluster_nodes)
        self._probe_placed()

    def _check_placed(self, post: Post, room: int, cluster_nodes: Sequence[nodes.Node]) -> None:
        if any(slot.node for slot in self._slots_of(post)):
            self._last_placed[post] = time.monotonic()
            return
        waited = time.monotonic() - self._last_placed[post]
        if waited >= (max(self._cluster.wait, _CHORE_SECONDS / 2) if room else self._cluster.wait):
            problem = (
                f"no node has {nodes.describe(post.runner.backend)}{' free' * bool(room)} after "
                f"{self._cluster.wait:g} s. The cluster has {nodes.offer(cluster_nodes)}. "
                "Raise cluster.wait if the autoscaler needs longer."
            )
            raise (Unfinished if len(self._profiles) == len(self.posts) else Refusal)(problem)

    def _probe_placed(self) -> None:
        for slot in self._slots:
            if not slot.node and slot.find_node():
                nodes.capacity(ray.nodes(), slot.post.runner.backend)  # A new node may be one to refuse.
                self._used_nodes.add(slot.node)
                self._flights[slot.submit(_probe, build(), pickle.dumps(slot.post))] = _Flight(slot, None)

    def _admit(self, slot: Slot, probe: Any) -> None:
        where = f"node {slot.node[:8]}"
        try:
            answer = ray.get(probe)
        except (RayTaskError, RuntimeEnvSetupError) as error:
            cause = first_line(getattr(error, "cause", error))
            raise Refusal(f"a worker cannot start on {where}: {cause}") from error
        except RayError as error:
            self._failed_starts += 1
            if self._failed_starts > (self._cluster.retries + 1) * len(self._slots):
                raise Unfinished(f"workers keep dying as they start: {first_line(error)}") from error
            self._drop(slot)
            return
        if isinstance(answer, Refusal):
            raise answer
        if isinstance(answer, str):
            theirs = "no opdiff" if answer == "none" else f"opdiff version {answer}"
            raise Refusal(
                f"{where} has {theirs}, and this is version {build()}. Install the same on every node."
            )
        first = self._profiles.setdefault(slot.post, answer)
        for name, value in answer.software.items():
            if first.software.get(name) != value:
                raise Refusal(
                    f"node {answer.hardware['node']} has {name} {value!r} and node "
                    f"{first.hardware['node']} has {first.software.get(name)!r}. One run cannot mix them."
                )
        slot.ready, self._failed_starts = True, 0

    def _drop(self, slot: Slot) -> None:
        """Give up a slot. What it was running goes back in the queue, and the next survey replaces it."""
        if slot not in self._slots:
            return
        self._slots.remove(slot)
        slot.release()
        self._last_placed[slot.post] = time.monotonic()
        for task in [task for task, flight in self._flights.items() if flight.slot is slot]:
            if assignment := self._flights.pop(task).assignment:
                self._again(after_loss(assignment, "its node was lost", self._cluster.retries))

    def _again(self, assignment: Assignment) -> None:
        self.waiting[assignment.batch.post].appendleft(assignment)

    def _recover(self, flight: _Flight, assignment: Assignment, error: Exception) -> None:
        slot, retries = flight.slot, self._cluster.retries
        log.warning("The batch that starts with %s failed: %s", assignment.batch.cases[0].id, error)
        if isinstance(error, WorkerCrashedError):
            try:
                death = self._examine(flight)
            except RayError as lost:
                error = lost
            else:
                log.warning(death.log)
                self._again(after_death(assignment, death, retries))
                time.sleep(_TPU_RELEASE_SECONDS * (slot.post.runner.backend.platform == "tpu"))
                return
        cause = first_line(error.cause if isinstance(error, RayTaskError) else error)
        self._again(after_loss(assignment, f"of {cause}", retries))
        if not isinstance(error, RayTaskError | OutOfMemoryError | Unreadable):
            self._drop(slot)

    def _examine(self, flight: _Flight) -> Any:
        if self._shares_disk:
            return take_evidence(self.inbox / flight.name)
        chore = on_node(flight.slot.node, tasks.examine, self._variables).remote(self._scratch, flight.name)
        return ray.get(chore, timeout=_CHORE_SECONDS)

    def _fetch(self, node: str, result: Yield) -> Yield:
        if result.shard is None:
            return result
        arrived = self.inbox / result.shard.name
        if not self._shares_disk:
            chore = on_node(node, tasks.stream, self._variables, _generator_backpressure_num_objects=4)
            with arrived.open("wb") as file:
                for piece in chore.remote(result.shard):
                    file.write(ray.get(piece))
        with Dump(arrived) as shard:
            shard.verify()
            shard.section("index")
        return replace(result, shard=arrived)

    def close(self) -> None:
        cache_dir, cache_bytes = self.posts[0].cache_dir, self.posts[0].cache_bytes
        if self._shares_disk and cache_dir:
            prune(cache_dir, cache_bytes)
        try:
            self._free_devices()
            if not self._shares_disk:
                chores = [
                    on_node(node, tasks.tidy, self._variables).remote(self._scratch, cache_dir, cache_bytes)
                    for node in self._used_nodes
                ]
                ray.wait(chores, num_returns=len(chores), timeout=_CHORE_SECONDS)
        except RayError as error:
            log.warning("The nodes were not tidied: %s", error)

    def _free_devices(self) -> None:
        busy = {flight.slot for flight in self._flights.values()}
        leaving = [slot.submit(tasks.retire) for slot in self._slots if slot.node and slot not in busy]
        ray.wait(leaving, num_returns=len(leaving), timeout=_CHORE_SECONDS / 6)
        for slot in self._slots:
            slot.release()
