"""Lines and findings for the readers of the formats that are not pip's own."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence
from urllib.parse import quote

import attrs

from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code, Finding
from agent_torch.model.line import Exclusion, Line, Option, requirement_line
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.versions import parse_versions
from agent_torch.record.line_syntax import parse_line
from agent_torch.record.locations import path_at
from agent_torch.record.sections import Section

_NAME = re.compile(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", re.ASCII)


def read_requirement(text: str, origin: str) -> Line:
    """Read a PEP 508 requirement. pip's options have no place in it."""
    line = parse_line(text, Line(text=text, location=origin))
    if line.name and line.is_readable and not line.options:
        return line
    raise InputError(
        f"{origin}: cannot read the requirement `{excerpt(text)}`", "write it like `numpy>=1.26`"
    )


def named_line(
    name: str, versions: str, origin: str, *, extras: Sequence[str] = (), options: Iterable[Option] = ()
) -> Line:
    _check_names(name, extras, origin)
    return requirement_line(name, versions, extras=extras, options=options)


def _check_names(name: str, extras: Sequence[str], origin: str) -> None:
    if not all(map(_NAME.fullmatch, [name, *extras])):
        raise InputError(f"{origin}: `{name[:80]}`, or an extra of it, is not a valid name", "correct it")


def source_line(
    name: str,
    source: str,
    folder: Path | None,
    *,
    editable: bool = False,
    extras: Sequence[str] = (),
    options: Sequence[Option] = (),
) -> Line:
    """Make the line for a URL, or for a path that starts at ``folder``."""
    _check_names(name, extras, excerpt(source))
    path = path_at(source)
    url = _file_url(path, folder) if path else quote(source, safe="%/:=&?~#+!$,@{}")
    if path and editable:
        line = parse_line(f"-e {url}[{','.join(extras)}]" if extras else f"-e {url}")
        return attrs.evolve(line, name=name)
    return requirement_line(name, url=url, extras=extras, options=options)


def source_in(spec: Section) -> str:
    """Read the path or the URL in a dependency's table, which uv and Poetry spell alike; or nothing."""
    if "git" in spec:
        revision = spec.first_text("rev", "tag", "branch")
        return checkout_url(spec.text("git"), revision, spec.text("subdirectory"))
    return spec.text("path") or with_subdirectory(spec.text("url"), spec.text("subdirectory"))


def checkout_url(address: str, commit: str, subdirectory: str = "", vcs: str = "git") -> str:
    """Spell a repository's commit as pip does."""
    # git@host:path is no URL.
    address = re.sub(r"^([\w.-]+@[\w.-]+):(?!//)", r"ssh://\1/", address)
    url = address if address.startswith(f"{vcs}+") else f"{vcs}+{address}"
    return with_subdirectory(f"{url}@{commit}" if commit else url, subdirectory)


def with_subdirectory(url: str, subdirectory: str) -> str:
    return f"{url}#subdirectory={subdirectory}" if subdirectory else url


def conjunction(*markers: str) -> str:
    """Join markers into one that holds where all of them do."""
    parts = list(filter(None, markers))
    return " and ".join(f"({part})" for part in parts) if len(parts) > 1 else "".join(parts)


def located(line: Line, origin: str, **fields: Any) -> Line:
    """Make a line of ours read as one of that file."""
    return attrs.evolve(line, text=line.code, location=origin, **fields)


def with_marker(line: Line, *markers: str) -> Line:
    """Limit a line to the workers on which these markers hold too."""
    marker = conjunction(line.marker, *markers)
    if re.search(r"(^|\s)[-#]", marker):
        raise InputError(f"cannot read the marker `{marker[:200]}` of {line.name}", "correct it")
    if line.values("--editable"):
        return attrs.evolve(line, marker=marker)
    return requirement_line(line.name, line.versions, url=line.url, extras=line.extras, marker=marker)


def index_address(index: str, folder: Path | None) -> str:
    """Spell an index or a find-links page as one word. A project may name it by a path."""
    path = path_at(index) if index and "${" not in index else None
    return _file_url(path, folder) if path else quote(index.rstrip("/"), safe=":/@%?=&+${}[]~!*,")


def _file_url(path: Path, folder: Path | None) -> str:
    return Path(os.path.abspath(folder / path if folder else path)).as_uri()


def python_range(origin: str, required: str, choices: Sequence[str]) -> RecordedPython:
    """Read a record's ranges of Pythons, one of which must hold. ``required`` is how it spells them."""
    try:
        ranges = tuple(parse_versions(choice).specifier for choice in choices)
    except ValueError:
        raise InputError(
            f"{origin}: cannot read its range of Pythons, `{required[:80]}`", "write it like `>=3.10`"
        ) from None
    return RecordedPython(ranges=ranges, required=required)


def python_exclusion(origin: str, recorded: RecordedPython, python: str) -> Exclusion | None:
    """Tell why a Python is in none of a record's ranges."""
    if recorded.admits(python):
        return None
    reason = f"{origin} is for Python {recorded.required}, and this worker has {python}"
    return Exclusion("python", reason, "run it with such a Python, or widen the project's range")


def torch_left_out(origin: str, declared: Iterable[str], lines: Sequence[Line]) -> Iterator[Finding]:
    """Warn of a torch that the file declares and the lines lack. Only then is ``declared`` read."""
    if not any(line.name == "torch" for line in lines) and "torch" in declared:
        yield Code.LINE_UNCHECKED.warning(
            f"{origin} has torch only for other platforms, or in an optional extra or group\n"
            "hint: export that part with its tool, as with `uv export --extra NAME`, and give that file"
        )
