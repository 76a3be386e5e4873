"""The XLA runtime, with tiny wheels and described hardware. test_real_xla.py has the real ones."""

import json

import pytest

from tests.install.environments import installers
from tests.support.releases import add_package, add_torch
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

NIGHTLY = "/storage/pytorch-xla-releases/wheels/tpuvm/torch_xla-nightly+20240501-py3-none-any.whl"
# torch_xla 2.8 has no wheel for the old pip's Python.
each_installer = pytest.mark.parametrize("env", installers(but="pip-20.1.1"), indirect=True)


@pytest.fixture
def xla_env(uv_env, index, monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    for name in (
        "torch_xla-2.8.0",
        "torch_xla-2.8.1",
        "libtpu-0.0.17",
        "libtpu-0.0.23",
        "libtpu_nightly-0.1",
    ):
        index.add(f"/simple/{name}-py3-none-any.whl")
    return uv_env


@pytest.fixture
def with_torch(xla_env, index):
    xla_env.put(f"{index.url}/cpu/torch-2.8.0%2Bcpu-py3-none-any.whl")
    return xla_env


def test_a_tpu_worker_gets_the_runtime_and_is_told_its_variables(xla_env):
    log = xla_env.install("torch==2.8.0\n", "--json", worker="tpu")
    assert xla_env.versions == {"torch": "2.8.0+cpu", "torch-xla": "2.8.1", "libtpu": "0.0.17"}
    assert "export PJRT_DEVICE=TPU" in log
    assert json.loads(xla_env.output)["variables"] == {"PJRT_DEVICE": "TPU"}


def test_an_unlisted_torch_gets_it_too_and_a_list_without_torch_does_not(xla_env, index):
    xla_env.install("plain\n", worker="tpu")
    assert set(xla_env.versions) == {"plain"}
    add_package(index, "trainer", "torch")
    xla_env.install("trainer\n", worker="tpu")
    assert xla_env.versions.items() >= {"torch-xla": "2.8.1", "libtpu": "0.0.17"}.items()
    before = xla_env.snapshot()
    xla_env.install("trainer\n", worker="tpu")
    assert xla_env.snapshot() == before


@pytest.mark.parametrize("way", ["installed", "pulled in", "pulled in beside torch"])
def test_the_libtpu_of_jax_is_left_alone(xla_env, index, way):
    add_package(index, "jax", "libtpu==0.0.23")
    add_package(index, "trainer", "torch", "jax")
    if way == "installed":
        xla_env.put("jax", "libtpu==0.0.23")
    text = {"installed": "torch==2.8.0\n", "pulled in": "trainer\n"}.get(way, "torch==2.8.0\ntrainer\n")
    log = xla_env.install(text, worker="tpu")
    assert xla_env.versions["libtpu"] == "0.0.23"
    assert "torch-xla" not in xla_env.versions
    assert "PJRT_DEVICE" not in log


def test_xla_install_adds_the_runtime_to_the_torch_that_is_there_and_then_changes_nothing(with_torch, index):
    with_torch.command("xla", "install", worker="tpu")
    assert with_torch.versions == {"torch": "2.8.0+cpu", "torch-xla": "2.8.1", "libtpu": "0.0.17"}
    assert not [path for _, path in index.requests if path.startswith("/whl")]
    before = with_torch.snapshot()
    with_torch.command("xla", "install", worker="tpu")
    assert with_torch.snapshot() == before


def test_xla_install_completes_a_runtime_and_removes_stale_libtpus(with_torch):
    with_torch.put("torch_xla==2.8.0", "libtpu==0.0.23", "libtpu-nightly")
    with_torch.command("xla", "install", worker="tpu")
    assert with_torch.versions == {"torch": "2.8.0+cpu", "torch-xla": "2.8.0", "libtpu": "0.0.17"}


def test_xla_install_replaces_a_runtime_for_another_torch(with_torch, index):
    with_torch.put(index.add("/simple/torch_xla-2.9.0-py3-none-any.whl"))
    with_torch.command("xla", "install")
    assert with_torch.versions == {"torch": "2.8.0+cpu", "torch-xla": "2.8.1"}


def test_xla_install_never_replaces_torch(xla_env, index):
    xla_env.put(add_torch(index, "/whl/cpu", "2.12.0+cpu"))
    log = xla_env.command("xla", "install", status=1)
    assert "no XLA runtime goes with the installed torch 2.12.0+cpu here\n  " in log
    assert "--nearest" not in log
    assert xla_env.versions == {"torch": "2.12.0+cpu"}


def test_xla_install_does_not_take_the_libtpu_of_jax(with_torch, index):
    add_package(index, "jax")
    with_torch.put("jax", "libtpu==0.0.23")
    assert "jax is installed" in with_torch.command("xla", "install", worker="tpu", status=1)
    assert with_torch.versions["libtpu"] == "0.0.23"


def test_xla_install_needs_a_torch(xla_env):
    assert "torch is not installed" in xla_env.command("xla", "install", status=1)


def test_a_nightly_whose_name_installers_refuse_is_installed_under_its_real_version(env, index):
    add_package(index, "setuptools")
    index.files[NIGHTLY] = build_wheel("torch_xla-2.4.0+git1a2b3c4-py3-none-any.whl")
    text = f"torch==2.4.0\n{index.origin}{NIGHTLY}\n"
    env.install(text)
    assert env.versions["torch-xla"] == "2.4.0+git1a2b3c4"
    before = env.snapshot()
    env.install(text)
    assert env.snapshot() == before
    assert not env.leftovers


def test_a_nightly_with_no_version_at_all_or_a_wrong_hash_is_refused(uv_env, index):
    index.files[NIGHTLY] = build_wheel(
        "torch_xla-0-py3-none-any.whl", files={"torch_xla-0.dist-info/METADATA": "Version: nightly\n"}
    )
    line = f"torch_xla @ {index.origin}{NIGHTLY}"
    assert "neither its name nor its metadata" in uv_env.install(f"{line}\n", status=3)
    assert "sha256 differs" in uv_env.install(f"{line}#sha256={'0' * 64}\n", status=3)


@pytest.mark.parametrize(("text", "status"), [("torch==2.8.0\n", 0), ("torch==2.8.0\ntorch_xla\n", 1)])
def test_a_failed_check_stops_only_a_list_that_asked_for_the_runtime(xla_env, monkeypatch, text, status):
    monkeypatch.setenv("TPU_LIBRARY_PATH", "/no/such/libtpu.so")
    assert "TPU_LIBRARY_PATH" in xla_env.install(text, worker="tpu", status=status)


@pytest.mark.parametrize("text", ["torch==2.8.0\n", "trainer\n"])
@each_installer
def test_a_runtime_that_the_index_lacks_is_a_refusal_even_if_nobody_asked(env, index, text):
    add_package(index, "trainer", "torch")
    index.add("/simple/torch_xla-2.8.1-py3-none-any.whl")
    log = env.install(text, worker="tpu", status=1)
    assert "libtpu==0.0.17" in log and "xla: off" in log
    assert (env.versions, env.leftovers) == ({}, [])


@pytest.mark.parametrize("env", ["uv", "local-pip"], indirect=True)
def test_an_outage_of_googles_page_fails_the_install(env, index):
    add_package(index, "setuptools")
    index.add("/simple/torch_xla-2.4.0-py3-none-any.whl")
    assert "libtpu-releases" in env.install("torch==2.4.0\n", worker="tpu", status=3)
    assert env.versions == {}


@pytest.mark.parametrize("text", ["torch_xla", "on_xla"])
def test_a_runtime_that_was_asked_for_must_be_installed(xla_env, index, text):
    add_package(index, "on_xla", "torch_xla")
    del index.files["/simple/libtpu-0.0.17-py3-none-any.whl"]
    assert "libtpu" in xla_env.install(f"torch==2.8.0\n{text}\n", worker="tpu", status=1)


@pytest.mark.parametrize("line", ["numpy==1.26.4", "old"])
@each_installer
def test_an_unasked_runtime_displaces_nothing_that_the_list_needs(env, index, line):
    add_package(index, "old", "numpy<2")
    index.add("/simple/torch_xla-2.8.1-py3-none-any.whl", ["numpy>=2"])
    index.add("/simple/libtpu-0.0.17-py3-none-any.whl")
    env.install(f"torch==2.8.0\n{line}\n", worker="tpu")
    assert env.versions["numpy"] == "1.26.4"


@each_installer
def test_a_package_that_pulls_in_torch_xla_gets_the_one_for_its_torch(env, index):
    add_package(index, "on_xla", "torch_xla")
    for name in ("torch_xla-2.8.1", "torch_xla-2.9.0", "libtpu-0.0.17"):
        index.add(f"/simple/{name}-py3-none-any.whl")
    env.install("torch==2.8.0\non_xla\n", worker="tpu")
    assert env.versions.items() >= {"torch-xla": "2.8.1", "libtpu": "0.0.17"}.items()
    assert not any("2.9.0" in path for path in index.downloads)
