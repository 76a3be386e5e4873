"""The places that list wheels, and finding their pages however a server is laid out."""

from __future__ import annotations

import re
from functools import partial
from typing import Callable, Iterator, Mapping, Sequence
from urllib.parse import quote, urlsplit

import attrs

from agent_torch.index.bucket import LIBTPU, LIBTPU_PAGES, XLA_BUCKET, XLA_PROJECTS, listing_urls
from agent_torch.index.listing import Rows
from agent_torch.index.page_reader import NO_WHEEL, Found, GetPages
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS, Settings
from agent_torch.model.versions import Backend, backend_named
from agent_torch.model.wheel import Origin, wheel_at
from agent_torch.net.hosts import address
from agent_torch.net.outcomes import Failure, FailureKind

_ON_PYTORCH = re.compile(rf"https?://(?:{'|'.join(map(re.escape, PYTORCH_HOSTS))})/whl/")

# For how long the pages of the layouts that a server does not have are not asked for again.
LAYOUT_SECONDS = 600
_ABSENT = (FailureKind.ABSENT,)
_NOT_HERE = (FailureKind.ABSENT, FailureKind.EMPTY)
IN_STORAGE = (*XLA_PROJECTS, *LIBTPU)

# Project -> the pages that would list it.
Layout = Mapping[str, Sequence[str]]


@attrs.frozen
class Index:
    """One ``index_url``, without credentials.

    root: what stands for PyTorch's ``/whl``.
    channel: nightly or test, if ``url`` names one.
    folder: the back end's folder, if ``url`` names one.
    """

    url: str
    root: str
    channel: str | None = None
    folder: str | None = None

    @property
    def is_page(self) -> bool:
        return self.url.endswith((".html", ".htm")) or "?" in self.url

    def nightly(self) -> Index:
        if self.channel == "nightly":
            return self
        url = "/".join(filter(None, (self.root, "nightly", self.folder)))
        return Index(url, self.root, "nightly", self.folder)

    def within(self, folder: str | None) -> Index:
        """Narrow an index of all back ends to one folder."""
        if folder is None or self.folder or self.is_page:
            return self
        return Index(f"{self.url}/{folder}", self.root, self.channel, folder)

    def covers(self, folder: str | None) -> bool:
        """Whether this index would list the files of a back end's folder."""
        return self.folder in (None, folder)

    def rebased(self, url: str) -> str:
        """Make a link on one of this index's pages work from here."""
        if original := _ON_PYTORCH.match(url):
            return f"{self.root}/{url[original.end() :]}"
        # PyTorch's links are relative to the root of its server, which breaks a copy under a path.
        server = "/".join(self.root.split("/")[:3])
        is_a_copy = self.root.endswith("/whl") or self.root.startswith("file:")
        if not is_a_copy or url.startswith(f"{self.root}/"):
            return url
        return self.root + url[len(f"{server}/whl") :] if url.startswith(f"{server}/whl/") else url


def index_at(location: str) -> Index:
    url = quoted_address(location)
    root = url.partition("?")[0].rstrip("/")
    if root.endswith((".html", ".htm")):
        root = root.rpartition("/")[0]
    folder = channel = None
    if backend_named(_last_folder(root)):
        root, _, folder = root.rpartition("/")
    if _last_folder(root) == "nightly" or root.endswith("/whl/test"):
        root, _, channel = root.rpartition("/")
    return Index(url, root, channel, folder)


def quoted_address(location: str) -> str:
    """Make a configured URL or path fit to start the URLs in a requirements file."""
    return quote(address(location), "/%+:@=&,?[]", errors="surrogateescape")


def _last_folder(url: str) -> str:
    return urlsplit(url).path.rpartition("/")[2]


@attrs.frozen(eq=False)
class Repository:
    """A place that is asked for some projects.

    locate: makes one of its links a working URL, or drops it.
    strategy: finds its pages, for the kind of server that it is.
    """

    name: str = attrs.field(converter=hide_credentials)
    projects: Sequence[str]
    locate: Callable[[str], str | None]
    strategy: Callable[[_Search], Holdings]
    index: Index | None = None

    def survey(self, get: GetPages) -> Holdings:
        return self.strategy(_Search(self, get))

    def stands_in_for(self, other: Repository) -> bool:
        """Whether it can replace one that failed. An index of one back end could lose an accelerator."""
        if self.index is None or other.index is None:
            return True
        return self.index.covers(other.index.folder)


