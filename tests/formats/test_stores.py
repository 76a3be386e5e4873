"""The stores and the environments that earlier releases have left are used without a download.

Each sample is what an install of LIST wrote, less the files that held a path: bytecode and uv's own notes.
"""

import hashlib
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest

from agent_torch.downloads.store import Store
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.environment.receipts import receipt_in
from agent_torch.model.settings import Settings
from tests.install.environments import Environment
from tests.support.wheels import wheel_metadata

LIST = "torch==2.4.0\nplain==1.0\n"
# The first kept torch's stack alone. The second keeps every wheel, and has today's receipts.
FIRST, SECOND = (Path(__file__).with_name(f"store-unpacked-{layout}") for layout in (1, 2))
(TORCH,) = SECOND.glob("cache/*/*/cpu/torch-*.whl")
TORCH_SHA256 = hashlib.sha256(TORCH.read_bytes()).hexdigest()
TORCH_INFO = "torch-2.4.0+cpu.dist-info"
(PLAIN,) = SECOND.glob("cache/*/*/any/plain-*.whl")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_CACHE_DIR", str(tmp_path / "old-cache"))
    return tmp_path / "old-cache"


@pytest.fixture
def env(tmp_path, index, monkeypatch, capfd, cache):
    for folder, wheel, requires in (("/whl/cpu", TORCH, ["plain"]), ("/simple", PLAIN, [])):
        index.files[f"{folder}/{wheel.name}"] = wheel.read_bytes()
        index.files[f"{folder}/{wheel.name}.metadata"] = wheel_metadata(wheel.name, requires).encode()
    return Environment(tmp_path, "uv", index, monkeypatch, capfd)


@pytest.mark.parametrize(("sample", "lacking"), [(FIRST, [f"/simple/{PLAIN.name}"]), (SECOND, [])])
def test_a_new_environment_is_installed_from_the_store(env, index, cache, sample, lacking):
    shutil.copytree(sample / "cache", cache)
    env.install(LIST)
    assert env.versions == {"torch": "2.4.0+cpu", "plain": "1.0"}
    assert index.downloads == lacking
    assert {folder.name for folder in cache.glob("*/*/unpacked-*")} == {"unpacked-2"}


@pytest.mark.parametrize("sample", [FIRST, SECOND])
def test_an_environment_that_has_the_very_files_stays_as_it_is(env, index, sample):
    shutil.copytree(sample / "site-packages", env.site, dirs_exist_ok=True)
    before = env.snapshot()
    env.install(f"torch @ {index.url}/cpu/{quote(TORCH.name)}#sha256={TORCH_SHA256}\nplain==1.0\n")
    assert (env.snapshot(), index.downloads) == (before, [])


def test_a_receipt_leads_to_its_wheel_in_the_store(cache):
    shutil.copytree(SECOND / "cache", cache)
    receipt = receipt_in(SECOND / "site-packages" / TORCH_INFO)
    assert receipt.source == TORCH_SHA256
    with Store(Settings(cache_dir=str(cache), offline=True), print, inspect_interpreter()) as store:
        assert store.reopen(receipt).package.name == "torch"
