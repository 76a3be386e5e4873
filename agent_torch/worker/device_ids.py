"""Which chip an id stands for."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any


@functools.lru_cache(maxsize=1)
def device_ids() -> Any:
    return json.loads((Path(__file__).parent.parent / "data" / "device_ids.json").read_bytes())
