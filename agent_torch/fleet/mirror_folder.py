"""A mirror's folder. Every file appears whole, and a wheel before any page that names it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Callable, Iterator, Mapping

import attrs

from agent_torch.downloads.download import Downloader, file_sha256
from agent_torch.downloads.locks import lock
from agent_torch.fleet.mirror_layout import Mirrored, pages_for
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError, InstallError
from agent_torch.model.metadata import field_values, metadata_in
from agent_torch.model.text import read_text, write_atomically
from agent_torch.model.wheel import Wheel

MIRROR_FORMAT = 1
MANIFEST = "mirror.json"
_WORK = ".work"


class MirrorFolder:
    """A published wheel never changes: workers may hold its hash in a cached page or in a task's record."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._published = _read_manifest(root / MANIFEST)

    def find(self, path: str, wheel: Wheel) -> Mirrored | None:
        """The wheel, if it lies there undamaged. Raises InstallError if another one is published there."""
        file, known = self.root / path, self._published.get(path)
        if not file.is_file():
            return None
        sha256 = file_sha256(file)
        if known and sha256 != known.sha256:
            return None
        if wheel.sha256 in (None, sha256):
            return known or _mirrored(path, wheel, sha256, file.stat().st_size)
        if not known:
            return None
        raise InstallError(
            f"{wheel.filename} has changed since it was mirrored\n"
            f"  {file} has sha256 {known.sha256}, and came from {known.source}\n"
            f"  the index now gives {wheel.sha256} for {hide_credentials(wheel.url)}",
            "if you trust the new file, delete the old one and run this again",
        )

    def download(self, path: str, wheel: Wheel, downloader: Downloader) -> Mirrored:
        """No page names the wheel until ``publish``."""
        partial = self.root / _WORK / hashlib.sha256(f"{path} {wheel.sha256}".encode()).hexdigest()[:32]
        receipt = downloader.download(wheel, partial, self.root / path)
        return _mirrored(path, wheel, receipt.sha256, receipt.size)

    def with_metadata(self, wheel: Mirrored) -> Mirrored:
        """Put the wheel's metadata beside it (PEP 658)."""
        metadata = metadata_in(self.root / wheel.path)
        if metadata is None:
            return wheel
        _write_if_changed(self.root / f"{wheel.path}.metadata", metadata)
        pythons = ",".join(field_values(metadata, "Requires-Python"))
        return attrs.evolve(
            wheel, metadata_sha256=hashlib.sha256(metadata).hexdigest(), requires_python=pythons
        )

    def publish(self, added: Mapping[str, Mirrored]) -> None:
        """List these wheels, and those of earlier runs that the operator has not deleted."""
        kept = {path: wheel for path, wheel in self._published.items() if (self.root / path).is_file()}
        wheels = dict(sorted({**kept, **added}.items()))
        pages = pages_for(wheels.values())
        for path in pages_for(self._published.values()).keys() - pages.keys():
            (self.root / path).unlink(missing_ok=True)
        manifest = {"format": MIRROR_FORMAT, "wheels": [attrs.asdict(wheel) for wheel in wheels.values()]}
        _write_if_changed(self.root / MANIFEST, f"{json.dumps(manifest, indent=2)}\n".encode())
        for path, text in pages.items():
            _write_if_changed(self.root / path, text.encode())
        self._published = wheels


@contextlib.contextmanager
def writing(root: Path, say: Callable[[str], None]) -> Iterator[MirrorFolder]:
    """The folder, for this run alone: another one waits, and then finds what this one has brought."""
    (root / _WORK).mkdir(parents=True, exist_ok=True)
    with lock(root / _WORK / "lock", lambda: say(f"waiting for another run that is writing to {root}")):
        yield MirrorFolder(root)


def _mirrored(path: str, wheel: Wheel, sha256: str, size: int) -> Mirrored:
    return Mirrored(path=path, sha256=sha256, size=size, source=wheel.url.partition("?")[0])


def _read_manifest(file: Path) -> Mapping[str, Mirrored]:
    if not os.path.exists(file):
        return {}
    known = attrs.fields_dict(Mirrored)
    try:
        manifest = json.loads(read_text(file))
        if manifest["format"] != MIRROR_FORMAT:
            raise InputError(
                f"{file} has format {manifest['format']}, and this version writes {MIRROR_FORMAT}",
                "upgrade clearml-agent-torch",
            )
        wheels = [Mirrored(**{key: row[key] for key in row if key in known}) for row in manifest["wheels"]]
    except (ValueError, TypeError, LookupError, RecursionError):
        raise InputError(
            f"{file} is not a mirror's manifest",
            "delete it, and run this for all your requirements files: no wheel is downloaded twice",
        ) from None
    return {wheel.path: wheel for wheel in wheels}


def _write_if_changed(file: Path, data: bytes) -> None:
    """An untouched file keeps its ETag, and rsync leaves it alone."""
    if not file.is_file() or file.read_bytes() != data:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data)
