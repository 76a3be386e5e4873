"""The hashes that a record has for the very files that were chosen."""

from __future__ import annotations

import re
from typing import Sequence

import attrs

from agent_torch.model.choice import Candidate, Choice
from agent_torch.model.errors import NoBuildError
from agent_torch.model.line import Line
from agent_torch.model.versions import public_version
from agent_torch.model.wheel import Origin, Wheel, wheel_at
from agent_torch.projects.query import Query


def with_recorded_hashes(query: Query, choice: Choice) -> Choice:
    """Hold each chosen file to the record's hash. Raises NoBuildError if its index now has other bytes."""
    candidates = tuple(_checked(query, candidate) for candidate in choice.candidates)
    return attrs.evolve(choice, candidates=candidates)


def _checked(query: Query, candidate: Candidate) -> Candidate:
    wheel = candidate.download
    if wheel is None:
        return candidate
    for line in query.request.lines:
        digests = _recorded_for(query, line, wheel) if line.name == candidate.name else ()
        if not digests or wheel.sha256 in digests:
            continue
        # The table may be older than the record. Then the download tells who is right.
        is_in_doubt = wheel.sha256 is None or wheel.origin is Origin.TABLE
        if is_in_doubt and len(digests) == 1:
            return attrs.evolve(candidate, wheel=attrs.evolve(wheel, sha256=digests[0]))
        if wheel.sha256:
            raise NoBuildError(
                f"{wheel.filename} is not the file that {line.location} has recorded: "
                f"its SHA-256 is now {wheel.sha256}",
                "if you trust the new file, lock the requirements again",
            )
    return candidate


def _recorded_for(query: Query, line: Line, wheel: Wheel) -> Sequence[str]:
    """List the digests that a line allows for this file; none if the line is about other files."""
    if line.file:
        is_same = _is_same_file(wheel_at(line.file.place), wheel)
        return [line.file.sha256] if is_same and line.file.sha256 else []
    digests = [found.lower() for found in re.findall(r"sha256[:=]([0-9a-fA-F]{64})", line.code)]
    if not digests:
        return []
    if line.url:
        return list(dict.fromkeys(digests)) if _is_same_file(line.wheel, wheel) else []
    # Only a suffix makes a pin mean this very build.
    if line.pin != wheel.version or not wheel.version.local:
        return []
    # A pin has the hashes of the platforms that it was locked for, which need not include this one.
    others = query.wheels(wheel.name, public_version(wheel.version))
    elsewhere = {other.sha256 for other in others if other.filename != wheel.filename}
    return [digest for digest in digests if digest not in elsewhere]


def _is_same_file(recorded: Wheel | None, wheel: Wheel) -> bool:
    """Whether two wheels are one, on any host. Without a suffix, one name has other bytes in each folder."""
    if recorded is None or recorded.filename != wheel.filename:
        return False
    return bool(wheel.version.local) or recorded.folder == wheel.folder
