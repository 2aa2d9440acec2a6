import os
import signal

import pytest

# JAX fixes its devices once per process, so this comes before any test module imports it.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
# A shell's background job ignores Ctrl-C, and would hand that on to the runs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture
def opdiff(tmp_path, monkeypatch, capfd):
    """The command line, in this process and without Ray, in an empty folder."""
    from opdiff.cli.main import main
    from tests.runs import Run

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        code = main(["cluster=inline", "investigate=0", *arguments])
        return Run(code, *capfd.readouterr(), tmp_path)

    return run
