"""Tritons other than the one that the choice brings. All flavours install the same package."""

from __future__ import annotations

from agent_torch.inputs.line import Line
from agent_torch.inputs.locations import is_elsewhere
from agent_torch.inputs.origins import on_index
from agent_torch.model.names import TRITONS
from agent_torch.model.versions import conflicts, pinned_version
from agent_torch.requirements.edit import Edit, Substitution, drop, keep


class OtherTritons(Substitution):
    def match(self, line: Line) -> bool:
        return line.name in TRITONS and self.context.choice.torch.source != "own"

    def replace(self, line: Line) -> Edit:
        context = self.context
        user = context.users.of(line.name or "")
        if context.choice.torch.source == "installed":
            return drop(f"{context.torch} is installed already, with its triton")
        if needed := self._needed_instead(line):
            return drop(f"{context.torch} needs {needed}", context.torch_wins(line, user))
        if reason := self._why_unavailable(line):
            return drop(reason)
        was_torchs = pinned_version(line) and not user and not self._is_authors_wheel(line)
        if not was_torchs or (self._on_cuda and context.as_recorded and context.worker.arch == "x86_64"):
            return keep()
        return drop(f"{context.torch} {'brings its own triton' if self._on_cuda else 'does not use it'}")

    @property
    def _on_cuda(self) -> bool:
        return self.context.backend is not None and self.context.backend.kind == "cuda"

    def _needed_instead(self, line: Line) -> str | None:
        choice = self.context.choice
        if flavour := next((pick for pick in choice.picks if pick.name in TRITONS), None):
            return str(flavour)
        on_linux = self.context.worker.os == "linux"
        if on_linux and line.name == "triton" and choice.triton and conflicts(line, choice.triton):
            return f"triton{choice.triton}"
        return None

    def _why_unavailable(self, line: Line) -> str | None:
        context, version = self.context, pinned_version(line)
        if line.values("--editable") or self._is_authors_wheel(line):
            return None
        if line.url and is_elsewhere(line.url, context.base):
            return "it is a path on another machine"
        if line.url and not version:
            return None
        if line.name != "triton" or (version and version.local):
            return f"{context.torch} does not use this triton"
        return None if context.worker.os == "linux" else f"there is no such triton for {context.worker.os}"

    def _is_authors_wheel(self, line: Line) -> bool:
        """One that was chosen by hand, and that this worker can use."""
        url = line.url or ""
        if line.name != "triton" or not url.startswith("http") or on_index(url, self.context.settings):
            return False
        python = "-cp{}{}-".format(*self.context.worker.python_release)
        return "-py3-none-any" in url or (self._on_cuda and python in url)
