"""The files of known releases on indexes that only the installer's settings name, such as a copy of PyPI."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import attrs
from packaging.version import Version

from agent_torch.index.layouts import quoted_address
from agent_torch.index.listing import MergedListing, Rows
from agent_torch.index.page_reader import Found, PageOutcome, PageReader
from agent_torch.model.settings import Settings
from agent_torch.model.versions import public_version
from agent_torch.model.wheel import Origin, Wheel
from agent_torch.net.network import Network
from agent_torch.net.outcomes import Deadline
from agent_torch.net.page_cache import PageCache


class Release(NamedTuple):
    """``source`` is an index, a find-links page or a folder."""

    name: str
    version: Version
    source: str


def wheels_of(releases: Sequence[Release], settings: Settings) -> list[Sequence[Wheel]]:
    """Each release's wheels. One whose page cannot be read has none."""
    sources = [each.source for each in releases]
    settings = attrs.evolve(settings, extra_index_url=(*settings.extra_index_url, *sources))
    cache = PageCache(settings.cache_dir)
    reader = PageReader(Network(settings, cache), cache)
    found: dict[Release, Sequence[Wheel]] = dict.fromkeys(releases, ())
    for layout in ("{source}/{name}/", "{source}/", "{source}"):
        urls = {
            each: layout.format(source=quoted_address(each.source), name=each.name)
            for each in releases
            if not found[each]
        }
        pages = reader.current(list(urls.values()), Deadline(settings.timeout))
        found.update({each: _wheels_on(pages[url], each) for each, url in urls.items()})
    return list(found.values())


def _wheels_on(outcome: PageOutcome, release: Release) -> list[Wheel]:
    if not isinstance(outcome, Found):
        return []
    rows = Rows(outcome.page.projects.get(release.name, {}), str, Origin.INDEX, outcome.page.signatures)
    wheels = MergedListing([rows]).wheels(public_version(release.version))
    return [wheel for wheel in wheels if wheel.version == release.version]
