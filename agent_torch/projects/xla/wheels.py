"""The files of an XLA runtime: the torch_xla that links against a torch build, its libtpu, and torch-tpu."""

from __future__ import annotations

from typing import Iterable, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from agent_torch.compat.tags import best_fitting, best_or_none, fitting, require_system
from agent_torch.facts.releases import first_xla_for, has_cxx11_abi, torch_tpu, xla_release, xla_releases
from agent_torch.facts.stack import XLA
from agent_torch.model.choice import Build, Candidate, Cause, Requirement, Source, Unfit
from agent_torch.model.findings import Code, enumerated, spelled
from agent_torch.model.versions import dotted, numbers, public_version, release_of, series
from agent_torch.model.wheel import Wheel
from agent_torch.projects.protocol import Part
from agent_torch.projects.query import Query
from agent_torch.projects.xla.variables import CUDA_PLUGIN

# Marks the bucket's builds with the C++11 ABI, of releases that PyPI has with the old one.
NEW_ABI_SUFFIX = "cxx11"
SUCCESSOR = "torch-tpu"
_TPU_FOLDER = "tpuvm"


def self_built(query: Query, torch: Version, requirement: Requirement) -> Wheel | None:
    """Find the newest wheel in ``find_links`` that links against this torch."""
    local = query.finder.local(requirement.name)
    for version in _linking(torch, requirement, local.versions):
        if wheel := best_or_none(local.wheels(version), query.worker):
            return wheel
    return None


def _linking(torch: Version, requirement: Requirement, versions: Iterable[Version]) -> list[Version]:
    return [version for version in filter(requirement.allows, versions) if series(version) == series(torch)]


def published_versions(torch: Version, requirement: Requirement) -> list[Version]:
    """List the allowed releases that link against this torch, newest first. Raises Unfit if there is none."""
    known = xla_releases()
    if versions := _linking(torch, requirement, known):
        return sorted(versions, reverse=True)
    if requirement.version is None:
        missing = f"no {spelled('torch_xla', requirement.range)} links against torch {dotted(series(torch))}"
    elif requirement.version.is_prerelease:
        return [requirement.version]
    else:
        missing = f"there is no torch_xla {requirement.version}"
    raise Unfit(Cause.XLA, f"{missing}; its known releases are {min(known)} to {max(known)}")


def published_runtime(query: Query, build: Build, requirement: Requirement, device: str) -> Candidate:
    """Choose the newest allowed release that runs. Raises Unfit with the newest one's reason."""
    if not query.is_on_linux_x86:
        raise Unfit(Cause.XLA, "torch_xla is built only for linux x86_64")
    failures = []
    for version in published_versions(build.version, requirement):
        try:
            _check_worker(query, version, device)
            return _file_of(query, build, version, _abi_suffix(query, build, version), device)
        except Unfit as unfit:
            failures.append(unfit)
    raise failures[0]


def cuda_plugin(query: Query, runtime: Wheel) -> Wheel | None:
    """Find the plugin for a CUDA runtime. It was built for one toolkit, and serves that whole major."""
    if runtime.backend is None:
        return None
    wheels = _in_bucket(query, CUDA_PLUGIN, public_version(runtime.version))
    major = runtime.backend.toolkit[:1]
    wheels = [wheel for wheel in wheels if wheel.backend and wheel.backend.toolkit[:1] == major]
    return best_or_none(wheels, query.worker)


def _check_worker(query: Query, version: Version, device: str) -> None:
    release, name = xla_release(version), f"torch_xla {version}"
    for chip in query.worker.devices if device == "tpu" else ():
        if series(version) < first_xla_for(chip):
            first = dotted(first_xla_for(chip))
            raise Unfit(Cause.XLA, f"{name} does not know the {chip} TPU; {first} is the first that does")
    if device == "cuda" and not release.cuda:
        raise Unfit(Cause.XLA, f"{name} has no CUDA build; {_cuda_releases(query)}")
    if release.glibc:
        require_system(numbers(release.glibc), query.worker, name)


