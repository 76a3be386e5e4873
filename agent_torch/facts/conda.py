"""Which of conda's packages pip can supply, and under which name."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from packaging.specifiers import SpecifierSet

from agent_torch.facts import read_facts
from agent_torch.model.versions import overlap, parse_versions

# What may follow a channel's name: a label, and a platform's folder.
_AFTER_THE_CHANNEL = re.compile(r"(/label/[^/]+)?(/(noarch|(linux|osx|win)-\w+))?/?$")


class Counterpart(NamedTuple):
    """A project on PyPI. ``numbering``: ``same``, ``longer`` (it adds a number) or ``other``."""

    name: str
    numbering: str = "same"
    extras: tuple[str, ...] = ()


class BuildSigns(NamedTuple):
    """The packages that tell torch's back end: by their build string, by being there, or by their version."""

    by_build_string: Sequence[str]
    of_cpu: Sequence[str]
    toolkits: Sequence[str]


def build_signs() -> BuildSigns:
    return BuildSigns(**read_facts("conda")["signs_of_the_build"])


def as_pip_names_it(requirement: str) -> str:
    """Correct a pin of the ``pip`` list, where conda has a program of that name and so takes another."""
    name, equals, version = requirement.partition("==")
    misnamed: dict[str, str] = read_facts("conda")["misnamed_for_pip"]
    return f"{misnamed.get(name, name)}=={version}" if equals else requirement


def counterpart(name: str, build: str) -> Counterpart | None:
    """Name what pip installs for a conda package; None for one that conda alone can supply."""
    facts = read_facts("conda")
    if name in facts["renamed"]:
        return Counterpart(*facts["renamed"][name])
    if any(re.fullmatch(pattern, name) for pattern in facts["conda_only"]):
        return None
    # The build string of a Python package names its Python, or says that any will do.
    if build and "*" not in build:
        return Counterpart(name) if "py" in build else None
    is_library = re.fullmatch(facts["library_names"], name) and not re.fullmatch(facts["not_libraries"], name)
    return None if is_library else Counterpart(name)


def gpu_counterpart(project: str, versions: str) -> Counterpart | None:
    """Name what pip installs for conda's GPU build of a project, if that is not the project itself."""
    allowed = parse_versions(versions).specifier
    for row in read_facts("conda")["gpu_builds"].get(project, ()):
        if overlap(allowed, SpecifierSet(row.get("versions", ""))):
            return Counterpart(row["name"], row.get("numbering", "same"), tuple(row.get("extras", ())))
    return None


def is_known_to_be_python(name: str) -> bool:
    """Whether the facts tell, without a build string, that conda's package is PyPI's project."""
    return name in read_facts("conda")["renamed"] or is_frozen_from_conda(name)


def is_frozen_from_conda(name: str) -> bool:
    """Whether a pin of this name, in what pip lists of a conda environment, is plainly of conda's build."""
    return any(re.fullmatch(pattern, name) for pattern in read_facts("conda")["frozen_from_conda"])


def is_public_channel(channel: str) -> bool:
    """Whether a name or an address is that of a well-known channel, or of a mirror of one."""
    facts, path = read_facts("conda"), _AFTER_THE_CHANNEL.sub("", channel.lower())
    if "://" in path:
        return bool(re.search(rf"/({facts['mirrored_channels']})$", path))
    return bool(re.fullmatch(f"{facts['mirrored_channels']}|{facts['other_channels']}", path))
