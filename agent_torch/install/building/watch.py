"""Noticing the builds that need torch while the installer runs, at no cost to a list that has none."""

from __future__ import annotations

import contextlib
import tempfile
import zipfile
from pathlib import Path
from typing import Iterator, Sequence

from packaging.utils import canonicalize_name
from packaging.version import Version

from agent_torch.environment.interpreter import Interpreter
from agent_torch.facts.releases import releases
from agent_torch.install.building.side_installer import SideInstaller
from agent_torch.install.building.startup import first_on_path, hook_files, hook_folder
from agent_torch.model.line import Line, Option, option_line, requirement_line
from agent_torch.model.requires import field_values
from agent_torch.model.stand_in import StandIn
from agent_torch.model.versions import NEWEST

# It sorts after every real build of a release, and before its stand-in.
_SUFFIX = "0.decoy"


class Watch:
    """The watch over one run of the installer. ``hides`` if the torch that imports now is to be replaced."""

    def __init__(self, scratch: Path, *, hides: bool) -> None:
        self._scratch = scratch
        self._notes = Path(tempfile.mkdtemp(dir=scratch))
        self._hooks = hook_folder(scratch, "watch", str(self._notes), hides)

    @contextlib.contextmanager
    def over(self, interpreter: Interpreter) -> Iterator[None]:
        """See what imports torch. pip's isolated builds start from the environment's Python too."""
        with first_on_path(self._hooks, interpreter):
            yield

    def decoy(self) -> Line:
        """Offer isolated builds a torch that stops them, where they would download PyPI's and build for it.

        The list itself must be held to a URL, or to releases for which it is offered stand-ins.
        """
        folder, files = Path(tempfile.mkdtemp(dir=self._scratch)), hook_files("refuse", str(self._notes))
        for release in (*releases(), NEWEST):
            with zipfile.ZipFile(
                StandIn("torch", Version(f"{release}+{_SUFFIX}")).write(folder), "a"
            ) as wheel:
                for name, text in files.items():
                    wheel.writestr(name, text)
        return option_line(Option("--find-links", folder.as_uri()))

    def replay(self, installer: SideInstaller, lines: Sequence[Line]) -> None:
        """Run a failed install again, aside. uv's isolated builds can be reached only through PYTHONPATH."""
        (start,) = self._hooks.glob("*.pth")
        start.rename(self._hooks / "sitecustomize.py")
        installer.try_aside([*lines, self.decoy()], variables={"PYTHONPATH": str(self._hooks)})

    @property
    def has_noticed(self) -> bool:
        return any(self._notes.iterdir())

    @property
    def sdists(self) -> list[Line]:
        """A pin for each sdist that has wanted torch. Other sources do not tell who they are."""
        pins = []
        for metadata in map(Path.read_bytes, sorted(self._notes.iterdir())):
            for name, version in zip(field_values(metadata, "Name"), field_values(metadata, "Version")):
                pins.append(requirement_line(canonicalize_name(name), f"=={version}"))
        return list(dict.fromkeys(pins))
