"""Tasks that were recorded on another Python than the worker's, under real daemons."""

import shutil
import subprocess
import sys

import pytest

from tests.plugin.conftest import demand_login, first_in_ci, said, with_login
from tests.plugin.test_locked_projects import UV, locked, needs_poetry_2, programs_of
from tests.support.agent import AGENTS, NEWEST_AGENT, agent_environment, default_pip
from tests.support.pythons import OTHER_RELEASE, THIS_RELEASE, PythonMirror, install_in, path_without

pytestmark = pytest.mark.slow
release = pytest.mark.release

OTHER = f"python{OTHER_RELEASE}"
TELL = "import sys; print('runs on %d.%d' % sys.version_info[:2])"
PROJECT = '[project]\nname = "experiment"\nversion = "1"\nrequires-python = "{}"\ndependencies = ["plain"]\n'


@pytest.fixture
def start(cluster, tmp_path):
    """Starts a daemon whose PATH lacks the other Python. ``has_it`` puts that among pyenv's."""
    cluster.publish_pip(default_pip(OTHER_RELEASE))
    inherited = path_without(OTHER_RELEASE, tmp_path / "path")

    def start(*, has_it=True, environ=None, path=(), version=NEWEST_AGENT, **options):
        folders = ":".join(map(str, [agent_environment(version) / "bin", *path, inherited]))
        environ = {"PATH": folders, "PYENV_ROOT": None, "POETRY_KEYRING_ENABLED": "false", **(environ or {})}
        daemon = cluster.daemon(environ=environ, version=version, **{"worker": "cpu", **options})
        if has_it:
            install_in(daemon.home / ".pyenv" / "versions" / OTHER_RELEASE)
        return daemon

    return start


def python_of(task):
    return task.log.rpartition("runs on ")[2].split()[0]


def is_moved(task):
    return "[python-moved]" in said(task)


@pytest.mark.parametrize(
    ("version", "config"),
    [
        pytest.param(version, config, marks=() if (version, config) == (NEWEST_AGENT, "") else release)
        for version in AGENTS
        for config in ("", f"{UV}\nagent.package_manager.uv_replace_pip: true")
    ],
)
def test_a_task_gets_a_python_that_is_not_on_the_path(start, version, config):
    daemon = start(version=version, config=config, path=[programs_of("uv")] if config else [])
    task = daemon.run("plain", TELL, binary=OTHER)
    assert python_of(task) == OTHER_RELEASE
    assert "plain" in task.installed
    assert not is_moved(task)
    assert "VIRTUALENV_PYTHON" not in task.environ


def test_a_task_gets_a_python_that_uv_fetches_from_the_mirror(start, index, tmp_path):
    mirror = PythonMirror(index, tmp_path)
    demand_login(index, "/pythons")
    daemon = start(has_it=False, settings={"python_url": with_login(mirror.url)}, environ=mirror.environ)
    task = daemon.run("plain", TELL, binary=OTHER)
    assert python_of(task) == OTHER_RELEASE
    assert f"fetching Python {OTHER_RELEASE}" in said(task)
    assert "hunter2" not in task.log + daemon.log


@release
def test_a_venv_is_cached_for_its_python_and_a_move_is_told_to_its_task_alone(start, index, tmp_path):
    mirror = PythonMirror(index, tmp_path)
    archive = index.files.pop(mirror.path)
    daemon = start(has_it=False, settings={"python_url": mirror.url}, environ=mirror.environ)
    moved = daemon.run("plain", TELL, binary=OTHER)
    assert (python_of(moved), is_moved(moved)) == (THIS_RELEASE, True)
    assert f"could not fetch Python {OTHER_RELEASE}" in said(moved)
    assert "python-moved" in moved.runtime["agent_torch_findings"]

    again = daemon.run("plain", TELL, binary=OTHER)
    assert "Using Cached environment" in again.log
    assert said(again).count("[python-moved]") == 1
    assert "fetch" not in said(again).partition("warning")[0]
    assert not is_moved(daemon.run("plain", TELL))

    index.files[mirror.path] = archive
    shutil.rmtree(next(daemon.home.glob("**/python-failures")))
    fetched, cached = (daemon.run("plain", TELL, binary=OTHER) for _ in range(2))
    assert [(python_of(task), is_moved(task)) for task in (fetched, cached)] == [(OTHER_RELEASE, False)] * 2
    assert "Using Cached environment" in cached.log


@release
@pytest.mark.parametrize(
    "options",
    [
        {"config": "agent.ignore_requested_python_version: true"},
        {"config": "agent.package_manager.system_site_packages: true"},
        {"python_binary": sys.executable},
        {"settings": {"python": "agent"}},
        {"environ": {"CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL": "1"}},
    ],
    ids=["ignored", "inherited", "binary", "agent", "skipped"],
)
def test_the_operators_choice_wins_and_the_task_is_told(start, options):
    task = start(**options).run("plain", TELL, binary=OTHER)
    assert (python_of(task), is_moved(task)) == (THIS_RELEASE, True)


