"""One way to settle the stack, for every installer, whatever the environment held before."""

import itertools
import json
import random

import pytest

from tests.install.environments import with_each_installer
from tests.support.releases import add_package, add_torch, torch_downloads
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

# A project whose build needs nothing but what it names, and whose wheel lies beside it.
BACKEND = """\
import glob, shutil

def build_wheel(folder, *args, **kwargs):
    {}
    (wheel,) = glob.glob("*.whl")
    shutil.copy(wheel, folder)
    return wheel
"""


def source_project(folder, *requires, build_requires=(), check="pass"):
    folder.mkdir()
    (folder / "backend.py").write_text(BACKEND.format(check))
    backend = 'build-backend = "backend"\nbackend-path = ["."]\n'
    (folder / "pyproject.toml").write_text(
        f"[build-system]\nrequires = {json.dumps(build_requires)}\n{backend}"
    )
    (folder / "mine-1.0-py3-none-any.whl").write_bytes(build_wheel("mine-1.0-py3-none-any.whl", requires))
    return folder


@pytest.fixture(params=["new", "reused", "image"])
def start(request, env, index):
    """What the environment holds: nothing, an earlier task's stack, or an image's. Neither suits any test."""
    old = [
        add_torch(index, "/old", "2.1.0+rocm5.6"),
        f"{index.origin}/old/torchvision-0.16.0%2Brocm5.6-py3-none-any.whl",
    ]
    if request.param != "new":
        (env.put if request.param == "reused" else env.inherit)(*old)


def assert_a_second_run_changes_nothing(env, text, **keywords):
    before = env.snapshot()
    env.install(text, **keywords)
    assert env.snapshot() == before
    assert not env.index.downloads
    assert not env.leftovers


@pytest.fixture
def with_sympy(index):
    add_torch(index, "/whl/cpu", "2.8.0+cpu", ["sympy==1.13.1"])
    add_torch(index, "/whl/cpu", "2.4.0+cpu", ["sympy"])
    for version in ("1.12", "1.13.1", "1.14"):
        index.add(f"/simple/sympy-{version}-py3-none-any.whl")
    add_package(index, "trainer", "torch")


@with_each_installer
@pytest.mark.parametrize("torch", ["", "torch\n"])
def test_a_pin_of_one_of_torchs_dependencies_holds(env, with_sympy, torch):
    text = f"{torch}trainer\nsympy==1.12\n"
    env.install(text, "--strict")
    # The legacy resolver tolerates the conflict. The others take a torch that agrees.
    expected = "2.8.0+cpu" if env.is_legacy else "2.4.0+cpu"
    assert env.versions == {"sympy": "1.12", "trainer": "1.0", "torch": expected}
    assert len(set(torch_downloads(env.index))) == 1
    assert_a_second_run_changes_nothing(env, text)


@with_each_installer
def test_the_law_of_pins(env, index):
    """Every pin outside the stack is installed as pinned, whatever each part of the stack depends on."""
    names = ["one", "two", "three", "four"]
    for name, version in itertools.product(names, "123"):
        index.add(f"/simple/{name}-{version}-py3-none-any.whl")
    add_package(index, "trainer", "torchvision", "four")
    chance = random.Random(12)
    ranges = ["", ">=2", "==1", "==3", "<3"]
    for round_ in range(3):
        add_torch(index, "/whl/cpu", "2.8.0+cpu", [name + chance.choice(ranges) for name in names[:2]])
        needs = ["torch==2.8.0", *(name + chance.choice(ranges) for name in names[2:])]
        index.add("/whl/cpu/torchvision-0.23.0+cpu-py3-none-any.whl", needs)
        pins = {name: chance.choice("123") for name in chance.sample(names, 3)}
        text = "".join(f"{name}=={version}\n" for name, version in pins.items()) + "trainer\n"
        env.forget("torch", "torchvision", cache=round_)
        env.install(text, status=0 if env.is_legacy else (0, 1))
        assert env.status == 1 or env.versions.items() >= pins.items(), text


def test_a_pin_that_something_overrules_is_a_warning(env, index, monkeypatch, tmp_path):
    if env.installer != "uv":
        pytest.skip("pip has no overrides")
    (tmp_path / "overrides.txt").write_text("numpy==2.2.0\n")
    monkeypatch.setenv("UV_OVERRIDE", str(tmp_path / "overrides.txt"))
    env.install("numpy==1.26.4\n", "--json")
    (finding,) = json.loads(env.output)["findings"]
    assert finding["code"] == "pin-not-kept"
    assert "is installed as 2.2.0" in finding["message"]


@pytest.mark.parametrize("need", ["torch==2.4.0", "torch<2.5"])
def test_a_listed_range_gives_way_to_a_package(env, start, index, need):
    add_package(index, "trainer", need)
    env.install("torch\ntrainer\n", "--strict", worker="gpu")
    assert env.versions["torch"] == "2.4.0+cu118"
    assert set(torch_downloads(index)) == {"/whl/cu118 2.4.0+cu118"}
    assert_a_second_run_changes_nothing(env, "torch\ntrainer\n", worker="gpu")


@pytest.mark.parametrize("option", ["--extra-index-url {}/cu126", "--find-links {}/torch/"])
def test_a_stale_option_does_not_decide_an_unlisted_torch(env, index, option):
    add_package(index, "trainer", "torch")
    env.install(f"{option.format(index.url)}\ntrainer\n", "--strict")
    assert set(torch_downloads(index)) == {"/whl/cpu 2.8.0+cpu"}


