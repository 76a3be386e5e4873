"""The ClearML server's API."""
