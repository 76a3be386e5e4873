"""What earlier builds have left: a receipt in each built package, and the worker's list of such lines."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple

from agent_torch.environment.damage import record_row
from agent_torch.environment.distributions import text_if_any
from agent_torch.environment.site import Environment
from agent_torch.model.credentials import without_secrets
from agent_torch.model.files import write_atomically
from agent_torch.model.line import Line
from agent_torch.model.wheel import Installed

BUILD_FORMAT = 1
_RECEIPT = "agent-torch-build.json"
_ORIGIN = "direct_url.json"
_MOST_REMEMBERED = 1000


def digest_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps([BUILD_FORMAT, *facts], sort_keys=True).encode()).hexdigest()[:32]


class BuildKey(NamedTuple):
    """What a wheel was built from, and for.

    build: all that a plan tells: the source, torch's release and back end, the Python and the targets.
    torch: what only the installed torch tells: its exact make, and its C++ ABI.
    """

    build: str
    torch: str


def make_of(torch: Installed) -> str:
    """The part of a key that only the installed torch tells. Its ``version.py`` has its commit."""
    description = text_if_any(Path(torch.folder or "", "torch", "version.py"))
    return digest_of(str(torch.version), torch.cxx11_abi, description)


def built_in(environment: Environment) -> dict[Installed, BuildKey]:
    """The environment's own packages that we have built."""
    keys = {each.installed: _key_of(each.info) for each in environment.own(environment.installed)}
    return {package: key for package, key in keys.items() if key}


def is_built_from_a_location(info: Path) -> bool:
    """Whether we have built a distribution from a checkout, a folder or an archive, and not a release."""
    return _key_of(info) is not None and (info / _ORIGIN).exists()


def _key_of(info: Path) -> BuildKey | None:
    try:
        row = json.loads(text_if_any(info / _RECEIPT))
        return BuildKey(row["build"], row["torch"]) if row["format"] == BUILD_FORMAT else None
    except (ValueError, KeyError, TypeError):
        return None


def record_build(info: Path, key: BuildKey, origin: Mapping[str, Any] | None) -> None:
    """Add the receipt to a ``.dist-info``, and name the source in the place of our wheel. Raises OSError."""
    files: dict[str, object] = {_RECEIPT: {"format": BUILD_FORMAT, **key._asdict()}}
    (info / _ORIGIN).unlink(missing_ok=True)
    if origin:
        files[_ORIGIN] = origin
    for name, content in files.items():
        write_atomically(info / name, json.dumps(content).encode())
    rows = [row for row in text_if_any(info / "RECORD").splitlines() if f"{info.name}/{_ORIGIN}," not in row]
    rows += [record_row(info / name) for name in files]
    write_atomically(info / "RECORD", "".join(f"{row}\n" for row in rows).encode())


class Remembered:
    """The lines that have needed torch to build on this worker, which spares later tasks a failed pass."""

    def __init__(self, cache_dir: str) -> None:
        self._path = Path(os.path.expanduser(cache_dir), f"source-builds-{BUILD_FORMAT}.txt")
        self._digests = text_if_any(self._path).split()

    def __contains__(self, line: Line) -> bool:
        return bool(self._digests) and _digest(line) in self._digests

    def add(self, lines: Iterable[Line]) -> None:
        """Raises OSError. Where two tasks add at once, one of them has to learn it again."""
        if new := [_digest(line) for line in lines if line not in self]:
            self._digests = [*text_if_any(self._path).split(), *new][-_MOST_REMEMBERED:]
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, "\n".join(self._digests).encode())


def _digest(line: Line) -> str:
    return digest_of(without_secrets(line.url) if line.url else f"{line.name}{line.versions}")
