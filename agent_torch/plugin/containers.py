"""The hooks that bring the plugin into a task's container."""

from __future__ import annotations

from agent_torch.plugin.hooks import Group

CONTAINERS = Group("containers", "containers run the stock agent", ())
