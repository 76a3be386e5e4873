"""A failure of ours ends the task with an explanation, or costs a warning. It is never silent."""

from __future__ import annotations

import contextlib
import traceback
from typing import Iterator

from agent_torch.model.errors import AgentTorchError
from agent_torch.plugin.log import prefixed, say

_WAY_OUT = "hint: AGENT_TORCH_ENABLED=false leaves torch to the agent"


class TaskError(Exception):
    """The agent prints this and fails the task."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """For the steps that decide what is installed. Going on without them could install a wrong build."""
    try:
        yield
    except TaskError:
        raise
    except Exception as error:  # noqa: BLE001 (a bug too must fail the task, and say whose it is)
        raise TaskError("\n" + prefixed(f"error: {described(error)}")) from None


@contextlib.contextmanager
def optional(purpose: str) -> Iterator[None]:
    """For the steps that a task can run without."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 (reported in full)
        say(f"warning: could not {purpose}: {described(error)}")


def described(error: Exception) -> str:
    if isinstance(error, AgentTorchError):
        return str(error)
    return f"this is a bug in agent-torch\n{traceback.format_exc()}{_WAY_OUT}"
