"""From a plan to a ``Lock``: all that a list needs, known before anything changes. Start at ``locker``."""
