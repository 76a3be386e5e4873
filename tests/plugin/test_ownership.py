"""Which lists go to the agent as they are, and which may be cached."""

import pytest

from agent_torch.environment.uv import default_index
from agent_torch.model.settings import Settings
from agent_torch.plugin.install_manager import agent_would_lose, may_change
from agent_torch.record.formats import read_document

SETTINGS = Settings(index_url=("https://mirror.test/whl",))


def read(text, folder=None):
    return read_document(text, folder=folder).flattened()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-i https://private.test/simple", True),
        ("-f https://private.test/wheels", True),
        ("--no-index", True),
        ("six --hash=sha256:00", True),
        ("six @ https://private.test/six-1-py3-none-any.whl#sha256=00", True),
        ("six\n--extra-index-url https://private.test/simple", False),
        (f"-i {default_index()}", False),
        ("-i https://mirror.test/whl/cu126", False),
        ("--index-url https://download.pytorch.org/whl/cu126", False),
    ],
)
def test_what_the_agents_parser_would_lose(text, expected):
    assert agent_would_lose(read(text), SETTINGS) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("git+https://git.test/ops@main", True),
        ("https://git.test/ops/archive/main.zip", True),
        ("-e ./ops", True),
        ("./ops-1-py3-none-any.whl", True),
        ("ops @ https://own.test/ops-1-py3-none-any.whl", False),
        ("ops @ file:///no/such/conda-bld/ops/work", False),
        ("ops==1", False),
    ],
)
def test_which_sources_may_change(tmp_path, text, expected):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops-1-py3-none-any.whl").touch()
    assert [may_change(line) for line in read(text, tmp_path)] == [expected]
