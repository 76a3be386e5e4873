"""pip's requirements format, as people write and save it."""

import codecs

import pytest
from pip._internal.req.req_file import get_line_parser, preprocess

from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.files import decode
from agent_torch.record import requirements_txt as reader
from tests.requirements.helpers import HASH, INDEX, build, code, installs, options, rewrite, warned

WHEEL = "torch-2.5.1%2Bcu121-cp310-cp310-win_amd64.whl"


@pytest.mark.parametrize(
    "line",
    [
        "torch==2.5.1",
        "torch == 2.5.1+cu118",
        "  TORCH\t==\t2.5.1+CU118  ",
        "Torch (==2.5.1)",
        "torch===2.5.1",
        "torch==v2.5.1",
        "torch==2.5.1%2Bcu118",
        "torch\xa0==\u200b2.5.1",
        "torch==\\\n2.5.1",
        "torch==2.5.1 \\ \n  --index-url https://elsewhere.example",
        "torch>=2.5+cu118,<2.6",
        "torch>=2.4.*,<=2.5.*",
        "torch~=2.5.0",
        "torch==2.5.*",
        "torch>=2.4\ntorch<2.6",
        "torch\ntorch==2.5.1\ntorch==2.5.1+cu121",
        'torch==2.5.1;sys_platform=="linux"',
        f"torch==2.5.1 -f {INDEX}/torch_stable.html",
        f"torch @ {INDEX}/cu121/{WHEEL}",
        f"torch@{INDEX}/cu121/{WHEEL}#sha256=00",
        f"{INDEX}/cu121/{WHEEL}",
        f"https://download-r2.pytorch.org/whl/cu121/{WHEEL.replace('%2B', '+')} ; os_name == 'posix'",
    ],
)
def test_every_spelling_of_one_torch_gives_one_line(line):
    plan = rewrite([line])
    assert build(plan) == "2.5.1 cpu"
    assert len(code(plan.text)) == 1
    assert plan.warnings == ()


def test_a_chosen_line_keeps_its_extras_marker_and_comment():
    plan = rewrite(["torch[Opt-Einsum]==2.5.1 ; os_name == 'posix'  # for training"])
    name, at, url, rest = plan.text.split(" ", 3)
    assert (name, at, rest) == ("torch[opt-einsum]", "@", "; os_name == 'posix'  # for training\n")
    assert url.startswith(f"{INDEX}/cpu/torch-2.5.1%2Bcpu-cp311-cp311-linux_x86_64.whl#sha256=")


def test_other_lines_keep_their_text_however_odd():
    others = "# é\n\n  Flask [async] >= 2 \\\n   ; os_name!='x'  # why\n-e ./src\n"
    others += "old==1.0-my-build\n--no-binary :all:\n"
    assert rewrite(f"{others}torch==2.5.1\n{others}").text.count(others) == 2
    assert rewrite(others).text == others


@pytest.mark.parametrize(
    ("on", "expected"), [("cpu", "2.5.1 cpu"), ("mac", "2.4.1 cpu"), ("windows", "2.6.0 cpu")]
)
def test_markers_are_evaluated_for_the_worker(on, expected):
    lines = [
        "torch==2.5.1; sys_platform == 'linux' and python_version >= '3.11'",
        "torch==2.4.1; platform_system == 'Darwin' and platform_machine == 'arm64'",
        "torch==2.6.0; os_name == 'nt' and platform_machine == 'AMD64'",
    ]
    plan = rewrite(lines, on)
    assert str(plan.choice.torch.version.public) == expected.split()[0]
    assert len(set(lines) & set(plan.text.splitlines())) == 2


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("torch=2.5.1", "write a version like"),
        ("torch==", "write a version like"),
        ("torch==two", "write a version like"),
        ("torch torchvision", "a line of its own"),
        ("torch @", "a URL must follow the @"),
        ("torch @ ; python_version > '3'", "a URL must follow the @"),
        ("-e", "a path or a URL must follow -e"),
        ("torch[a b]", "extras are names"),
        ("torch @", "a URL must follow"),
        ("torchvision; linux", "its marker"),
    ],
)
def test_a_malformed_torch_line_is_rejected_with_its_place(line, fix):
    with pytest.raises(InputError, match=rf"(?s)requirements:3: cannot read.*{fix}"):
        rewrite(["a \\", "==1", line])


