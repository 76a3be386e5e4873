"""Resolving a list to a ``Lock``, for an install (``locker``) or for a verdict (``check``).

Each part calls only those below it:

- ``reconciler`` tries plans until torch's stack and the rest of the list agree;
- ``culprits`` resolves one plan beside stand-ins for its stack (``offers``), and finds the lines that fail;
- ``dating`` holds the answers to the record's day, and ``provider`` knows what no index can tell;
- ``planner`` chooses the stack for the worker, and ``resolver`` runs uv.
"""
