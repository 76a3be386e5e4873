"""When installed packages reached their index, which their files do not tell."""

from __future__ import annotations

from datetime import date
from typing import Sequence

from agent_torch.environment.uv import UvError
from agent_torch.index.catalog import Catalog
from agent_torch.lock.check import Check
from agent_torch.lock.release_files import files_of
from agent_torch.model.line import requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.net.parallel import in_parallel
from agent_torch.plan import Plan

_SECONDS = 20
_AT_ONCE = 8


def upload_days(worker: Worker, settings: Settings, packages: Sequence[Installed]) -> dict[str, date]:
    """Ask the indexes that a verdict would. A package that none has, or dates, is left out."""
    if settings.offline:
        return {}
    packages = [package for package in packages if not (package.url or package.version.local)]
    with Check(Catalog(settings), _SECONDS) as check:
        resolver = check.resolver(Plan(worker=worker), settings)

        def first_upload(package: Installed) -> str:
            try:
                rows = resolver.locate([requirement_line(package.name, f"=={package.version}")])
            except UvError:
                # The fix then names no date.
                return ""
            return min(
                (str(file.get("upload-time", "")) for row in rows for file in files_of(row)), default=""
            )

        times = in_parallel(first_upload, packages, _AT_ONCE)
    return {package.name: date.fromisoformat(time[:10]) for package, time in zip(packages, times) if time}
