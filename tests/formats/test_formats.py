"""Data that a release stored opens in every later one. Each folder is kept as it was written."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import agent_torch
from agent_torch.cli.main import main
from agent_torch.downloads.store import Store
from agent_torch.model.settings import Settings

NIGHTLY = "torch==2.9.0.dev20250801"


@pytest.fixture(params=["1"])
def stored(request, tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored"))


def torch_of(plan):
    return plan.to_json()["packages"][0]


def test_a_worker_file_and_a_table(stored):
    plan = agent_torch.resolve(
        "torch", worker=stored / "worker.json", table=stored / "wheels.txt", offline=True
    )
    assert (plan.worker.driver_cuda, plan.worker.devices) == ("12.4", ("8.0",))
    assert torch_of(plan)["version"] == "2.5.1+cu124"
    assert torch_of(plan)["sha256"].startswith("e6652cdc")


def test_a_fleet_file_and_a_mirror(stored, capsys):
    (stored / "in.txt").write_text("torch\n")
    arguments = [stored / "in.txt", "--fleet", stored / "fleet.conf", "--index-url", stored / "mirror/whl"]
    assert main(["matrix", *map(str, arguments), "--strict", "--json"]) == 0
    matrix = json.loads(capsys.readouterr().out)
    assert {name: row["backend"] for name, row in matrix["workers"].items()} == {
        "train": "cu124",
        "build": "cpu",
    }


def test_a_mirror_is_added_to_and_loses_nothing(stored, index):
    index.add("/whl/cpu/torch-2.6.0+cpu-cp311-cp311-linux_x86_64.whl")
    (stored / "in.txt").write_text("torch==2.6.0\n")
    (stored / "cpu.conf").write_text("workers: [cpu]\n")
    arguments = [stored / "in.txt", "--fleet", stored / "cpu.conf", "--dest", stored / "mirror"]
    assert main(["mirror", *map(str, arguments), "--index-url", index.url]) == 0
    assert (stored / "mirror/whl/torch/index.html").read_text().count("<a ") == 3


def test_the_page_cache_and_the_wheel_cache(stored):
    index_url, cache_dir = (stored / "index_url.txt").read_text().strip(), str(stored / "cache")
    plan = agent_torch.resolve("torch", worker="cpu", index_url=index_url, cache_dir=cache_dir, offline=True)
    assert torch_of(plan)["version"] == "9.0.0+cpu"

    wheel = plan.choice.torch.wheel
    gone = attrs.evolve(wheel, url=(stored / "gone" / wheel.filename).as_uri())
    assert Store(Settings(cache_dir=cache_dir), print).fetch([gone])[gone].path.is_file()


@pytest.mark.parametrize("stored", ["nightly-xla-1"], indirect=True)
def test_a_mirrors_nightlies_and_xla_wheels(stored):
    mirror = {"index_url": stored / "mirror/whl", "storage_url": stored / "mirror/storage", "strict": True}
    xla = agent_torch.resolve("torch==2.5.1\ntorch_xla==2.5.1", worker="a100", **mirror).to_json()
    nightly = agent_torch.resolve(NIGHTLY, worker="cpu", **mirror).to_json()
    urls = [package["url"] for package in (*xla["packages"], *nightly["packages"])]
    assert len(urls) == 4 and all(url.startswith(stored.as_uri()) for url in urls)


@pytest.mark.parametrize("stored", ["nightly-xla-1"], indirect=True)
def test_the_receipt_of_a_cached_wheel_without_a_hash(stored):
    index_url, cache_dir = (stored / "index_url.txt").read_text().strip(), str(stored / "cache")
    plan = agent_torch.resolve(NIGHTLY, worker="cpu", index_url=index_url, cache_dir=cache_dir, offline=True)
    wheel = plan.choice.torch.wheel
    assert wheel.sha256 is None
    assert Store(Settings(cache_dir=cache_dir, offline=True), print).fetch([wheel])[wheel].path.is_file()


def test_a_program_written_against_1_0_still_runs(tmp_path):
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    program = Path(__file__).with_name("program_1_0.py")
    done = subprocess.run(
        [sys.executable, program], cwd=tmp_path, env=environ, capture_output=True, text=True
    )
    assert done.stdout == f"{agent_torch.__version__} keeps the promises of 1.0\n", done.stderr


def test_a_tables_facts():
    options = {"table": Path(__file__).with_name("table-facts-1") / "wheels.txt", "offline": True}
    assert agent_torch.resolve("torch==2.40.0", worker="h100", **options).warnings == ()
    with pytest.raises(agent_torch.NoBuildError, match="no kernels for compute capability 12"):
        agent_torch.resolve("torch==2.40.0", worker="rtx5090", **options)