@pytest.mark.parametrize("lines", [["torch==2.4.0", "torch==2.5.1"], ["torch==2.4.0", "torch>2.5"]])
def test_contradictory_lines_are_refused_with_both_places(lines):
    with pytest.raises(NoBuildError, match=r"requirements:1.*requirements:2"):
        rewrite(lines)


@pytest.mark.parametrize(
    "line",
    ["pytorch=1.10.1=py3.8_cuda10.2_cudnn7.6.5_0", "torch=2.7.0+cu128=pypi_0", "@EXPLICIT", "channels:"],
)
def test_a_conda_export_is_named_as_such(line):
    with pytest.raises(InputError, match="conda environment export"):
        rewrite(["# platform: linux-64", line])


def test_a_comment_that_ends_in_a_backslash_and_a_space_swallows_nothing():
    assert build(rewrite(["numpy  # from C:\\ ", "torch==2.5.1"])) == "2.5.1 cpu"


def test_a_last_backslash_does_not_swallow_an_added_line():
    assert "numpy<2" in code(rewrite("torch==2.2.2\nscipy \\").text)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_a_file_as_it_gets_saved_gives_the_same_result(saved):
    text = "torch==2.5.1  # café\nnumpy \\\n  ==2.1\n"
    assert rewrite(decode(saved(text), "file")).text == rewrite(text).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text", ["torch\u200b==2.1\n", "\x1b[33mWARNING\x1b[0m\n", "# coding: cp1252\n./é\n"]
)
def test_unicode_is_read_as_it_is_however_odd_it_looks(text, encoding):
    assert decode(text.encode(encoding), "file") == text


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis"])
def test_a_comment_in_another_code_page_stays_one_line(encoding):
    assert decode("# ニューラル。\ntorch\n".encode(encoding), "file").splitlines()[1:] == ["torch"]


@pytest.mark.parametrize("data", [b"PK\3\4\x14\0\0\0", b"torch\0\n", b"\xff\xfet\0o"])
def test_bytes_that_are_no_text_are_refused(data):
    with pytest.raises(InputError, match="file is not a text file"):
        decode(data, "file")


def test_the_name_pytorch_means_torch_unless_torch_is_listed():
    alone, both = rewrite(["pytorch==2.4.1"]), rewrite(["pytorch==1.0.2", "torch==2.5.1"])
    assert (build(alone), build(both)) == ("2.4.1 cpu", "2.5.1 cpu")
    assert list(installs(alone)) == list(installs(both)) == ["torch"]
    assert warned(alone, "pytorch") and warned(both, "pytorch")


def test_variables_are_left_for_pip(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    lines = ["--extra-index-url https://u:${TOKEN}@a.example", "torch @ https://${TOKEN}@a.example/torch.zip"]
    assert rewrite(lines).text.splitlines() == lines
    plan = rewrite(["torch==${VERSION}"])
    assert plan.text == "torch==${VERSION}\n"
    assert warned(plan, "only pip expands")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("torch @ file:///home/a/torch-2.4.1%2Bcu118-cp39-cp39-linux_x86_64.whl", "2.4.1 cu118"),
        ("C:\\wheels\\torch-2.4.1+cu121-cp39-cp39-win_amd64.whl", "2.4.1 cu121"),
        ("torch @ file:///croot/pytorch_1717/work\ntorchvision==0.19.1", "2.4.1 cu124"),
        (
            "torch @ https://amd.example/torch-2.4.1%2Brocm6.2.git12-cp311-cp311-linux_x86_64.whl",
            "2.4.1 cu124",
        ),
        ("torch==2.4.0a0+07cecf4168.nv24.5", "2.4.0 cu124"),
        ("torch==2.4.0a0+git74cd574", "2.4.0 cu124"),
        ("torch==2.4.1+computecanada", "2.4.1 cu124"),
        ("torch==2.4.0.dev20240301+cu121", "2.4.0 cu121"),
    ],
)
def test_a_source_that_is_not_to_be_had_here_is_chosen_again_with_a_warning(line, expected):
    plan = rewrite([line], "a100")
    assert build(plan) == expected
    assert warned(plan, "torch")


