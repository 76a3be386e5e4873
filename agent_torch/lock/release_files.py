"""The files of each resolved release: when they were uploaded, and which one is installed."""

from __future__ import annotations

from datetime import date
from pathlib import Path
from typing import Iterable, NamedTuple, Sequence

import attrs

from agent_torch.compat.tags import best_or_none
from agent_torch.environment.uv import NoSolution
from agent_torch.facts.stack import in_stack, is_torchs_library
from agent_torch.lock.planner import Leeway
from agent_torch.lock.provider import wheel_of
from agent_torch.lock.resolver import Pin, Problem, Resolver, Row, bare, names_in
from agent_torch.lock.result import Package
from agent_torch.lock.uv_cache import is_fresh, noted_in, renew
from agent_torch.model.credentials import has_secrets, is_signed
from agent_torch.model.errors import uninstallable
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import NEWEST
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan

_SHA256_LENGTH = 64
# uv names one absent release at a time.
_ABSENT_RELEASES = 12


class File(NamedTuple):
    """A wheel or an sdist. ``sha256`` and ``uploaded`` are empty where its index does not tell them."""

    url: str
    sha256: str
    uploaded: str
    is_wheel: bool


def files_of(row: Row) -> list[File]:
    return [
        File(
            url=file.get("url") or Path(file["path"]).absolute().as_uri(),
            sha256=file.get("hashes", {}).get("sha256", "").lower(),
            uploaded=str(file.get("upload-time", "")),
            is_wheel=file is not row.get("sdist"),
        )
        for file in filter(None, [*row.get("wheels", ()), row.get("sdist")])
    ]


def _locate(lines: Sequence[Line], worker: Worker, resolver: Resolver) -> dict[str, list[File]]:
    """Ask uv for each project's files."""
    rows = resolver.locate_offline(lines) if lines else []
    if rows is None:
        rows = _locate_online(lines, worker, resolver)
    return {row["name"]: files_of(row) for row in rows}


def _locate_online(lines: Sequence[Line], worker: Worker, resolver: Resolver) -> list[Row]:
    """Ask the indexes. uv downloads a file whose page has no hash, so each answer is kept for a day."""
    indexes = resolver.indexes
    sources = [worker, indexes.urls, indexes.find_links, indexes.switches]
    marks = {line.name: resolver.cache.mark_of([*sources, line.code, line.index]) for line in lines}
    kept = {name: noted_in(mark) for name, mark in marks.items() if resolver.is_offline or is_fresh(mark)}
    lacking = [line for line in lines if not kept.get(line.name)]
    rows = resolver.locate(lacking) if lacking else []
    for row in rows:
        # A file on this machine may change at any time.
        if all(file.url.startswith("http") and not has_secrets(file.url) for file in files_of(row)):
            renew(marks[row["name"]], row)
    return [*filter(None, kept.values()), *rows]


class Upload(NamedTuple):
    """When a release reached its index.

    is_compiled: whether it has wheels for this platform alone.
    is_copy: whether uv takes it from a source without dates, which has the main index's very file.
    """

    day: date
    is_compiled: bool
    is_copy: bool = False

    @classmethod
    def of(cls, files: Sequence[File]) -> Upload | None:
        first = min((file.uploaded for file in files), default="")
        is_compiled = any("-none-any.whl" not in file.url for file in files if file.is_wheel)
        return cls(date.fromisoformat(first[:10]), is_compiled) if first else None


