"""The one place that makes a requests session. Import it late: requests takes longer than a warm run."""

from __future__ import annotations

import os
import re
import socket
import ssl
import time
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, IncompleteRead
from typing import Iterator, Mapping
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import requests
import urllib3
from requests.auth import HTTPBasicAuth

from agent_torch import __version__
from agent_torch.model.settings import Settings
from agent_torch.net.hosts import Hosts, host_of

MAX_REDIRECTS = 10
# What a request, or reading its body, can raise. requests' own errors are OSErrors, but it lets some of
# urllib3's and http.client's through, and a ValueError for a malformed address or header.
REQUEST_ERRORS = (OSError, ValueError, urllib3.exceptions.HTTPError, HTTPException)
_TIMEOUTS = (socket.timeout, requests.Timeout)
_CUT_SHORT = (requests.exceptions.ChunkedEncodingError, IncompleteRead)


class RefusedRedirect(requests.RequestException):
    """A redirect that would weaken the connection."""


class ForeignRedirect(RefusedRedirect):
    """A redirect to a host that the settings do not name."""


class Session(requests.Session):
    """Proxies, netrc and CA bundles work as they do for pip. Use one per thread, and close it.

    Give it URLs without credentials: it adds those of the configured address on the same server, also
    after a redirect, and to no other. With ``named_hosts_only``, redirects stay on the settings' hosts.
    """

    def __init__(self, settings: Settings, *, named_hosts_only: bool = False) -> None:
        super().__init__()
        self._hosts = Hosts(settings)
        self._named_hosts_only = named_hosts_only
        self.max_redirects = MAX_REDIRECTS
        # PyTorch's file host has refused the default names of HTTP libraries, and devpi gives its
        # pages at an index's plain address only to a client that mentions an installer.
        self.headers["User-Agent"] = f"agent-torch/{__version__} (like pip/24)"
        # requests prefers REQUESTS_CA_BUNDLE and CURL_CA_BUNDLE to this.
        self.verify = os.environ.get("PIP_CERT") or os.environ.get("SSL_CERT_FILE") or True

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
        info = self._hosts.user_info(request.url or "")
        if info:
            user, _, password = info.partition(":")
            HTTPBasicAuth(unquote_to_bytes(user), unquote_to_bytes(password))(request)
        return request


def header_number(headers: Mapping[str, str], name: str) -> int | None:
    value = headers.get(name, "").strip()
    return int(value) if re.fullmatch(r"[0-9]{1,18}", value) else None


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks us to wait, as a number or as a date; 0 if it does not ask."""
    try:
        date = parsedate_tz(headers.get("Retry-After", ""))
        return max(mktime_tz(date) - time.time(), 0) if date else header_number(headers, "Retry-After") or 0
    except (ValueError, OverflowError, IndexError):
        return 0


def describe(error: BaseException) -> str:
    """One of ``REQUEST_ERRORS`` in a few words, which hold no URL and so no credentials."""
    if isinstance(error, RefusedRedirect):
        return str(error)
    cause = _cause(_root(error)) or type(error).__name__
    return f"the proxy failed: {cause}" if isinstance(error, requests.exceptions.ProxyError) else cause


def is_timeout(error: BaseException) -> bool:
    return isinstance(_root(error), _TIMEOUTS)


def is_dropped(error: BaseException) -> bool:
    """Whether the server ended the connection in the middle of an exchange."""
    return isinstance(_root(error), (*_CUT_SHORT, ConnectionResetError))


def _root(error: BaseException) -> BaseException:
    """The innermost error that we have words for."""
    return next(filter(_cause, reversed(list(_chain(error)))), error)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _cause(error: BaseException) -> str | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS error: {error.verify_message}; for a private CA, set REQUESTS_CA_BUNDLE"
    if isinstance(error, ssl.SSLError):
        return f"TLS error: {error.reason or 'the handshake failed'}"
    if isinstance(error, _TIMEOUTS):
        return "timed out"
    if isinstance(error, socket.gaierror):
        return "unknown host"
    if isinstance(error, requests.TooManyRedirects):
        return "too many redirects"
    if isinstance(error, _CUT_SHORT):
        return "the reply was cut short"
    if isinstance(error, requests.exceptions.ContentDecodingError):
        return "the reply cannot be decompressed"
    if isinstance(error, ValueError):
        return "a malformed address"
    if isinstance(error, ConnectionError):
        return (error.strerror or "connection closed").lower()
    if tunnel := re.match(r"Tunnel connection failed: (\d+)", str(error)):
        return f"HTTP {tunnel[1]}"
    if str(error).startswith("Could not find a suitable TLS CA"):
        return "the CA bundle that the environment names does not exist"
    return error.strerror.lower() if isinstance(error, OSError) and isinstance(error.strerror, str) else None
