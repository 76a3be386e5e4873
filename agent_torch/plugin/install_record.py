"""The freeze as the task should record it: what the task asked for stays, what this worker decided goes.

A clone on another worker then has none of this one's builds or compromises.
"""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from agent_torch.environment.site import Packages
from agent_torch.facts.source_builds import recipes
from agent_torch.facts.stack import (
    COMPANIONS,
    EXTENSIONS,
    FAMILY,
    NEEDING_TORCH,
    PROJECTS,
    XLA,
    in_stack,
    is_torchs_library,
)
from agent_torch.model.credentials import has_secrets, without_secrets
from agent_torch.model.files import local_path
from agent_torch.model.line import SOURCE_OPTIONS, Line, Option, requirement_line
from agent_torch.model.requires import Dependency, dependencies_from, read_dependencies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import backend_named, release_of
from agent_torch.model.wheel import Installed
from agent_torch.model.worker import Worker
from agent_torch.plugin import adapter
from agent_torch.plugin.install_manager import heeded_options, is_remote_checkout
from agent_torch.plugin.log import optional
from agent_torch.plugin.task import Task
from agent_torch.projects import project_named
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.locations import (
    in_xla_bucket,
    is_elsewhere,
    on_index,
    path_at,
    relocated,
    source_options,
)
from agent_torch.record.requirements import active_lines

# In a container the freeze sees the agent's environment too. No index has this project.
_OURSELVES = "clearml-agent-torch"
_NEVER_FROZEN = ("pip", "setuptools", "wheel")
_SOURCE_OPTIONS = (*SOURCE_OPTIONS, "--no-index", "--trusted-host")


