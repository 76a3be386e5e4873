"""A task's Python: finding one, handing it to the agent or a lock tool, and telling if it has moved."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import attrs

from agent_torch.environment.interpreter import python_in_venv
from agent_torch.environment.pythons import Fetcher, installed_pythons
from agent_torch.environment.site import interpreter_at
from agent_torch.environment.uv import UvError
from agent_torch.model.errors import AgentTorchError, InputError, not_for_this_worker
from agent_torch.model.python_choice import (
    ANY_PYTHON,
    Pythons,
    RecordedPython,
    python_for,
    release_of_python,
    versions_meant_by,
)
from agent_torch.model.settings import Settings
from agent_torch.model.versions import overlap
from agent_torch.plugin import adapter
from agent_torch.plugin.adapter import agent_key
from agent_torch.plugin.log import explained, optional, past_the_agent, say
from agent_torch.plugin.task import Task, project_file_in, read_section
from agent_torch.record.formats import read_file
from agent_torch.record.project_lines import python_exclusion
from agent_torch.record.python_pin import PIN_FILE, nearest_file, pinned_release

_CHECKOUT = "task_repository"
_UNUSUAL_HINT = "such a Python is not looked for: use a worker whose agent.python_binary names it"
# That user may not be able to read what lies in the agent's home folder.
_AS_ANOTHER_USER = ("CLEARML_AGENT_EXEC_USER", "TRAINS_AGENT_EXEC_USER")


class PythonSupply:
    """The Pythons that this agent can give a task. It looks once: make a new one to see what has changed."""

    def __init__(self, agent: Any, settings: Settings) -> None:
        self._agent = agent
        # Where our hooks do not fit, the agent chooses as it does for `python: agent`.
        is_hooked = adapter.is_hooked(agent, "install_virtualenv")
        self._is_left_to_agent = settings.python == "agent" or not is_hooked
        self.ignores_requests = bool(agent_key(agent, "ignore_requested_python_version"))
        # Read now: once it has chosen, the agent overwrites both.
        self._binary = str(agent_key(agent, "python_binary", ""))
        self._release = str(agent_key(agent, "default_python", "{}.{}".format(*sys.version_info)))
        self._fetcher = Fetcher(settings)
        self._paths: dict[str, str] = {}

    @functools.cached_property
    def default(self) -> str:
        """The interpreter of a task that names no Python."""
        return adapter.find_python(self._agent, self._binary or self._release)

    @functools.cached_property
    def fallback(self) -> str:
        """The interpreter of a task whose Python cannot be had."""
        if self.ignores_requests:
            return self.default
        if self._binary and not self._is_left_to_agent:
            return self.default
        return adapter.find_python(self._agent, "3")

    @property
    def is_ours_to_choose(self) -> bool:
        """Not where the operator has chosen, or where another Python would lose the system's packages."""
        if self._is_left_to_agent or any(map(os.environ.get, _AS_ANOTHER_USER)):
            return False
        # With uv, the agent itself would fetch a Python in spite of both.
        if self._agent.uv.enabled:
            return True
        return not (self._binary or agent_key(self._agent, "package_manager.system_site_packages"))

    @property
    def hint(self) -> str:
        """How a task could get the Python that it did not."""
        if self.ignores_requests:
            return "this worker has agent.ignore_requested_python_version set"
        if self.is_ours_to_choose:
            return "install that Python on this worker, or let uv fetch it (see `python` and `python_url`)"
        return "put that Python on this worker's PATH, or use an image that has it"

    def pythons(self) -> Pythons:
        """Tell which Pythons a task may ask for."""
        if self.ignores_requests:
            return Pythons()
        return ANY_PYTHON if self._agent.is_conda else self._survey()

    def _survey(self) -> Pythons:
        if self._binary:
            self._note(self.default)
        for version, path in installed_pythons(beyond_path=self.is_ours_to_choose):
            self._paths.setdefault(version, path)
        fallback = self._note(self.fallback)
        return Pythons(installed=tuple(self._paths), fetchable=self._fetchable(), fallback=fallback)

    def interpreter_for(self, recorded: RecordedPython) -> str:
        """Find or fetch the Python that the rule gives a record, and return its path."""
        # The rule takes the record's own Python if it is here, so most tasks need no survey.
        if recorded.names_a_release:
            if found := self._find(recorded):
                return found
        else:
            usual = self.fallback if recorded.release else self.default
            if recorded.admits(self._note(usual)):
                return usual
        default, pythons = self._note(self.default), self._survey()
        while (version := python_for(recorded, default, pythons)) not in self._paths:
            if fetched := self._fetch(attrs.evolve(recorded, release=version)):
                return fetched
            # If the host is out of reach, the others have gone too.
            left = set(pythons.fetchable).intersection(self._fetchable()) - {version}
            pythons = attrs.evolve(pythons, fetchable=tuple(sorted(left)))
        return self._paths[version]

    def _find(self, recorded: RecordedPython) -> str | None:
        operators = [(self._note(self.default), self.default)] if self._binary else []
        others = installed_pythons(recorded.release, beyond_path=self.is_ours_to_choose)
        for version, path in itertools.chain(operators, others):
            if release_of_python(version) == recorded.release and recorded.admits(version):
                return path
        return None

    def _fetch(self, recorded: RecordedPython) -> str | None:
        release = versions_meant_by(recorded.release)
        versions = next((str(versions) for versions in recorded.ranges if overlap(release, versions)), "")
        say(f"fetching Python {recorded.release}")
        try:
            self._fetcher.fetch(recorded.release, versions)
        except UvError as error:
            say(f"could not fetch Python {recorded.release}: {error.message}")
            return None
        return self._find(recorded)

    def _fetchable(self) -> tuple[str, ...]:
        if not self.is_ours_to_choose:
            return ()
        try:
            return self._fetcher.releases()
        except UvError as error:
            say(f"could not list the Pythons that uv can fetch: {error.message}")
            return ()

    def _note(self, path: str) -> str:
        """Remember an interpreter under its version, and return that."""
        version = interpreter_at(path).version
        self._paths.setdefault(version, path)
        return version


