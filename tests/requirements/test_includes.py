"""-r and -c lines."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest

from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.record import requirements_txt as reader
from tests.requirements.helpers import build, code, installs, options, rewrite, warned


@pytest.fixture
def project(tmp_path):
    def project(text, on="cpu", **files):
        for name, content in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_text(content)
        return rewrite(text, on, tmp_path, cache_dir=str(tmp_path / "cache"))

    return project


def stored(option):
    return Path(url2pathname(urlsplit(option.split()[1]).path)).read_text()


@pytest.mark.parametrize("line", ["-r a.txt", "-ra.txt", "--requirement=a.txt", "--requirem 'a.txt'"])
def test_an_included_file_that_changes_is_written_in_place(project, line):
    plan = project(f"first\n{line}\nlast\n", a="six\ntorch==2.5.1\n")
    assert list(installs(plan)) == ["first", "six", "torch", "last"]
    assert options(plan) == []
    assert plan.changes[0].original.location.endswith("a.txt:2")


def test_an_included_file_that_does_not_change_stays_a_reference(project):
    assert options(project("-r a.txt\ntorch==2.5.1\n", a="six\n")) == ["-r a.txt"]


def test_the_family_is_one_choice_across_files(project):
    plan = project("-r a.txt\ntorchvision\n", "old", a="torch==2.5.1\n")
    assert build(plan, "torchvision") == "0.20.1 cu118"


def test_paths_in_a_moved_file_still_lead_where_they_did(project, tmp_path):
    plan = project("-r sub/a.txt\n", sub__a="-r b.txt\n-f .\ntorch==2.5.1\n", sub__b="six\n")
    folder = (tmp_path / "sub").as_uri()
    assert options(plan) == [f"-r {folder}/b.txt", f"--find-links {folder}"]


def test_a_file_that_is_included_twice_is_written_once(project):
    plan = project("-r a.txt\n-r b.txt\n", a="-r c.txt\n", b="-r c.txt\n", c="torch==2.5.1\n")
    assert len(code(plan.text)) == 1


def test_a_constraint_narrows_the_choice_and_leaves_the_copy(project):
    plan = project("-c c.txt\ntorch\n", c="torch==2.4.1+cu121\nnvidia-nccl-cu12==2.20.5\nsix<2\n")
    assert build(plan) == "2.4.1 cpu"
    assert code(stored(options(plan)[0])) == ["six<2"]
    assert project(plan.text).text == plan.text


def test_a_constraint_installs_nothing(project):
    text = "-c c.txt\nsix\n"
    assert project(text, c="torch==2.4.1\n").text == text
    assert "torchvision" not in installs(project("-c c.txt\ntorch==2.4.1\n", c="torchvision==0.19.1\n"))


def test_a_constraint_against_a_pin_is_refused(project):
    with pytest.raises(NoBuildError, match=r"c\.txt:1"):
        project("torch==2.5.1\n-c c.txt\n", c="torch<2.5\n")


def test_constraints_with_credentials_are_never_stored(project):
    safe = "torch<2.5\n-f https://user:${TOKEN}@a.example\n"
    assert "${TOKEN}" in stored(options(project("torch\n-c c.txt\n", c=safe))[0])
    with pytest.raises(InputError, match="credentials"):
        options(project("torch\n-c c.txt\n", c=f"{safe}-f https://user:secret@b.example\n"))


def test_the_shared_account_of_a_git_server_is_no_credential(project):
    checkout = "mylib @ git+ssh://git@git.example/acme/mylib.git@v1"
    assert checkout in stored(options(project("-c c.txt\ntorch\n", c=f"torch==2.5.1+cu124\n{checkout}\n"))[0])
    assert checkout in project(f"torch\n{checkout}\n").to_json()["requirements"]


def test_a_missing_file_is_rejected_with_the_line_that_names_it(project):
    with pytest.raises(InputError, match=r"a\.txt:2: the included file .*gone\.txt is missing"):
        project("-r a.txt\n", a="six\n-c gone.txt\n")


def test_a_cycle_is_rejected_with_its_files(project):
    with pytest.raises(InputError, match=r"cycle: a\.txt -> b\.txt -> a\.txt"):
        project("-r a.txt\n", a="-r b.txt\n", b="-r ./a.txt\n")


def test_nesting_past_the_limit_is_rejected(project):
    chain = {f"f{number}": f"-r f{number + 1}.txt\n" for number in range(reader.MAX_INCLUDE_DEPTH + 2)}
    with pytest.raises(InputError, match="deeper than the limit"):
        project("-r f0.txt\n", **chain)


def test_files_that_each_include_the_next_twice_are_read_once_each(project):
    chain = {f"f{number}": f"-r f{number + 1}.txt\n" * 2 for number in range(30)}
    assert len(code(project("-r f0.txt\n", **chain, f30="torch==2.5.1\n").text)) == 1


@pytest.mark.parametrize("target", ["https://a.example/r.txt", "${DIR}/r.txt"])
def test_an_include_that_only_pip_can_reach_stays_with_a_warning(project, target):
    plan = project(f"-r {target}\ntorch==2.5.1\n")
    assert options(plan) == [f"-r {target}"]
    assert warned(plan, "is not read")


def test_an_include_on_a_requirements_line_is_none(project):
    assert project("./package -r gone.txt\n").text == "./package -r gone.txt\n"
