"""In a container, the cache lies where the agent has mounted a folder of the host's."""

import os
from types import SimpleNamespace

import pytest

from agent_torch.plugin.task import begin


def cache_dir_with(download_cache):
    config = {"agent.pip_download_cache.path": download_cache}
    agent = SimpleNamespace(_session=SimpleNamespace(config=config), _get_task_os_env=lambda *_: {})
    return begin(agent, SimpleNamespace(id="task")).settings.cache_dir


@pytest.mark.skipif(not os.path.ismount("/dev"), reason="needs a mount")
def test_only_a_mount_moves_the_default(monkeypatch, tmp_path):
    assert cache_dir_with("/dev") == os.environ["AGENT_TORCH_CACHE_DIR"]
    monkeypatch.delenv("AGENT_TORCH_CACHE_DIR")
    assert cache_dir_with("/dev") == "/dev/agent-torch"
    assert cache_dir_with(str(tmp_path)) == cache_dir_with(None) == os.path.expanduser("~/.cache/agent-torch")
