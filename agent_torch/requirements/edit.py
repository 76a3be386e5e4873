"""What a substitution is given, and what it gives back."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Callable, Iterable, Sequence

import attrs

from agent_torch.inputs.line import Line
from agent_torch.model.backend import Backend
from agent_torch.model.needs import Needs
from agent_torch.model.plan import Choice, Pick
from agent_torch.model.request import Request
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.requirements.users import Users


@attrs.frozen(kw_only=True, slots=False)
class Context:
    """All substitutions read the same choice, and the lines as they were before any of them.

    lines: those that apply on the worker, from included files too.
    base: the folder of the file.
    needs: what the chosen build depends on; None if that is not known, or no line could be affected.
    authorized: adds the credentials that the installer needs for a URL.
    hashes: the SHA-256 digests that are known for a pick.
    """

    lines: Sequence[Line]
    request: Request
    choice: Choice
    worker: Worker
    settings: Settings
    base: Path | None
    needs: Needs | None
    authorized: Callable[[str], str]
    hashes: Callable[[Pick], Sequence[str]]

    @property
    def backend(self) -> Backend | None:
        return self.choice.backend

    @property
    def torch(self) -> str:
        """The chosen torch, for reasons."""
        pick = self.choice.torch
        return (
            str(pick)
            if (pick.version and pick.version.local) or not self.backend
            else f"{pick} ({self.backend})"
        )

    @property
    def as_recorded(self) -> bool:
        return self.choice.as_pinned and self.backend == self.choice.recorded

    @functools.cached_property
    def requirements(self) -> dict[str, Line]:
        """The first line that installs each project."""
        return {line.name: line for line in reversed(self.lines) if line.name and not line.constraint}

    @functools.cached_property
    def users(self) -> Users:
        return Users(self.requirements, locked=self.request.hash_locked)

    def torch_wins(self, line: Line, user: str | None) -> str | None:
        """The warning for a pin that something else needs, and that has to give way."""
        if user is None:
            return None
        warning = f"{line.requirement} is needed by {user}, but does not go with {self.torch}; torch wins"
        return warning + ", so install with --no-deps or lock again" * self.request.hash_locked


@attrs.frozen
class Edit:
    """``action`` is kept, replaced, dropped or added. ``code`` is the new line, without a comment."""

    action: str
    code: str = ""
    reason: str = ""
    warning: str | None = None
    name: str | None = None


def keep(warning: str | None = None) -> Edit:
    return Edit("kept", warning=warning)


def drop(reason: str, warning: str | None = None) -> Edit:
    return Edit("dropped", reason=reason, warning=warning)


def replace(code: str, reason: str, warning: str | None = None) -> Edit:
    return Edit("replaced", code, reason, warning)


def add(name: str | None, code: str, reason: str, warning: str | None = None) -> Edit:
    return Edit("added", code, reason, warning, name)


def requirement(name: str, extras: Iterable[str], rest: str, marker: str = "") -> str:
    listed = ",".join(dict.fromkeys(extras))
    # After a URL, the space before the semicolon is part of the syntax.
    return (f"{name}[{listed}]" if listed else name) + rest + (f" ; {marker}" if marker else "")


def with_hashes(code: str, digests: Iterable[str]) -> str:
    """A URL's fragment alone would not keep pip in hash mode."""
    return " ".join([code, *(f"--hash=sha256:{digest}" for digest in digests)])


class Substitution:
    """Each line is offered to the substitutions in order, and the first that matches decides."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def match(self, line: Line) -> bool:
        raise NotImplementedError

    def replace(self, line: Line) -> Edit:
        raise NotImplementedError

    def additions(self) -> Iterable[Edit]:
        """Lines for the end of the file."""
        return ()
