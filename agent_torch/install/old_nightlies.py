"""Older nightly files of the XLA bucket, such as ``torch_xla-nightly+20230404-cp38-cp38-linux_x86_64.whl``.

Current pip and uv refuse a wheel whose name has no valid version, so we rename it by its metadata.
"""

from __future__ import annotations

import re
from pathlib import Path

import attrs
from packaging.version import InvalidVersion, Version

from agent_torch.compat.tags import fits
from agent_torch.facts.stack import FAMILY, XLA
from agent_torch.model.errors import InstallError
from agent_torch.model.findings import Report
from agent_torch.model.line import Document, requirement_line
from agent_torch.model.requires import field_values, metadata_in
from agent_torch.model.settings import DEFAULT_STORAGE_URL, Settings
from agent_torch.model.wheel import Wheel, wheel_at
from agent_torch.model.worker import Worker
from agent_torch.record.requirements import active_lines

_NIGHTLY = re.compile(r"(?P<folder>https?://.+/)(?P<name>\w+)-nightly[^-/]*(?P<tags>(-[\w.]+){3}\.whl)")
_HASH = re.compile(r"sha256[=:]([0-9a-f]{64})")


def download_old_nightlies(
    document: Document, worker: Worker, settings: Settings, scratch: Path, report: Report
) -> Document:
    """Download each such file, and have its line name the copy. One for another platform is left alone."""
    lines = list(document.lines)
    for line in active_lines(document.lines, worker):
        url = line.url.partition("#")[0].replace(DEFAULT_STORAGE_URL, settings.storage_url, 1)
        found = _NIGHTLY.fullmatch(url)
        if found is None:
            continue
        wheel = wheel_at(f"{found['folder']}{found['name']}-0{found['tags']}")
        if wheel and wheel.name in (*FAMILY, XLA.name) and fits(wheel, worker):
            digest = _HASH.search(line.code)
            wheel = attrs.evolve(wheel, url=url, sha256=digest[1] if digest else None)
            url = _fetched(wheel, found["tags"], settings, scratch, report).as_uri()
            local = requirement_line(wheel.name, url=url, extras=line.extras, options=line.hashes)
            lines[lines.index(line)] = attrs.evolve(local, text=local.code, location=line.location)
    return attrs.evolve(document, lines=tuple(lines))


def _fetched(wheel: Wheel, tags: str, settings: Settings, scratch: Path, report: Report) -> Path:
    """Download it. An undated nightly changes every day, so only its bytes tell whether it is installed."""
    from agent_torch.downloads.download import Downloader
    from agent_torch.downloads.progress import Progress

    download, progress = scratch / f"{wheel.name}.whl", Progress(report)
    try:
        Downloader(settings, progress).download(wheel, scratch / "partial", download)
        name = f"{wheel.name.replace('-', '_')}-{_version_in(download, wheel)}{tags}"
        return download.replace(scratch / name)
    except OSError as error:
        raise InstallError(f"cannot store {wheel.filename}: {error.strerror or error}") from None
    finally:
        progress.finish()


def _version_in(path: Path, wheel: Wheel) -> Version:
    try:
        return Version("".join(field_values(metadata_in(path), "Version")))
    except InvalidVersion:
        raise InstallError(
            f"{wheel.filename} cannot be installed: neither its name nor its metadata has a valid version",
            f"pin a release or a dated nightly, such as {wheel.name}==2.8.0.dev20250408",
        ) from None
