"""Projects that were locked for CUDA, with the real uv and Poetry under real daemons."""

import subprocess
import sys

import pytest

from tests.plugin.conftest import OLD_GPU, first_in_ci, said
from tests.support import tools
from tests.support.releases import THIS_PYTHON, torch_downloads, torch_files

pytestmark = pytest.mark.slow

RELEASE = "{}.{}".format(*sys.version_info[:2])
TAG = f"{THIS_PYTHON}-{THIS_PYTHON}-linux_x86_64"
PROJECT = f"""\
[project]
name = "experiment"
version = "1"
requires-python = "=={RELEASE}.*"
dependencies = ["torch==2.8.0", "trainer"]
"""
UV = "agent.package_manager.type: uv"
needs_poetry_2 = pytest.mark.skipif(sys.version_info < (3, 9), reason="poetry 2 needs Python 3.9")


@pytest.fixture(autouse=True)
def releases(cluster, index):
    """torch 2.8 for CUDA and AMD. The agent lets poetry import the task's packages, so no tiny filelock."""
    cuda = ["nvidia-cublas-cu12==12.8.4.1", "triton==3.0.0"]
    index.add(f"/simple/torch-2.8.0-{TAG}.whl", cuda, torch_files("2.8.0", "cu128"))
    index.add(f"/whl/cpu/torch-2.8.0+cpu-{TAG}.whl", [], torch_files("2.8.0", "cpu"))
    rocm = ["pytorch-triton-rocm==3.4.0"]
    index.add(f"/whl/rocm6.4/torch-2.8.0+rocm6.4-{TAG}.whl", rocm, torch_files("2.8.0", "rocm6.4"))
    index.add(f"/whl/pytorch_triton_rocm-3.4.0-{TAG}.whl")


def programs_of(package):
    return tools.virtual_environment(package) / "bin"


def locked(folder, index, command, text):
    """The files of a project that was locked on PyPI's build, which needs CUDA 12."""
    folder.mkdir()
    (folder / "pyproject.toml").write_text(text)
    environ = {
        **tools.installer_environ(index),
        "HOME": str(folder.parent),
        "POETRY_KEYRING_ENABLED": "false",
    }
    subprocess.run([command, "lock"], cwd=folder, env=environ, check=True)
    index.requests.clear()
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def check_replay(task, index, backend):
    assert task.installed["torch"] == f"2.8.0+{backend}"
    assert task.installed["trainer"] == "1.0"
    assert ("pytorch-triton-rocm" in task.installed) == (backend != "cpu")
    assert not {"nvidia-cublas-cu12", "triton"} & set(task.installed)
    assert "/simple 2.8.0" not in torch_downloads(index)
    assert not [path for path in index.downloads if "nvidia" in path]
    assert [line.split(" #")[0] for line in task.record] == [
        f"--extra-index-url {index.pypi_url}",
        "torch==2.8.0",
        "trainer==1.0",
    ]


@pytest.mark.parametrize(
    ("worker", "backend", "version"),
    first_in_ci(
        ("cpu", "cpu", "3.0.3"),
        ("mi300x", "rocm6.4", "3.0.3"),
        ("cpu", "cpu", "2.0.7"),
        ("cpu", "cpu", "1.9.3"),
    ),
)
def test_a_uv_project_gets_the_workers_build(cluster, index, tmp_path, worker, backend, version):
    uv = programs_of("uv")
    repository = locked(tmp_path / "project", index, uv / "uv", PROJECT)
    daemon = cluster.daemon(worker=worker, config=UV, path=[uv], version=version)
    check_replay(daemon.run(repository=repository), index, backend)


def run_with_poetry(cluster, index, tmp_path, worker, project):
    poetry = programs_of("poetry")
    source = f'[tool.poetry]\npackage-mode = false\nsource = [{{name = "local", url = "{index.pypi_url}"}}]\n'
    repository = locked(tmp_path / "project", index, poetry / "poetry", project + source)
    # The agent changes the pip of this interpreter, so it must not be a shared one.
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "base"], check=True)
    daemon = cluster.daemon(
        worker=worker,
        config="agent.package_manager.type: poetry",
        environ={"POETRY_KEYRING_ENABLED": "false"},
        path=[poetry],
        python_binary=tmp_path / "base" / "bin" / "python",
    )
    return daemon.run(repository=repository)


@needs_poetry_2
@pytest.mark.parametrize(("worker", "backend"), first_in_ci(("cpu", "cpu"), ("mi300x", "rocm6.4")))
def test_a_poetry_project_gets_the_workers_build(cluster, index, tmp_path, worker, backend):
    check_replay(run_with_poetry(cluster, index, tmp_path, worker, PROJECT), index, backend)


