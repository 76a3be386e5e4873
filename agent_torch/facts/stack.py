"""The projects that go with torch: one file each in ``data/projects``, and the vendors' runtime libraries."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.facts import DATA, read_facts
from agent_torch.model.findings import StrEnum
from agent_torch.model.versions import Backend, dotted, numbers, overlap, series

_NO_RELEASE = "<0"


class Publisher(StrEnum):
    """Who lists a package's builds."""

    INDEX = "index"
    XLA_BUCKET = "xla-bucket"
    LIBTPU_PAGES = "libtpu-pages"


class ProjectFacts(NamedTuple):
    """A file of ``data/projects``. The fields are its keys, but for ``name``, which is the file's.

    It must also have ``about`` and ``sources``, for readers. ``kind`` names the module of ``projects`` that
    has its rules.

    For any project:

    names, pattern: the distributions that it covers (by default the file's name), and a regular expression
        for other lines.
    order: its place among the packages.
    chosen: false if we only rewrite its lines or warn.
    need_torch: those of its names that bring torch in.
    also_read: other lines that bear on its choice.
    brings: the packages that it needs.
    calls, needs_on_system: a companion that a range of its releases uses without declaring it; what that
        companion needs of the system in turn.
    declares_torch: false if its wheels do not say which torch they need.
    hosts: the ``Publisher`` of each name; by default the index, and ``{}`` for an extension.
    repository: the name of its source repository, where that is not its own.
    systems, on_other_systems: the systems that it has wheels for; the versions that install elsewhere too.
    flavours: names that write one folder, so that only one may be installed.
    added_on, switch: the hardware that gets it without asking, and the setting for that.
    libraries: the files that its import loads, for the doctor.
    vendor_packages, vendor_torches: listed packages that show a pin of it, or of torch, to mean a vendor's
        own build, which stays.
    clashes: packages that cannot share a TPU with it, each with its replacement.
    on_the_index: packages that we do not choose, but that the index builds for each back end.

    For a companion:

    pairs: the torch that each release or series takes.
    required: whether a torch that it has no build for is ruled out. PyPI's build counts beside a torch with
        PyPI's back end, and for a project that is not required, beside any.
    device_free, one_build: whether it has no GPU code; the releases with one build for all back ends.
    same_toolkit: the releases that need torch's exact CUDA.
    cuda_on_pypi: by platform, the major CUDA that PyPI's wheels of some releases link.
    replaced_by: another name for the same files, which satisfies packages that ask for this one.
    loose_numbering: whether an unknown release cannot be paired by its number.
    ranges_from_pypi: whether a range is left to PyPI, since the index lacks later releases.

    For an extension:

    home, page, page_for: the publisher's address, the template of its page for one build, and the torches
        that have a page.
    runs_on, oldest_gpu: its kinds of back end, and the lowest compute capability for each range of releases.
    pure: the versions without compiled code.
    unusable: wheels that would not load, by cxx11_abi and the ranges versions, torch, glibc and capability.
    without_wheel: build, pypi or drop.

    For a framework:

    variants: the distribution that serves each back end; see ``projects.framework.Variant``.
    holds: the torch that each range of its releases pins.
    limits: the ranges of torch and cuda that some versions need without declaring it, and the reason.
    follows, numbered_like: lines that go when its own line changes; lines whose pins also limit it.
    """

    name: str
    kind: str
    names: Sequence[str]
    need_torch: Sequence[str]
    hosts: Mapping[str, Publisher]
    order: int = 50
    chosen: bool = True
    required: bool = False
    declares_torch: bool = True
    also_read: Sequence[str] = ()
    flavours: Sequence[str] = ()
    added_on: Sequence[str] = ()
    switch: str = ""
    pattern: str = ""
    libraries: Sequence[str] = ()
    pairs: Mapping[str, str] = {}
    device_free: bool = False
    one_build: str = _NO_RELEASE
    same_toolkit: Sequence[str] = ()
    loose_numbering: bool = False
    ranges_from_pypi: bool = False
    cuda_on_pypi: Mapping[str, Mapping[str, int]] = {}
    systems: Sequence[str] = ("linux", "windows", "macos")
    on_other_systems: Sequence[str] = ()
    brings: Sequence[str] = ()
    calls: Mapping[str, str] = {}
    needs_on_system: str = ""
    replaced_by: str = ""
    repository: str = ""
    vendor_packages: Sequence[str] = ()
    clashes: Mapping[str, str] = {}
    vendor_torches: Sequence[Mapping[str, str]] = ()
    on_the_index: Sequence[str] = ()
    # Extensions.
    home: str = ""
    page: str = ""
    page_for: str = ""
    runs_on: Sequence[str] = ("cpu", "cuda", "rocm", "xpu")
    oldest_gpu: Mapping[str, str] = {}
    pure: str = _NO_RELEASE
    unusable: Sequence[Mapping[str, Any]] = ()
    without_wheel: str = "build"
    # Frameworks.
    variants: Sequence[Mapping[str, Any]] = ()
    holds: Mapping[str, str] = {}
    limits: Sequence[Mapping[str, str]] = ()
    follows: str = ""
    numbered_like: Sequence[str] = ()

    def covers(self, name: str, source: str = "") -> bool:
        """Whether it names a package, or its pattern matches the name followed by a space and the source."""
        if name in self.names:
            return True
        return bool(self.pattern and re.search(self.pattern, f"{name} {source}", re.IGNORECASE))

    def exists_for(self, system: str, versions: SpecifierSet) -> bool:
        """Whether some of these versions can be installed on an operating system."""
        if system in self.systems:
            return True
        return any(overlap(versions, SpecifierSet(portable)) for portable in self.on_other_systems)

    def page_of(self, torch: Version, backend: Backend) -> str | None:
        """Give the address of the publisher's page for a build of torch, if it may have one."""
        if not self.page or backend.kind == "rocm":
            return None
        name = str(backend) if backend.kind == "cuda" else "cpu"
        parts = {"release": torch, "series": dotted(series(torch)), "backend": name}
        path = self.page.format(**parts, gpu_folder="" if name == "cpu" else f"{name}/")
        return self.home + path.replace("+", "%2B")

    def held_torches(self, versions: SpecifierSet) -> dict[SpecifierSet, SpecifierSet]:
        """Map the known releases among these versions to the torch that they pin."""
        rows = ((SpecifierSet(releases), SpecifierSet(torch)) for releases, torch in self.holds.items())
        return {releases: torch for releases, torch in rows if overlap(versions, releases)}


