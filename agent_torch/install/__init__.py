"""Acting on an environment: installing, finishing the XLA runtime, and checking."""
