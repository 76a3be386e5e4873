"""Resolving a list to a ``Lock``, for an install (``locker``) or for a verdict (``check``).

Both hand the work to a ``Reconciler``, which goes back and forth between two sides until they agree:

- the ``Planner`` chooses torch's stack for the worker, given what the packages are known to need;
- the ``Resolver`` is uv, which pins the rest. It meets the stack only as stand-ins (``offers``), and the
  ``MetadataProvider`` tells it of the packages that it cannot look up.

``DatedResolver`` holds uv's answers to the record's day, and ``CulpritSearch`` finds the lines that fail.
"""