def test_a_listed_nightly_comes_from_the_nightly_channel(index, tmp_path):
    url = index.add("/whl/nightly/cpu/torch-2.9.0.dev20250801+cpu-cp311-cp311-manylinux_2_28_x86_64.whl")
    index.add("/whl/cpu/torch-2.8.0+cpu-cp311-cp311-manylinux_2_28_x86_64.whl")
    plan = rewrite(
        ["torch==2.9.0.dev20250801+cu128"], offline=False, index_url=(index.url,), cache_dir=str(tmp_path)
    )
    assert plan.text.startswith(f"torch @ {url}#")


@pytest.mark.parametrize(
    "line",
    [
        "torch @ https://wheels.example/torch-2.4.1-cp311-cp311-linux_x86_64.whl",
        "git+https://github.com/pytorch/pytorch.git@v2.4.1",
        "torch @ git+ssh://git@git.example/torch.git",
        "-e git+https://git.example/fork#egg=torch",
        "./torch-2.4.1-cp311-cp311-linux_x86_64.whl",
    ],
)
def test_the_users_own_torch_stays(line, tmp_path):
    (tmp_path / "torch-2.4.1-cp311-cp311-linux_x86_64.whl").touch()
    plan = rewrite([line, "torch>=2"], "a100", tmp_path)
    assert code(plan.text) == [line]


def test_other_projects_paths_of_another_machine_stay_and_are_noted():
    plan = rewrite(["torch==2.5.1", "six @ file:///ci/team/six"])
    assert "six" in installs(plan)
    assert plan.notes == ("these lines name paths that this machine lacks: six",)


@pytest.mark.parametrize(
    ("lines", "locked"),
    [
        (["--require-hashes"], True),
        (["--require-h"], True),
        ([f"colorama==0.4.6 ; os_name == 'nt' {HASH}"], True),
        ([HASH], False),
        (["six --require-hashes"], False),
    ],
)
def test_a_file_is_hash_locked_when_pip_thinks_so(lines, locked):
    assert rewrite(lines).request.hash_locked is locked


@pytest.mark.parametrize(
    "text",
    [
        "a" * (reader.MAX_LINE_LENGTH + 1),
        "a\\\n" * reader.MAX_LINE_LENGTH,
        "\n" * (reader.MAX_LINES + 1),
    ],
    ids=["line", "continuations", "lines"],
)
def test_input_past_a_limit_is_rejected(text):
    with pytest.raises(InputError, match="limit"):
        rewrite(text)


def test_a_failure_shows_no_credentials():
    with pytest.raises(InputError) as error:
        rewrite(["torch[a b] @ https://user:secret@a.example/torch.zip?token=secret"])
    assert "secret" not in str(error.value)


def test_credentials_reach_no_comment_change_or_warning():
    plan = rewrite(
        [
            "--extra-index-url https://user:secret@download.pytorch.org/whl/cu121",
            f"torch @ https://user:secret@a.example/{WHEEL}?token=secret  # or https://user:secret@b.example",
            "-r https://user:secret@a.example/more.txt",
        ]
    )
    assert plan.text.count("secret") == 1
    assert options(plan) == ["-r https://user:secret@a.example/more.txt"]
    assert "secret" not in repr(plan.to_json()) + repr(plan)


@pytest.mark.parametrize(
    "line",
    [
        f"-i {INDEX}/cu121 -f https://a.example\xa0--trusted-host\xa0a.example",
        f"-i {INDEX}/cu121 -f 'https://a.example --trusted-host a.example'",
        "torch==2.5.1 --trusted-host a.example",
    ],
)
def test_what_was_no_option_does_not_become_one(line):
    text = rewrite(["torch==2.5.1", line] if "torch==" not in line else [line]).text
    parsed = [get_line_parser(None)(logical) for _, logical in preprocess(text)]
    assert not any(values.trusted_hosts for requirement, values in parsed if not requirement)
