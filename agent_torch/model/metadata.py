"""A wheel's METADATA file."""

from __future__ import annotations

import re
from pathlib import Path

from agent_torch.model.text import MAX_FILE_BYTES


def metadata_in(wheel: Path) -> bytes | None:
    """None for a file that is absent or no sound wheel. The installer says what is wrong with it."""
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                if re.fullmatch(r"[^/]+\.dist-info/METADATA", member.filename):
                    return archive.read(member) if member.file_size <= MAX_FILE_BYTES else None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None
    return None


def field_values(metadata: bytes, field: str) -> tuple[str, ...]:
    headers = metadata.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").partition("\n\n")[0]
    lines = [line.partition(":") for line in re.sub(r"\n[ \t]", " ", headers).split("\n")]
    return tuple(" ".join(value.split()) for name, _, value in lines if name.lower() == field.lower())


def parse_requires(metadata: bytes | None) -> tuple[str, ...] | None:
    """The Requires-Dist lines; None for what is no METADATA file, such as a sign-in page."""
    if not metadata or not field_values(metadata, "Metadata-Version"):
        return None
    return field_values(metadata, "Requires-Dist")
