"""uv as a resolver, with the indexes, credentials and flags of the task's installer."""

from __future__ import annotations

import copy
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import attrs
from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.environment.installer import requirements_file
from agent_torch.environment.uv import BuildFailure, NoSolution, UvError, UvTimeout, run_uv
from agent_torch.lock.indexes import Indexes
from agent_torch.lock.uv_cache import UvCache
from agent_torch.model.credentials import without_secrets
from agent_torch.model.findings import Code, Finding, spelled
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import NEWEST
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.sections import toml_values

# An isolated build that asks for torch fails at once, where it would download PyPI's and build for that.
NO_TORCH = requirement_line("torch", "<0")
_PROJECT = "agent-torch-list"
_OFFLINE_SECONDS = 30

# A package of a pylock.toml.
Row = Mapping[str, Any]


class SourceDown(UvError):
    """A source of the task's installer fails, and some lines have not resolved without it."""


class Problem(NamedTuple):
    """One question for uv.

    excluded: the projects that stay out, whoever needs them.
    overrides: the lines that overrule what packages ask for.
    preferred: the pins that are kept where they can be.
    is_guess: whether the cache alone answers, though it may be stale or lack a page.
    """

    lines: tuple[Line, ...] = ()
    flags: tuple[str, ...] = ()
    excluded: frozenset[str] = frozenset()
    overrides: tuple[Line, ...] = ()
    preferred: tuple[Line, ...] = ()
    is_guess: bool = False

    @property
    def builds_sdists(self) -> bool:
        return "--no-build" not in self.flags

    def plus(
        self, lines: Iterable[Line], *flags: str, excluded: Iterable[str] = (), overrides: Iterable[Line] = ()
    ) -> Problem:
        return self._replace(
            lines=(*self.lines, *lines),
            flags=(*self.flags, *flags),
            excluded=self.excluded.union(excluded) - {""},
            overrides=tuple(dict.fromkeys([*self.overrides, *overrides])),
        )


# uv builds no sdist for these.
WITHOUT_DEPENDENCIES = Problem(flags=("--no-deps",))
_LOCATING = WITHOUT_DEPENDENCIES.plus([], "--format=pylock.toml")


class Pin(NamedTuple):
    """A line of uv's answer, and the projects that need it. A URL that tells no version is the newest."""

    name: str
    version: Version
    line: Line
    users: tuple[str, ...]

    @property
    def release(self) -> Line:
        """The line without its extras."""
        return requirement_line(self.name, self.line.versions)


def bare(line: Line) -> Line:
    """Spell a line as uv reads it, without its marker and its options."""
    extras = () if line.constraint else line.extras
    versions = spelled("", line.dependency.versions)
    plain = requirement_line(line.name, versions, url=line.url, extras=extras, constraint=line.constraint)
    return attrs.evolve(plain, index=line.index)


