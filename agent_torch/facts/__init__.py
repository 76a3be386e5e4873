"""What we know, as typed rows over ``data/``. Each file there names its sources.

The rows are named tuples, which take a fraction of the time that attrs needs to define a class.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, Mapping

from packaging.specifiers import SpecifierSet

DATA = Path(__file__).parent.parent / "data"
SHIPPED_TABLE = DATA / "wheels.txt"
EXTENSIONS_TABLE = DATA / "extensions.txt"
NAMED_WORKERS = DATA / "workers"


@functools.lru_cache(maxsize=None)
def read_facts(subject: str) -> Any:
    """Read a file of ``data/facts``, for the modules of this package."""
    return json.loads((DATA / "facts" / f"{subject}.json").read_bytes())


def meets(row: Mapping[str, Any], **versions: object) -> bool:
    """Whether each version lies in the row's range of that name, if it has one. An absent one counts as 0."""
    named = (key for key in versions if key in row)
    return all(SpecifierSet(row[key]).contains(str(versions[key] or 0), prereleases=True) for key in named)
