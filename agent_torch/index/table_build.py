"""Reading an index into the static table, and its newer wheels into the table's facts."""

from __future__ import annotations

import datetime
import functools
import tempfile
from pathlib import Path
from typing import Callable, Dict, Iterable, Iterator, Optional, Sequence, Tuple

import attrs
from packaging.version import Version

from agent_torch.facts.devices import comes_with_sdk, sdk_packages
from agent_torch.facts.stack import CHOSEN, COMPANIONS, PUBLISHERS, ROCM, library_kind
from agent_torch.index.catalog import Catalog
from agent_torch.index.listing import MergedListing, all_wheels
from agent_torch.index.page_reader import Found, PageReader
from agent_torch.index.repositories import Repositories
from agent_torch.index.table import Table, is_row_path, table_text
from agent_torch.index.table_facts import TableFacts, build_key, facts_path, load_facts
from agent_torch.model.choice import Build
from agent_torch.model.contents import Contents
from agent_torch.model.errors import InputError, InstallError
from agent_torch.model.files import write_atomically
from agent_torch.model.requires import read_dependencies
from agent_torch.model.settings import DEFAULT_INDEX_URL, Settings
from agent_torch.model.versions import NEWEST, Backend, backend_named, public_version
from agent_torch.model.wheel import Wheel
from agent_torch.net.outcomes import Deadline

_PROJECTS = ("torch", *PUBLISHERS)
# Nobody's task waits for this, so a slow server gets more time than in a lookup.
_PATIENCE = 6

_Rows = Dict[str, Dict[str, Optional[str]]]
# A row's path, and its wheel.
_Listed = Tuple[str, Wheel]
_Report = Callable[[str], None]
_DayOf = Callable[[Version], Optional[datetime.date]]


def build_table(settings: Settings, output: Path, report: _Report, day_of: _DayOf) -> None:
    """Merge what the indexes and buckets list into ``output``, and what their wheels tell into its facts.

    ``day_of`` tells when a torch came out. A failure leaves both as they were.
    """
    old, facts = Table(output) if output.exists() else None, load_facts(output)
    rows: _Rows = {project: old.rows(project) for project in old.projects} if old else {}
    # The table's date is a claim about the index, so nothing comes from the cache.
    with tempfile.TemporaryDirectory() as scratch:
        settings = attrs.evolve(settings, cache_dir=scratch, timeout=settings.timeout * _PATIENCE, table=None)
        catalog = Catalog(settings)
        repositories = Repositories(settings)
        listed = list(_listed(repositories, catalog.pages, settings.timeout, report))
        listed += _sdk_files(catalog, [wheel for _, wheel in listed], repositories.indexes[0].root)
        wheels = [wheel for _, wheel in listed]
        read = _read_new_builds(catalog, wheels, facts, report)
    added, changed = _merge(rows, listed, report)
    # A mirror may lack builds, so it vouches for no release.
    is_whole = DEFAULT_INDEX_URL in settings.index_url
    torches = [wheel.version for wheel in wheels if wheel.name == "torch"] if is_whole else []
    vouched = facts.complete_through if old else Version("0")
    facts = facts._replace(
        complete_through=public_version(max([vouched, *torches])), builds={**facts.builds, **read}
    )
    facts = _with_days(facts, wheels, day_of, report)
    if torches and public_version(max(torches)) <= max(facts.released):
        facts = facts._replace(dated_on=datetime.date.today())
    try:
        write_atomically(facts_path(output), facts.to_text().encode())
        write_atomically(output, table_text(rows, datetime.date.today()).encode())
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror or error}") from None
    report(f"{output}: {sum(map(len, rows.values()))} wheels, {added} new, {changed} with another hash")
    report(f"{facts_path(output)}: {len(facts.builds)} builds read from their wheels, {len(read)} new")


def _with_days(facts: TableFacts, wheels: Sequence[Wheel], day_of: _DayOf, report: _Report) -> TableFacts:
    """Add the days of the releases of torch that are newer than the facts."""
    released, newest = dict(facts.released), max(facts.released)
    torches = {public_version(wheel.version) for wheel in wheels if wheel.name == "torch"}
    for torch in sorted(torch for torch in torches if torch > newest):
        if day := day_of(torch):
            released[torch] = day
        else:
            report(f"note: the day of torch {torch} stays unknown, as the package index does not tell it")
    return facts._replace(released=released)