@release
def test_fail_on_refuses_a_moved_task_before_any_download(start, index):
    daemon = start(has_it=False, settings={"fail_on": ["python-moved"]})
    task = daemon.run("plain", binary=OTHER, expect="failed")
    assert f"the record is for Python {OTHER_RELEASE}" in task.status_message
    assert not [path for path in index.downloads if "plain" in path]


@release
def test_a_python_without_ensurepip_gets_its_venv_from_the_agents_virtualenv(start, tmp_path):
    (tmp_path / "debian").mkdir()
    (tmp_path / "debian" / "venv.py").write_text(
        "if __name__ == '__main__': raise SystemExit('no ensurepip')"
    )

    daemon = start(environ={"PYTHONPATH": str(tmp_path / "debian"), "VIRTUALENV_PIP": "bundle"})
    task = daemon.run("plain", TELL, binary=OTHER)
    assert "virtualenv and venv failed" in task.log
    assert python_of(task) == OTHER_RELEASE
    assert "Using Cached environment" in daemon.run("plain", TELL, binary=OTHER).log


@release
@pytest.mark.parametrize("version", AGENTS)
def test_a_repository_names_the_python_of_a_task_that_does_not(start, version):
    daemon = start(version=version)
    repository = {".python-version": f"{OTHER_RELEASE}.0\n", "requirements.txt": "plain\n"}
    task = daemon.run("", TELL, binary="python", repository=repository)
    assert (python_of(task), "plain" in task.installed) == (OTHER_RELEASE, True)
    assert python_of(daemon.run("plain", TELL)) == THIS_RELEASE
    assert python_of(daemon.run("", TELL, repository=repository)) == THIS_RELEASE


@release
@pytest.mark.parametrize("version", AGENTS)
def test_a_uv_project_runs_on_its_tasks_python_or_on_one_in_its_range(start, version):
    daemon = start(version=version, config=UV, path=[programs_of("uv")])
    wide = {"pyproject.toml": PROJECT.format(">=3.8"), ".python-version": THIS_RELEASE}
    assert python_of(daemon.run("", TELL, binary=OTHER, repository=wide)) == OTHER_RELEASE
    narrow = daemon.run("", TELL, repository={"pyproject.toml": PROJECT.format(f"=={OTHER_RELEASE}.*")})
    assert (python_of(narrow), is_moved(narrow)) == (OTHER_RELEASE, False)


@release
@needs_poetry_2
@pytest.mark.parametrize("version", AGENTS)
def test_a_poetry_project_gets_its_python_which_stays_as_it_was(start, index, tmp_path, version):
    poetry = programs_of("poetry")
    source = f'[tool.poetry]\npackage-mode = false\nsource = [{{name = "local", url = "{index.pypi_url}"}}]\n'
    repository = locked(tmp_path / "project", index, poetry / "poetry", PROJECT.format(">=3.8") + source)
    # The agent changes the pip of the Python that it falls back to, so that must not be a shared one.
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "base"], check=True)
    path = ":".join(
        map(str, [tmp_path / "base" / "bin", poetry, path_without(OTHER_RELEASE, tmp_path / "p")])
    )
    # Should the agent turn to the other Python's pip after all, that refuses.
    environ = {"PATH": path, "PIP_REQUIRE_VIRTUALENV": "1"}
    daemon = start(version=version, config="agent.package_manager.type: poetry", environ=environ)
    task = daemon.run("", TELL, binary=OTHER, repository=repository)
    assert (python_of(task), "plain" in task.installed) == (OTHER_RELEASE, True)
    assert "Could not find an activated virtualenv" not in task.log


@pytest.mark.parametrize("config", first_in_ci(UV, ""))
def test_a_project_without_torch_is_refused_where_its_python_cannot_be_had(start, config):
    daemon = start(has_it=False, config=config, path=[programs_of("uv")])
    repository = {"pyproject.toml": PROJECT.format(f"=={OTHER_RELEASE}.*")}
    task = daemon.run(repository=repository, binary=OTHER, expect="failed")
    assert f"is for Python =={OTHER_RELEASE}.*, and this worker has" in task.status_message


@release
@pytest.mark.skipif(THIS_RELEASE == "3.8", reason="needs a Python that torch 2.8 has wheels for")
def test_nearest_moves_the_python_where_no_torch_for_the_records_runs(start):
    daemon = start(has_it=False, worker="rtx5090", settings={"nearest": True})
    install_in(daemon.home / ".pyenv" / "versions" / "3.8", "3.8")
    task = daemon.run("torch==2.8.0", TELL, binary="python3.8")
    assert (python_of(task), task.installed["torch"]) == (THIS_RELEASE, "2.8.0+cu128")
    assert "`nearest` has moved the Python too" in said(task)


def test_a_task_of_a_python_that_is_never_chosen_runs_as_moved(start):
    task = start(has_it=False).run("plain", TELL, binary="python3.13t")
    assert is_moved(task)
    assert "the record is for Python 3.13t" in said(task)
