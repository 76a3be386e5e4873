"""Mending the lines that cannot install on a worker as they are written. No other line is touched."""

from __future__ import annotations

import re
from typing import Collection, Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

import attrs

from agent_torch.facts.mending import absent_row, is_public_build, is_site_suffix
from agent_torch.facts.stack import FAMILY, NEEDING_TORCH, TRITONS, XLA, library_kind
from agent_torch.inputs.line_problems import MODULE_AND_PROJECT, NAMELESS
from agent_torch.inputs.locations import hashes_of_wheel, is_elsewhere, path_at
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.entry import Entry, drop, replace
from agent_torch.model.errors import uninstallable
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Amendment, Line, requirement_line
from agent_torch.model.wheel import Installed, is_same_url
from agent_torch.model.worker import Worker

# The choice reads these lines, and has its own rules for them.
_CHOSEN_LINES = (*NEEDING_TORCH, *TRITONS)


def mend(
    lines: Sequence[Line],
    worker: Worker,
    given: Mapping[str, Installed] | None = None,
    amendments: Mapping[Line, Amendment] = {},
) -> Mapping[Line, Entry]:
    """An entry for each line that must change. ``lines`` are those that apply on the worker.

    given: the packages that are there on purpose, if the lines are for an install and not for a text.
    amendments: what a resolver has found to be needed besides.
    """
    listed = {line.name for line in lines if line.name and line.installs}
    first_pins: dict[tuple[str, str], Line] = {}
    entries = {}
    for line in (line for line in lines if line.installs):
        entry = _mend_alone(line, worker, listed, given)
        current = entry.line if entry else line
        if current and current.name and _is_plain_pin(current):
            file = re.sub(r":\d+$", "", line.location)
            if _differ(first_pins.setdefault((current.name, file), current), current):
                entry = drop(line, "an earlier line pins another version")
        if line in amendments:
            entry = _amended(line, amendments[line])
        if entry:
            entries[line] = entry
    _refuse_rivals(first_pins.values(), worker)
    return entries


def _amended(line: Line, amendment: Amendment) -> Entry:
    instead, reason, finding = amendment
    return replace(line, instead, reason, finding) if instead else drop(line, reason, finding)


def _differ(one: Line, other: Line) -> bool:
    if one is other:
        return False
    return one.conflicts_with(other.need.versions) and other.conflicts_with(one.need.versions)


def _refuse_rivals(pins: Iterable[Line], worker: Worker) -> None:
    """Refuse different pins in two files. Only in a tracker's one list does the order tell which was used."""
    first_pins: dict[str | None, Line] = {}
    reasons = []
    for line in pins:
        first = first_pins.setdefault(line.name, line)
        if _differ(first, line):
            reasons.append(f"{line.cited}: it contradicts {first.cited}")
    if reasons:
        raise uninstallable(worker, reasons, "change or remove one of them")


def _is_plain_pin(line: Line) -> bool:
    """Whether it pins a release outside the torch family, whose contradictions are refusals."""
    return line.pin is not None and not line.url and line.name not in (*FAMILY, XLA.name)


def mending_findings(entries: Iterable[Entry]) -> Iterator[Finding]:
    """One warning for each reason, which names all its lines, unless an entry has its own."""
    names: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        if entry.finding:
            yield entry.finding
            continue
        verb = "mended" if entry.line else "dropped"
        shown = (entry.line and entry.line.requirement) or (entry.original and _shown(entry.original))
        names.setdefault((verb, entry.reason), []).append(shown or "")
    for (verb, reason), each in names.items():
        yield Code.LINE_MENDED.warning(f"{verb} {', '.join(dict.fromkeys(each))}: {reason}")


def _shown(line: Line) -> str:
    return line.name if line.name and line.url else line.requirement


def _mend_alone(
    line: Line, worker: Worker, listed: Collection[str], given: Mapping[str, Installed] | None
) -> Entry | None:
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
        return _mend_path(line, given)
    if line.pin and suffix and is_site_suffix(suffix):
        return _respelled(line, f"=={line.pin.public}", "its suffix was that of another site's own build")
    return _respelled(line, "", "its version was missing") if line.versions == "==" else None


def _is_frozen_path(line: Line) -> bool:
    """Whether it names a wheel, or a build's folder, that only the recording machine had."""
    path = path_at(line.url or "")
    if path is None or line.is_checkout:
        return False
    return (path.is_absolute() or bool(local_path(line.url or ""))) and is_elsewhere(line)


def _mend_path(line: Line, given: Mapping[str, Installed] | None) -> Entry | None:
    """Find the same package elsewhere. One that may be private stays, as the index's may be a stranger's."""
    url = line.url or ""
    if is_public_build(unquote(url)):
        return _respelled(line, f"=={line.pin.public}" if line.pin else "", "it was a public builder's path")
    if given is None:
        # pip's format has no hash for one line alone.
        return None
    if (present := given.get(line.name or "")) and _is_the_same(present, line):
        return drop(line, "its path is gone, and it is installed already")
    if hashes := hashes_of_wheel(line):
        hashed = attrs.evolve(line, options=hashes)
        return attrs.evolve(
            _respelled(hashed, f"=={line.pin}", "its path is gone, so a file with its hash is taken"),
            original=line,
        )
    return None


def _is_the_same(present: Installed, line: Line) -> bool:
    """Whether it came from that path, or is the image's own, which the agent would take too."""
    is_from_there = present.url is not None and is_same_url(present.url, (line.url or "").partition("#")[0])
    return (is_from_there or present.inherited) and line.pin in (None, present.version)


def _respelled(line: Line, versions: str, reason: str, name: str = "") -> Entry:
    new = requirement_line(
        name or line.name or "", versions, extras=line.extras, marker=line.marker, options=line.hashes
    )
    comment = f"# agent-torch: was {hide_credentials(line.requirement)}"
    new = attrs.evolve(new, location=line.location, via=line.via, comment=comment, provenance=line.provenance)
    return replace(line, new, reason)
