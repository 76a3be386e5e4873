"""Detection as a whole: the function, the settings and the command."""

import json
import platform
import sys

import attrs
import pytest

from agent_torch.cli.main import main
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.model.errors import CheckError
from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU
from agent_torch.worker import agents_worker, worker_for
from agent_torch.worker.description import worker_from
from agent_torch.worker.detection import detect, without_accelerator
from tests.support.tools import find_python


@pytest.fixture
def gpu_machine(machine, monkeypatch):
    machine.libcuda("80 80")
    machine.nvml("80 80")
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in machine.environ.items():
        monkeypatch.setenv(name, value)
    return machine


def test_an_agents_range_of_gpus_means_all_of_them(machine):
    machine.nvml("80 80 80 80")
    worker = agents_worker(Settings(), {**machine.environ, "CUDA_VISIBLE_DEVICES": "1-3"}, cpu_only=False)
    assert worker.devices == ("8.0",) * 3


def test_the_json_is_a_description_of_the_same_worker(gpu_machine, capfd):
    assert main(["detect", "--json"]) == 0
    worker = worker_from(json.loads(capfd.readouterr().out), "detected")
    assert worker == detect()
    assert (worker.python, worker.devices) == (platform.python_version(), ("8.0", "8.0"))


def test_the_text_says_where_each_answer_came_from(gpu_machine, capfd):
    assert main(["detect"]) == 0
    rows = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert ["driver", "550.90.07", "(NVML)"] in rows
    assert ["python", platform.python_version(), f"({sys.executable})"] in rows


def test_a_broken_driver_is_exit_1_with_nothing_on_stdout(gpu_machine, monkeypatch, capfd):
    monkeypatch.setenv("STUB_CUDA_STATUS", "803")
    assert main(["detect", "--json"]) == 1
    out, err = capfd.readouterr()
    assert (out, "--backend cpu" in err) == ("", True)


def test_a_forced_back_end_or_cpu_only_is_the_way_past_a_broken_driver(machine):
    machine.nvml(status=18)
    with pytest.raises(CheckError):
        worker_for(Settings(), environ=machine.environ)
    forced = worker_for(Settings(backend=CPU), environ=machine.environ)
    assert (forced.accelerator, "error 18" in forced.sources["accelerator"]) == ("cpu", True)
    assert worker_for(Settings(), environ=machine.environ, cpu_only=True).accelerator == "cpu"


def test_the_target_interpreter_and_cpu_only_overrule_a_description():
    worker = worker_for(Settings(worker="gh200"), sys.executable, cpu_only=True)
    assert (worker.arch, worker.python) == ("aarch64", platform.python_version())
    assert (worker.accelerator, worker.driver, worker.devices) == ("cpu", None, ())


def test_a_description_that_is_kept_to_the_cpu_names_no_gpu(tmp_path):
    named = {**worker_for(Settings(worker="l4")).to_json(), "device_names": {"8.9": "NVIDIA L4"}}
    (tmp_path / "box.json").write_text(json.dumps(named))
    worker = worker_for(Settings(worker=str(tmp_path / "box.json")), cpu_only=True)
    assert worker_from(worker.to_json(), "again") == worker


@pytest.mark.parametrize("release", ["3.6", "3.13"])
def test_the_python_is_the_targets_not_ours(release):
    worker = detect(str(find_python(release)), cpu_only=True)
    assert worker.python.startswith(f"{release}.")
    assert worker.glibc == platform.libc_ver()[1]


@pytest.mark.parametrize(
    ("facts", "text"),
    [
        ({"platform": "darwin", "machine": "arm64", "macos": "14.5.1", "glibc": None}, "macos aarch64 14.5"),
        ({"platform": "win32", "machine": "amd64", "glibc": None}, "windows x86_64"),
        ({"platform": "linux", "machine": "x86_64", "glibc": None}, "linux x86_64, glibc absent"),
        ({"platform": "linux", "machine": "x86_64", "glibc": "2.41.9000"}, "linux x86_64, glibc 2.41"),
    ],
)
def test_each_systems_spellings_become_ours(facts, text):
    worker = without_accelerator(attrs.evolve(inspect_interpreter(), **facts))
    assert str(worker).partition(", Python")[0] == text
    assert worker_from(worker.to_json(), "detected") == worker


@pytest.mark.parametrize(
    "facts",
    [
        {"machine": "ppc64le"},
        {"machine": "32-bit x86_64"},
        {"platform": "freebsd14"},
        {"implementation": "pypy"},
    ],
)
def test_a_platform_without_torch_wheels_is_named(facts):
    with pytest.raises(CheckError, match=next(iter(facts.values()))):
        without_accelerator(attrs.evolve(inspect_interpreter(), **facts))
