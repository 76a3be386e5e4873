"""Carrying a ``Lock`` out in an environment. ``steps`` has them in order."""
