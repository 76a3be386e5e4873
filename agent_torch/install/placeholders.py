"""Wheels with no files, which hold a project's place in an environment while an installer runs."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Mapping

from packaging.version import Version

from agent_torch.model.names import FAMILY
from agent_torch.model.wheel import Installed

# Newer than any release, so that pip finds few requirements to complain about.
ANY_VERSION = Version("9999")
_FOLDER = "agent-torch-placeholders"


def placeholder(name: str, scratch: Path, version: Version = ANY_VERSION) -> str:
    """The URL of a new one."""
    stem = f"{name.replace('-', '_')}-{version}"
    path = scratch / _FOLDER / f"{stem}-py3-none-any.whl"
    files = {
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{file},,\n" for file in (*files, record))
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path.as_uri()


def standing_in_for(package: Installed, scratch: Path) -> str:
    """A constraint that an installer meets without installing the package again."""
    return f"{package.name} @ {placeholder(package.name, scratch, package.version)}"


def placeholders_in(installed: Mapping[str, Installed]) -> list[str]:
    # pip records no URL before 20.1, nor always for one that a constraint gave it.
    return [
        name
        for name, package in installed.items()
        if f"/{_FOLDER}/" in (package.url or "") or (name in FAMILY and package.version == ANY_VERSION)
    ]
