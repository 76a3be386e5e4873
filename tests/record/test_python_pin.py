"""What a file, and the ``.python-version`` beside it, say of the record's Python."""

import pytest

from agent_torch.record.formats import read_file
from agent_torch.record.python_pin import pinned_release, with_pin_beside
from agent_torch.worker.description import load_worker


@pytest.mark.parametrize(
    ("text", "release"),
    [
        ("3.12\n", "3.12"),
        ("# pinned\n\n3.9.18\r\n3.11\r\n", "3.9"),
        ("cpython@3.10", "3.10"),
        *((other, "") for other in ("", "system", "pypy3.10", "3.13t", "3.11.7/envs/mine", "2.7.18")),
    ],
)
def test_a_pin_names_a_release(tmp_path, text, release):
    (tmp_path / "pin").write_text(text)
    assert pinned_release(tmp_path / "pin") == release


@pytest.mark.parametrize(
    ("text", "release"),
    [
        ("plain", "3.10"),
        ("dependencies: [python=3.9, numpy]", "3.9"),
        ('[project]\nname = "a"\nrequires-python = ">=3.9"', "3.10"),
        ('[project]\nname = "a"\nrequires-python = ">=3.11"', ""),
        ('[tool.poetry.dependencies]\npython = "~3.9 || ^3.11"', ""),
    ],
)
def test_a_pin_counts_where_the_file_allows_it_and_names_no_other(tmp_path, text, release):
    (tmp_path / ".python-version").write_text("3.10\n")
    (path := tmp_path / "record").write_text(text)
    record = with_pin_beside(path, read_file(path))
    assert record.recorded_python.release == release
    assert record.for_worker(load_worker("cpu")).recorded_python.release == release
