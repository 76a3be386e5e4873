"""Programs that run in another process. They use only the standard library."""
