"""The Pythons that this agent can give a task: for its daemon's profile, and for the task's build."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from typing import Any

import attrs

from agent_torch.environment.pythons import Fetcher, installed_pythons
from agent_torch.environment.site import interpreter_at
from agent_torch.environment.uv import UvError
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
from agent_torch.plugin.log import say

# That user may not be able to read what lies in the agent's home folder.
_AS_ANOTHER_USER = ("CLEARML_AGENT_EXEC_USER", "TRAINS_AGENT_EXEC_USER")


class Supply:
    """Looks only when asked, and once. Make a new one to see what has changed."""

    def __init__(self, agent: Any, settings: Settings) -> None:
        self._agent = agent
        # Where our hooks do not fit, the agent chooses as it does for `python: agent`.
        self._is_left_to_agent = settings.python == "agent" or not adapter.is_hooked(
            agent, "install_virtualenv"
        )
        # Read now: once it has chosen, the agent overwrites both.
        self._binary = str(self._config("python_binary") or "")
        self._default_request = self._binary or str(self._config("default_python") or "")
        self._fetcher = Fetcher(settings)
        self._paths: dict[str, str] = {}

    @functools.cached_property
    def default(self) -> str:
        """The interpreter of a task that names no Python."""
        return self._agents_choice(self._default_request or "{}.{}".format(*sys.version_info))

    @functools.cached_property
    def fallback(self) -> str:
        """The interpreter of a task whose Python cannot be had."""
        if self.ignores_requests:
            return self.default
        if self._binary and not self._is_left_to_agent:
            return self.default
        return self._agents_choice("3")

    @property
    def ignores_requests(self) -> bool:
        return bool(self._config("ignore_requested_python_version"))

    @property
    def is_ours_to_choose(self) -> bool:
        """False where the operator has chosen, or where another Python would lose the system's packages."""
        if self._is_left_to_agent or any(map(os.environ.get, _AS_ANOTHER_USER)):
            return False
        # With uv, the agent itself would fetch a Python in spite of both.
        if self._agent.uv.enabled:
            return True
        return not (self._binary or self._config("package_manager.system_site_packages"))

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

    def _agents_choice(self, request: str) -> str:
        return adapter.find_python(self._agent, request) or sys.executable

    def _config(self, key: str) -> Any:
        return adapter.agent_key(self._agent, key)
