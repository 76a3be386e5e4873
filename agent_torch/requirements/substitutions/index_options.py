"""Options that send the installer to the PyTorch index of another back end, or past the mirror."""

from __future__ import annotations

import functools
import re
from typing import Sequence

from agent_torch.compat.hardware import may_run
from agent_torch.inputs.locations import on_index, on_pytorch_host
from agent_torch.model.choice import Pick, Source
from agent_torch.model.entry import Entry, drop, replace
from agent_torch.model.line import SOURCE_OPTIONS, Line, Option, option_line
from agent_torch.model.settings import DEFAULT_INDEX_URL
from agent_torch.model.versions import Backend, backend_named
from agent_torch.projects.base import Substitution

# The index has a build of each for every back end, and we do not choose it.
_FOUND_BY_THE_INSTALLER = re.compile(r"fbgemm-gpu-genai|torch-tensorrt|torchrl|torchcomms|executorch")


class IndexOptions(Substitution):
    def rewrite(self, line: Line) -> Entry | None:
        if not (line.is_options and any(map(self._is_stale, line.options))):
            return None
        # What looks like a marker is only words to pip, and it ignores them.
        options = [option for option in line.options if option.name.startswith("-")]
        kept = [self._repointed(option) if self._is_stale(option) else option for option in options]
        reason = f"{self.context.torch} does not come from there"
        return replace(line, option_line(*filter(None, kept)), reason) if any(kept) else drop(line, reason)

    def _is_stale(self, option: Option) -> bool:
        """Whether an option must go. One that supplies a team's package stays, lest a namesake come."""
        if not self._misleads(option):
            return False
        return not self.context.query.finder.holds_private_packages(option, self.context.lines)

    def _misleads(self, option: Option) -> bool:
        context, settings, url = self.context, self.context.query.settings, option.value
        if option.name not in SOURCE_OPTIONS or not on_index(url, settings):
            return False
        if context.torch_source is Source.OWN or self._is_a_picks_page(url):
            return False
        # A lock without torch installs the same everywhere, and may have the hashes of this index's files.
        if context.choice is None and context.request.hash_locked:
            return False
        if option.name == "--index-url" and self._takes_from_pypi:
            return True
        if DEFAULT_INDEX_URL not in settings.index_url and on_pytorch_host(url):
            return True
        return _backend_in(url) not in (None, self._backend_for(url))

    def _backend_for(self, url: str) -> Backend | None:
        """The back end that an option should name. Until torch is chosen, any that runs here will do."""
        query, named = self.context.query, _backend_in(url)
        if self.context.choice:
            return self.context.backend
        if query.forced or query.kind in ("cpu", "xpu"):
            return query.forced or Backend(query.kind)
        return named if named and may_run(named, query.worker) else None

    def _is_a_picks_page(self, url: str) -> bool:
        pages = [pick.page for pick in self._picks if pick.page]
        return url in map(self.context.query.finder.authorized, pages)

    def _repointed(self, option: Option) -> Option | None:
        """The option for the right folder, if another line needs the index. PyPI has the rest, and newer."""
        index, backend = self.context.query.settings.index_url[0], self._backend_for(option.value)
        if option.name == "--find-links" or backend is None or "://" not in index:
            return None
        is_only_unmirrored = self.context.choice is None and backend == _backend_in(option.value)
        if not (self._is_needed or is_only_unmirrored):
            return None
        if _backend_in(index) is None:
            index += f"/nightly/{backend}" if "/nightly" in option.value else f"/{backend}"
        name = "--extra-index-url" if self._takes_from_pypi else option.name
        return Option(name, index) if _backend_in(index) == backend else None

    @property
    def _picks(self) -> Sequence[Pick]:
        return self.context.choice.picks if self.context.choice else ()

    @functools.cached_property
    def _is_needed(self) -> bool:
        """Whether the installer needs the index. A lock may have the hashes of its copies of PyPI's files."""
        request = self.context.request
        return request.hash_locked or any(map(_FOUND_BY_THE_INSTALLER.fullmatch, request.projects))

    @property
    def _takes_from_pypi(self) -> bool:
        """Whether the result needs PyPI, which ``--index-url`` would shut out."""
        return any(pick.source in (Source.PYPI, Source.PAGE) for pick in self._picks)


def _backend_in(url: str) -> Backend | None:
    folders = url.partition("://")[2].split("/")[1:]
    return next(filter(None, map(backend_named, reversed(folders))), None)
