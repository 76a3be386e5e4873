"""The hooks that give a task its record's Python."""

from __future__ import annotations

from agent_torch.plugin.hooks import Group

PYTHON = Group("python", "the agent chooses each task's Python", ())
