"""An install as of a day: what the list leaves open gets the releases of that time."""

import io
import json
import os
import tarfile
from unittest import mock

import pytest

import agent_torch
from agent_torch.cli.main import main
from tests.install.test_settling import source_project
from tests.support.agent_server import ApiServer
from tests.support.releases import add_torch
from tests.support.wheels import build_wheel

COMPILED = "py3-none-manylinux_2_17_x86_64"


def publish(index, release, day, *requires, folder="/simple", tag="py3-none-any"):
    index.add(f"{folder}/{release}-{tag}.whl", requires, on=day)


@pytest.fixture
def env(uv_env, index):
    """``lib`` 1.0 of 2024 needs ``helper``, which has had a release each year."""
    publish(index, "lib-1.0", "2024-03-01", "helper")
    for number, year in enumerate((2024, 2025, 2026), start=1):
        publish(index, f"helper-{number}.0", f"{year}-02-01")
    return uv_env


def install(env, text, day="2024-08-01", **keywords):
    return env.install(text, "--as-of", day, **keywords)


def test_open_packages_and_torch_are_of_the_day(env):
    log = install(env, "torch\nlib\n")
    assert env.versions == {"torch": "2.4.0+cpu", "lib": "1.0", "helper": "1.0"}
    assert "date-moved" not in log


@pytest.mark.parametrize(
    ("text", "day", "helper"),
    [("lib==1.0", "auto", "1.0"), ("lib==1.0", "now", "3.0"), ("lib", "auto", "3.0")],
)
def test_only_a_fully_pinned_file_dates_itself(env, text, day, helper):
    install(env, text, day)
    assert env.versions["helper"] == helper


def test_a_pin_for_another_platform_does_not_date_the_list(env):
    install(env, "lib==1.0\nhelper==1.0 ; sys_platform == 'win32'", "auto")
    assert env.versions["helper"] == "1.0"


@pytest.mark.slow
def test_a_folder_is_no_pin(env, tmp_path):
    env.install(f"lib==1.0\n{source_project(tmp_path / 'mine')}\n")
    assert env.versions["helper"] == "3.0"


def test_a_newer_pin_holds_and_moves_only_what_it_needs_as_little_as_it_can(env, index):
    publish(index, "newer-1.0", "2026-06-01", "helper>=2", "other")
    publish(index, "other-1.0", "2024-01-01")
    publish(index, "other-2.0", "2024-12-01")
    log = install(env, "newer==1.0\nlib\n")
    assert env.versions == {"newer": "1.0", "lib": "1.0", "helper": "2.0", "other": "1.0"}
    assert "these are later: helper 2.0 [date-moved]" in log


@pytest.mark.slow
def test_what_only_an_old_release_needs_is_of_the_day_too(env, index):
    publish(index, "lib-2.0", "2025-06-01")
    install(env, "lib")
    assert env.versions == {"lib": "1.0", "helper": "1.0"}


@pytest.mark.slow
def test_an_index_without_dates_is_used_whole(env, index):
    publish(index, "mine-1.0", "2020-01-01")
    publish(index, "mine-7.0", None, "helper", folder="/private")
    install(env, f"--extra-index-url {index.origin}/private\nmine\n")
    assert env.versions == {"mine": "7.0", "helper": "1.0"}


@pytest.mark.slow
@pytest.mark.parametrize(("files", "helper"), [(None, "1.0"), ({"own.py": ""}, "3.0")], ids=["copy", "own"])
def test_a_wheelhouses_copy_of_a_file_has_the_date_of_the_original(env, index, tmp_path, files, helper):
    name = "helper-3.0-py3-none-any.whl"
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels" / name).write_bytes(
        build_wheel(name, (), files) if files else index.files[f"/simple/{name}"]
    )
    install(env, f"--find-links {tmp_path / 'wheels'}\nlib\n")
    assert env.versions["helper"] == helper


@pytest.mark.slow
def test_a_verdict_is_of_the_day_too(env, index):
    publish(index, "trainer-1.0", "2024-01-01", "torch==2.4.0", tag=COMPILED)
    publish(index, "trainer-2.0", "2026-01-01", "torch==2.8.0", tag=COMPILED)
    (env.folder / "list.txt").write_text("trainer")
    env.command("resolve", env.folder / "list.txt", "--steer", "--as-of", "2024-08-01")
    assert "torch-2.4.0" in env.output


