import base64
import json

import pytest

from agent_torch.fleet.deployment import Deployment
from agent_torch.model.errors import InputError, InstallError
from tests.support.agent_server import ApiServer


def task_requirements(task, config):
    return Deployment(config, {}).tasks.named(task).demands.pip


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def server(home):
    with ApiServer(home) as server:
        configure(home, server.url)
        yield server


def configure(home, url, more=""):
    api = {"api_server": url, "credentials": {"access_key": "me", "secret_key": "s3cret"}}
    (home / "clearml.conf").write_text(f"api: {json.dumps(api)}\n{more}")


def answer_with(index, reply):
    """Let the loopback index take POST requests. ``reply(handler)`` answers them."""

    class Handler(index.RequestHandlerClass):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            reply(self)

    index.RequestHandlerClass = Handler


@pytest.mark.parametrize(
    "stored", ["torch==2.4.0\r\nnumpy", ["torch==2.4.0", "numpy"]], ids=["text", "lines"]
)
def test_the_pip_section_comes_from_the_server_in_clearml_conf(server, stored):
    assert task_requirements(server.add_task(stored).id, None) == "torch==2.4.0\nnumpy\n"


def test_the_first_requirements_count_where_the_agent_would_take_them(server, home):
    task = server.add_task({"pip": "torch==2.4.0", "org_pip": "torch"})
    assert task_requirements(task.id, None) == "torch==2.4.0\n"
    configure(home, server.url, "agent.package_manager.force_original_requirements: true")
    assert task_requirements(task.id, None) == "torch\n"


def test_the_agents_own_variable_for_a_key_counts(server, monkeypatch):
    task = server.add_task({"pip": "torch==2.4.0", "org_pip": "torch"})
    monkeypatch.setenv("CLEARML_AGENT__AGENT__PACKAGE_MANAGER__FORCE_ORIGINAL_REQUIREMENTS", "1")
    assert task_requirements(task.id, None) == "torch\n"


def test_requirements_that_the_agent_would_skip_are_not_passed_off_as_the_tasks(server, home):
    configure(home, server.url, "agent.package_manager.force_repo_requirements_txt: true")
    assert task_requirements(server.add_task("torch").id, None) == ""


def test_clearml_conf_is_laid_over_trains_conf(server, home):
    configure(home, "not this one")
    (home / "clearml.conf").rename(home / "trains.conf")
    (home / "clearml.conf").write_text(f'api.api_server: "{server.url}"')
    assert task_requirements(server.add_task("torch").id, None) == "torch\n"


def test_the_file_may_be_named_and_variables_beat_it(server, home, monkeypatch):
    task = server.add_task("torch")
    other = (home / "clearml.conf").rename(home / "other.conf")
    assert task_requirements(task.id, str(other)) == "torch\n"
    monkeypatch.setenv("CLEARML_CONFIG_FILE", str(other))
    assert task_requirements(task.id, None) == "torch\n"
    other.write_text('api.api_server: "not this one"')
    for name, value in {"HOST": server.url, "ACCESS_KEY": "me", "SECRET_KEY": "s3cret"}.items():
        monkeypatch.setenv(f"CLEARML_API_{name}", value)
    assert task_requirements(task.id, None) == "torch\n"


def test_the_keys_buy_a_token_and_netrc_does_not_replace_it(index, home):
    seen = []

    def reply(handler):
        seen.append((handler.path, handler.headers["Authorization"]))
        data = {"token": "t0ken", "tasks": [{"script": {"requirements": {"pip": "torch"}}}]}
        handler.reply(200, json.dumps({"data": data}).encode())

    answer_with(index, reply)
    configure(home, index.origin)
    (home / ".netrc").write_text("machine 127.0.0.1 login other password other")
    task_requirements("abc", None)
    basic = base64.b64encode(b"me:s3cret").decode()
    assert seen == [("/auth.login", f"Basic {basic}"), ("/tasks.get_all", "Bearer t0ken")]


def test_an_unknown_task_and_what_is_no_id_are_told_apart(server):
    with pytest.raises(InputError, match="has no task abc"):
        task_requirements("abc", None)

    with pytest.raises(InputError, match="is not a task ID"):
        task_requirements("../x", None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "no ClearML server is configured"),
        ("api.api_server: localhost", "must start with https://"),
        ('api.api_server: "http://127.0.0.1"', "no credentials"),
    ],
)
def test_a_configuration_that_falls_short_says_how(home, config, message):
    (home / "clearml.conf").write_text(config)
    with pytest.raises(InputError, match=message):
        task_requirements("abc", None)


@pytest.mark.parametrize(
    ("status", "body", "error", "message"),
    [
        (401, b"{}", InputError, "refused the credentials"),
        (200, b"<html>ClearML</html>", InputError, "usually 8008"),
        (200, b'{"data": []}', InputError, "usually 8008"),
        (302, b"", InputError, "redirects to"),
        (503, b"", InstallError, "HTTP 503"),
    ],
)
def test_a_server_that_fails_gets_an_error_without_credentials(index, home, status, body, error, message):
    answer_with(index, lambda handler: handler.reply(status, body, {"Location": "/elsewhere"}))
    configure(home, index.origin.replace("://", "://proxy:s3cret@"))
    with pytest.raises(error, match=message) as raised:
        task_requirements("abc", None)
    assert "s3cret" not in str(raised.value)


def test_a_server_that_hangs_up_is_a_failed_download(index, home):
    answer_with(index, lambda handler: setattr(handler, "close_connection", True))
    configure(home, index.origin)
    with pytest.raises(InstallError, match="cannot reach the ClearML server"):
        task_requirements("abc", None)
