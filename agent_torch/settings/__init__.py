"""Flags, variables and the agent's configuration, merged into one value. See docs/settings.md."""

from agent_torch.settings.load import load_settings

__all__ = ["load_settings"]
