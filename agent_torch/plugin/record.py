"""The freeze as the task should record it: what the task asked for stays, what this worker decided goes."""

from __future__ import annotations

import re
from typing import Callable, Iterable, Mapping, Sequence
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from agent_torch.inputs.line import Line
from agent_torch.inputs.locations import is_elsewhere
from agent_torch.inputs.origins import on_index
from agent_torch.model.backend import backend_named
from agent_torch.model.names import FAMILY, FOLLOWERS, TRITONS, XLA_BRIDGES, XLA_RUNTIME, runtime_kind
from agent_torch.model.paths import local_path
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed
from agent_torch.plugin.lines import is_checkout, single_line

# In a container the freeze sees the agent's environment too. No index has this project.
_OURSELVES = "clearml-agent-torch"
_LITERAL_LOGIN = re.compile(r"(?<=://)(?![^/\s]*\$\{)[^/\s]+@")


def portable(
    freeze: Iterable[str], asked: Sequence[Line], installed: Mapping[str, Installed], settings: Settings
) -> list[str]:
    """It goes by the task's lines and the environment alone, so a cached venv gives the same record."""
    listed = {line.name for line in asked if line.name and _was_obeyed(line, installed.get(line.name))}
    unwanted = {_OURSELVES, *_only_for_this_worker(installed, listed)}
    record = []
    for text in freeze:
        frozen = single_line(text)
        package = installed.get(frozen.name or "")
        if package and _gets_a_pin(package) and not is_checkout(frozen):
            lines = [line for line in asked if line.name == package.name]
            text = _own_wheel(package, lines, settings) or _pin(package, lines)
        if frozen.name not in unwanted:
            record.append(text)
    return record


def _gets_a_pin(package: Installed) -> bool:
    """Not conda's build of a library: PyPI may lack its version, and the agent reads its line as any."""
    is_from_source = package.url is not None and ".whl" not in package.url
    is_library = _is_runtime(package.name) and package.name not in XLA_BRIDGES
    return _is_chosen(package.name) and not (is_library and is_from_source)


def _is_chosen(name: str) -> bool:
    return name in FAMILY or name in FOLLOWERS or _is_runtime(name)


def _is_runtime(name: str) -> bool:
    return name in XLA_RUNTIME or name in TRITONS or runtime_kind(name) is not None


def _was_obeyed(line: Line, package: Installed | None) -> bool:
    """False for a library that was pinned for another build of torch, and is here in this build's version."""
    pin = re.fullmatch(r"==\s*([\w.+]+)", line.versions)
    if not (package and pin and _is_runtime(package.name)) or package.name in XLA_BRIDGES:
        return True
    return pin[1].lower() in (str(package.version), package.version.public)


def _own_wheel(package: Installed, lines: Sequence[Line], settings: Settings) -> str | None:
    """The task's line for a wheel that is on no index of ours, which a pin could not find again."""
    filename = unquote(re.split(r"[?#]", package.url or "")[0].rpartition("/")[2])
    for line in lines:
        url = line.url or ""
        # Such as the folder in which conda built an image's torch.
        is_gone = local_path(url) and is_elsewhere(url, None)
        if filename and filename in unquote(url) and not (is_gone or on_index(url, settings)):
            # One --hash would make pip demand them for the whole record.
            return _LITERAL_LOGIN.sub("", line.requirement)
    return None


def _pin(package: Installed, lines: Sequence[Line]) -> str:
    version = package.version
    # A suffix such as NGC's stays: it is how the same image is recognised, and other workers see past it.
    is_asked = any(str(version) in unquote(line.code).lower() for line in lines)
    is_our_choice = backend_named(version.local or "") and not is_asked
    return f"{package.name}=={version.public if is_our_choice else version}"


def _only_for_this_worker(installed: Mapping[str, Installed], listed: set[str]) -> set[str]:
    """The runtimes that came with the chosen builds, and whatever only they need."""

    def brought(package: Installed) -> Iterable[str]:
        return _names(line for line in package.requires if "extra" not in line.partition(";")[2])

    def wanted(package: Installed) -> Iterable[str]:
        # Which extras were asked for is not recorded, so all count: jax[tpu] keeps its libtpu.
        names = _names(package.requires)
        return (name for name in names if not (_is_chosen(package.name) and _is_runtime(name)))

    runtimes = _closure(filter(_is_runtime, installed), installed, brought) - {*FAMILY, *FOLLOWERS}
    return runtimes - _closure(listed | (set(installed) - runtimes), installed, wanted)


def _closure(
    names: Iterable[str], installed: Mapping[str, Installed], needs: Callable[[Installed], Iterable[str]]
) -> set[str]:
    found, waiting = set(), list(names)
    while waiting:
        name = waiting.pop()
        if name in installed and name not in found:
            found.add(name)
            waiting.extend(needs(installed[name]))
    return found


def _names(requirements: Iterable[str]) -> list[str]:
    return [canonicalize_name(re.split(r"[^\w.-]", line.strip())[0]) for line in requirements]
