"""The parts of a source build that need no installer."""

import os

import attrs
import pytest
from packaging.version import Version

from agent_torch.facts.source_builds import Recipe, project_in_repository, recipes
from agent_torch.install import toolchain
from agent_torch.install.toolchain import CompilerError, Toolchain, jobs_for
from agent_torch.model.requires import read_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plugin.install_record import portable
from agent_torch.record.formats import read_document
from tests.support import sources


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def chain(backend, *devices, **environ):
    backend = backend_named(backend)
    worker = Worker(os="linux", arch="x86_64", python="3.11", accelerator=backend.kind, devices=devices)
    return Toolchain(backend, worker, {"PATH": "", **environ})


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_can_be_read_and_filled_in(name):
    recipe = recipes()[name]
    assert len(read_dependencies(recipe.tools)) == len(recipe.tools)
    assert all(project_in_repository(f"git+https://{address}") == name for address in recipe.repositories)
    for each in (chain("cpu"), chain("cu126", "8.6"), chain("rocm6.4", "gfx942")):
        assert "{" not in "".join(each.variables(recipe, 2).values())


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("git+https://me:pw@github.com/facebookresearch/detectron2.git@v0.6#egg=x", "detectron2"),
        ("git+ssh://git@github.com/NVIDIA/apex", "apex"),
        ("https://github.com/facebookresearch/pytorch3d/archive/stable.zip", "pytorch3d"),
        ("git+https://github.com/Dao-AILab/flash-attention#subdirectory=hopper", None),
        ("git+https://github.com/NVIDIA/apex-tools", None),
    ],
)
def test_a_known_repository_tells_its_package(url, name):
    assert project_in_repository(url) == name


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "9000000000"}, 2),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/b/memory.max": "max",
                "sys/fs/cgroup/a/memory.max": "1",
            },
            1,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/job",
                "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "13000000000",
            },
            3,
        ),
        ({"proc/meminfo": "MemAvailable: 900000000 kB"}, 16),
    ],
)
def test_the_jobs_fit_the_memory_and_the_processors(tmp_path, monkeypatch, files, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    assert jobs_for(4, write(tmp_path, {"proc/meminfo": "MemAvailable: 32000000 kB", **files})) == jobs


def test_the_targets_are_the_workers_as_far_as_the_toolkit_knows_them():
    flash = recipes()["flash-attn"]
    assert chain("cu126", "9.0", "8.6", "8.6").variables(flash)["FLASH_ATTN_CUDA_ARCHS"] == "80;90"
    assert chain("cu117", "8.9").targets == ["8.0"]
    assert chain("rocm6.4", "gfx942", "gfx90a").variables(flash)["GPU_ARCHS"] == "gfx90a;gfx942"
    assert chain("cu126").variables(Recipe()) == {}


def test_the_users_variables_win_and_the_jobs_bear_on_no_key():
    mine = chain("cu126", "8.6", MAX_JOBS="7", TORCH_CUDA_ARCH_LIST="9.0+PTX", NATTEN_VERBOSE="1", OTHER="x")
    result = {"TORCH_CUDA_ARCH_LIST": "9.0+PTX", "NATTEN_CUDA_ARCH": "9.0", "NATTEN_VERBOSE": "1"}
    assert mine.variables(recipes()["natten"]) == result
    assert mine.variables(recipes()["natten"], 2) == {**result, "MAX_JOBS": "7", "NATTEN_N_WORKERS": "7"}


def test_the_toolkit_that_fits_is_found_beside_the_default(tmp_path, monkeypatch):
    default = sources.cuda(tmp_path / "cuda", "13.0")
    vendor = attrs.evolve(toolchain.VENDORS["cuda"], folder=str(default))
    monkeypatch.setitem(toolchain.VENDORS, "cuda", vendor)
    fitting = sources.cuda(tmp_path / "cuda-12.4", "12.4")
    assert chain("cu126", "8.0").gpu_compiler("ext", Recipe()) == {"CUDA_HOME": str(fitting)}
    with pytest.raises(CompilerError, match=r"CUDA 12\.6, but .* is from CUDA 13\.0; .* is from CUDA 12\.4"):
        chain("cu126", "8.0").gpu_compiler("apex", recipes()["apex"])
    with pytest.raises(CompilerError, match=r"knows no compute capability 12\.0"):
        chain("cu128", "12.0").gpu_compiler("ext", Recipe())


def test_hipcc_and_the_cpp_compiler_are_checked_too(tmp_path):
    home = str(sources.toolkit(tmp_path, "hipcc", "HIP version: 6.2.41133-dd7f95766"))
    assert chain("rocm6.4", ROCM_PATH=home).gpu_compiler("ext", Recipe()) == {"ROCM_HOME": home}
    with pytest.raises(CompilerError, match=r"is from ROCm 6\.2"):
        chain("rocm7.0", ROCM_PATH=home).gpu_compiler("ext", Recipe())
    with pytest.raises(CompilerError, match=r"no C\+\+ compiler \(clang\+\+\)"):
        chain("cpu", CXX="clang++ -O2").check_cxx("ext")


def test_the_record_has_a_known_packages_release_or_archive(monkeypatch):
    monkeypatch.setattr("agent_torch.plugin.install_record.in_stack", lambda name: name in recipes())
    archive = "https://files.test/detectron2/main.zip"
    installed = {
        "detectron2": Installed(name="detectron2", version=Version("0.6"), url=archive),
        "torch-scatter": Installed(name="torch-scatter", version=Version("2.1.2+pt28cu128")),
    }
    freeze = [f"detectron2 @ {archive}", "torch_scatter==2.1.2+pt28cu128"]
    asked = read_document(f"{archive}\ntorch-scatter").flattened()
    assert portable(freeze, asked, installed, Settings()) == [freeze[0], "torch-scatter==2.1.2"]
