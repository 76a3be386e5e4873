"""The indexes that a record names itself, such as a team's own."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import attrs

from agent_torch.index.listing import MergedListing, all_wheels
from agent_torch.index.page_reader import Found, PageOutcome, PageReader
from agent_torch.index.repositories import quoted_address
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Wheel
from agent_torch.net.network import Network
from agent_torch.net.outcomes import FailureKind


class IndexAnswer(NamedTuple):
    """What an index has of one project.

    is_listed: whether it has a page for it. That may have no wheel.
    trouble: why it could not be asked, if it could not.
    """

    wheels: Sequence[Wheel] = ()
    is_listed: bool = False
    trouble: str = ""


class RecordIndex:
    """An index, or a find-links page. Its address may have credentials."""

    def __init__(self, url: str, settings: Settings, *, is_flat: bool = False) -> None:
        network = Network(attrs.evolve(settings, extra_index_url=(*settings.extra_index_url, url)))
        self._pages, self._hosts = PageReader(network), network.hosts
        self._url, self._is_flat = url, is_flat

    def offers(self, projects: Sequence[str]) -> Mapping[str, IndexAnswer]:
        if "${" in self._url:
            return dict.fromkeys(projects, IndexAnswer(trouble="only the installer expands its variables"))
        root = quoted_address(self._url)
        page = root + "/" * self._url.endswith("/")
        urls = {name: page if self._is_flat else f"{root}/{name}/" for name in projects}
        pages = self._pages.current(list(urls.values()))
        return {name: self._offer(name, pages[url]) for name, url in urls.items()}

    def address_of(self, wheel: Wheel) -> str:
        """Return the URL for an installer, with the credentials that it needs."""
        return self._hosts.authorized(wheel.url + wheel.signature)

    def _offer(self, project: str, outcome: PageOutcome) -> IndexAnswer:
        if isinstance(outcome, Found):
            wheels = all_wheels(MergedListing([outcome.rows(project)]))
            return IndexAnswer(wheels, is_listed=bool(wheels) or not self._is_flat)
        if outcome.kind is FailureKind.EMPTY:
            return IndexAnswer(is_listed=not self._is_flat)
        return IndexAnswer() if outcome.is_absent else IndexAnswer(trouble=outcome.reason)
