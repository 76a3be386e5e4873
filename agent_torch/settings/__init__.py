"""Flags, variables and the agent's configuration, merged into one value. See docs/settings.md."""

from agent_torch.settings.layers import AgentKeyError
from agent_torch.settings.load import is_enabled, load_settings

__all__ = ["AgentKeyError", "is_enabled", "load_settings"]