def _abi_suffix(query: Query, build: Build, version: Version) -> str | None:
    """Tell the suffix of the release's build that has this torch's C++ ABI."""
    new_abi = query.keep["torch"].cxx11_abi if build.source is Source.INSTALLED else None
    if new_abi is None:
        new_abi = has_cxx11_abi(build)
    if new_abi == xla_release(version).cxx11_abi:
        return None
    if new_abi:
        return NEW_ABI_SUFFIX
    raise Unfit(Cause.XLA, f"torch_xla {version} needs a torch with the C++11 ABI")


def _file_of(query: Query, build: Build, version: Version, suffix: str | None, device: str) -> Candidate:
    if device == "cuda":
        return Candidate.of(_cuda_wheel(query, build, version, suffix))
    python = query.worker.python_name
    pythons = () if version.is_prerelease else xla_release(version).pypi
    if suffix or not pythons:
        return Candidate.of(_tpu_wheel(query, version, suffix))
    if python not in pythons:
        only = f"only for {enumerated(pythons)}"
        raise Unfit(Cause.XLA, f"torch_xla {version} has no wheel for Python {python}, {only}")
    return Candidate(name=XLA.name, version=version, source=Source.PYPI)


def _tpu_wheel(query: Query, version: Version, suffix: str | None) -> Wheel:
    """Find the bucket's TPU build, which computes on the CPU as well."""
    wheels = [wheel for wheel in _in_bucket(query, XLA.name, version, suffix) if wheel.folder == _TPU_FOLDER]
    if wheel := best_or_none(wheels, query.worker):
        return wheel
    if suffix:
        raise Unfit(Cause.XLA, f"this torch has the C++11 ABI, and torch_xla {version} has the old one")
    python = query.worker.python_name
    raise Unfit(Cause.XLA, f"the XLA bucket lists no torch_xla {version} for Python {python}")


def _cuda_wheel(query: Query, build: Build, version: Version, suffix: str | None) -> Wheel:
    name, pythons, python = f"torch_xla {version}", xla_release(version).cuda, query.worker.python_name
    wheels = fitting(_in_bucket(query, XLA.name, version, suffix), query.worker)
    backends = sorted({wheel.backend for wheel in wheels if wheel.backend})
    if build.backend in backends:
        return best_fitting([wheel for wheel in wheels if wheel.backend == build.backend], query.worker)
    if backends:
        raise Unfit(Cause.XLA, f"{name} has CUDA builds for Python {python} only with {enumerated(backends)}")
    if python not in pythons:
        only = f"only for Python {enumerated(pythons)}"
        raise Unfit(Cause.XLA, f"{name} has CUDA builds {only}; {_cuda_releases(query)}")
    abi = " with this torch's C++11 ABI" if suffix else ""
    raise Unfit(Cause.XLA, f"the XLA bucket lists no CUDA build of {name} for Python {python}{abi}")


def _cuda_releases(query: Query) -> str:
    python = query.worker.python_name
    built = {version: release.cuda for version, release in xla_releases().items() if release.cuda}
    if here := [version for version, pythons in built.items() if python in pythons]:
        return f"the releases that have one for Python {python} are {enumerated(here)}"
    last = max(built)
    return f"none has one for Python {python}, and the last, {last}, is for {enumerated(built[last])}"


def _in_bucket(query: Query, name: str, version: Version, suffix: str | None = None) -> Sequence[Wheel]:
    return [wheel for wheel in query.finder.listing(name).wheels(version) if wheel.version.local == suffix]


