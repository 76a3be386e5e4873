"""Results go to stdout as UTF-8, whatever the locale; everything else goes to stderr."""

from __future__ import annotations

import json
import sys
from typing import Any

from agent_torch.model.credentials import hide_credentials


def emit(text: str) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.buffer.flush()


def emit_json(value: Any) -> None:
    emit(json.dumps(value, indent=2) + "\n")


def report(message: object) -> None:
    print(hide_credentials(str(message)), file=sys.stderr, flush=True)
