"""What leans on Ray's private names, against stand-ins for a Ray in which they have changed."""

import re
import sys
import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from opdiff.cluster import loopback
from opdiff.cluster.quick_start import quick_start
from opdiff.errors import Refusal
from tests.runs import ROOT


def ray_with(monkeypatch, *services):
    node = type("Node", (), {name: lambda self: "started" for name in services})
    monkeypatch.setitem(sys.modules, "ray._private.node", SimpleNamespace(Node=node))
    monkeypatch.setitem(sys.modules, "ray", None)
    return node()


def test_services_are_left_out_only_while_ray_starts(monkeypatch):
    node = ray_with(monkeypatch, "start_api_server", "start_monitor", "start_log_monitor")
    with quick_start():
        assert node.start_monitor() is None
    assert node.start_monitor() == "started"


def test_a_ray_with_other_names_starts_plainly(monkeypatch):
    node = ray_with(monkeypatch, "start_dashboard", "start_raylet")
    with quick_start():
        assert node.start_dashboard() == "started" and not hasattr(node, "start_monitor")
        node.start_raylet()
    monkeypatch.setitem(sys.modules, "ray._private.node", None)
    with quick_start():
        assert node.start_dashboard() == "started"


def test_a_ray_that_would_leave_loopback_is_refused():
    loopback.check_address("127.0.0.1")
    with pytest.raises(Refusal, match="loopback"):
        loopback.check_address("192.0.2.7")


def test_no_ray_is_admitted_past_the_one_that_is_tested():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    admitted = next(one.specifier for one in needs if one.name == "ray")
    major, minor = re.search(r"^ray==(\d+)\.(\d+)", (ROOT / ".ci/constraints.txt").read_text(), re.M).groups()
    assert f"{major}.{minor}" in admitted and f"{major}.{int(minor) + 1}" not in admitted
