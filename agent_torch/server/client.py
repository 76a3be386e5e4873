"""Calls to the API server that clearml.conf names, or that a running agent has logged in to."""

from __future__ import annotations

import base64
import functools
import json
import os
import re
import time
from typing import Any, Callable, Mapping, TypeVar

import attrs
import requests

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError, InstallError
from agent_torch.net.http import REQUEST_ERRORS, PlainSession, describe
from agent_torch.settings import values

_TIMEOUT = 20
_RETRY_PAUSES = (0.2, 0.5, 1, 2)
_PATIENT_PAUSES = (*_RETRY_PAUSES, 4, 8, 15, 30)
_MAX_REPLY_BYTES = 64 * 1024 * 1024
_SET_UP = "run `clearml-agent init`, or give --config a clearml.conf with an `api` block"

_Result = TypeVar("_Result")


class ServerBusy(InstallError):
    """The server has answered with a fault of its own, which may pass."""


class CallRefused(InputError):
    """The server has understood a call, and will not do it. ``code`` is its number for the reason."""

    code: object = None


@attrs.frozen(kw_only=True)
class Client:
    """headers: gives those that authorise a call. verify: False, a CA bundle, or None for the usual ones.

    is_patient: whether ``insist`` goes on for a minute, and also while the server cannot be reached.
    """

    url: str = attrs.field(repr=False)
    headers: Callable[[], Mapping[str, str]] = attrs.field(repr=False)
    verify: bool | str | None = None
    is_patient: bool = False

    def call(self, endpoint: str, **body: Any) -> Mapping[str, Any]:
        """Raises InstallError if the server fails or cannot be reached, and InputError if it refuses."""
        status, reply = self._post(endpoint, body)
        if status in (401, 403):
            raise InputError(f"{self} refused the credentials (HTTP {status})", _SET_UP)
        if status == 429 or status >= 500:
            raise ServerBusy(f"{self} failed with HTTP {status}")
        if status != 200 and (reason := value_at(reply, "meta.result_msg")):
            refusal = CallRefused(f"{self} refused {endpoint}: {str(reason)[:200]}")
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

    def retrying(self, action: Callable[[], _Result]) -> _Result:
        passing = InstallError if self.is_patient else ServerBusy
        for pause in _PATIENT_PAUSES if self.is_patient else _RETRY_PAUSES:
            try:
                return action()
            except passing:
                time.sleep(pause)
        return action()

    def _post(self, endpoint: str, body: Mapping[str, Any]) -> tuple[int, Any]:
        options: dict[str, Any] = {"timeout": _TIMEOUT, "allow_redirects": False, "stream": True}
        auth = _Headers(self.headers())
        try:
            # pip's proxy and trusted hosts are for indexes, and must not see the token.
            with PlainSession() as session:
                url = f"{self.url}/{endpoint}"
                reply = session.post(url, json=body, auth=auth, verify=self.verify, **options)
                with reply:
                    content = reply.raw.read(_MAX_REPLY_BYTES, decode_content=True)
        except REQUEST_ERRORS as error:
            raise InstallError(f"cannot reach {self}: {describe(error)}") from None
        try:
            return reply.status_code, json.loads(content)
        except (ValueError, RecursionError):
            return reply.status_code, None

    def __str__(self) -> str:
        return f"the ClearML server at {hide_credentials(self.url)}"


class _Headers(requests.auth.AuthBase):
    """Not plain headers, which an entry in netrc would replace."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(self._headers)
        return request


def log_in(config: Mapping[str, Any]) -> Client:
    """Log in as an agent with this configuration would. Variables beat the file."""
    url = _variable("API_HOST") or value_at(config, "api.api_server") or value_at(config, "api.host")
    if not url:
        raise InputError("no ClearML server is configured", _SET_UP)
    if not re.match(r"https?://", str(url)):
        raise InputError("the address of the ClearML server must start with https:// or http://", _SET_UP)
    access, secret = (
        _variable(f"API_{key.upper()}") or value_at(config, f"api.credentials.{key}")
        for key in ("access_key", "secret_key")
    )
    token = _variable("AUTH_TOKEN")
    if not token and not (access and secret):
        raise InputError("no credentials for the ClearML server are configured", _SET_UP)

    client = functools.partial(
        Client, url=str(url).rstrip("/"), verify=verification(value_at(config, "api.verify_certificate"))
    )
    if not token:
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


def rows_at(tree: Any, path: str) -> list[Mapping[str, Any]]:
    found = value_at(tree, path)
    return [row for row in found if isinstance(row, Mapping)] if isinstance(found, list) else []


def exactly(name: str) -> str:
    """The server takes a name as a pattern."""
    return f"^{re.escape(name)}$"


def _variable(name: str) -> str | None:
    return os.environ.get(f"CLEARML_{name}") or os.environ.get(f"TRAINS_{name}")
