"""The facts beside a static table: what ``table build`` has read from the wheels of newer releases.

They answer in the place of the index, so a release that we do not know is known offline too.
"""

from __future__ import annotations

import json
import os
from datetime import date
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
    """``complete_through`` is the last torch of which the table has every build.

    released: the day on which each torch came out.
    dated_on: when those days were read.
    """

    complete_through: Version
    builds: Mapping[str, Contents]
    released: Mapping[Version, date]
    dated_on: date

    def day_of(self, torch: Version) -> date:
        """Tell when a torch came out. For an unknown one, tell the earliest day on which it can have."""
        if torch > max(self.released):
            return max(self.dated_on, *self.released.values())
        return max((day for known, day in self.released.items() if known <= torch), default=date.min)

    def of(self, wheel: Wheel) -> Contents:
        """Tell what was read from a wheel of that build, which may be nothing."""
        if wheel.origin is Origin.FIND_LINKS:
            return Contents()
        return self.builds.get(build_key(wheel), Contents())

    def to_text(self) -> str:
        """Write JSON with a line for each build, so that diffs are small."""
        rows = [
            f"\n    {json.dumps(key)}: {json.dumps(self.builds[key].to_json())}"
            for key in sorted(self.builds)
        ]
        head = f'  "format": {FACTS_FORMAT},\n  "complete_through": "{self.complete_through}",\n'
        days = [f'\n    "{torch}": "{self.released[torch]}"' for torch in sorted(self.released)]
        head += f'  "dated_on": "{self.dated_on}",\n  "released": {{{",".join(days)}\n  }},\n'
        return f'{{\n{head}  "builds": {{{",".join(rows)}\n  }}\n}}\n'


def build_key(wheel: Wheel) -> str:
    """Name what a build's wheels for all Pythons have in common."""
    platform = min(tag.platform for tag in wheel.tags)
    return f"{wheel.name} {wheel.version} {wheel.backend or 'any'} {platform}"


def facts_path(table: str | Path) -> Path:
    return Path(os.path.expanduser(table)).with_suffix(".facts.json")


def load_facts(table: str | Path | None) -> TableFacts:
    """Read a table's facts. One that has none gets the shipped ones. Raises InputError."""
    path = facts_path(table) if table and facts_path(table).exists() else facts_path(SHIPPED_TABLE)
    try:
        stored = json.loads(read_text(path))
        if stored["format"] > FACTS_FORMAT:
            message = f"{path} has format {stored['format']}, which is newer than this program"
            raise InputError(message, "upgrade clearml-agent-torch")
        builds = {key: contents_from(row) for key, row in stored["builds"].items()}
        shipped = json.loads(read_text(facts_path(SHIPPED_TABLE)))
        days = {**shipped["released"], **stored.get("released", {})}
        released = {Version(torch): date.fromisoformat(day) for torch, day in days.items()}
        dated_on = date.fromisoformat(max(shipped["dated_on"], stored.get("dated_on", "")))
        return TableFacts(Version(stored["complete_through"]), builds, released, dated_on)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        hint = "delete it, and run `agent-torch table build` again"
        raise InputError(f"{path} does not hold a table's facts", hint) from None
