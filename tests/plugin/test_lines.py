import pytest

from agent_torch.plugin import lines


def split(rewritten, recorded="", chosen=()):
    parts = lines.split(lines.flattened(rewritten, None), lines.flattened(recorded, None), chosen)
    return [lines.joined(part).splitlines() for part in parts]


def test_what_we_wrote_goes_around_the_agents_parser():
    ours = [
        "--find-links file:///page.html",
        "--extra-index-url https://me:pw@mirror.test/cu126",
        "torch[extra] @ https://mirror.test/torch-2.4.0-py3-none-any.whl#sha256=00",
        "file:///cache/triton-3.0.0-py3-none-any.whl",
        "libtpu==0.0.17",
    ]
    assert split("\n".join(ours), chosen=["torch", "libtpu"]) == [ours, []]


def test_the_tasks_other_lines_go_through_it_without_comments():
    theirs = [
        "numpy<2",
        "other @ https://other.test/other-1-py3-none-any.whl",
        "torch @ git+https://git.test/pytorch",
        "-e .",
        "--extra-index-url https://other.test/simple",
    ]
    text = "".join(f"{line}  # a; b\n" for line in theirs)
    assert split(text, text, ["torch"]) == [[], theirs]


def test_options_that_the_agent_has_always_ignored_stay_ignored():
    text = "-i https://private.test/simple\n-f https://private.test/wheels\n--no-index\n"
    assert split(text, text) == [[], []]


def test_includes_are_read_in_place_and_constraints_made_absolute(tmp_path):
    (tmp_path / "deps").mkdir()
    (tmp_path / "deps" / "a.txt").write_text("one\n-c limits.txt\n")
    (tmp_path / "deps" / "limits.txt").write_text("one<2\n")
    flat = lines.flattened("-r deps/a.txt\ntwo \\\n  >=2\n-r deps/a.txt", tmp_path)
    assert [line.code for line in flat] == ["one", f"-c {tmp_path.as_uri()}/deps/limits.txt", "two   >=2"]


def test_a_missing_include_is_skipped_aloud_and_line_numbers_stay(tmp_path, capsys):
    (tmp_path / "here.txt").touch()
    assert lines.without_missing_includes("-r gone.txt\n-r here.txt\na", tmp_path) == "\n-r here.txt\na"
    assert "skipped `-r gone.txt`" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Torch_XLA", True),
        ("https://a.test/torch-2.0-py3-none-any.whl", True),
        ("-r with.txt", True),
        ("-r cycle.txt", True),
        ("-r without.txt\ntorchmetrics\n# torch", False),
    ],
)
def test_whether_a_list_may_name_torch(tmp_path, text, expected):
    for name, content in {"with.txt": "torch", "without.txt": "six", "cycle.txt": "-r cycle.txt"}.items():
        (tmp_path / name).write_text(content)
    assert lines.may_name_torch(text, tmp_path) is expected