def portable_freeze(task: Task, freeze: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rewrite the pip section of the agent's freeze. If that fails, the task records the agent's."""
    if task.is_left_alone or not freeze:
        return freeze
    with optional("record portable pins"):
        if pins := freeze.get("pip"):
            asked, installed = task.lines(), task.installed
            pins = [text for text in pins if not _is_only_locked(text, installed)]
            pins = portable(pins, asked, installed, task.settings)
            if "torch" in installed:
                pins = as_asked(pins, asked, installed, task.worker)
            root = adapter.folder_of(task.agent.package_api)
            return {**freeze, "pip": [*sources(asked, task.settings, root), *pins]}
    return freeze


def _is_only_locked(frozen: str, installed: Packages) -> bool:
    # Poetry's freeze is its lock, with this mark in the place of a version that is not installed.
    return "==(!)" in frozen and canonicalize_name(frozen.partition("==")[0]) not in installed


def portable(
    freeze: Sequence[str], asked: Sequence[Line], installed: Packages, settings: Settings
) -> list[str]:
    """Rewrite a freeze by the task's lines and the environment alone, so a cached venv gives the same."""
    frozen = [(parse_line(text), text) for text in freeze]
    unfrozen = set(_NEVER_FROZEN).difference(line.name for line, _ in frozen)
    tools = dict.fromkeys(_without_secrets(line) for line in asked if line.installs and line.name in unfrozen)
    left_out = _left_out(asked, installed, settings)
    kept = [(line, text) for line, text in frozen if line.name not in left_out]
    return [*tools, *(_respelled(line, asked, installed, settings) or text for line, text in kept)]


def _left_out(asked: Sequence[Line], installed: Packages, settings: Settings) -> set[str]:
    """Name the packages that a clone must not ask for."""
    listed = {line.name for line in asked if _was_obeyed(line, installed)}
    names = {_OURSELVES, *_only_for_this_worker(installed, listed)}
    if "uv" in installed and installed["uv"].inherited and "uv" not in listed:
        # It came with this package, and the agent would take its pin for the uv to build with.
        names.add("uv")
    if any(option.name in ("--index-url", "--no-index") for option in heeded_options(asked, settings)):
        # A clone would ask the task's index for what earlier tasks have left in the venv.
        roots = listed | {name for name, package in installed.items() if package.url}
        names |= set(installed) - _needed_by(roots, installed)
    return names


def _respelled(frozen: Line, asked: Sequence[Line], installed: Packages, settings: Settings) -> str | None:
    """Spell a frozen line so that another worker can follow it. None if it can as it is."""
    if line := _line_for_path(frozen, asked):
        return line.requirement
    if frozen.is_checkout:
        return None
    if line := _line_for_checkout(frozen, asked):
        return _without_secrets(line)
    package = installed.get(frozen.name)
    if package is None or not _gets_a_pin(package):
        return None
    lines = [line for line in asked if line.name == package.name]
    return _own_wheel(package, lines, settings) or _pin(package, lines)


def sources(asked: Sequence[Line], settings: Settings, root: Path) -> list[str]:
    """Spell where the task's own packages are. Without that, a clone would get their public namesakes."""
    lines = [relocated(line) for line in asked if line.is_options]
    options = [option for option in heeded_options(lines, settings) if option.name in _SOURCE_OPTIONS]
    options += [Option("--extra-index-url", line.index) for line in asked if line.index]
    # Each worker finds the stack's builds by itself.
    own = [option for option in options if not _serves_the_stack(option.value, settings)]
    return list(dict.fromkeys(f"{option.name} {_portable_place(option, root)}".strip() for option in own))


def with_logins(text: str, first: Sequence[Line]) -> str:
    """Undo what ``sources`` has taken out of a record's options. ``first`` is the list that it came from."""
    whole = {
        f"{option.name} {without_secrets(option.value)}": f"{option.name} {option.value}"
        for option in source_options(first)
        if has_secrets(option.value)
    }
    return "\n".join(whole.get(row, row) for row in text.split("\n"))


def _serves_the_stack(url: str, settings: Settings) -> bool:
    if "://" not in url:
        return False
    return on_index(url, settings) or in_xla_bucket(url, settings)


def _portable_place(option: Option, root: Path) -> str:
    """Give a URL without its secrets, and a folder of the repository from the root of that."""
    path = local_path(option.value)
    if path and root.absolute() in (path, *path.parents):
        return shlex.quote(path.relative_to(root.absolute()).as_posix())
    return without_secrets(option.value) if "://" in option.value else option.value


def _needed_by(
    roots: Iterable[str],
    installed: Packages,
    follows: Callable[[str, Dependency], bool] = lambda name, dependency: True,
) -> set[str]:
    """Name these packages and all that they need. ``follows`` says which dependencies of one count."""

    def declared_by(user: Dependency) -> list[Dependency]:
        declared = read_dependencies(installed[user.name].requires) if user.name in installed else []
        return [dependency for dependency in declared if follows(user.name, dependency)]

    return {dependency.name for dependency in dependencies_from(map(Dependency, roots), declared_by)}


def _line_for_checkout(frozen: Line, asked: Sequence[Line]) -> Line | None:
    """Find the task's line for a checkout that a freeze shows as a pin, as after ``setup.py install``."""
    checkouts = list(filter(is_remote_checkout, asked))
    if not (frozen.versions and checkouts):
        return None
    from agent_torch.lock.provider import guessed_name

    # One with a marker may not be the line that was installed.
    if any(line.marker and not line.url for line in asked if line.name == frozen.name):
        return None
    return next((line for line in checkouts if guessed_name(line) == frozen.name), None)


def _without_secrets(line: Line) -> str:
    """Spell a line for the record. One ``--hash`` would make pip demand them for all."""
    return line.requirement.replace(line.url, without_secrets(line.url)) if line.url else line.requirement


def _line_for_path(frozen: Line, asked: Sequence[Line]) -> Line | None:
    """Find the task's line for a folder or an archive of its repository, which a freeze names in full."""
    place = _source_path(frozen)
    if place is None:
        return None
    return next((line for line in asked if _source_path(line) == place), None)


def _source_path(line: Line) -> str | None:
    if not line.url or line.wheel:
        return None
    path = path_at(line.url)
    if not path or is_elsewhere(line):
        return None
    return os.path.realpath((line.folder or Path()) / path)


def _gets_a_pin(package: Installed) -> bool:
    """Tell whether it is the stack's, in a version that an index will have."""
    if not in_stack(package.name):
        return False
    if not package.url or ".whl" in package.url:
        return True
    if package.name in recipes() and not local_path(package.url):
        # We have built it from an archive, whose version may be on no index.
        return False
    # PyPI may lack the version of a library that conda has built.
    return ".tar.gz" in package.url or not _is_library(package.name)


def _is_library(name: str) -> bool:
    return _is_runtime(name) and name not in NEEDING_TORCH


def _is_runtime(name: str) -> bool:
    return name in XLA.names or is_torchs_library(name)


def _was_obeyed(line: Line, installed: Packages) -> bool:
    """Tell whether a line's package is installed, and a pinned library in that very version."""
    if line.name not in installed:
        return False
    pin, version = re.fullmatch(r"==\s*([\w.+]+)", line.versions), installed[line.name].version
    if pin and _is_library(line.name):
        return pin[1].lower() in (str(version), version.public)
    return True


def _own_wheel(package: Installed, lines: Sequence[Line], settings: Settings) -> str | None:
    """Return the task's line for a wheel that is on no index of ours, which a pin could not find again."""
    filename = unquote(re.split(r"[?#]", package.url)[0].rpartition("/")[2])
    if not filename:
        return None
    for line in lines:
        if filename not in unquote(line.url):
            continue
        # Such as the folder in which conda built an image's torch.
        is_gone = local_path(line.url) and is_elsewhere(line)
        if not (is_gone or on_index(line.url, settings)):
            return _without_secrets(line)
    return None


def _pin(package: Installed, lines: Sequence[Line]) -> str:
    """Pin a package, without a suffix that we have chosen."""
    version = package.version
    if any(str(version) in unquote(line.code).lower() for line in lines):
        return f"{package.name}=={version}"
    # A suffix such as NGC's stays: it is how the same image is recognised, and other workers see past it.
    is_our_choice = backend_named(version.local or "") or package.name in (*recipes(), *EXTENSIONS)
    return f"{package.name}=={version.public if is_our_choice else version}"


def _only_for_this_worker(installed: Packages, listed: set[str]) -> set[str]:
    """Name the runtimes that came with the chosen builds, and whatever only they need."""

    def is_required(user: str, dependency: Dependency) -> bool:
        return not dependency.is_for_an_extra

    def holds_on_any_worker(user: str, dependency: Dependency) -> bool:
        # Which extras were asked for is not recorded, so all count: jax[tpu] keeps its libtpu.
        return not (in_stack(user) and _is_runtime(dependency.name))

    runtimes = _needed_by(filter(_is_runtime, installed), installed, is_required)
    runtimes -= {"torch", *COMPANIONS, *EXTENSIONS}
    users = listed | (set(installed) - runtimes)
    return runtimes.intersection(installed) - _needed_by(users, installed, holds_on_any_worker)


def as_asked(record: Sequence[str], asked: Sequence[Line], installed: Packages, worker: Worker) -> list[str]:
    """Put back the task's own lines for what was moved, left out, or given in another variant."""
    active = active_lines(asked, worker)
    listed = {line.name: line for line in reversed(active) if line.name and line.installs}
    undone = {*_moved(listed, installed), *_varied(listed, installed)}
    kept = [text for text in record if parse_line(text).name not in undone]
    restored = [_restored(listed[name], installed.get(name)) for name in sorted(undone.intersection(listed))]
    return [*kept, *restored]


def _moved(listed: Mapping[str, Line], installed: Packages) -> Iterator[str]:
    """If a pin of the family has given way, name all whose frozen versions go only with the new one."""
    family = set(FAMILY).intersection(listed, installed)
    if all(_is_met(listed[name], installed[name]) for name in family):
        return
    yield from NEEDING_TORCH
    for dependency in read_dependencies(installed["torch"].requires):
        if not (dependency.is_for_an_extra or in_stack(dependency.name)):
            yield dependency.name


def _is_met(line: Line, package: Installed) -> bool:
    """Tell whether a package is what its line asks for. A snapshot may have become its release."""
    if pin := line.pin:
        return release_of(pin) == release_of(package.version)
    return any(map(line.dependency.admits_release, package.stands_for))


def _varied(listed: Mapping[str, Line], installed: Packages) -> Iterator[str]:
    """Name the compiled packages that were left out, and each framework's variants but the listed ones."""
    yield from {*EXTENSIONS, *COMPANIONS}.intersection(listed).difference(installed)
    for row in (row for row in PROJECTS if row.variants):
        framework = project_named(row.name)
        lines = [line for line in listed.values() if framework.has_variant(line)]
        if any(line.name not in installed or line.extras for line in lines):
            others = (Line(name=name) for name in installed if name not in listed)
            yield from (line.name for line in (*lines, *filter(framework.has_variant, others)))


def _restored(line: Line, package: Installed | None) -> str:
    """Spell a task's own line. An open range with extras gets the version that has run, if it admits that."""
    is_open_with_extras = line.extras and not (line.pin or line.url)
    if package and is_open_with_extras and _is_met(line, package):
        return requirement_line(package.name, f"=={package.version}", extras=line.extras).code
    return _without_secrets(line)
