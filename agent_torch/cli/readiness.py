"""Whether this machine is ready to build tasks: what ``status --check`` asks."""

from __future__ import annotations

import functools
import os
import tempfile
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import attrs

from agent_torch.index.catalog import Catalog
from agent_torch.index.table import Table
from agent_torch.model.choice import Request, Requirement
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import AgentTorchError, CheckError, InputError
from agent_torch.model.findings import Code, enumerated
from agent_torch.model.settings import Settings
from agent_torch.model.versions import CPU, Backend
from agent_torch.model.worker import Worker
from agent_torch.plan.choice.choose import likely_backends
from agent_torch.plan.pipeline import query_for
from agent_torch.plugin import activation
from agent_torch.plugin.container_hooks import Absence, compiled_bootstrap, misfit_agent
from agent_torch.plugin.container_host import bundled_files, too_new
from agent_torch.plugin.container_image import outdated_default_image
from agent_torch.server.client import value_at
from agent_torch.settings.layers import check_variables
from agent_torch.worker import agents_worker


class Readiness(NamedTuple):
    check: str
    ok: bool
    message: str
    hint: str | None = None


def readiness(settings: Settings, *, cpu_only: bool) -> Iterator[Readiness]:
    @functools.lru_cache(maxsize=None)
    def find_worker() -> Worker:
        return agents_worker(settings, os.environ, cpu_only=cpu_only)

    checks: dict[str, Callable[[], str]] = {
        "variables": _variables,
        "worker": lambda: str(find_worker()),
        "table": lambda: _table(settings),
        "cache": lambda: _cache(settings),
        "index": lambda: _index(settings, _likely_backends(settings, find_worker)),
    }
    for name, check in checks.items():
        try:
            yield Readiness(name, True, hide_credentials(check()))
        except AgentTorchError as error:
            hint = hide_credentials(error.hints[0]) if error.hints else None
            yield Readiness(name, False, hide_credentials(error.message), hint)


def containers(agent_config: Mapping[str, Any]) -> Readiness:
    """Check that a task's container would get the plugin."""
    if absence := _absence_from_containers(functools.partial(value_at, agent_config)):
        return Readiness("containers", False, f"{absence.cause} [{Code.PLUGIN_ABSENT}]", absence.hint)
    if packages := too_new():
        # This worker may have no containers, or only newer images.
        problem = f"the host's {enumerated(packages)} may be too new for an image's Python"
        return Readiness("containers", True, problem, "install clearml-agent-torch again")
    return Readiness("containers", True, "images with Python 3.8 or later get the plugin")


def _absence_from_containers(agent_key: Callable[[str], Any]) -> Absence | None:
    if activation.agent_version() and (absence := misfit_agent()):
        return absence
    try:
        bundled_files()
    except AgentTorchError as error:
        return Absence(error.message, " ".join(error.hints))
    # The agent's default is on, and its own configuration is not among the files that we read.
    switch = agent_key("bootstrap.use_bootstrap")
    return compiled_bootstrap(True if switch is None else switch) or outdated_default_image(agent_key)


def _variables() -> str:
    check_variables(os.environ)
    return "none is misspelt"


def _table(settings: Settings) -> str:
    try:
        table = Table(settings.table)
        table.rows("torch")
    except InputError as error:
        raise InputError(error.message, *error.hints, "mend or remove the `table` setting") from None
    return f"the static table is of {table.date}"


def _cache(settings: Settings) -> str:
    try:
        os.makedirs(settings.cache_dir, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.cache_dir).close()
    except OSError as error:
        raise CheckError(f"cannot write in {settings.cache_dir}: {error.strerror}", "set cache_dir") from None
    return f"{settings.cache_dir} can be written"


def _index(settings: Settings, backends: list[Backend]) -> str:
    """Ask the servers themselves, as a cached page would hide an outage."""
    with tempfile.TemporaryDirectory() as empty:
        lookup = Catalog(attrs.evolve(settings, cache_dir=empty)).lookup(["torch"], backends=backends)
    if outage := lookup.warnings.get("torch"):
        raise CheckError(
            outage, "mend index_url or find_links, or set offline: true to go by the static table"
        )
    releases = len(lookup.listings["torch"].versions)
    return f"{releases} releases of torch are {'known offline' if settings.offline else 'listed'}"


def _likely_backends(settings: Settings, find_worker: Callable[[], Worker]) -> list[Backend]:
    """The folders to try on a mirror that has no root pages."""
    try:
        worker = find_worker()
    except AgentTorchError:
        return [CPU]
    request = Request(requirements={"torch": Requirement(name="torch")})
    return likely_backends(query_for(request, worker, settings, Catalog(settings)))
