"""The server is reached as the agent reaches it. pip's settings are for indexes, and never see the token."""

import os
import ssl
import subprocess

import pytest

from agent_torch.model.errors import InputError, InstallError
from agent_torch.server.client import Client
from tests.support.loopback import LoopbackServer, QuietHandler


class Server(LoopbackServer):
    """Plays the API server, or a proxy. ``tokens`` has the authorization of each call."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tokens = []
        self.redirect = None


class Handler(QuietHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.tokens.append(self.headers["Authorization"])
        body = b'{"data": {}}'
        if self.server.redirect and self.path == "/debug.ping":
            self.send_response(self.server.redirect[0])
            self.send_header("Location", self.server.redirect[1])
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def no_network_settings(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed one, with its key in the same file."""
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", path, "-out", path], check=True, capture_output=True)
    return str(path)


@pytest.fixture
def secure_url(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    server = Server()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        yield server.url.replace("http:", "https:")


def ping(url, verify=None):
    return Client(url=url, headers=lambda: {"Authorization": "token"}, verify=verify).call("debug.ping")


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_on_the_same_server_is_followed(status):
    with Server() as server:
        server.redirect = (status, "/api/debug.ping")
        assert ping(server.url) == {}
    assert server.tokens == ["token", "token"]


def test_a_redirect_to_another_server_is_named_and_gets_no_token():
    with Server() as server, Server() as other:
        server.redirect = (308, f"{other.url}/debug.ping?signature=secret")
        with pytest.raises(InputError, match=f"redirects to {other.url}/debug.ping\n"):
            ping(server.url)
    assert other.tokens == []


def test_pips_proxy_gets_no_call(tmp_path, monkeypatch):
    with Server() as server, Server() as proxy:
        (tmp_path / "pip.conf").write_text(f"[global]\nproxy = {proxy.url}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        monkeypatch.setenv("PIP_PROXY", proxy.url)
        ping(server.url)
    assert (server.tokens, proxy.tokens) == (["token"], [])


def test_the_environments_proxy_counts_with_its_exceptions(monkeypatch):
    with Server() as server, Server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        ping(server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        ping(server.url)
    assert server.tokens == proxy.tokens == ["token"]


@pytest.mark.parametrize("variable", ["PIP_TRUSTED_HOST", "UV_INSECURE_HOST", "PIP_CERT"])
def test_an_installers_trust_does_not_cover_the_server(secure_url, certificate, monkeypatch, variable):
    monkeypatch.setenv(variable, certificate if variable == "PIP_CERT" else "127.0.0.1")
    with pytest.raises(InstallError, match="TLS error"):
        ping(secure_url)


def test_the_agents_ways_to_name_an_authority_work(secure_url, certificate, monkeypatch):
    assert ping(secure_url, verify=certificate) == {}
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate)
    assert ping(secure_url) == {}


def test_a_missing_bundle_is_named(secure_url):
    with pytest.raises(InstallError, match="the CA bundle /gone/bundle does not exist"):
        ping(secure_url, verify="/gone/bundle")
