"""A page as it is stored, and the wheels of a project on several pages. A warm run needs no parser."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterable, Mapping, Sequence

import attrs
from packaging.version import InvalidVersion, Version

from agent_torch.model.wheel import Listing, Origin, Wheel, file_at

NO_HASH = "-"
HAS_METADATA = "m"


class PageError(Exception):
    """A reply that is not a whole page or listing. The text says what is wrong with it."""


@attrs.frozen
class Page:
    """The wheels that a page links to, in a form that is quick to store and to load.

    projects: normalised name -> public version -> one line for each file: its URL, its SHA-256 or ``-``,
        ``m`` if it has PEP 658 metadata, and the Pythons that it is for if the page tells them.
    folders: the back-end folders that the page links to.
    signatures: for links with a query, which may be a secret, URL -> that query. Such a page is never stored.
    yanked: the files that the page has withdrawn: each one's URL, and its SHA-256 as above.
    """

    projects: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict)
    folders: tuple[str, ...] = ()
    signatures: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    yanked: tuple[str, ...] = ()


@attrs.frozen
class Rows:
    """One project's rows on one page. ``locate`` gives a row's real URL, or None to leave it out.

    signatures: as in ``Page``.
    """

    releases: Mapping[str, str]
    locate: Callable[[str], str | None]
    origin: Origin
    signatures: Mapping[str, str] = attrs.field(factory=dict, repr=False)


class MergedListing:
    """Where several parts have the same file, the earliest counts."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._wheels: dict[Version, Sequence[Wheel]] = {}

    @functools.cached_property
    def versions(self) -> Sequence[Version]:
        return tuple(sorted(self._rows, reverse=True))

    def wheels(self, version: Version) -> Sequence[Wheel]:
        if version not in self._wheels:
            merged: list[Wheel] = []
            for part, rows in self._rows.get(version, ()):
                earlier = {(wheel.filename, wheel.backend) for wheel in merged}
                wheels = wheels_in(part, rows)
                if earlier:
                    wheels = [wheel for wheel in wheels if (wheel.filename, wheel.backend) not in earlier]
                merged += wheels
            self._wheels[version] = tuple(merged)
        return self._wheels[version]

    @functools.cached_property
    def _rows(self) -> Mapping[Version, Sequence[tuple[Rows, str]]]:
        rows: dict[Version, list[tuple[Rows, str]]] = {}
        for part in self._parts:
            for version, text in part.releases.items():
                rows.setdefault(Version(version), []).append((part, text))
        return rows


def by_release(rows: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Turn the rows of each version, as a file name spells it, into one project of ``Page.projects``."""
    releases: dict[str, list[str]] = {}
    for version in sorted(rows):
        # No current installer takes torch_xla-nightly-...
        with contextlib.suppress(InvalidVersion):
            releases.setdefault(str(Version(version)), []).extend(rows[version])
    return {release: "\n".join(sorted(lines)) for release, lines in releases.items()}


def all_wheels(listing: Listing) -> list[Wheel]:
    return [wheel for version in listing.versions for wheel in listing.wheels(version)]


def wheels_in(part: Rows, rows: str) -> list[Wheel]:
    wheels: dict[str, Wheel | None] = {}
    for row in rows.split("\n"):
        link, digest, *marks = row.split(" ")
        # Rows are sorted, so of two for one URL the one with a hash comes last.
        if url := part.locate(link):
            sha256 = None if digest == NO_HASH else digest
            wheel = file_at(url, sha256=sha256, has_metadata=HAS_METADATA in marks, origin=part.origin)
            pythons = "".join(mark for mark in marks if mark != HAS_METADATA)
            if wheel and (pythons or part.signatures):
                wheel = attrs.evolve(wheel, requires_python=pythons, signature=part.signatures.get(link, ""))
            wheels[url] = wheel
    return [wheel for wheel in wheels.values() if wheel]
