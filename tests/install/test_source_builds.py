"""Whatever needs torch to build is built after it, once for each torch, with every installer."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.install.environments import installers, with_each_installer
from tests.support.releases import add_package, torch_downloads
from tests.support.sources import IMPORTS_TORCH, Project, cuda

pytestmark = pytest.mark.slow

uv_and_pip = pytest.mark.parametrize("env", installers("uv", "pip"), indirect=True)


@pytest.fixture
def flash(index, tmp_path):
    for tool in ("packaging", "psutil", "ninja"):
        add_package(index, tool)
    project = Project(
        tmp_path, "flash-attn", "2.8.3", setup=f"import psutil\n{IMPORTS_TORCH}", requires=["plain"]
    )
    project.publish(index)
    return project


def freeze(env):
    command = [sys.executable, "-m", "uv", "pip", "freeze", "--python", env.python]
    return subprocess.check_output(command, text=True).splitlines()


@with_each_installer
def test_a_chosen_build_comes_after_the_stack_with_its_tools_and_targets(env, flash, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(cuda(tmp_path / "cuda", "12.4")))
    add_package(env.index, "trainer", "flash-attn>=2", "torch")
    env.install("trainer\nflash-attn==2.8.3\ntorch==2.8.0\n", worker="gpu")
    assert env.versions == {"trainer": "1.0", "flash-attn": "2.8.3", "torch": "2.8.0+cu126", "plain": "1.0"}
    (build,) = flash.builds
    assert (build["torch"], build["FLASH_ATTENTION_FORCE_BUILD"]) == ("2.8.0+cu126", "TRUE")
    assert (build["TORCH_CUDA_ARCH_LIST"], build["FLASH_ATTN_CUDA_ARCHS"]) == ("8.0", "80")
    assert int(build["MAX_JOBS"]) >= 1
    assert "flash-attn==2.8.3" in freeze(env)
    assert not env.leftovers


def test_a_build_stays_is_reused_without_a_compiler_and_follows_torch(uv_env, flash, tmp_path, monkeypatch):
    env, text = uv_env, "flash-attn\ntorch==2.8.0\n"
    monkeypatch.setenv("CUDA_HOME", str(cuda(tmp_path / "cuda", "12.6")))
    env.install(text, worker="gpu")

    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    before = env.snapshot()
    assert "built for this torch already" in env.install(text, worker="gpu")
    assert env.snapshot() == before
    assert not any(".tar.gz" in path for _, path in env.index.requests)

    monkeypatch.setenv("CUDA_HOME", str(cuda(tmp_path / "cuda", "11.8")))
    env.install("flash-attn\ntorch==2.4.0\n", worker="gpu")
    assert "reusing flash-attn 2.8.3" in env.install(text, worker="gpu")
    assert flash.torches == ["2.8.0+cu126", "2.4.0+cu118"]
    assert "2.8.0" in (env.site / "flash_attn.py").read_text()


@pytest.mark.parametrize(("release", "fault"), [(None, "has no nvcc"), ("11.8", "is from CUDA 11.8")])
def test_a_missing_or_wrong_nvcc_is_said_before_any_download(
    uv_env, flash, tmp_path, monkeypatch, release, fault
):
    monkeypatch.setenv("CUDA_HOME", str(cuda(tmp_path / "cuda", release) if release else tmp_path))
    log = uv_env.install("flash-attn==2.8.3\ntorch==2.8.0\nnumpy\n", worker="gpu", status=1)
    assert fault in log
    assert "install the CUDA 12.6 toolkit" in log
    assert (uv_env.index.downloads, flash.builds, uv_env.versions) == ([], [], {})


def test_a_wheel_on_the_installers_index_needs_no_build(uv_env, flash):
    uv_env.index.add("/simple/flash_attn-2.8.3-py3-none-any.whl", ["plain"])
    uv_env.install("flash-attn==2.8.3\ntorch==2.8.0\n", worker="gpu")
    assert (uv_env.versions["flash-attn"], uv_env.versions["plain"], flash.builds) == ("2.8.3", "1.0", [])


@pytest.mark.parametrize(
    ("env", "tools"),
    [
        ("uv", []),
        ("uv", ["torch"]),
        ("uv", ["torch==2.8.0"]),
        pytest.param("pip", []),
        pytest.param("pip-20.1.1", ["torch"]),
    ],
    indirect=["env"],
)
def test_an_unknown_sdist_is_noticed_and_never_gets_another_torch(env, tmp_path, tools):
    ext = Project(tmp_path, tools=tools, requires=["numpy"])
    ext.publish(env.index)
    add_package(env.index, "trainer", "ext")
    assert "building ext for torch 2.4.0" in env.install("trainer\nnumpy<2\ntorch==2.4.0\n")
    assert env.versions == {"trainer": "1.0", "ext": "1.0", "numpy": "1.26.4", "torch": "2.4.0+cpu"}
    assert ext.torches == ["2.4.0+cpu"]
    assert all("+cpu" in path for path in torch_downloads(env.index))


def test_a_build_that_only_a_package_needs_follows_torch(uv_env, tmp_path):
    ext = Project(tmp_path)
    ext.publish(uv_env.index)
    add_package(uv_env.index, "trainer", "ext")
    for torch in ("2.4.0", "2.8.0"):
        uv_env.install(f"trainer\ntorch=={torch}\n")
    assert (ext.torches, uv_env.versions["ext"]) == (["2.4.0+cpu", "2.8.0+cpu"], "1.0")


def test_a_worker_remembers_an_sdist_and_removes_one_that_is_left_over(uv_env, tmp_path):
    ext = Project(tmp_path)
    ext.publish(uv_env.index)
    uv_env.install("ext\ntorch==2.4.0\n")
    uv_env.install("torch==2.8.0\n")
    assert "ext" not in uv_env.versions
    log = uv_env.install("ext==1.0\ntorch==2.8.0\n")
    assert "needs torch, so" not in log
    assert ext.torches == ["2.4.0+cpu", "2.8.0+cpu"]


@pytest.mark.parametrize("env", ["pip-22.2.2-legacy"], indirect=True)
def test_a_build_without_isolation_does_not_see_the_torch_that_is_leaving(env, tmp_path, monkeypatch):
    # pip reads this variable the wrong way round.
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")
    ext = Project(tmp_path, setup="def main():\n    import torch.version\nmain()\n")
    ext.publish(env.index)
    env.install("torch==2.4.0\n")
    env.install("ext\ntorch==2.8.0\n")
    assert ext.torches == ["2.8.0+cpu"]


def test_a_branch_is_built_once_for_each_commit(uv_env, tmp_path):
    env = uv_env
    ext = Project(tmp_path)
    first = ext.commit("sub")
    text = f"{ext.repository}@main#subdirectory=sub\ntorch==2.4.0\n"
    env.install(text)
    assert f"ext @ {ext.repository}@{first}#subdirectory=sub".replace("localhost", "") in [
        line.replace("localhost", "") for line in freeze(env)
    ]
    env.install(text)
    assert len(ext.builds) == 1
    ext.files["more"] = ""
    ext.commit("sub")
    env.install(text)
    assert ext.torches == ["2.4.0+cpu"] * 2


def test_an_archives_password_is_kept_nowhere(uv_env, tmp_path):
    ext = Project(tmp_path)
    url = ext.publish(uv_env.index, "/files")
    log = uv_env.install(f"{url.replace('://', '://me:hunter2@')}\ntorch==2.4.0\n")
    assert (ext.torches, json.loads(next(uv_env.site.glob("ext-*/direct_url.json")).read_text())["url"]) == (
        ["2.4.0+cpu"],
        url,
    )
    found = subprocess.run(["grep", "-rl", "hunter2", uv_env.site, os.environ["AGENT_TORCH_CACHE_DIR"]])
    assert ("hunter2" in log, found.returncode) == (False, 1)


def test_a_folder_is_built_every_time_and_needs_no_nvcc(uv_env, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    ext = Project(tmp_path)
    text = f"{ext.write()}\n"
    log = uv_env.install(text, worker="gpu")
    assert "warning" not in log
    uv_env.install(text, worker="gpu")
    assert ext.torches == ["2.8.0+cu126"] * 2


@with_each_installer
def test_an_editable_is_built_every_time(env, tmp_path):
    ext = Project(tmp_path, requires=["plain"])
    for _ in range(2):
        env.install(f"-e {ext.write()}\ntorch==2.4.0\n")
    assert (ext.torches, env.versions["plain"]) == (["2.4.0+cpu"] * 2, "1.0")
    assert any(line.startswith("-e ") for line in freeze(env))


@pytest.mark.parametrize("env", installers("uv", "pip-22.2.2-legacy"), indirect=True)
def test_what_a_built_package_needs_of_the_stack_is_chosen_too(env, tmp_path):
    ext = Project(tmp_path, requires=["torch<2.5", "torchvision"])
    env.install(f"{ext.write()}\n")
    assert env.versions == {"ext": "1.0", "torch": "2.4.0+cpu", "torchvision": "0.19.0+cpu"}
    assert "2.4.0" in (env.site / "ext.py").read_text()


@uv_and_pip
def test_a_locked_list_verifies_the_sdist_even_where_a_wheel_is_kept(env, tmp_path):
    ext = Project(tmp_path)
    ext.publish(env.index)
    digest = hashlib.sha256(env.index.files["/simple/ext-1.0.tar.gz"]).hexdigest()
    on_pypi = hashlib.sha256(env.index.files["/simple/torch-2.4.0-py3-none-any.whl"]).hexdigest()
    torch = f"torch==2.4.0 --hash=sha256:{on_pypi}\n"
    env.install(f"{torch}ext==1.0 --hash=sha256:{digest}\n")
    log = env.install(f"{torch}ext==1.0 --hash=sha256:{'1' * 64}\n", status=1)
    assert f"the list lacks its file's sha256:{digest}" in log
    assert (ext.torches, env.versions["ext"]) == (["2.4.0+cpu"], "1.0")


@uv_and_pip
def test_a_source_that_does_without_torch_is_built_without_it(env, tmp_path):
    ext = Project(tmp_path, setup="try:\n    import torch\nexcept ImportError:\n    pass\n")
    ext.publish(env.index)
    log = env.install("ext\n")
    assert (env.versions, ext.torches) == ({"ext": "1.0"}, [None])
    assert "building ext for" not in log
    assert sum(path.endswith(".tar.gz") for method, path in env.index.requests if method == "GET") == 1


def test_a_source_that_only_a_package_names_is_built_against_the_workers_torch_too(uv_env, tmp_path):
    ext = Project(tmp_path, tools=["torch"])
    trainer = Project(tmp_path, "trainer", setup="", requires=[f"ext @ {ext.write().as_uri()}"])
    uv_env.install(f"{trainer.write()}\n")
    assert ext.torches == ["2.8.0+cpu"]


def test_a_build_that_may_do_without_nvcc_gets_a_warning_and_is_not_kept(uv_env, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    ext = Project(tmp_path, setup=f"{IMPORTS_TORCH}if False:\n    CUDAExtension()\n")
    for _ in range(2):
        assert "[idle-accelerator]" in uv_env.install(f"{ext.write()}\n", worker="gpu")
    assert len(ext.builds) == 2


def test_an_unknown_sdist_that_was_built_without_nvcc_is_built_again_with_it(uv_env, tmp_path, monkeypatch):
    ext = Project(tmp_path)
    ext.publish(uv_env.index)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    assert "any GPU code of ext is left out" in uv_env.install("ext\ntorch==2.8.0\n", worker="gpu")
    monkeypatch.setenv("CUDA_HOME", str(cuda(tmp_path / "cuda", "12.6")))
    uv_env.install("ext\ntorch==2.8.0\n", worker="gpu")
    assert len(ext.builds) == 2


@pytest.mark.parametrize(("name", "switch"), [("detectron2", "FORCE_CUDA"), ("apex", "APEX_CUDA_EXT")])
def test_a_known_package_that_works_without_gpu_code_needs_no_nvcc(
    uv_env, tmp_path, monkeypatch, name, switch
):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    for tool in ("packaging", "ninja"):
        add_package(uv_env.index, tool)
    project = Project(tmp_path, name)
    log = uv_env.install(f"{name} @ {project.write().as_uri()}\ntorch==2.8.0\n", worker="gpu")
    assert "[idle-accelerator]" in log
    assert switch not in project.builds[0]


def test_a_build_without_gpu_code_is_not_kept_beside_one_for_another_make_of_torch(
    uv_env, tmp_path, monkeypatch
):
    add_package(uv_env.index, "ninja")
    project, nvcc = Project(tmp_path, "detectron2"), cuda(tmp_path / "cuda", "12.6")
    project.publish(uv_env.index)
    monkeypatch.setenv("CUDA_HOME", str(nvcc))
    uv_env.install("detectron2\ntorch==2.8.0\n", worker="gpu")
    with open(uv_env.site / "torch" / "version.py", "a") as description:
        description.write("\ngit_version = 'another'\n")
    for home in (tmp_path / "gone", nvcc):
        monkeypatch.setenv("CUDA_HOME", str(home))
        uv_env.install("detectron2\ntorch==2.8.0\n", worker="gpu")
    assert ["FORCE_CUDA" in build for build in project.builds] == [True, False, True]


def test_a_build_without_gpu_code_does_not_replace_a_damaged_one(uv_env, tmp_path, monkeypatch):
    add_package(uv_env.index, "ninja")
    project, nvcc = Project(tmp_path, "detectron2"), cuda(tmp_path / "cuda", "12.6")
    project.publish(uv_env.index)
    monkeypatch.setenv("CUDA_HOME", str(nvcc))
    uv_env.install("detectron2\ntorch==2.8.0\n", worker="gpu")
    (kept,) = Path(os.environ["AGENT_TORCH_CACHE_DIR"]).glob("*/*/unpacked-*/**/detectron2-*/METADATA")
    kept.unlink()
    for home in (tmp_path / "gone", nvcc):
        for info in uv_env.site.glob("detectron2-*.dist-info"):
            shutil.rmtree(info)
        monkeypatch.setenv("CUDA_HOME", str(home))
        uv_env.install("detectron2\ntorch==2.8.0\n", worker="gpu")
    assert ["FORCE_CUDA" in build for build in project.builds] == [True, False, True]


def test_a_release_without_compiled_code_is_built_without_any(uv_env, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "gone"))
    for tool in ("packaging", "setuptools", "ninja"):
        add_package(uv_env.index, tool)
    mmcv = Project(tmp_path, "mmcv", "1.7.1")
    mmcv.publish(uv_env.index)
    assert "warning" not in uv_env.install("mmcv==1.7.1\ntorch==2.8.0\n", worker="gpu")
    assert mmcv.builds[0].keys().isdisjoint(["MMCV_WITH_OPS", "FORCE_CUDA"])


def test_a_failed_build_names_the_package_and_the_torch(uv_env, tmp_path):
    ext = Project(tmp_path, setup=f"{IMPORTS_TORCH}raise SystemExit('no such header')\n")
    log = uv_env.install(f"ext @ {ext.write().as_uri()}\ntorch==2.4.0\n", status=3)
    assert "no such header" in log
    assert "ext did not build for torch 2.4.0 (cpu)" in log
    assert (uv_env.versions, uv_env.leftovers) == ({"torch": "2.4.0+cpu"}, [])


@pytest.mark.parametrize("is_firewalled", [False, True])
def test_a_release_that_the_table_lacks_may_fetch_its_authors_wheel(
    uv_env, tmp_path, monkeypatch, is_firewalled
):
    """That takes seconds, where compiling takes hours. This stand-in fetches nothing."""
    for tool in ("packaging", "psutil", "ninja"):
        add_package(uv_env.index, tool)
    project = Project(tmp_path, "flash-attn", "2.5.8", setup=IMPORTS_TORCH)
    project.publish(uv_env.index)
    monkeypatch.setenv("CUDA_HOME", str(cuda(tmp_path / "cuda", "12.4")))
    if not is_firewalled:
        monkeypatch.delenv("AGENT_TORCH_EXTENSIONS_URL")
    uv_env.install("flash-attn==2.5.8\ntorch==2.8.0\n", worker="gpu")
    assert bool(project.builds[-1].get("FLASH_ATTENTION_FORCE_BUILD")) == is_firewalled
