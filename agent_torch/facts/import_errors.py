"""What explains a failed import."""

from __future__ import annotations

import re

from agent_torch.facts import read_facts
from agent_torch.facts.stack import XLA, is_torchs_library


def is_worth_importing(project: str) -> bool:
    """Whether the check of imports takes a project. The other checks import torch and XLA."""
    if project in (*XLA.names, *read_facts("import_errors")["not_imported"]):
        return False
    return not is_torchs_library(project)


def is_optional_in_python(module: str) -> bool:
    """Whether it is a part of the standard library that is compiled only if the system has its headers."""
    return module in read_facts("import_errors")["optional"]


def provider_of(module: str) -> str | None:
    """Name the requirement that supplies a top-level module, if its name does not tell."""
    providers: dict[str, str] = read_facts("import_errors")["providers"]
    return providers.get(module)


def first_python_without(module: str) -> str | None:
    """Name the release of Python that removed a module from its library, if one did."""
    removed: dict[str, list[str]] = read_facts("import_errors")["removed"]
    return next((python for python, modules in removed.items() if module in modules), None)


def excuse_for(error: str) -> str | None:
    """Say what a package needs that no install can give it, if its error tells of such a thing."""
    excuses: dict[str, str] = read_facts("import_errors")["excuses"]
    return next((need for need, pattern in excuses.items() if re.search(pattern, error)), None)
