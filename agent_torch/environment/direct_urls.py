"""Taking tokens out of ``direct_url.json``, where installers keep a wheel's URL with its whole query."""

from __future__ import annotations

import json
import re
from pathlib import Path

from agent_torch.environment.damage import record_row
from agent_torch.model.credentials import without_secrets
from agent_torch.model.files import write_atomically


def remove_secrets(info: Path) -> None:
    """Rewrite a distribution's ``direct_url.json``, and its row in the RECORD. Raises OSError."""
    path, record = info / "direct_url.json", info / "RECORD"
    origin = json.loads(path.read_bytes())
    data = json.dumps({**origin, "url": without_secrets(origin["url"])}).encode()
    write_atomically(path, data)
    if record.exists():
        row = record_row(path).encode()
        old_row = re.escape(f"{info.name}/{path.name},".encode()) + rb"[^\r\n]*"
        write_atomically(record, re.sub(old_row, lambda _: row, record.read_bytes()))
