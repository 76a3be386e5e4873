"""Poetry's own tables in ``pyproject.toml``, and its spelling of versions."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterable, Iterator

from packaging.utils import canonicalize_name

from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.line import Line
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.versions import parse_versions
from agent_torch.record.project_lines import (
    conjunction,
    named_line,
    python_range,
    source_in,
    source_line,
    with_marker,
)
from agent_torch.record.sections import Section

MAIN = "main"

_CLAUSE = re.compile(r"(\^|~=|~|===?|=|!=|<=|>=|<|>|)\s*v?(\d[\w.*+!-]{0,100}|\*)[\s,]*")


def group_tables(poetry: Section) -> list[tuple[str, Section]]:
    """List the dependencies of each group. ``dev`` has an old spelling too, and a project may use both."""
    groups = [(MAIN, poetry.table("dependencies")), ("dev", poetry.table("dev-dependencies"))]
    return [*groups, *((name, poetry.table("group", name, "dependencies")) for name in poetry.table("group"))]


def default_groups(poetry: Section, declared: Iterable[str]) -> list[str]:
    return [group for group in declared if not poetry.table("group", group).flag("optional")]


def alternatives(dependencies: Section, name: str) -> list[Section]:
    """Read a dependency, which is a constraint, a table, or a list of tables for different markers."""
    return [
        Section({"version": item}, dependencies.origin) if isinstance(item, str) else item
        for item in dependencies.items(name)
    ]


def dependency_line(name: str, spec: Section, folder: Path | None) -> Line:
    name, extras = canonicalize_name(name), spec.texts("extras")
    if source := source_in(spec):
        line = source_line(name, source, folder, editable=spec.flag("develop"), extras=extras)
    else:
        line = named_line(name, pep440(spec.text("version"), spec.origin), spec.origin, extras=extras)
    return with_marker(line, marker_of(spec))


def marker_of(spec: Section) -> str:
    pythons = [_python_marker(part, spec.origin) for part in _choices(spec.text("python"))]
    platforms = [f"sys_platform == '{name}'" for name in _choices(spec.text("platform"))]
    any_python = " or ".join(pythons) if all(pythons) else ""
    return conjunction(spec.text("markers"), any_python, " or ".join(platforms))


def pep440(constraint: str, origin: str) -> str:
    """Respell a constraint. pip has no ``||``, so of its choices the newest counts."""
    choices = [list(_clauses(choice, origin)) for choice in _choices(constraint)]
    newest = max(choices, key=lambda clauses: [_release(version) for _, version in clauses], default=[])
    return ",".join(operator + version for operator, version in newest)


def allows(constraint: str, version: str, origin: str) -> bool:
    """Whether any of a constraint's choices admits the version."""
    try:
        ranges = [parse_versions(pep440(choice, origin)).specifier for choice in _choices(constraint) or [""]]
        return any(versions.contains(version, prereleases=True) for versions in ranges)
    except ValueError:
        return False


def python_range_in(table: Section, key: str) -> RecordedPython:
    choices = [pep440(choice, table.origin) for choice in _choices(table.text(key))]
    return python_range(table.origin, table.text(key), choices or [""])


def _choices(constraint: str) -> list[str]:
    return [choice.strip() for choice in constraint.split("|") if choice.strip()]


def _clauses(constraint: str, origin: str) -> Iterator[tuple[str, str]]:
    if _CLAUSE.sub("", constraint):
        raise InputError(
            f"{origin}: cannot read the constraint `{excerpt(constraint)}`", "write it like `^2.5`"
        )
    for operator, version in _CLAUSE.findall(constraint):
        if version == "*":
            continue
        if operator in ("^", "~"):
            yield ">=", re.sub(r"\.\*$", "", version)
            yield "<", _ceiling(operator, version)
        else:
            yield "==" if operator in ("", "=") else operator, version


def _release(version: str) -> list[int]:
    return [int(part) for part in re.split(r"[^\d.]", version)[0].split(".") if part]


def _ceiling(operator: str, version: str) -> str:
    """Find the upper bound: ``^`` keeps the first number that is not zero, and ``~`` the first two."""
    release = _release(version)
    nonzero = next((place for place, number in enumerate(release) if number), len(release) - 1)
    kept = nonzero if operator == "^" else min(1, len(release) - 1)
    return ".".join(map(str, [*release[:kept], release[kept] + 1]))


def _python_marker(constraint: str, origin: str) -> str:
    clauses = []
    for operator, version in _clauses(constraint, origin):
        variable = "python_full_version" if version.count(".") > 1 else "python_version"
        clauses.append(f"{variable} {operator} '{version}'")
    return " and ".join(clauses)