@attrs.frozen
class Holdings:
    """What a repository has. A project that is in neither ``pages`` nor ``failures`` is absent from it.

    missing: the URLs that were taken for missing, and for how many seconds that may be remembered.
    witness: a page which shows that the server works.
    lacks_torch: whether the server works but has no torch, which is a failure only where no other has it.
    is_legacy: whether the pages are those that PyTorch no longer updates.
    """

    repository: Repository
    pages: Mapping[str, Sequence[Found]] = attrs.field(factory=dict)
    failures: Mapping[str, Failure] = attrs.field(factory=dict)
    missing: Mapping[str, float] = attrs.field(factory=dict)
    witness: Found | None = None
    lacks_torch: bool = False
    is_legacy: bool = False

    @property
    def all_pages(self) -> list[Found]:
        return [found for pages in self.pages.values() for found in pages]

    def rows(self, project: str, origin: Origin | None = None) -> list[Rows]:
        return [found.rows(project, self.repository.locate, origin) for found in self.pages.get(project, ())]


def _search_index(index: Index, backends: Sequence[Backend], search: _Search) -> Holdings:
    """Try each layout in turn, for as long as the server says nothing but "not here"."""
    for layout in _index_layouts(index, list(map(str, backends)), search):
        if holdings := search.attempt(layout):
            if "torch" in search.projects and "torch" not in {*holdings.pages, *holdings.failures}:
                failures = {**holdings.failures, "torch": search.first_failure}
                return Holdings(holdings.repository, holdings.pages, failures, lacks_torch=True)
            urls = layout[search.projects[0]]
            is_legacy = any(url.endswith(("_stable.html", "_nightly.html")) for url in urls)
            return attrs.evolve(holdings, is_legacy=is_legacy)
    home = f"{index.url}/"
    has_home = home in search.pages or search.failures.get(home) == NO_WHEEL
    return attrs.evolve(search.give_up(), lacks_torch=has_home and search.first_failure.is_absent)


def _search_xla_bucket(storage: str, backends: Sequence[Backend], search: _Search) -> Holdings:
    listings = [] if storage.startswith("file:") else listing_urls(storage, backends)
    listed = search.attempt(dict.fromkeys(search.projects, listings), any_page=True)
    return listed or _search_flat_pages([f"{storage}/{XLA_BUCKET}/index.html"], search)


def _search_flat_pages(urls: Sequence[str], search: _Search, *, any_page: bool = False) -> Holdings:
    return search.attempt(dict.fromkeys(search.projects, urls), any_page=any_page) or search.give_up()


def _search_extra_index(index: Index, search: _Search) -> Holdings:
    """Read an index that may be a copy of PyPI. It counts only for projects of which it has other builds."""
    projects, pages = {f"{index.url}/{project}/": project for project in search.projects}, {}
    for found in search.get(list(projects)):
        # PyPI takes no version with a suffix.
        if "%2B" in "".join(found.rows(projects[found.url]).releases.values()):
            pages[projects[found.url]] = [found]
    return Holdings(search.repository, pages)


def _index_layouts(index: Index, folders: Sequence[str], search: _Search) -> Iterator[Layout]:
    projects = search.projects
    if index.is_page:
        yield dict.fromkeys(projects, (index.url,))
        return

    def project_pages(bases: Sequence[str], names: Sequence[str]) -> Layout:
        return {name: [f"{base}/{name}/" for base in bases] for name in names}

    # Any index has torch, so its page tells a project that is absent from a layout that is.
    with_torch = [*projects, "torch"]
    yield project_pages([index.url], projects)
    yield project_pages([index.url], with_torch)

    # Only the folders that have torch are asked for the rest, which spares a blocked index many requests.
    bases = [] if index.folder else [f"{index.url}/{folder}" for folder in folders]
    search.get([f"{base}/torch/" for base in bases])
    not_here = search.failed(_NOT_HERE)
    yield project_pages([base for base in bases if f"{base}/torch/" not in not_here], with_torch)

    # The index's own page may be flat, or a web server's list of the files and folders that it has.
    linked = [
        folder for home in search.get([f"{index.url}/"]) for folder in home.page.folders if folder in folders
    ]
    yield dict.fromkeys(with_torch, (f"{index.url}/", *(f"{index.url}/{folder}/" for folder in linked)))

    name = "torch_nightly.html" if index.channel == "nightly" else "torch_stable.html"
    yield dict.fromkeys(with_torch, (f"{index.url}/{name}",))


