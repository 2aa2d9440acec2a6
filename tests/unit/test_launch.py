"""The files in launch/, checked offline. Each check also gets a spoilt copy, to show that it can fail."""

import json
import os
import re
import shlex
import signal
import subprocess
import tomllib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement

from opdiff.cli.compose import compose_points
from opdiff.cli.convert import to_settings
from opdiff.engine.cluster.nodes import capacity
from opdiff.engine.worker.process import _LIBRARIES
from opdiff.errors import ExitCode, Refusal

ROOT = Path(__file__).parents[2]
GCP, PINS, SLURM = "launch/gcp.yaml", "launch/constraints.txt", "launch/slurm.sh"
RAYJOB, VOLUME, READER = (f"launch/kuberay/{name}.yaml" for name in ("rayjob", "volume", "reader"))
UNTIL_FINISHED = ROOT / "launch/until-finished.sh"
KUBERNETES = "1.33"

# The keys in use, each looked up in the RayJob CRD of KubeRay 1.6.0 and 1.7.0. Look up a new one there too.
GROUP_KEYS = {"rayStartParams": dict, "template": dict}
JOB_KEYS = {"entrypoint": str, "backoffLimit": int, "activeDeadlineSeconds": int}
JOB_KEYS |= {"shutdownAfterJobFinishes": bool, "rayClusterSpec": dict}
CLUSTER_KEYS = {"rayVersion": str, "authOptions": dict, "headGroupSpec": dict, "workerGroupSpecs": list}
WORKER_KEYS = {"groupName": str, "replicas": int, "minReplicas": int, "maxReplicas": int, **GROUP_KEYS}


def read(name):
    return (ROOT / name).read_text("utf-8")


def spoiling(name, old, new):
    """A `read` that finds one mistake in one file."""
    assert old in read(name)
    return lambda asked: read(asked).replace(old, new, 1) if asked == name else read(asked)


@cache
def shipped_json(package, path):
    return json.loads(Path(distribution(package).locate_file(path)).read_text("utf-8"))


def pins(read):
    return dict(line.split("==") for line in read(PINS).splitlines() if not line.startswith("#"))


def commands(text):
    """The settings of each opdiff command in a file."""
    for line in re.findall(r"(?<![\w/-])opdiff ((?:-m )?[\w.]+=[^\n'`|]*)", text.replace("\\\n", " ")):
        arguments = [word for word in shlex.split(line) if word != "$@"]
        yield from (to_settings(point, arguments) for point in compose_points(arguments))


def assert_served(settings, nodes):
    for runner in (settings.subject, settings.baseline):
        assert capacity(
            [{"Alive": True, "NodeManagerHostname": "", **node} for node in nodes], runner.backend
        )
    assert settings.cluster.name == "attach"


def assert_keys(mapping, types):
    assert {key: type(value) for key, value in mapping.items()} == types


def assert_kubernetes(resource):
    kubernetes_validate.validate(resource, KUBERNETES, strict=True)


def assert_pod(pod):
    assert_kubernetes({"apiVersion": "v1", "kind": "Pod", **pod})
    mounted = {mount["name"] for one in pod["spec"]["containers"] for mount in one.get("volumeMounts", ())}
    assert mounted == {volume["name"] for volume in pod["spec"].get("volumes", ())}


def claim_mounted_at(pod):
    (volume,), (mount,) = pod["spec"]["volumes"], pod["spec"]["containers"][0]["volumeMounts"]
    return volume["persistentVolumeClaim"]["claimName"], mount["mountPath"]


def kuberay_node(group):
    """The group's pod as Ray would list it."""
    pod = group["template"]["spec"]
    limits = pod["containers"][0]["resources"]["limits"]
    names = {"cpu": "CPU", "nvidia.com/gpu": "GPU", "google.com/tpu": "TPU", "memory": "memory"}
    assert set(limits) <= set(names)
    topology = pod.get("nodeSelector", {}).get("cloud.google.com/gke-tpu-topology", "1")
    return {
        "Resources": {names[key]: int(amount) for key, amount in limits.items() if key != "memory"},
        "Labels": {"ray.io/tpu-topology": topology},
    }


