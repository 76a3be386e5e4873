"""Which lists we install, and which the agent installs as it would without us."""

from __future__ import annotations

from typing import Iterable, Sequence

from agent_torch.environment.uv import default_index
from agent_torch.inputs.locations import is_elsewhere, on_index, path_at
from agent_torch.lock.result import Lock
from agent_torch.model.entry import Action
from agent_torch.model.line import Line, Option
from agent_torch.model.settings import Settings

# The agent's parser drops these.
_DROPPED_OPTIONS = ("--index-url", "--find-links", "--no-index")


def agent_can_install(lock: Lock, lines: Sequence[Line], settings: Settings) -> bool:
    """Whether the list needs no torch, and the agent would install what it names."""
    may_need_torch = any(package.is_assumed for package in lock.builds) or _is_unresolved(lock)
    if lock.plan.choice or may_need_torch or lock.is_dated:
        return False
    if any(entry.action is not Action.KEPT for entry in lock.plan.entries):
        return False
    # Its pip may record a checkout as a plain pin, or keep an installed namesake in its place.
    has_checkout = any(line.url and line.is_checkout and not path_at(line.url) for line in lines)
    return not (has_checkout or agent_would_lose(lines, settings))


def agent_would_lose(lines: Iterable[Line], settings: Settings) -> bool:
    """Whether its parser would drop a source or a hash, or take a constraints file for a folder."""
    for line in lines:
        if line.index or line.constraint or line.hashes or "#sha256=" in line.code:
            return True
        options = [option for option in line.options if line.is_options and is_heeded(option, settings)]
        if any(option.name in _DROPPED_OPTIONS for option in options):
            return True
    return False


def is_heeded(option: Option, settings: Settings) -> bool:
    """False for PyPI or PyTorch's index as the main one. The worker's own index stands in for those."""
    if option.name != "--index-url":
        return True
    return not (on_index(option.value, settings) or option.value.rstrip("/") == default_index())


def may_change(line: Line) -> bool:
    """Whether the same line may bring other code tomorrow: a checkout, an archive, or a path."""
    if not line.url or is_elsewhere(line):
        return False
    return line.wheel is None or path_at(line.url) is not None


def _is_unresolved(lock: Lock) -> bool:
    """Whether the installer takes the whole list, so that only its install tells what that needs."""
    return bool(lock.unresolved) and not lock.packages
