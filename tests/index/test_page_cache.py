import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agent_torch.net import page_cache
from agent_torch.net.page_cache import CacheEntry, PageCache
from tests.index.samples import (
    CPU,
    CUDA,
    TAGS,
    always,
    flat,
    paths,
    whole,
)


def torch_paths(found, site):
    lookup = found.lookup(["torch"])
    assert not lookup.warnings
    return paths(lookup.listings["torch"], site.url)


def test_a_warm_lookup_asks_nothing_and_imports_no_http_library(site, catalog, tmp_path):
    catalog().lookup(["torch"])
    script = (
        "import sys; from agent_torch.index.catalog import Catalog, Settings\n"
        "listing = Catalog(Settings(index_url=(sys.argv[1],), cache_dir=sys.argv[2])).lookup(['torch'])\n"
        "print(*listing.listings['torch'].versions, {'requests', 'furl', 'ssl'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, site.url, tmp_path / "cache"], text=True)
    assert (output, len(site.requests)) == ("2.4.0 set()\n", 1)


@pytest.mark.parametrize(
    ("headers", "requests"),
    [
        ({"Cache-Control": "public, max-age=600"}, 1),
        ({"Cache-Control": "max-age=600", "Age": "600"}, 2),
        ({"Cache-Control": "max-age=600, no-cache"}, 2),
        ({"Cache-Control": "no-store"}, 2),
        ({"Cache-Control": "max-age=soon"}, 2),
        ({}, 2),
    ],
)
def test_a_page_is_fresh_for_as_long_as_the_server_says(index, catalog, headers, requests):
    index.intercept = always(200, flat(f"/whl/{CPU}"), headers)
    assert torch_paths(catalog(), index) == torch_paths(catalog(), index) == [CPU]
    assert len(index.requests) == requests


def test_an_expired_page_is_renewed_by_its_etag(index, catalog):
    def serve(handler):
        if handler.headers["If-None-Match"] == '"one"':
            return handler.reply(304, headers={"Cache-Control": "max-age=600"})
        return handler.reply(200, flat(f"/whl/{CPU}"), {"ETag": '"one"'})

    index.intercept = serve
    assert [torch_paths(catalog(), index) for _ in range(3)] == [[CPU]] * 3
    assert len(index.requests) == 2


def test_an_entry_from_the_future_is_not_fresh():
    assert not CacheEntry("page", 600, stored_at=time.time() + 3600).fresh


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: data.replace(b"2.4.0", b"2.5.0"),
        lambda data: data.replace(b'"format": 1', b'"format": 2'),
        lambda data: b"\xff\0" * 100,
    ],
)
def test_a_damaged_or_newer_entry_is_fetched_again(site, catalog, tmp_path, damage):
    catalog().lookup(["torch"])
    [entry] = (tmp_path / "cache" / "pages").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert torch_paths(catalog(), site) == torch_paths(catalog(), site) == [CPU, CUDA]
    assert len(site.requests) == 2


def test_a_cache_folder_that_cannot_be_made_costs_a_note(site, catalog, tmp_path):
    (tmp_path / "cache").touch()
    found = catalog()
    assert torch_paths(found, site) == [CPU, CUDA]
    assert found.lookup(["torch"]).notes[0].message.startswith("cannot write the page cache")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_keeps_the_old_entry(site, catalog, tmp_path, monkeypatch, code):
    def fail_midway(path, *arguments, **keywords):
        Path(path).write_bytes(b"the start")
        raise OSError(code, os.strerror(code))

    site.max_age = 0
    catalog().lookup(["torch"])
    monkeypatch.setattr("agent_torch.model.files.open", fail_midway, raising=False)
    assert catalog().lookup(["torch"]).notes[0].message.endswith(os.strerror(code))
    monkeypatch.delattr("agent_torch.model.files.open")
    assert len(os.listdir(tmp_path / "cache" / "pages")) == 1
    assert torch_paths(catalog(offline=True), site) == [CPU, CUDA]


def test_no_key_leaves_the_cache_folder(tmp_path):
    keys = ["../../x", "/" * 300, "..", "a\0\udc80", "a/b", "a-b"]
    cache = PageCache(str(tmp_path))
    for key in keys:
        cache.store(key, CacheEntry(key, 1))
    assert [cache.load(key).content for key in keys] == keys
    assert len(os.listdir(tmp_path / "pages")) == len(keys)


TASKS = """
import os, resource, signal, sys
import requests
from agent_torch.index.catalog import Catalog, Settings

settings = Settings(index_url=(sys.argv[1],), cache_dir=sys.argv[2], timeout=120)

def task(doomed):
    if doomed:
        # The kernel ends this process in the middle of writing the page.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    for _ in range(3):
        lookup = Catalog(settings).lookup(["torch"])
        if len(lookup.listings["torch"].versions) != 200 or lookup.warnings or lookup.notes:
            return 1
    return 0

children = [os.fork() or os._exit(task(number % 4 == 0)) for number in range(32)]
print(*sorted(os.waitpid(child, 0)[1] & 0x17F for child in children))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and kills with a file size limit")
def test_32_processes_share_a_cache_while_8_are_killed_mid_write(index, catalog, tmp_path, monkeypatch):
    index.intercept = always(200, whole(*(f"/whl/cpu/torch-2.{minor}.0-{TAGS}" for minor in range(200))))
    output = subprocess.check_output([sys.executable, "-Bc", TASKS, index.url, tmp_path / "cache"])
    assert [int(status) for status in output.split()] == [0] * 24 + [signal.SIGXFSZ] * 8

    folder = tmp_path / "cache" / "pages"
    assert [path.stat().st_size for path in folder.glob(".*.tmp")] == [4096] * 8
    assert len(torch_paths(catalog(offline=True), index)) == 200
    monkeypatch.setattr(page_cache, "_ABANDONED_AFTER", -1)
    catalog().lookup(["torch"])
    assert len(os.listdir(folder)) == 1
