import pytest

from agent_torch.model.line import Option, option_line, requirement_line
from agent_torch.plugin import install_manager
from agent_torch.plugin.task import read_section


def split(lines):
    return [[line.code for line in part] for part in install_manager.split(lines)]


def read(text, folder=None):
    return read_section(text, folder).flattened()


def test_options_urls_and_the_stack_go_around_the_agents_parser():
    around = [
        option_line(Option("--find-links", "file:///page.html")),
        option_line(Option("--index-url", "https://me:pw@private.test/simple")),
        requirement_line("own", url="https://own.test/own-1-py3-none-any.whl", extras=["extra"]),
        requirement_line("libtpu", "==0.0.17"),
        requirement_line("numpy", "<2", constraint=True),
    ]
    assert install_manager.split(around) == (around, [], [])


def test_plain_lines_go_through_it_without_comments_and_sources_come_last():
    last = ["torch @ git+https://git.test/pytorch", "-e .", "-e git+file:///repository#egg=own"]
    text = "".join(f"{line}  # a; b\n" for line in [*last, "numpy<2"])
    assert split(read(text)) == [[], ["numpy<2"], last]


def test_includes_are_read_in_place_and_constraints_go_around_the_parser(tmp_path):
    (tmp_path / "deps").mkdir()
    (tmp_path / "deps" / "a.txt").write_text("one\n-c limits.txt\n")
    (tmp_path / "deps" / "limits.txt").write_text("one<2\n")
    lines = read("-r deps/a.txt\ntwo \\\n  >=2\n-r deps/a.txt", tmp_path)
    assert split(lines) == [["one<2"], ["one", "two   >=2"], []]


def test_a_missing_include_is_skipped_aloud_and_line_numbers_stay(tmp_path):
    document = read_section("-r gone.txt\na", tmp_path)
    assert [line.location for line in document.flattened()] == ["requirements:2"]
    assert "skipped `-r gone.txt`" in document.findings[0].message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Torch_XLA", True),
        ("https://a.test/torch-2.0-py3-none-any.whl", True),
        ("-r with.txt", True),
        ("-r https://a.test/unread.txt", True),
        ("-r without.txt\ntorchmetrics\n# torch", False),
    ],
)
def test_whether_a_list_may_name_torch(tmp_path, text, expected):
    for name, content in {"with.txt": "torch", "without.txt": "six"}.items():
        (tmp_path / name).write_text(content)
    assert install_manager.may_name_torch(read(text, tmp_path)) is expected
