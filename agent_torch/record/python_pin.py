"""The ``.python-version`` file, in which pyenv and uv keep a folder's Python."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

import attrs

from agent_torch.model.files import read_text
from agent_torch.model.line import Document, Record
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.worker import Worker

PIN_FILE = ".python-version"

_CPYTHON = re.compile(r"(?:c?python[-@]?)?(3\.\d{1,2})(?:\.\d{1,3})?")


def pinned_release(path: Path) -> str:
    """Read the first entry's release. Nothing if that is no plain CPython, such as pyenv's ``system``."""
    lines = (line.partition("#")[0].strip() for line in read_text(path).splitlines())
    found = _CPYTHON.fullmatch(next(filter(None, lines), ""))
    return found[1] if found else ""


def with_pin_beside(path: Path, record: Record) -> Record:
    """Give a file's record the Python that its folder pins, unless it names one itself or excludes that."""
    pin = path.parent / PIN_FILE
    if not pin.is_file() or record.recorded_python.names_a_release:
        return record
    recorded = RecordedPython(pinned_release(pin)).within(record.recorded_python)
    return _Pinned(record, recorded) if recorded.release else record


@attrs.frozen
class _Pinned:
    record: Record
    recorded_python: RecordedPython

    @property
    def origin(self) -> str:
        return self.record.origin

    def for_worker(self, worker: Worker) -> Document:
        return attrs.evolve(self.record.for_worker(worker), recorded_python=self.recorded_python)


def nearest_file(root: Path, working_dir: str, names: Sequence[str]) -> Path | None:
    """Look for the names in a folder of a repository, and then in each above it up to the root."""
    inner = Path(working_dir)
    is_outside = inner.is_absolute() or ".." in inner.parts
    folders = [root] if is_outside else [root / folder for folder in (inner, *inner.parents)]
    return next(filter(Path.is_file, (folder / name for folder in folders for name in names)), None)
