"""Programs that run in the environment under examination."""
