"""Fetching wheels, and keeping them on the worker."""
