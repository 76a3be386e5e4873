"""``pyproject.toml``: the dependencies of PEP 621 and PEP 735, with uv's sources, and those of Poetry."""

from __future__ import annotations

import glob
import os
import re
import shlex
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence

import attrs
from packaging.utils import canonicalize_name

from agent_torch.facts.stack import FAMILY
from agent_torch.inputs import poetry_project
from agent_torch.inputs.locations import LOCK_FILES
from agent_torch.inputs.lock_files import Selection
from agent_torch.inputs.project_lines import (
    python_mismatch,
    read_requirement,
    source_in,
    source_line,
    torch_index_backend,
    torch_left_out,
    with_marker,
)
from agent_torch.inputs.requirements_txt import read_requirements_txt
from agent_torch.inputs.sections import Section, project_beside
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Document, Line, Option, option_line, requirement_line
from agent_torch.model.requires import applies
from agent_torch.model.worker import Worker

_MAX_LISTS = 1000


class _List(NamedTuple):
    """A list of requirements in a table, with the markers under which it was taken in."""

    table: Section
    key: str
    markers: frozenset[str] = frozenset()


class PyProject:
    """What the project needs by default. The project itself is not among it."""

    def __init__(self, table: Section, folder: Path | None, selection: Selection) -> None:
        self.origin = table.origin
        self._table, self._folder, self._selection = table, folder, selection
        self._project = table.table("project")
        self._uv, self._poetry = table.table("tool", "uv"), table.table("tool", "poetry")
        self._name = canonicalize_name(self._project.text("name"))
        self._is_pixis = bool(table.table("tool", "pixi"))
        if self._is_pixis and not self._project.items("dependencies"):
            raise InputError(
                f"{self.origin} lists its dependencies for pixi",
                "give the file that `pixi workspace export conda-environment` writes",
            )

    def for_worker(self, worker: Worker) -> Document:
        lines, indexes = [], []
        for line, index in self.dependencies():
            if applies(line.marker, worker) is not False:
                lines.append(attrs.evolve(line, marker="") if line.values("--editable") else line)
                indexes.append(index)
        # A torch index tells the recorded build, and is not written out.
        backends = [torch_index_backend(index) for line, index in zip(lines, indexes) if line.name in FAMILY]
        backends += map(torch_index_backend, self._general_indexes())
        others = [
            index
            for index in (*indexes, *self._general_indexes())
            if index and not torch_index_backend(index)
        ]
        options = [
            option_line(Option("--extra-index-url", "".join(index.split())))
            for index in dict.fromkeys(others)
        ]
        options += [
            option_line(Option("--find-links", "".join(page.split())))
            for page in self._uv.texts("find-links")
        ]

        located = [
            attrs.evolve(line, text=line.code, location=self.origin) for line in (*options, *_merged(lines))
        ]
        included = self._dynamic()
        left_out = list(self._left_out([*lines, *included.flattened()]))
        return attrs.evolve(
            included,
            lines=(*dict.fromkeys(located), *included.lines),
            recorded=next(filter(None, backends), None),
            findings=(*included.findings, *left_out, *self._findings(worker)),
            hides_torch=bool(left_out),
        )

    def dependencies(self) -> Iterator[tuple[Line, str]]:
        """Each requirement, with the index that the project assigns to it."""
        overrides, constraints = self._of_uv("override-dependencies"), self._of_uv("constraint-dependencies")
        lines = list(self._standard())
        # A project that limits torch uses it, if only through another package.
        names = {line.name for line in lines}.union(FAMILY)
        lines += [line for line in (*constraints, *overrides) if line.name in names]
        for line in lines:
            for overruled in [each for each in overrides if each.name == line.name] or [line]:
                yield from self._with_sources(overruled)
        yield from self._of_poetry()

    def _of_uv(self, key: str) -> list[Line]:
        return [read_requirement(text, self.origin) for text in self._uv.texts(key)]

    def _standard(self) -> Iterator[Line]:
        extras, groups = self._project.table("optional-dependencies"), self._table.table("dependency-groups")
        waiting = [_List(self._project, "dependencies")]
        waiting += [_List(extras, name) for name in sorted(self._selection.extras_of(extras))]
        waiting += [_List(groups, name) for name in sorted(self._chosen_groups(groups))]
        if self._chosen_groups(["dev"]):
            waiting.append(_List(self._uv, "dev-dependencies"))
        # An extra or a group may take in others, so the list grows while it is read.
        for table, key, markers in waiting:
            for item in table.items(key):
                if isinstance(item, Section):
                    included = _spellings(groups, [item.text("include-group")])
                    further = [_List(groups, name, markers) for name in included]
                elif (line := read_requirement(item, self.origin)).name == self._name:
                    both = markers.union(filter(None, [line.marker]))
                    further = [_List(extras, name, both) for name in _spellings(extras, line.extras)]
                else:
                    yield with_marker(line, *sorted(markers)) if markers else line
                    continue
                waiting += [each for each in further if each not in waiting]
            if len(waiting) > _MAX_LISTS:
                raise InputError(
                    f"{self.origin} has over {_MAX_LISTS} extras and groups that take each other in",
                    "give its lock file instead",
                )

    def _chosen_groups(self, groups: Iterable[str]) -> set[str]:
        """Poetry installs each group that is not optional, and uv ``dev``; pip installs none."""
        defaults = self._uv.texts("default-groups")
        if self._poetry:
            defaults = [name for name in groups if not poetry_project.is_optional(self._poetry, name)]
        elif self._uv and "default-groups" not in self._uv:
            defaults = ["dev"]
        return self._selection.groups_of(groups, groups if defaults == ["all"] else defaults)

    def _with_sources(self, line: Line) -> Iterator[tuple[Line, str]]:
        name, sources = line.name or "", self._uv.table("sources")
        specs = [spec for key in _spellings(sources, [name]) for spec in sources.tables(key)]
        specs = [spec for spec in specs if not ("extra" in spec or "group" in spec)]
        specs += filter(source_in, self._poetry_specs(name))
        for spec in specs:
            index = self._index_named(spec.text("index"))
            yield with_marker(self._from_source(line, spec), line.marker, spec.text("marker")), index
        # On any other platform, and without a source, the line holds as it is. `_merged` drops the repeat.
        if all(spec.text("marker") for spec in specs):
            yield line, self._poetry_index(name)

    def _from_source(self, line: Line, spec: Section) -> Line:
        name = line.name or ""
        source = self._member(name) if spec.flag("workspace") else source_in(spec)
        if not source:
            return requirement_line(name, line.versions, extras=line.extras)
        is_editable = spec.flag("editable") or spec.flag("develop")
        return source_line(name, source, self._folder, editable=is_editable, extras=line.extras)

    def _member(self, name: str) -> str:
        """The folder of another project of the workspace."""
        patterns = [
            each
            for each in self._uv.table("workspace").texts("members")
            if re.fullmatch(r"\w[\w./*-]*", each)
        ]
        for folder in (
            found for pattern in patterns for found in glob.glob(os.path.join(self._folder or "", pattern))
        ):
            if canonicalize_name(project_beside(Path(folder)).table("project").text("name")) == name:
                return os.path.abspath(folder)
        raise InputError(
            f"{self.origin}: no member of its workspace is {name}", "give the workspace's uv.lock instead"
        )

    def _of_poetry(self) -> Iterator[tuple[Line, str]]:
        groups, extras = poetry_project.group_tables(self._poetry), self._poetry.table("extras")
        wanted = {
            canonicalize_name(name)
            for extra in self._selection.extras_of(extras)
            for name in extras.texts(extra)
        }
        chosen = self._chosen_groups([name for name, _ in groups])
        # Beside PEP 621's list, Poetry's main table only tells the sources.
        if "dependencies" in self._project:
            chosen.discard(poetry_project.MAIN)
        for dependencies in (table for name, table in groups if name in chosen):
            for name in (name for name in dependencies if name.lower() != "python"):
                for spec in poetry_project.alternatives(dependencies, name):
                    if not spec.flag("optional") or canonicalize_name(name) in wanted:
                        line = poetry_project.dependency_line(name, spec, self._folder)
                        yield line, self._index_named(spec.text("source"))

    def _poetry_index(self, name: str) -> str:
        return next((self._index_named(spec.text("source")) for spec in self._poetry_specs(name)), "")

    def _poetry_specs(self, name: str) -> list[Section]:
        main = self._poetry.table("dependencies")
        return [spec for key in _spellings(main, [name]) for spec in poetry_project.alternatives(main, key)]

    def _indexes(self) -> list[Section]:
        return [*self._uv.tables("index"), *self._poetry.tables("source")]

    def _index_named(self, name: str) -> str:
        return next(
            (index.text("url") for index in self._indexes() if name and index.text("name") == name), ""
        )

    def _general_indexes(self) -> list[str]:
        """Those that any package may come from, but for the main one."""
        reserved = ("explicit", "default")
        general = [
            index.text("url")
            for index in self._indexes()
            if not (any(map(index.flag, reserved)) or index.text("priority") in reserved)
        ]
        return list(filter(None, [*general, *self._uv.texts("extra-index-url")]))

    def _dynamic(self) -> Document:
        """The files from which setuptools takes the dependencies."""
        if "dependencies" not in self._project.texts("dynamic") or self._poetry:
            return Document(origin=self.origin)
        files = self._table.table("tool", "setuptools", "dynamic", "dependencies").texts("file")
        if not files:
            raise InputError(
                f"{self.origin} leaves its dependencies to its build",
                "give the requirements file that the build reads, or a lock file",
            )
        text = "".join(f"-r {shlex.quote(file)}\n" for file in files)
        return read_requirements_txt(text, self.origin, self._folder)

    def _left_out(self, lines: Sequence[Line]) -> Iterator[Finding]:
        """The warnings about parts of the project that may have its torch."""
        everything = PyProject(self._table, self._folder, Selection(all_extras=True, all_groups=True))
        yield from torch_left_out(self.origin, (line.name for line, _ in everything.dependencies()), lines)
        if self._is_pixis:
            yield Code.LINE_UNCHECKED.warning(f"{self.origin}: what it lists only for pixi is left out")

    def _findings(self, worker: Worker) -> Iterator[Finding]:
        yield from python_mismatch(self.origin, self._project.text("requires-python"), worker)
        yield from poetry_project.python_mismatch_of(self._poetry.table("dependencies"), "python", worker)
        if self._uv.texts("constraint-dependencies") or self._uv.texts("override-dependencies"):
            yield Code.LINE_UNCHECKED.note(
                f"{self.origin}: its constraints and overrides hold only for torch and for what it lists"
            )
        for lock in (name for name in LOCK_FILES if self._folder and (self._folder / name).is_file()):
            yield Code.LINE_UNCHECKED.note(
                f"{lock} beside {self.origin} is not read; give it for the locked versions"
            )


def _spellings(table: Section, names: Iterable[str]) -> list[str]:
    """The table's own keys for these names."""
    wanted = set(map(canonicalize_name, names))
    return [key for key in table if canonicalize_name(key) in wanted]


def _merged(lines: Sequence[Line]) -> list[Line]:
    """One line for each project, as pip's legacy resolver demands. Their markers have been applied."""
    by_name: dict[str, list[Line]] = {}
    for line in lines:
        by_name.setdefault(line.name or "", []).append(line)
    merged = []
    for name, same in by_name.items():
        versions = ",".join(dict.fromkeys(line.versions.strip("()") for line in same if line.versions))
        joined = requirement_line(name, versions, extras=(extra for line in same for extra in line.extras))
        merged.append(next((line for line in same if line.url), joined if len(same) > 1 else same[0]))
    return merged
