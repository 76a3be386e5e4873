"""An interpreter, and what is installed for it."""