def _merge(rows: _Rows, listed: Sequence[_Listed], report: _Report) -> tuple[int, int]:
    """Add the rows, and count the new ones and those with another hash. Of two sources, the first counts."""
    added = changed = 0
    for path, wheel in dict(reversed(listed)).items():
        known = rows.setdefault(wheel.name, {})
        added += path not in known
        old = known.get(path)
        known[path] = wheel.sha256 or old
        if old and old != known[path]:
            changed += 1
            report(f"warning: the hash of {path} has changed from {old} to {wheel.sha256}")
    return added, changed


def _read_new_builds(
    catalog: Catalog, wheels: Sequence[Wheel], facts: TableFacts, report: _Report
) -> dict[str, Contents]:
    """Read one wheel of each build that neither the shipped facts nor the table's own describe."""
    read, described_through = {}, catalog.facts.complete_through
    new = {build_key(wheel): wheel for wheel in wheels if _is_new(wheel, described_through)}
    for key, wheel in new.items():
        if key in facts.builds:
            continue
        requires = catalog.requires(wheel)
        kind = wheel.backend.kind if wheel.backend else None
        has_kernels = wheel.name == "torch" and kind in ("cuda", "rocm")
        contents = catalog.contents(wheel) if has_kernels or requires is None else Contents(requires=requires)
        if contents.trouble:
            report(f"warning: cannot read {wheel.filename} ({contents.trouble}); its facts stay unknown")
        else:
            read[key] = contents
    return read


def _is_new(wheel: Wheel, described_through: Version) -> bool:
    if wheel.name == "torch":
        return public_version(wheel.version) > described_through
    pairs = CHOSEN[wheel.name].pairs if wheel.name in COMPANIONS else {}
    newest = max((Version(name.replace("*", "99")) for name in pairs), default=NEWEST)
    return wheel.is_sdist or public_version(wheel.version) > newest


def _sdk_files(catalog: Catalog, wheels: Sequence[Wheel], root: str) -> Iterator[_Listed]:
    """List ROCm's packages, which only the folder of each back end lists."""
    torches = {wheel.backend: wheel.version for wheel in wheels if wheel.name == "torch"}
    for backend in filter(comes_with_sdk, filter(None, torches)):
        build = Build(version=torches[backend], backend=backend)
        metas = all_wheels(catalog.in_folder(build, [ROCM])[ROCM])
        requires = [line for meta in metas for line in catalog.requires(meta) or ()]
        needed = [*sdk_packages(), *(dependency.name for dependency in read_dependencies(requires))]
        names = [name for name in dict.fromkeys(needed) if library_kind(name) == "rocm"]
        listings = catalog.in_folder(build, names)
        parts = [wheel for name in names for wheel in all_wheels(listings[name])]
        yield from _rows([*metas, *parts], f"{root}/")


def _rows(wheels: Iterable[Wheel], base: str) -> Iterator[_Listed]:
    for wheel in wheels:
        path = wheel.url[len(base) :] if wheel.url.startswith(base) else wheel.url
        if is_row_path(path) and not path.startswith(("nightly/", "test/", "variant/")):
            yield path, wheel


def _listed(
    repositories: Repositories, reader: PageReader, timeout: float, report: _Report
) -> Iterator[_Listed]:
    for repository in repositories.main(_PROJECTS, _backends(repositories, reader), nightly=False):
        holdings = repository.survey(functools.partial(reader.current, deadline=Deadline(timeout)))
        if failure := next(iter(holdings.failures.values()), None):
            problem = f"cannot read {repository.name} ({failure.reason})"
            if repository.index:
                raise InstallError(problem, "check --index-url; the table is unchanged")
            report(f"warning: {problem}; the rows of {' and '.join(repository.projects)} stay as they are")
        base = f"{repository.index.root if repository.index else repositories.storage}/"
        for project in holdings.pages:
            wheels = all_wheels(MergedListing(holdings.rows(project)))
            # Old torch_xla releases pin one libtpu-nightly each, and it has only development versions.
            if not project.endswith("-nightly"):
                wheels = [wheel for wheel in wheels if not wheel.version.is_prerelease]
            yield from _rows(wheels, base)


def _backends(repositories: Repositories, reader: PageReader) -> list[Backend]:
    """List the folders to try on a mirror without root pages: all that it or the shipped table names."""
    homes = reader.current([f"{index.url}/" for index in repositories.indexes if not index.is_page])
    folders = {folder for home in homes.values() if isinstance(home, Found) for folder in home.page.folders}
    folders.update(path.rpartition("/")[0] for path in Table().rows("torch"))
    return sorted({backend for backend in map(backend_named, folders) if backend})
