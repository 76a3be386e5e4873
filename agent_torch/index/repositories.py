"""The places that list wheels, and finding their pages however a server is laid out."""

from __future__ import annotations

import re
from functools import partial
from typing import Callable, Iterator, Mapping, Sequence
from urllib.parse import quote, urlsplit

import attrs

from agent_torch.index.bucket import LIBTPU, LIBTPU_PAGES, XLA_BUCKET, XLA_PROJECTS, listing_urls
from agent_torch.index.page_reader import NO_WHEEL, Found, GetPages, PageOutcome
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.settings import DEFAULT_STORAGE_URL, PYTORCH_HOSTS, Settings
from agent_torch.model.versions import Backend, backend_named
from agent_torch.model.wheel import wheel_at
from agent_torch.net.hosts import address
from agent_torch.net.outcomes import Failure, FailureKind

_ON_PYTORCH = re.compile(rf"https?://(?:{'|'.join(map(re.escape, PYTORCH_HOSTS))})/whl/")

# For how long the pages of the layouts that a server does not have are not asked for again.
LAYOUT_SECONDS = 600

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
        """The index of one back end's folder, if this is one of them all."""
        if folder is None or self.folder or self.is_page:
            return self
        return Index(f"{self.url}/{folder}", self.root, self.channel, folder)

    def covers(self, folder: str | None) -> bool:
        """Whether this index would list the files of a back end's folder."""
        return self.folder in (None, folder)

    def rebased(self, url: str) -> str:
        """A link on one of this index's pages, as it works from here."""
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
    """A configured URL or path, fit to start the URLs in a requirements file."""
    return quote(address(location), "/%+:@=&,?[]", errors="surrogateescape")


def rebased_on_storage(url: str, storage: str) -> str:
    below = url[len(DEFAULT_STORAGE_URL) :]
    return storage + below if url.startswith(f"{DEFAULT_STORAGE_URL}/") else url


def _last_folder(url: str) -> str:
    return urlsplit(url).path.rpartition("/")[2]


@attrs.frozen
class Holdings:
    """What one server has. A project that is in neither ``pages`` nor ``failures`` is absent from it.

    missing: the URLs that were taken for missing, and for how many seconds that may be remembered.
    witness: a page which shows that the server works.
    barren: whether the server works but has no torch, which is a failure only where no other has it.
    frozen: whether the pages are those that PyTorch no longer updates.
    """

    pages: Mapping[str, Sequence[Found]] = attrs.field(factory=dict)
    failures: Mapping[str, Failure] = attrs.field(factory=dict)
    missing: Mapping[str, float] = attrs.field(factory=dict)
    witness: Found | None = None
    barren: bool = False
    frozen: bool = False

    @property
    def all_pages(self) -> list[Found]:
        return [found for pages in self.pages.values() for found in pages]


def survey_index(
    index: Index, projects: Sequence[str], backends: Sequence[Backend], get: GetPages
) -> Holdings:
    """Try each layout in turn, for as long as the server says nothing but "not here"."""
    search = _Search(projects, get)
    for layout in _index_layouts(index, projects, [str(backend) for backend in backends], search):
        if holdings := search.attempt(layout):
            if "torch" in projects and "torch" not in {*holdings.pages, *holdings.failures}:
                failures = {**holdings.failures, "torch": search.first_failure}
                return Holdings(holdings.pages, failures, barren=True)
            frozen = any(url.endswith(("_stable.html", "_nightly.html")) for url in layout[projects[0]])
            return attrs.evolve(holdings, frozen=frozen)
    home = search.seen.get(f"{index.url}/")
    has_home = isinstance(home, Found) or home == NO_WHEEL
    return search.give_up(barren=has_home and search.first_failure.is_absent)


def survey_xla_bucket(
    storage: str, projects: Sequence[str], backends: Sequence[Backend], get: GetPages
) -> Holdings:
    search = _Search(projects, get)
    listings = [] if storage.startswith("file:") else listing_urls(storage, backends)
    return (
        search.attempt(dict.fromkeys(projects, listings), any_page=True)
        or search.attempt(dict.fromkeys(projects, (f"{storage}/{XLA_BUCKET}/index.html",)))
        or search.give_up()
    )


def survey_flat_pages(
    urls: Sequence[str], projects: Sequence[str], get: GetPages, *, any_page: bool = False
) -> Holdings:
    search = _Search(projects, get)
    return search.attempt(dict.fromkeys(projects, urls), any_page=any_page) or search.give_up()


def survey_extra_index(index: Index, projects: Sequence[str], get: GetPages) -> Holdings:
    """Read an index that may be a copy of PyPI. It counts only for projects of which it has other builds."""
    outcomes = get([f"{index.url}/{project}/" for project in projects])
    pages = {}
    for project, outcome in zip(projects, outcomes.values()):
        # PyPI takes no version with a suffix.
        if isinstance(outcome, Found) and "%2B" in "".join(outcome.page.projects.get(project, {}).values()):
            pages[project] = [outcome]
    return Holdings(pages)


def _index_layouts(
    index: Index, projects: Sequence[str], folders: Sequence[str], search: _Search
) -> Iterator[Layout]:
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
    probes = search.get([f"{base}/torch/" for base in bases])
    yield project_pages([base for base in bases if not _not_here(probes[f"{base}/torch/"])], with_torch)

    # The index's own page may be flat, or a web server's list of the files and folders that it has.
    home = search.get([f"{index.url}/"])[f"{index.url}/"]
    linked = [folder for folder in home.page.folders if folder in folders] if isinstance(home, Found) else []
    flat = [f"{index.url}/", *(f"{index.url}/{folder}/" for folder in linked)]
    yield dict.fromkeys(with_torch, flat)

    name = "torch_nightly.html" if index.channel == "nightly" else "torch_stable.html"
    yield dict.fromkeys(with_torch, (f"{index.url}/{name}",))


