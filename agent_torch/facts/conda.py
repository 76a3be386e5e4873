"""Which of conda's packages pip can supply, and under which name."""

from __future__ import annotations

import re
from typing import NamedTuple

from agent_torch.facts import read_facts


class Counterpart(NamedTuple):
    """A project on PyPI. ``numbering``: ``same``, ``longer`` (it adds a number) or ``other``."""

    name: str
    numbering: str = "same"


def counterpart(name: str, build: str) -> Counterpart | None:
    """The project that pip installs for a conda package; None for one that conda alone can supply."""
    facts = read_facts("conda")
    if name in facts["renamed"]:
        return Counterpart(*facts["renamed"][name])
    if any(re.fullmatch(pattern, name) for pattern in facts["conda_only"]):
        return None
    # The build string of a Python package names its Python, or says that any will do.
    is_exact_build = bool(build) and "*" not in build
    return None if is_exact_build and "py" not in build else Counterpart(name)