class _Search:
    """The pages that one server has been asked for, while its layout is being found."""

    def __init__(self, repository: Repository, get: GetPages) -> None:
        self.repository, self.projects, self._get = repository, repository.projects, get
        self._ruled_out: set[str] = set()
        self.pages: dict[str, Found] = {}
        self.failures: dict[str, Failure] = {}

    def get(self, urls: Sequence[str]) -> list[Found]:
        """Ask for pages, and return those that are there."""
        for url, outcome in self._get(urls).items():
            if isinstance(outcome, Found):
                self.pages[url] = outcome
            else:
                self.failures[url] = outcome
        return [self.pages[url] for url in urls if url in self.pages]

    def attempt(self, layout: Layout, *, any_page: bool = False) -> Holdings | None:
        """Read a layout's pages. None if the server lacks it. ``any_page``: an empty one counts too."""
        urls = [url for pages in layout.values() for url in pages]
        working = [found for found in self.get(urls) if any_page or found.page.projects]
        if not working and self._fault(urls, _NOT_HERE) is None:
            self._ruled_out.update(self.failed(_NOT_HERE))
            return None
        pages, failures = {}, {}
        for project in self.projects:
            own = (self.pages[url] for url in layout[project] if url in self.pages)
            listing = [found for found in own if project in found.page.projects]
            # An empty page does not matter, once another lists the project.
            harmless = _NOT_HERE if listing else _ABSENT
            # Half an answer would look like a back end that does not exist.
            if fault := self._fault(layout[project] if working else urls, harmless):
                failures[project] = fault
            elif listing:
                pages[project] = listing
        if not working:
            return Holdings(self.repository, pages, failures)
        # A mirror that gains a project or a back end shows it as soon as its other pages would.
        missing = dict.fromkeys(self.failed(_ABSENT), min(found.max_age for found in working))
        missing.update(dict.fromkeys(self._ruled_out - set(urls), LAYOUT_SECONDS))
        witness = min(working, key=lambda found: found.cached)
        return Holdings(self.repository, pages, failures, missing, witness)

    def failed(self, kinds: Sequence[FailureKind]) -> list[str]:
        return [url for url, failure in self.failures.items() if failure.kind in kinds]

    @property
    def first_failure(self) -> Failure:
        return next(iter(self.failures.values()), NO_WHEEL)

    def give_up(self) -> Holdings:
        return Holdings(self.repository, failures=dict.fromkeys(self.projects, self.first_failure))

    def _fault(self, urls: Sequence[str], harmless: Sequence[FailureKind]) -> Failure | None:
        failures = (self.failures[url] for url in urls if url in self.failures)
        return next((failure for failure in failures if failure.kind not in harmless), None)


class Repositories:
    def __init__(self, settings: Settings) -> None:
        self.indexes = list(dict.fromkeys(map(index_at, settings.index_url)))
        self.storage = quoted_address(settings.storage_url)
        self._find_links = settings.find_links
        self._extra = settings.extra_index_url

    def main(
        self, projects: Sequence[str], backends: Sequence[Backend], nightly: bool, folder: str | None = None
    ) -> list[Repository]:
        """List the indexes in their order, or one ``folder`` of each; then the buckets."""
        indexed = [project for project in projects if project not in IN_STORAGE]
        xla = [project for project in projects if project in XLA_PROJECTS]
        libtpu = [project for project in projects if project in LIBTPU]
        channels = (index.nightly() if nightly else index for index in self.indexes)
        of_bucket = partial(_search_xla_bucket, self.storage, backends)
        of_libtpu = partial(_search_flat_pages, [f"{self.storage}/{page}" for page in LIBTPU_PAGES])
        repositories = [
            Repository(index.url, indexed, index.rebased, partial(_search_index, index, backends), index)
            for index in dict.fromkeys(index.within(folder) for index in channels)
        ]
        repositories += [
            Repository(f"{self.storage}/{XLA_BUCKET}", xla, self._in_storage, of_bucket),
            Repository(f"libtpu's pages at {self.storage}", libtpu, self._in_storage, of_libtpu),
        ]
        return [repository for repository in repositories if repository.projects]

    def find_links(self, projects: Sequence[str]) -> list[Repository]:
        def locate(url: str) -> str:
            return self.indexes[0].rebased(url) if ".pytorch.org/" in url else self._in_storage(url)

        urls = dict.fromkeys(quoted_address(link) + "/" * link.endswith("/") for link in self._find_links)
        return [
            Repository(url, projects, locate, partial(_search_flat_pages, [url], any_page=True))
            for url in urls
        ]

    def extra(self, projects: Sequence[str]) -> list[Repository]:
        """List the agent's ``extra_index_url``, in which its pip would have found torch during an outage."""

        def locate(index: Index, link: str) -> str | None:
            wheel = wheel_at(index.rebased(link))
            return wheel.url if wheel and wheel.backend else None

        return [
            Repository(index.url, projects, partial(locate, index), partial(_search_extra_index, index))
            for index in dict.fromkeys(map(index_at, self._extra if projects else ()))
        ]

    def locate_row(self, project: str, path: str, indexes: Sequence[Index]) -> str | None:
        """Find the URL of a table row, on the first of ``indexes`` that would have it."""
        if "://" in path:
            return path
        if project in IN_STORAGE:
            return f"{self.storage}/{path}"
        folder = path.rpartition("/")[0]
        return next((f"{index.root}/{path}" for index in indexes if not folder or index.covers(folder)), None)

    def _in_storage(self, url: str) -> str:
        """Move a link into Google's buckets onto ``storage_url``."""
        is_googles = url.startswith(f"{DEFAULT_STORAGE_URL}/")
        return url.replace(DEFAULT_STORAGE_URL, self.storage, 1) if is_googles else url
