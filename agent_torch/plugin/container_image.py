"""The image of the tasks that name none, and whether its Python can load the plugin."""

from __future__ import annotations

import os
import re
from typing import Any, Callable, Sequence

import attrs

from agent_torch.environment.programs import run
from agent_torch.model.versions import dotted
from agent_torch.plugin.container_hooks import Absence
from agent_torch.plugin.container_host import OLDEST_PYTHON
from agent_torch.plugin.log import say_aside

_PROBE_SECONDS = 30
# The agent starts itself with the newest of these that the image has.
_FIND_PYTHONS = "for minor in {5..20}; do command -v python3.$minor; done; true"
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
    python = max(_pythons_in(words[0]), default=None)
    if python is None or python >= OLDEST_PYTHON:
        return None
    return Absence(
        f"the default image {words[0]} has only Python {dotted(python)}",
        f"name an image with Python {dotted(OLDEST_PYTHON)} or later in --docker or default_docker.image",
    )


def _pythons_in(image: str) -> list[tuple[int, int]]:
    """Look into an image, and say why if that fails. Each task is still told by its own container."""
    options = ["--rm", "--pull=never", "--network=none", "--entrypoint=bash"]
    try:
        probe = run(["docker", "run", *options, "--", image, "-c", _FIND_PYTHONS], None, _PROBE_SECONDS)
    except OSError as error:
        cause = f"docker cannot start: {error.strerror}"
    else:
        if probe.status != 0:
            # After its error, docker prints a line that only points to its help.
            stderr = re.sub(r".*'docker run --help'.*", "", probe.stderr)
            cause = f"docker {attrs.evolve(probe, stderr=stderr).failure}"
        elif minors := re.findall(r"python3\.(\d+)$", probe.stdout, re.MULTILINE):
            return [(3, int(minor)) for minor in minors]
        else:
            cause = "it has none on its PATH"
    say_aside(f"note: the Python of the default image {image} is not checked: {cause}")
    return []
