import base64
import hashlib
import io
import json

import pytest

from agent_torch.cli.main import main
from tests.install.environments import with_each_installer
from tests.support.releases import add_package, add_torch, torch_downloads
from tests.support.wheels import build_wheel

CPU_TORCH = "/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl"


def locked(index, name, version):
    digest = hashlib.sha256(index.files[f"/simple/{name}-{version}-py3-none-any.whl"]).hexdigest()
    return f"{name}=={version} \\\n    --hash=sha256:{digest}\n"


@with_each_installer
def test_the_workers_build_is_installed_and_progress_goes_to_stderr(env, index):
    log = env.install("torch==2.4.0\ntorchvision\nplain\n", worker="old-gpu")
    assert env.versions == {"torch": "2.4.0+cu118", "torchvision": "0.19.0+cu118", "plain": "1.0"}
    assert set(torch_downloads(index)) == {"/whl/cu118 2.4.0+cu118"}
    assert "plain" in log
    assert env.output == ""
    assert not env.leftovers


def test_real_pip_installs_a_rewritten_file_and_refuses_a_wrong_hash(new_environment, index, tmp_path):
    env = new_environment("local-pip")
    (tmp_path / "recorded.txt").write_text("torch==2.4.0+cu121\nnvidia-cublas-cu12==12.1.3.1\nplain==1.0\n")
    env.command("resolve", tmp_path / "recorded.txt", "-o", tmp_path / "rewritten.txt")

    genuine = index.files[CPU_TORCH]
    index.files[CPU_TORCH] = build_wheel(CPU_TORCH.rpartition("/")[2], files={"torch/other.py": ""})
    refused = env.run_installer("-r", "rewritten.txt")
    assert refused.returncode != 0
    assert "DO NOT MATCH THE HASHES" in refused.stderr
    assert env.versions == {}

    index.files[CPU_TORCH] = genuine
    assert env.run_installer("-r", "rewritten.txt").returncode == 0
    assert env.versions == {"torch": "2.4.0+cpu", "plain": "1.0"}


@with_each_installer
def test_a_line_that_cannot_install_is_named_before_any_download(env, index):
    log = env.install("torch==2.4.0\nplain\nno-such-package\n", status=1)
    assert "no-such-package (" in log and "requirements.txt:3)" in log
    assert not index.downloads
    assert env.versions == {}
    assert not env.leftovers


def test_a_refusal_changes_nothing(uv_env, index):
    uv_env.install("torch==2.4.0\n")
    before = uv_env.snapshot()
    assert "not torch 2.8.0 cu126" in uv_env.install(
        "torch==2.8.0\nplain\n", "--explain", worker="old-gpu", status=1
    )
    assert uv_env.snapshot() == before
    assert not index.downloads
    assert not uv_env.leftovers


def test_requirements_come_from_standard_input_and_the_plan_goes_out_as_json(uv_env, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Torch==2.4.0  # é\r\n".encode("utf-16"))))
    uv_env.command("install", "-", "--json")
    assert json.loads(uv_env.output)["backend"] == "cpu"
    assert uv_env.versions == {"torch": "2.4.0+cpu"}


def test_an_empty_file_installs_nothing(env, index):
    env.install("# nothing\n")
    assert not index.requests


def test_an_environment_with_no_installer_gets_the_uv_that_came_with_us(uv_env, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    uv_env.install("plain\n")
    assert uv_env.versions == {"plain": "1.0"}


def test_a_missing_interpreter_gets_a_clear_error(tmp_path, capsys):
    (tmp_path / "r.txt").write_text("plain\n")
    assert main(["install", str(tmp_path / "r.txt"), "--python", str(tmp_path / "python"), "--offline"]) == 2
    assert "cannot run" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["project", "jörg's project"])
def test_relative_includes_and_paths_keep_working(env, tmp_path, folder):
    project = tmp_path / folder
    (project / "wheels").mkdir(parents=True)
    for name in ("linked", "beside"):
        filename = f"{name}-1.0-py3-none-any.whl"
        (project / "wheels" / filename).write_bytes(build_wheel(filename))
    (project / "torch.txt").write_text("torch==2.4.0\n")
    (project / "other.txt").write_text("plain\nnumpy\n")
    (project / "pins.txt").write_text("numpy<2\n")
    (project / "r.txt").write_text(
        "-c pins.txt\n-r torch.txt\n-r other.txt\n-f ./wheels\nlinked\n./wheels/beside-1.0-py3-none-any.whl\n"
    )
    env.command("install", project / "r.txt")
    assert env.versions == {
        "torch": "2.4.0+cpu",
        "plain": "1.0",
        "numpy": "1.26.4",
        "linked": "1.0",
        "beside": "1.0",
    }


@with_each_installer
def test_a_locked_file_installs_twice_and_is_not_steered(env, index):
    text = locked(index, "torch", "2.4.0") + locked(index, "plain", "1.0")
    env.install(text)
    assert env.versions == {"torch": "2.4.0+cpu", "plain": "1.0"}
    before = env.snapshot()
    env.install(text)
    assert env.snapshot() == before
    assert not index.downloads


def test_a_locked_files_pins_overrule_its_packages(env, index):
    add_package(index, "picky", "numpy<2")
    env.install(locked(index, "picky", "1.0") + locked(index, "numpy", "2.2.0"))
    assert env.versions == {"picky": "1.0", "numpy": "2.2.0"}


def test_a_locked_file_still_demands_a_hash_for_everything(env, index):
    add_package(index, "trainer", "plain")
    assert "hash" in env.install(locked(index, "trainer", "1.0"), status=1)
    assert env.versions == {}


@pytest.mark.parametrize("text", ["torch==2.4.0\ntrainer\n", "trainer\n"])
def test_credentials_reach_the_installer_and_nothing_else(env, index, tmp_path, monkeypatch, text):
    add_package(index, "trainer", "torch==2.4.0", "torchvision")
    expected = "Basic " + base64.b64encode(b"user:s3cret").decode()
    modes = set()

    def guard(handler):
        modes.update(
            path.stat().st_mode & 0o777 for path in env.leftovers if path.name.startswith("agent-torch")
        )
        refused = handler.path.startswith("/whl") and handler.headers["Authorization"] != expected
        return refused and handler.reply(401, headers={"WWW-Authenticate": "Basic"})

    index.intercept = guard
    monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(tmp_path / "cache"))
    log = env.install(text, "--json", "--index-url", index.url.replace("//", "//user:s3cret@"), mirror=False)

    assert env.versions["torchvision"] == "0.19.0+cpu"
    assert modes == {0o700}
    assert "s3cret" not in log + env.output
    assert not env.leftovers
    stored = [*(tmp_path / "cache").rglob("*"), *env.site.glob("*.dist-info/*")]
    assert not [path for path in stored if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.slow
def test_a_pip_too_old_for_the_wheel_stays_and_its_resolver_counts(new_environment, index):
    env = new_environment("pip-20.1.1")
    add_torch(index, "/whl/cpu", "2.7.0+cpu", tag="cp38-cp38-manylinux_2_28_x86_64")
    add_package(index, "trainer", "numpy<2")
    env.install("torch==2.7.0\ntrainer\nnumpy==2.2.0\n")
    assert (env.site / "pip-20.1.1.dist-info").exists()
    assert env.versions == {"torch": "2.7.0+cpu", "trainer": "1.0", "numpy": "2.2.0"}


def test_verify_fails_an_install_whose_torch_cannot_compute(uv_env, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_VERIFY", "true")
    assert "does not work on this worker" in uv_env.install("torch==2.4.0\n", status=1)