@pytest.mark.parametrize("torch", ["torch==2.4.0\n", ""])
@pytest.mark.parametrize("need", ["triton", "triton>=2.1,<3"])
def test_a_package_that_needs_triton_gets_the_workers_own(env, index, need, torch):
    add_torch(index, "/whl/rocm6.1", "2.4.0+rocm6.1", ["pytorch-triton-rocm==3.0.0"])
    index.add("/whl/pytorch_triton_rocm-3.0.0-py3-none-any.whl", files={"triton/__init__.py": "rocm"})
    index.add("/simple/triton-2.3.1-py3-none-any.whl")
    add_package(index, "kernels", "torch", need)
    env.install(f"{torch}kernels\n", worker="amd")
    assert env.versions == {"kernels": "1.0", "torch": "2.4.0+rocm6.1", "pytorch-triton-rocm": "3.0.0"}
    assert (env.site / "triton" / "__init__.py").read_text() == "rocm"
    assert not [path for path in index.downloads if path.startswith("/simple/triton")]
    assert_a_second_run_changes_nothing(env, f"{torch}kernels\n", worker="amd")


def test_where_the_worker_has_no_triton_of_its_own_a_package_gets_pypis(env, index):
    index.add("/simple/triton-2.3.1-py3-none-any.whl")
    add_package(index, "kernels", "triton")
    env.install("kernels\n")
    assert env.versions == {"kernels": "1.0", "triton": "2.3.1"}


@pytest.mark.parametrize("on_the_index", [False, True])
def test_a_companion_that_declares_no_torch_is_the_release_that_goes_with_it(env, start, index, on_the_index):
    for version in ("0.6.0", "0.7.0", "1.0.0"):
        index.add(f"/simple/torchcodec-{version}-py3-none-any.whl")
        if on_the_index:
            index.add(f"/whl/cu126/torchcodec-{version}+cu126-py3-none-any.whl")
    add_package(index, "datasets", "torchcodec>=0.6")
    env.install("torch==2.8.0\ndatasets\n", worker="gpu")
    assert env.versions["torchcodec"] == ("0.7.0+cu126" if on_the_index else "0.7.0")
    assert not [path for path in index.downloads if "1.0.0" in path]
    assert_a_second_run_changes_nothing(env, "torch==2.8.0\ndatasets\n", worker="gpu")


@pytest.mark.parametrize("text", ["torch[fast]==2.8.0\n", "torch[fast]\nnumpy\n", "trainer\n"])
def test_the_extras_of_an_images_torch_are_installed(env, index, text):
    env.inherit(add_torch(index, "/image", "2.8.0+cpu", ["absent", 'plain; extra == "fast"']))
    add_package(index, "trainer", "torch[fast]")
    env.install(text)
    assert env.versions.items() >= {"torch": "2.8.0+cpu", "plain": "1.0"}.items()
    assert not torch_downloads(index)


def test_an_images_torch_gives_way_to_a_package_that_needs_another(env, index):
    env.inherit(add_torch(index, "/image", "2.8.0+cpu"))
    add_package(index, "trainer", "torch<2.5")
    env.install("torch\ntrainer\n")
    assert env.versions["torch"] == "2.4.0+cpu"


def test_an_images_snapshot_meets_a_need_for_its_release(env, index):
    env.inherit(add_torch(index, "/image", "2.1.0a0+32f93b1", backend="cu122"))
    add_package(index, "trainer", "torch>=2.1", "triton")
    index.add("/simple/triton-2.3.1-py3-none-any.whl")
    env.install("torch==2.1.0a0+32f93b1\ntrainer\n", worker="gpu")
    assert env.versions["torch"] == "2.1.0a0+32f93b1"
    assert not torch_downloads(index)


def test_a_release_that_only_pypi_has_is_taken_for_a_package_that_needs_it(env, index):
    if env.site.parent.name in ("python3.8", "python3.9", "python3.10"):
        pytest.skip("torch 2.16 is not made for this Python")
    add_package(index, "trainer", "torch>=2.16")
    assert "using PyPI's own build" in env.install("trainer\n")
    assert env.versions["torch"] == "2.16.0"


def test_a_folder_without_a_name_settles_torch(env, index, tmp_path):
    project = source_project(tmp_path / "project", "torch<2.5")
    env.install(f"{project}\n")
    assert env.versions == {"mine": "1.0", "torch": "2.4.0+cpu"}
    env.install(f"{project}\n", worker="old-gpu")
    assert env.versions["torch"] == "2.4.0+cu118"


def test_a_change_in_what_a_folder_needs_is_seen_though_its_build_files_are_the_same(env, tmp_path):
    project = source_project(tmp_path / "project")
    env.install(f"{project}\n")
    (project / "mine-1.0-py3-none-any.whl").write_bytes(build_wheel("mine-1.0-py3-none-any.whl", ["plain"]))
    env.install(f"{project}\n")
    assert env.versions == {"mine": "1.0", "plain": "1.0"}


def test_an_isolated_build_gets_a_real_torch_and_no_stand_in(env, tmp_path):
    project = source_project(
        tmp_path / "project", "torch", build_requires=["torch==2.8.0"], check="import torch"
    )
    env.install(f"{project}\n")
    assert env.versions == {"mine": "1.0", "torch": "2.8.0+cpu"}


@with_each_installer
def test_what_an_old_egg_needs_counts(env, index):
    if env.installer == "uv":
        pytest.skip("uv makes no eggs, and does not read what they need")
    egg = env.site / "old-1.0.egg-info"
    egg.mkdir()
    (egg / "PKG-INFO").write_text("Metadata-Version: 1.1\nName: old\nVersion: 1.0\n")
    (egg / "requires.txt").write_text("torch<2.5\n\n[more]\ntorch<1\n")
    index.add("/simple/old-1.0-py3-none-any.whl", ["torch<2.5"])
    env.install("old\n")
    assert env.versions["torch"] == "2.4.0+cpu"
