"""The checks that run torch, and the command, on a small stand-in for torch."""

import json
import os
from pathlib import Path

import attrs
import pytest

from agent_torch.cli.main import main
from agent_torch.doctor import examine, running_checks
from agent_torch.model.settings import Settings
from agent_torch.worker.description import load_worker
from tests.worker.machine import Machine, compile_driver_stubs

CPU = load_worker("cpu")
TWO_GPUS = attrs.evolve(load_worker("a100"), devices=("8.0", "8.0"))


def add_torch(env, version="2.8.0+cu126"):
    env.add("torch", version)
    env.write("torch/__init__.py", Path(__file__).with_name("small_torch.py").read_text())


def run(env, worker, gpus=0, fault="", time_limit=60):
    environ = {name: value for name, value in os.environ.items() if name != "PJRT_DEVICE"}
    environ.update(SMALL_GPUS=str(gpus), SMALL_FAULT=fault)
    findings = running_checks(examine(env.python, worker, Settings(), environ), time_limit)
    assert all(finding.fix for finding in findings if finding.status in ("warning", "failed"))
    return findings


def lines(findings):
    return [f"{finding.status} {finding.check}: {finding.message}" for finding in findings]


def test_every_gpu_computes_and_each_back_end_reduces(env):
    add_torch(env)
    assert lines(run(env, TWO_GPUS, gpus=2)) == [
        "ok compute: a matrix product and a convolution are right on cpu",
        "ok collectives: the gloo all-reduce is right between two processes",
        "ok devices: torch sees 2 cuda devices",
        "ok compute: a matrix product and a convolution are right on cuda:0, cuda:1",
        "ok collectives: the nccl all-reduce is right between two processes",
    ]


def test_a_missing_gpu_is_a_warning_and_one_gpu_reduces_alone(env):
    add_torch(env)
    found = lines(run(env, TWO_GPUS, gpus=1))
    assert "warning devices: torch sees 1 cuda device, and the worker has 2" in found
    assert found[-1] == "ok collectives: the nccl all-reduce is right in one process, as there is one device"


@pytest.mark.parametrize(
    ("gpus", "fault", "message", "fix"),
    [
        (0, "", "torch sees 0 cuda devices", "nvidia-smi"),
        (2, "import", "importing torch failed: ImportError: libcudnn.so.9", "cuDNN"),
        (
            2,
            "kernels",
            "computing on cuda:0 failed: RuntimeError: CUDA error: no kernel image",
            "lacks kernels",
        ),
        (2, "crash", "computing on cuda:0 crashed", "to see the whole error"),
        (2, "wrong", "on cuda:1 gave wrong numbers", "suspect the device"),
        (2, "sum", "gave [1.0, 2.0], where each should be 3", "NCCL_P2P_DISABLE"),
        (2, "rank", "all-reduce failed: RuntimeError: NCCL error", "NCCL_DEBUG"),
    ],
)
def test_each_fault_fails_with_its_cause_and_fix(env, gpus, fault, message, fix):
    add_torch(env)
    last = run(env, TWO_GPUS, gpus, fault)[-1]
    assert last.status == "failed"
    assert message in last.message
    assert fix in last.fix


def test_a_long_error_is_not_cut_within_a_password(env):
    add_torch(env)
    env.write("torch/__init__.py", f"raise OSError('{'x' * 360} https://ada:{'hunter2' * 9}@mirror.test')")
    (failure,) = run(env, CPU)
    assert (failure.status, "hunter" in failure.message) == ("failed", False)


def test_a_hang_ends_at_the_time_limit_and_nothing_else_is_tried(env):
    add_torch(env)
    found = lines(run(env, TWO_GPUS, 2, "hang", time_limit=1))
    assert found == ["failed compute: importing torch gave no answer within 1 s"]


def test_a_cpu_build_on_a_gpu_worker_is_a_warning(env):
    add_torch(env, "2.8.0+cpu")
    assert lines(run(env, TWO_GPUS))[-1].startswith("warning devices: this worker's cuda devices stay idle")


@pytest.mark.parametrize(
    ("version", "worker", "last"),
    [
        ("2.8.0+rocm6.4", "mi300x", "ok collectives: the nccl all-reduce is right between two processes"),
        ("2.7.0+xpu", "intel-max", "skipped collectives: this torch was built without xccl"),
        ("2.8.0", "mac", "ok compute: a matrix product and a convolution are right on mps"),
    ],
)
def test_other_vendors_get_their_own_devices_and_back_ends(env, version, worker, last):
    add_torch(env, version)
    assert lines(run(env, load_worker(worker), gpus=2))[-1] == last


def test_xla_runs_with_the_tasks_variables(env):
    add_torch(env, "2.9.0+cpu")
    env.add("torch_xla", "2.9.0")
    assert lines(run(env, load_worker("tpu-v4"), gpus=4))[2:] == [
        "ok devices: torch_xla sees 4 tpu devices",
        "ok compute: a matrix product and a convolution are right on TPU:0, TPU:1, TPU:2, TPU:3",
        "ok collectives: the xla all-reduce is right over 4 replicas",
    ]
    assert run(env, load_worker("tpu-v4"), 4, "sum")[-1].status == "failed"


def test_with_xla_off_the_doctor_selects_no_device_either(env):
    add_torch(env, "2.9.0+cpu")
    env.add("torch_xla", "2.9.0")
    worker = load_worker("tpu-v4")
    assert examine(env.python, worker, Settings(), {}).xla_device == "tpu"
    assert examine(env.python, worker, Settings(xla="off"), {}).xla_device is None


def test_a_numpy_that_torch_cannot_use_is_a_warning(env):
    add_torch(env)
    env.add("numpy", "2.1.0")
    assert [finding.fix for finding in run(env, CPU, fault="numpy") if finding.fix] == [
        'pip install "numpy<2"'
    ]


def test_the_command_prints_json_and_exits_0_on_a_sound_environment(env, monkeypatch, capfd):
    add_torch(env)
    monkeypatch.setenv("AGENT_TORCH_WORKER", "cpu")
    assert main(["doctor", "--python", env.python, "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["format"], report["ok"], report["worker"]["accelerator"]) == (1, True, "cpu")
    assert report["findings"][-1] == {
        "check": "collectives",
        "status": "ok",
        "message": "the gloo all-reduce is right between two processes",
        "fix": None,
        "optional": False,
    }


def test_the_command_exits_1_on_a_failure_and_2_on_a_bad_interpreter(env, capfd):
    assert main(["doctor", "--python", env.python]) == 1
    assert "failed   torch       torch is not installed" in capfd.readouterr().out
    assert main(["doctor", "--python", f"{env.python}-absent"]) == 2
    assert capfd.readouterr().out == ""


def test_a_broken_driver_is_a_finding_and_the_other_checks_go_on(env, tmp_path, monkeypatch, capfd):
    add_torch(env)
    machine = Machine(tmp_path / "machine", compile_driver_stubs(tmp_path / "stubs"))
    machine.nvml(status=18)
    monkeypatch.setattr(os, "environ", machine.environ)
    assert main(["doctor", "--python", env.python, "--json"]) == 1
    findings = json.loads(capfd.readouterr().out)["findings"]
    assert (findings[0]["status"], "reboot" in findings[0]["fix"]) == ("failed", True)
    assert findings[-1]["status"] == "ok"
