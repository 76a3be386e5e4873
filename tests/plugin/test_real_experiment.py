"""A real daemon, with the agent's default settings, replays an experiment that trains with real torch."""

import zipfile

import pytest

from tests.plugin.conftest import said
from tests.support import real_torch
from tests.support.agent import Cluster

pytestmark = pytest.mark.slow

# As a machine with a GPU has recorded it.
RECORD = f"""\
numpy=={real_torch.NUMPY}
nvidia-cublas-cu12==12.6.4.1
nvidia-cudnn-cu12==9.10.2.21
torch=={real_torch.CPU_WHEEL}+cu126
"""
TRAINING = """\
import numpy, torch

inputs = torch.from_numpy(numpy.linspace(-1, 1, 64, dtype="float32")).unsqueeze(1)
model = torch.nn.Linear(1, 1)
for _ in range(200):
    model.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), 3 * inputs + 2).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.3 * parameter.grad
print(f"torch {torch.__version__} has learned y = {model.weight.item():.2f} x + {model.bias.item():.2f}")
"""


def publish(index, wheel):
    path = f"/whl/cpu/{wheel.name}" if wheel.name.startswith("torch-") else f"/simple/{wheel.name}"
    index.files[path] = wheel.read_bytes()
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.partition("/")[2] == "METADATA")
        index.files[f"{path}.metadata"] = archive.read(name)


def test_a_gpu_machines_experiment_trains_on_a_cpu_worker_and_so_does_its_clone(index, tmp_path):
    for wheel in real_torch.cpu_wheels().glob("*.whl"):
        publish(index, wheel)
    learned = f"torch {real_torch.CPU_WHEEL}+cpu has learned y = 3.00 x + 2.00"
    with Cluster(index, tmp_path) as cluster:
        # The venv is the agent's own, with no links to a shared pip.
        daemon = cluster.daemon(arguments=["--cpu-only"], environ={"VIRTUALENV_SYMLINK_APP_DATA": "0"})
        task = daemon.run(RECORD, TRAINING)
        assert learned in task.log
        assert "the task's installer takes" not in said(task)
        assert "Collecting" not in task.log
        assert f"torch=={real_torch.CPU_WHEEL}" in task.record
        assert not [name for name in task.installed if name.startswith("nvidia")]

        index.requests.clear()
        clone = daemon.run(task.requirements, TRAINING)
        assert learned in clone.log
        assert clone.installed == task.installed
        assert index.downloads == []
