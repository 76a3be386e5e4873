"""What a rule knows when it rewrites a line, once the choice is made."""

from __future__ import annotations

import functools
from typing import Callable, Iterable, Sequence

from agent_torch.model.choice import Build, Candidate, Choice, Source
from agent_torch.model.entry import Entry
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Line, Option
from agent_torch.model.versions import Backend
from agent_torch.projects.query import Query
from agent_torch.record.freezes import Users


class RewriteContext:
    """A query together with its answer.

    choice: None where nothing is known to need torch.
    authorized: gives a URL the credentials that the installer needs for it.
    holds_private_packages: whether the mirror that an option names may supply a package of the team's own.
    lines: those that apply on the worker, from included files too, before any was changed.
    requirements: the first line that installs each package.
    is_torchless: whether no package can bring torch in either, because hashes close the list.
    kind: that of the chosen back end, or the worker's where nothing is chosen.
    torch: the chosen torch, for reasons.
    as_recorded: whether the very build was chosen that the record was made with.
    """

    build: Build | None = None
    backend: Backend | None = None
    displaced: frozenset[str] = frozenset()
    torch_source: Source | None = None
    is_torchless = as_recorded = False

    def __init__(
        self,
        query: Query,
        choice: Choice | None,
        *,
        authorized: Callable[[str], str],
        holds_private_packages: Callable[[Option, Sequence[Line]], bool],
    ) -> None:
        self.query, self.request, self.worker = query, query.request, query.worker
        self.choice = choice
        self.authorized = authorized
        self.holds_private_packages = holds_private_packages
        self.lines = query.request.lines
        self.requirements = {line.name: line for line in reversed(self.lines) if line.name and line.installs}
        if choice is None:
            self.kind: str | None = query.kind
            self.torch = "this worker's torch"
            self.is_torchless = query.request.hash_locked
            return
        self.build, self.backend, self.displaced = choice.build, choice.backend, choice.displaced
        self.kind = choice.backend.kind if choice.backend else None
        self.torch, self.torch_source = str(choice.torch), choice.torch.source
        if choice.backend and "+" not in self.torch:
            self.torch += f" ({choice.backend})"
        self.as_recorded = choice.as_pinned and choice.backend == choice.recorded

    def candidate(self, *names: str) -> Candidate | None:
        return self.choice.candidate(*names) if self.choice else None

    @functools.cached_property
    def users(self) -> Users:
        return Users(self.requirements, gone=self.displaced, locked=self.request.hash_locked)

    def torch_wins(self, line: Line, user: str | None, code: Code = Code.PACKAGE_DROPPED) -> Finding | None:
        """Warn of a pin that something else needs, and that has to give way."""
        if user is None:
            return None
        advice = ", so install with --no-deps or lock again" if self.request.hash_locked else ""
        conflict = f"{line.requirement} is needed by {user}, but does not go with {self.torch}"
        return code.warning(f"{conflict}; torch wins{advice}")


class Substitution:
    """A rule for the lines that belong to no one project, such as index options."""

    def __init__(self, context: RewriteContext) -> None:
        self.context = context

    def rewrite(self, line: Line) -> Entry | None:
        """Decide on a line; None passes it on."""
        raise NotImplementedError

    def additions(self) -> Iterable[Entry]:
        """Lines for the end of the file."""
        return ()
