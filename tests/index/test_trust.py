"""Credentials, redirects and proxies. ``localhost`` and ``127.0.0.1`` play two hosts."""

import base64

import pytest

from agent_torch.downloads.store import Store
from agent_torch.model.settings import Settings
from agent_torch.net.hosts import Hosts
from tests.index.samples import (
    CPU,
    DIGEST,
    always,
    flat,
    pages,
    paths,
    wheels_of,
    whole,
)

BASIC = "Basic " + base64.b64encode(b"me:s3cr@t").decode()


def with_password(url):
    return url.replace("://", "://me:s3cr%40t@")


def guard(handler):
    return handler.headers["Authorization"] != BASIC and handler.reply(401)


def cached_bytes(tmp_path):
    return b"".join(
        path.name.encode() + path.read_bytes() for path in (tmp_path / "cache" / "pages").iterdir()
    )


def test_url_credentials_open_the_index_and_stay_out_of_wheels_and_the_cache(site, catalog, tmp_path):
    site.intercept = guard
    found = catalog(with_password(site.url))
    wheel = wheels_of(found.lookup(["torch"]).listings["torch"])[0]
    assert wheel.url.startswith(site.url)
    assert (found.requires(wheel), found.confirm([wheel])) == ((), {wheel})
    assert found.authorized(wheel.hashed_url) == with_password(wheel.hashed_url)
    assert b"s3cr" not in cached_bytes(tmp_path)


@pytest.mark.parametrize("path", ["/whl", "/whl/all.html?token=s3cr"])
def test_a_warning_has_no_credentials(index, catalog, tmp_path, path):
    index.intercept = always(429, headers={"Retry-After": "3600"})
    assert "s3cr" not in catalog(with_password(index.origin + path)).lookup(["torch"]).warnings["torch"]
    assert b"s3cr" not in cached_bytes(tmp_path)


def test_netrc_opens_the_index(site, catalog, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password s3cr@t\n")
    site.intercept = guard
    assert not catalog().lookup(["torch"]).warnings


def test_a_signed_link_keeps_its_secret_for_the_installer_alone(index, catalog, tmp_path):
    index.intercept = pages({"/whl/torch/": whole(f"/whl/{CPU}?token=s3cr#sha256={DIGEST}")})
    found = catalog()
    [wheel] = wheels_of(found.lookup(["torch"]).listings["torch"])
    assert "s3cr" not in wheel.url
    assert found.authorized(wheel.hashed_url) == f"{wheel.url}?token=s3cr#sha256={DIGEST}"
    assert not (tmp_path / "cache").exists()


def test_a_signed_link_opens_the_metadata_and_the_download_also_on_a_copy_under_a_path(
    index, catalog, tmp_path
):
    index.add(f"/copy/whl/{CPU}", ["sympy"])
    link = f'<a href="/whl/{CPU}?token=s3cr" data-core-metadata="true">'.encode()
    page = pages({"/copy/whl/torch/": link})
    index.intercept = lambda handler: (
        page(handler) or ("token=s3cr" not in handler.path and handler.reply(401))
    )
    found, log = catalog(f"{index.origin}/copy/whl"), []
    [wheel] = wheels_of(found.lookup(["torch"]).listings["torch"])
    assert found.authorized(wheel.url) == f"{wheel.url}?token=s3cr"
    assert found.requires(wheel) == ("sympy",)
    settings = Settings(index_url=(index.url,), cache_dir=str(tmp_path / "cache"), wheel_cache_gb=1)
    assert (
        Store(settings, log.append).fetch([wheel])[wheel].path.read_bytes() == index.files[f"/copy/whl/{CPU}"]
    )
    assert "s3cr" not in f"{wheel!r} {log}" and b"s3cr" not in cached_bytes(tmp_path)


def test_a_redirect_on_the_same_server_keeps_the_credentials(site, catalog):
    moved = always(301, headers={"Location": "/whl/torch/"})
    site.intercept = lambda handler: guard(handler) or (handler.path == "/old/torch/" and moved(handler))
    assert not catalog(with_password(f"{site.origin}/old")).lookup(["torch"]).warnings


def test_a_redirect_to_another_server_loses_the_credentials(index, other, catalog):
    seen = []
    other.add(f"/whl/{CPU}")
    other.intercept = lambda handler: seen.append(handler.headers["Authorization"])
    index.intercept = always(302, headers={"Location": f"{other.url}/torch/"})
    assert not catalog(with_password(index.url)).lookup(["torch"]).warnings
    assert seen == [None]


def test_a_host_that_the_settings_do_not_name_is_not_contacted(index, other, catalog):
    elsewhere = other.url.replace("127.0.0.1", "localhost")
    link = f'<a href="{elsewhere}/{CPU}" data-core-metadata="true">'.encode()
    moved = always(302, headers={"Location": f"{elsewhere}/torch/"})
    index.intercept = lambda handler: pages({"/whl/torch/": link})(handler) or moved(handler)
    found = catalog()
    [wheel] = wheels_of(found.lookup(["torch"]).listings["torch"])
    assert (found.requires(wheel), found.confirm([wheel])) == (None, frozenset())
    warning = catalog(index.pypi_url).lookup(["torch"]).warnings["torch"]
    assert "a redirect to 'localhost', which the settings do not name" in warning
    assert not other.requests


@pytest.mark.parametrize(
    ("url", "info"),
    [
        ("https://mirror.example/a/x.whl", "a:1"),
        ("https://MIRROR.example:443/a/x.whl", "a:1"),
        ("https://mirror.example/a/b/x.whl", "b:2"),
        ("https://mirror.example/+f/x.whl", "a:1"),
        ("http://mirror.example/a/x.whl", ""),
        ("https://mirror.example:8443/a/x.whl", ""),
        ("https://mirror.example.net/a/x.whl", ""),
        ("https://other.example?@mirror.example/a/", ""),
        ("https://other.example#@mirror.example/a/", ""),
    ],
)
def test_credentials_belong_to_one_server(url, info):
    settings = Settings(index_url=("https://a:1@mirror.example/a", "https://b:2@mirror.example/a/b"))
    assert Hosts(settings).user_info(url) == info


def test_requests_go_through_the_proxy_under_our_own_name(index, other, catalog, monkeypatch):
    def proxy(handler):
        assert handler.headers["User-Agent"].startswith("agent-torch/")
        return handler.reply(200, flat(f"/whl/{CPU}"))

    other.intercept = proxy
    monkeypatch.setenv("http_proxy", other.origin)
    assert paths(catalog().lookup(["torch"]).listings["torch"], index.url) == [CPU]
    assert (other.requests, index.requests) == ([("GET", f"{index.url}/torch/")], [])


def test_a_proxy_that_refuses_the_tunnel_is_named(index, other, catalog, monkeypatch):
    monkeypatch.setenv("https_proxy", with_password(other.origin))
    warning = catalog(index.url.replace("http", "https")).lookup(["torch"]).warnings["torch"]
    assert "(the proxy failed: HTTP 501)" in warning
