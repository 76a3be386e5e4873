"""What lets the lookup through lets the installer through, and the reverse."""

import socket
import ssl
import subprocess

import pytest

from agent_torch.net.trust import configured_trust

pytestmark = pytest.mark.slow

AUTHORITY = [
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "pip.conf",
    "the venv's pip.conf",
]


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    """ca/ca.pem, other.pem, and server.pem and client.pem with their keys."""
    folder = tmp_path_factory.mktemp("keys")
    (folder / "ca").mkdir()

    def create(name, *options):
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-days",
            "2",
            "-config",
            "/dev/null",
        ]
        files = ["-subj", f"/CN={name[-2:]}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command, *files, *options], cwd=folder, check=True, capture_output=True)

    for name in ("ca/ca", "other"):
        create(name, "-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign")
    for name in ("server", "client"):
        create(name, "-CA", "ca/ca.pem", "-CAkey", "ca/ca.key", "-addext", "subjectAltName=IP:127.0.0.1")
        with open(folder / f"{name}.pem", "a") as file:
            file.write((folder / f"{name}.key").read_text())
    return folder


@pytest.fixture
def tls(env, index, keys, monkeypatch):
    """Serves torch's index over TLS as well, to a machine that has no trust settings yet."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(keys / "server.pem")
    context.load_verify_locations(keys / "ca" / "ca.pem")
    serve = index.finish_request

    def finish_request(request, address):
        if request.recv(1, socket.MSG_PEEK) != b"\x16":
            return serve(request, address)
        with context.wrap_socket(request, server_side=True) as secured:
            return serve(secured, address)

    monkeypatch.setattr(index, "finish_request", finish_request)
    monkeypatch.setattr(index, "url", index.url.replace("http:", "https:"))
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR", "SSL_CLIENT_CERT"):
        monkeypatch.delenv(name, raising=False)
    for name in ("PIP_RETRIES", "UV_HTTP_RETRIES"):
        monkeypatch.setenv(name, "0")
    return context


def configure_pip(env, monkeypatch, line, *, in_venv=False):
    path = env.folder / "venv" / "pip.conf" if in_venv else env.folder / "pip.conf"
    (env.folder / "pip.conf").touch()
    path.write_text(f"[global]\n{line}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(env.folder / "pip.conf"))


def assert_both_get_through(env):
    env.install("torch==2.4.0\n", "--strict")
    assert env.versions == {"torch": "2.4.0+cpu"}


@pytest.mark.parametrize("place", AUTHORITY)
def test_a_private_authority_counts_wherever_it_is_named(env, tls, keys, monkeypatch, place):
    # Images preset it.
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(keys / "other.pem"))
    assert "TLS error" in env.install("torch==2.4.0\n", "--strict", status=1)
    if place.endswith("pip.conf"):
        configure_pip(env, monkeypatch, f"cert = {keys}/ca/ca.pem", in_venv="venv" in place)
    else:
        monkeypatch.setenv(place, str(keys / "ca" if place == "SSL_CERT_DIR" else keys / "ca" / "ca.pem"))
    assert_both_get_through(env)


@pytest.mark.parametrize("variable", ["PIP_CLIENT_CERT", "SSL_CLIENT_CERT"])
def test_a_client_certificate_serves_both(env, tls, keys, monkeypatch, variable):
    tls.verify_mode = ssl.CERT_REQUIRED
    monkeypatch.setenv("PIP_CERT", str(keys / "ca" / "ca.pem"))
    env.install("torch==2.4.0\n", "--strict", status=1)
    monkeypatch.setenv(variable, str(keys / "other.pem"))
    assert "other.pem is no client certificate" in env.install("torch==2.4.0\n", "--strict", status=1)
    monkeypatch.setenv(variable, str(keys / "client.pem"))
    assert_both_get_through(env)


@pytest.mark.parametrize("place", ["pip.conf", "UV_INSECURE_HOST"])
def test_a_trusted_host_serves_both_and_no_other_host(env, tls, monkeypatch, place):
    monkeypatch.setenv("UV_INSECURE_HOST", "127.0.0.1:1")
    assert "TLS error" in env.install("torch==2.4.0\n", "--strict", status=1)
    if place == "pip.conf":
        configure_pip(env, monkeypatch, "trusted-host =\n  other.example\n  127.0.0.1")
    else:
        monkeypatch.setenv(place, "127.0.0.1")
    assert_both_get_through(env)


def test_a_trusted_authoritys_certificate_for_another_host_is_refused(env, tls, keys, monkeypatch):
    monkeypatch.setenv("PIP_CERT", str(keys / "ca" / "ca.pem"))
    monkeypatch.setattr(env.index, "url", env.index.url.replace("127.0.0.1", "localhost"))
    assert "the certificate is for another host" in env.install("torch==2.4.0\n", "--strict", status=1)


def test_pips_proxy_serves_both(env, index, monkeypatch):
    def as_proxy(handler):
        is_proxied = handler.path.startswith("http://")
        return not is_proxied and handler.reply(403)

    index.intercept = as_proxy
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    configure_pip(env, monkeypatch, f"proxy = {index.origin}")
    assert_both_get_through(env)


@pytest.mark.parametrize(
    ("proxy", "words"),
    [
        ("socks5://127.0.0.1:1", "a SOCKS proxy needs PySocks"),
        ("http://bob:a/SECRET@127.0.0.1:1", "percent-encode"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_named(uv_env, monkeypatch, proxy, words):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy)
    log = uv_env.install("torch==2.4.0\n", "--strict", status=1)
    assert words in log
    assert "SECRET" not in log


def test_pips_files_are_read_in_pips_order(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".pip").mkdir()
    (tmp_path / ".pip" / "pip.conf").write_text(
        "[install]\nproxy = a:1\n[global]\nproxy = b:1\nclient_cert = /user\n"
    )
    assert configured_trust({}, str(tmp_path)).proxy == "http://a:1"
    (tmp_path / "pip.conf").write_bytes(b"\xef\xbb\xbf[global]\r\nclient-cert = /venv\r\n")
    assert configured_trust({}, str(tmp_path)).client_cert == "/venv"
    assert configured_trust({"PIP_CLIENT_CERT": "/set"}, str(tmp_path)).client_cert == "/set"
    assert configured_trust({"PIP_CONFIG_FILE": "/dev/null"}, str(tmp_path)).client_cert is None
    (tmp_path / "pip.conf").write_text("no section")
    assert configured_trust({}, str(tmp_path)).client_cert == "/user"
