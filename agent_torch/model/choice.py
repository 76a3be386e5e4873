"""What a list asks of the stack, the builds that were considered, and the packages that were chosen."""

from __future__ import annotations

import enum
from typing import Mapping, NamedTuple, Sequence

import attrs
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.model.findings import Finding, StrEnum
from agent_torch.model.labels import Label
from agent_torch.model.line import Line
from agent_torch.model.requires import Dependency
from agent_torch.model.versions import Backend, overlap, public_version
from agent_torch.model.wheel import Installed, Wheel


@attrs.frozen(kw_only=True)
class Requirement:
    """All that the lines say of one project.

    asked: those lines and their places, for messages.
    pin: the exact version, with its suffix. Without one, ``range`` applies.
    backend: what the suffix or the URL says it was built for.
    own: whether the line names a source of the user's; ``wheel`` is that source if it is a wheel.
    on_own_index: whether that source is an index, on which the installer finds it.
    required: whether a line or a package asks for it. A constraint does not.
    inexact: whether ``pin`` is our reading of a version that no index has.
    owner: the package that needs it, where no line does.
    """

    name: str
    asked: str = ""
    pin: Version | None = None
    range: SpecifierSet = attrs.field(factory=SpecifierSet)
    backend: Backend | None = None
    own: bool = False
    wheel: Wheel | None = None
    on_own_index: bool = False
    required: bool = True
    inexact: bool = False
    owner: str | None = None

    @property
    def version(self) -> Version | None:
        """The pin without its suffix."""
        return public_version(self.pin) if self.pin else None

    @property
    def suffix(self) -> str | None:
        """What follows the ``+`` in the pin."""
        return self.pin.local if self.pin else None

    @property
    def specifier(self) -> SpecifierSet:
        return SpecifierSet(f"=={self.version}") if self.pin else self.range

    def allows(self, version: Version) -> bool:
        """Whether a version without a suffix satisfies the lines, be it a pre-release or not."""
        return version == self.version if self.pin else self.range.contains(version, prereleases=True)

    def relaxed(self) -> Requirement:
        """The requirement for any version, from any source."""
        return attrs.evolve(self, pin=None, range=SpecifierSet(), own=False, wheel=None, on_own_index=False)


@attrs.frozen(kw_only=True)
class Request:
    """What a record asks for, read from those of its lines that apply on one worker. It is plain data.

    requirements: by name. torch is always there.
    projects: every project that the file installs.
    dependencies: what the file's packages need, once they are installed and can tell.
    recorded: the back end that the file was recorded with, if it tells.
    nightly: whether the file asks for pre-releases from the nightly channel.
    hash_locked: whether the installer will demand a hash for every package.
    lines: all that apply on the worker.
    prebuilt: the lines outside the stack whose suffix or wheel names the torch that it was built for.
    is_declared: whether it comes from a project or its lock, which overrule a task's own list.
    """

    requirements: Mapping[str, Requirement]
    projects: frozenset[str] = frozenset()
    dependencies: Sequence[Dependency] = ()
    recorded: Backend | None = None
    nightly: bool = False
    hash_locked: bool = False
    lines: Sequence[Line] = attrs.field(default=(), repr=False)
    prebuilt: Mapping[Line, Label] = attrs.field(factory=dict, repr=False)
    is_declared: bool = False

    @property
    def torch(self) -> Requirement:
        return self.requirements["torch"]

    def required(self, name: str) -> Requirement | None:
        """The requirement for a project, unless only constraints name it."""
        requirement = self.requirements.get(name)
        return requirement if requirement and requirement.required else None

    def dependencies_on(self, name: str) -> list[Dependency]:
        return [dependency for dependency in self.dependencies if dependency.name == name]

    def obstacle_to(self, name: str, versions: SpecifierSet) -> str | None:
        """Name the line or the dependency that rules out all of these versions of a project."""
        for line in self.lines:
            if line.name == name and line.conflicts_with(versions):
                return f"the list has {line.requirement}"
        for dependency in self.dependencies_on(name):
            if not overlap(dependency.versions, versions):
                return str(dependency)
        return None

    def replacing(self, *requirements: Requirement) -> Request:
        by_name = {requirement.name: requirement for requirement in requirements}
        return attrs.evolve(self, requirements={**self.requirements, **by_name})


