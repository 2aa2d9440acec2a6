"""A real cluster, and a driver whose plugin makes its Ray report other versions."""

import platform
from contextlib import closing
from importlib.metadata import version

from tests.cluster.fake_cluster import FakeCluster
from tests.runs import Command

# Ray 2.52 to 2.54 also ask for the key `temp_dir`, which a newer head does not have.
OTHER_VERSIONS = """from ray._private import utils
OPS, get = (), utils.internal_kv_get_with_retry
def without_temp_dir(client, key, *arguments, **options):
    if key == "temp_dir":
        raise ConnectionError
    return get(client, key, *arguments, **options)
utils.internal_kv_get_with_retry = without_temp_dir
utils.compute_version_info = lambda: ("2.7.1", "3.9.2")
"""


def test_a_mismatch_names_the_ray_and_python_of_both_sides(tmp_path):
    (tmp_path / "other.py").write_text(OTHER_VERSIONS)
    with closing(FakeCluster(tmp_path)) as head:
        command = Command(
            tmp_path, "cluster=attach", "plugins=other", "ops=neg", environment=head.environment
        )
        command.finish().refused(
            f"the cluster has Ray {version('ray')} on Python {platform.python_version()}",
            "this command has Ray 2.7.1 on Python 3.9.2",
        )
