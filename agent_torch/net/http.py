"""The one place that makes a requests session. Import it late: requests takes longer than a warm run."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import ssl
import threading
import time
import warnings
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, IncompleteRead
from typing import Any, Mapping
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth

from agent_torch import __version__
from agent_torch.model.credentials import user_info_in
from agent_torch.model.settings import Settings
from agent_torch.net.hosts import Hosts, host_of
from agent_torch.net.trust import Trust, certificates_in, configured_trust, public_authorities

MAX_REDIRECTS = 10
CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-\d+/(\d{1,18})")
# What a request, or reading its body, can raise. requests' own errors are OSErrors, but it lets some of
# urllib3's and http.client's through, and a ValueError for a malformed address or header.
REQUEST_ERRORS = (OSError, ValueError, urllib3.exceptions.HTTPError, HTTPException)
_CONTEXT_LOCK = threading.Lock()
_TIMEOUTS = (socket.timeout, requests.Timeout)
_CUT_SHORT = (requests.exceptions.ChunkedEncodingError, IncompleteRead)
_WORDS: Mapping[Any, str] = {
    _TIMEOUTS: "timed out",
    socket.gaierror: "unknown host",
    requests.TooManyRedirects: "too many redirects",
    _CUT_SHORT: "the reply was cut short",
    requests.exceptions.ContentDecodingError: "the reply cannot be decompressed",
    ValueError: "a malformed address",
}


class RefusedRedirect(requests.RequestException):
    """A redirect that would weaken the connection."""


class ForeignRedirect(RefusedRedirect):
    """A redirect to a host that the settings do not name."""


class Misconfigured(requests.RequestException):
    """A setting of this machine's that lets no request out."""


class _TrustingAdapter(HTTPAdapter):
    def __init__(self, trust: Trust) -> None:
        super().__init__()
        self._trust = trust

    def cert_verify(self, conn: Any, url: str, verify: object, cert: object) -> None:
        """Give the pool a context that all threads share: loading one takes longer than a page."""
        is_checked = not self._trust.is_insecure(url)
        if not is_checked:
            # The operator has asked for it, and pip is silent too.
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        with _CONTEXT_LOCK:
            conn.conn_kw["ssl_context"] = _tls_context(self._trust, is_checked)
        conn.cert_reqs, conn.ca_certs = "CERT_REQUIRED" if is_checked else "CERT_NONE", None


