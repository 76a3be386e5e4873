"""Real torch and torch_xla, computing on XLA's CPU devices."""

import json
import os
import subprocess
import sys

import attrs
import pytest

from agent_torch.doctor import examine, static_checks
from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.model.settings import Settings
from agent_torch.projects.xla.libpython import provide_libpython
from agent_torch.worker.description import load_worker
from tests.support import real_torch, tools
from tests.support.agent import Cluster

pytestmark = pytest.mark.slow

COMPUTATION = """
import os, torch, torch_xla
import torch_xla.debug.metrics as metrics

matrix = torch.arange(64.0).reshape(8, 8)
for device in torch_xla.devices():
    there = matrix.to(device)
    assert torch.equal((there @ there).cpu(), matrix @ matrix)
    print("computed on", device, "with", os.environ["PJRT_DEVICE"])
assert metrics.metric_data("CompileTime"), "XLA compiled nothing"
"""


@pytest.fixture
def pypi(index):
    """The stand-in for PyPI, with the real torch_xla and its dependencies."""
    for wheel in real_torch.xla_wheels().glob("*.whl"):
        index.files[f"/simple/{wheel.name}"] = wheel.read_bytes()
    return index


def run(*command, **variables):
    environ = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    command = [str(part) for part in command]
    return subprocess.run(command, env={**environ, **variables}, capture_output=True, text=True, timeout=600)


def xla_install(python, index):
    options = ["--python", python, "--worker", "cpu", "--index-url", index.url]
    environ = {**tools.installer_environ(index), "AGENT_TORCH_STORAGE_URL": index.storage_url}
    command = [sys.executable, "-m", "agent_torch", "xla", "install", *map(str, options)]
    result = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def doctor(python, **variables):
    result = run(sys.executable, "-m", "agent_torch", "doctor", "--python", python, "--json", **variables)
    return result.returncode, json.loads(result.stdout)


def test_xla_install_gives_a_real_torch_four_devices_and_collectives(pypi, tmp_path):
    python = real_torch.inheriting_python(tmp_path / "venv")
    assert "PJRT_DEVICE=CPU" in xla_install(python, pypi)
    installed = installed_packages(str(python))
    assert str(installed["torch-xla"].version) == real_torch.TORCH_XLA
    assert installed["torch"].inherited

    result = run(python, "-c", COMPUTATION, **real_torch.XLA_ON_CPU, CPU_NUM_DEVICES="4")
    assert result.stdout.splitlines() == [f"computed on xla:{n} with CPU" for n in range(4)], result.stderr

    status, report = doctor(python, **real_torch.XLA_ON_CPU)
    assert status == 0, report
    assert any("gloo" in each["message"] and each["status"] == "ok" for each in report["findings"])

    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("venv/lib/*/site-packages/*")}
    pypi.requests.clear()
    xla_install(python, pypi)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("venv/lib/*/site-packages/*")} == files
    assert not pypi.downloads


@pytest.mark.release
@pytest.mark.parametrize("has_library", [True, False], ids=["hidden", "absent"])
def test_a_missing_libpython_is_reproduced_and_repaired(pypi, tmp_path, has_library):
    python = real_torch.inheriting_python(tmp_path / "venv")
    install = [python, "-m", "pip", "install", "--no-compile", "torch_xla"]
    subprocess.run(install, env=tools.installer_environ(pypi), check=True)
    broken = run(python, "-c", "import torch_xla", **real_torch.XLA_ON_CPU)
    assert "libpython3.12.so.1.0: cannot open shared object file" in broken.stderr

    if has_library:
        assert "now loads" in xla_install(python, pypi)
    else:
        interpreter = inspect_interpreter(str(python))
        provide_libpython(attrs.evolve(interpreter, libdir=None, base_prefix=str(tmp_path)))
    repaired = run(python, "-c", COMPUTATION, **real_torch.XLA_ON_CPU)
    assert "computed on xla:0" in repaired.stdout, repaired.stderr


@pytest.mark.release
def test_a_mismatched_pair_is_caught_without_importing_and_then_repaired(pypi, tmp_path):
    python = real_torch.inheriting_python(tmp_path / "venv")
    wheels = tools.downloaded_wheels(
        f"torch_xla=={real_torch.MISMATCHED_TORCH_XLA}", python=real_torch.torch_python()
    )
    install = [python, "-m", "pip", "install", "--no-compile", *wheels.glob("*.whl")]
    subprocess.run(install, env=tools.installer_environ(pypi), check=True)
    assert "undefined symbol" in run(python, "-c", "import torch_xla", **real_torch.XLA_ON_CPU).stderr

    # Any import of torch there would now leave this file behind.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "torch.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\n")
    examined = examine(str(python), load_worker("cpu"), Settings(), os.environ)
    failed = [result for result in static_checks(examined) if result.status == "failed"]
    assert any("symbol" in each.message for each in failed), failed
    assert not (tmp_path / "imported").exists()

    (site / "torch.py").unlink()
    xla_install(python, pypi)
    assert "computed on xla:0" in run(python, "-c", COMPUTATION, **real_torch.XLA_ON_CPU).stdout


def test_a_real_daemon_replays_a_task_that_computes_on_xla(pypi, tmp_path):
    requirements = f"torch=={real_torch.TORCH}\ntorch_xla=={real_torch.TORCH_XLA}\n"
    with Cluster(pypi, tmp_path) as cluster:
        daemon = cluster.daemon(
            worker="cpu",
            python_binary=real_torch.torch_python(),
            config="agent.package_manager.system_site_packages: true",
        )
        built = daemon.run(requirements, COMPUTATION, timeout=600)
        pypi.requests.clear()
        cached = daemon.run(requirements, COMPUTATION, timeout=600)
    assert "now loads" in built.log
    assert "computed on xla:0 with CPU" in built.log
    assert "computed on xla:0 with CPU" in cached.log
    assert not pypi.downloads
