"""A real daemon builds from source what needs torch to build, and keeps the wheel for the next task."""

import pytest

from tests.plugin.conftest import NEW_GPU, first_in_ci, said
from tests.support import real_torch, tools
from tests.support.builds import publish_extension
from tests.support.sources import Project, sdist

pytestmark = pytest.mark.slow

UV = "agent.package_manager { type: uv, uv_replace_pip: true }"
SETUP = """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="answer",
    version="1.0",
    ext_modules=[CppExtension("answer", ["answer.cpp"], extra_compile_args=["-O0", "-g0"])],
    cmdclass={"build_ext": BuildExtension},
)
"""
# It calls into libc10, and its headers are few enough to compile in seconds.
CPP = """\
#include <Python.h>
#include <c10/core/DeviceType.h>
#include <torch/version.h>

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "answer"};

PyMODINIT_FUNC PyInit_answer() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "torch", TORCH_VERSION);
  PyModule_AddStringConstant(module, "device", c10::DeviceTypeName(c10::DeviceType::CPU, true).c_str());
  return module;
}
"""


@pytest.mark.release
def test_a_cpp_extension_is_compiled_against_the_real_torch_once(cluster, index, tmp_path):
    files = {
        "setup.py": SETUP,
        "answer.cpp": CPP,
        "PKG-INFO": "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n",
    }
    index.files["/simple/answer-1.0.tar.gz"] = sdist("answer-1.0", files)
    for wheel in tools.downloaded_wheels("setuptools", "ninja").glob("*.whl"):
        index.files[f"/simple/{wheel.name}"] = wheel.read_bytes()
    options = {
        "worker": "cpu",
        "python_binary": real_torch.torch_python(),
        "config": "agent.package_manager.system_site_packages: true",
        "settings": {"cache_dir": tmp_path / "cache"},
    }
    text = f"torch=={real_torch.TORCH}\nanswer==1.0\n"
    program = f"import torch, answer\nassert (answer.torch, answer.device) == ({real_torch.TORCH!r}, 'cpu')"

    first = cluster.daemon(**options).run(text, program)
    assert f"building answer for torch {real_torch.TORCH} (cpu)" in said(first)

    # Another daemon has neither the first one's venv nor its venv cache.
    second = cluster.daemon(**options, environ={"MAX_JOBS": "1"}).run(text, program)
    assert "reusing answer 1.0, which was built for" in said(second)
    assert "building answer" not in said(second)
    assert "answer==1.0" in first.record
    assert "answer==1.0" in second.record


@pytest.mark.parametrize("config", first_in_ci("", UV), ids=["pip", "uv"])
def test_checkouts_a_folder_and_an_sdist_are_built_and_recorded_as_asked(
    cluster, index, tmp_path, git, config
):
    checkout, folder, release = (Project(tmp_path, name) for name in ("checkout", "folder", "release"))
    other = Project(tmp_path, "other", setup="")
    release.publish(index)
    server = git.url
    commit, _ = checkout.commit(), other.commit()
    repository = {f"csrc/{name}": text for name, text in folder.files.items()}
    text = f"torch==2.4.0\ncheckout @ {server}/{checkout.stem}@main\n{server}/{other.stem}\n./csrc\nrelease\n"
    daemon = cluster.daemon(worker=NEW_GPU, config=f"{git.config}\n{config}", environ=git.environ)

    task = daemon.run(text, repository=repository)
    assert [each.torches for each in (checkout, folder, release)] == [["2.4.0+cu124"]] * 3
    assert len(other.builds) == 1
    recorded = {f"checkout @ {server}/{checkout.stem}@{commit}", "./csrc", "release==1.0", "torch==2.4.0"}
    assert recorded < set(task.record)
    assert "hunter2" not in "".join([task.log, *task.record])

    again = daemon.run(text, repository=repository)
    assert recorded < set(again.record)
    # A folder may have changed in ways that nobody can tell.
    assert [len(each.builds) for each in (checkout, folder, release)] == [1, 2, 1]


@pytest.mark.release
def test_a_checkout_that_needs_torch_to_build_gets_one_that_suits_it(cluster, tmp_path, git):
    checkout = Project(tmp_path, tools=["torch"], requires=["torch<2.5"])
    checkout.commit()
    daemon = cluster.daemon(worker="cpu", config=git.config, environ=git.environ)
    task = daemon.run(f"{git.url}/{checkout.stem}\n")
    assert (task.installed["torch"], checkout.torches[-1]) == ("2.4.0+cpu", "2.4.0+cpu")
    assert "Adding venv into cache" not in task.log


@pytest.mark.release
def test_a_publishers_wheel_follows_the_worker_and_is_recorded_without_its_suffix(cluster, index):
    for backend in ("cpu", "cu124"):
        page = f"/ext/data.pyg.org/whl/torch-2.4.0+{backend}"
        publish_extension(index, f"{page}.html", f"{page}/torch_scatter-2.1.2+pt24{backend}-py3-none-any.whl")
    daemon = cluster.daemon(worker="cpu")
    page = "-f https://data.pyg.org/whl/torch-2.4.0+cu124.html"

    task = daemon.run(f"{page}\ntorch==2.4.0+cu124\ntorch_scatter==2.1.2+pt24cu124\n")
    installed = {name.replace("_", "-"): version for name, version in task.installed.items()}
    assert (installed["torch"], installed["torch-scatter"]) == ("2.4.0+cpu", "2.1.2+pt24cpu")
    assert [line.replace("_", "-") for line in task.record if "scatter" in line] == ["torch-scatter==2.1.2"]
