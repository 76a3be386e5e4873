"""The image of the tasks that name none, and whether its Python can load the plugin."""

from __future__ import annotations

import os
import re
from typing import Any, Callable, Sequence

from agent_torch.environment.programs import run
from agent_torch.model.versions import dotted
from agent_torch.plugin.container_hooks import Absence
from agent_torch.plugin.container_host import OLDEST_PYTHON

_PROBE_SECONDS = 30
# The agent starts itself with the newest of these that the image has.
_FIND_PYTHONS = "for minor in {5..20}; do command -v python3.$minor; done"
# With one of these scripts, a container may have a Python that its image lacks.
_SET_UP_KEYS = ("extra_docker_shell_script", "docker_preprocess_bash_script", "docker_init_bash_script")


def outdated_default_image(
    agent_key: Callable[[str], Any], docker_option: Sequence[str] = ()
) -> Absence | None:
    """Find a default image whose Python is too old. One that is not on this machine is not pulled.

    agent_key: reads a key of the agent's section.
    docker_option: the words after the daemon's ``--docker``.
    """
    configured = os.environ.get("CLEARML_DOCKER_IMAGE") or agent_key("default_docker.image")
    words = " ".join(docker_option).split() or str(configured or "").split()
    if not words or any(map(agent_key, _SET_UP_KEYS)):
        return None
    python = _newest_python_in(words[0])
    if python is None or python >= OLDEST_PYTHON:
        return None
    return Absence(
        f"the default image {words[0]} has only Python {dotted(python)}",
        f"name an image with Python {dotted(OLDEST_PYTHON)} or later in --docker or default_docker.image",
    )


def _newest_python_in(image: str) -> tuple[int, int] | None:
    """Look into an image. None without docker, the image or a Python; each task is still told by itself."""
    options = ["--rm", "--pull=never", "--network=none", "--entrypoint=bash"]
    try:
        found = run(["docker", "run", *options, "--", image, "-c", _FIND_PYTHONS], None, _PROBE_SECONDS)
    except OSError:
        return None
    return max(
        ((3, int(minor)) for minor in re.findall(r"python3\.(\d+)$", found.stdout, re.M)), default=None
    )
