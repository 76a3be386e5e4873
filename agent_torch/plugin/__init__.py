"""The only code that knows clearml-agent. ``patches`` says where it hooks in."""
