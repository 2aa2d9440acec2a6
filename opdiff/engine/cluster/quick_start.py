"""What makes opdiff's own Ray start seconds sooner. Ray has no switch for any of it.

This replaces private names, so it is for one release of Ray. Any other starts plainly.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from opdiff.engine.cluster.forking import setup_worker

TESTED_RAY = "2.61.0"

Function = Callable[..., Any]
# The node needs a process in the agent's place that ends with its input, as `cat` does. Port -1 is none.
_NO_DASHBOARD_AGENT = (
    "--dashboard_agent_command=cat",
    "--dashboard_agent_listen_port=-1",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
)
# Each worker needs an environment of its own, so those started ahead would never be used.
_NO_SPARE_WORKERS = {"prestart_worker_first_driver": False, "enable_worker_prestart": False}
_NODE_START_SECONDS = 15


def is_tested_ray() -> bool:
    """Whether the installed Ray is the one whose private names are known. This does not import it."""
    return version("ray") == TESTED_RAY


def _left_out(_: Function) -> Function:
    return lambda *_, **__: None


def _without_dashboard_agent(start_process: Function) -> Function:
    def start(command: list[str], kind: str, **options: Any) -> Any:
        # Of two values for a flag, the last counts.
        return start_process([*command, *(_NO_DASHBOARD_AGENT if kind == "raylet" else ())], kind, **options)

    return start


def _with_our_stub(start_raylet: Function) -> Function:
    def start(node: Any, *arguments: Any, **options: Any) -> None:
        node._ray_params.setup_worker_path = setup_worker.__file__
        start_raylet(node, *arguments, **options)
        _wait_for(node)

    return start


def _wait_for(node: Any) -> None:
    """Ray's own wait follows and reports a node that does not start, but it looks only once a second."""
    deadline = time.monotonic() + _NODE_START_SECONDS
    while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
        time.sleep(0.02)


_REPLACEMENTS: tuple[tuple[str, str, Callable[[Function], Function]], ...] = (
    ("ray._private.node:Node", "start_api_server", _left_out),
    ("ray._private.node:Node", "start_monitor", _left_out),
    ("ray._private.node:Node", "start_log_monitor", _left_out),
    ("ray._private.node:Node", "start_raylet", _with_our_stub),
    ("ray._private.services", "start_ray_process", _without_dashboard_agent),
    # It imports the dashboard's libraries, only to choose the flags of that agent.
    ("ray._private.utils", "get_dashboard_dependency_error", lambda _: ImportError),
)


@contextmanager
def quick_start() -> Iterator[dict[str, Any]]:
    """Leave out the dashboard, its agent, the autoscaler and the log relay. Yields options for `ray.init`."""
    if not is_tested_ray():
        yield {}
        return
    with ExitStack() as restore:
        for owner_name, name, replace in _REPLACEMENTS:
            owner = resolve_name(owner_name)
            original = getattr(owner, name)
            restore.callback(setattr, owner, name, original)
            setattr(owner, name, replace(original))
        yield {"_system_config": dict(_NO_SPARE_WORKERS)}
