import attrs
import pytest
from packaging.version import Version

from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plugin.cache_venvs import salted

WORKER = Worker(os="linux", arch="x86_64", python="3.11", accelerator="cuda", driver="550", devices=("8.0",))
SETTINGS = Settings(index_url=("https://me:old@mirror.test",))


def key(worker=None, settings=None, image=()):
    return salted(
        ["0"], attrs.evolve(WORKER, **worker or {}), attrs.evolve(SETTINGS, **settings or {}), image
    )


@pytest.mark.parametrize(
    "change",
    [
        {"worker": {"devices": ("6.1",)}},
        {"worker": {"driver": "470"}},
        {"worker": {"accelerator": "tpu"}},
        {"worker": {"glibc": "2.17"}},
        {"settings": {"backend": CPU}},
        {"settings": {"xla": "off"}},
        {"settings": {"nearest": True}},
        {"settings": {"strict": True}},
        {"settings": {"cuda_ceiling": (11, 8)}},
        {"settings": {"index_url": ("https://other.test",)}},
        {"image": [Installed(name="torch", version=Version("2.1.0a0"))]},
    ],
    ids=str,
)
def test_whatever_decides_the_choice_changes_the_key(change):
    assert key(**change) != key()


@pytest.mark.parametrize(
    "change",
    [
        {"worker": {"devices": ("8.0", "8.0"), "sources": {"driver": "NVML"}}},
        {"settings": {"index_url": ("https://me:new@mirror.test",), "timeout": 9.0, "worker": "a100"}},
    ],
)
def test_nothing_else_does(change):
    assert key(**change) == key()


def test_a_new_wheel_in_find_links_changes_the_key(tmp_path):
    before = key(settings={"find_links": (str(tmp_path),)})
    (tmp_path / "torch-2.9.0-py3-none-any.whl").touch()
    assert key(settings={"find_links": (str(tmp_path),)}) != before
