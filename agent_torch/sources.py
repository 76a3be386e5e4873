"""The catalog as the choice sees it: asked in one round, and heeded only where it was consulted."""

from __future__ import annotations

from typing import Sequence

from agent_torch.choice.foresight import likely_backends, likely_projects
from agent_torch.index.catalog import Catalog, Lookup
from agent_torch.model.backend import Backend
from agent_torch.model.request import Request
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Listing, Wheel
from agent_torch.model.worker import Worker


class CatalogSources:
    def __init__(self, catalog: Catalog, request: Request, worker: Worker, settings: Settings) -> None:
        self._catalog = catalog
        self._request = request
        self._projects = likely_projects(request, worker, settings)
        self._backends = likely_backends(request, worker, settings)
        self._consulted: dict[tuple[str, bool], Lookup] = {}
        self._confirmed: dict[Wheel, bool] = {}
        self._has_remote_links = any(link.startswith(("http:", "https:")) for link in settings.find_links)
        self.table = catalog.table
        self.requires = catalog.requires

    def listing(self, project: str, nightly: bool) -> Listing:
        if (project, nightly) not in self._consulted:
            # torch always comes along: beside its page, a 403 means absent and not blocked.
            projects = self._projects if project in self._projects else ("torch", project)
            lookup = self._catalog.lookup(projects, backends=self._backends, nightly=nightly)
            self._consulted[project, nightly] = lookup
        return self._consulted[project, nightly].listings[project]

    def local(self, project: str) -> Listing:
        if self._has_remote_links:
            # In the same round as the index, so that a dead network is waited for once.
            self._catalog.lookup(self._projects, backends=self._backends)
        return self._catalog.local(project)

    def exists(self, wheel: Wheel) -> bool:
        if wheel not in self._confirmed:
            self._confirmed[wheel] = wheel in self._catalog.confirm([wheel])
        return self._confirmed[wheel]

    def page_url(self, project: str, backend: Backend | None, nightly: bool) -> str:
        return self._catalog.page_url(project, backend, nightly)

    @property
    def warnings(self) -> Sequence[str]:
        found = []
        for (project, _), lookup in self._consulted.items():
            found.append(lookup.warnings.get(project))
            if project == "torch" and not self._request.torch.pin:
                found.append(lookup.range_warnings.get(project))
        return list(dict.fromkeys(filter(None, found)))

    @property
    def notes(self) -> Sequence[str]:
        return list(dict.fromkeys(note for lookup in self._consulted.values() for note in lookup.notes))
