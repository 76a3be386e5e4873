"""An installed torch, PyPI's own builds, the table beside a page, and the agent's own settings."""

import pytest
from packaging.version import Version

from agent_torch import NoBuildError
from agent_torch.compat.hardware import why_unfit
from agent_torch.index.catalog import Catalog
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import Installed
from agent_torch.plan import pipeline
from agent_torch.record.formats import read_document
from tests.choice.test_scenarios import described, worker_of

A100 = worker_of("cuda driver=550.90.07 devices=8.0")
ORIN = worker_of("cuda arch=aarch64 driver=540.4.0 devices=8.7 python=3.10")
NGC = "2.1.0a0+32f93b1"


@pytest.fixture
def candidates(tmp_path):
    def rewrite(text, worker=A100, installed=(), from_pypi=False, **settings):
        keep = {
            name: Installed(
                name=name, version=Version(version), backend=backend_named(backend), inherited=True
            )
            for name, version, backend in map(str.split, installed)
        }
        settings = Settings(**{"offline": True, "cache_dir": str(tmp_path), **settings})
        plan = pipeline.plan_for(
            read_document(text), worker, settings, Catalog(settings), keep=keep, from_pypi=from_pypi
        )
        return [described(candidate) for candidate in plan.choice.candidates]

    return rewrite


@pytest.mark.parametrize("line", [f"torch=={NGC}", "torch==2.1.0", "torch>=2.1", "torch"])
def test_a_containers_torch_is_kept_with_its_companions(candidates, line):
    installed = [f"torch {NGC} cu122", "torchvision 0.16.0a0 -"]
    assert candidates(f"{line}\ntorchvision\n", installed=installed) == [
        "torch 2.1.0a0 installed",
        "torchvision 0.16.0a0 installed",
    ]


def test_a_jetson_build_is_trusted_with_its_own_chip(candidates):
    assert candidates("torch==2.8.0", ORIN, ["torch 2.8.0 cu126"]) == ["torch 2.8.0 installed"]


@pytest.mark.parametrize(
    "present", ["torch 2.4.0+cpu cpu", "torch 2.4.0+rocm6.1 rocm6.1", "torch 2.5.1+cu124 cu124"]
)
def test_a_build_for_other_hardware_or_of_another_version_is_not_kept(candidates, present):
    assert candidates("torch==2.4.0", installed=[present]) == ["torch 2.4.0 cu124"]


def test_an_installed_build_that_the_driver_cannot_run_is_not_kept(candidates):
    assert candidates("torch==2.9.1", installed=["torch 2.9.1+cu130 cu130"]) == ["torch 2.9.1 cu126"]


def test_a_missing_companion_is_matched_to_an_official_installed_build(candidates):
    assert candidates("torch\ntorchvision", installed=["torch 2.4.0+cu118 cu118"]) == [
        "torch 2.4.0 installed",
        "torchvision 0.19.0 cu118",
    ]


def test_a_vendors_build_gives_way_when_a_companion_is_missing(candidates):
    assert candidates("torch<2.2\ntorchaudio", installed=[f"torch {NGC} cu122"]) == [
        "torch 2.1.2 cu121",
        "torchaudio 2.1.2 cu121",
    ]


def test_from_pypi_takes_the_newest_own_build_that_runs(candidates):
    assert candidates("torch\ntorchvision", from_pypi=True) == [
        "torch 2.10.0 pypi",
        "torchvision 0.25.0 pypi",
    ]


def test_from_pypi_refuses_a_build_that_would_not_use_the_gpu(candidates):
    with pytest.raises(NoBuildError):
        candidates("torch==2.8.0", worker_of("rocm devices=gfx942"), from_pypi=True)


def test_the_agents_cuda_version_is_a_ceiling(candidates):
    assert candidates("torch==2.5.1+cu124", cuda_ceiling=(12, 1)) == ["torch 2.5.1 cu121"]


def test_a_table_row_that_the_page_lacks_counts_once_a_head_request_finds_it(candidates, index):
    index.add("/whl/cu124/torch-2.4.0+cu124-cp311-cp311-linux_x86_64.whl")
    unlisted = "/whl/cu121/torch-2.5.1%2Bcu121-cp311-cp311-linux_x86_64.whl"
    index.intercept = lambda handler: handler.path == unlisted and handler.reply(200)
    assert candidates("torch==2.5.1", offline=False, index_url=(index.url,)) == ["torch 2.5.1 cu121"]
    assert ("HEAD", unlisted) in index.requests


def test_objection_judges_pypis_build_when_no_back_end_is_named():
    assert "driver 580" in why_unfit(Version("2.12.0"), None, A100)
    assert why_unfit(Version("2.8.0"), None, A100) is None
    assert why_unfit(Version("2.12.0"), None, worker_of("cpu")) is None


def test_a_refusal_from_a_mirror_with_only_back_end_pages_blames_no_outage(candidates, index):
    index.add("/whl/cu118/torch-2.7.1+cu118-cp311-cp311-manylinux_2_28_x86_64.whl")
    index.intercept = lambda handler: handler.path == "/whl/torch/" and handler.reply(404)
    with pytest.raises(NoBuildError) as refusal:
        candidates(
            "torch==2.11.0",
            worker_of("cuda driver=470.57 devices=8.0"),
            offline=False,
            index_url=(index.url,),
        )
    assert "torch==2.7.1" in str(refusal.value)
    assert "cannot read" not in str(refusal.value)


def test_an_installed_build_gives_way_to_a_forced_back_end(candidates):
    installed = ["torch 2.4.0+cu124 cu124"]
    assert candidates("torch==2.4.0", installed=installed, backend=backend_named("cu118")) == [
        "torch 2.4.0 cu118"
    ]


def test_an_installed_torch_xla_of_the_same_series_stays(candidates):
    installed = ["torch 2.8.0+cpu cpu", "torch-xla 2.8.0 -"]
    assert candidates("torch\ntorch_xla", worker_of("cpu"), installed) == [
        "torch 2.8.0 installed",
        "torch-xla 2.8.0 installed",
    ]
