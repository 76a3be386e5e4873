"""Options that send the installer to the PyTorch index of another back end, or past the mirror."""

from __future__ import annotations

import re

from agent_torch.model.backend import Backend, backend_named
from agent_torch.model.settings import DEFAULT_INDEX_URL
from agent_torch.requirements.edit import Edit, Substitution, drop, keep, replace
from agent_torch.requirements.line import Line, Option
from agent_torch.requirements.origins import on_index, on_pytorch_host

_SOURCES = ("--index-url", "--extra-index-url", "--find-links")
# The index has a build of each for every back end, and we do not choose it.
_FOUND_BY_THE_INSTALLER = re.compile(
    r"fbgemm-gpu(-genai)?|torchrec|torch-tensorrt|torchrl|torchcomms|executorch"
)


class IndexOptions(Substitution):
    def match(self, line: Line) -> bool:
        # On a requirement's line, pip ignores them.
        return line.name is None and line.url is None and any(map(self._is_stale, line.options))

    def replace(self, line: Line) -> Edit:
        words = [
            self._repointed(option) if self._is_stale(option) else option.text for option in line.options
        ]
        # What follows the options is no marker to pip, only words that it ignores.
        code = " ".join(filter(None, words)).partition(";")[0].strip()
        if code == line.code:
            return keep()
        reason = f"{self.context.torch} does not come from there"
        return replace(code, reason) if code else drop(reason)

    def _is_stale(self, option: Option) -> bool:
        context, url = self.context, option.value
        if option.name not in _SOURCES or not on_index(url, context.settings):
            return False
        if context.choice.torch.source == "own" or self._is_a_picks_page(url):
            return False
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
        needed = any(_FOUND_BY_THE_INSTALLER.fullmatch(name) for name in context.request.projects)
        if not (needed and context.backend and "://" in index) or option.name == "--find-links":
            return ""
        if _backend_in(index) is None:
            index += f"{'/nightly' * ('/nightly' in option.value)}/{context.backend}"
        return f"{option.name} {index}" if _backend_in(index) == context.backend else ""


def _backend_in(url: str) -> Backend | None:
    folders = url.partition("://")[2].split("/")[1:]
    return next(filter(None, map(backend_named, reversed(folders))), None)
