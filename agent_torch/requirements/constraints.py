"""Where a rewritten constraints file is kept, as it cannot stand among the requirements."""

from __future__ import annotations

import re
from pathlib import Path

from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError
from agent_torch.model.text import write_atomically

# `user:${TOKEN}@` and `?token=${TOKEN}` hold no secret.
_VARIABLE = re.compile(r"(?<=://)(?:[^/\s:@]*:)?\$\{\w+\}@|\$\{\w+\}")


def store_constraints(cache_dir: str, text: str) -> str:
    """The URL of a file with this text. It is named by its hash, so runs can share it."""
    import hashlib

    literal = _VARIABLE.sub("", text)
    if hide_credentials(literal) != literal:
        raise InputError(
            "a constraints file must be rewritten, but it holds credentials, which we never store",
            "move them to netrc, or write them as ${VARIABLES}",
        )
    data = text.encode(errors="replace")
    folder = Path(cache_dir).expanduser().absolute() / "constraints"
    path = folder / f"{hashlib.sha256(data).hexdigest()[:32]}.txt"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise InputError(
            f"cannot store the rewritten constraints in {path.parent}: {error.strerror}",
            "set cache_dir to a folder that can be written",
        ) from None
    return path.as_uri()