@functools.lru_cache(maxsize=4)
def _tls_context(trust: Trust, is_checked: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # urllib3 then matches the name itself. Its release 1 tells OpenSSL no name that is an IP address.
    context.check_hostname = False
    if is_checked:
        for certificate in certificates_in([*trust.authorities, *public_authorities()]):
            # One that OpenSSL cannot read vouches for nobody, and must not spoil the others.
            with contextlib.suppress(ssl.SSLError, UnicodeError):
                context.load_verify_locations(cadata=certificate.decode("ascii"))
    else:
        context.verify_mode = ssl.CERT_NONE

    if path := trust.client_cert:
        try:
            context.load_cert_chain(path, password="")
        except OSError:
            raise Misconfigured(f"{path} is no client certificate with its unencrypted key") from None
    return context


class PlainSession(requests.Session):
    """requests' own proxies and certificates, and none of pip's. It names a proxy that cannot work."""

    def __init__(self) -> None:
        super().__init__()
        # PyTorch's file host has refused the default names of HTTP libraries, and devpi gives its
        # pages at an index's plain address only to a client that mentions an installer.
        self.headers["User-Agent"] = f"agent-torch/{__version__} (like pip/24)"

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        proxy = requests.utils.select_proxy(request.url or "", options.get("proxies")) or ""
        if "/" in user_info_in(proxy if "://" in proxy else f"http://{proxy}"):
            raise Misconfigured("the proxy's address is malformed; percent-encode its password")
        try:
            return super().send(request, **options)
        except requests.exceptions.InvalidSchema:
            if not proxy.lower().startswith("socks"):
                raise
            raise Misconfigured("a SOCKS proxy needs PySocks; install it beside agent-torch") from None


class Session(PlainSession):
    """For indexes: proxies, netrc and certificates work as they do for pip. Use one per thread, and close it.

    Give it URLs without credentials: it adds those of the configured address on the same server, also
    after a redirect, and to no other. With ``named_hosts_only``, redirects stay on the settings' hosts.
    """

    def __init__(self, settings: Settings, *, named_hosts_only: bool = False) -> None:
        super().__init__()
        self._hosts = Hosts(settings)
        self._named_hosts_only = named_hosts_only
        self.max_redirects = MAX_REDIRECTS
        self._trust = configured_trust(os.environ)
        self.mount("https://", _TrustingAdapter(self._trust))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if self._trust.proxy:
            options["proxies"] = dict.fromkeys(("http", "https"), self._trust.proxy)
        # Not what requests has read in the environment: the adapter knows that, and more.
        return super().send(request, **{**options, "verify": True})

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        return self._authorize(super().prepare_request(request))

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        self._authorize(prepared_request)

    def get_redirect_target(self, resp: requests.Response) -> str | None:
        if not resp.is_redirect:
            return None
        # requests would read the redirect's body, however long it is.
        resp.close()
        location = super().get_redirect_target(resp)
        target = urljoin(resp.url, location)
        if urlsplit(target).scheme not in ("https", urlsplit(resp.url).scheme):
            raise RefusedRedirect("a redirect to an insecure address")
        if self._named_hosts_only and not self._hosts.names(target):
            raise ForeignRedirect(f"a redirect to {host_of(target)!a}, which the settings do not name")
        return location

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if info := self._hosts.user_info(request.url or ""):
            user, _, password = info.partition(":")
            HTTPBasicAuth(unquote_to_bytes(user), unquote_to_bytes(password))(request)
        return request


def header_number(headers: Mapping[str, str], name: str) -> int | None:
    value = headers.get(name, "").strip()
    return int(value) if re.fullmatch(r"[0-9]{1,18}", value) else None


def retry_after(headers: Mapping[str, str]) -> float:
    """Read for how many seconds a server asks us to wait, by a number or a date; 0 if it does not ask."""
    try:
        date = parsedate_tz(headers.get("Retry-After", ""))
        return max(mktime_tz(date) - time.time(), 0) if date else header_number(headers, "Retry-After") or 0
    except (ValueError, OverflowError, IndexError):
        return 0


def describe(error: BaseException) -> str:
    """Put one of ``REQUEST_ERRORS`` in a few words, which hold no URL and so no credentials."""
    if isinstance(error, (RefusedRedirect, Misconfigured)):
        return str(error)
    cause = _cause(_root(error)) or type(error).__name__
    return f"the proxy failed: {cause}" if isinstance(error, requests.exceptions.ProxyError) else cause


def is_timeout(error: BaseException) -> bool:
    return isinstance(_root(error), _TIMEOUTS)


def is_dropped(error: BaseException) -> bool:
    """Whether the server ended the connection in the middle of an exchange."""
    return isinstance(_root(error), (*_CUT_SHORT, ConnectionResetError))


def _root(error: BaseException) -> BaseException:
    """Find the innermost error that we have words for."""
    root: BaseException = error
    link: BaseException | None = error
    while link:
        root = link if _cause(link) else root
        # urllib3 passes some causes on as arguments.
        inner = (link.__cause__, link.__context__, *link.args, getattr(link, "reason", None))
        link = next((cause for cause in inner if isinstance(cause, BaseException)), None)
    return root


def _cause(error: BaseException) -> str | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        absent = [path for path in configured_trust(os.environ).authorities if not os.path.exists(path)]
        fix = "for a private CA, set REQUESTS_CA_BUNDLE"
        if absent:
            fix = f"the CA bundle {absent[0]} does not exist"
        return f"TLS error: {error.verify_message}; {fix}"
    if isinstance(error, ssl.SSLError) and "CERTIFICATE_REQUIRED" in str(error):
        return "TLS error: the server wants a client certificate; set PIP_CLIENT_CERT"
    if isinstance(error, ssl.SSLError):
        return f"TLS error: {error.reason or 'the handshake failed'}"
    if type(error).__name__ == "CertificateError":
        return "TLS error: the certificate is for another host"
    for classes, words in _WORDS.items():
        if isinstance(error, classes):
            return words
    if isinstance(error, ConnectionError):
        return (error.strerror or "connection closed").lower()
    if bundle := re.search(r"CA certificate bundle, invalid path: (.*)", str(error)):
        return f"the CA bundle {bundle[1]} does not exist"
    if tunnel := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return f"HTTP {tunnel[1]}"
    return error.strerror.lower() if isinstance(error, OSError) and isinstance(error.strerror, str) else None
