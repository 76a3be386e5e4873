"""Finding real interpreters, and fetching one with the real uv from a mirror on loopback."""

import os
import socket

import pytest

from agent_torch.environment.pythons import Fetcher, installed_pythons
from agent_torch.environment.uv import UvError
from agent_torch.model.settings import Settings
from tests.plugin.conftest import demand_login, with_login
from tests.support.pythons import OTHER_RELEASE, PythonMirror


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, mirror):
    """A machine without any Python."""
    for name in ("PYENV_ROOT", "XDG_DATA_HOME", "CONDA_EXE", "MAMBA_ROOT_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": tmp_path, "PATH": tmp_path / "path" / "bin", **mirror.environ}.items():
        monkeypatch.setenv(name, str(value))
    return tmp_path


@pytest.fixture
def mirror(index, tmp_path):
    return PythonMirror(index, tmp_path)


def fetcher(home, url, **settings):
    return Fetcher(Settings(python_url=url, cache_dir=str(home / "cache"), **settings))


def script_in(prefix, text):
    python = prefix / "bin" / f"python{OTHER_RELEASE}"
    python.parent.mkdir(parents=True)
    python.write_text(f"#!/bin/sh\n{text}\n")
    python.chmod(0o755)
    return str(python)


def test_the_path_comes_first_and_condas_environments_last(home, mirror):
    prefixes = ["path", ".pyenv/versions/3", ".local/share/uv/python/cpython-3", "miniconda3/envs/a", "far"]
    pythons = [script_in(home / prefix, f'exec {mirror.python} "$@"') for prefix in prefixes]
    (home / ".conda").mkdir()
    (home / ".conda" / "environments.txt").write_text(f"{home / 'far'}\n{home / 'miniconda3/envs/a'}\n")

    assert list(installed_pythons()) == [(mirror.version, python) for python in pythons]
    assert list(installed_pythons(beyond_path=False)) == [(mirror.version, pythons[0])]
    assert list(installed_pythons("3.7")) == []


def test_a_shim_that_fails_is_passed_over(home, mirror):
    script_in(home / "path", "exit 127")
    real = script_in(home / ".pyenv" / "versions" / "3", f'exec {mirror.python} "$@"')
    assert list(installed_pythons(OTHER_RELEASE)) == [(mirror.version, real)]


def test_a_fetched_python_is_found_among_uvs(home, index, mirror):
    demand_login(index, "/pythons")
    uv = fetcher(home, with_login(mirror.url))
    assert uv.releases() == (OTHER_RELEASE,)
    uv.fetch(OTHER_RELEASE, f">={mirror.version}")
    ((version, path),) = installed_pythons()
    assert version == mirror.version
    assert path.startswith(str(home / ".local/share/uv/python"))
    assert not (home / ".local" / "bin").exists()


@pytest.mark.parametrize("settings", [{"python": "installed"}, {"offline": True}])
def test_the_settings_can_forbid_a_fetch(home, mirror, settings):
    assert fetcher(home, mirror.url, **settings).releases() == ()


def test_uvs_own_variable_forbids_it_too(home, mirror, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    assert fetcher(home, mirror.url).releases() == ()


def test_an_archive_with_another_hash_is_refused(home, index, mirror):
    index.files[mirror.path] += b"\0"
    with pytest.raises(UvError, match=r"[Hh]ash mismatch"):
        fetcher(home, mirror.url).fetch(OTHER_RELEASE)
    assert list(installed_pythons()) == []
    assert [mark.name.partition("-")[2] for mark in home.glob("cache/python-failures/*")] == [OTHER_RELEASE]


def test_a_host_out_of_reach_is_left_alone_for_a_while_and_its_password_is_not_shown(home, mirror):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uv = fetcher(home, with_login("http://{}:{}".format(*closed.getsockname())))
        with pytest.raises(UvError) as failure:
            uv.fetch(OTHER_RELEASE)
    assert "hunter2" not in str(failure.value)
    assert uv.releases() == ()
    assert fetcher(home, mirror.url).releases() == (OTHER_RELEASE,)

    (mark,) = home.glob("cache/python-failures/*-host")
    os.utime(mark, (0, 0))
    assert uv.releases() == (OTHER_RELEASE,)