@pytest.mark.slow
def test_a_release_without_a_wheel_for_this_python_gives_way_to_the_next_with_one(env, index):
    index.files["/simple/fast-1.0.tar.gz"] = b"It would take an hour to fail."
    index.uploaded["/simple/fast-1.0.tar.gz"] = "2024-01-01"
    publish(index, "fast-1.0", "2024-01-01", tag="cp38-cp38-manylinux_2_17_x86_64")
    publish(index, "fast-2.0", "2025-03-01", tag=COMPILED)
    publish(index, "fast-3.0", "2026-01-01", tag=COMPILED)
    install(env, "fast\nlib\n")
    assert env.versions == {"fast": "2.0", "lib": "1.0", "helper": "1.0"}
    assert ("GET", "/simple/fast-1.0.tar.gz") not in index.requests


def publish_broken_sdist(index, name, day):
    """Its metadata can be read without a build, so that it fails only once it is locked."""
    system = 'requires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files = {
        "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: 1.0\n",
        "pyproject.toml": f"[build-system]\n{system}",
        "backend.py": "def build_wheel(*_, **__):\n    raise SystemExit('Python.h not found')\n",
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    index.files[f"/simple/{name}-1.0.tar.gz"] = archive.getvalue()
    index.uploaded[f"/simple/{name}-1.0.tar.gz"] = day


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["mid", "native"])
def test_an_old_release_that_does_not_build_gives_way_to_the_next(env, index, broken):
    publish_broken_sdist(index, broken, "2024-01-01")
    if broken == "native":
        publish(index, "mid-1.0", "2024-01-01", "native")
    publish(index, "mid-2.0", "2025-01-01")
    publish(index, "mid-3.0", "2026-01-01")
    log = install(env, "mid\nlib\n")
    assert env.versions == {"mid": "2.0", "lib": "1.0", "helper": "1.0"}
    assert "these are later: mid 2.0 [date-moved]" in log


@pytest.mark.slow
def test_what_only_a_pin_needs_that_was_edited_in_later_is_of_that_pins_day(env, index):
    publish(index, "newer-1.0", "2025-06-01", "helper", "own")
    for number, year in enumerate((2024, 2025, 2026), start=1):
        publish(index, f"own-{number}.0", f"{year}-02-01", "deep")
        publish(index, f"deep-{number}.0", f"{year}-02-01")
    with ApiServer(env.folder) as server:
        task = server.add_task("newer==1.0\nlib\n").id
        server.backend.backdate(task, "2024-08-01")
        api = {"api_server": server.url, "credentials": {"access_key": "test", "secret_key": "test"}}
        (env.folder / "clearml.conf").write_text(json.dumps({"api": api}))
        env.command("install", "--task", task, "--config", env.folder / "clearml.conf")
    assert env.versions == {"newer": "1.0", "own": "2.0", "deep": "2.0", "lib": "1.0", "helper": "1.0"}


@pytest.mark.slow
def test_a_conflict_is_refused_without_a_word_of_the_date(env):
    log = install(env, "lib\nhelper>3\n", status=(1, 3))
    assert "helper>3" in log
    assert "exclude-newer" not in log


@pytest.mark.slow
def test_the_installers_cutoff_stays_a_bar(env, monkeypatch):
    monkeypatch.setenv("UV_EXCLUDE_NEWER", "2025-06-01")
    install(env, "lib", "2026-06-01")
    assert env.versions["helper"] == "2.0"


@pytest.mark.slow
def test_torch_moves_forward_no_further_than_a_package_needs(env, index):
    add_torch(index, "/whl/cpu", "2.6.0+cpu")
    publish(index, "trainer-1.0", "2026-01-01", "torch>=2.5")
    log = install(env, "trainer==1.0\n")
    assert env.versions["torch"] == "2.6.0+cpu"
    assert "no torch of 2024-08-01 suits" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("day", "setuptools"), [("2024-08-01", "72.0"), ("2015-01-01", "65.0"), ("now", None)]
)
def test_the_environment_has_the_setuptools_of_the_day_that_runs_on_its_python(env, index, day, setuptools):
    days = {"12.0": "2014-12-01", "65.0": "2022-01-01", "72.0": "2024-07-01", "84.0": "2026-08-08"}
    for version, uploaded in days.items():
        publish(index, f"setuptools-{version}", uploaded)
    install(env, "plain", day)
    assert env.versions.get("setuptools") == setuptools


