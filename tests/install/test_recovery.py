"""What a failed install keeps, and what the next one mends."""

import json
import os
import shutil
import zipfile
from io import BytesIO
from pathlib import Path

import pytest

from agent_torch.cli.main import main
from tests.support.interruptions import flaws_in, imported_version, publish
from tests.support.releases import add_package, add_torch, torch_downloads
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

INFO = "torch-2.4.0+cpu.dist-info"
DAMAGES = {
    "unfinished": [f"{INFO}/INSTALLER", f"{INFO}/REQUESTED", f"{INFO}/direct_url.json", "torch/version.py"],
    "no INSTALLER": [f"{INFO}/INSTALLER"],
    "no RECORD": [f"{INFO}/RECORD", "torch/version.py"],
    "nothing but a folder": [f"{INFO}/INSTALLER", f"{INFO}/METADATA", f"{INFO}/RECORD"],
    "a deleted module": ["torch/version.py"],
}


def failing(index, status, suffix=".whl"):
    index.intercept = lambda handler: (
        handler.path.startswith("/whl") and handler.path.endswith(suffix) and handler.reply(status)
    )


@pytest.mark.parametrize("cache", ["0", "1"], ids=["", "wheel cache"])
@pytest.mark.parametrize("fault", ["typo", "503", "401", "hash"])
def test_a_failed_upgrade_leaves_the_old_stack_installed(env, index, monkeypatch, fault, cache):
    for name in ("PIP_RETRIES", "UV_HTTP_RETRIES"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", cache)
    env.install("torch==2.4.0\ntorchvision\n")
    before = env.snapshot()
    if fault == "hash":
        other = build_wheel("torch-2.8.0+cpu-py3-none-any.whl", files={"torch/other.py": ""})
        index.intercept = lambda handler: (
            handler.path.endswith("/torch-2.8.0%2Bcpu-py3-none-any.whl") and handler.reply(200, other)
        )
    elif fault != "typo":
        failing(index, int(fault))
    env.install("torch==2.8.0\ntorchvision\n" + "plian\n" * (fault == "typo"), status=(1, 3))
    assert env.snapshot() == before
    assert imported_version(env.python) == "2.4.0+cpu"
    assert flaws_in(env.site, ["torch", "torchvision"]) == []
    assert fault != "typo" or torch_downloads(index) == []


@pytest.mark.parametrize("torch", ["torch==2.8.0", "torch>=2.8,<2.9", "trainer"])
def test_a_pin_that_no_torch_can_take_fails_before_torch_is_downloaded(uv_env, index, monkeypatch, torch):
    monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", "1")
    add_torch(index, "/whl/cpu", "2.8.0+cpu", ["numpy>=2"])
    add_package(index, "trainer", "torch>=2.8,<2.9")
    assert "numpy" in uv_env.install(f"{torch}\nnumpy==1.26.4\n", status=1)
    assert torch_downloads(index) == []


@pytest.mark.parametrize("version", ["2.4.0", "2.8.0"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_half_installed_torch_is_installed_again(env, damage, version):
    env.install("torch==2.4.0\n")
    for path in DAMAGES[damage]:
        (env.site / path).unlink(missing_ok=True)
    assert "installed already" not in env.install(f"torch=={version}\n")
    assert env.versions == {"torch": f"{version}+cpu"}
    assert flaws_in(env.site, ["torch"]) == []


def test_a_library_that_was_cut_short_is_installed_again_and_what_was_slimmed_or_edited_is_not(uv_env, index):
    library = Path(shutil.which("true")).read_bytes()
    files = {
        "torch/a.so": library + b"symbols",
        "torch/b.py": "b = 12",
        "torch/test/c.py": "c",
        "torch/d.h": "d",
    }
    index.add(
        "/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl",
        ["triton"],
        files,
    )
    index.add("/simple/triton-3.0.0-py3-none-any.whl")
    uv_env.install("torch==2.4.0\n")
    (uv_env.site / "torch" / "a.so").write_bytes(library)
    (uv_env.site / "torch" / "b.py").write_text("b = 1")
    (uv_env.site / "torch" / "d.h").unlink()
    shutil.rmtree(uv_env.site / "torch" / "test")
    assert "installed already" in uv_env.install("torch==2.4.0\n")
    (uv_env.site / "torch" / "a.so").write_bytes(library[:-1])
    shutil.rmtree(uv_env.site / "triton")
    assert "with files missing: torch, triton" in uv_env.install("torch==2.4.0\n")
    assert flaws_in(uv_env.site, ["torch", "triton"]) == []


@pytest.mark.parametrize("name", ["torch", "plain"])
def test_two_copies_of_a_project_become_one(env, index, name):
    publish(index, "2.4.0", "2.0")
    publish(index, "2.8.0", "3.0")
    env.install("torch==2.4.0\nplain==2.0\n")
    other = {"torch": "/whl/cpu/torch-2.8.0+cpu", "plain": "/simple/plain-3.0"}[name]
    zipfile.ZipFile(BytesIO(index.files[f"{other}-py3-none-any.whl"])).extractall(env.site)
    (env.site / f"{other.rpartition('/')[2]}.dist-info" / "INSTALLER").write_text("pip\n")
    assert f"installed twice, changed, or with files missing: {name}" in env.install(
        "torch==2.4.0\nplain==2.0\n"
    )
    assert flaws_in(env.site) == []
    assert imported_version(env.python) == "2.4.0+cpu"


def test_packages_that_other_tools_installed_without_receipts_stay_even_after_a_failure(uv_env, index):
    add_package(index, "by_rpm")
    index.add("/simple/shares-1.0-py3-none-any.whl", files={"tests/test_it.py": "pass", "top.py": "pass"})
    uv_env.put("plain", "by_rpm", "shares")
    (uv_env.site / "plain-1.0.dist-info" / "INSTALLER").unlink()
    (uv_env.site / "by_rpm-1.0.dist-info" / "INSTALLER").write_text("rpm\n")
    (uv_env.site / "by_rpm-1.0.dist-info" / "RECORD").unlink()
    shutil.rmtree(uv_env.site / "tests")
    (uv_env.site / "top.py").unlink()
    (uv_env.site / "mine").mkdir()
    uv_env.install("torch==2.4.0\nplian\n", status=1)
    uv_env.install("torch==2.4.0\n")
    assert set(uv_env.versions) == {"torch", "plain", "by-rpm", "shares"}
    assert (uv_env.site / "mine").is_dir()


def test_a_folder_with_the_name_of_one_of_the_stacks_stays_if_another_package_owns_it(uv_env, index):
    index.add("/simple/triton_fork-1.0-py3-none-any.whl", files={"triton/a.py": "pass", "mkl/a.py": "pass"})
    uv_env.put("triton-fork")
    failing(index, 404)
    uv_env.install("torch==2.4.0\ntriton-fork\n", status=3)
    assert (uv_env.site / "triton" / "a.py").exists() and (uv_env.site / "mkl" / "a.py").exists()


def test_a_whole_torch_of_the_users_own_needs_no_receipt(uv_env, index):
    uv_env.put(add_torch(index, "/own", "2.1.0a0+git123", backend="cpu"))
    (uv_env.site / "torch-2.1.0a0+git123.dist-info" / "INSTALLER").unlink()
    uv_env.install("plain\n")
    assert uv_env.versions["torch"] == "2.1.0a0+git123"


def test_a_torch_that_is_linked_from_a_shared_folder_is_used_and_never_written_over(env):
    env.install("torch==2.4.0\n")
    (shared := env.folder / "shared").mkdir()
    for name in ("torch", INFO):
        (env.site / name).rename(shared / name)
        (env.site / name).symlink_to(os.path.relpath(shared / name, env.site))
    assert "installed already" in env.install("torch==2.4.0\nplain\n")
    assert "is a link" in env.install("torch==2.8.0\nplain\n", status=3)
    assert flaws_in(shared, ["torch"]) == []
    assert env.versions["torch"] == "2.4.0+cpu"


def test_a_venv_whose_path_has_its_folder_twice_can_change_its_torch(env):
    """As on Fedora and its kin."""
    lib64 = env.folder / "venv" / "lib64"
    if not lib64.exists():
        lib64.symlink_to("lib")
    (env.site / "lib64.pth").write_text(f"{lib64 / env.site.relative_to(env.folder / 'venv' / 'lib')}\n")
    for version in ("2.4.0", "2.8.0"):
        env.install(f"torch=={version}\nplain\n")
    assert flaws_in(env.site) == []


def test_an_images_torch_without_a_record_is_kept(env, index):
    env.inherit(add_torch(index, "/image", "2.8.0+cpu"))
    for name in ("RECORD", "INSTALLER"):
        (env.folder / "image" / "torch-2.8.0+cpu.dist-info" / name).unlink()
    assert "installed already" in env.install("torch\n")
    assert torch_downloads(index) == []


def test_the_doctors_advice_mends_a_torch_with_files_missing(uv_env, capfd):
    uv_env.install("torch==2.4.0\n")
    (uv_env.site / "torch" / "__init__.py").unlink()
    assert main(["doctor", "--python", uv_env.python]) == 1
    assert "agent-torch install" in capfd.readouterr().out
    uv_env.install("torch==2.4.0\n")
    assert imported_version(uv_env.python) == "2.4.0+cpu"


def test_a_companion_of_a_torch_that_is_gone_does_not_stay_beside_another(uv_env):
    uv_env.install("torch==2.4.0\ntorchvision\n")
    (uv_env.site / INFO / "INSTALLER").unlink()
    uv_env.install("torch==2.4.0\n")
    assert "torchvision" in uv_env.versions
    (uv_env.site / INFO / "INSTALLER").unlink()
    uv_env.install("torch==2.8.0\n")
    assert uv_env.versions == {"torch": "2.8.0+cpu"}


def test_no_token_stays_in_the_environment(env, index):
    page = index.page("/whl/torch/").replace(b".whl#", b".whl?jwt=SECRET#")
    index.intercept = lambda handler: handler.path == "/whl/torch/" and handler.reply(200, page)
    text = f"torch==2.4.0\nplain @ {index.origin}/simple/plain-1.0-py3-none-any.whl?code=SECRET&raw=true\n"
    assert "SECRET" not in env.install(text, "--json") + env.output
    assert not [
        path for path in env.site.glob("*.dist-info/*") if path.is_file() and b"SECRET" in path.read_bytes()
    ]
    assert json.loads((env.site / "plain-1.0.dist-info" / "direct_url.json").read_text())["url"].endswith(
        "?raw=true"
    )
    assert flaws_in(env.site) == []
    assert "installed already" in env.install(text)


def test_an_install_needs_no_cache(uv_env, monkeypatch):
    (uv_env.folder / "file").touch()
    (uv_env.folder / "c.txt").write_text("torch==2.4.0\n")
    monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(uv_env.folder / "file" / "cache"))
    monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", "1")
    uv_env.install("-c c.txt\ntorch\nplain\n", "--json", "--strict")
    assert uv_env.versions == {"torch": "2.4.0+cpu", "plain": "1.0"}


def test_xla_install_names_a_torch_that_is_not_whole(uv_env):
    uv_env.install("torch==2.8.0\n")
    (uv_env.site / "torch" / "version.py").unlink()
    assert "torch is not whole" in uv_env.command("xla", "install", status=1)