class TaskPython:
    """The task's ``script.binary`` counts first. Its repository may say more, once that is cloned.

    is_a_projects: whether uv or Poetry was given one, and so starts the task.
    """

    def __init__(self, task: Task, requested: str | None) -> None:
        self._task, self._agent = task, task.agent
        self._supply = PythonSupply(task.agent, task.settings)
        # Agent 1.9 reads a plain `python3` as 3.0.
        self._recorded = RecordedPython.of_binary("python3" if requested == "3.0" else f"python{requested}")
        # For one such as `python3.13t` it requests nothing.
        binary = RecordedPython.of_binary(getattr(task.record.script, "binary", None))
        if binary.unusual:
            self._recorded = binary
        self._may_renew_venv = False
        self._has_reported = False
        self._hint = self._supply.hint
        self.is_a_projects = False

    @explained()
    def choose(self) -> str | None:
        """Give the interpreter for the venv, or None where the agent's own choice stands."""
        if self._task.settings.python == "agent":
            return None
        if self._supply.ignores_requests or adapter.skips_venv(self._agent):
            return None
        self._may_renew_venv = not self._agent.uv.enabled
        recorded = self._recorded
        if self._task.settings.nearest:
            # If the list is at fault, its install says why.
            with contextlib.suppress(AgentTorchError):
                recorded = self._for_nearest_torch()
        if not recorded.release:
            return None
        interpreter = self._supply.interpreter_for(recorded)
        return None if interpreter == shutil.which(f"python{recorded.release}") else interpreter

    def _for_nearest_torch(self) -> RecordedPython:
        from agent_torch.fleet.predictions import WHY_PYTHON_MOVED, with_nearest_python
        from agent_torch.index.catalog import Catalog

        task, pythons = self._task, self._supply.pythons()
        document = read_section(task.section())
        python = python_for(self._recorded, interpreter_at(self._supply.default).version, pythons)
        worker = attrs.evolve(task.machine, python=python, free_threaded=False)
        moved = with_nearest_python(document, worker, pythons, task.settings, Catalog(task.settings))
        if moved == worker:
            return self._recorded
        self._hint = WHY_PYTHON_MOVED
        return RecordedPython(release_of_python(moved.python))

    @contextlib.contextmanager
    def handed_to_the_agent(self, interpreter: str) -> Iterator[str]:
        """Make the agent find this interpreter, whichever way it makes a venv. Yields its release."""
        agent, version = self._agent, interpreter_at(interpreter).version
        release, tools_python = release_of_python(version), self._supply.fallback
        say(f"using Python {version} at {interpreter}")
        with adapter.finding_python(agent, version, release, interpreter), _making_venvs_of(interpreter):
            yield release
        # The venv cache's key has this, and the agent's last way of making a venv overwrites it.
        agent.package_api.python = interpreter
        # The agent installs Poetry or uv, and its own pip, right into the Python that is named here.
        adapter.config_of(agent).put("agent.python_binary", tools_python)

    def enter_repository(self, root: Path, working_dir: str) -> None:
        """Give a task that has no list of its own the Python of its repository, in a new venv if need be."""
        project = project_file_in(root, working_dir)
        has_lock_tool = self._agent.uv.enabled or self._agent.poetry.enabled
        if project and has_lock_tool:
            return
        if self._follows_repository(root, working_dir):
            pin = nearest_file(root, working_dir, [PIN_FILE])
            self._recorded = self._recorded.within(_python_in(project, pin))
            self._renew_venv()
        self.report_move()

    def _follows_repository(self, root: Path, working_dir: str) -> bool:
        if any(self._task.section(key).strip() for key in ("pip", "conda")):
            return False
        if not self._recorded.names_a_release:
            return True
        # The agent installs that file and not the project, so the project's range is only a hint.
        return nearest_file(root, working_dir, ["requirements.txt"]) is None

    def _renew_venv(self) -> None:
        if not self._may_renew_venv:
            return
        with explained():
            present = interpreter_at(self._task.python).version
            if self._recorded.admits(present) and not self._recorded.is_moved_by(present):
                return
            interpreter = self._supply.interpreter_for(self._recorded)
            version = interpreter_at(interpreter).version
            if version == present:
                return
            say(f"using Python {version} at {interpreter}, for the repository")
            packages = self._agent.package_api
            _empty_venv(Path(str(packages.path)))
        packages.python = interpreter
        with _making_venvs_of(interpreter):
            packages.create()
        # The venv lies in another release's folder, and its scripts would not work from any other.
        self._task.may_be_cached = False

    def give_to_uv(self, project: Path, sync: Callable[[], Any]) -> Any:
        """Have uv make the project's environment with the task's Python, and keep that afterwards."""
        interpreter = self.for_project(project, "uv")
        if interpreter is None:
            return sync()
        with _variables({"UV_PYTHON": interpreter}):
            result = sync()
        # Without it, `uv run` would make the environment anew for a .python-version.
        os.environ["UV_PYTHON"] = python_in_venv(project.absolute() / ".venv")
        return result

    @past_the_agent()
    def for_project(self, folder: Path, tool: str) -> str | None:
        """Give the interpreter for uv's or Poetry's project, or None where the tool chooses.

        Refuses the task if the project excludes every Python that this worker can have.
        """
        # If the two disagree, the tool locks again or fails.
        path = nearest_file(folder, ".", ["pyproject.toml", f"{tool}.lock"])
        pin = nearest_file(folder, ".", [PIN_FILE])
        project = _python_in(path, pin)
        self._recorded = self._recorded.within(project)
        if self._task.settings.python == "agent":
            return None
        if tool == "uv" and self._is_left_to_uv(pin, project):
            return None
        with explained():
            wanted = project if self._supply.ignores_requests else self._recorded
            interpreter = self._supply.interpreter_for(wanted)
            version = interpreter_at(interpreter).version
            if exclusion := python_exclusion(path.name if path else "", project, version):
                raise not_for_this_worker(exclusion)
        self.report_move(interpreter)
        self.is_a_projects = True
        return interpreter

    def _is_left_to_uv(self, pin: Path | None, project: RecordedPython) -> bool:
        if "UV_PYTHON" in os.environ:
            return True
        has_unknown_pin = pin and not project.release
        # uv knows more Pythons than we do, such as PyPy, and would fetch them.
        if has_unknown_pin and self._task.settings.python == "auto":
            return True
        flags = map(str, self._task.config("package_manager.uv_sync_extra_args", ()))
        return any(flag.partition("=")[0] in ("-p", "--python") for flag in flags)

    def report_move(self, python: str | None = None) -> None:
        """Report, once, if the task's Python is not the record's. By default that is its environment's."""
        if self._has_reported or not (self._recorded.names_a_release or self._recorded.unusual):
            return
        given = None
        with optional("tell the task's Python"):
            given = interpreter_at(python or self._task.python)
        if given and self._recorded.is_moved_by(given.version, free_threaded=given.free_threaded):
            hint = _UNUSUAL_HINT if self._recorded.unusual else self._hint
            self._task.report(self._recorded.moved_to(given.version, hint))
        # Only now: the agent may swallow a refusal, and must then get it again.
        self._has_reported = True


