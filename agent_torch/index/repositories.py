"""The places that list wheels: indexes, Google's buckets and find-links pages."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import attrs

from agent_torch.index.bucket import LIBTPU, XLA_BUCKET, XLA_PROJECTS
from agent_torch.index.layouts import (
    Holdings,
    Index,
    index_at,
    quoted_address,
    rebased_on_storage,
    survey_extra_index,
    survey_find_links,
    survey_index,
    survey_libtpu,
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
        """An index of one back end does not: without the other, an accelerator could be lost."""
        return not (self.index and other.index) or self.index.covers(other.index.folder)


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
        storage, partial = self.storage, functools.partial
        locate = partial(rebased_on_storage, storage=storage)
        repositories = [
            *(_index_repository(index, indexed, backends) for index in indexes),
            Repository(
                f"{storage}/{XLA_BUCKET}", xla, partial(survey_xla_bucket, storage, xla, backends), locate
            ),
            Repository(
                f"libtpu's pages at {storage}", libtpu, partial(survey_libtpu, storage, libtpu), locate
            ),
        ]
        return [repository for repository in repositories if repository.projects]

    def find_links(self, projects: Sequence[str]) -> list[Repository]:
        def locate(url: str) -> str:
            on_pytorch = ".pytorch.org/" in url
            return self.indexes[0].rebased(url) if on_pytorch else rebased_on_storage(url, self.storage)

        urls = dict.fromkeys(quoted_address(link) + "/" * link.endswith("/") for link in self._find_links)
        return [
            Repository(url, projects, functools.partial(survey_find_links, url, projects), locate)
            for url in urls
        ]

    def extra(self, projects: Sequence[str]) -> list[Repository]:
        """The agent's ``extra_index_url``, in which its pip would have found torch during an outage."""

        def repository(index: Index) -> Repository:
            def locate(link: str) -> str | None:
                wheel = wheel_at(index.rebased(link))
                return wheel.url if wheel and wheel.backend else None

            return Repository(
                index.url, projects, functools.partial(survey_extra_index, index, projects), locate
            )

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
    survey = functools.partial(survey_index, index, projects, backends)
    return Repository(index.url, projects, survey, index.rebased, index)
