"""What to say when nothing runs: what was asked, what rules it out, and the nearest releases that do run."""

from __future__ import annotations

import contextlib
from typing import Collection, Iterable, Iterator, Sequence

import attrs
from packaging.version import InvalidVersion, Version

from agent_torch.choice.moves import moves_for
from agent_torch.choice.search import best_of, on_pypi
from agent_torch.compat.cuda import has_embedded_gpu
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN, COMPANIONS
from agent_torch.model.choice import Cause, Choice, Rejection, Requirement, Source
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import enumerated, spelled
from agent_torch.model.versions import distance
from agent_torch.projects import project_named
from agent_torch.projects.base import Lister, Query

XLA_ON_THE_CPU = "to keep torch on the GPU and run XLA on the CPU, set xla_device: cpu"

_PIN = "pin that, or pass --nearest (nearest: true)"
_EDIT = "put that under Execution > Installed Packages, once the task is a draft (reset or dequeue it)"
_FILL_THE_TABLE = "let the worker reach the index, or refresh the table with `agent-torch table build`"
_FILL_THE_MIRROR = "if the index is a mirror, add the missing files, as `agent-torch mirror` does"

# A build that lost for one of these could not even be installed.
_EARLY_CAUSES = {Cause.ACCELERATOR, Cause.PLATFORM, Cause.PYTHON, Cause.GLIBC, Cause.MACOS}
# One that lost for one of these would run on the worker.
_LATE_CAUSES = {Cause.MISSING, Cause.COMPANION, Cause.XLA}
_GPU_CAUSES = {Cause.DRIVER, Cause.KERNELS, Cause.ACCELERATOR, Cause.PLATFORM, Cause.SETTING, Cause.UNKNOWN}


def nearest_choices(query: Query, rejected: Sequence[Rejection]) -> list[Choice]:
    """The nearest first, then the nearest on its other side; or only the wanted torch, if that runs."""
    query = attrs.evolve(query, nightly=False, from_table=frozenset())
    known = {*query.versions("torch"), *(each for each in releases() if query.may_be_unlisted(each))}
    versions = sorted((version for version in known if not version.is_prerelease), reverse=True)
    if not versions:
        return []
    wanted = most_wanted(query, rejected) or versions[0]
    if wanted in versions and (same := _first_running(query, [wanted])):
        return [same]
    # An older release may run by its PTX, but its cuDNN and cuBLAS predate the GPU: no advice to give.
    older = _first_running(query, [version for version in versions if version < wanted], native=True)
    later = [version for version in reversed(versions) if version > wanted]
    newer = _first_running(query, later, native=True) or _first_running(query, later)
    found = [choice for choice in (newer, older) if choice]
    return sorted(found, key=lambda choice: distance(choice.torch.version or wanted, wanted)[:2])


def most_wanted(query: Query, rejected: Sequence[Rejection]) -> Version | None:
    """The torch that a failed request was after: its pin, the newest that got furthest, or a bound."""
    requirement = query.request.torch
    if requirement.version:
        return requirement.version
    if tried := [each.version for each in rejected if each.build]:
        return max(tried)
    if ruled_out := [each.version for each in rejected]:
        # Its companions have ruled out every release between them, so the first of them decides.
        first = [each for each in query.beside_torch if each.name in COMPANIONS][:1]
        paired = [torch for torch in ruled_out if all(_can_stay(each, torch) for each in first)]
        return max(paired or ruled_out)
    for clause in requirement.range:
        with contextlib.suppress(InvalidVersion):
            return Version(clause.version.rstrip(".*"))
    return None


def _first_running(query: Query, versions: Iterable[Version], *, native: bool = False) -> Choice | None:
    for version in versions:
        for moved in _moved_to(query, version):
            rejected: list[Rejection] = []
            choice = best_of(moved, version, rejected, native=native)
            if not choice and query.may_be_unlisted(version) and not query.is_on_a_page("torch", version):
                choice = on_pypi(moved, version, rejected)
            if choice and not (native and choice.build and choice.build.fit.compiles):
                return choice
    return None


def _moved_to(query: Query, version: Version) -> Iterator[Query]:
    """The query for another torch: with the pins that could stay, then without those that rule builds out."""
    torch, requirements = query.request.torch, query.beside_torch
    query = query.wanting(attrs.evolve(torch.relaxed(), pin=version, inexact=version != torch.version))
    least_moved = query.wanting(
        *(requirement.relaxed() for requirement in requirements if not _can_stay(requirement, version))
    )
    yield least_moved
    strict = (
        requirement
        for requirement in requirements
        if CHOSEN[requirement.name].required or CHOSEN[requirement.name].cuda_on_pypi
    )
    most_moved = least_moved.wanting(*(requirement.relaxed() for requirement in strict))
    if most_moved.request != least_moved.request:
        yield most_moved


def _can_stay(requirement: Requirement, torch: Version) -> bool:
    return project_named(requirement.name).can_stay(requirement, torch)


