"""A real Ray cluster of several nodes on loopback, whose GPUs and TPUs exist only as resources.

It runs as a process of its own, because Ray reads its loopback settings on import. Each line on stdin
is a request in JSON, and each gets a line in answer.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from opdiff.engine.cluster import loopback
from opdiff.settings import PRETENDED_TPU

QUICK_TO_NOTICE_A_LOSS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
}


class FakeCluster:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {**loopback.variables(), **PRETENDED_TPU}
        root = str(Path(__file__).parents[2])
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            env={**os.environ, **self.environment, "PYTHONPATH": root},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.environment["RAY_ADDRESS"] = self._answer()
        self.ids = {}

    def _answer(self):
        while not (line := self._process.stdout.readline()).startswith("answer "):
            assert line, "the cluster ended"
        return json.loads(line.removeprefix("answer "))

    def _ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def add(self, name, environment=None, **node):
        """Each node has its own temporary folder, where its shards wait."""
        (self.folder / name).mkdir(exist_ok=True)
        environment = {"TMPDIR": str(self.folder / name), **(environment or {})}
        self.ids[name] = self._ask(add=name, environment=environment, node=node)[:8]

    def kill(self, name):
        self._ask(kill=name)

    def free(self):
        return self._ask(free=True)

    def workers_with_jax(self):
        """The ids of the processes that would hold a device."""
        found = set()
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error, OSError):
                if "jaxlib" in Path(f"/proc/{process.pid}/maps").read_text():
                    found.add(process.pid)
        return found

    def close(self):
        self._process.communicate(timeout=120)


def serve(home):
    import ray
    from ray.cluster_utils import Cluster

    def answer(value):
        print("answer", json.dumps(value), flush=True)

    with loopback.private_home(home):
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK_TO_NOTICE_A_LOSS}
        cluster, nodes = Cluster(initialize_head=True, head_node_args=head), {}
        try:
            answer(cluster.address)
            for request in map(json.loads, sys.stdin):
                if "add" in request:
                    with loopback.environment(request["environment"]):
                        nodes[request["add"]] = node = cluster.add_node(**{"num_cpus": 0, **request["node"]})
                    answer(node.node_id)
                elif "kill" in request:
                    answer(cluster.remove_node(nodes.pop(request["kill"]), allow_graceful=False))
                else:
                    ray.init(address=cluster.address, ignore_reinit_error=True, log_to_driver=False)
                    answer(ray.available_resources())
        finally:
            ray.shutdown()
            cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="opdiff-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        serve(Path(folder))
