"""A fleet behind a firewall, with real parts: nginx serves the mirror, and daemons replay one experiment."""

import json
import sys

import attrs
import pytest

from agent_torch.cli.main import main
from agent_torch.worker.description import load_worker
from tests.support.agent import Cluster
from tests.support.index import Index
from tests.support.nginx import nginx
from tests.support.releases import publish_fleet_releases

EXPERIMENT = "torch==2.9.1+cu130\ntorchvision==0.24.1+cu130\nnvidia-cublas==13.0.0.19\nfilelock==3.0\n"
QUEUES = {"default": "cpu", "gpu": "l4", "amd": "mi300x"}


@pytest.mark.slow
def test_three_daemons_replay_from_a_mirror_what_matrix_predicted(index, tmp_path, monkeypatch, capsys):
    """``index`` stands in for the operator's PyPI mirror, and has no torch."""
    monkeypatch.chdir(tmp_path)
    python = "{}.{}".format(*sys.version_info)
    workers = {
        queue: attrs.evolve(load_worker(name), python=python).to_json() for queue, name in QUEUES.items()
    }
    (tmp_path / "fleet.conf").write_text(json.dumps({"queues": workers}))
    (tmp_path / "requirements.txt").write_text(EXPERIMENT)
    index.add("/simple/filelock-3.0-py3-none-any.whl")

    with Index() as origin:
        publish_fleet_releases(origin, "py3-none-any")
        monkeypatch.setenv("AGENT_TORCH_STORAGE_URL", origin.storage_url)
        common = ["requirements.txt", "--fleet", "fleet.conf", "--index-url", origin.url]
        assert main(["matrix", *common, "--json"]) == 0
        predicted = json.loads(capsys.readouterr().out)["workers"]
        assert main(["mirror", *common, "--dest", "www/pytorch"]) == 0
    assert [row["backend"] for row in predicted.values()] == ["cpu", "cu128", "rocm6.4"]

    with nginx(tmp_path / "www") as server, Cluster(index, tmp_path / "cluster") as cluster:
        hosts = {"index_url": f"{server}/pytorch/whl", "storage_url": f"{server}/pytorch/storage"}
        # Under strict, any warning fails the task. One of the three downloads through the wheel cache.
        daemons = {
            queue: cluster.daemon(
                queue,
                worker=worker,
                settings={**hosts, "strict": True, "wheel_cache_gb": int(queue == "amd")},
            )
            for queue, worker in workers.items()
        }
        tasks = {queue: daemon.submit(EXPERIMENT, "import torchvision") for queue, daemon in daemons.items()}
        for queue, task in tasks.items():
            installed = daemons[queue].wait(task).installed
            expected = {package["name"]: package["version"] for package in predicted[queue]["packages"]}
            assert {name: version for name, version in installed.items() if "torch" in name} == expected
            assert "nvidia-cublas" not in installed
        assert cluster.server.refused == []
    assert len(list(daemons["amd"].home.glob(".cache/agent-torch/wheels-1/*/*/*.whl"))) == 4
