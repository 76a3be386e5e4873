"""How many compilers this machine, or this container, can run at once."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from typing import Iterator

from agent_torch.environment.distributions import text_if_any


def jobs_for(gb_per_job: float, root: Path = Path("/")) -> int:
    """One for each processor, as far as the memory goes. ``root`` is where ``proc`` and ``sys`` are."""
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting = [int(size / (gb_per_job * 1e9)) for size in _memory_limits(root)]
    return max(1, min([processors, *fitting]))


def _memory_limits(root: Path) -> Iterator[int]:
    """What is available, and the limit of each control group that this process is in, in bytes."""
    if available := re.search(r"^MemAvailable:\s*(\d+) kB", text_if_any(root / "proc/meminfo"), re.MULTILINE):
        yield int(available[1]) * 1024
    elif hasattr(os, "sysconf"):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    # A container has its own group mounted at the top, whatever the path says.
    for group in ["", *re.findall(r"^\d+:(?:memory)?:/(.*)", text_if_any(root / "proc/self/cgroup"), re.M)]:
        for folder in (group, *PurePosixPath(group).parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                limit = text_if_any(root / f"sys/fs/cgroup/{name}").strip()
                if limit.isdigit():
                    yield int(limit)
