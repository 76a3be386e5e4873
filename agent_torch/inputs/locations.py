"""Where a line points: to the PyTorch index, an XLA bucket, the user's own host, or a path."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable

from agent_torch.model.credentials import without_user_info
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import Line, Option, hash_options
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS, Settings

_PYTORCH = re.compile(rf"https?://({'|'.join(map(re.escape, PYTORCH_HOSTS))})(:\d+)?(/|$)", re.IGNORECASE)
LOCK_FILES = ("uv.lock", "poetry.lock", "pylock.toml")
_XLA_BUCKETS = ("pytorch-xla-releases", "tpu-pytorch")

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")


def on_pytorch_host(url: str) -> bool:
    return bool(_PYTORCH.match(without_user_info(url)))


def on_lts_channel(url: str) -> bool:
    """torch 1.8.2 is there and on no page that we read, so its addresses count as the user's own."""
    return on_pytorch_host(url) and "/whl/lts/" in url


def on_index(url: str, settings: Settings) -> bool:
    known = on_pytorch_host(url) or any(_is_below(url, index) for index in settings.index_url)
    return known and not on_lts_channel(url)


def in_xla_bucket(url: str, settings: Settings) -> bool:
    storages = (DEFAULT_STORAGE_URL, settings.storage_url)
    return any(_is_below(url, f"{storage}/{bucket}") for storage in storages for bucket in _XLA_BUCKETS)


def _is_below(url: str, base: str) -> bool:
    base = without_user_info(base) if "://" in base else Path(base).absolute().as_uri()
    return f"{without_user_info(url)}/".startswith(f"{base}/")


def path_at(location: str) -> Path | None:
    """The path that a plain path or a ``file:`` URL names; None for any other URL."""
    if path := local_path(location):
        return path
    return None if _SCHEME.match(location) else Path(location.replace("\0", ""))


def is_elsewhere(line: Line) -> bool:
    """Whether its source is a path that this machine lacks. With a variable, only pip can tell."""
    path = path_at(line.url) if line.url and "${" not in line.url else None
    if path is None:
        return False
    return not any(os.path.exists(folder / path) for folder in (Path(), line.folder or Path()))


def hashes_of_wheel(line: Line) -> tuple[Option, ...]:
    """The hashes by which the wheel that a line names can be known on an index."""
    digests = re.findall(r"[#&]sha256=([0-9a-fA-F]{64})", line.url or "")
    return (tuple(hash_options(digests)) or line.hashes) if line.wheel else ()


def with_absolute_options(line: Line) -> Line:
    """The line as it must read outside its file, where its ``--find-links`` paths no longer start."""
    for option in line.options:
        path = path_at(option.value) if option.name == "--find-links" else None
        if not (path and line.folder) or path.is_absolute() or not os.path.exists(line.folder / path):
            continue
        absolute = Option(option.name, Path(os.path.abspath(line.folder / path)).as_uri())
        options = tuple(absolute if each is option else each for each in line.options)
        line = line.with_part(option.text, absolute.text, options=options)
    return line


def with_absolute_source(line: Line) -> Line:
    """The line with the whole path of a package beside its file. Installers look in the working folder."""
    url = line.url or ""
    path = path_at(url) if url and not url.startswith("file:") else None
    if not (path and line.folder) or os.path.exists(path) or not os.path.exists(line.folder / path):
        return line
    absolute = os.path.abspath(line.folder / path)
    # pip splits options as a shell does, and takes only a URL after a name.
    if "@" in line.code.partition(url)[0] or not re.fullmatch(r"[\w./+-]+", absolute):
        absolute = Path(absolute).as_uri()
    return line.with_part(url, absolute, url=absolute)


def paths_elsewhere(lines: Iterable[Line]) -> list[Finding]:
    """A note on the frozen paths that the installer will miss. They may be private packages."""
    frozen = {line.name: line for line in lines if line.name and local_path(line.url or "")}
    names = [name for name, line in frozen.items() if is_elsewhere(line)]
    message = f"these lines name paths that this machine lacks: {abridged(names)}"
    return [Code.LINE_UNCHECKED.note(message)] if names else []


def relocated(line: Line) -> Line:
    """Spell a line as it must read in a file of its own."""
    return with_absolute_source(with_absolute_options(line))