class Uploads:
    """Looks up when each release reached its index, once. Call ``learn`` before ``of``."""

    def __init__(self, worker: Worker, resolver: Resolver) -> None:
        self._worker, self._resolver = worker, resolver
        self._known: dict[str, Upload | None] = {}

    def of(self, pins: Iterable[Pin]) -> dict[Pin, Upload]:
        return {pin: upload for pin in pins if (upload := self._known.get(pin.release.code))}

    def learn(self, pins: Iterable[Pin], problem: Problem) -> None:
        """Look up the pins of an answer to this problem. Raises UvError if the indexes fail."""
        indexes = {line.name: line.index for line in problem.lines if line.index}
        new = [pin for pin in pins if _is_datable(pin) and pin.release.code not in self._known]
        lines = [attrs.evolve(pin.release, index=indexes.get(pin.name, "")) for pin in new]
        found = self._files(lines, self._resolver)
        uploads = {line: Upload.of(files) for line, files in found.items()}
        # A wheelhouse must not pair today's release of one project with an old one of another.
        if main := self._resolver.of_main_index():
            undated = [line for line in found if not (uploads[line] or line.index)]
            for line, originals in self._files(undated, main).items():
                own = {file.sha256 for file in found[line] if not file.uploaded}
                if (upload := Upload.of(originals)) and own <= {file.sha256 for file in originals}:
                    uploads[line] = upload._replace(is_copy=True)
        self._known.update({line.code: uploads.get(line) for line in lines})

    def _files(self, lines: Sequence[Line], resolver: Resolver) -> dict[Line, list[File]]:
        """Find the files of the releases that an index has. Others are installed, or a URL's."""
        for _ in range(_ABSENT_RELEASES):
            try:
                found = _locate(lines, self._worker, resolver)
            except NoSolution as failure:
                others = [line for line in lines if line.name not in names_in(failure.words)]
                lines = others if others != lines else []
            else:
                return {line: found[line.name] for line in lines if line.name in found}
        return {}


def _is_datable(pin: Pin) -> bool:
    """Whether to look its date up. A stand-in has none, and torch alone decides its libraries."""
    if is_torchs_library(pin.name):
        return False
    return pin.version != NEWEST and not pin.version.local


def packages_for(pins: Sequence[Pin], plan: Plan, resolver: Resolver) -> list[Package]:
    """Choose the file of each pin."""
    listed = {line.name: line for line in reversed(plan.lines) if line.index or line.options}
    lines = [_pinned(pin, listed.get(pin.name, Line())) for pin in pins]
    found = _locate(list(map(bare, lines)), plan.worker, resolver)
    if signed := [name for name, files in found.items() if any(is_signed(file.url) for file in files)]:
        # Their pages hold the same tokens.
        resolver.cache.clean(signed)
    return [_package(line, found[line.name], plan.worker) for line in lines]


def _pinned(pin: Pin, listed: Line) -> Line:
    """Make the line for one release, with the hashes, the settings and the index that the list gives it."""
    line = requirement_line(pin.name, pin.line.versions, options=listed.options)
    return attrs.evolve(line, index=listed.index, location=listed.location)


def _package(pin: Line, files: Sequence[File], worker: Worker) -> Package:
    """Choose among a release's files: the best wheel that the record's hashes allow, or else its sdist."""
    hashes = {digest.lower().partition(":")[2] for digest in pin.values("--hash")}
    allowed = [file for file in files if file.sha256 in hashes] or files
    wheels = filter(None, (wheel_of(f"{file.url}#sha256={file.sha256}") for file in allowed))
    wheel = best_or_none(list(wheels), worker)
    sdist = next((file.sha256 for file in files if not file.is_wheel), "")
    source = wheel.sha256 if wheel else sdist
    return Package(name=pin.name, version=pin.pin, line=pin, wheel=wheel, source=source or "")


def check_hashes(packages: Sequence[Package], pins: Sequence[Pin], plan: Plan) -> None:
    """Refuse a file that the record's hashes rule out, and in a locked list a package that has none."""
    reasons = []
    demanded = _must_be_hashed(pins, plan) if Leeway.of(plan).demands_hashes else set()
    for package in (package for package in packages if not package.kept):
        if package.line.hashes:
            if _is_ruled_out(package):
                reasons.append(f"{package.line.cited}: the list lacks its file's sha256:{package.source}")
        elif package.name in demanded and not package.line.url:
            reasons.append(f"{package}: the list is locked with hashes, and has none for it")
    if reasons:
        raise uninstallable(plan.worker, reasons, "if you trust these files, lock the requirements again")


def _is_ruled_out(package: Package) -> bool:
    """Whether its line's hashes can be compared with its file's, and none is the same."""
    allowed = [digest.lower() for digest in package.line.values("--hash")]
    if len(package.source) != _SHA256_LENGTH or f"sha256:{package.source}" in allowed:
        return False
    return all(digest.startswith("sha256:") for digest in allowed)


def _must_be_hashed(pins: Sequence[Pin], plan: Plan) -> set[str]:
    """Name the projects for which pip would demand a hash. What only our own build needs is excused."""
    hashed = {line.name for line in plan.lines if line.hashes and not in_stack(line.name)}
    needed = {pin.name for pin in pins if hashed.intersection(pin.users)}
    return needed | {name for name in plan.request.projects if not in_stack(name)}
