"""Reading an index into the static table."""

from __future__ import annotations

import datetime
import functools
import tempfile
from pathlib import Path
from typing import Callable, Dict, Iterator, Mapping, Optional, Sequence

from agent_torch.facts.stack import PUBLISHERS
from agent_torch.index.listing import MergedListing, Rows
from agent_torch.index.page_reader import Found, GetPages, PageReader
from agent_torch.index.repositories import Repositories, Repository
from agent_torch.index.table import Table, is_row_path, table_text
from agent_torch.model.errors import InputError, InstallError
from agent_torch.model.files import write_atomically
from agent_torch.model.settings import Settings
from agent_torch.model.versions import Backend, backend_named
from agent_torch.model.wheel import Origin, Wheel
from agent_torch.net.network import Network
from agent_torch.net.outcomes import Deadline
from agent_torch.net.page_cache import PageCache

_PROJECTS = ("torch", *PUBLISHERS)
# Nobody's task waits for this, so a slow server gets more time than in a lookup.
_PATIENCE = 6

_Rows = Dict[str, Dict[str, Optional[str]]]


def build_table(settings: Settings, output: Path, report: Callable[[str], None]) -> None:
    """Merge what the indexes and the buckets list now into ``output``. A failure leaves it as it was."""
    old = Table(output) if output.exists() else None
    rows: _Rows = {project: old.rows(project) for project in old.projects} if old else {}
    added = changed = 0
    for project, listed in _listed(settings, report).items():
        known = rows.setdefault(project, {})
        for path, digest in listed.items():
            added += path not in known
            if digest and known.get(path) not in (None, digest):
                changed += 1
                report(f"warning: the hash of {path} has changed from {known[path]} to {digest}")
            known[path] = digest or known.get(path)
    try:
        write_atomically(output, table_text(rows, datetime.date.today()).encode())
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from None
    report(f"{output}: {sum(map(len, rows.values()))} wheels, {added} new, {changed} with another hash")


def _listed(settings: Settings, report: Callable[[str], None]) -> _Rows:
    repositories = Repositories(settings)
    rows: _Rows = {}
    # The table's date is a claim about the index, so nothing comes from the cache.
    with tempfile.TemporaryDirectory() as scratch:
        cache = PageCache(scratch)
        reader = PageReader(Network(settings, cache), cache)

        def get_pages() -> GetPages:
            return functools.partial(reader.current, deadline=Deadline(settings.timeout * _PATIENCE))

        for repository in repositories.main(_PROJECTS, _backends(repositories, get_pages()), nightly=False):
            survey = repository.survey(get_pages())
            for failure in list(survey.failures.values())[:1]:
                problem = f"cannot read {repository.name} ({failure.reason})"
                if repository.index:
                    raise InstallError(problem, "check --index-url; the table is unchanged")
                report(
                    f"warning: {problem}; the rows of {' and '.join(repository.projects)} stay as they are"
                )
            base = f"{repository.index.root if repository.index else repositories.storage}/"
            for project, pages in survey.pages.items():
                for wheel in _stable_wheels(project, repository, pages):
                    path = wheel.url[len(base) :] if wheel.url.startswith(base) else wheel.url
                    if is_row_path(path) and not path.startswith(("nightly/", "test/", "variant/")):
                        rows.setdefault(project, {}).setdefault(path, wheel.sha256)
    return rows


def _stable_wheels(project: str, repository: Repository, pages: Sequence[Found]) -> Iterator[Wheel]:
    listing = MergedListing(
        [Rows(found.page.projects[project], repository.locate, Origin.INDEX) for found in pages]
    )
    for version in listing.versions:
        # Old torch_xla releases pin one libtpu-nightly each, and it has only development versions.
        if not version.is_prerelease or project == "libtpu-nightly":
            yield from listing.wheels(version)


def _backends(repositories: Repositories, get: GetPages) -> list[Backend]:
    """The folders to try on a mirror without root pages: all that it or the shipped table names."""
    homes: Mapping[str, object] = get(
        [f"{index.url}/" for index in repositories.indexes if not index.is_page]
    )
    folders = {folder for home in homes.values() if isinstance(home, Found) for folder in home.page.folders}
    folders.update(path.rpartition("/")[0] for path in Table().rows("torch"))
    return sorted({backend for backend in map(backend_named, folders) if backend})
