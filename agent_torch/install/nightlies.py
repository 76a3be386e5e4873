"""Older nightly files of the XLA bucket, such as ``torch_xla-nightly+20230404-cp38-cp38-linux_x86_64.whl``.

Current pip and uv refuse a wheel whose name has no valid version, so we rename it by its metadata.
"""

from __future__ import annotations

import re
from pathlib import Path

import attrs
from packaging.version import InvalidVersion, Version

from agent_torch.compat.tags import fits
from agent_torch.downloads.download import Downloader
from agent_torch.downloads.progress import Progress
from agent_torch.inputs.wants import active_lines
from agent_torch.install.target import Target
from agent_torch.model.errors import InstallError
from agent_torch.model.metadata import field_values, metadata_in
from agent_torch.model.names import FAMILY
from agent_torch.model.settings import DEFAULT_STORAGE_URL
from agent_torch.model.wheel import Wheel, wheel_at
from agent_torch.requirements.edit import requirement

_NIGHTLY = re.compile(r"(?P<folder>https?://.+/)(?P<name>\w+)-nightly[^-/]*(?P<tags>(-[\w.]+){3}\.whl)")
_HASH = re.compile(r"sha256[=:]([0-9a-f]{64})")


def with_installable_nightlies(target: Target, text: str) -> str:
    """The text with a local file for each such URL. One for another platform is left to be refused."""
    for line in active_lines(target.read(text).lines, target.worker):
        url = (line.url or "").partition("#")[0].replace(DEFAULT_STORAGE_URL, target.settings.storage_url, 1)
        found = _NIGHTLY.fullmatch(url)
        wheel = found and wheel_at(f"{found['folder']}{found['name']}-0{found['tags']}")
        if found and wheel and wheel.name in (*FAMILY, "torch-xla") and fits(wheel, target.worker):
            digest = _HASH.search(line.code)
            wheel = attrs.evolve(wheel, url=url, sha256=digest and digest[1])
            code = requirement(
                wheel.name, line.extras, f" @ {_fetched(target, wheel, found['tags']).as_uri()}"
            )
            text = text.replace(
                line.text, code + "".join(f" --hash={each}" for each in line.values("--hash"))
            )
    return text


def _fetched(target: Target, wheel: Wheel, tags: str) -> Path:
    """An undated nightly is overwritten every day, so only its bytes tell whether it is installed."""
    download = target.scratch / f"{wheel.name}.whl"
    progress = Progress(target.report)
    try:
        receipt = Downloader(target.settings, progress).download(wheel, target.scratch / "partial", download)
        # The next build knows the installed file by this folder's name.
        folder = target.scratch / f"sha256-{receipt.sha256}"
        folder.mkdir(exist_ok=True)
        name = f"{wheel.name.replace('-', '_')}-{_version_in(download, wheel)}{tags}"
        return download.replace(folder / name)
    except OSError as error:
        raise InstallError(f"cannot store {wheel.filename}: {error.strerror or error}") from None
    finally:
        progress.finish()


def _version_in(path: Path, wheel: Wheel) -> Version:
    try:
        return Version("".join(field_values(metadata_in(path) or b"", "Version")))
    except InvalidVersion:
        raise InstallError(
            f"{wheel.filename} cannot be installed: neither its name nor its metadata has a valid version",
            f"pin a release or a dated nightly, such as {wheel.name}==2.8.0.dev20250408",
        ) from None