def check_kuberay(read):
    job, claim, reader = (yaml.safe_load(read(name)) for name in (RAYJOB, VOLUME, READER))
    assert_keys(job, {"apiVersion": str, "kind": str, "metadata": dict, "spec": dict})
    assert (job["apiVersion"], job["kind"]) == ("ray.io/v1", "RayJob")
    assert_keys(job["spec"], JOB_KEYS)
    cluster = job["spec"]["rayClusterSpec"]
    assert_keys(cluster, CLUSTER_KEYS)
    assert (cluster["authOptions"], cluster["rayVersion"]) == ({"mode": "token"}, pins(read)["ray"])
    head, (gpu, tpu) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    assert_keys(head, GROUP_KEYS)
    assert_keys(gpu, WORKER_KEYS)
    assert_keys(tpu, {**WORKER_KEYS, "numOfHosts": int})
    assert tpu["numOfHosts"] == 1
    for kind, group in {"head": head, "gpu": gpu, "tpu": tpu}.items():
        assert_pod({"metadata": job["metadata"], **group["template"]})
        assert group["template"]["spec"]["containers"][0]["image"] == f"REGISTRY/opdiff-{kind}:TAG"
        assert group["rayStartParams"] == ({} if kind == "gpu" else {"num-cpus": "0"})

    assert_kubernetes(claim)
    assert_pod(reader)
    name, folder = claim_mounted_at(head["template"])
    assert (claim["metadata"]["name"], folder) == (name, folder) == claim_mounted_at(reader)
    (settings,) = commands(job["spec"]["entrypoint"])
    assert settings.dump_dir.is_relative_to(folder) and settings.report_dir.is_relative_to(folder)
    assert_served(settings, [kuberay_node(gpu), kuberay_node(tpu)])


def assert_google(value, schema, api):
    """Hold a request's body to the API's discovery document, which is not quite JSON Schema."""
    schema = api["schemas"][schema["$ref"]] if "$ref" in schema else schema
    if schema.get("format") == "int64":
        assert str(value).isdecimal()
        return
    jsonschema.validate(value, {key: schema[key] for key in ("type", "enum") if key in schema})
    if isinstance(value, list):
        for item in value:
            assert_google(item, schema["items"], api)
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
            assert inner, f"{api['name']} knows no {key}"
            assert_google(item, inner, api)


def check_gcp(read):
    config = yaml.safe_load(read(GCP))
    ray_schema = shipped_json("ray", "ray/autoscaler/ray-schema.json")
    jsonschema.validate(config, ray_schema)

    # Ray's schema takes any key in `provider` and `node_config`.
    assert set(config["provider"]) <= set(ray_schema["properties"]["provider"]["properties"])
    groups = config["available_node_types"]
    for kind, group in groups.items():
        api, body = ("tpu.v2alpha1", "Node") if kind == "tpu" else ("compute.v1", "Instance")
        path = f"googleapiclient/discovery_cache/documents/{api}.json"
        assert_google(group["node_config"], {"$ref": body}, shipped_json("google-api-python-client", path))
        own = config["head_setup_commands"] if kind == "head" else group["worker_setup_commands"]
        assert own == [f"~/checkout/launch/gcp-node.sh {kind}"]
        assert bool(group["resources"]["CPU"]) == (kind == "gpu")
    assert config.get("setup_commands") == [], "Ray's default would install a nightly Ray"
    assert (config["auth_mode"], config["head_node_type"]) == ("token", "head")
    for remote, local in config["file_mounts"].items():
        assert remote == f"~/checkout/{local}" and (ROOT / local).exists()

    _, results = groups["head"]["node_config"]["disks"]
    assert results["autoDelete"] is False
    assert f"/zones/{config['provider']['availability_zone']}/" in results["source"]
    assert f"/dev/disk/by-id/google-{results['deviceName']}\n" in read("launch/gcp-node.sh")
    chips = groups["tpu"]["node_config"]["acceleratorType"].removeprefix("v5litepod-")
    assert int(chips) == groups["tpu"]["resources"]["TPU"] <= 8
    (settings,) = commands(read(GCP))
    assert settings.dump_dir.is_relative_to("/results")
    assert_served(settings, [{"Resources": group["resources"]} for group in groups.values()])


def check_pins(read):
    project, pinned = tomllib.loads(read("pyproject.toml"))["project"], pins(read)
    assert {*_LIBRARIES, "jax", "jaxlib", "torch", "ray"} <= set(pinned)
    for needed in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["torch"]]):
        assert needed.name not in pinned or pinned[needed.name] in needed.specifier


def check_scripts(read):
    assert all(os.access(script, os.X_OK) for script in ROOT.glob("launch/*.sh"))
    preamble = re.split(r"^[^#\n]", read(SLURM), maxsplit=1, flags=re.M)[0]
    assert preamble.count("#SBATCH") == read(SLURM).count("#SBATCH"), "sbatch stops at the first command"
    assert "#SBATCH --exclusive\n" in preamble, "`ray stop` would end other jobs' Ray"


