"""The requirements of a ClearML task, from the server that clearml.conf names."""

from __future__ import annotations

import functools
import json
import os
import re
from typing import Any, Mapping

import attrs
import requests

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError, InstallError
from agent_torch.model.files import MAX_FILE_BYTES, decode
from agent_torch.model.settings import Settings
from agent_torch.net.http import REQUEST_ERRORS, Session, describe
from agent_torch.settings import values
from agent_torch.settings.hocon import read_hocon
from agent_torch.settings.layers import package_manager_section, with_config_variables
from agent_torch.settings.load import agent_config_files

_TIMEOUT = 20
_SET_UP = "run `clearml-agent init`, or give --config a clearml.conf with an `api` block"
_GIVE_THE_FILE = "an agent would install its repository's requirements.txt: give that file instead"


@attrs.frozen(kw_only=True)
class _Server:
    """verify: False, a CA bundle, or None for the usual ones."""

    url: str = attrs.field(repr=False)
    keys: tuple[str, str] | None = attrs.field(repr=False)
    token: str | None = attrs.field(repr=False)
    verify: bool | str | None

    def __str__(self) -> str:
        return f"the ClearML server at {hide_credentials(self.url)}"


def task_requirements(task_id: str, config_file: str | None) -> str:
    """The pip lines that an agent with this configuration would install for the task."""
    task_id = task_id.strip()
    if not re.fullmatch(r"[\w-]{1,128}", task_id, re.ASCII):
        raise InputError(
            f"{hide_credentials(task_id)[:80]!r} is not a task ID", "copy it from the task's page"
        )
    files = map(read_hocon, agent_config_files(config_file, os.environ))
    config: Mapping[str, Any] = functools.reduce(_merged, files, {})
    section = with_config_variables(package_manager_section(config), os.environ)
    if _is_on(section.get("force_repo_requirements_txt")):
        raise InputError(
            "force_repo_requirements_txt is set, so an agent would not read the task's requirements",
            _GIVE_THE_FILE,
        )
    server = _server(config)
    with Session(Settings(), verify=server.verify) as session:
        token = server.token or _call(session, server, "auth.login", {}, server.keys).get("token")
        query = {"id": [task_id], "only_fields": ["script.requirements"], "search_hidden": True}
        tasks = _call(session, server, "tasks.get_all", query, _Bearer(str(token))).get("tasks")
    if not tasks or not isinstance(tasks, list):
        raise InputError(
            f"{server} has no task {task_id}", "check the ID, and the workspace of the credentials"
        )
    lines = _at(tasks[0], "script.requirements.pip")
    if _is_on(section.get("force_original_requirements")):
        lines = _at(tasks[0], "script.requirements.org_pip") or lines
    text = "\n".join(map(str, lines)) if isinstance(lines, list) else str(lines or "")
    if not text.strip():
        raise InputError(
            f"task {task_id} records no pip requirements",
            _GIVE_THE_FILE,
        )
    return decode(f"{text.rstrip()}\n".encode(errors="replace"), f"task {task_id}")


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, Mapping) and isinstance(later, Mapping):
        return {**earlier, **{key: _merged(earlier.get(key), value) for key, value in later.items()}}
    return later


def _is_on(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "on", "1")


def _server(config: Mapping[str, Any]) -> _Server:
    """Variables beat the file, as they do for the agent."""
    url = _variable("API_HOST") or _at(config, "api.api_server") or _at(config, "api.host")
    if not url:
        raise InputError("no ClearML server is configured", _SET_UP)
    if not re.match(r"https?://", str(url)):
        raise InputError("the address of the ClearML server must start with https:// or http://", _SET_UP)
    access, secret = (
        _variable(f"API_{key.upper()}") or _at(config, f"api.credentials.{key}")
        for key in ("access_key", "secret_key")
    )
    token = _variable("AUTH_TOKEN")
    if not token and not (access and secret):
        raise InputError("no credentials for the ClearML server are configured", _SET_UP)
    return _Server(
        url=str(url).rstrip("/"),
        keys=(str(access), str(secret)) if access and secret else None,
        token=token,
        verify=_verification(_variable("API_HOST_VERIFY_CERT") or _at(config, "api.verify_certificate")),
    )


def _verification(setting: object) -> bool | str | None:
    if setting is None:
        return None
    try:
        return None if values.boolean(setting) else False
    except ValueError:
        return os.path.expanduser(str(setting))


def _call(session: Session, server: _Server, endpoint: str, body: Any, auth: Any) -> Mapping[str, Any]:
    try:
        with session.post(
            f"{server.url}/{endpoint}",
            json=body,
            auth=auth,
            timeout=_TIMEOUT,
            allow_redirects=False,
            stream=True,
        ) as reply:
            content = reply.raw.read(MAX_FILE_BYTES, decode_content=True)
    except REQUEST_ERRORS as error:
        raise InstallError(f"cannot reach {server}: {describe(error)}") from None
    if reply.status_code in (401, 403):
        raise InputError(f"{server} refused the credentials (HTTP {reply.status_code})", _SET_UP)
    if reply.status_code == 429 or reply.status_code >= 500:
        raise InstallError(f"{server} failed with HTTP {reply.status_code}")
    try:
        data = _at(json.loads(content), "data")
    except (ValueError, RecursionError):
        data = None
    if reply.status_code != 200 or not isinstance(data, Mapping):
        raise InputError(
            f"{server} does not answer {endpoint} as an API server would (HTTP {reply.status_code})",
            "api.api_server is not the address of the web pages: its port is usually 8008",
        )
    return data


class _Bearer(requests.auth.AuthBase):
    """Not a plain header, which an entry in netrc would replace."""

    def __init__(self, token: str) -> None:
        self._token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def _variable(name: str) -> str | None:
    return os.environ.get(f"CLEARML_{name}") or os.environ.get(f"TRAINS_{name}")


def _at(tree: Any, path: str) -> Any:
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree
