"""Lock files, projects and conda's files become pip requirements for one worker."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agent_torch
from agent_torch.cli.main import main
from agent_torch.environment.distributions import installed_packages
from agent_torch.environment.uv import uv_program
from agent_torch.record.formats import read_record
from agent_torch.record.lock_files import Selection
from agent_torch.record.poetry_project import pep440
from tests.record import samples
from tests.record.samples import digest, uv_lock, uv_package
from tests.requirements.helpers import build, code, installs, options, warned, worker
from tests.support import tools
from tests.support.releases import publish_releases


@pytest.fixture
def resolve(tmp_path):
    """Save some files, and resolve the first."""

    def run(files, on="cpu", encode=str.encode, **fields):
        for name, text in files.items():
            (tmp_path / name).write_bytes(encode(text))
        return agent_torch.resolve(tmp_path / next(iter(files)), worker=worker(on, **fields), offline=True)

    return run


def lines_of(text, on="cpu", **options):
    return [line.code for line in read_record(text, **options).for_worker(worker(on)).flattened()]


@pytest.mark.parametrize("files", samples.LOCKS.values(), ids=list(samples.LOCKS))
def test_a_lock_follows_its_markers_forks_and_default_groups(resolve, files):
    plan = resolve(files)
    assert set(installs(plan)) == {"torch", "hub", "xet", "attrs", "pytest"}
    assert build(plan) == "2.6.0 cpu"
    assert installs(plan)["attrs"] == f"attrs==25.1 --hash=sha256:{digest('attrs25.1')}"
    assert all("--hash=" in line for line in code(plan.text))
    assert "example" not in plan.text
    assert installs(resolve(files, python="3.10"))["attrs"].startswith("attrs==23.1 ")
    assert "colorama" in installs(resolve(files, "windows"))


@pytest.mark.parametrize("name", [*samples.LOCKS, "pep 621", "poetry"])
def test_a_torch_index_is_the_recorded_build_and_is_not_written_out(resolve, name):
    plan = resolve(samples.EVERY_FORMAT[name], "h100")
    assert (build(plan), str(plan.request.recorded), options(plan)) == ("2.6.0 cu124", "cu124", [])


@pytest.mark.parametrize("files", samples.EVERY_FORMAT.values(), ids=list(samples.EVERY_FORMAT))
def test_neither_the_name_nor_the_encoding_matters(resolve, files):
    first, *others = files
    renamed = {"saved.txt": files[first], **{name: files[name] for name in others}}
    saved = resolve(renamed, encode=lambda text: text.replace("\n", "\r\n").encode("utf-16"))
    assert code(saved.text) == code(resolve(files).text)


def test_uvs_default_groups_are_the_projects(resolve):
    plan = resolve({"uv.lock": samples.UV_LOCK, "pyproject.toml": 'tool.uv.default-groups = ["docs"]'})
    assert {"pytest", "sphinx"} & set(installs(plan)) == {"sphinx"}


def test_an_old_poetry_lock_without_its_project_gives_what_nothing_else_needs(resolve):
    names = set(installs(resolve({"poetry.lock": samples.POETRY_LOCK_2_0})))
    assert names >= {"torch", "hub", "pytest"}
    assert "nvidia-cublas-cu12" not in names


def test_checkouts_and_other_registries_keep_their_sources(resolve, tmp_path):
    checkout = """[[package]]\nname = "clip"\nversion = "1"
