"""Stand-ins: wheels with metadata and no files, which satisfy an installer in the place of a package."""

from __future__ import annotations

import hashlib
import tempfile
import zipfile
from pathlib import Path
from typing import Sequence

import attrs
from packaging.version import Version

from agent_torch.model.line import Line, hash_options, requirement_line
from agent_torch.model.requires import Need
from agent_torch.model.versions import STAND_IN_SUFFIX

STAND_IN_SUMMARY = "A stand-in of agent-torch's, without files"


@attrs.frozen
class StandIn:
    name: str
    version: Version
    needs: Sequence[Need] = ()

    @classmethod
    def outranking(cls, name: str, release: Version, needs: Sequence[Need] = ()) -> StandIn:
        return cls(name, Version(f"{release.public}+{STAND_IN_SUFFIX}"), needs)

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
        fields += [
            f"Requires-Dist: {need.requirement}{f' @ {need.url}' * bool(need.url)}" for need in self.needs
        ]
        info = f"{self.stem}.dist-info"
        files = {
            f"{info}/METADATA": "\n".join([*fields, ""]),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
        return files

    def line(self, scratch: Path, *, hashed: bool = False, constraint: bool = False) -> Line:
        """Write the wheel, and return a line that names it by URL."""
        path = self.write(Path(tempfile.mkdtemp(dir=scratch)))
        hashes = hash_options([hashlib.sha256(path.read_bytes()).hexdigest()] if hashed else [])
        return requirement_line(self.name, url=path.as_uri(), options=hashes, constraint=constraint)

    def write(self, folder: Path) -> Path:
        path = folder / self.filename
        with zipfile.ZipFile(path, "w") as wheel:
            for name, text in self.files.items():
                wheel.writestr(name, text)
        return path