class Source(StrEnum):
    """Where a package comes from."""

    WHEEL = "wheel"  # A URL.
    PYPI = "pypi"  # An exact pin.
    PAGE = "page"  # The installer finds it on a find-links page.
    OWN = "own"  # The user's line stays.
    INSTALLED = "installed"
    BUILD = "build"  # It is built from source, after torch.

    @property
    def is_published(self) -> bool:
        """Whether we chose the file, so that the facts describe it."""
        return self in (Source.WHEEL, Source.PYPI)

    @property
    def is_given(self) -> bool:
        """Whether the user or the environment supplies it."""
        return self in (Source.OWN, Source.INSTALLED)


class Cause(StrEnum):
    """Why a build lost."""

    ACCELERATOR = "accelerator"
    PLATFORM = "platform"
    PYTHON = "python"
    GLIBC = "glibc"
    MACOS = "macos"
    DRIVER = "driver"
    KERNELS = "kernels"
    UNKNOWN = "unknown"
    COMPANION = "companion"
    XLA = "xla"
    SETTING = "setting"
    MISSING = "missing"
    PREFERENCE = "preference"


class Penalty(enum.IntEnum):
    """What a build that runs costs another package, from the least to the most."""

    NONE = 0
    SOURCE_BUILD = 1
    IDLE = 2  # It cannot use the accelerator, or is left out.


class Unfit(Exception):
    """A rule rules a build out. ``reason`` is a clause for people."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause
        self.reason = reason


@attrs.frozen(kw_only=True)
class Fit:
    """How well a build suits the hardware. The default is a build that is known to run.

    assumption: what was taken for granted because the facts are silent.
    doubtful: whether the build would not run if the nearest known facts held for it.
    limited: whether it runs only by CUDA's minor-version compatibility.
    compiles: whether the driver has to compile its kernels from PTX.
    guessed: whether its kernels are among the assumptions, so that reading the wheel would tell more.
    predates: why its toolkit may reject the GPU, though its kernels load.
    """

    assumption: str | None = None
    doubtful: bool = False
    limited: bool = False
    compiles: bool = False
    guessed: bool = False
    predates: str | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether the GPU is newer than the build."""
        return self.compiles or bool(self.predates)


@attrs.frozen(kw_only=True)
class Build:
    """A torch that could be the one.

    version: without a suffix.
    backend: None for a build of the user's or the operator's own that does not tell it.
    flavour: what follows the back end in a special folder's name, such as ``cxx11.abi``.
    foreign: whether it is a vendor's or the user's own make, which published wheels do not link against.
    """

    version: Version
    backend: Backend | None
    source: Source = Source.WHEEL
    flavour: str = ""
    foreign: bool = False
    wheel: Wheel | None = attrs.field(default=None, eq=False)
    fit: Fit = attrs.field(factory=Fit, eq=False)

    @property
    def kind(self) -> str | None:
        """The kind of its back end: cpu, cuda, rocm or xpu."""
        return self.backend.kind if self.backend else None

    @property
    def toolkit(self) -> tuple[int, ...]:
        return self.backend.toolkit if self.backend else ()

    @property
    def cuda_major(self) -> int | None:
        return self.toolkit[0] if self.kind == "cuda" else None

    @property
    def name(self) -> str:
        if self.source is Source.PYPI:
            return f"PyPI's {self.backend or 'own'} build"
        kind = ".".join(filter(None, [str(self.backend or "self-built"), self.flavour]))
        return f"installed {kind}" if self.source is Source.INSTALLED else kind


