"""Mending the lines that cannot install on a worker as they are written. No other line is touched."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Collection, Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

import attrs

from agent_torch.facts.mending import absent_row, is_public_build, is_site_suffix
from agent_torch.facts.stack import FAMILY, NEEDING_TORCH, TRITONS, XLA, library_kind
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.entry import Entry, drop, replace
from agent_torch.model.errors import uninstallable
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Amendment, Line, requirement_line
from agent_torch.model.wheel import Installed, is_same_url
from agent_torch.model.worker import Worker
from agent_torch.record.line_syntax import MODULE_AND_PROJECT, NAMELESS
from agent_torch.record.locations import hashes_of_wheel, is_elsewhere

# The choice reads these lines, and has its own rules for them.
_CHOSEN_LINES = (*NEEDING_TORCH, *TRITONS)


def mend(
    lines: Sequence[Line],
    worker: Worker,
    given: Mapping[str, Installed] | None = None,
    amendments: Mapping[Line, Amendment] = {},
) -> Mapping[Line, Entry]:
    """Give an entry for each line that must change. ``lines`` are those that apply on the worker.

    given: the packages that are there on purpose, if the lines are for an install and not for a text.
    amendments: what a resolver has found to be needed besides.
    """
    requirements = [line for line in lines if line.installs]
    listed = {line.name for line in requirements if line.name}
    first_pins: dict[tuple[str, str], Line] = {}
    entries = {}
    for line in requirements:
        entry = _mend_alone(line, worker, listed, given)
        current = entry.line if entry else line
        if current and _is_plain_pin(current):
            file = re.sub(r":\d+$", "", line.location)
            if _differ(first_pins.setdefault((current.name, file), current), current):
                entry = drop(line, "an earlier line pins another version")
        if line in amendments:
            instead, reason, finding = amendments[line]
            entry = replace(line, instead, reason, finding) if instead else drop(line, reason, finding)
        if entry:
            entries[line] = entry
    _refuse_rivals(first_pins.values(), worker)
    return entries


def _differ(one: Line, other: Line) -> bool:
    if one is other:
        return False
    return one.conflicts_with(other.dependency.versions) and other.conflicts_with(one.dependency.versions)


def _refuse_rivals(pins: Iterable[Line], worker: Worker) -> None:
    """Refuse different pins in two files. Only in a tracker's one list does the order tell which was used."""
    first_pins: dict[str, Line] = {}
    reasons = []
    for line in pins:
        first = first_pins.setdefault(line.name, line)
        if _differ(first, line):
            reasons.append(f"{line.cited}: it contradicts {first.cited}")
    if reasons:
        raise uninstallable(worker, reasons, "change or remove one of them")


def _is_plain_pin(line: Line) -> bool:
    """Whether it pins a release outside the torch family, whose contradictions are refusals."""
    if line.url or line.name in ("", *FAMILY, XLA.name):
        return False
    return line.pin is not None


def mending_findings(entries: Iterable[Entry]) -> Iterator[Finding]:
    """Warn once for each reason, naming all its lines, unless an entry has a finding of its own."""
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        if entry.finding:
            yield entry.finding
        elif entry.line:
            groups.setdefault(("mended", entry.reason), []).append(entry.line.requirement)
        elif line := entry.original:
            shown = line.name if line.name and line.url else line.requirement
            groups.setdefault(("dropped", entry.reason), []).append(shown)
    for (verb, reason), names in groups.items():
        yield Code.LINE_MENDED.warning(f"{verb} {', '.join(dict.fromkeys(names))}: {reason}")


def _mend_alone(
    line: Line, worker: Worker, listed: Collection[str], given: Mapping[str, Installed] | None
) -> Entry | None:
    """Mend what is wrong with a line whatever the other lines pin."""
    name = line.name
    if not name:
        return drop(line, "it names no package") if NAMELESS.fullmatch(line.requirement) else None
    if found := MODULE_AND_PROJECT.fullmatch(line.requirement):
        parts = found.groupdict(default="")
        return _respelled(line, parts["project"], parts["pin"], "its line had the name of its module too")
    if name in _CHOSEN_LINES:
        return None
    # Only pip can tell what a variable stands for.
    if "${" in line.code:
        return None
    if line.url and not _is_frozen_path(line):
        return None

    row = None if library_kind(name) else absent_row(name)
    # No index serves a path, or a pin with a suffix.
    allowed = None if line.suffix else line.allowed
    if row and not row.may_install(allowed.specifier if allowed else None, worker, listed):
        return drop(line, f"it belongs to {row.belongs_to}, and does not install here")
    if line.url:
        return _mend_path(line, given)
    if line.suffix and is_site_suffix(line.suffix):
        return _respelled(line, name, _public_pin(line), "its suffix was that of another site's own build")
    return _respelled(line, name, "", "its version was missing") if line.versions == "==" else None


def _is_frozen_path(line: Line) -> bool:
    """Whether it names a wheel, or a build's folder, that only the recording machine had."""
    if line.is_checkout or not is_elsewhere(line):
        return False
    return local_path(line.url) is not None or Path(line.url).is_absolute()


def _mend_path(line: Line, given: Mapping[str, Installed] | None) -> Entry | None:
    """Find the same package elsewhere. One that may be private stays, as the index's may be a stranger's."""
    if is_public_build(unquote(line.url)):
        return _respelled(line, line.name, _public_pin(line), "it was a public builder's path")
    if given is None:
        # pip's format has no hash for one line alone.
        return None
    if line.name in given and _is_the_same(given[line.name], line):
        return drop(line, "its path is gone, and it is installed already")
    if hashes := hashes_of_wheel(line):
        reason = "its path is gone, so a file with its hash is taken"
        entry = _respelled(attrs.evolve(line, options=hashes), line.name, f"=={line.pin}", reason)
        return attrs.evolve(entry, original=line)
    return None


def _is_the_same(present: Installed, line: Line) -> bool:
    """Whether it came from that path, or is the image's own, which the agent would take too."""
    if line.pin not in (None, present.version):
        return False
    return present.inherited or is_same_url(present.url, line.url)


def _public_pin(line: Line) -> str:
    return f"=={line.pin.public}" if line.pin else ""


def _respelled(line: Line, name: str, versions: str, reason: str) -> Entry:
    new = requirement_line(name, versions, extras=line.extras, marker=line.marker, options=line.hashes)
    comment = f"# agent-torch: was {hide_credentials(line.requirement)}"
    new = attrs.evolve(new, location=line.location, via=line.via, comment=comment, provenance=line.provenance)
    return replace(line, new, reason)
