"""Stand-ins: wheels with metadata and no files, which satisfy a resolver in the place of a package."""

from __future__ import annotations

import hashlib
import re
import zipfile
from pathlib import Path
from typing import Iterable, Sequence

import attrs
from packaging.version import Version

from agent_torch.model.line import Line, Option, option_line, requirement_line
from agent_torch.model.versions import STAND_IN_SUFFIX

STAND_IN_SUMMARY = "A stand-in of agent-torch's, without files"
_EXTRA = re.compile(r"""extra\s*==\s*['"]([\w.-]+)""")


@attrs.frozen
class StandIn:
    """``requires`` are its Requires-Dist lines."""

    name: str
    version: Version
    requires: tuple[str, ...] = ()

    @classmethod
    def outranking(cls, name: str, release: Version, requires: tuple[str, ...] = ()) -> StandIn:
        return cls(name, Version(f"{release.public}+{STAND_IN_SUFFIX}"), requires)

    @property
    def stem(self) -> str:
        return f"{self.name.replace('-', '_')}-{self.version}"

    @property
    def filename(self) -> str:
        return f"{self.stem}-py3-none-any.whl"

    @property
    def files(self) -> dict[str, str]:
        """Its ``.dist-info``. METADATA comes first, so that a half-written one is known for what it is."""
        fields = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        fields.append(f"Summary: {STAND_IN_SUMMARY}")
        extras = dict.fromkeys(_EXTRA.findall(" ".join(self.requires)))
        fields += [f"Provides-Extra: {extra}" for extra in extras]
        fields += [f"Requires-Dist: {line}" for line in self.requires]
        info = f"{self.stem}.dist-info"
        files = {
            f"{info}/METADATA": "\n".join([*fields, ""]),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
        return files

    def line(self, scratch: Path, extras: Iterable[str] = ()) -> Line:
        """Write the wheel, and return a line that names it by URL."""
        url = (folder_of([self], scratch) / self.filename).as_uri()
        return requirement_line(self.name, url=url, extras=extras)

    def unpack(self, folder: Path) -> None:
        """Write its metadata, so that it seems installed there."""
        for name, text in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")

    def write(self, folder: Path) -> Path:
        path = folder / self.filename
        with zipfile.ZipFile(path, "w") as wheel:
            for name, text in self.files.items():
                wheel.writestr(name, text)
        return path


def folder_of(stand_ins: Sequence[StandIn], scratch: Path) -> Path:
    """Write the wheels to a folder, once. The same ones always get the same path."""
    folder = scratch / f"stand-ins-{hashlib.sha256(ascii(stand_ins).encode()).hexdigest()[:16]}"
    if not folder.exists():
        folder.mkdir()
        for stand_in in stand_ins:
            stand_in.write(folder)
    return folder


def page_of(stand_ins: Sequence[StandIn], scratch: Path) -> Line:
    """Write the wheels, and return the line that offers them to a resolver."""
    return option_line(Option("--find-links", folder_of(stand_ins, scratch).as_uri()))
