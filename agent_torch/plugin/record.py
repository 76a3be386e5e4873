"""The freeze as the task should record it: what the task asked for stays, what this worker decided goes."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Mapping, Sequence
from urllib.parse import unquote

from agent_torch.facts.source_builds import recipes
from agent_torch.facts.stack import (
    COMPANIONS,
    EXTENSIONS,
    NEEDING_TORCH,
    XLA,
    in_stack,
    is_torchs_library,
)
from agent_torch.inputs.line_syntax import parse_line
from agent_torch.inputs.locations import in_xla_bucket, is_elsewhere, on_index, path_at, relocated
from agent_torch.model.credentials import has_secrets, without_secrets
from agent_torch.model.files import local_path
from agent_torch.model.line import SOURCE_OPTIONS, Line, Option
from agent_torch.model.requires import Dependency, dependencies_from, read_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named
from agent_torch.model.wheel import Installed
from agent_torch.plugin.ownership import is_heeded

# In a container the freeze sees the agent's environment too. No index has this project.
_OURSELVES = "clearml-agent-torch"
_NEVER_FROZEN = ("pip", "setuptools", "wheel")
_SOURCE_OPTIONS = (*SOURCE_OPTIONS, "--no-index", "--trusted-host")


def portable(
    freeze: Sequence[str], asked: Sequence[Line], installed: Mapping[str, Installed], settings: Settings
) -> list[str]:
    """Rewrite a freeze by the task's lines and the environment alone, so a cached venv gives the same."""
    listed = {line.name for line in asked if line.name and _was_obeyed(line, installed.get(line.name))}
    unwanted = {_OURSELVES, *_only_for_this_worker(installed, listed)}
    if "uv" in installed and installed["uv"].inherited and "uv" not in listed:
        # It came with this package, and the agent would take its pin for the uv to build with.
        unwanted.add("uv")
    if any(_shuts_out_other_indexes(line, settings) for line in asked):
        # A clone would ask the task's index for what earlier tasks have left in the venv.
        unwanted |= _not_needed(installed, listed)
    record = []
    for text in freeze:
        frozen = parse_line(text)
        package = installed.get(frozen.name or "")
        if line := _line_for_path(frozen, asked):
            text = line.requirement
        elif line := _line_for_checkout(frozen, asked):
            text = _without_secrets(line)
        elif package and _gets_a_pin(package) and not frozen.is_checkout:
            lines = [line for line in asked if line.name == package.name]
            text = _own_wheel(package, lines, settings) or _pin(package, lines)
        if frozen.name not in unwanted:
            record.append(text)
    return [*_left_out_tools(freeze, asked), *record]


def sources(asked: Sequence[Line], settings: Settings, root: Path) -> list[str]:
    """Spell where the task's own packages are. Without that, a clone would get their public namesakes."""
    options = [option for line in asked if line.is_options for option in relocated(line).options]
    options += [Option("--extra-index-url", line.index) for line in asked if line.index]
    own = [option for option in options if option.name in _SOURCE_OPTIONS and is_heeded(option, settings)]
    # Each worker finds the stack's builds by itself.
    own = [option for option in own if not _serves_the_stack(option.value, settings)]
    return list(dict.fromkeys(f"{option.name} {_portable_place(option, root)}".strip() for option in own))


def with_logins(text: str, first: Sequence[Line]) -> str:
    """Undo what ``sources`` has taken out of a record's options. ``first`` is the list that it came from."""
    options = [option for line in first if line.is_options for option in line.options]
    whole = {
        f"{option.name} {without_secrets(option.value)}": f"{option.name} {option.value}"
        for option in options
        if option.name in SOURCE_OPTIONS and has_secrets(option.value)
    }
    return "\n".join(whole.get(row, row) for row in text.split("\n"))


def _serves_the_stack(url: str, settings: Settings) -> bool:
    return "://" in url and (on_index(url, settings) or in_xla_bucket(url, settings))


def _portable_place(option: Option, root: Path) -> str:
    """Give a URL without its secrets, and a folder of the repository from the root of that."""
    path = local_path(option.value)
    if path and root.absolute() in (path, *path.parents):
        return shlex.quote(path.relative_to(root.absolute()).as_posix())
    return without_secrets(option.value) if "://" in option.value else option.value


def _shuts_out_other_indexes(line: Line, settings: Settings) -> bool:
    names = [option.name for option in line.options if is_heeded(option, settings)]
    return "--index-url" in names or "--no-index" in names


def _not_needed(installed: Mapping[str, Installed], listed: set[str]) -> set[str]:
    """Name the packages from an index that no listed one needs, with any of its extras."""

    def declared_by(dependency: Dependency) -> list[Dependency]:
        return read_dependencies(installed[dependency.name].requires) if dependency.name in installed else []

    roots = listed | {name for name, package in installed.items() if package.url}
    return set(installed) - {
        dependency.name for dependency in dependencies_from(map(Dependency, roots), declared_by)
    }


