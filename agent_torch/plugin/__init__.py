"""The plugin for clearml-agent.

A subject is a prefix. Its ``_hooks`` module lists every place of the agent's that the subject relies on.

    install     a task's lists, and the freeze that it records
    cache       the agent's cache of venvs
    lock        uv's and Poetry's projects
    python      the record's Python
    daemon      routing
    container   docker mode and Kubernetes

``patches`` checks those places and puts the hooks in. Only they and ``adapter`` touch what is private.
"""
