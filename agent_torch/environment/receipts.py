"""The receipt in each distribution that we have installed: what it was made from."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from agent_torch.model.wheel import Receipt

RECEIPT_FILE = "agent-torch.json"
RECEIPT_FORMAT = 1


def receipt_json(receipt: Receipt) -> dict[str, Any]:
    return {"format": RECEIPT_FORMAT, **receipt._asdict()}


def receipt_from(row: Any) -> Receipt | None:
    """Read a receipt. None for one that is damaged, or of another format."""
    try:
        receipt = Receipt(*(row[field] for field in Receipt._fields))
        is_sound = row["format"] == RECEIPT_FORMAT and all(isinstance(field, str) for field in receipt)
    except (KeyError, TypeError):
        return None
    return receipt if is_sound else None


def receipt_in(info: Path) -> Receipt | None:
    try:
        return receipt_from(json.loads((info / RECEIPT_FILE).read_bytes()))
    except (OSError, ValueError):
        return None
