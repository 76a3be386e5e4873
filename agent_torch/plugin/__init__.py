"""The plugin for clearml-agent.

Three modules of hooks list every place of the agent's that we rely on:

    task_hooks        a task's lists, the venv cache, uv's and Poetry's projects, and the record's Python
    daemon_hooks      routing
    container_hooks   docker mode and Kubernetes

``patches`` checks those places and puts the hooks in. Only they and ``adapter`` touch what is private.
"""
