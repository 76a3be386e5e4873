"""What a record's day took for granted, and from when on a Python had packages."""

from __future__ import annotations

from datetime import date

from agent_torch.facts import read_facts
from agent_torch.model.worker import Worker


def granted_on(day: date) -> list[str]:
    """List the requirements that an environment of that day met without being asked."""
    rows = read_facts("granted")["granted"]
    return [row["requirement"] for row in rows if day < date.fromisoformat(row["until"])]


def python_released(worker: Worker) -> date:
    """Tell when the worker's Python came out. There is one each October (PEP 602), and 3.9 was 2020's."""
    return date(2011 + worker.python_release[1], 10, 1)


def python_supported(worker: Worker) -> date:
    """Tell when most compiled packages had wheels for the worker's Python: half a year after its release."""
    return date(python_released(worker).year + 1, 4, 1)
