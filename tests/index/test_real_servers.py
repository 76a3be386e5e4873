"""Mirrors as nginx, devpi and pypiserver serve them."""

import base64
import hashlib
import subprocess

import pytest
import requests

from tests.index.samples import (
    BACKENDS,
    CPU,
    CUDA,
    VISION,
    wheels_of,
    whole,
)
from tests.support.nginx import free_port, nginx, serving
from tests.support.tools import conda_environment, virtual_environment
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.slow

PROJECTS = ["torch", "torchvision", "xformers"]


def write_wheels(folder):
    for path in (CPU, CUDA, VISION):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(build_wheel(path.partition("/")[2]))


def check_mirror(found):
    """Every wheel is listed with its back end, and downloads from the URL that an installer would get."""
    lookup = found.lookup(PROJECTS, backends=BACKENDS)
    assert not lookup.warnings
    wheels = [wheel for listing in lookup.listings.values() for wheel in wheels_of(listing)]
    assert sorted(f"{wheel.backend}/{wheel.filename}" for wheel in wheels) == [CPU, CUDA, VISION]
    assert found.confirm(wheels) == set(wheels)
    for wheel in wheels:
        body = requests.get(found.authorized(wheel.url), timeout=30).content
        assert body == build_wheel(wheel.filename)
        assert wheel.sha256 in (None, hashlib.sha256(body).hexdigest())


@pytest.fixture
def certificate(tmp_path):
    pair = tmp_path / "ca.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=mirror -addext subjectAltName=IP:127.0.0.1"
    openssl = conda_environment("nginx") / "bin" / "openssl"
    subprocess.run([openssl, *options.split(), "-out", pair[0], "-keyout", pair[1]], check=True)
    return pair


def test_nginx_lists_plain_folders_of_wheels(catalog, tmp_path):
    write_wheels(tmp_path / "www" / "pytorch")
    with nginx(tmp_path / "www", "autoindex on; gzip on;") as origin:
        check_mirror(catalog(f"{origin}/pytorch"))


def test_nginx_revalidates_static_pages(catalog, tmp_path):
    write_wheels(tmp_path / "whl")
    for project, links in {"torch": (CPU, CUDA), "torchvision": (VISION,)}.items():
        (tmp_path / "whl" / project).mkdir()
        (tmp_path / "whl" / project / "index.html").write_bytes(whole(*(f"../{link}" for link in links)))
    with nginx(tmp_path, "gzip on;", access_log=tmp_path / "log") as origin:
        check_mirror(catalog(f"{origin}/whl"))
        check_mirror(catalog(f"{origin}/whl"))
    assert '"GET /whl/torch/ HTTP/1.1" 304' in (tmp_path / "log").read_text()


def test_nginx_proxies_the_index_under_a_path_with_a_private_ca_and_a_password(
    site, catalog, certificate, tmp_path, monkeypatch
):
    (tmp_path / "users").write_text("me:{SHA}" + base64.b64encode(hashlib.sha1(b"s3cr@t").digest()).decode())
    directives = f"""
        auth_basic mirror; auth_basic_user_file {tmp_path}/users;
        location /repository/pytorch/ {{ proxy_pass {site.origin}/; }}
    """
    with nginx(tmp_path, directives, tls=certificate) as origin:
        url = f"{origin}/repository/pytorch/whl"
        assert "for a private CA, set REQUESTS_CA_BUNDLE" in catalog(url).lookup(["torch"]).warnings["torch"]
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate[0]))
        assert "HTTP 401" in catalog(url).lookup(["torch"]).warnings["torch"]
        check_mirror(catalog(url.replace("://", "://me:s3cr%40t@")))


@pytest.mark.parametrize("variable", ["PIP_CERT", "SSL_CERT_FILE"])
def test_https_is_never_left_for_http(site, catalog, certificate, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(certificate[0]))
    with nginx(tmp_path, f"return 302 {site.origin}$request_uri;", tls=certificate) as origin:
        assert (
            "a redirect to an insecure address"
            in catalog(f"{origin}/whl").lookup(["torch"]).warnings["torch"]
        )
    assert not site.requests


def test_pypiserver(catalog, tmp_path):
    write_wheels(tmp_path / "packages")
    program, port = virtual_environment("pypiserver") / "bin" / "pypi-server", free_port()
    options = ["-i", "127.0.0.1", "-p", port, "--disable-fallback", "--hash-algo", "sha256"]
    with serving([program, "run", *options, tmp_path / "packages"], port):
        check_mirror(catalog(f"http://127.0.0.1:{port}/simple"))


def test_devpi(catalog, tmp_path):
    programs, port = virtual_environment("devpi-server") / "bin", free_port()
    home = ["--serverdir", tmp_path / "devpi"]
    subprocess.run([programs / "devpi-init", *home, "--no-root-pypi"], check=True)
    with serving(
        [programs / "devpi-server", *home, "--offline-mode", "--host", "127.0.0.1", "--port", port], port
    ):
        url, root = f"http://127.0.0.1:{port}/root/pytorch", ("root", "")
        requests.put(url, json={"bases": []}, auth=root, timeout=60).raise_for_status()
        for name in (path.partition("/")[2] for path in (CPU, CUDA, VISION)):
            form = {":action": "file_upload", **dict(zip(("name", "version"), name.split("-")))}
            upload = {"content": (name, build_wheel(name))}
            requests.post(f"{url}/", data=form, files=upload, auth=root, timeout=60).raise_for_status()
        check_mirror(catalog(f"{url}/+simple"))
        check_mirror(catalog(url))
