"""The file that each resolved release is installed from, held to the record's hashes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import attrs

from agent_torch.compat.tags import best_or_none
from agent_torch.facts.stack import in_stack
from agent_torch.lock.provider import wheel_of
from agent_torch.lock.resolver import Pin, Resolver, Row, bare
from agent_torch.lock.result import Package
from agent_torch.lock.uv_cache import UvCache, is_fresh, noted_in, renew
from agent_torch.model.credentials import has_secrets, without_user_info
from agent_torch.model.errors import uninstallable
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan

_SHA256_LENGTH = 64


def located(pins: Sequence[Pin], plan: Plan, resolver: Resolver, cache: UvCache) -> list[Package]:
    """Find the file of each pin."""
    listed = {line.name: line for line in reversed(plan.lines) if line.index or line.options}
    lines = [_pinned(pin, listed.get(pin.name)) for pin in pins]
    found = {row["name"]: row for row in rows_for(list(map(bare, lines)), plan.worker, resolver, cache)}
    if signed := [name for name, row in found.items() if any(map(has_secrets, _links(row)))]:
        # Their pages hold the same tokens.
        cache.clean(signed)
    return [_package_in(found[line.name], line, plan) for line in lines]


def check_hashes(packages: Sequence[Package], pins: Sequence[Pin], plan: Plan) -> None:
    """Refuse a file that the record's hashes rule out, and in a locked list a package that has none."""
    reasons = []
    demanded = _must_be_hashed(pins, plan)
    for package in packages:
        if package.kept:
            continue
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


def rows_for(lines: Sequence[Line], worker: Worker, resolver: Resolver, cache: UvCache) -> list[Row]:
    """Ask uv for the files. It downloads one whose page has no hash, so that answer is kept for a day."""
    rows = resolver.locate_offline(lines) if lines else []
    if rows is not None:
        return rows
    indexes = resolver.indexes
    sources = [worker, indexes.urls, indexes.find_links, indexes.switches]
    marks = {line.name: cache.mark_of([*sources, line.code, line.index]) for line in lines}
    is_down = resolver.is_offline
    kept = {name: noted_in(mark) for name, mark in marks.items() if is_down or is_fresh(mark)}
    lacking = [line for line in lines if not kept.get(line.name)]
    rows = resolver.locate(lacking) if lacking else []
    for row in rows:
        # A file on this machine may change at any time.
        if all(link.startswith("http") and not has_secrets(link) for link in map(_url_of, files_of(row))):
            renew(marks[row["name"]], row)
    return [*filter(None, kept.values()), *rows]


def _must_be_hashed(pins: Sequence[Pin], plan: Plan) -> set[str]:
    """Name the projects for which pip would demand a hash. What only our own build needs is excused."""
    if not plan.request.hash_locked or plan.document.is_closed:
        return set()
    hashed = {line.name for line in plan.lines if line.hashes and not in_stack(line.name)}
    needed = {pin.name for pin in pins if hashed.intersection(pin.users)}
    return needed | {name for name in plan.request.projects if not in_stack(name)}


def _pinned(pin: Pin, listed: Line | None) -> Line:
    """Make the line for one release, with the hashes, the settings and the index that the list gives it."""
    line = requirement_line(pin.name, pin.line.versions, options=listed.options if listed else ())
    return attrs.evolve(line, index=listed.index, location=listed.location) if listed else line


def files_of(row: Row) -> list[Mapping[str, Any]]:
    return [*row.get("wheels", ()), *filter(None, [row.get("sdist")])]


def _links(row: Row) -> list[str]:
    return [without_user_info(_url_of(file)) for file in files_of(row)]


def _url_of(file: Mapping[str, Any]) -> str:
    return str(file.get("url") or Path(file["path"]).absolute().as_uri())


def sha256_of(file: Mapping[str, Any]) -> str:
    return str(file.get("hashes", {}).get("sha256", "")).lower()


def _package_in(row: Row, pin: Line, plan: Plan) -> Package:
    """Choose among a release's files: the best wheel that the record's hashes allow, or else its sdist."""
    allowed = {digest.lower().partition(":")[2] for digest in pin.values("--hash")}
    files = [file for file in files_of(row) if sha256_of(file) in allowed] or files_of(row)
    wheels = [wheel_of(f"{_url_of(file)}#sha256={sha256_of(file)}") for file in files]
    wheel = best_or_none([wheel for wheel in wheels if wheel], plan.worker)
    package = Package(name=pin.name, version=pin.pin, line=pin, wheel=wheel)
    if wheel:
        return attrs.evolve(package, source=wheel.sha256 or "")
    return attrs.evolve(package, source=sha256_of(row.get("sdist", {})))
