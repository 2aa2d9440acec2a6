"""Which Ray is admitted, on which one its private names are used, and which addresses are refused."""

import re
import sys
import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from opdiff.engine.cluster import loopback, quick_start
from opdiff.errors import Refusal
from tests.runs import ROOT


def ray_of(monkeypatch, release):
    """Put a stand-in for Ray in place, and return one of its nodes."""
    services = ("start_api_server", "start_monitor", "start_log_monitor", "start_raylet")
    node = type("Node", (), {name: lambda self: "started" for name in services})
    private = SimpleNamespace(Node=node, start_ray_process=None, get_dashboard_dependency_error=None)
    for name in ("ray", "ray._private", "ray._private.node", "ray._private.services", "ray._private.utils"):
        monkeypatch.setitem(sys.modules, name, private)
    monkeypatch.setattr(quick_start, "version", lambda _: release)
    return node()


def test_the_tested_ray_has_services_left_out_only_while_it_starts(monkeypatch):
    node = ray_of(monkeypatch, quick_start.TESTED_RAY)
    with quick_start.quick_start() as options:
        assert node.start_monitor() is None and "_system_config" in options
    assert node.start_monitor() == "started"


@pytest.mark.parametrize("release", ["2.52.0", f"{quick_start.TESTED_RAY}.post1", "3.0.0.dev0"])
def test_any_other_ray_is_left_alone(monkeypatch, release):
    node = ray_of(monkeypatch, release)
    with quick_start.quick_start() as options:
        assert node.start_monitor() == "started" and not options


@pytest.mark.parametrize(
    ("inside", "beyond"), [("127.0.0.1", "192.0.2.7"), ("::1", "::"), ("::ffff:127.0.0.1", "::ffff:0.0.0.0")]
)
def test_a_ray_that_would_leave_loopback_is_refused(inside, beyond):
    loopback.check_address(inside)
    with pytest.raises(Refusal, match="loopback"):
        loopback.check_address(beyond)


def test_every_ray_with_token_authentication_is_admitted():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    admitted = next(one.specifier for one in needs if one.name == "ray")
    assert list(admitted.filter(["2.51.2", "2.52.0", "99.0.0"])) == ["2.52.0", "99.0.0"]


def test_the_tested_ray_is_the_one_that_ci_installs():
    pinned = re.findall(r"^ray==(\S+)", (ROOT / ".ci/constraints.txt").read_text(), re.M)
    assert pinned == [quick_start.TESTED_RAY]
