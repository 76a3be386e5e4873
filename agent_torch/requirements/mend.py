"""Mending the lines that cannot install on a worker as they are written. No other line is touched."""

from __future__ import annotations

from typing import Collection, Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

import attrs

from agent_torch.facts.mending import absent_row, is_build_path, is_site_suffix
from agent_torch.facts.stack import FAMILY, NEEDING_TORCH, TRITONS, XLA, library_kind
from agent_torch.inputs.line_problems import MODULE_AND_PROJECT, NAMELESS
from agent_torch.inputs.locations import is_elsewhere, path_at
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.entry import Entry, drop, replace
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.worker import Worker

# The choice reads these lines, and has its own rules for them.
_CHOSEN_LINES = (*NEEDING_TORCH, *TRITONS)


def mend(lines: Sequence[Line], worker: Worker) -> Mapping[Line, Entry]:
    """An entry for each line that must change. ``lines`` are those that apply on the worker."""
    listed = {line.name for line in lines if line.name and line.installs}
    first_pins: dict[str, Line] = {}
    entries = {}
    for line in (line for line in lines if line.installs):
        entry = _mend_alone(line, worker, listed)
        current = entry.line if entry else line
        if current and current.name and _is_plain_pin(current):
            first = first_pins.setdefault(current.name, current)
            if first.conflicts_with(current.need.versions) and current.conflicts_with(first.need.versions):
                entry = drop(line, "an earlier line pins another version")
        if entry:
            entries[line] = entry
    return entries


def _is_plain_pin(line: Line) -> bool:
    """Whether it pins a release outside the torch family, whose contradictions are refusals."""
    return line.pin is not None and not line.url and line.name not in (*FAMILY, XLA.name)


def mending_findings(entries: Iterable[Entry]) -> Iterator[Finding]:
    """One warning for each reason, which names all its lines."""
    names: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        verb = "mended" if entry.line else "dropped"
        shown = (entry.line and entry.line.requirement) or (entry.original and _shown(entry.original))
        names.setdefault((verb, entry.reason), []).append(shown or "")
    for (verb, reason), each in names.items():
        yield Code.LINE_MENDED.warning(f"{verb} {', '.join(dict.fromkeys(each))}: {reason}")


def _shown(line: Line) -> str:
    return line.name if line.name and line.url else line.requirement


def _mend_alone(line: Line, worker: Worker, listed: Collection[str]) -> Entry | None:
    if not line.name:
        return drop(line, "it names no package") if NAMELESS.fullmatch(line.requirement) else None
    if found := MODULE_AND_PROJECT.fullmatch(line.requirement):
        return _respelled(
            line, found["pin"] or "", "its line had the name of its module too", found["project"]
        )
    is_frozen_path = _is_frozen_path(line)
    has_own_source = bool(line.url) and not is_frozen_path
    if line.name in _CHOSEN_LINES or has_own_source or "${" in line.code:
        return None

    allowed, row = line.allowed, None if library_kind(line.name) else absent_row(line.name)
    suffix = line.pin.local if line.pin else None
    if row and not row.may_install(None if suffix or not allowed else allowed.specifier, worker, listed):
        return drop(line, f"it belongs to {row.belongs_to}, and does not install here")
    if is_frozen_path:
        return _respelled(
            line, f"=={line.pin.public}" if line.pin else "", "it was a path on another machine"
        )
    if line.pin and suffix and is_site_suffix(suffix):
        return _respelled(line, f"=={line.pin.public}", "its suffix was that of another site's own build")
    return _respelled(line, "", "its version was missing") if line.versions == "==" else None


def _is_frozen_path(line: Line) -> bool:
    """Whether it names a wheel, or a build's folder, that only the recording machine had."""
    path = path_at(line.url or "")
    if path is None or line.is_checkout:
        return False
    is_absolute = path.is_absolute() or bool(local_path(line.url or ""))
    return is_absolute and bool(line.wheel or is_build_path(unquote(line.url or ""))) and is_elsewhere(line)


def _respelled(line: Line, versions: str, reason: str, name: str = "") -> Entry:
    new = requirement_line(
        name or line.name or "", versions, extras=line.extras, marker=line.marker, options=line.hashes
    )
    comment = f"# agent-torch: was {hide_credentials(line.requirement)}"
    return replace(line, attrs.evolve(new, location=line.location, via=line.via, comment=comment), reason)