class _Search:
    """The pages that one server has been asked for, while its layout is being found."""

    def __init__(self, projects: Sequence[str], get: GetPages) -> None:
        self._projects = projects
        self._get = get
        self._ruled_out: set[str] = set()
        self.seen: dict[str, PageOutcome] = {}

    def get(self, urls: Sequence[str]) -> Mapping[str, PageOutcome]:
        self.seen.update(self._get(list(dict.fromkeys(urls))))
        return self.seen

    def attempt(self, layout: Layout, *, any_page: bool = False) -> Holdings | None:
        """Read a layout's pages. None if the server lacks it. ``any_page``: an empty one counts too."""
        urls = [url for pages in layout.values() for url in pages]
        outcomes = self.get(urls)
        asked = [outcomes[url] for url in urls]
        working = [found for found in _pages_among(asked) if any_page or found.page.projects]
        if not working and all(_not_here(outcome) for outcome in asked if isinstance(outcome, Failure)):
            self._ruled_out.update(url for url, outcome in outcomes.items() if _not_here(outcome))
            return None
        pages, failures = {}, {}
        for project in self._projects:
            own = [outcomes[url] for url in layout[project]]
            listing = [found for found in _pages_among(own) if project in found.page.projects]
            # Half an answer would look like a back end that does not exist.
            if failure := _first_fault(own if working else asked, is_listed=bool(listing)):
                failures[project] = failure
            elif listing:
                pages[project] = listing
        if not working:
            return Holdings(pages, failures)
        witness = min(working, key=lambda found: found.cached)
        return Holdings(pages, failures, self._missing(urls, working), witness)

    def _missing(self, urls: Sequence[str], working: Sequence[Found]) -> Mapping[str, float]:
        """Tell for how long each missing page may be remembered."""
        # A mirror that gains a project or a back end shows it as soon as its other pages would.
        brief = min(found.max_age for found in working)
        absent = [
            url for url, outcome in self.seen.items() if isinstance(outcome, Failure) and outcome.is_absent
        ]
        return {**dict.fromkeys(absent, brief), **dict.fromkeys(self._ruled_out - set(urls), LAYOUT_SECONDS)}

    @property
    def first_failure(self) -> Failure:
        return next((outcome for outcome in self.seen.values() if isinstance(outcome, Failure)), NO_WHEEL)

    def give_up(self, *, barren: bool = False) -> Holdings:
        return Holdings(failures=dict.fromkeys(self._projects, self.first_failure), barren=barren)


def _not_here(outcome: PageOutcome) -> bool:
    return isinstance(outcome, Failure) and outcome.kind in (FailureKind.ABSENT, FailureKind.EMPTY)


def _pages_among(outcomes: Sequence[PageOutcome]) -> list[Found]:
    return [outcome for outcome in outcomes if isinstance(outcome, Found)]


def _first_fault(outcomes: Sequence[PageOutcome], *, is_listed: bool) -> Failure | None:
    """Find a failure that matters. An empty page does not, once another lists the project."""
    harmless = (FailureKind.ABSENT, FailureKind.EMPTY) if is_listed else (FailureKind.ABSENT,)
    failures = (outcome for outcome in outcomes if isinstance(outcome, Failure))
    return next((failure for failure in failures if failure.kind not in harmless), None)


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
        """Whether it can replace one that failed. An index of one back end could lose an accelerator."""
        if self.index is None or other.index is None:
            return True
        return self.index.covers(other.index.folder)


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
        storage = self.storage
        locate = partial(rebased_on_storage, storage=storage)
        of_bucket = partial(survey_xla_bucket, storage, xla, backends)
        of_libtpu = partial(survey_flat_pages, [f"{storage}/{page}" for page in LIBTPU_PAGES], libtpu)
        repositories = [
            *(_index_repository(index, indexed, backends) for index in indexes),
            Repository(f"{storage}/{XLA_BUCKET}", xla, of_bucket, locate),
            Repository(f"libtpu's pages at {storage}", libtpu, of_libtpu, locate),
        ]
        return [repository for repository in repositories if repository.projects]

    def find_links(self, projects: Sequence[str]) -> list[Repository]:
        def locate(url: str) -> str:
            on_pytorch = ".pytorch.org/" in url
            return self.indexes[0].rebased(url) if on_pytorch else rebased_on_storage(url, self.storage)

        urls = dict.fromkeys(quoted_address(link) + "/" * link.endswith("/") for link in self._find_links)
        return [
            Repository(url, projects, partial(survey_flat_pages, [url], projects, any_page=True), locate)
            for url in urls
        ]

    def extra(self, projects: Sequence[str]) -> list[Repository]:
        """The agent's ``extra_index_url``, in which its pip would have found torch during an outage."""

        def repository(index: Index) -> Repository:
            def locate(link: str) -> str | None:
                wheel = wheel_at(index.rebased(link))
                return wheel.url if wheel and wheel.backend else None

            return Repository(index.url, projects, partial(survey_extra_index, index, projects), locate)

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
    survey = partial(survey_index, index, projects, backends)
    return Repository(index.url, projects, survey, index.rebased, index)
