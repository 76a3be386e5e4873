"""What a substitution is given, and what it gives back."""

from __future__ import annotations

import functools
from typing import Callable, Iterable, Sequence

import attrs

from agent_torch.model.backend import Backend
from agent_torch.model.plan import Choice
from agent_torch.model.request import Request
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.requirements.line import Line


@attrs.frozen(kw_only=True, slots=False)
class Context:
    """All substitutions read the same choice, and the lines as they were before any of them.

    lines: those that apply on the worker, from included files too.
    authorized: adds the credentials that the installer needs for a URL.
    """

    lines: Sequence[Line]
    request: Request
    choice: Choice
    worker: Worker
    settings: Settings
    authorized: Callable[[str], str]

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


def add(name: str | None, code: str, reason: str) -> Edit:
    return Edit("added", code, reason, name=name)


def requirement(name: str, extras: Iterable[str], rest: str, marker: str = "") -> str:
    listed = ",".join(dict.fromkeys(extras))
    # After a URL, the space before the semicolon is part of the syntax.
    return (f"{name}[{listed}]" if listed else name) + rest + (f" ; {marker}" if marker else "")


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
