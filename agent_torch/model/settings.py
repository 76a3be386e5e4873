"""The settings, after flags, variables and the agent's configuration have been merged."""

from __future__ import annotations

from datetime import date
from typing import Mapping, Sequence

import attrs

from agent_torch.model.errors import StrictError
from agent_torch.model.findings import Code, Finding, Level, messages
from agent_torch.model.versions import Backend

DEFAULT_INDEX_URL = "https://download.pytorch.org/whl"
DEFAULT_STORAGE_URL = "https://storage.googleapis.com"
PYTORCH_HOSTS = ("download.pytorch.org", "download-r2.pytorch.org")


@attrs.frozen(kw_only=True)
class Settings:
    """docs/settings.md describes each key. URLs have no trailing slash, and may hold credentials.

    The last group has no key of ours: it carries what the agent's own keys and variables say.
    ``for_web_ui``: whether hints are for a task's owner, who has no command line.
    ``is_day_inferred``: whether ``as_of`` was ``auto`` before the record told its day.
    ``sources`` tells, for each field that is not at its default, where its value came from.
    """

    enabled: bool = True
    worker: str | None = None
    backend: Backend | None = None
    index_url: tuple[str, ...] = attrs.field(default=(DEFAULT_INDEX_URL,), repr=False)
    storage_url: str = attrs.field(default=DEFAULT_STORAGE_URL, repr=False)
    find_links: tuple[str, ...] = attrs.field(default=(), repr=False)
    extensions_url: str | None = attrs.field(default=None, repr=False)
    extension_indexes: tuple[str, ...] = attrs.field(default=(), repr=False)
    table: str | None = None
    cache_dir: str = "~/.cache/agent-torch"
    timeout: float = 5.0
    wheel_cache_gb: float = 40.0
    offline: bool = False
    nearest: bool = False
    mend: bool = True
    strict: bool = False
    fail_on: tuple[Code, ...] = ()
    xla: str = "auto"
    xla_device: str = "auto"
    verify: bool = False
    mode: str = "apply"
    on_refusal: str = "auto"
    degrade_after: float | None = None
    as_of: str = "auto"
    python: str = "auto"
    python_url: str | None = attrs.field(default=None, repr=False)
    pod_package: str | None = attrs.field(default=None, repr=False)

    nightly: bool = False
    extra_index_url: tuple[str, ...] = attrs.field(default=(), repr=False)
    cuda_ceiling: tuple[int, int] | None = None

    for_web_ui: bool = False
    is_day_inferred: bool = False
    sources: Mapping[str, str] = attrs.field(factory=dict, eq=False, repr=False)

    @property
    def leaves_tasks(self) -> bool:
        """Whether a daemon with these settings leaves a task to a worker that can run it."""
        return self.mode == "apply" and self.on_refusal == "auto"

    @property
    def day(self) -> date | None:
        """The day whose releases fill what a record leaves open. None for now, or while it is not known."""
        return None if self.as_of in ("auto", "now") else date.fromisoformat(self.as_of)

    @property
    def day_with_origin(self) -> str:
        """The day as logs show it, such as ``2024-08-01 (--as-of)``. Nothing without one."""
        return f"{self.day} ({self.sources.get('as_of', 'as_of')})" if self.day else ""

    def dated(self, day: date, origin: str) -> Settings:
        """Return these settings as of a day that ``auto`` has found. ``origin`` tells people where."""
        sources = {**self.sources, "as_of": origin}
        return attrs.evolve(self, as_of=day.isoformat(), is_day_inferred=True, sources=sources)

    def enforce(self, findings: Sequence[Finding]) -> None:
        """Raise CheckError for the findings that ``strict`` or ``fail_on`` forbids."""
        if self.strict and (warnings := messages(findings, Level.WARNING)):
            message = "\n  ".join(["strict mode allows no warning:", *warnings])
            raise StrictError(message, "mend the cause, or run without strict")
        if forbidden := [str(finding) for finding in findings if finding.code in self.fail_on]:
            message = "\n  ".join(["fail_on forbids these findings:", *forbidden])
            raise StrictError(message, "mend the cause, or take its code out of fail_on")
