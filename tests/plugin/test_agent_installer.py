import pytest

from agent_torch.model.line import Option, option_line, requirement_line
from agent_torch.plugin import agent_installer


def split(lines):
    return [[line.code for line in part] for part in agent_installer.split(lines)]


def read(text, folder=None):
    return agent_installer.read_section(text, folder).flattened()


def test_what_we_wrote_goes_around_the_agents_parser():
    ours = [
        option_line(Option("--find-links", "file:///page.html")),
        option_line(Option("--extra-index-url", "https://me:pw@mirror.test/cu126")),
        requirement_line("torch", url="https://mirror.test/torch-2.4.0-py3-none-any.whl", extras=["extra"]),
        requirement_line("libtpu", "==0.0.17"),
        requirement_line("numpy", "<2", constraint=True),
    ]
    assert agent_installer.split(ours) == (ours, [])


def test_the_tasks_other_lines_go_through_it_without_comments():
    theirs = [
        "numpy<2",
        "other @ https://other.test/other-1-py3-none-any.whl",
        "torch @ git+https://git.test/pytorch",
        "-e .",
        "--extra-index-url https://other.test/simple",
    ]
    assert split(read("".join(f"{line}  # a; b\n" for line in theirs))) == [[], theirs]


def test_options_that_the_agent_has_always_ignored_stay_ignored():
    assert split(read("-i https://private.test/simple\n-f https://private.test/wheels\n--no-index\n")) == [
        [],
        [],
    ]


def test_includes_are_read_in_place_and_constraints_go_around_the_parser(tmp_path):
    (tmp_path / "deps").mkdir()
    (tmp_path / "deps" / "a.txt").write_text("one\n-c limits.txt\n")
    (tmp_path / "deps" / "limits.txt").write_text("one<2\n")
    lines = read("-r deps/a.txt\ntwo \\\n  >=2\n-r deps/a.txt", tmp_path)
    assert split(lines) == [["one<2"], ["one", "two   >=2"]]


def test_a_missing_include_is_skipped_aloud_and_line_numbers_stay(tmp_path):
    document = agent_installer.read_section("-r gone.txt\na", tmp_path)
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
    assert agent_installer.may_name_torch(read(text, tmp_path)) is expected