def test_a_lock_that_suits_is_left_to_its_tool_and_one_that_cannot_run_is_refused(cluster, index, tmp_path):
    uv = programs_of("uv")
    repository = locked(tmp_path / "project", index, uv / "uv", PROJECT)
    refused = cluster.daemon(worker=OLD_GPU, config=UV, path=[uv]).run(repository=repository, expect="failed")
    assert "nothing that the requirements allow runs on this worker" in refused.log
    assert torch_downloads(index) == []
    fit = cluster.daemon(worker="h100", config=UV, path=[uv]).run(repository=repository)
    assert fit.installed["torch"] == "2.8.0"
    day, verdict = said(fit).splitlines()
    assert day.startswith("agent-torch: as of ")
    assert verdict == "agent-torch: uv installed the repository's project, so nothing is rewritten"


@pytest.mark.release
def test_a_uv_project_without_a_lock_and_with_torch_in_an_extra(cluster, index):
    project = PROJECT.replace(
        '"torch==2.8.0", "trainer"]', ']\noptional-dependencies.gpu = ["torch==2.8.0", "trainer"]'
    )
    config = f'{UV}\nagent.package_manager.uv_sync_extra_args: ["--extra", "gpu"]'
    daemon = cluster.daemon(worker="cpu", config=config, path=[programs_of("uv")])
    check_replay(daemon.run(repository={"pyproject.toml": project}), index, "cpu")


@pytest.mark.release
def test_uv_tells_what_its_flags_select_and_a_library_stays_for_its_other_user(cluster, index):
    index.add("/simple/kernels-1.0-py3-none-any.whl", ["nvidia-cublas-cu12"])
    extras = 'optional-dependencies = { gpu = ["torch==2.8.0", "kernels"], old = ["torch==2.4.0"] }'
    conflicts = '[tool.uv]\nconflicts = [[{ extra = "gpu" }, { extra = "old" }]]'
    project = PROJECT.replace('"torch==2.8.0", "trainer"]', f"]\n{extras}\n{conflicts}")
    config = f'{UV}\nagent.package_manager.uv_sync_extra_args: ["--all-extras", "--no-extra", "old"]'
    daemon = cluster.daemon(worker="cpu", config=config, path=[programs_of("uv")])
    installed = daemon.run(repository={"pyproject.toml": project}).installed
    assert (installed["torch"], installed["nvidia-cublas-cu12"]) == ("2.8.0+cpu", "12.8.4.1")


@needs_poetry_2
@pytest.mark.release
def test_a_torch_that_poetry_locked_without_its_libraries_is_replaced(cluster, index, tmp_path):
    index.add(f"/simple/torch-2.0.1-{TAG}.whl", [], torch_files("2.0.1", "cu117"))
    index.add(f"/whl/cu118/torch-2.0.1+cu118-{TAG}.whl", [], torch_files("2.0.1", "cu118"))
    task = run_with_poetry(cluster, index, tmp_path, "t4", PROJECT.replace("2.8.0", "2.0.1"))
    assert "locked without the CUDA libraries" in said(task)
    assert task.installed["torch"] == "2.0.1+cu118"


@pytest.mark.release
def test_a_locked_package_that_cannot_work_is_refused_beside_a_torch_that_suits(cluster, index, tmp_path):
    index.add("/simple/flash_attn-2.8.3-py3-none-any.whl")
    uv = programs_of("uv")
    repository = locked(tmp_path / "project", index, uv / "uv", PROJECT.replace("trainer", "flash-attn"))
    # As PyPI files it. Any other wheel may be a fork that serves this GPU.
    on_pypi = f"/packages/ab/cd/{'e' * 60}/flash_attn"
    repository["uv.lock"] = repository["uv.lock"].replace("/simple/flash_attn", on_pypi)
    task = cluster.daemon(worker="t4", config=UV, path=[uv]).run(repository=repository, expect="failed")
    assert "flash-attn==2.8.3" in said(task)
    assert torch_downloads(index) == []


def test_a_project_that_pip_installs_keeps_its_index_and_its_range_of_pythons(cluster, index):
    index.add("/team/plain-0.5-py3-none-any.whl")
    team = f'[[tool.uv.index]]\nname = "team"\nurl = "{index.origin}/team"\nexplicit = true'
    project = f'{PROJECT.replace("trainer", "plain")}[tool.uv.sources]\nplain = {{ index = "team" }}\n{team}'
    daemon = cluster.daemon(worker="cpu")
    assert daemon.run(repository={"pyproject.toml": project}).installed["plain"] == "0.5"
    for_another = {"pyproject.toml": project.replace(f"=={RELEASE}.*", "<3.8")}
    assert "is for Python <3.8" in daemon.run(repository=for_another, expect="failed").log


@pytest.mark.release
def test_a_bare_pyproject_does_not_run_on_the_last_tasks_torch(cluster):
    daemon = cluster.daemon(worker="cpu")
    assert daemon.run("torch==2.4.0").installed["torch"] == "2.4.0+cpu"
    task = daemon.run(repository={"pyproject.toml": PROJECT})
    assert task.installed["torch"] == "2.8.0+cpu"
    assert "so it gets those of pyproject.toml" in said(task)

    unrelated = daemon.run(repository={"pyproject.toml": '[project]\nname = "a"\ndependencies = ["plain"]\n'})
    assert "plain" not in unrelated.installed
    assert ("torch" in unrelated.installed) == ("an earlier task's torch 2.8.0+cpu" in said(unrelated))
