"""Where a line points: to the PyTorch index, an XLA bucket, the user's own host, or a path."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable

from agent_torch.model.credentials import without_user_info
from agent_torch.model.files import local_path
from agent_torch.model.findings import Code, Finding, abridged
from agent_torch.model.line import SOURCE_OPTIONS, Line, Option, hash_options
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS, Settings

_PYTORCH = re.compile(rf"https?://({'|'.join(map(re.escape, PYTORCH_HOSTS))})(:\d+)?(/|$)", re.IGNORECASE)
_XLA_BUCKETS = ("pytorch-xla-releases", "tpu-pytorch")

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:")


def source_options(lines: Iterable[Line]) -> list[Option]:
    """List the options that name an index or a page of links."""
    options = [option for line in lines if line.is_options for option in line.options]
    return [option for option in options if option.name in SOURCE_OPTIONS]


def on_pytorch_host(url: str) -> bool:
    return bool(_PYTORCH.match(without_user_info(url)))


def on_lts_channel(url: str) -> bool:
    """Whether it leads to torch 1.8.2, which is on no page that we read, and so counts as the user's own."""
    return on_pytorch_host(url) and "/whl/lts/" in url


def on_index(url: str, settings: Settings) -> bool:
    if on_pytorch_host(url):
        return not on_lts_channel(url)
    return any(_is_below(url, index) for index in settings.index_url)


def in_xla_bucket(url: str, settings: Settings) -> bool:
    storages = (DEFAULT_STORAGE_URL, settings.storage_url)
    return any(_is_below(url, f"{storage}/{bucket}") for storage in storages for bucket in _XLA_BUCKETS)


def _is_below(url: str, base: str) -> bool:
    base = without_user_info(base) if "://" in base else Path(base).absolute().as_uri()
    return f"{without_user_info(url)}/".startswith(f"{base}/")


def path_at(location: str) -> Path | None:
    """Return the path that a plain path or a ``file:`` URL names; None for any other URL."""
    if path := local_path(location):
        return path
    return None if _SCHEME.match(location) else Path(location.replace("\0", ""))


def is_elsewhere(line: Line) -> bool:
    """Whether its source is a path that this machine lacks. With a variable, only pip can tell."""
    path = None if "${" in line.url else _absent_path(line)
    return path is not None and not _beside_its_file(line, path)


def _absent_path(line: Line) -> Path | None:
    """Return the path of its source, if an installer would not find that from the working folder."""
    path = path_at(line.url) if line.url else None
    return None if path is None or os.path.exists(path) else path


def _beside_its_file(line: Line, path: Path) -> str:
    """Make a path that starts at the line's file absolute; nothing if it does not exist there."""
    if line.folder is None or not os.path.exists(line.folder / path):
        return ""
    return os.path.abspath(line.folder / path)


def hashes_of_wheel(line: Line) -> tuple[Option, ...]:
    """List the hashes by which the wheel that a line names can be known on an index."""
    if not line.wheel:
        return ()
    digests = re.findall(r"[#&]sha256=([0-9a-fA-F]{64})", line.url)
    return tuple(hash_options(digests)) if digests else line.hashes


def with_absolute_options(line: Line) -> Line:
    """Make the line's ``--find-links`` paths absolute, so that it can leave its file."""
    for option in line.options:
        path = path_at(option.value) if option.name == "--find-links" else None
        if path is None or path.is_absolute():
            continue
        if folder := _beside_its_file(line, path):
            absolute = Option(option.name, Path(folder).as_uri())
            options = tuple(absolute if other is option else other for other in line.options)
            line = line.with_part(option.text, absolute.text, options=options)
    return line


def relocated(line: Line) -> Line:
    """Spell a line as it must read in a file of its own: what lies beside its file gets its whole path."""
    line = with_absolute_options(line)
    path = None if line.url.startswith("file:") else _absent_path(line)
    absolute = _beside_its_file(line, path) if path else ""
    if not absolute:
        return line
    # pip splits options as a shell does, and takes only a URL after a name.
    if "@" in line.code.partition(line.url)[0] or not re.fullmatch(r"[\w./+-]+", absolute):
        absolute = Path(absolute).as_uri()
    return line.with_part(line.url, absolute, url=absolute)


def paths_elsewhere(lines: Iterable[Line]) -> list[Finding]:
    """Note the frozen paths that the installer will miss. They may be private packages."""
    frozen = {line.name: line for line in lines if local_path(line.url)}
    names = [name for name, line in frozen.items() if name and is_elsewhere(line)]
    message = f"these lines name paths that this machine lacks: {abridged(names)}"
    return [Code.LINE_UNCHECKED.note(message)] if names else []
