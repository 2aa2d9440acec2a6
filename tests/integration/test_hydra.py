"""Config files, groups, flags and completion, as in any Hydra application."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from opdiff.cli.compose import NOW_VARIABLE, compose_points
from opdiff.cli.convert import to_settings
from opdiff.names import matches
from tests.runs import ROOT

HEAD = "defaults: [config, _self_]\n"
GLOBAL = "# @package _global_\n"
TEAM = ("-cd", "conf", "-cn", "team")
GROUPS = {
    "backend/h100": "defaults: [gpu]\naccelerator_type: H100\n",
    "backend/v5e": "defaults: [tpu]\nname: v5e\n",
    "suite/nightly": GLOBAL + "suite: full\nops: [exp]\n",
    "suite/small": GLOBAL + "ops: [neg]\nmode: accuracy\n",
    "site/rack/one": GLOBAL + "seed: 9\n",
    "mode/gate": GLOBAL + "mode: accuracy\nfail_on: diff\n",
    "experiment/nightly": GLOBAL + "defaults:\n  - override /mode: jax-only\nseed: 1\n",
    "experiment/weekly": GLOBAL + "backend: h100\nseed: 2\n",
}


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        path = tmp_path / "conf" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    for name, content in GROUPS.items():
        write(name, content)
    return write


def every(*arguments):
    return [to_settings(point, []) for point in compose_points(arguments)]


def test_a_file_runs(opdiff, write):
    write("team", HEAD + "mode: accuracy\ncases: [neg/default/float32/7/normal]\nhydra.run.dir: runs\n")
    run = opdiff(*TEAM)
    assert run.code == 0, run.err
    assert [row["op_name"] for row in run.table("precision_report.csv", "runs")] == ["neg"]
    assert not (run.folder / "runs/dumps/dump.h5").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--config-dir conf --config-name team",
        "--config-dir=./conf/ --config-name=team.yaml",
        "-cn Team -cd=~/conf",
        "--config-path conf -cn team",
    ],
)
def test_ways_to_name_the_file(write, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("team", HEAD + "seed: 7\n")
    assert every(*flags.split()) == every("seed=7")


@pytest.mark.parametrize(
    ("text", "typed", "same"),
    [
        ("seed: 7\ntimeout: 5", "seed=8", "seed=8 timeout=5"),
        ("ops: [exp, log]\nshapes: [7, 4x4]", "", "ops=[exp,log] shapes=[7,4x4]"),
        ("ops: [exp]\nshapes: 7", "ops=null", "shapes=7"),
        ("tolerance: {ulp32: 4}\nlimits.cases: 9\nlowering:", "", "tolerance.ulp32=4 limits.cases=9"),
        ("mode: accuracy", "", "mode=accuracy"),
        ("mode: accuracy\ndump: true", "", "mode=accuracy dump=true"),
        ("mode: accuracy", "mode=record", "mode=record"),
        ("Mode: Record\nFail-On: DIFF", "", "mode=record fail_on=diff"),
        ("backend: cuda\nsuite: full\ncluster: inline", "", "backend=gpu suite=full cluster=inline"),
        ("backend: tpu\nbackend.chips: 4", "", "backend=tpu backend.chips=4"),
        ("backend: {chips: 2}", "backend=gpu", "backend=gpu backend.chips=2"),
        ("backend: ${oc.env:NO_SUCH_VARIABLE,gpu}", "", "backend=gpu"),
        ("baseline: {backend: cpu}", "backend=gpu", "backend=gpu baseline.backend=cpu"),
        ("baseline: jax\nbaseline.backend: gpu", "", "baseline=jax baseline.backend=gpu"),
        ("baseline: {backend: gpu}", "baseline.backend=cpu", ""),
        ("baseline: {backend: {chips: 2}}", "backend=gpu", "backend=gpu baseline.backend.chips=2"),
        ("root: a\n_spare: 1\nout: ${root}/x", "root=b", "out=b/x"),
        ("root: a\nout: ${root}/x", "out=c", "out=c"),
        ("My-Root: a\nout: ${My-Root}", "My-Root=b", "out=b"),
        ("", "+site/rack=one", "seed=9"),
        ("", "backend=H100", "backend=gpu backend.accelerator_type=H100"),
        ("suite: nightly", "", "suite=full ops=exp"),
        ("suite: small", "", "ops=neg mode=accuracy"),
        ("", "mode=gate", "mode=accuracy fail_on=diff"),
        ("mode: accuracy\nseed: 5", "+experiment=nightly", "mode=record seed=1"),
        ("experiment: weekly", "seed=3", "backend=gpu backend.accelerator_type=H100 seed=3"),
        ("hydra: {run: {dir: a}, sweep: {dir: b}}", "", "out=a"),
        ("hydra: {run: {dir: a}, sweep: {dir: b}}", "-m", "out=b"),
        ("hydra: {run: {dir: a}}", "out=c", "out=c"),
        ("out: a", "hydra.run.dir=c", "out=c"),
        ("out: a\nhydra.run.dir: ${out}", "", "out=a"),
        ("out: ${hydra:runtime.output_dir}\nhydra.run.dir: a/${hydra.job.name}", "", "out=a/opdiff"),
        ("hydra: {job: {chdir: false}, output_subdir: null}", "hydra/job_logging=disabled", ""),
        ("hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}", "", "-m seed=1,2"),
        ("hydra.sweeper.params: {seed: '1,2', timeout: 'range(1,3)'}", "-m seed=3", "-m seed=3 timeout=1,2"),
        ("hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}", "hydra.mode=RUN", ""),
    ],
)
def test_a_file_means_what_the_command_line_means(write, text, typed, same):
    write("team", HEAD + text)
    assert every(*TEAM, *typed.split()) == every(*same.split())


@pytest.mark.parametrize(
    ("defaults", "typed", "same"),
    [
        ("config, _self_, override mode: accuracy", "", "mode=accuracy"),
        ("config, override mode: accuracy", "mode=replay", "mode=replay"),
        ("override hydra/job_logging: none", "", ""),
        ("config, backend@baseline.backend: gpu", "", "baseline.backend=gpu"),
        ("config, experiment: weekly", "experiment=nightly", "mode=record seed=1"),
        ("config, experiment: weekly", "experiment=null", ""),
        ("config, experiment: '???'", "experiment=nightly", "mode=record seed=1"),
    ],
)
def test_defaults_lists(write, defaults, typed, same):
    write("team", f"defaults: [{defaults}]")
    assert every(*TEAM, *typed.split()) == every(*same.split())


def test_pytorch_stays_on_the_cpu_beside_a_tpu_of_any_name():
    assert every("-cd", "conf", "backend=v5e")[0].baseline.backend.platform == "cpu"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(write, encoding):
    write("team", "\r\n\r\nSeed: 7 \r\n".encode(encoding))
    write("experiment/x", "# @package _global_\r\n\r\nops:\r\n  - exp\r\n".encode(encoding))
    assert every(*TEAM, "+experiment=x") == every("seed=7", "ops=exp")


@pytest.mark.parametrize(
    ("name", "text", "typed", "words"),
    [
        ("team", "dtyps: [float32]", "", 'team.yaml sets. Did you mean "dtypes"'),
        ("team", "tolerance: {ulp23: 4}", "", 'Did you mean "tolerance.ulp32"'),
        ("team", "tolerance: 4", "", "tolerance.ulp"),
        ("team", "mode: acuracy", "", 'team.yaml cannot be "acuracy". Did you mean "accuracy"'),
        ("team", "backend: [cpu, gpu]", "", "takes one value"),
        ("team", "seed: 1\nSeed: 2", "", "seed twice"),
        ("team", "ops: [exp", "", "team.yaml is not valid YAML"),
        ("team", "- exp", "", "holds no settings"),
        ("team", b"# caf\xe9", "", "not UTF-8"),
        ("team", "ops: []", "", "selects nothing"),
        ("team", "out:", "", "out is empty"),
        ("team", "known: [a, b]", "", "takes one value"),
        ("team", "model: ???", "", "Add model=VALUE"),
        ("team", "defaults: [confg]", "", "confg"),
        ("team", "defaults: [team]", "", "includes itself"),
        ("team", "defaults: [config, mode: accuracy]", "", "override mode"),
        ("team", "hydra: {job: {chdir: true}}", "", "hydra.job.chdir"),
        ("team", "hydra: {searchpath: [a]}", "", "hydra.searchpath"),
        ("team", "hydra.sweeper.params: {seed: '1,2'}", "", "Add -m"),
        ("team", "hydra.sweeper.params: {sead: '1,2'}", "-m", 'Did you mean "seed"'),
        ("team", "out: a\nhydra.run.dir: b", "", "Keep only out"),
        ("team", "", "-cn taem", 'Did you mean "team"'),
        ("team", "", "-cd absent", "absent does not exist"),
        ("team", "", "-cd conf/team.yaml", "--config-dir conf --config-name team"),
        ("team", "", "+experiment=nihgtly", 'Did you mean "nightly"'),
        ("team", "", "hydra.sweep.subdir=x", "out="),
        ("team", "", "hydra/launcher=joblib", "hydra/launcher"),
        ("team", "", "backend=glob(*)", "Add -m"),
        ("team", "", "-m ops=glob(*)", "exp*"),
        ("team", "", "-m backend=glob(x*)", "no option"),
        ("team", "", "--cfg", "--cfg job"),
        ("team", "", "--resolve", "--cfg job"),
        ("team", "", "--cfg job -p tolerence", 'Did you mean "tolerance"'),
        ("config", "seed: 1", "-cn config", "another name"),
        ("backend/gpu", "chips: 2", "backend=gpu", "another name"),
        ("backend/x", "chips: 2", "backend=x", "defaults: [gpu]"),
        ("cluster/x", "name: x", "cluster=x", "cluster.name"),
        ("experiment/x", "seed: 1", "+experiment=x", "# @package _global_"),
        ("suite/x", "ops: [exp]", "suite=x", "# @package _global_"),
        ("experiment/x", GLOBAL + "hydra.mode: MULTIRUN", "-m +experiment=x,weekly", "Run it alone"),
    ],
)
def test_refusals(opdiff, write, name, text, typed, words):
    write("team", HEAD)
    write(name, text)
    opdiff(*TEAM, "--show-config", *typed.split()).refused(words)


def test_cfg_prints_and_runs_nothing(opdiff):
    run = opdiff("--cfg", "job", "seed=7", "ops=[exp,log]", "dump=false", "out=007")
    config = yaml.safe_load(run.out)
    assert [config[key] for key in ("seed", "ops", "dump", "out")] == [7, ["exp", "log"], False, "007"]
    assert config["dump_dir"] == "${out}/dumps"
    assert os.listdir(run.folder) == ["conf"]
    assert opdiff("-c", "job", "--resolve", "--package", "dump_dir").out == "output/dumps\n"
    assert opdiff("--cfg=job", "-p", "tolerance").out.startswith("# @package tolerance\nulp32: 16\n")
    assert opdiff("--cfg", "hydra", "-p", "hydra.run.dir", "out=a").out == "a\n"
    assert "backend/h100" in yaml.safe_load(opdiff("--info", "-cd", "conf", "backend=h100").out)["defaults"]


def test_what_cfg_prints_is_a_config_file(opdiff, write):
    typed = ["backend=gpu", "baseline=jax", "baseline.backend=cpu", "ops=[exp[1-2],log]"]
    write("team", opdiff("--cfg", "job", *typed).out)
    typed += ["cluster=inline", "investigate=0"]
    assert every(*TEAM) == every(*typed)
    assert every(*TEAM, "backend=cpu") == every(*typed, "backend=cpu")


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("suite=glob(*)", "full grid library nightly quick small"),
        ("backend=glob(*,exclude=[t*,V5E])", "cpu gpu h100"),
        ("baseline.backend=glob([c*,g*])", "cpu gpu"),
        ("+experiment=glob(*)", "nightly weekly"),
        ("ops=[log,exp[1-2]],sin", "[log,exp[1-2]] sin"),
    ],
)
def test_sweeps(typed, values):
    points = compose_points(["-m", "-cd", "conf", typed])
    assert [point.swept[0].partition("=")[2] for point in points] == values.split()


def test_every_job_and_process_can_share_one_time(monkeypatch):
    arguments = ["-m", "seed=1,2", "hydra.sweep.dir=runs/${now:%H-%M-%S-%f}"]
    first, second = compose_points(arguments)
    assert re.fullmatch(r"runs/[\d-]+", first.config["out"]) and first.config["out"] == second.config["out"]
    monkeypatch.setenv(NOW_VARIABLE, first.now.isoformat())
    assert compose_points(arguments)[0].config["out"] == first.config["out"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("dt", "dtypes="),
        ("back", "backend. backend="),
        ("tolerance.ulp1", "tolerance.ulp16="),
        ("mode=re", "mode=replay mode=report"),
        ("-m backend=cpu,g", "backend=cpu,gpu"),
        ("fail_on=d", "fail_on=diff"),
        ("out=co", "out=conf"),
        ("--config-d", "--config-dir"),
        ("--cfg j", "job"),
        ("-cd conf -cn t", "team"),
        ("--config-dir=conf backend=h", "backend=h100"),
        ("-cd conf +e", "+experiment="),
        ("-cd conf +experiment=n", "+experiment=nightly"),
        ("-cd absent mode=", ""),
    ],
)
def test_completion(opdiff, write, monkeypatch, line, expected):
    write("team", HEAD)
    monkeypatch.setenv("COMP_LINE", f"opdiff {line}")
    run = opdiff("-sc", "query=bash")
    assert (run.code, run.out, run.err) == (0, expected + "\n", "")
    assert opdiff("-sc", "query=fish").out.split() == expected.split()


def test_completion_in_bash(tmp_path):
    command = tmp_path / "opdiff"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m opdiff "$@"\n')
    command.chmod(0o755)
    script = """
        eval "$(opdiff -sc install=bash)"
        COMP_LINE="opdiff mode=acc" COMP_CWORD=1
        $(complete -p opdiff | sed 's/.*-F //')
        echo "${COMPREPLY[@]}"
    """
    variables = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output(["bash", "-c", script], env=variables, text=True) == "mode=accuracy\n"


@pytest.mark.parametrize(
    ("typed", "patterns"),
    [
        ("[1-6]", ["[1-6]"]),
        ("[!1-6]", ["[!1-6]"]),
        ("[16]", ["16"]),
        ("???", ["???"]),
        ("[1-9]*[0-9]", ["[1-9]*[0-9]"]),
        ("[[1-6],4x[2,4]]", ["[1-6]", "4x[2,4]"]),
    ],
)
def test_brackets_are_a_list_or_a_glob(typed, patterns):
    assert list(every(f"shapes={typed}")[0].selection.shapes) == patterns


def test_a_dash_is_a_range_only_between_characters_in_brackets():
    assert matches("exhaustive@73", ["exhaustive@7[1-6]"]) and not matches("3", ["[!1-6]"])
    assert matches("float8_e4m3", ["Float8-E[3-5]*"]) and matches("a_b", ["a[-.]b"])
    assert not matches("_", ["[1-6]"])


def test_ranges_in_filters_and_known_files(opdiff):
    Path("known.yaml").write_text(
        "known: [{op: 'exp[1-3]', dtype: 'float[2-4]*', action: skip, reason: slow}]"
    )
    typed = ["ops=[exp[1-3],neg]", "dtypes=float[2-3]*", "shapes=[6-8]*", "inputs=normal"]
    rows = opdiff("mode=accuracy", "known=known.yaml", *typed).rows
    assert {(row["op_name"], row["dtype"], "slow" in row["notes"]) for row in rows} == {
        ("exp2", "float32", True),
        ("neg", "float32", False),
    }
