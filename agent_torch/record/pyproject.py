"""``pyproject.toml``: the dependencies of PEP 621 and PEP 735, with uv's sources, and those of Poetry."""

from __future__ import annotations

import functools
import shlex
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence

import attrs
from packaging.utils import canonicalize_name

from agent_torch.facts.stack import FAMILY
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Document, Line, Option, option_line, requirement_line
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.requires import applies
from agent_torch.model.worker import Worker
from agent_torch.record import poetry_project
from agent_torch.record.format_table import LOCK_FILES
from agent_torch.record.lock_files import Selection, uv_default_groups
from agent_torch.record.project_lines import (
    located,
    python_exclusion,
    python_range,
    read_requirement,
    source_in,
    source_line,
    torch_left_out,
    with_marker,
)
from agent_torch.record.project_sources import ProjectIndexes, Workspace
from agent_torch.record.requirements_txt import read_requirements_txt
from agent_torch.record.sections import Section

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
        self._workspace = Workspace.around(table, folder)
        self._indexes = ProjectIndexes(table, folder, self._workspace)
        self._is_pixis = bool(table.table("tool", "pixi"))
        if self._is_pixis and not self._project.items("dependencies"):
            raise InputError(
                f"{self.origin} lists its dependencies for pixi",
                "give the file that `pixi workspace export conda-environment` writes",
            )

    @property
    def recorded_python(self) -> RecordedPython:
        """Poetry's own table may narrow the standard range."""
        required = self._project.text("requires-python")
        (standard,) = python_range(self.origin, required, [required]).ranges
        poetrys = poetry_project.python_range_in(self._poetry.table("dependencies"), "python")
        return RecordedPython(
            ranges=tuple(standard & versions for versions in poetrys.ranges),
            required=" and ".join(filter(None, [required, poetrys.required])),
        )

    def for_worker(self, worker: Worker) -> Document:
        lines = self._applying(self.dependencies(), worker)
        included = self._dynamic()
        left_out = list(self._left_out([*lines, *included.flattened()]))
        own = [located(line, self.origin) for line in (*self._indexes.option_lines(), *_merged(lines))]
        includes = dict(included.includes)
        limits = self._applying(self._effective(self._limits(lines, needed=False)), worker)
        if constraints := tuple(located(line, self.origin, constraint=True) for line in limits):
            own.append(located(option_line(Option("--constraint", self.origin)), self.origin))
            includes[own[-1]] = Document(lines=constraints, origin=self.origin)
        overriding = frozenset(line.name for line in self._applying(self._overrides, worker))
        # An override for other platforms alone leaves nothing for this one.
        overridden_away = {line.name for line in self._overrides} - overriding
        return attrs.evolve(
            included,
            lines=(*dict.fromkeys(own), *included.lines),
            includes=includes,
            findings=(*included.findings, *left_out, *self._unread_locks()),
            is_declared=True,
            hides_torch=bool(left_out),
            first_indexes=self._indexes.first,
            flat_indexes=self._indexes.flat,
            overriding=overriding,
            omitted=self._excluded() | overridden_away,
            exclusion=python_exclusion(self.origin, self.recorded_python, worker.python),
        )

    def dependencies(self) -> Iterator[Line]:
        """Yield each requirement, with the source that the project assigns to it."""
        listed, excluded = list(self._standard()), self._excluded()
        lines = (*listed, *self._limits(listed, needed=True))
        yield from self._effective(line for line in lines if line.name not in excluded)
        yield from self._of_poetry()

    def _limits(self, lines: Sequence[Line], *, needed: bool) -> Iterator[Line]:
        """Yield uv's limits on the projects that are needed beside these lines, or on the rest.

        A limit on one of torch's packages, or on one with a source, tells that some package needs it.
        """
        listed = {*FAMILY, *(line.name for line in lines)}
        for limit in (*self._of_uv("constraint-dependencies"), *self._overrides):
            specs, _ = self._uv_specs(limit.name)
            is_needed = limit.name in listed or bool(specs)
            if is_needed == needed:
                yield limit

    def _effective(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Apply the overrides and the sources."""
        for line in lines:
            replacements = [override for override in self._overrides if override.name == line.name]
            for effective in replacements or [line]:
                yield from self._with_sources(effective)

    @functools.cached_property
    def _overrides(self) -> list[Line]:
        return self._of_uv("override-dependencies")

    def _excluded(self) -> frozenset[str]:
        return frozenset(map(canonicalize_name, self._workspace.settings.texts("exclude-dependencies")))

    def _of_uv(self, key: str) -> list[Line]:
        return [read_requirement(text, self.origin) for text in self._workspace.settings.texts(key)]

    def _applying(self, lines: Iterable[Line], worker: Worker) -> list[Line]:
        here = (line for line in lines if applies(line.marker, worker) is not False)
        return [attrs.evolve(line, marker="") if line.values("--editable") else line for line in here]

    def _standard(self) -> Iterator[Line]:
        """Yield the lines of the chosen lists. ``via`` has the extra or group, to match sources."""
        extras, groups = self._project.table("optional-dependencies"), self._table.table("dependency-groups")
        waiting = [_List(self._project, "dependencies")]
        waiting += [_List(extras, name) for name in self._selection.extras_of(extras)]
        waiting += [_List(groups, name) for name in self._chosen_groups(groups)]
        if self._chosen_groups(["dev"]):
            waiting.append(_List(self._uv, "dev-dependencies"))
        # An extra or a group may take in others, so the list grows while it is read.
        for table, key, markers in waiting:
            for item in table.items(key):
                if isinstance(item, Section):
                    names = groups.spellings(item.text("include-group"))
                    further = [_List(groups, name, markers) for name in names]
                elif (line := read_requirement(item, self.origin)).name == self._project.name:
                    both = markers.union(filter(None, [line.marker]))
                    further = [_List(extras, name, both) for name in extras.spellings(*line.extras)]
                else:
                    marked = with_marker(line, *sorted(markers)) if markers else line
                    yield attrs.evolve(marked, via=(canonicalize_name(key),))
                    continue
                waiting += [included for included in further if included not in waiting]
            if len(waiting) > _MAX_LISTS:
                raise InputError(
                    f"{self.origin} has over {_MAX_LISTS} extras and groups that take each other in",
                    "give its lock file instead",
                )

    def _chosen_groups(self, groups: Iterable[str]) -> list[str]:
        """Select among groups. Poetry and uv each have their defaults; pip installs none."""
        if self._poetry:
            return self._selection.groups_of(groups, poetry_project.default_groups(self._poetry, groups))
        return self._selection.groups_of(groups, uv_default_groups(self._uv, groups) if self._uv else ())

    def _with_sources(self, line: Line) -> Iterator[Line]:
        name = line.name
        specs, folder = self._uv_specs(name)
        specs = [spec for spec in specs if _is_for(spec, line)]
        specs += filter(source_in, self._poetry_specs(name))
        for spec in specs:
            sourced = with_marker(self._from_source(line, spec, folder), line.marker, spec.text("marker"))
            yield attrs.evolve(sourced, index=self._indexes.assigned(name, spec.text("index")))
        # On any other platform, and without a source, the line holds as it is. `_merged` drops the repeat.
        if all(spec.text("marker") for spec in specs):
            for spec in (spec for spec in self._poetry_specs(name) if spec.text("source")):
                index = self._indexes.assigned(name, spec.text("source"))
                yield attrs.evolve(with_marker(line, poetry_project.marker_of(spec)), index=index)
            yield attrs.evolve(line, via=())

    def _uv_specs(self, name: str) -> tuple[list[Section], Path | None]:
        """Find uv's sources for a package, and where their paths start. A member has its workspace's too."""
        for settings, folder in ((self._uv, self._folder), self._workspace):
            sources = settings.table("sources")
            if keys := sources.spellings(name):
                return [spec for key in keys for spec in sources.tables(key)], folder
        return [], self._folder

    def _from_source(self, line: Line, spec: Section, folder: Path | None) -> Line:
        name, is_member = line.name, spec.flag("workspace")
        source = self._workspace.member(name) if is_member else source_in(spec)
        if not source:
            return requirement_line(name, line.versions, extras=line.extras)
        is_editable = spec.flag("editable", default=is_member or spec.flag("develop"))
        return source_line(name, source, folder, editable=is_editable, extras=line.extras)

    def _of_poetry(self) -> Iterator[Line]:
        groups, extras = poetry_project.group_tables(self._poetry), self._poetry.table("extras")
        wanted = (name for extra in self._selection.extras_of(extras) for name in extras.texts(extra))
        of_extras = set(map(canonicalize_name, wanted))
        chosen = set(self._chosen_groups([name for name, _ in groups]))
        # Beside PEP 621's list, Poetry's main table only tells the sources.
        if "dependencies" in self._project:
            chosen.discard(poetry_project.MAIN)
        for dependencies in (table for name, table in groups if name in chosen):
            for name in (name for name in dependencies if name.lower() != "python"):
                for spec in poetry_project.alternatives(dependencies, name):
                    if not spec.flag("optional") or canonicalize_name(name) in of_extras:
                        line = poetry_project.dependency_line(name, spec, self._folder)
                        index = self._indexes.assigned(line.name, spec.text("source"))
                        yield attrs.evolve(line, index=index)

    def _poetry_specs(self, name: str) -> list[Section]:
        main = self._poetry.table("dependencies")
        return [spec for key in main.spellings(name) for spec in poetry_project.alternatives(main, key)]

    def _dynamic(self) -> Document:
        """Read the files from which setuptools takes the dependencies."""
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
        """Warn of the parts of the project that may have its torch."""
        everything = PyProject(self._table, self._folder, Selection(all_extras=True, all_groups=True))
        yield from torch_left_out(self.origin, (line.name for line in everything.dependencies()), lines)
        if self._is_pixis:
            yield Code.LINE_UNCHECKED.warning(f"{self.origin}: what it lists only for pixi is left out")

    def _unread_locks(self) -> Iterator[Finding]:
        for lock in LOCK_FILES:
            if self._folder and (self._folder / lock).is_file():
                message = f"{lock} beside {self.origin} is not read; give it for the locked versions"
                yield Code.LINE_UNCHECKED.note(message)


def _is_for(spec: Section, line: Line) -> bool:
    """Whether a source holds for the list that a line is in."""
    only = spec.first_text("extra", "group")
    return not only or canonicalize_name(only) in line.via


def _merged(lines: Sequence[Line]) -> list[Line]:
    """Leave one line for each project, as pip's legacy resolver demands. Their markers have been applied."""
    by_name: dict[str, list[Line]] = {}
    for line in lines:
        by_name.setdefault(line.name, []).append(line)
    return [_as_one(name, same) for name, same in by_name.items()]


def _as_one(name: str, lines: Sequence[Line]) -> Line:
    """Join the lines of one project. A source overrules the rest."""
    if len(lines) == 1:
        return lines[0]
    if sourced := next((line for line in lines if line.url), None):
        return sourced
    versions = ",".join(dict.fromkeys(line.versions.strip("()") for line in lines if line.versions))
    joined = requirement_line(name, versions, extras=(extra for line in lines for extra in line.extras))
    return attrs.evolve(joined, index=next((line.index for line in lines if line.index), ""))
