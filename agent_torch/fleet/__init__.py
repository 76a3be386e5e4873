"""Many workers at once: which of them can replay a task, and a mirror of what they need."""
