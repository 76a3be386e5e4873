"""From a failed import to the dependency or the date that would mend it."""

from __future__ import annotations

import re
from datetime import date
from typing import Callable, Collection, Mapping, NamedTuple, Sequence

import attrs

from agent_torch.doctor.examined import Examined
from agent_torch.doctor.modules import Modules
from agent_torch.facts.import_errors import first_python_without, provider_of
from agent_torch.facts.stack import in_stack
from agent_torch.model.findings import abridged
from agent_torch.model.requires import Dependency, installed_dependencies
from agent_torch.model.wheel import Installed

# Tells when each package reached its index, as far as that is known.
UploadDays = Callable[[Sequence[Installed]], Mapping[str, date]]

_MOST_SUSPECTS = 16
# An error names a module in quotes, or as the start of a dotted name.
_MODULE_IN_ERROR = re.compile(r"['\"`]([A-Za-z_][\w.]*)['\"`]|\b([A-Za-z_]\w*(?:\.\w+)+)")
_SYSTEM_LIBRARY = re.compile(r"(lib[\w.+-]+): cannot open shared object")


class FailedImport(NamedTuple):
    """``files`` are the traceback's, the innermost last. ``missing`` is the module that was not found."""

    project: str
    error: str
    files: Sequence[str] = ()
    missing: str | None = None


class Fix(NamedTuple):
    """``is_drift``: whether the cause is a package that the record leaves open, or takes for granted."""

    text: str
    is_drift: bool = False


@attrs.frozen
class Fixer:
    """``pinned`` are the projects whose release the record decides."""

    environment: Examined
    modules: Modules
    pinned: Collection[str]
    upload_days: UploadDays

    def fix_for(self, failure: FailedImport) -> Fix:
        dependencies = installed_dependencies(
            [Dependency(failure.project)], self.environment.packages, self.environment.worker
        )
        if failure.missing and not self.modules.owner_of(failure.missing):
            return self._for_a_missing_module(failure, dependencies)
        if library := _SYSTEM_LIBRARY.search(failure.error):
            return Fix(f"install {library[1]} on this machine, or list a package that does without it")
        suspects = self._suspects(failure)
        if fix := self._for_drift(failure, suspects, dependencies):
            return fix
        if suspects:
            pair = f"{self._named(failure.project)} and {self._named(suspects[0])}"
            return Fix(f"{pair} may not go together: list another release of one of them")
        return Fix(f"list another release of {failure.project}, or remove it if the code does not use it")

    def _for_a_missing_module(self, failure: FailedImport, dependencies: Sequence[Dependency]) -> Fix:
        module = (failure.missing or "").partition(".")[0]
        if python := first_python_without(module):
            return Fix(f"use a Python before {python}, or list a later release of {self._importer(failure)}")
        if absent := [
            dependency.name
            for dependency in dependencies
            if dependency.name not in self.environment.distributions
        ]:
            return Fix(f"install what {failure.project} needs: {abridged(absent)}", is_drift=True)
        provider = provider_of(module)
        wanted = f'"{provider}"' if provider else f"the package that has the module {failure.missing}"
        # A freeze leaves setuptools out.
        is_granted = (provider or "").startswith("setuptools")
        return Fix(f"list {wanted}, which {self._importer(failure)} imports", is_drift=is_granted)

    def _suspects(self, failure: FailedImport) -> list[str]:
        """List the other projects that the error names, and then those of its traceback from the end."""
        named = [quoted or dotted for quoted, dotted in _MODULE_IN_ERROR.findall(failure.error)]
        owners = [*map(self.modules.owner_of, named), *self._traceback(failure)]
        return [name for name in dict.fromkeys(owners) if name and name != failure.project]

    def _for_drift(
        self, failure: FailedImport, suspects: Sequence[str], dependencies: Sequence[Dependency]
    ) -> Fix | None:
        """Blame an open dependency. Where the error points at none, only the dates can tell which."""
        importer = self._importer(failure)
        pointed_at = [name for name in suspects if name not in self.pinned]
        needed = [
            dependency.name for dependency in dependencies if dependency.owner in (importer, failure.project)
        ]
        candidates = pointed_at or [name for name in needed if not (name in self.pinned or in_stack(name))]
        packages = self.environment.packages
        asked = [
            packages[name] for name in (failure.project, *candidates[:_MOST_SUSPECTS]) if name in packages
        ]
        days = self.upload_days(asked) if candidates else {}

        day = days.get(failure.project)
        newer = [name for name in candidates if day and days.get(name, day) > day]
        if newer:
            culprit = newer[0] if pointed_at else max(newer, key=days.__getitem__)
            text = (
                f"{self._named(culprit)} ({days[culprit]}) is newer than {self._named(failure.project)}: "
                f'set as_of to {day}, or list "{culprit}<{packages[culprit].version.public}"'
            )
            return Fix(text, is_drift=True)
        if not pointed_at:
            return None
        text = (
            f"the record leaves {self._named(pointed_at[0])} open: "
            f"list a release that suits {self._named(failure.project)}, or set as_of to an earlier date"
        )
        return Fix(text, is_drift=True)

    def _traceback(self, failure: FailedImport) -> list[str]:
        return list(filter(None, map(self.modules.owner_of_file, reversed(failure.files))))

    def _importer(self, failure: FailedImport) -> str:
        """The project in which the traceback ends."""
        return next(iter(self._traceback(failure)), failure.project)

    def _named(self, project: str) -> str:
        return f"{project} {self.environment.distributions[project].installed.version}"
