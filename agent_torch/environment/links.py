"""The distributions that are linked from the store: the receipt that each carries, and signs of an edit."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Iterable, NamedTuple

from agent_torch.environment.damage import payload, record_row
from agent_torch.environment.distributions import text_if_any

LINK_FORMAT = 1
_RECEIPT = "agent-torch-link.json"


class Link(NamedTuple):
    """What it takes to link a wheel, now or again.

    wheel: its path within the store.
    origin: its URL, without secrets. None for one that an index was asked for by name.
    """

    wheel: str
    sha256: str
    origin: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {"format": LINK_FORMAT, **self._asdict()}


def link_from(row: Any) -> Link | None:
    """None for a row that is damaged, or of another format."""
    try:
        link = Link(row["wheel"], row["sha256"], row["origin"])
        is_sound = all(isinstance(each, str) for each in (link.wheel, link.sha256, link.origin or ""))
        return link if is_sound and row["format"] == LINK_FORMAT else None
    except (KeyError, TypeError):
        return None


def link_of(info: Path) -> Link | None:
    try:
        return link_from(json.loads(text_if_any(info / _RECEIPT)))
    except ValueError:
        return None


def record_link(info: Path, link: Link, bytecode: Iterable[str]) -> None:
    """Add the receipt, the origin and the bytecode to a ``.dist-info`` that uv has just written."""
    files = {_RECEIPT: link.to_json()}
    if link.origin:
        hashes = {"hash": f"sha256={link.sha256}", "hashes": {"sha256": link.sha256}}
        files["direct_url.json"] = {"url": link.origin, "archive_info": hashes}
    for name, content in files.items():
        (info / name).write_text(json.dumps(content), encoding="utf-8")
    rows = [record_row(info / name) for name in files]
    rows += ['"{}",,'.format(path.replace('"', '""')) for path in bytecode]
    with open(info / "RECORD", "a", encoding="utf-8") as record:
        record.writelines(f"{row}\n" for row in rows)


def is_edited(info: Path) -> bool:
    """Whether a file of a linked distribution was changed or removed after the link was made."""
    linked_at = (info / _RECEIPT).stat().st_mtime_ns
    for path, recorded in payload(info, info.parent).items():
        # Bytecode checks itself against its source, and empty files are shared between projects.
        if recorded.size in ("", "0"):
            continue
        try:
            status = os.stat(path)
        except OSError:
            return True
        if status.st_mtime_ns > linked_at or str(status.st_size) != recorded.size:
            return True
    return False
