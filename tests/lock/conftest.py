import pytest

from agent_torch.cli.main import main
from tests.fleet.conftest import Result
from tests.support.releases import publish_releases


@pytest.fixture
def run(index, tmp_path, monkeypatch, capsys):
    publish_releases(index, "cp311")
    for name, value in index.other_hosts.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AGENT_TORCH_INDEX_URL", index.url)
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments):
        (tmp_path / "requirements.txt").write_text(text)
        command, *rest = arguments or ("resolve", "--check", "--worker", "cpu")
        return Result(main([command, "requirements.txt", *rest]), *capsys.readouterr())

    return run