source = { git = "https://git.example/clip.git?subdirectory=lib&rev=main#abc123" }\n"""
    member = '[[package]]\nname = "tools"\nversion = "1"\nsource = { editable = "tools" }\n'
    private = uv_package("acme", "2.0", registry="https://acme.example/simple")
    names = ", ".join(f'{{ name = "{name}" }}' for name in ("clip", "tools", "acme", "a", "b"))
    others = (uv_package(name, "1") for name in "ab")
    plan = resolve({"uv.lock": uv_lock(names, checkout, member, private, *others)})
    assert code(plan.text) == [
        "a==1",
        f"acme @ https://files.example/acme-2.0-py3-none-any.whl#sha256={digest('acme2.0')}",
        "b==1",
        "clip @ git+https://git.example/clip.git@abc123#subdirectory=lib",
        f"-e {(tmp_path / 'tools').as_uri()}",
    ]
    assert warned(plan, "has no hash for clip, tools", "has none for a, b")


def test_a_locked_package_without_a_file_for_the_worker_is_refused(resolve):
    files = {
        "uv.lock": uv_lock('{ name = "decord" }', uv_package("decord", "0.6", tag="py3-none-linux_x86_64"))
    }
    assert "decord" in installs(resolve(files))
    with pytest.raises(agent_torch.NoBuildError, match=r"decord==0\.6 .*none of its locked files"):
        resolve(files, "mac")


def test_a_lock_for_another_python_is_refused(resolve):
    with pytest.raises(agent_torch.NoBuildError, match=r"is for Python >=3\.9"):
        resolve({"uv.lock": uv_lock("")}, python="3.8")


def test_torch_in_extras_that_exclude_each_other(resolve):
    lock = uv_lock(
        '{ name = "trainer" }',
        uv_package(
            "trainer",
            "1",
            """dependencies = [
            { name = "torch", version = "2.6.0+cpu", marker = "extra == 'extra-4-demo-cpu'" },
            { name = "torch", version = "2.6.0+cu124", marker = "extra == 'extra-4-demo-gpu'" }]""",
        ),
        *(uv_package("torch", f"2.6.0+{backend}") for backend in ("cpu", "cu124")),
        rest="optional-dependencies = { cpu = [], gpu = [] }",
    )
    assert warned(resolve({"uv.lock": lock}), "optional extra or group")
    assert lines_of(lock, selection=Selection(extras=frozenset({"gpu"})))[0].startswith("torch==2.6.0+cu124 ")


def test_a_project_gives_one_line_for_each_default_dependency():
    assert lines_of(samples.PYPROJECT) == ["torch>=2.5,<2.7", "hub[fast]>=1,<2", "pytest"]
    assert lines_of(samples.POETRY_PROJECT) == [
        "torch>=2.6,<2.7",
        "hub[fast]>=1.0,<2",
        "attrs==25.1 ; python_version >= '3.11'",
        "pytest",
    ]


def test_dynamic_dependencies_are_read_from_their_file(resolve):
    project = '[project]\nname = "a"\ndynamic = ["dependencies"]\n'
    with pytest.raises(agent_torch.InputError, match="leaves its dependencies to its build"):
        resolve({"pyproject.toml": project})
    project += '[tool.setuptools.dynamic]\ndependencies = { file = ["base.txt"] }\n'
    assert build(resolve({"pyproject.toml": project, "base.txt": "torch==2.6.0"})) == "2.6.0 cpu"


@pytest.mark.parametrize(
    ("poetry", "pip"),
    [
        ("^1.2.3", ">=1.2.3,<2"),
        ("^0.17.0", ">=0.17.0,<0.18"),
        ("^0.0.3", ">=0.0.3,<0.0.4"),
        ("~1", ">=1,<2"),
        ("1.2.*", "==1.2.*"),
        (">= 1.2 < 2", ">=1.2,<2"),
        ("2.1.2+cu121", "==2.1.2+cu121"),
        ("^1 || ^2", ">=2,<3"),
        ("*", ""),
    ],
)
def test_poetrys_constraints(poetry, pip):
    assert pep440(poetry, "test") == pip


def test_a_conda_environment(resolve):
    plan = resolve({"environment.yml": samples.ENVIRONMENT}, "h100")
    assert (build(plan), build(plan, "torchvision")) == ("2.5.1 cu118", "0.20.1 cu118")
    assert code(plan.text)[2:] == ["matplotlib>=3.5,<4", "numpy==1.26.*", "tqdm==4.66.0"]
    assert "left out, as only conda can supply them: pytorch-cuda, ffmpeg" in plan.notes


@pytest.mark.parametrize(
    "text",
    [
        samples.CONDA_EXPORT,
        "# packages in environment at /opt/conda:\n"
        + samples.CONDA_EXPORT.replace("=", "   ").replace("_0\n", "_0 main\n"),
        "@EXPLICIT\n"
        + "".join(
            f"https://c.example/pkgs/main/linux-64/{row.replace('=', '-')}.conda\n"
            for row in samples.CONDA_EXPORT.split("\n")[1:-1]
        ),
    ],
    ids=["export", "list", "explicit"],
)
def test_condas_lists(resolve, text):
    plan = resolve({"list.txt": text}, "h100")
    assert (set(installs(plan)), build(plan)) == ({"numpy", "torch", "tqdm"}, "2.5.1 cu118")
    assert any("jpeg, obscure-tool" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"dependencies": {"torch": "2.5.1"}}', "not a list of requirements"),
        ("import torch\nfrom torch import nn\nprint(1)", "cannot read `import torch`"),
        ("<!DOCTYPE html>\n<html>", "give pip requirements"),
        ('[packages]\ntorch = "*"', "no project or lock file"),
        ("[options]\ninstall_requires =\n  torch", "not valid TOML"),
        ("dependencies:\n  torch: 2", "no list of conda's"),
        ("dependencies: [a\nb: :", "not valid YAML"),
        ("[project]\ndependencies = 3", "project.dependencies"),
        (
            '[project]\ndependencies = ["a\\n--index-url=https://other.example"]',
            "cannot read the requirement",
        ),
        ("[project]\na = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("[project]\n" + "a." * 5000 + "a = 1", "nested too deeply"),
        ("dependencies: " + "[" * 5000, "nested too deeply"),
        ("dependencies:\n" + "  - a\n" * 50_000, "limit of 256 kB"),
        (uv_lock('{ name = "absent" }'), "does not lock it"),
        (uv_lock("").replace("version = 1", "version = 2"), "this release reads 1"),
    ],
    ids=lambda value: value[:25],
)
def test_anything_else_is_bad_input_and_is_named(resolve, text, words):
    with pytest.raises(agent_torch.InputError, match=words) as error:
        resolve({"saved.txt": text})
    assert "saved.txt" in error.value.message


@given(st.sampled_from([next(iter(files.values())) for files in samples.EVERY_FORMAT.values()]), st.data())
def test_a_damaged_file_gives_requirements_or_a_clear_error(text, data):
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.sampled_from(["", "[]", "1", '""', "{}", "\\n", "true"]))
    try:
        lines = lines_of(text[:start] + damage + text[start + data.draw(st.integers(0, 40)) :])
    except agent_torch.InputError as error:
        lines = [error.message]
    assert "\n" not in "".join(lines)


def test_the_users_file_is_never_overwritten(tmp_path, capsys):
    path = tmp_path / "uv.lock"
    path.write_text(samples.UV_LOCK)
    assert main(["resolve", str(path), "-o", str(path), "--worker", "cpu", "--offline"]) == 2
    assert "not overwritten" in capsys.readouterr().err
    assert path.read_text() == samples.UV_LOCK


def test_matrix_sees_the_torch_in_a_lock(tmp_path, capsys):
    (tmp_path / "uv.lock").write_text(samples.UV_LOCK)
    assert main(["matrix", str(tmp_path / "uv.lock"), "--fleet", "h100, rtx5090", "--offline", "--json"]) == 1
    workers = json.loads(capsys.readouterr().out)["workers"]
    assert {name: workers[name]["verdict"] for name in workers} == {"h100": "runs", "rtx5090": "refused"}


def test_a_lock_that_uv_wrote_is_installed_with_its_hashes(index, tmp_path, monkeypatch):
    publish_releases(index)
    environ = tools.installer_environ(index)
    project = '[project]\nname = "a"\nversion = "1"\ndependencies = ["torch==2.8.0", "trainer"]\n'
    (tmp_path / "pyproject.toml").write_text(project)
    subprocess.run([uv_program(), "lock", "-q", "-p", sys.executable], cwd=tmp_path, env=environ, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    command = [
        "install",
        tmp_path / "uv.lock",
        "--python",
        python,
        "--worker",
        "cpu",
        "--index-url",
        index.url,
    ]
    subprocess.run([sys.executable, "-m", "agent_torch", *command], env=environ, check=True)
    installed = {name: str(package.version) for name, package in installed_packages(python).items()}
    assert installed == {"torch": "2.8.0+cpu", "trainer": "1.0", "filelock": "3.0"}


PEP_621 = '[project]\nname = "demo"\ndependencies = [{}]\n'


def test_poetrys_source_holds_beside_the_standard_list():
    source = '[tool.poetry.dependencies]\nlib = { git = "https://git.example/lib", tag = "v1" }\n'
    assert lines_of(PEP_621.format('"lib"') + source) == ["lib @ git+https://git.example/lib@v1"]


def test_both_spellings_of_poetrys_dev_group_count():
    text = '[tool.poetry.dev-dependencies]\nold = "*"\n[tool.poetry.group.dev.dependencies]\nnew = "*"\n'
    assert lines_of(text) == ["old", "new"]


def test_a_group_named_all_brings_no_optional_group_of_poetrys():
    text = (
        """[dependency-groups]\nall = ["one"]\ndocs = ["sphinx"]\n[tool.poetry.group.docs]\noptional = true"""
    )
    assert lines_of(text) == ["one"]


@pytest.mark.parametrize("constraint", ["^1.2 || ^2.0", "^2.0 || ^1.2"])
def test_of_poetrys_choices_the_newest_counts(constraint):
    assert pep440(constraint, "test") == ">=2.0,<3"


@pytest.mark.parametrize("key", ["override-dependencies", "constraint-dependencies"])
@pytest.mark.parametrize("needs", ['"torch"', '"trainer"'])
def test_uvs_limit_on_torch_holds_whoever_needs_it(resolve, key, needs):
    text = PEP_621.format(needs) + f'[tool.uv]\n{key} = ["torch==2.6.0", "unused<2"]\n'
    plan = resolve({"pyproject.toml": text})
    assert build(plan) == "2.6.0 cpu"
    assert "unused" not in installs(plan)


def test_an_extra_that_the_project_takes_in_keeps_its_marker():
    text = PEP_621.format("\"demo[win]; os_name == 'nt'\"") + '[project.optional-dependencies]\nwin = ["wmi"]'
    assert lines_of(text) == []
    assert [line.split()[0] for line in lines_of(text, "windows")] == ["wmi"]


def test_torch_in_an_optional_extra_alone_is_not_taken_for_no_torch(resolve):
    text = PEP_621.format("") + '[project.optional-dependencies]\ntrain = ["torch"]\n'
    assert resolve({"pyproject.toml": text}).may_hide_torch


def test_a_project_of_pixis_is_refused_by_name():
    with pytest.raises(agent_torch.InputError, match="pixi"):
        lines_of('[project]\nname = "demo"\n[tool.pixi.dependencies]\npytorch = "*"\n')


def test_a_lock_for_other_platforms_is_refused(resolve):
    lock = "supported-markers = [\"sys_platform == 'linux'\"]\n" + samples.UV_LOCK
    with pytest.raises(agent_torch.NoBuildError, match=r"locked only for.*linux"):
        resolve({"uv.lock": lock}, "mac")
    assert build(resolve({"uv.lock": lock})) == "2.6.0 cpu"


def test_conda_packages_by_url_and_under_other_names():
    packages = [
        "https://conda.example/conda-forge/linux-64/numpy-1.26.4-py311_0.conda",
        "sentencepiece=0.2.0=h1_0",
        "vim",
    ]
    text = "dependencies:\n" + "".join(f"  - {each}\n" for each in packages)
    assert lines_of(text) == ["numpy==1.26.4", "sentencepiece==0.2.0"]


@pytest.mark.parametrize(
    "text",
    [
        '[project]\ndependencies = ["-e git+URL"]',
        '[tool.poetry.dependencies]\ntool = "URL"',
        "dependencies:\n  - +URL",
        '{"index": "URL"}',
    ],
)
def test_a_long_password_is_hidden_before_its_line_is_cut_short(text):
    with pytest.raises(agent_torch.InputError) as error:
        lines_of(text.replace("URL", f"https://me:{'hunter2' * 50}@files.test/tool"))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "line", ["-r more.txt", "tool @ https://files.test/t.zip", "tool>=1 ; os_name != 'nt'"]
)
def test_pips_lines_in_a_conda_list_are_not_taken_for_condas_own_packages(line):
    with pytest.raises(agent_torch.InputError, match="this line is pip's"):
        lines_of(f"numpy=1.26.4=py311_0\n{line}\n")


def test_an_unreadable_line_in_a_group_that_is_not_installed_does_no_harm():
    project = '[project]\ndependencies = ["torch"]\n[dependency-groups]\ndocs = ["-e file:///${ROOT}/docs"]'
    assert lines_of(project) == ["torch"]


def test_stray_keys_above_a_project_do_not_make_it_uvs_lock():
    project = 'version = "1.0"\nrequires-python = ">=3.8"\n[project]\ndependencies = ["torch"]'
    assert lines_of(project) == ["torch"]
