"""``agent-torch report``, with tiny wheels."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_torch.cli.anonymous import anonymous
from agent_torch.cli.main import main
from agent_torch.model.errors import DriverError
from tests.install.environments import WORKERS
from tests.support import tools

SMALL_TORCH = Path(__file__).with_name("doctor").joinpath("small_torch.py").read_text()
PRIVATE = ("s3cret", "ada:", " ada ", "lab-7", "127.0.0.1")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "Ada Byron"))
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "lab-7.corp.example")
    return tmp_path / "Ada Byron"


@pytest.fixture
def report(index, home, tmp_path, monkeypatch, capfd):
    """Run it for a described GPU. Whatever happens, the report names nobody and the venv is gone."""
    files = {
        "torch/__init__.py": SMALL_TORCH,
        "torch/version.py": "__version__ = '2.8.0+cu126'\ncuda = '12.6'\n",
    }
    index.add("/whl/cu126/torch-2.8.0+cu126-py3-none-any.whl", files=files)
    (tmp_path / "worker.json").write_text(json.dumps(WORKERS["gpu"]))
    # As Debian's without python3-venv. It spares each test the seconds that ensurepip takes.
    without_pip = tmp_path / "python"
    without_pip.write_text(
        '#!/bin/sh\ncase "$*" in *--without-pip) ;; "-m venv"*) exit 1;; esac\n'
        f'exec "{sys.executable}" "$@"\n'
    )
    without_pip.chmod(0o755)
    environ = tools.installer_environ(index)
    for name in set(os.environ) - set(environ):
        monkeypatch.delenv(name)
    ours = {"WORKER": tmp_path / "worker.json", "CACHE_DIR": home / "cache", "STORAGE_URL": index.storage_url}
    for name, value in {**environ, **{f"AGENT_TORCH_{key}": ours[key] for key in ours}}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("SMALL_GPUS", "1")

    def run(*requirements, python=without_pip):
        url = index.url.replace("://", "://ada:s3cret@")
        status = main(["report", *requirements, "--index-url", url, "--python", str(python)])
        out, err = capfd.readouterr()
        assert [word for word in (*PRIVATE, "Byron", str(tmp_path)) if word in out] == []
        assert list(home.glob("cache/report-*")) == []
        steps = [tuple(line.split()[:2]) for line in out.splitlines()[3:] if not line.startswith(" ")]
        return SimpleNamespace(status=status, out=out, err=err, steps=steps)

    return run


def test_it_tells_the_worker_the_stack_and_what_the_doctor_found(report):
    result = report()
    assert result.status == 0 and result.out.splitlines()[0].endswith("report: ok")
    for text in ("driver 560.35.03", "cu126: torch 2.8.0+cu126", "so uv installs", "are right on cuda:0"):
        assert text in result.out


@pytest.mark.slow
def test_it_takes_pips_settings_where_the_python_has_one(report):
    result = report("torch==2.8.0", python=sys.executable)
    assert result.status == 0 and "with pip's settings" in result.out
    failed = report("torch", "absent", python=sys.executable)
    assert failed.status == 1 and "absent" in failed.out


def test_a_fault_on_the_device_is_reported(report, monkeypatch):
    monkeypatch.setenv("SMALL_FAULT", "kernels")
    result = report()
    assert result.status == 1 and ("failed", "compute") in result.steps and "no kernel image" in result.out


def test_a_refusal_is_reported(report):
    result = report("torch==2.4.7")
    assert (result.status, result.steps[-1]) == (1, ("failed", "choice")) and "hint: " in result.out


def test_a_failed_install_is_reported_with_the_installers_last_words(report, index):
    result = report("torch", f"absent @ {index.origin}/ada/s3cret/absent-1.0-py3-none-any.whl?key=s3cret")
    assert (result.status, result.steps[-1]) == (3, ("failed", "install")) and "404" in result.out


def test_a_broken_driver_is_reported_before_anything_is_fetched(report, index, monkeypatch):
    def broken(host):
        raise DriverError("the driver on lab-7 does not answer", "reboot")

    monkeypatch.delenv("AGENT_TORCH_WORKER")
    monkeypatch.setattr("agent_torch.worker.detection._PROBES", [broken])
    result = report()
    assert (result.status, result.steps, index.requests) == (1, [("failed", "worker")], [])


def test_a_bug_of_ours_is_reported(report, monkeypatch):
    monkeypatch.setattr("agent_torch.cli.report.installer_for", lambda python: {}[python])
    result = report()
    assert result.status == 4 and "KeyError" in result.out and "cli/report.py:" in result.out


def test_an_interruption_removes_the_environment(report, monkeypatch):
    def interrupt(python):
        assert os.path.exists(python)
        raise KeyboardInterrupt

    monkeypatch.setattr("agent_torch.cli.report.installer_for", interrupt)
    assert report().status == 130


def test_a_file_is_no_requirement(report):
    result = report("requirements.txt")
    assert (result.status, result.out) == (2, "") and "name packages" in result.err


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "from https://a:b@corp.example/t0ken/torch-2.8.0%2Bcpu-py3-none-any.whl#x.",
            "from <url>/torch-2.8.0%2Bcpu-py3-none-any.whl.",
        ),
        ("cannot read https://corp.example/t0ken: corp.example is down", "cannot read <url>: <host> is down"),
        (
            "Pool(host='other.example', port=443): url: /t0ken/simple/",
            "Pool(host='<host>', port=443): url: <path>",
        ),
        ("cannot resolve proxy.example", "cannot resolve <host>"),
        ("lab-7.corp.example:311 NCCL WARN to 10.1.2.3<4711>", "<host>:311 NCCL WARN to <host><4711>"),
        ("{home}/work/venv/lib/libtorch.so.2: undefined", "<path>/libtorch.so.2: undefined"),
        ("-L/data/team/lib or PATH=~/team:/mnt/team", "-L<path> or PATH=<path>:<path>"),
        (r"in C:\Users\bob\venv", "in <path>"),
        ("ada may not open /dev/kfd", "<user> may not open /dev/kfd"),
        ("metadata of nvidia-cublas 12.4.5.8, 3/4", "metadata of nvidia-cublas 12.4.5.8, 3/4"),
    ],
)
def test_what_tells_whose_machine_it_is_goes_and_the_rest_stays(home, text, shown):
    assert anonymous(text.format(home=home), ["http://me:pw@proxy.example:3128"]) == shown