def refusal(
    query: Query,
    rejected: Sequence[Rejection],
    nearest: Sequence[Choice],
    ways_out: Sequence[str],
    *,
    runs_on_cpu: bool,
) -> NoBuildError:
    lines = [f"nothing that the requirements allow runs on this worker ({query.worker})"]
    for requirement in (query.request.torch, *query.beside_torch):
        if requirement.asked:
            lines.append(requirement.asked if requirement.owner else f"asked for {requirement.asked}")
    lines += reasons_for(query, rejected)
    others = len({each.version for each in rejected}) - len(_telling_releases(query, rejected))
    if others and not query.settings.for_web_ui:
        lines.append(
            f"--explain shows why {others} more {'release fails' if others == 1 else 'releases fail'}"
        )
    causes = {each.cause for each in rejected}
    if Cause.MISSING in causes:
        # What the listed builds lack is beside the point.
        causes &= _LATE_CAUSES
    hints = _hints(query, causes, nearest, ways_out)
    if Cause.MISSING in causes or _found_no_build(query, rejected):
        hints.insert(0, _FILL_THE_MIRROR if query.source is Lister.INDEX else _FILL_THE_TABLE)
    if runs_on_cpu and causes & _GPU_CAUSES:
        how = (
            "use a queue of CPU workers" if query.settings.for_web_ui else "pass --backend cpu (backend: cpu)"
        )
        hints.append(f"to run on the CPU instead, {how}")
    return NoBuildError("\n  ".join(lines), *hints, rejected=rejected)


def _found_no_build(query: Query, rejected: Sequence[Rejection]) -> bool:
    """Whether the wanted release has no build of the right kind, in a source that may lack some."""
    wanted = most_wanted(query, rejected)
    causes = {each.cause for each in rejected if each.version == wanted}
    return wanted is not None and query.may_be_unlisted(wanted) and causes <= {Cause.ACCELERATOR}


def pins(query: Query, choice: Choice) -> str:
    """The lines that would give this choice."""
    asked = [
        candidate
        for candidate in choice.candidates
        if candidate is choice.torch or candidate.name in query.request.projects
    ]
    lines = [f"{candidate.name}=={candidate.version.public}" for candidate in asked if candidate.version]
    return " ".join([*lines, *(move.requirement for move in moves_for(query, choice))])


def reasons_for(query: Query, rejected: Sequence[Rejection]) -> list[str]:
    requirement = query.request.torch
    if not rejected:
        asked = f"torch {requirement.version}" if requirement.pin else spelled("torch", requirement.range)
        return [f"{query.source} has no {asked}"]
    reasons = []
    for version in _telling_releases(query, rejected):
        reasons += _release_reasons(query, version, [each for each in rejected if each.version == version])
    return reasons


def _telling_releases(query: Query, rejected: Sequence[Rejection]) -> list[Version]:
    """The most wanted release, the newest with a build that could be installed, and the newest gap."""
    installable = [each.version for each in rejected if each.build and each.cause not in _EARLY_CAUSES]
    missing = [each.version for each in rejected if each.cause is Cause.MISSING]
    telling = {most_wanted(query, rejected), max(installable, default=None), max(missing, default=None)}
    return sorted({each.version for each in rejected if each.version in telling}, reverse=True)


def _release_reasons(query: Query, version: Version, rejected: Sequence[Rejection]) -> list[str]:
    # Special builds, such as cpu.cxx11.abi, fail as their ordinary ones do.
    ordinary = [each for each in rejected if not (each.build and each.build.flavour)]
    if any(each.cause is Cause.MISSING for each in ordinary):
        ordinary = [each for each in ordinary if each.cause in _LATE_CAUSES]
    rejected = sorted(ordinary or rejected, key=lambda each: each.name)
    builds_by_reason: dict[str, list[str]] = {}
    for each in rejected:
        if each.cause is not Cause.ACCELERATOR:
            builds_by_reason.setdefault(each.reason, []).append(each.build.name if each.build else "")
    if not builds_by_reason:
        builds = [each.build for each in rejected if each.build]
        builds.sort(key=lambda build: build.source is not Source.WHEEL)
        found = enumerated(build.name for build in builds)
        return [f"found no {query.forced or query.kind} build of torch {version}, only {found}"]
    return [
        f"torch {version} {', '.join(filter(None, names))}".rstrip() + f": {reason}"
        for reason, names in builds_by_reason.items()
    ]


def _how_to_pin(query: Query) -> str:
    if not query.settings.for_web_ui:
        return _PIN
    if query.request.is_declared:
        return "require that in the project, renew any lock, and run the task from the new commit"
    return _EDIT


def _hints(
    query: Query, causes: Collection[Cause], nearest: Sequence[Choice], ways_out: Sequence[str]
) -> list[str]:
    hints = []
    if nearest:
        options = enumerated((f"{pins(query, choice)} ({choice.backend})" for choice in nearest), "or")
        hints.append(f"the nearest that runs here is {options}; {_how_to_pin(query)}")
    hints += ways_out
    if Cause.COMPANION in causes and query.request.prebuilt:
        names = enumerated(line.name for line in query.request.prebuilt)
        hints.append(f"name a build of {names} for this worker, or remove it from the requirements")
    if has_embedded_gpu(query.worker):
        hints.append("a Jetson runs NVIDIA's own wheels: name them by URL, or put them in find_links")
    elif Cause.DRIVER in causes:
        hints.append("a newer NVIDIA driver would run more builds")
    if Cause.KERNELS in causes and query.kind == "rocm":
        hints.append("if this GPU runs the code of a related target, say so with HSA_OVERRIDE_GFX_VERSION")
    if Cause.XLA in causes and query.kind == "cuda" and query.settings.xla_device in ("auto", "cuda"):
        hints.append(XLA_ON_THE_CPU)
    if Cause.XLA in causes and Cause.MISSING not in causes and not hints:
        runtime = "torch-tpu" if "torch-tpu" in query.request.projects else "torch_xla"
        hints.append(
            f"remove {runtime} from the requirements, or queue the task for a worker that has a build"
        )
    return hints