def _python_in(project: Path | None, pin: Path | None) -> RecordedPython:
    """Read a project's range and a folder's pin. Whoever installs from a faulty file reports it."""
    recorded = RecordedPython()
    with contextlib.suppress(InputError):
        recorded = read_file(project).recorded_python if project else recorded
    with contextlib.suppress(InputError):
        recorded = attrs.evolve(recorded, release=pinned_release(pin)) if pin else recorded
    return recorded


def is_stale(venv: Path, interpreter: str | None) -> bool:
    """Tell whether a folder is a venv that no longer runs, or that has not the interpreter's version."""
    if not (interpreter and (venv / "pyvenv.cfg").exists()):
        return False
    try:
        return interpreter_at(python_in_venv(venv)).version != interpreter_at(interpreter).version
    except InputError:
        return True


def _empty_venv(venv: Path) -> None:
    """Remove all but the repository, which the agent has cloned into it."""
    for path in venv.iterdir():
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif path.name != _CHECKOUT:
            shutil.rmtree(path)


def _making_venvs_of(interpreter: str) -> contextlib.AbstractContextManager[None]:
    """Lead uv and virtualenv to an interpreter."""
    # Agent 2.0 gives uv only a release. Where `venv` is absent, all agents run their own virtualenv.
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(interpreter)])
    return _variables({"PATH": path, "VIRTUALENV_PYTHON": interpreter})


@contextlib.contextmanager
def _variables(changed: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changed if name in os.environ}
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            del os.environ[name]
        os.environ.update(before)
