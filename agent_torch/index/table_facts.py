"""The facts beside a static table: what ``table build`` has read from the wheels of newer releases.

They answer in the place of the index, so a release that we do not know is known offline too.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Mapping, NamedTuple

from packaging.version import Version

from agent_torch.facts import SHIPPED_TABLE
from agent_torch.model.contents import Contents, contents_from
from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.wheel import Origin, Wheel

FACTS_FORMAT = 1


class TableFacts(NamedTuple):
    """``complete_through`` is the last torch of which the table has every build."""

    complete_through: Version
    builds: Mapping[str, Contents]

    def of(self, wheel: Wheel) -> Contents | None:
        return None if wheel.origin is Origin.FIND_LINKS else self.builds.get(build_key(wheel))

    def to_text(self) -> str:
        """JSON with a line for each build, so that diffs are small."""
        rows = [
            f"\n    {json.dumps(key)}: {json.dumps(self.builds[key].to_json())}"
            for key in sorted(self.builds)
        ]
        head = f'  "format": {FACTS_FORMAT},\n  "complete_through": "{self.complete_through}",\n'
        return f'{{\n{head}  "builds": {{{",".join(rows)}\n  }}\n}}\n'


def build_key(wheel: Wheel) -> str:
    """What a build's wheels for all Pythons have in common."""
    platform = min(tag.platform for tag in wheel.tags)
    return f"{wheel.name} {wheel.version} {wheel.backend or 'any'} {platform}"


def facts_path(table: str | Path) -> Path:
    return Path(os.path.expanduser(table)).with_suffix(".facts.json")


def load_facts(table: str | Path | None) -> TableFacts:
    """A table without facts of its own gets the shipped ones. Raises InputError."""
    path = facts_path(table) if table and facts_path(table).exists() else facts_path(SHIPPED_TABLE)
    try:
        stored = json.loads(read_text(path))
        if stored["format"] > FACTS_FORMAT:
            message = f"{path} has format {stored['format']}, which is newer than this program"
            raise InputError(message, "upgrade clearml-agent-torch")
        builds = {key: contents_from(row) for key, row in stored["builds"].items()}
        return TableFacts(Version(stored["complete_through"]), builds)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        hint = "delete it, and run `agent-torch table build` again"
        raise InputError(f"{path} does not hold a table's facts", hint) from None