def check_commands(read):
    for name in (SLURM, "docs/launch.md"):
        assert {settings.cluster.name for settings in commands(read(name))} == {"attach"}


@pytest.fixture(autouse=True)
def address_from_the_launcher(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")


@pytest.mark.parametrize("check", [check_kuberay, check_gcp, check_pins, check_scripts, check_commands])
def test_the_files_pass(check):
    check(read)


@pytest.mark.parametrize(
    ("check", "name", "old", "new"),
    [
        (check_kuberay, RAYJOB, "backoffLimit", "backofLimit"),
        (check_kuberay, RAYJOB, "minReplicas", "minReplica"),
        (check_kuberay, RAYJOB, "fsGroup", "fsgroup"),
        (check_kuberay, RAYJOB, "nodeSelector", "nodeSelectors"),
        (check_kuberay, RAYJOB, "google.com/tpu", "google.com/tpus"),
        (check_kuberay, RAYJOB, 'num-cpus: "0"', "num-cpus: 0"),
        (check_kuberay, RAYJOB, "mode: token", "mode: disabled"),
        (check_kuberay, RAYJOB, "topology: 2x2", "topology: 4x4"),
        (check_kuberay, RAYJOB, "out=/results", "out=/tmp"),
        (check_kuberay, RAYJOB, "cluster.wait", "cluster.waits"),
        (check_kuberay, VOLUME, "accessModes", "accessMode"),
        (check_kuberay, VOLUME, "name: opdiff-results", "name: results"),
        (check_kuberay, READER, "restartPolicy", "restart"),
        (check_kuberay, PINS, "ray==", "ray==1"),
        (check_gcp, GCP, "idle_timeout_minutes", "idle_timeout"),
        (check_gcp, GCP, "project_id", "project"),
        (check_gcp, GCP, "diskSizeGb", "diskSizeGB"),
        (check_gcp, GCP, "TERMINATE", "STOP"),
        (check_gcp, GCP, "runtimeVersion", "runtime_version"),
        (check_gcp, GCP, "\nsetup_commands: []", ""),
        (check_gcp, GCP, "autoDelete: false", "autoDelete: true"),
        (check_gcp, GCP, "v5litepod-4", "v5litepod-16"),
        (check_gcp, GCP, "GPU: 1", "gpu: 1"),
        (check_gcp, GCP, "backend=tpu", "backend=tpus"),
        (check_pins, PINS, "scipy==", "# scipy=="),
        (check_pins, PINS, "numpy==", "numpy==0."),
        (check_scripts, SLURM, "#SBATCH --time", "set -e\n#SBATCH --time"),
        (check_scripts, SLURM, "#SBATCH --exclusive\n", ""),
        (check_commands, SLURM, "out=", "output="),
        (check_commands, "docs/launch.md", "backend=tpu", "backnd=tpu"),
    ],
)
def test_a_mistake_fails(check, name, old, new):
    spoilt = spoiling(name, old, new)
    with pytest.raises((AssertionError, jsonschema.ValidationError, Refusal)):
        check(spoilt)


@pytest.mark.parametrize(
    ("codes", "attempts"),
    [([0, 0], 1), ([1, 0], 1), ([2, 0], 1), ([3, 3, 0], 3), ([3, 1, 0], 2), ([3, 3, 3, 0], 3)],
)
def test_only_an_unfinished_run_is_repeated(tmp_path, codes, attempts):
    calls = tmp_path / "one line a call"
    exit_with_next = 'echo >>"$0"; shift $(($(wc -l <"$0") - 1)); exit "$1"'
    ended = subprocess.run(
        [UNTIL_FINISHED, "bash", "-c", exit_with_next, calls, *map(str, codes)],
        env={**os.environ, "OPDIFF_ATTEMPTS": "3", "OPDIFF_PAUSE": "0"},
    )
    assert (ended.returncode, len(calls.read_text())) == (codes[attempts - 1], attempts)


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_is_not_repeated(interruption):
    ended = subprocess.run(
        [UNTIL_FINISHED, "bash", "-c", f"echo ran; kill -{interruption:d} $PPID; exit 3"],
        env={**os.environ, "OPDIFF_PAUSE": "0"},
        capture_output=True,
        text=True,
        # A background job inherits an ignored SIGINT, which bash cannot trap.
        preexec_fn=lambda: signal.signal(interruption, signal.SIG_DFL),
    )
    assert (ended.returncode, ended.stdout) == (ExitCode.UNFINISHED, "ran\n")
