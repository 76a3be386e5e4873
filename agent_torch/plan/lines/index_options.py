"""Options that send the installer to the PyTorch index of another back end, or past the mirror."""

from __future__ import annotations

from agent_torch.compat.hardware import may_run
from agent_torch.facts.stack import PROJECTS
from agent_torch.model.choice import Source
from agent_torch.model.entry import Entry, drop, replace
from agent_torch.model.line import SOURCE_OPTIONS, Line, Option, option_line
from agent_torch.model.settings import DEFAULT_INDEX_URL
from agent_torch.model.versions import Backend, backend_named
from agent_torch.projects.rewriting import RewriteContext, Substitution
from agent_torch.record.locations import on_index, on_pytorch_host

# The index has a build of each for every back end, and we do not choose it.
_FOUND_BY_THE_INSTALLER = {name for row in PROJECTS for name in row.on_the_index}


class IndexOptions(Substitution):
    """Drops such options, or points them at the right folder.

    serves_any_line: whether the index may have to supply any package, and not only those built for it.
    """

    def __init__(self, context: RewriteContext, *, serves_any_line: bool = False) -> None:
        super().__init__(context)
        candidates = context.choice.candidates if context.choice else ()
        self._pages = [candidate.page for candidate in candidates if candidate.page]
        # `--index-url` would shut PyPI out.
        self._needs_pypi = any(candidate.source in (Source.PYPI, Source.PAGE) for candidate in candidates)
        self._needs_the_index = serves_any_line or bool(_FOUND_BY_THE_INSTALLER & context.request.projects)

    def rewrite(self, line: Line) -> Entry | None:
        if not line.is_options or self.context.torch_source is Source.OWN:
            return None
        stale = [option for option in line.options if self._is_stale(option)]
        if not stale:
            return None
        kept = []
        for option in line.options:
            new = self._repointed(option) if option in stale else option
            # What looks like a marker is only words to pip, and it ignores them.
            if new and new.name.startswith("-"):
                kept.append(new)
        reason = f"{self.context.torch} does not come from there"
        return replace(line, option_line(*kept), reason) if kept else drop(line, reason)

    def _is_stale(self, option: Option) -> bool:
        """Whether an option must go. One that supplies a team's package stays, lest a namesake come."""
        if option.name not in SOURCE_OPTIONS or not self._misleads(option):
            return False
        return not self.context.holds_private_packages(option, self.context.lines)

    def _misleads(self, option: Option) -> bool:
        """Whether it shuts PyPI out, goes past the mirror, or names another back end."""
        query, url = self.context.query, option.value
        if not on_index(url, query.settings) or url in map(self.context.authorized, self._pages):
            return False
        if option.name == "--index-url" and self._needs_pypi:
            return True
        if DEFAULT_INDEX_URL not in query.settings.index_url and on_pytorch_host(url):
            return True
        return _backend_in(url) not in (None, self._backend_for(url))

    def _backend_for(self, url: str) -> Backend | None:
        """The back end that an option should name. Until torch is chosen, any that runs here will do."""
        query, named = self.context.query, _backend_in(url)
        if self.context.choice:
            return self.context.backend
        if query.forced:
            return query.forced
        if query.kind in ("cpu", "xpu"):
            return Backend(query.kind)
        return named if named and may_run(named, query.worker) else None

    def _repointed(self, option: Option) -> Option | None:
        """The option for the right folder, if another line needs the index. PyPI has the rest, and newer."""
        index, backend = self.context.query.settings.index_url[0], self._backend_for(option.value)
        is_an_index = option.name != "--find-links" and "://" in index
        if backend is None or not is_an_index:
            return None
        is_only_unmirrored = self.context.choice is None and backend == _backend_in(option.value)
        if not (self._needs_the_index or is_only_unmirrored):
            return None
        if _backend_in(index) is None:
            index += f"/nightly/{backend}" if "/nightly" in option.value else f"/{backend}"
        name = "--extra-index-url" if self._needs_pypi else option.name
        return Option(name, index) if _backend_in(index) == backend else None


def _backend_in(url: str) -> Backend | None:
    """The back end of the last folder in a URL that names one."""
    for folder in reversed(url.partition("://")[2].split("/")[1:]):
        if backend := backend_named(folder):
            return backend
    return None
