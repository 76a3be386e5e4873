"""Whom this machine trusts, and how it proves itself, gathered from every tool's way of saying so.

The lookups go by it, and the installer is told it in its own words. So both reach the same servers.
"""

from __future__ import annotations

import configparser
import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence
from urllib.parse import urlsplit

import attrs

_BUNDLE_VARIABLES = ("PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_FLAGS = {
    "--cert": "PIP_CERT",
    "--client-cert": "PIP_CLIENT_CERT",
    "--proxy": "PIP_PROXY",
    "--trusted-host": "PIP_TRUSTED_HOST",
    "--allow-insecure-host": "PIP_TRUSTED_HOST",
}
_PROXY_VARIABLES = ("https_proxy", "http_proxy", "all_proxy")


@attrs.frozen(kw_only=True)
class Trust:
    """``authorities`` are files or folders of CA certificates, which count beside the public ones.

    client_cert: one file with a certificate and its key.
    insecure_hosts: ``host`` or ``host:port``, whose certificates are not checked.
    proxy: pip's own, which outranks the usual variables.
    """

    authorities: tuple[str, ...] = ()
    client_cert: str | None = None
    insecure_hosts: tuple[str, ...] = ()
    proxy: str | None = None

    def is_insecure(self, url: str) -> bool:
        parts = urlsplit(url)
        server = parts.netloc.rpartition("@")[2].lower()
        spellings = (server, parts.hostname, f"{parts.hostname}:{parts.port or 443}")
        return any(host in spellings for host in self.insecure_hosts)


def configured_trust(environ: Mapping[str, str], prefix: str = sys.prefix) -> Trust:
    """Read pip's files and variables, and those of requests, OpenSSL and uv."""
    pip = pip_settings(environ, prefix)
    folders = environ.get("SSL_CERT_DIR", "").split(os.pathsep)
    named = [pip.get("cert"), *map(environ.get, _BUNDLE_VARIABLES), *folders]
    client_cert = pip.get("client-cert") or environ.get("SSL_CLIENT_CERT")
    hosts = f"{pip.get('trusted-host', '')} {environ.get('UV_INSECURE_HOST', '')}".lower().split()
    proxy = pip.get("proxy")
    return Trust(
        authorities=tuple(dict.fromkeys(map(_absolute, filter(None, named)))),
        client_cert=_absolute(client_cert) if client_cert else None,
        insecure_hosts=tuple(dict.fromkeys(host.rpartition("://")[2].rstrip("/") for host in hosts)),
        proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
    )


@contextlib.contextmanager
def sharing_trust(prefix: str, scratch: Path, flags: Sequence[str]) -> Iterator[None]:
    """Set the variables that tell it to an environment's installer, and to our own lookups meanwhile."""
    trust, variables = configured_trust({**os.environ, **_as_variables(flags)}, prefix), {}
    if trust.authorities:
        bundle = scratch / "authorities.pem"
        bundle.write_bytes(b"\n".join(certificates_in([*trust.authorities, *public_authorities()])))
        variables.update(dict.fromkeys(_BUNDLE_VARIABLES, str(bundle)))
    if trust.client_cert:
        variables.update(PIP_CLIENT_CERT=trust.client_cert, SSL_CLIENT_CERT=trust.client_cert)
    if hosts := " ".join(trust.insecure_hosts):
        variables.update(PIP_TRUSTED_HOST=hosts, UV_INSECURE_HOST=hosts)
    if trust.proxy:
        variables["PIP_PROXY"] = trust.proxy
    saved = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(saved)


def _as_variables(flags: Sequence[str]) -> dict[str, str]:
    """Turn an installer's flags for the network into the variables that mean the same."""
    given: dict[str, list[str]] = {}
    for flag, following in zip(flags, [*flags[1:], ""]):
        name, has_value, value = flag.partition("=")
        if name in _FLAGS:
            given.setdefault(_FLAGS[name], []).append(value if has_value else following)
    return {name: " ".join(said) if name == "PIP_TRUSTED_HOST" else said[-1] for name, said in given.items()}


def proxy_variables(trust: Trust) -> dict[str, str]:
    """Spell pip's proxy as other programs are told it."""
    names = [*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES)]
    return dict.fromkeys(names, trust.proxy) if trust.proxy else {}


def public_authorities() -> list[str]:
    """List the bundle of requests and older pips, and the system's, which newer pips use."""
    import ssl

    import certifi

    return [certifi.where(), *filter(os.path.isfile, [ssl.get_default_verify_paths().openssl_cafile])]


def certificates_in(places: Iterable[str]) -> list[bytes]:
    """Read each PEM certificate once. Images preset these variables, so a missing place has none."""
    found: dict[bytes, None] = {}
    for place in map(Path, places):
        for file in sorted(place.glob("*")) if os.path.isdir(place) else [place]:
            with contextlib.suppress(OSError):
                if file.is_file():
                    found.update(dict.fromkeys(_CERTIFICATE.findall(file.read_bytes().replace(b"\r", b""))))
    return list(found)


def pip_settings(environ: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Read them as ``pip install`` does: a later file overrules, and a variable overrules all."""
    files = configparser.RawConfigParser(strict=False)
    for path in _pip_files(environ, prefix):
        # pip reports a broken file itself.
        with contextlib.suppress(configparser.Error, UnicodeError):
            files.read(path, encoding="utf-8-sig")
    rows = [
        row for section in ("global", "install") if files.has_section(section) for row in files.items(section)
    ]
    rows += [(name[4:], value) for name, value in environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-").lstrip("-"): value for name, value in rows if value}


def _pip_files(environ: Mapping[str, str], prefix: str) -> list[str]:
    named = environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    if os.name == "nt":
        name, system = "pip.ini", [f"{environ.get('PROGRAMDATA')}/pip"]
        user = ["~/pip", f"{environ.get('APPDATA')}/pip"]
    else:
        shared = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
        name, system = "pip.conf", [*(f"{folder}/pip" for folder in shared), "/etc"]
        user = ["~/.pip", f"{environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip"]
        if sys.platform == "darwin":
            system.append("/Library/Application Support/pip")
            user.append("~/Library/Application Support/pip")
    folders = [*system, *([] if os.path.exists(named) else user), prefix]
    return [*(os.path.join(os.path.expanduser(folder), name) for folder in folders), named]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
