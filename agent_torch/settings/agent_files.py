"""Where the agent looks for its configuration."""

from __future__ import annotations

import os
from typing import Mapping


def agent_config_files(named: str | None, environ: Mapping[str, str]) -> list[str]:
    """The named file, else the one that a variable names, else the usual ones. A later file overrules."""
    if named := named or environ.get("CLEARML_CONFIG_FILE") or environ.get("TRAINS_CONFIG_FILE"):
        return [os.path.expanduser(os.path.expandvars(named))]
    return list(filter(os.path.isfile, map(os.path.expanduser, ("~/trains.conf", "~/clearml.conf"))))