@pytest.mark.slow
@pytest.mark.parametrize(("day", "setuptools"), [("2026-09-01", "72.0"), ("auto", "72.0"), ("now", None)])
def test_an_old_pin_in_a_new_list_gets_the_setuptools_that_it_took_for_granted(env, index, day, setuptools):
    publish(index, "setuptools-72.0", "2024-07-01")
    publish(index, "setuptools-84.0", "2026-08-08")
    install(env, "lib==1.0\nplain", day)
    assert env.versions["helper"] == "3.0"
    assert env.versions.get("setuptools") == setuptools


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "day"), [("tool", "2024-01-01"), ("setuptools", None)])
def test_a_source_build_gets_the_tools_of_the_day(env, index, tool, day):
    index.add(f"/simple/{tool}-70.0-py3-none-any.whl", files={"old_api.py": ""}, on=day)
    publish(index, f"{tool}-84.0", day and "2026-08-08")
    wheel = "src-1.0-py3-none-any.whl"
    system = f'requires = ["{tool}"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    backend = f"import old_api, os, shutil\ndef build_wheel(to, *_, **__):\n    shutil.copy({wheel!r}, to)\n"
    files = {
        "pyproject.toml": f"[build-system]\n{system}".encode(),
        "backend.py": f"{backend}    return {wheel!r}\n".encode(),
        wheel: build_wheel(wheel),
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as sdist:
        for name, body in files.items():
            member = tarfile.TarInfo(f"src-1.0/{name}")
            member.size = len(body)
            sdist.addfile(member, io.BytesIO(body))
    index.files["/simple/src-1.0.tar.gz"] = archive.getvalue()
    install(env, "src==1.0")
    assert env.versions["src"] == "1.0"


@pytest.mark.slow
@pytest.mark.parametrize(("torch", "codec"), [("2.9.1", "0.9.0+cpu"), ("2.8.0", None)])
def test_a_torchaudio_that_calls_torchcodec_gets_it(env, index, torch, codec):
    add_torch(index, "/whl/cpu", f"{torch}+cpu")
    publish(index, f"torchaudio-{torch}+cpu", None, f"torch=={torch}", folder="/whl/cpu")
    for version in ("0.7.0", "0.9.0"):
        publish(index, f"torchcodec-{version}+cpu", None, folder="/whl/cpu")
    assert ("FFmpeg" in env.install("torchaudio")) == bool(codec)
    assert env.versions.get("torchcodec") == codec


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["/whl/cpu", "/elsewhere"], ids=["index", "pypi"])
@pytest.mark.parametrize(
    ("text", "day"),
    [("torchcodec", "2025-10-30"), ("torchaudio", "2025-10-30"), ("torchcodec", "2025-09-30")],
    ids=["listed", "added", "none of the day fits"],
)
def test_an_open_companion_is_of_the_day(env, index, folder, text, day):
    add_torch(index, "/whl/cpu", "2.9.1+cpu")
    publish(index, "torchaudio-2.9.1+cpu", None, "torch==2.9.1", folder="/whl/cpu")
    for version, uploaded in {"0.7.0": "2025-09-08", "0.8.0": "2025-10-16", "0.9.0": "2025-12-04"}.items():
        publish(index, f"torchcodec-{version}", uploaded)
        publish(index, f"torchcodec-{version}+cpu", None, folder=folder)
    log = install(env, f"torch==2.9.1\n{text}\n", day)
    assert env.versions["torchcodec"].partition("+")[0] == "0.8.0"
    assert day < "2025-10-16" or "date-moved" not in log


def test_table_build_learns_the_day_of_a_new_torch(index, tmp_path, capsys):
    for release in ("9.0.0", "9.1.0", "9.2.0"):
        add_torch(index, "/whl/cpu", f"{release}+cpu")
    publish(index, "torch-9.0.0", "2027-03-01")
    publish(index, "torch-9.1.0", "2027-06-01")
    table = tmp_path / "wheels.txt"
    with mock.patch.dict(os.environ, index.other_hosts):
        assert main(["table", "build", "-o", str(table), "--index-url", index.url]) == 0
    assert "the day of torch 9.2.0 stays unknown" in capsys.readouterr().err
    plan = agent_torch.resolve("torch", worker="cpu", table=str(table), offline=True, as_of="2027-04-01")
    assert str(plan.build.version) == "9.0.0"
