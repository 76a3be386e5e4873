"""A machine that reaches PyPI and nothing else. Its proxy is on loopback, and refuses every host."""

import socketserver
import threading

import pytest

from tests.support.releases import add_package, torch_downloads

pytestmark = pytest.mark.slow


class Refusal(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked.append(self.rfile.readline().decode())
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


@pytest.fixture(autouse=True)
def proxy(monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusal) as server:
        server.asked = []
        url = f"http://127.0.0.1:{server.server_address[1]}"
        variables = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": "127.0.0.1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pypis_build_is_used_with_a_warning_and_then_kept(env, index, proxy):
    add_package(index, "detector", "torchvision")
    env.put(f"{index.url}/cpu/torch-2.4.0%2Bcpu-py3-none-any.whl")
    log = env.install("torch==2.4.0\ndetector\n", worker="gpu", mirror=False)
    assert "using PyPI's own build" in log
    assert proxy.asked
    assert env.versions == {"torch": "2.4.0", "torchvision": "0.19.0", "detector": "1.0"}

    before = env.snapshot()
    env.install("torch==2.4.0\ndetector\n", worker="gpu", mirror=False)
    assert env.snapshot() == before
    assert not index.downloads


def test_an_unlisted_torch_comes_from_pypi_too(env, index):
    add_package(index, "detector", "torch==2.4.0")
    env.install("detector\n", worker="gpu", mirror=False)
    assert env.versions["torch"] == "2.4.0"


def test_a_build_of_pypis_that_cannot_run_is_no_way_out(uv_env, index, monkeypatch):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    log = uv_env.install("torch==2.4.0\n", worker="old-gpu", mirror=False, status=3)
    assert "PyPI is no way out" in log
    assert not torch_downloads(index)


def test_strict_allows_no_fallback(uv_env):
    assert "strict" in uv_env.install("torch==2.4.0\n", "--strict", mirror=False, status=1)
    assert uv_env.versions == {}


def test_with_a_mirror_there_is_no_fallback(uv_env, index, proxy):
    index.intercept = lambda handler: handler.path.startswith("/whl/cpu/") and handler.reply(403)
    uv_env.install("torch==2.4.0\n", status=3)
    assert uv_env.versions == {}
    assert not proxy.asked
