"""Yanked files, pages in JSON, and pages that take long to read."""

import hashlib
import json
import time

import attrs
import pytest

import agent_torch
from agent_torch.index import pages
from agent_torch.worker.description import load_worker

WHEEL = "/whl/cpu/torch-2.4.0+cpu-cp311-cp311-linux_x86_64.whl"


def resolve(index, text="torch==2.4.0", **settings):
    return agent_torch.resolve(text, worker="cpu", index_url=index.url, **settings)


def test_the_static_table_does_not_bring_a_yanked_file_back(index):
    index.add(WHEEL)
    index.add(WHEEL.replace("2.4.0", "2.8.0"))
    page = index.page("/whl/torch/").replace(b">torch-2.4.0", b' data-yanked="">torch-2.4.0')
    headers = {"Cache-Control": "max-age=600"}
    index.intercept = lambda handler: handler.path == "/whl/torch/" and handler.reply(200, page, headers)
    for _ in ("from the index", "from the cache"):
        plan = resolve(index)
        assert plan.text == "torch==2.4.0\n"
        assert "using PyPI's own build" in plan.warnings[0]


def test_an_index_that_speaks_only_json_is_read(index):
    url, kind = index.add(WHEEL), "application/vnd.pypi.simple.v1+json"
    digest = hashlib.sha256(index.files[WHEEL]).hexdigest()
    files = [
        {"url": url, "hashes": {"sha256": digest}, "requires-python": ">= 3.8", "yanked": False},
        {"url": url.replace("2.4.0", "2.8.0"), "hashes": {}, "yanked": "broken"},
        {"url": url.replace("2.4.0", "2.6.0"), "hashes": {}, "requires-python": ">=3.99"},
    ]
    page = json.dumps({"meta": {"api-version": "1.1"}, "name": "torch", "files": files}).encode()

    def negotiate(handler):
        if handler.path == "/whl/torch/":
            return handler.reply(
                200 if kind in handler.headers["Accept"] else 406, page, {"Content-Type": kind}
            )
        return False

    index.intercept = negotiate
    assert resolve(index, "torch", strict=True).text == f"torch @ {url}#sha256={digest}\n"
    page = page[:-20]
    assert "the reply is JSON, but no whole page" in resolve(index).warnings[0]


def test_our_own_reading_does_not_count_against_the_servers_time(index, monkeypatch):
    index.add(WHEEL)
    parse = pages.parse_page
    monkeypatch.setattr(pages, "parse_page", lambda *given: time.sleep(2.2) or parse(*given))
    assert resolve(index, timeout=2).warnings == ()


def test_a_yanked_wheel_is_the_last_resort_of_an_exact_pin(index):
    for backend in ("cu118", "cu124"):
        index.add(f"/whl/{backend}/torch-2.4.0+{backend}-py3-none-any.whl")
    page = index.page("/whl/torch/").replace(b">torch-2.4.0+cu118", b' data-yanked="">torch-2.4.0+cu118')
    index.intercept = lambda handler: handler.path == "/whl/torch/" and handler.reply(200, page)
    worker = attrs.evolve(load_worker("t4"), driver="470.182.03")
    plan = agent_torch.resolve("torch==2.4.0", worker=worker, index_url=index.url)
    assert "cu118-py3-none-any.whl#sha256=" in plan.text
    assert "withdrawn (yanked) torch 2.4.0+cu118" in plan.warnings[0]
    assert "cu124" in agent_torch.resolve("torch==2.4.0", worker="a100", index_url=index.url).text
    with pytest.raises(agent_torch.NoBuildError):
        agent_torch.resolve("torch>=2.4,<2.5", worker=worker, index_url=index.url)
