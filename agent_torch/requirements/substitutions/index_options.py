"""Options that send the installer to the PyTorch index of another back end, or past the mirror."""

from __future__ import annotations

import functools
import re

from agent_torch.inputs.line import SOURCE_OPTIONS, Line, Option
from agent_torch.inputs.origins import on_index, on_pytorch_host
from agent_torch.model.backend import Backend, backend_named
from agent_torch.model.settings import DEFAULT_INDEX_URL
from agent_torch.requirements.edit import Edit, Substitution, drop, keep, replace

# The index has a build of each for every back end, and we do not choose it.
_FOUND_BY_THE_INSTALLER = re.compile(
    r"fbgemm-gpu(-genai)?|torchrec|torch-tensorrt|torchrl|torchcomms|executorch"
)


class IndexOptions(Substitution):
    def match(self, line: Line) -> bool:
        return line.is_options and any(map(self._is_stale, line.options))

    def replace(self, line: Line) -> Edit:
        # What looks like a marker is only words to pip, and it ignores them.
        options = [option for option in line.options if option.name.startswith("-")]
        words = [self._repointed(option) if self._is_stale(option) else option.text for option in options]
        code = " ".join(filter(None, words))
        if code == line.code:
            return keep()
        reason = f"{self.context.torch} does not come from there"
        return replace(code, reason) if code else drop(reason)

    def _is_stale(self, option: Option) -> bool:
        context, url = self.context, option.value
        if option.name not in SOURCE_OPTIONS or not on_index(url, context.settings):
            return False
        if context.choice.torch.source == "own" or self._is_a_picks_page(url):
            return False
        if option.name == "--index-url" and self._takes_from_pypi:
            return True
        mirrored = DEFAULT_INDEX_URL not in context.settings.index_url
        return (mirrored and on_pytorch_host(url)) or _backend_in(url) not in (None, context.backend)

    def _is_a_picks_page(self, url: str) -> bool:
        return any(
            pick.page and self.context.authorized(pick.page) == url for pick in self.context.choice.picks
        )

    def _repointed(self, option: Option) -> str:
        """Nothing, unless another line needs the index: PyPI has the rest, and newer."""
        context = self.context
        index = context.settings.index_url[0]
        if not (self._is_needed and context.backend and "://" in index) or option.name == "--find-links":
            return ""
        if _backend_in(index) is None:
            index += f"{'/nightly' * ('/nightly' in option.value)}/{context.backend}"
        name = "--extra-index-url" if self._takes_from_pypi else option.name
        return f"{name} {index}" if _backend_in(index) == context.backend else ""

    @functools.cached_property
    def _is_needed(self) -> bool:
        """In a locked file, the hashes may be those of the index's copies, which can differ from PyPI's."""
        request = self.context.request
        return request.hash_locked or any(map(_FOUND_BY_THE_INSTALLER.fullmatch, request.projects))

    @functools.cached_property
    def _takes_from_pypi(self) -> bool:
        """Whether the result needs PyPI, which ``--index-url`` would shut out."""
        return any(pick.source in ("pypi", "page") for pick in self.context.choice.picks)


def _backend_in(url: str) -> Backend | None:
    folders = url.partition("://")[2].split("/")[1:]
    return next(filter(None, map(backend_named, reversed(folders))), None)
