"""The places that list wheels: indexes, Google's buckets and find-links pages."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import attrs

from agent_torch.index.bucket import LIBTPU, LIBTPU_PAGES, XLA_BUCKET, XLA_PROJECTS
from agent_torch.index.layouts import (
    Holdings,
    Index,
    index_at,
    quoted_address,
    rebased_on_storage,
    survey_extra_index,
    survey_flat_pages,
    survey_index,
    survey_xla_bucket,
)
from agent_torch.index.page_reader import GetPages
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.settings import Settings
from agent_torch.model.versions import Backend
from agent_torch.model.wheel import wheel_at

IN_STORAGE = (*XLA_PROJECTS, *LIBTPU)


@attrs.frozen(eq=False)
class Repository:
    """``survey`` finds its pages for ``projects``; ``locate`` makes a link a working URL, or drops it."""

    name: str = attrs.field(converter=hide_credentials)
    projects: Sequence[str]
    survey: Callable[[GetPages], Holdings]
    locate: Callable[[str], str | None]
    index: Index | None = None

    def stands_in_for(self, other: Repository) -> bool:
        """Whether it can replace one that failed. An index of one back end could lose an accelerator."""
        if self.index is None or other.index is None:
            return True
        return self.index.covers(other.index.folder)


class Repositories:
    def __init__(self, settings: Settings) -> None:
        self.indexes = list(dict.fromkeys(map(index_at, settings.index_url)))
        self.storage = quoted_address(settings.storage_url)
        self._find_links = settings.find_links
        self._extra = settings.extra_index_url

    def main(
        self, projects: Sequence[str], backends: Sequence[Backend], nightly: bool, folder: str | None = None
    ) -> list[Repository]:
        """The indexes in their order, or one ``folder`` of each; then the buckets."""
        indexed = [project for project in projects if project not in IN_STORAGE]
        xla = [project for project in projects if project in XLA_PROJECTS]
        libtpu = [project for project in projects if project in LIBTPU]
        indexes = dict.fromkeys(
            (index.nightly() if nightly else index).within(folder) for index in self.indexes
        )
        storage = self.storage
        locate = partial(rebased_on_storage, storage=storage)
        of_bucket = partial(survey_xla_bucket, storage, xla, backends)
        of_libtpu = partial(survey_flat_pages, [f"{storage}/{page}" for page in LIBTPU_PAGES], libtpu)
        repositories = [
            *(_index_repository(index, indexed, backends) for index in indexes),
            Repository(f"{storage}/{XLA_BUCKET}", xla, of_bucket, locate),
            Repository(f"libtpu's pages at {storage}", libtpu, of_libtpu, locate),
        ]
        return [repository for repository in repositories if repository.projects]

    def find_links(self, projects: Sequence[str]) -> list[Repository]:
        def locate(url: str) -> str:
            on_pytorch = ".pytorch.org/" in url
            return self.indexes[0].rebased(url) if on_pytorch else rebased_on_storage(url, self.storage)

        urls = dict.fromkeys(quoted_address(link) + "/" * link.endswith("/") for link in self._find_links)
        return [
            Repository(url, projects, partial(survey_flat_pages, [url], projects, any_page=True), locate)
            for url in urls
        ]

    def extra(self, projects: Sequence[str]) -> list[Repository]:
        """The agent's ``extra_index_url``, in which its pip would have found torch during an outage."""

        def repository(index: Index) -> Repository:
            def locate(link: str) -> str | None:
                wheel = wheel_at(index.rebased(link))
                return wheel.url if wheel and wheel.backend else None

            return Repository(index.url, projects, partial(survey_extra_index, index, projects), locate)

        return [repository(index) for index in dict.fromkeys(map(index_at, self._extra)) if projects]

    def locate_row(self, project: str, path: str, indexes: Sequence[Index]) -> str | None:
        """The URL of a table row, on the first of ``indexes`` that would have it."""
        if "://" in path:
            return path
        if project in IN_STORAGE:
            return f"{self.storage}/{path}"
        folder = path.rpartition("/")[0]
        return next((f"{index.root}/{path}" for index in indexes if not folder or index.covers(folder)), None)


def _index_repository(index: Index, projects: Sequence[str], backends: Sequence[Backend]) -> Repository:
    survey = partial(survey_index, index, projects, backends)
    return Repository(index.url, projects, survey, index.rebased, index)
