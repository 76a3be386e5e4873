"""Programs that run in a container. They need nothing of ours."""
