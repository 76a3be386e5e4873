"""Tritons other than the one that the choice brings. All flavours install the same package."""

from __future__ import annotations

from agent_torch.model.names import TRITONS
from agent_torch.requirements.edit import Edit, Substitution, drop, keep
from agent_torch.requirements.line import Line
from agent_torch.requirements.origins import on_index
from agent_torch.requirements.substitutions.users import Users
from agent_torch.requirements.versions import pinned_version


class OtherTritons(Substitution):
    def match(self, line: Line) -> bool:
        return line.name in TRITONS and self.context.choice.torch.source != "own"

    def replace(self, line: Line) -> Edit:
        context = self.context
        flavour = next((pick for pick in context.choice.picks if pick.name in TRITONS), None)
        if context.choice.torch.source == "installed":
            return drop(f"{context.torch} is installed already, with its triton")
        if flavour:
            return self._conflict(line, f"{context.torch} needs {flavour}")
        if line.values("--editable") or (line.url and not pinned_version(line)):
            return keep()
        version = pinned_version(line)
        if line.name != "triton" or (version and version.local and not self._is_own(line)):
            return drop(f"{context.torch} does not use this triton")
        if context.worker.os != "linux" and not line.url:
            return drop(f"PyPI has no triton for {context.worker.os}")
        if version is None:
            return keep()
        needed = context.choice.triton
        if needed is not None and not needed.contains(version, prereleases=True):
            return self._conflict(line, f"{context.torch} needs triton{needed}")
        if self._is_own(line) or self._user(line):
            return keep()
        if (
            context.as_recorded
            and context.backend
            and context.backend.kind == "cuda"
            and context.worker.arch == "x86_64"
        ):
            return keep()
        uses_it = context.backend and context.backend.kind == "cuda"
        return drop(
            f"{context.torch} brings its own triton" if uses_it else f"{context.torch} does not use it"
        )

    def _conflict(self, line: Line, reason: str) -> Edit:
        user = self._user(line)
        return drop(
            reason, f"{line.requirement} is needed by {user}, but {reason}; torch wins" if user else None
        )

    def _user(self, line: Line) -> str | None:
        return Users(self.context.lines).other_than_torch(line.name or "") if line.via else None

    def _is_own(self, line: Line) -> bool:
        """A wheel that the author chose, for this Python. A freeze's file: URL is another machine's."""
        python = "cp{}{}".format(*self.context.worker.python_release)
        url = line.url or ""
        fitting = f"-{python}-" in url or "-py3-none-any" in url
        cuda = self.context.backend is not None and self.context.backend.kind == "cuda"
        return (
            url.startswith("http")
            and fitting
            and (cuda or "-none-any" in url)
            and not on_index(url, self.context.settings)
        )