def _read(path: Path) -> ProjectFacts:
    row = json.loads(path.read_bytes())
    del row["about"], row["sources"]
    names = row.setdefault("names", [path.stem])
    chosen = names if row.get("chosen", True) else []
    row.setdefault("need_torch", chosen)
    hosts = row.pop("hosts", dict.fromkeys(chosen, Publisher.INDEX))
    return ProjectFacts(name=path.stem, hosts={name: Publisher(hosts[name]) for name in hosts}, **row)


PROJECTS = sorted(map(_read, (DATA / "projects").glob("*.json")), key=lambda row: (row.order, row.name))
# The projects whose builds we choose, by each of their names.
CHOSEN = {name: row for row in PROJECTS if row.chosen for name in row.names}
PUBLISHERS = {name: host for row in PROJECTS for name, host in row.hosts.items()}
NEEDING_TORCH = ("torch", *(name for row in PROJECTS for name in row.need_torch))
COMPANIONS = tuple(row.name for row in PROJECTS if row.kind == "companion")
# torch, and the companions that load only beside the build that they were made for.
FAMILY = ("torch", *(name for name in COMPANIONS if CHOSEN[name].required))
EXTENSIONS = tuple(row.name for row in PROJECTS if row.kind == "extension")
TRITONS = CHOSEN["triton"].names
XLA = CHOSEN["torch-xla"]
ROCM = "rocm"

_CHOSEN_NAMES = {"torch", *CHOSEN}
_LIBRARIES = {kind: re.compile(names) for kind, names in read_facts("libraries")["libraries"].items()}


def library_kind(name: str) -> str | None:
    """Name the kind of back end (cuda, rocm or xpu) whose torch builds depend on this package, if any."""
    return next((kind for kind, names in _LIBRARIES.items() if names.fullmatch(name)), None)


def is_torchs_library(name: str) -> bool:
    """Whether a GPU build of torch may bring this package along."""
    return name in TRITONS or library_kind(name) is not None


def toolkit_with(library: str, version: Version) -> tuple[int, ...] | None:
    """Find the CUDA toolkit that a release of a library belongs to, if its version tells."""
    facts = read_facts("libraries")
    if re.fullmatch(facts["like_the_toolkit"], library):
        return series(version)
    for names, toolkits in facts["toolkits"].items():
        if re.fullmatch(names, library) and (toolkit := toolkits.get(dotted(series(version)))):
            return numbers(toolkit)
    return None


def comes_only_with_xpu(name: str) -> bool:
    return name in read_facts("libraries")["only_with_xpu"]


def library_users(*, locked: bool) -> Mapping[str, str]:
    """Map the other packages that need torch's libraries to those libraries. Both are patterns."""
    facts = read_facts("libraries")
    return {**facts["users"], **(facts["users_in_locks"] if locked else {})}


def in_stack(name: str) -> bool:
    """Whether the package is torch, one that is chosen with it, or one of its runtime libraries."""
    return name in _CHOSEN_NAMES or library_kind(name) is not None


def published_by(publisher: Publisher) -> tuple[str, ...]:
    return tuple(name for name in PUBLISHERS if PUBLISHERS[name] is publisher)


def other_xla_user(names: Iterable[str]) -> str | None:
    """Find the first of the packages that has its own claim on libtpu and ``PJRT_DEVICE``."""
    users = re.compile(read_facts("libraries")["xla_users"])
    return next(filter(users.fullmatch, names), None)