class Rejection(NamedTuple):
    """A build that lost; without a ``build``, all those of the release."""

    version: Version
    build: Build | None
    cause: Cause
    reason: str

    @classmethod
    def of(cls, build: Build, unfit: Unfit) -> Rejection:
        return cls(build.version, build, unfit.cause, unfit.reason)

    @property
    def would_run(self) -> bool:
        """Whether it suits the worker, and only a missing wheel or another package stands in its way."""
        return self.cause in (Cause.MISSING, Cause.COMPANION, Cause.XLA)

    @property
    def name(self) -> str:
        return f"torch {self.version} {self.build.name}" if self.build else f"torch {self.version}"


@attrs.frozen(kw_only=True)
class Candidate:
    """One package of the joint choice.

    version: None where an own line does not tell it, or only torch's metadata would.
    kept: the distribution, for one that is installed already.
    added: whether the requirements did not list it, so that it is there for this worker alone.
    optional: whether nothing asked for it, so that the task may run without it.
    extras: those that torch asks of it.
    broken_extras: extras that would not resolve, or would bring what this worker must not have.
    """

    name: str
    version: Version | None
    source: Source
    wheel: Wheel | None = None
    page: str | None = None
    kept: Installed | None = None
    added: bool = False
    optional: bool = False
    extras: tuple[str, ...] = ()
    broken_extras: frozenset[str] = frozenset()

    @classmethod
    def of(cls, wheel: Wheel) -> Candidate:
        return cls(name=wheel.name, version=wheel.version, source=Source.WHEEL, wheel=wheel)

    @classmethod
    def installed(cls, package: Installed) -> Candidate:
        return cls(name=package.name, version=package.version, source=Source.INSTALLED, kept=package)

    @classmethod
    def own(cls, requirement: Requirement) -> Candidate:
        return cls(name=requirement.name, version=requirement.pin, source=Source.OWN, wheel=requirement.wheel)

    @property
    def download(self) -> Wheel | None:
        """The wheel, if we have chosen it. The user's own is not ours to rename or to check."""
        return self.wheel if self.source is Source.WHEEL else None

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


class Cap(NamedTuple):
    """A limit on another project that an old release needs and does not declare, such as ``numpy<2``.

    It is our advice, so it gives way to a line or a ``Dependency`` that contradicts it.
    """

    name: str
    range: SpecifierSet
    reason: str


@attrs.frozen(kw_only=True)
class Choice:
    """One torch, one back end, and all that goes with them.

    candidates: torch first.
    spares: what an installer demands for them, and the worker does not need. Some may have no wheel.
    build: None where the user's own torch does not tell its version.
    xla_device: tpu, cuda or cpu, if an XLA runtime is among the candidates.
    recorded: the back end that the requirements were recorded with; PyPI's own if they do not tell.
    as_pinned: whether torch was pinned, and that very version was chosen.
    penalty: the worst that it costs a package, which an older release might not. ``lacking`` names those.
    displaced: the listed projects outside the stack whose lines give way to another flavour, or to none.
    has_moved: whether torch is another release than the lines allow, so that other pins may have to follow.
    """

    candidates: tuple[Candidate, ...]
    spares: tuple[Candidate, ...] = ()
    build: Build | None = None
    xla_device: str | None = None
    recorded: Backend | None = None
    as_pinned: bool = False
    penalty: Penalty = Penalty.NONE
    caps: tuple[Cap, ...] = ()
    has_moved: bool = False
    lacking: tuple[str, ...] = ()
    displaced: frozenset[str] = frozenset()
    rejected: tuple[Rejection, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def torch(self) -> Candidate:
        return self.candidates[0]

    @property
    def backend(self) -> Backend | None:
        return self.build.backend if self.build else None

    @property
    def published_build(self) -> Build | None:
        """The build, if we have chosen its file, so that the facts describe it."""
        return self.build if self.torch.source.is_published else None

    @property
    def fit(self) -> Fit:
        return self.build.fit if self.build else Fit()

    @property
    def is_nightly(self) -> bool:
        return self.build is not None and self.build.version.is_devrelease

    def candidate(self, *names: str) -> Candidate | None:
        """The first candidate that has one of the names."""
        return next((candidate for candidate in self.candidates if candidate.name in names), None)

    def with_findings(self, *findings: Finding) -> Choice:
        return attrs.evolve(self, findings=(*findings, *self.findings))
