"""One class for each kind of failure that a caller can tell apart."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING, Iterable, Sequence

from agent_torch.model.credentials import hide_credentials

if TYPE_CHECKING:
    from agent_torch.model.choice import Rejection
    from agent_torch.model.line import Document, Exclusion
    from agent_torch.model.requires import Dependency

BUG_STATUS = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    """Nothing that the requirements allow runs on the worker.

    asked: the list, and what its packages need, so that the same can be asked of other workers.
    """

    asked: tuple[Document, Sequence[Dependency]] | None = None

    def __init__(
        self, message: str, *hints: str, rejected: Sequence[Rejection] = (), causes: Iterable[str] = ()
    ) -> None:
        super().__init__(message, *hints)
        self.rejected = tuple(rejected)
        self.causes = tuple(dict.fromkeys(causes)) or _causes_of(rejected)


def _causes_of(rejected: Sequence[Rejection]) -> tuple[str, ...]:
    named = dict.fromkeys(rejection.cause.value for rejection in rejected)
    # That other vendors' builds do not run goes without saying, unless there are no others.
    if len(named) > 1:
        named.pop("accelerator", None)
    return tuple(sorted(named, key=lambda cause: cause != "missing"))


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


def uninstallable(worker: object, reasons: Sequence[str], *hints: str) -> NoBuildError:
    """The refusal for lines outside the stack. Each reason names its line."""
    message = "\n  ".join([f"these lines cannot install on this worker ({worker})", *reasons])
    return NoBuildError(hide_credentials(message), *hints, causes=["line"])


def not_for_this_worker(exclusion: Exclusion) -> NoBuildError:
    return NoBuildError(exclusion.reason, exclusion.hint, causes=[exclusion.cause])


def unexpected(error: BaseException) -> str:
    """An error that nothing has foreseen, with the places in this package that led to it."""
    import traceback

    package = os.path.dirname(os.path.dirname(__file__))
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(package)
    ]
    places = ", ".join(
        f"{os.path.relpath(frame.filename, package)}:{frame.lineno}" for frame in frames[:-6:-1]
    )
    cause = f"{type(error).__name__}: {error}".rstrip(": ")
    return f"this is a bug in agent-torch: {cause}\n  at {places}\nhint: please report it, with these lines"


def cannot_write(error: OSError, place: object) -> InstallError:
    """The error for a disk that fails during an install."""
    fix = "make room there" if error.errno in _NO_ROOM else "mend that"
    return InstallError(f"cannot write {error.filename or place}: {error.strerror}", f"{fix}, and run again")


def foreseen(error: Exception) -> AgentTorchError | None:
    """The error as one of ours. Any write may meet a full disk, so that is caught once for all."""
    if isinstance(error, OSError) and error.errno in (*_NO_ROOM, errno.EROFS):
        return cannot_write(error, "a temporary file")
    return error if isinstance(error, AgentTorchError) else None
