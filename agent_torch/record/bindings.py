"""What the settings make of the indexes that a project or a lock binds its packages to.

Only PyTorch's hosts and the configured mirrors count as PyTorch's index, however an address is laid out.
"""

from __future__ import annotations

from typing import Callable

import attrs
from packaging.version import Version

from agent_torch.facts.dependencies import is_copied_from_pypi, known_wheels
from agent_torch.facts.stack import CHOSEN, FAMILY, in_stack
from agent_torch.model.line import SOURCE_OPTIONS, Document, Line, hash_options, requirement_line
from agent_torch.model.settings import Settings
from agent_torch.model.versions import Backend, backend_named
from agent_torch.record.locations import on_index, on_lts_channel, on_pytorch_host


def with_known_sources(document: Document, settings: Settings) -> Document:
    """Free the lines that come from PyTorch's index, and give each other locked package its file."""
    if not document.is_declared:
        return document
    named = [line.index for line in document.lines if line.name in FAMILY]
    named += [url for line in document.lines for url in line.values(*SOURCE_OPTIONS)]
    backends = (_backend_of(url) for url in named if url and on_index(url, settings))
    document = attrs.evolve(
        document,
        # PyTorch's own index only tells the recorded build. A mirror may hold more.
        lines=tuple(line for line in document.lines if not _names_pytorchs_own(line)),
        recorded=next(filter(None, (document.recorded, *backends)), None),
        first_indexes=tuple(url for url in document.first_indexes if not on_pytorch_host(url)),
    )
    return with_lines(document, lambda line: _sourced(line, settings))


def with_lines(document: Document, change: Callable[[Line], Line]) -> Document:
    """Change each requirement of a document, in its included files too."""
    changed: dict[Document, Document] = {}

    def visit(file: Document) -> Document:
        if file not in changed:
            changed[file] = attrs.evolve(
                file,
                lines=tuple(change(line) if line.name else line for line in file.lines),
                includes={line: visit(included) for line, included in file.includes.items()},
            )
        return changed[file]

    return visit(document)


def respelled(line: Line, new: Line) -> Line:
    """Put a new spelling in a line's place, with what its record tells of it."""
    return attrs.evolve(
        new, text=new.code, location=line.location, via=line.via, constraint=line.constraint, file=line.file
    )


def may_be_private(name: str, index: str) -> bool:
    """Whether a package on PyTorch's index or a mirror of it may be a team's own."""
    if in_stack(name) or is_copied_from_pypi(name):
        return False
    return not on_pytorch_host(index)


def _names_pytorchs_own(line: Line) -> bool:
    urls = line.values(*SOURCE_OPTIONS) if line.folder is None else []
    return any(on_pytorch_host(url) for url in urls if not on_lts_channel(url))


def _sourced(line: Line, settings: Settings) -> Line:
    """Free a bound line, or give it the URL of its locked file."""
    if not line.index:
        return line
    if on_index(line.index, settings) and _is_public(line):
        return _freed(line)
    if line.file and line.file.is_placed:
        hashes = hash_options([line.file.sha256]) if line.file.sha256 and line.hashes else []
        return respelled(line, requirement_line(line.name, url=line.file.place, options=hashes))
    # A project's authors have a page for each build of torch, so the worker may need another.
    home = CHOSEN[line.name].home if line.name in CHOSEN else ""
    return attrs.evolve(line, index="") if home and line.index.startswith(home) else line


def _is_public(line: Line) -> bool:
    """Whether a package from PyTorch's index, or a mirror of it, can be had without that binding."""
    return in_stack(line.name) if line.suffix else not may_be_private(line.name, line.index)


def _freed(line: Line) -> Line:
    """Unbind a package from PyTorch's index, for the choice or for the worker's own index."""
    name, version, file, obstacle = line.name, line.pin, line.file, line.obstacle
    is_locked = file or obstacle
    if version is None or not is_locked:
        return attrs.evolve(line, index="")
    backend = _backend_of(line.index) if name in FAMILY else None
    if backend and not version.local:
        version = Version(f"{version}+{backend}")
    # That index gives no hash for many of its copies, and its triton has other bytes.
    known = hash_options(wheel.sha256 for wheel in known_wheels(name, version) if wheel.sha256)
    hashes = [*line.hashes, *known]
    if obstacle and not in_stack(name):
        # It copies only some of a release's files from PyPI, whose others the lock has no hash for.
        hashes, obstacle = known, ""
    if file and not file.is_placed:
        file = file._replace(place=f"{line.index}/{file.place}")
    freed = respelled(line, requirement_line(name, f"=={version}", options=dict.fromkeys(hashes)))
    return attrs.evolve(freed, file=file, obstacle=obstacle)


def _backend_of(index: str) -> Backend | None:
    folder = index.rstrip("/").rpartition("/")[2]
    backend = backend_named(folder)
    return backend if str(backend) == folder else None