def libtpu_for(query: Query, xla: Version) -> Part:
    """Choose the exact libtpu of a torch_xla release: another one may abort the process."""
    release, listed = xla_release(xla), _listed_libtpus(query)
    by_python = release.libtpu_by_python
    pins = (f"{requirement.name}=={requirement.version}" for requirement in listed)
    recorded = [pin for pin in pins if pin in by_python.values()]
    needed = recorded[0] if recorded else by_python.get(dotted(query.worker.python_release), release.libtpu)
    name, _, number = needed.partition("==")
    version = Version(number)
    if release.libtpu_glibc:
        require_system(numbers(release.libtpu_glibc), query.worker, f"{name} {version}")
    findings = []
    for requirement in listed:
        pins_another_flavour = requirement.pin and requirement.name != name
        if pins_another_flavour or not requirement.allows(version):
            message = f"{requirement.asked} does not go with torch_xla {xla}, which needs {needed}"
            findings.append(Code.VERSION_MOVED.warning(message))
    for chip in dict.fromkeys(query.worker.devices):
        if not first_xla_for(chip):
            message = f"the {chip} TPU is unknown; assuming that torch_xla {xla} drives it"
            findings.append(Code.ASSUMED_SUPPORT.warning(message))
    return Part((_libtpu(query, name, version),), tuple(findings))


def successor_for(query: Query, torch: Version) -> Part:
    """Choose torch-tpu. Raises Unfit outside the ranges that it declares."""
    known, requirement = torch_tpu(), query.request.required(SUCCESSOR)
    version, libtpus = Version(known.version), SpecifierSet(known.libtpu_range)
    if requirement and not requirement.allows(version):
        # A release that the facts do not know declares its own dependencies.
        return Part()
    _check_successor(query, torch)
    part = Part.pinned(SUCCESSOR, version)
    stale = [libtpu for libtpu in _listed_libtpus(query) if libtpu.version and libtpu.version not in libtpus]
    if not stale:
        return part
    messages = (f"{libtpu.asked} is too old for {SUCCESSOR}, which needs libtpu{libtpus}" for libtpu in stale)
    candidates = (*part.candidates, _libtpu(query, "libtpu", Version(known.libtpu)))
    return Part(candidates, tuple(map(Code.VERSION_MOVED.warning, messages)))


def _check_successor(query: Query, torch: Version) -> None:
    known, worker = torch_tpu(), query.worker
    name = f"{SUCCESSOR} {known.version}"
    takes, pythons = SpecifierSet(known.torch), SpecifierSet(known.python)
    if release_of(torch) not in takes:
        raise Unfit(Cause.XLA, f"{name} needs {spelled('torch', takes)}")
    if not query.is_on_linux_x86 or worker.python_version not in pythons:
        raise Unfit(Cause.XLA, f"{name} needs linux x86_64 and {spelled('Python', pythons)}")
    require_system(numbers(known.glibc), worker, "its libtpu")
    # A chip that no runtime is known for is a newer one.
    for chip in filter(first_xla_for, worker.devices):
        if chip not in known.chips:
            raise Unfit(Cause.XLA, f"{name} does not drive the {chip} TPU, only {enumerated(known.chips)}")
    for package, versions in known.needs.items():
        if obstacle := query.request.obstacle_to(package, SpecifierSet(versions)):
            raise Unfit(Cause.XLA, f"{name} needs {package}{versions}, and {obstacle}")


def _listed_libtpus(query: Query) -> list[Requirement]:
    """List the libtpus that are asked for, but the empty one by which torch_xla 2.6 removes the nightly."""
    listed = filter(None, map(query.request.required, XLA.flavours))
    return [requirement for requirement in listed if requirement.suffix != "nightly.cleanup"]


def _libtpu(query: Query, name: str, version: Version) -> Candidate:
    if name == "libtpu":
        return Candidate(name=name, version=version, source=Source.PYPI)
    # PyPI has only a stub of libtpu-nightly.
    if wheel := best_or_none(query.finder.listing(name).wheels(version), query.worker):
        return Candidate.of(wheel)
    page = query.finder.page_url(name, None, nightly=False)
    return Candidate(name=name, version=version, source=Source.PAGE, page=page)
