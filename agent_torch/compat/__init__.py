"""Whether a build runs on a worker: its tags, its kernels and its binaries."""
