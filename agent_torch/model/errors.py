"""One class for each kind of failure that a caller can tell apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

if TYPE_CHECKING:
    from agent_torch.model.plan import Rejection


class AgentTorchError(Exception):
    """An expected failure. Its text names the cause; each hint is one way to fix it."""

    exit_status = 1

    def __init__(self, message: str, *hints: str) -> None:
        super().__init__(message, *hints)
        self.message = message
        self.hints = hints

    def __str__(self) -> str:
        return "\n".join([self.message, *(f"hint: {hint}" for hint in self.hints)])


class NoBuildError(AgentTorchError):
    """Nothing that the requirements allow runs on the worker."""

    def __init__(self, message: str, *hints: str, rejected: Sequence[Rejection] = ()) -> None:
        super().__init__(message, *hints)
        self.rejected = tuple(rejected)


class CheckError(AgentTorchError):
    """The machine or an environment is broken, or there was a warning under ``strict``."""


class DriverError(CheckError):
    """The machine has a GPU, but its driver does not work."""


class InputError(AgentTorchError):
    """A file, flag or setting cannot be used."""

    exit_status = 2


class InstallError(AgentTorchError):
    """A download or the installer failed."""

    exit_status = 3
