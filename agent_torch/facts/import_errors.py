"""What explains a failed import."""

from __future__ import annotations

import re

from agent_torch.facts import read_facts


def provider_of(module: str) -> str | None:
    """The requirement that supplies a top-level module, if its name does not tell."""
    providers: dict[str, str] = read_facts("import_errors")["providers"]
    return providers.get(module)


def first_python_without(module: str) -> str | None:
    """The release of Python that removed a module from its library, if one did."""
    removed: dict[str, list[str]] = read_facts("import_errors")["removed"]
    return next((python for python, modules in removed.items() if module in modules), None)


def excuse_for(error: str) -> str | None:
    """What a package needs that no install can give it, if its error tells of such a thing."""
    excuses: dict[str, str] = read_facts("import_errors")["excuses"]
    return next((need for need, pattern in excuses.items() if re.search(pattern, error)), None)
