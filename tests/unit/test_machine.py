import pickle

import psutil
import pytest

from opdiff import settings
from opdiff.machine import cgroup_limits, memory_bytes
from opdiff.settings import Limits


@pytest.mark.parametrize(
    ("listing", "files", "limits"),
    [
        ("0::/", {"memory.max": "4096"}, [4096]),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "512"}, [512]),
        ("3:cpu:/other\n2:memory:/docker/a", {"memory/memory.limit_in_bytes": "64"}, [64]),
        ("0::/user", {}, []),
    ],
)
def test_the_limits_of_control_groups(tmp_path, listing, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": listing}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_limits(tmp_path)) == limits


def test_the_limit_of_a_model_follows_the_node_that_reads_it(monkeypatch):
    limits = Limits(1, 1, None, 1)
    assert 0 < limits.model_bytes == memory_bytes() <= psutil.virtual_memory().total
    sent = pickle.dumps(limits)
    monkeypatch.setattr(settings, "memory_bytes", lambda: 123)
    assert (pickle.loads(sent).model_bytes, Limits(1, 1, 99, 1).model_bytes) == (123, 99)
