import json

import attrs
import pytest

from agent_torch.cli.main import main
from agent_torch.fleet.profiles import WorkerProfile, own_settings, tag_of
from agent_torch.model.python_choice import Pythons
from agent_torch.model.settings import Settings
from agent_torch.worker.description import load_worker
from tests.support.agent_server import ApiServer
from tests.support.releases import add_package, publish_fleet_releases

OLD_DRIVER = '{ like: a100, driver: "470.182.03" }'


@attrs.frozen
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def origin(index, monkeypatch):
    """An index with three releases, which the settings name."""
    publish_fleet_releases(index)
    add_package(index, "filelock")
    monkeypatch.setenv("AGENT_TORCH_INDEX_URL", index.url)
    for name, url in index.other_hosts.items():
        monkeypatch.setenv(name, url)
    return index


@pytest.fixture
def cli(origin, tmp_path, monkeypatch, capsys):
    """Run the command in a folder of its own. ``fleet`` and ``requirements`` become files there.

    Only the stack is judged, which takes no uv, unless the list is to be ``checked``.
    """
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fleet=None, requirements=None, checked=False):
        for name, text in {"fleet.conf": fleet, "requirements.txt": requirements}.items():
            if text is not None:
                (tmp_path / name).write_text(text)
        if arguments[0] in ("matrix", "enqueue") and not checked:
            arguments += ("--no-check",)
        return Result(main(arguments), *capsys.readouterr())

    return run


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A ClearML server, which the user's own clearml.conf names."""
    monkeypatch.setenv("HOME", str(tmp_path))
    with Site(tmp_path) as server:
        server.configure()
        yield server


class Site(ApiServer):
    def configure(self, more=""):
        api = {"api_server": self.url, "credentials": {"access_key": "me", "secret_key": "s3cret"}}
        (self.folder / "clearml.conf").write_text(f"api: {json.dumps(api)}\n{more}")

    def add_worker(self, name, like, *queues, **traits):
        """Register a worker as its daemon would. ``like`` is None for one without the plugin."""
        tags = [tag_of(published(like, **traits))] if like else []
        self.call("workers.register", worker=name, queues=list(map(self.queue_id, queues)), tags=tags)


def published(like, pythons=("3.11",), leaves_tasks=True, **traits):
    worker = load_worker(like) if isinstance(like, str) else like
    traits = {"leaves_tasks": leaves_tasks, "ranks_tasks": True, **traits}
    return WorkerProfile(worker, own_settings(Settings()), Pythons(installed=tuple(pythons)), **traits)
