import pytest

from tests.support.releases import add_package, add_torch, torch_downloads
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

NGC = "2.1.0a0+32f93b1"


def cuda_of(env):
    return (env.site / "torch" / "version.py").read_text().split()[-1]


def test_a_second_run_changes_and_downloads_nothing(env, index):
    text = "torch==2.4.0\ntorchvision\nplain\n"
    env.install(text)
    before = env.snapshot()
    assert "torch 2.4.0+cpu (installed already)" in env.install(text)
    assert env.snapshot() == before
    assert not index.downloads


def test_the_right_build_is_known_when_it_was_installed_by_name(env, index):
    env.put("torch==2.4.0+cpu", "--find-links", f"{index.url}/torch/")
    env.install("torch==2.4.0\n")
    assert not index.downloads


def test_the_right_build_still_gets_its_extras_and_dependencies(env, index):
    env.put(add_torch(index, "/whl/cpu", "2.5.0+cpu", ["numpy", 'plain; extra == "fast"']))
    env.install("torch[fast]==2.5.0\n")
    assert set(env.versions) == {"torch", "numpy", "plain"}
    assert not torch_downloads(index)


def test_another_build_is_replaced_and_takes_its_companions_with_it(env):
    env.install("torch==2.4.0\ntorchvision\nplain\n")
    env.install("torch==2.4.0\n", worker="old-gpu")
    assert env.versions == {"torch": "2.4.0+cu118", "plain": "1.0"}


def test_another_build_with_the_same_version_string_is_replaced(env, index):
    env.put(add_torch(index, "/whl/cpu", "2.5.0"))
    add_torch(index, "/whl/cu124", "2.5.0")
    env.install("torch==2.5.0\n", worker="gpu")
    assert cuda_of(env) == "'12.4'"
    env.install("torch==2.5.0\n", worker="gpu")
    assert not index.downloads


def test_the_old_builds_libraries_and_triton_go_unless_something_else_needs_them(env, index):
    for name in ("triton", "nvidia_cudnn_cu11", "nvidia_nccl_cu11"):
        add_package(index, name)
    add_package(index, "boost", "nvidia-nccl-cu11")
    add_torch(index, "/whl/cu118", "2.4.0+cu118", ["triton", "nvidia-cudnn-cu11", "nvidia-nccl-cu11"])
    add_torch(index, "/whl/rocm6.1", "2.4.0+rocm6.1", ["pytorch-triton-rocm==3.0.0"])
    index.add("/whl/pytorch_triton_rocm-3.0.0-py3-none-any.whl")

    env.install("torch==2.4.0\nboost\n", worker="old-gpu")
    env.install("torch==2.4.0\n", worker="amd")
    assert set(env.versions) == {"torch", "pytorch-triton-rocm", "boost", "nvidia-nccl-cu11"}
    env.install("torch==2.4.0\n", worker="old-gpu")
    assert set(env.versions) == {"torch", "triton", "boost", "nvidia-nccl-cu11", "nvidia-cudnn-cu11"}


def test_the_users_own_wheel_replaces_ours_and_is_then_kept(env, index):
    own = add_torch(index, "/own", "2.4.0+cpu")
    env.install("torch==2.4.0\n")
    env.install(f"torch @ {own}\n")
    assert set(torch_downloads(index)) == {"/own 2.4.0+cpu"}
    env.install(f"torch @ {own}\n")
    assert not index.downloads


@pytest.mark.parametrize(("line", "version"), [(f"torch=={NGC}", NGC), ("torch>=2.0", "2.4.0+cu118")])
def test_an_images_torch_and_companions_are_kept(env, index, line, version):
    vision = index.add("/image/torchvision-0.16.0a0-py3-none-any.whl", ["torch"])
    env.inherit(add_torch(index, "/image", version, backend="cu118"), vision)
    add_package(index, "trainer", "torch", "torchvision")
    env.install(f"{line}\ntrainer\n", worker="gpu")
    assert env.versions == {"torch": version, "torchvision": "0.16.0a0", "trainer": "1.0"}
    assert index.downloads == ["/simple/trainer-1.0-py3-none-any.whl"]


@pytest.mark.parametrize("chosen", ["2.5.0+cu124", "2.5.0"])
def test_an_images_wrong_build_is_hidden_by_the_right_one(env, index, chosen):
    env.inherit(add_torch(index, "/image", "2.5.0", backend="cpu"))
    add_torch(index, "/whl/cu124", chosen, ['plain; extra == "fast"'])
    env.install("torch[fast]==2.5.0\n", worker="gpu")
    assert env.versions == {"torch": chosen, "plain": "1.0"}
    assert cuda_of(env) == "'12.4'"
    before = env.snapshot()
    env.install("torch[fast]==2.5.0\n", worker="gpu")
    assert env.snapshot() == before


def test_an_earlier_tasks_torch_does_not_hide_the_images(env, index):
    env.inherit(add_torch(index, "/image", NGC, backend="cu122"))
    env.install("torch==2.8.0\ntorchvision\n", worker="gpu")
    assert env.versions == {"torch": "2.8.0+cu126", "torchvision": "0.23.0+cu126"}
    env.install(f"torch=={NGC}\n", worker="gpu")
    assert env.versions == {"torch": NGC}


def test_the_users_own_nightly_stays_for_as_long_as_it_meets_the_lines(uv_env, index):
    nightly = "2.5.0.dev20240701+cpu"
    uv_env.put(add_torch(index, "/gone", nightly))
    uv_env.install(f"torch=={nightly}\nplain\n")
    assert uv_env.versions["torch"] == nightly
    uv_env.install("torch>=2.4\n")
    assert uv_env.versions["torch"] == nightly
    uv_env.install("torch>=2.6\n")
    assert uv_env.versions["torch"] == "2.8.0+cpu"


def test_the_wheel_cache_serves_the_install_and_the_build_is_known_next_time(env, index, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", "1")
    index.files["/whl/torchtext-0.18.0-py3-none-any.whl"] = build_wheel("torchtext-0.18.0-py3-none-any.whl")
    add_torch(index, "/whl/cpu", "2.3.0+cpu")
    text = "torch==2.3.0\ntorchtext==0.18.0\n"
    env.install(text)
    assert index.downloads.count("/whl/cpu/torch-2.3.0+cpu-py3-none-any.whl") == 1
    before = env.snapshot()
    env.install(text)
    assert env.snapshot() == before

    env.install("torch==2.4.0\n")
    env.install(text)
    assert env.versions["torch"] == "2.3.0+cpu"
    assert not index.downloads