class Resolver:
    """Asks uv to pin lines and to find their files, from the network or from its cache.

    Its methods raise NoSolution, BuildFailure, or another UvError for a failure that proves nothing.

    flags: those that say for which Python it resolves.
    prefers_cache: whether to ask the network only for what the cache cannot answer.
    was_online: whether any answer has come from the network.
    build_limits: constraints on the tools of the source builds that tell an sdist's needs.
    findings: the fallbacks that it has taken.
    """

    def __init__(
        self, indexes: Indexes, flags: Sequence[str], cache: UvCache, variables: Mapping[str, str] = {}
    ) -> None:
        self.indexes = self._all_indexes = indexes
        self.cache, self.scratch = cache, cache.scratch
        self.prefers_cache = self.was_online = False
        self.build_limits: Sequence[Line] = ()
        self.findings: list[Finding] = []
        self.deadline: float | None = None
        self._flags, self._variables = [*flags, f"--cache-dir={cache.folder}"], variables
        self._outage: UvError | None = None
        self._answers: dict[object, str | UvError] = {}

    @property
    def is_offline(self) -> bool:
        """Whether the cache answers because the network has failed."""
        return self._outage is not None

    @property
    def has_lost_a_source(self) -> bool:
        """Whether it goes on without a source that has failed."""
        return self.indexes != self._all_indexes

    def resolve(self, problem: Problem) -> list[Pin]:
        """Pin the lines and all that they need."""
        problem = problem.plus([], "--no-strip-extras", "--annotation-style=line")
        return _pins_in(self._guess(problem) if problem.is_guess else self._answer(problem))

    def locate(self, lines: Iterable[Line], *flags: str) -> list[Row]:
        """Find the files of each line."""
        return _rows_in(self._answer(_LOCATING.plus(lines, *flags)))

    def locate_offline(self, lines: Iterable[Line]) -> list[Row] | None:
        """Find them by the cached pages, if those tell every hash."""
        answer = self._from_cache(_LOCATING.plus(lines))
        return None if answer is None else _rows_in(answer)

    def finds(self, line: Line, *flags: str) -> Pin | None:
        """Pin one line, if an index has a file for it."""
        try:
            return self.resolve(WITHOUT_DEPENDENCIES.plus([line], *flags))[0]
        except NoSolution:
            return None

    def with_switch(self, flag: str, value: str) -> Resolver:
        """Make a resolver that differs in one of the installer's settings."""
        return self._with(self.indexes.with_switch(flag, value))

    def of_main_index(self) -> Resolver | None:
        """Make a resolver without the extra sources, if there are any and all are asked for each name."""
        indexes = self.indexes
        if "--no-index" in indexes.switches:
            return None
        asks_all = "--index-strategy=unsafe-best-match" in indexes.switches
        has_rivals = asks_all if indexes.extra else bool(indexes.find_links)
        return self._with(attrs.evolve(indexes, extra=(), find_links=())) if has_rivals else None

    def _with(self, indexes: Indexes) -> Resolver:
        other = copy.copy(self)
        other.indexes = other._all_indexes = indexes
        other._answers = {}
        return other

    def _answer(self, problem: Problem) -> str:
        question = (problem, *self.build_limits)
        if question not in self._answers:
            try:
                self._answers[question] = self._from_cache_or_network(problem)
            except (NoSolution, BuildFailure) as failure:
                self._answers[question] = failure
        answer = self._answers[question]
        if isinstance(answer, UvError):
            raise answer
        return answer

    def _guess(self, problem: Problem) -> str:
        try:
            return self._compile(problem.plus([], "--offline"), _OFFLINE_SECONDS)
        except NoSolution:
            raise
        except UvError as fault:
            raise NoSolution(fault.message) from None

    def _from_cache_or_network(self, problem: Problem) -> str:
        if not self._outage:
            answer = self._from_cache(problem) if self.prefers_cache else None
            if answer is not None:
                return answer
            try:
                return self._from_network(problem)
            except (NoSolution, BuildFailure):
                raise
            except UvError as fault:
                self._outage, self.indexes = fault, self._all_indexes
        answer = self._from_cache(problem)
        if answer is None:
            # What the cache lacks may well exist. Unless time is up, the next question may be luckier.
            outage = self._outage
            if not isinstance(outage, UvTimeout):
                self._outage = None
            raise outage
        message = f"using what is cached of the package index: {self._outage.message}"
        self.findings = [Code.INDEX_FALLBACK.note(message)]
        return answer

    def _from_cache(self, problem: Problem) -> str | None:
        flags = tuple(flag for flag in (*problem.flags, "--offline") if flag != "--refresh")
        try:
            return self._compile(problem._replace(flags=flags), _OFFLINE_SECONDS)
        except BuildFailure:
            raise
        except UvError:
            return None

    def _from_network(self, problem: Problem) -> str:
        """Ask the indexes. Like pip, go on without an extra one that fails."""
        while True:
            seconds = None if self.deadline is None else max(0.01, self.deadline - time.monotonic())
            self.was_online = True
            try:
                return self._compile(problem, seconds)
            except (NoSolution, BuildFailure):
                raise
            except UvError as fault:
                dead = self.indexes.dead_source(fault.words)
                if dead is None:
                    raise
                self.indexes = self.indexes.without(dead)
                message = f"{without_secrets(dead)} is left out, as pip would leave it: {fault.message}"
                self.findings.append(Code.INDEX_FALLBACK.note(message))

    def _compile(self, problem: Problem, seconds: float | None) -> str:
        command = ["pip", "compile", "--quiet", "--no-header"]
        command.append(f"--build-constraints={self._file([NO_TORCH, *self.build_limits])}")
        command += dict.fromkeys([*self._flags, *problem.flags, *self.indexes.switches])
        if problem.excluded:
            command.append(f"--excludes={self._file(map(requirement_line, sorted(problem.excluded)))}")
        if problem.overrides:
            command.append(f"--overrides={self._file(problem.overrides)}")
        # uv prefers the pins that this file holds, and then writes its answer there alone.
        output = self._file(problem.preferred) if problem.preferred else None
        if output:
            command.append(f"--output-file={output}")
        bound = [line for line in problem.lines if line.index and line.installs]
        free = [line for line in problem.lines if line not in bound]
        command.append(self._file([*self.indexes.options(), *free]))
        if bound:
            command.append(self._project_with(bound))
        environ = {**self.indexes.environ(), **self._variables}
        answer = run_uv(command, environ, folder=self.indexes.installer.folder, seconds=seconds)
        return Path(output).read_text("utf-8") if output else answer

    def _file(self, lines: Iterable[Line]) -> str:
        return requirements_file(list(lines), self.scratch)

    def _project_with(self, lines: Sequence[Line]) -> str:
        """Write a pyproject.toml, the one format in which a package can be bound to an index."""
        indexes = list(dict.fromkeys(line.index for line in lines))
        rows = ["[project]", f'name = "{_PROJECT}"', 'version = "0"']
        rows += [f"dependencies = {json.dumps([line.code for line in lines])}", "[tool.uv.sources]"]
        bound = {line.name: indexes.index(line.index) for line in lines}
        rows += [f'"{name}" = {{ index = "bound-{number}" }}' for name, number in bound.items()]
        for number, index in enumerate(indexes):
            url = json.dumps(self.indexes.authorized(index))
            rows += ["[[tool.uv.index]]", f'name = "bound-{number}"', f"url = {url}", "explicit = true"]
            if index in self.indexes.flat:
                rows.append('format = "flat"')
        path = Path(tempfile.mkdtemp(dir=self.scratch), "pyproject.toml")
        path.write_text("\n".join(rows), encoding="utf-8")
        return str(path)


def no_solution(words: str) -> NoSolution:
    """Make a failure that uv has not reported itself."""
    failure = NoSolution(words)
    failure.words = words
    return failure


def names_in(words: str) -> set[str]:
    """List the words of uv's explanation, spelled as the names of projects."""
    return {canonicalize_name(word.strip(".")) for word in re.findall(r"[\w.-]+", words)}


def _rows_in(answer: str) -> list[Row]:
    return list(toml_values(answer, "uv's answer").get("packages", ()))


def _pins_in(answer: str) -> list[Pin]:
    """Read lines such as ``sympy==1.13.3  # via -r in.txt, torch``."""
    lines = [line for line in map(parse_line, answer.splitlines()) if line.installs]
    return [Pin(line.name, line.pin or NEWEST, line, _users_in(line.comment)) for line in lines]


def _users_in(comment: str) -> tuple[str, ...]:
    users = [user.split()[0] for user in comment.partition("via ")[2].split(", ") if user.strip()]
    return tuple(user for user in users if not user.startswith(("-", _PROJECT)))
