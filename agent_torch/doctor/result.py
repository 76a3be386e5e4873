"""The result of one check."""

from __future__ import annotations

from typing import Literal

import attrs

Status = Literal["ok", "warning", "failed", "skipped"]


@attrs.frozen
class Result:
    """``check`` is a stable name for programs. Every warning and failure has a ``fix``."""

    check: str
    status: Status
    message: str
    fix: str | None = None
