"""One class for each kind of failure that a caller can tell apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from agent_torch.model.credentials import hide_credentials

if TYPE_CHECKING:
    from agent_torch.model.choice import Rejection


class AgentTorchError(Exception):
    """An expected failure. Its text names the cause; each hint is one way to fix it."""

    exit_status = 1
    # One word for each kind of obstacle.
    causes: tuple[str, ...] = ()

    def __init__(self, message: str, *hints: str) -> None:
        super().__init__(message, *hints)
        self.message = message
        self.hints = hints

    def to_json(self) -> dict[str, object]:
        hints = list(map(hide_credentials, self.hints))
        return {"message": hide_credentials(self.message), "hints": hints, "causes": list(self.causes)}

    def __str__(self) -> str:
        return "\n".join([self.message, *(f"hint: {hint}" for hint in self.hints)])


class NoBuildError(AgentTorchError):
    """Nothing that the requirements allow runs on the worker."""

    def __init__(self, message: str, *hints: str, rejected: Sequence[Rejection] = ()) -> None:
        super().__init__(message, *hints)
        self.rejected = tuple(rejected)
        # That other vendors' builds do not run goes without saying, unless there are no others.
        causes = dict.fromkeys(rejection.cause.value for rejection in rejected)
        self.causes = tuple(cause for cause in causes if cause != "accelerator" or len(causes) == 1)


class CheckError(AgentTorchError):
    """The machine or an environment is broken, or there was a finding that the settings forbid."""


class StrictError(CheckError):
    causes = ("strict",)


class DriverError(CheckError):
    """The machine has a GPU, but its driver does not work."""


class InputError(AgentTorchError):
    """A file, flag or setting cannot be used."""

    exit_status = 2


class InstallError(AgentTorchError):
    """A download or the installer failed."""

    exit_status = 3
