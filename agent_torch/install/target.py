"""The environment that is being built."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path
from typing import Callable, Iterable, Mapping

import attrs

from agent_torch import pipeline
from agent_torch.environment.distributions import distributions
from agent_torch.environment.interpreter import Interpreter
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.line import Line
from agent_torch.inputs.reader import Document, read_document
from agent_torch.inputs.wants import active_lines
from agent_torch.install.installer import Installer, interpreter_at
from agent_torch.model.errors import CheckError
from agent_torch.model.plan import Plan
from agent_torch.model.settings import Settings
from agent_torch.model.text import write_atomically
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.requirements.edit import Edit
from agent_torch.requirements.writer import write

Report = Callable[[str], None]
Packages = Mapping[str, Installed]


@attrs.frozen(kw_only=True, slots=False)
class Target:
    """What all the steps of one build share.

    origin, base: as for ``pipeline.rewrite``.
    scratch: a private folder that lasts as long as the build, for files that may hold credentials.
    """

    installer: Installer
    worker: Worker
    settings: Settings
    report: Report
    catalog: Catalog
    origin: str
    base: Path | None
    scratch: Path

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        return interpreter_at(self.installer.python)

    def installed(self) -> Packages:
        # A new editable package adds a folder to the path, but its metadata lies in site-packages.
        return {name: found.installed for name, found in distributions(self.interpreter).items()}

    @functools.cached_property
    def inherited(self) -> Packages:
        """The system's packages, even those that the environment's own hide."""
        interpreter = self.interpreter
        outside = [folder for folder in interpreter.path if not _is_same(folder, interpreter.site_packages)]
        found = distributions(attrs.evolve(interpreter, path=tuple(outside)))
        return {name: each.installed for name, each in found.items() if each.installed.inherited}

    def is_unseen(self, package: Installed) -> bool:
        """uv does not see the system's packages."""
        return package.inherited and self.installer.kind == "uv"

    def rewrite(self, text: str, keep: Packages, *, from_pypi: bool = False) -> Plan:
        return pipeline.rewrite(
            text,
            self.worker,
            self.settings,
            origin=self.origin,
            base=self.base,
            catalog=self.catalog,
            keep=keep,
            from_pypi=from_pypi,
        )

    def read(self, text: str) -> Document:
        return read_document(text, self.origin, self.base)

    def lines(self, text: str) -> list[Line]:
        """Those that count on this worker, from included files too."""
        return active_lines(self.read(text).all_lines(), self.worker)

    def edited(self, text: str, edit: Callable[[Line], Edit | None]) -> str:
        """The text with the edits of its active lines. An included file that has one is written in place."""
        document = self.read(text)
        lines = active_lines(document.all_lines(), self.worker)
        edits = {line: change for line in lines if (change := edit(line))}
        return write(document, edits, [], lambda constraints: store(self.scratch, constraints, ".txt"))

    def uninstall(self, names: Iterable[str]) -> None:
        if names := sorted(names):
            self.installer.uninstall(names)

    def warn(self, warning: str) -> None:
        self.check_strict(warning)
        self.report(f"warning: {warning}")

    def check_strict(self, warning: str) -> None:
        if self.settings.strict:
            raise CheckError(
                f"strict mode allows no warning:\n  {warning}", "mend the cause, or run without strict"
            )


def store(folder: Path, text: str, suffix: str) -> str:
    """The URL of a file that holds the text and is named after it. Raises OSError."""
    data = text.encode(errors="replace")
    path = folder / f"{hashlib.sha256(data).hexdigest()[:32]}{suffix}"
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)
    return path.as_uri()


def _is_same(folder: str, other: str) -> bool:
    return os.path.realpath(folder) == os.path.realpath(other)
