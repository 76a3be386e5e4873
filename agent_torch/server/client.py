"""Calls to the API server that clearml.conf names, or that a running agent has logged in to."""

from __future__ import annotations

import base64
import functools
import json
import os
import re
import time
from typing import Any, Callable, Mapping, Sequence, TypeVar
from urllib.parse import urljoin

import attrs
import requests

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError, InstallError
from agent_torch.net.http import REQUEST_ERRORS, PlainSession, describe
from agent_torch.settings import values

OLDEST_SERVER, OLDEST_API = "1.13", (2, 27)
TIMEOUT = 20
# The agent's own calls go on for about as long.
AGENTS_PATIENCE = 8 * 3600

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 15
# The redirects that keep a request's method and body.
_REDIRECTS = (307, 308)
_MAX_REDIRECTS = 5
_MAX_REPLY_BYTES = 64 * 1024 * 1024
_SET_UP = "run `clearml-agent init`, or give --config a clearml.conf with an `api` block"

Row = Mapping[str, Any]
_Result = TypeVar("_Result")


class ServerBusy(InstallError):
    """The server has answered with a fault of its own, which may pass."""


class CallRefused(InputError):
    """The server has understood a call, and will not do it. ``code`` is its number for the reason."""

    code: object = None


@attrs.frozen(kw_only=True)
class Client:
    """Calls one server.

    headers: gives those that authorise a call.
    verify: False, a CA bundle, or None for the usual ones.
    api_version: the server's, where an agent has learnt it.
    patience: for how many seconds ``insist`` goes on, even while the server cannot be reached.
    """

    url: str = attrs.field(repr=False)
    headers: Callable[[], Mapping[str, str]] = attrs.field(repr=False)
    verify: bool | str | None = None
    api_version: tuple[int, ...] = OLDEST_API
    patience: float = 0

    def call(self, endpoint: str, **body: Any) -> Mapping[str, Any]:
        """Raises InstallError if the server fails or cannot be reached, and InputError if it refuses."""
        return self._data(endpoint, *self._post(endpoint, json.dumps(body), "application/json"))

    def call_batch(self, endpoint: str, items: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        lines = "\n".join(map(json.dumps, items))
        return self._data(endpoint, *self._post(endpoint, lines, "application/json-lines"))

    def _data(self, endpoint: str, status: int, reply: Any) -> Mapping[str, Any]:
        if status in (401, 403):
            raise InputError(f"{self} refused the credentials (HTTP {status})", _SET_UP)
        if status == 429 or status >= 500:
            raise ServerBusy(f"{self} failed with HTTP {status}")
        if status != 200 and (reason := text_at(reply, "meta.result_msg")):
            hints = [f"agent-torch needs ClearML Server {OLDEST_SERVER} or later"] if status == 404 else []
            refusal = CallRefused(f"{self} refused {endpoint}: {reason[:200]}", *hints)
            refusal.code = value_at(reply, "meta.result_subcode")
            raise refusal
        data = value_at(reply, "data")
        if status != 200 or not isinstance(data, Mapping):
            raise InputError(
                f"{self} does not answer {endpoint} as an API server would (HTTP {status})",
                "api.api_server is not the address of the web pages: its port is usually 8008",
            )
        return data

    def insist(self, endpoint: str, **body: Any) -> Mapping[str, Any]:
        """Call, and again for some seconds while the server is busy. The call must bear repeating."""
        return self.retrying(lambda: self.call(endpoint, **body))

    def find(self, things: str, fields: Sequence[str], *, once: bool = False, **query: Any) -> list[Row]:
        """List the tasks, queues or projects that match, hidden ones too. It insists, unless ``once``."""
        ask = self.call if once else self.insist
        return rows_at(ask(f"{things}.get_all", only_fields=fields, search_hidden=True, **query), things)

    def find_all(
        self, things: str, fields: Sequence[str], page_size: int, limit: int, **query: Any
    ) -> list[Row]:
        """Find page after page, up to ``limit`` rows."""
        rows: list[Row] = []
        for page in range(limit // page_size):
            rows += self.find(things, fields, page=page, page_size=page_size, **query)
            if len(rows) < (page + 1) * page_size:
                break
        return rows

    def retrying(self, action: Callable[[], _Result]) -> _Result:
        passing = InstallError if self.patience else ServerBusy
        pause, time_left = _FIRST_PAUSE, self.patience or 3
        while time_left > 0:
            try:
                return action()
            except passing:
                time.sleep(pause)
            time_left -= pause
            pause = min(2 * pause, _LONGEST_PAUSE)
        return action()

    def _post(self, endpoint: str, body: str, content_type: str) -> tuple[int, Any]:
        url = f"{self.url}/{endpoint}"
        options: dict[str, Any] = {"timeout": TIMEOUT, "allow_redirects": False, "stream": True}
        headers = {**self.headers(), "Content-Type": content_type}

        # Not plain headers, which an entry in netrc would replace.
        def auth(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers.update(headers)
            return request

        try:
            # pip's proxy and trusted hosts are for indexes, and must not see the token.
            with PlainSession() as session:
                for _ in range(_MAX_REDIRECTS):
                    with session.post(url, data=body, auth=auth, verify=self.verify, **options) as reply:
                        content = reply.raw.read(_MAX_REPLY_BYTES, decode_content=True)
                    if not reply.is_redirect:
                        break
                    url = self._redirected(session, url, reply)
        except REQUEST_ERRORS as error:
            raise InstallError(f"cannot reach {self}: {describe(error)}") from None
        try:
            return reply.status_code, json.loads(content)
        except (ValueError, RecursionError):
            return reply.status_code, None

    def _redirected(self, session: requests.Session, url: str, reply: requests.Response) -> str:
        """The address to ask next. The token goes to no other server."""
        target = urljoin(url, reply.headers["Location"])
        is_elsewhere = session.should_strip_auth(url, target)  # type: ignore[no-untyped-call]
        if is_elsewhere or reply.status_code not in _REDIRECTS:
            raise InputError(
                f"{self} redirects to {hide_credentials(target.partition('?')[0])}",
                "if the API server has moved there, put its new address in api.api_server",
            )
        return target

    def __str__(self) -> str:
        return f"the ClearML server at {hide_credentials(self.url)}"


def log_in(config: Mapping[str, Any]) -> Client:
    """Log in as an agent with this configuration would. Variables beat the file."""
    url = _variable("API_HOST") or text_at(config, "api.api_server", "api.host")
    if not url:
        raise InputError("no ClearML server is configured", _SET_UP)
    if not re.match(r"https?://", url):
        raise InputError("the address of the ClearML server must start with https:// or http://", _SET_UP)
    access, secret = (
        _variable(f"API_{key.upper()}") or value_at(config, f"api.credentials.{key}")
        for key in ("access_key", "secret_key")
    )
    client = functools.partial(
        Client, url=url.rstrip("/"), verify=verification(value_at(config, "api.verify_certificate"))
    )
    token = _variable("AUTH_TOKEN")
    if not token:
        if not (access and secret):
            raise InputError("no credentials for the ClearML server are configured", _SET_UP)
        basic = {"Authorization": "Basic " + base64.b64encode(f"{access}:{secret}".encode()).decode()}
        token = client(headers=lambda: basic).call("auth.login").get("token")
    return client(headers=lambda: {"Authorization": f"Bearer {token}"})


def verification(setting: object) -> bool | str | None:
    """Read ``api.verify_certificate``, or the variable that overrules it."""
    setting = _variable("API_HOST_VERIFY_CERT") or setting
    if setting is None:
        return None
    try:
        return None if values.boolean(setting) else False
    except ValueError:
        return os.path.expanduser(str(setting))


def value_at(tree: Any, path: str) -> Any:
    """The value at a dotted path; None where any part is absent."""
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree


def text_at(tree: Any, *paths: str) -> str:
    """The text at the first of the paths that has any. A list stands for its lines."""
    for path in paths:
        if value := value_at(tree, path):
            return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
    return ""


def rows_at(tree: Any, path: str) -> list[Row]:
    found = value_at(tree, path)
    return [row for row in found if isinstance(row, Mapping)] if isinstance(found, list) else []


def exactly(name: str) -> str:
    """The server takes a name as a pattern."""
    return f"^{re.escape(name)}$"


def _variable(name: str) -> str | None:
    return os.environ.get(f"CLEARML_{name}") or os.environ.get(f"TRAINS_{name}")