def _left_out_tools(freeze: Sequence[str], asked: Sequence[Line]) -> list[str]:
    """Find the task's lines for the projects that a freeze never shows."""
    frozen = {parse_line(text).name for text in freeze}
    lines = [line for line in asked if line.installs and line.name in _NEVER_FROZEN]
    return list(dict.fromkeys(_without_secrets(line) for line in lines if line.name not in frozen))


def _line_for_checkout(frozen: Line, asked: Sequence[Line]) -> Line | None:
    """Find the task's line for a checkout that a freeze shows as a pin, as after ``setup.py install``."""
    checkouts = [line for line in asked if line.is_checkout and not path_at(line.url or "")]
    if frozen.url or not (frozen.name and checkouts):
        return None
    from agent_torch.lock.sources import guessed_name

    # One with a marker may not be the line that was installed.
    has_rival = any(line.name == frozen.name and line.marker and not line.url for line in asked)
    own = [line for line in checkouts if guessed_name(line) == frozen.name]
    return own[0] if own and not has_rival else None


def _without_secrets(line: Line) -> str:
    """Spell a line for the record. One ``--hash`` would make pip demand them for all."""
    return line.requirement.replace(line.url, without_secrets(line.url)) if line.url else line.requirement


def _line_for_path(frozen: Line, asked: Sequence[Line]) -> Line | None:
    """The task's line for a folder or an archive of its repository, which a freeze names by a whole path."""
    place = _source_path(frozen)
    return next((line for line in asked if place and _source_path(line) == place), None)


def _source_path(line: Line) -> str | None:
    path = path_at(line.url) if line.url and not line.wheel else None
    return os.path.realpath((line.folder or Path()) / path) if path and not is_elsewhere(line) else None


def _gets_a_pin(package: Installed) -> bool:
    """Whether it is the stack's, and no library that conda built: PyPI may lack that one's version."""
    if package.name in recipes() and package.url and not (local_path(package.url) or ".whl" in package.url):
        # We have built it from an archive, whose version may be on no index.
        return False
    is_from_source = package.url is not None and not re.search(r"\.whl|\.tar\.gz", package.url)
    is_library = _is_runtime(package.name) and package.name not in NEEDING_TORCH
    return in_stack(package.name) and not (is_library and is_from_source)


def _is_runtime(name: str) -> bool:
    return name in XLA.names or is_torchs_library(name)


def _was_obeyed(line: Line, package: Installed | None) -> bool:
    """False for a library that was pinned for another build of torch, and is here in this build's version."""
    pin = re.fullmatch(r"==\s*([\w.+]+)", line.versions)
    if not (package and pin and _is_runtime(package.name)) or package.name in NEEDING_TORCH:
        return True
    return pin[1].lower() in (str(package.version), package.version.public)


def _own_wheel(package: Installed, lines: Sequence[Line], settings: Settings) -> str | None:
    """The task's line for a wheel that is on no index of ours, which a pin could not find again."""
    filename = unquote(re.split(r"[?#]", package.url or "")[0].rpartition("/")[2])
    for line in lines:
        url = line.url or ""
        # Such as the folder in which conda built an image's torch.
        is_gone = local_path(url) and is_elsewhere(line)
        if filename and filename in unquote(url) and not (is_gone or on_index(url, settings)):
            return _without_secrets(line)
    return None


def _pin(package: Installed, lines: Sequence[Line]) -> str:
    version = package.version
    # A suffix such as NGC's stays: it is how the same image is recognised, and other workers see past it.
    is_asked = any(str(version) in unquote(line.code).lower() for line in lines)
    is_our_choice = (
        backend_named(version.local or "") or package.name in (*recipes(), *EXTENSIONS)
    ) and not is_asked
    return f"{package.name}=={version.public if is_our_choice else version}"


def _only_for_this_worker(installed: Mapping[str, Installed], listed: set[str]) -> set[str]:
    """The runtimes that came with the chosen builds, and whatever only they need."""

    def declared_by(dependency: Dependency) -> list[Dependency]:
        return read_dependencies(installed[dependency.name].requires) if dependency.name in installed else []

    def brought(dependency: Dependency) -> list[Dependency]:
        return [each for each in declared_by(dependency) if not each.is_for_an_extra]

    def wanted(dependency: Dependency) -> list[Dependency]:
        # Which extras were asked for is not recorded, so all count: jax[tpu] keeps its libtpu.
        return [
            each
            for each in declared_by(dependency)
            if not (in_stack(dependency.name) and _is_runtime(each.name))
        ]

    runtimes = {
        dependency.name
        for dependency in dependencies_from(map(Dependency, filter(_is_runtime, installed)), brought)
    }
    runtimes -= {"torch", *COMPANIONS, *EXTENSIONS}
    users = listed | (set(installed) - runtimes)
    return runtimes.intersection(installed) - {
        dependency.name for dependency in dependencies_from(map(Dependency, users), wanted)
    }
