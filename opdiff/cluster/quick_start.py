"""What makes opdiff's own Ray start seconds sooner. Ray has no switch for any of it.

This replaces private names. One that is missing is left alone, and Ray is then only slower.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

from opdiff.cluster.forking import setup_worker

Function = Callable[..., Any]
# The node needs a process in the agent's place that ends with its input, as `cat` does. Port -1 is none.
_NO_DASHBOARD_AGENT = (
    "--dashboard_agent_command=cat",
    "--dashboard_agent_listen_port=-1",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
)
_NODE_START_SECONDS = 15


def _left_out(_: Function) -> Function:
    return lambda *_, **__: None


def _without_dashboard_agent(start_process: Function) -> Function:
    def start(command: list[str], kind: str, **options: Any) -> Any:
        # Of two values for a flag, the last counts.
        return start_process([*command, *(_NO_DASHBOARD_AGENT if kind == "raylet" else ())], kind, **options)

    return start


def _with_our_stub(start_raylet: Function) -> Function:
    def start(node: Any, *arguments: Any, **options: Any) -> None:
        with suppress(AttributeError):
            node._ray_params.setup_worker_path = setup_worker.__file__
        start_raylet(node, *arguments, **options)
        _wait_for(node)

    return start


def _wait_for(node: Any) -> None:
    """Ray looks only once a second whether the node is up."""
    with suppress(Exception):  # Ray's own wait follows, and reports a node that does not start.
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
def quick_start() -> Iterator[None]:
    """Without the dashboard, its agent, the autoscaler and the log relay."""
    with ExitStack() as restore:
        for owner_name, name, replace in _REPLACEMENTS:
            with suppress(ImportError, AttributeError):
                owner = resolve_name(owner_name)
                original = getattr(owner, name)
                restore.callback(setattr, owner, name, original)
                setattr(owner, name, replace(original))
        yield
