"""Upgrading a pip that cannot read the tags of a wheel which it has to install."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

from agent_torch.environment.site import Packages
from agent_torch.facts.releases import FIRST
from agent_torch.facts.stack import XLA
from agent_torch.install.installer import MODERN_PIP, Installer
from agent_torch.model.choice import Pick, Source
from agent_torch.model.findings import Report
from agent_torch.model.line import Line, requirement_line
from agent_torch.model.versions import dotted, series

# The last pip that the agent allows on any Python before 3.12.
_NEWER_PIP = f">={dotted(MODERN_PIP)},<22.3"
_NEW_PLATFORM_TAG = re.compile(r"manylinux_\d|macosx_(1[1-9]|[2-9]\d)_")


def upgrade_pip_for(
    picks: Sequence[Pick],
    lines: Sequence[Line],
    installer: Installer,
    installed: Packages,
    scratch: Path,
    show: Report,
) -> None:
    """Upgrade pip if one of the picks needs that. The options among ``lines`` say where to look for it."""
    pip = installed.get("pip")
    if not installer.legacy or pip is None or pip.version.release >= MODERN_PIP:
        return
    if pick := next(filter(_has_only_new_tags, picks), None):
        show(f"pip {pip.version} is too old for the wheel of {pick}; installing pip{_NEWER_PIP}")
        options = [line for line in lines if line.is_options]
        indexes = [line for line in options if not line.values("--requirement", "--require-hashes")]
        installer.install([*indexes, requirement_line("pip", _NEWER_PIP)], scratch)


def _has_only_new_tags(pick: Pick) -> bool:
    if pick.wheel:
        return all(_NEW_PLATFORM_TAG.match(tag.platform) for tag in pick.wheel.tags)
    if pick.source is not Source.PYPI or pick.version is None:
        return False
    is_new_torch = pick.name == "torch" and series(pick.version) >= FIRST.manylinux_2_28_on_pypi
    return is_new_torch or pick.name in XLA.names
