"""Rewrite torch requirements to the wheels that run on a worker."""

__version__ = "1.0.0"
