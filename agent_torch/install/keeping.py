"""Which installed packages may stay: an image's, the user's own, and little of an earlier task's."""

from __future__ import annotations

from typing import Collection, Sequence
from urllib.parse import unquote

from agent_torch.environment.site import Environment, Packages
from agent_torch.install.changes import goes_with
from agent_torch.model.line import Line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import has_usual_suffix
from agent_torch.model.wheel import Installed

# What the agent puts into every venv.
_SEEDS = ("pip", "setuptools", "wheel", "cython")


def given_packages(environment: Environment, own: Collection[str], *, is_reused: bool) -> Packages:
    """Find the packages that are there on purpose. An earlier task's may be a namesake of the list's."""
    installed = environment.installed
    if not is_reused:
        return installed
    seeds = {name: installed[name] for name in _SEEDS if name in installed and not installed[name].receipt}
    return {**environment.inherited, **seeds, **{name: installed[name] for name in own if name in installed}}


def keepable(
    environment: Environment, given: Packages, lines: Sequence[Line], settings: Settings
) -> Packages:
    """Find the torch that the choice should keep if it meets the lines and runs here, with its companions."""
    inherited, torch = environment.inherited, environment.installed.get("torch")
    # Outside a virtual environment, all that is installed is the image's.
    if not environment.interpreter.is_virtual:
        return environment.installed
    if torch is None or torch.inherited:
        return inherited
    asked = [line for line in lines if line.name == "torch"]
    if "torch" in given and not given["torch"].inherited:
        may_stay = not _names_another(torch, asked, settings)
    else:
        # No index has such a build.
        is_rare = torch.version.is_prerelease or not has_usual_suffix(torch.version)
        may_stay = is_rare and any(torch.version.public in unquote(line.code) for line in asked)
    if not may_stay:
        return inherited
    installed = environment.installed
    return {name: each for name, each in installed.items() if each is torch or goes_with(each, torch)}


def _names_another(torch: Installed, asked: Sequence[Line], settings: Settings) -> bool:
    """Whether the list or the settings ask for another build than this one, or for one very file."""
    if settings.backend and settings.backend != torch.backend:
        return True
    if any(line.hashes or line.url for line in asked):
        return True
    pins = [line.pin for line in asked if line.pin]
    return any(pin != torch.version if pin.local else pin not in torch.stands_for for pin in pins)
