"""What to say when nothing runs: what was asked, what rules it out, and what would run instead."""

from __future__ import annotations

import contextlib
from typing import Iterable, Iterator, Sequence

import attrs
from packaging.version import InvalidVersion, Version

from agent_torch.compat.cuda import has_embedded_gpu
from agent_torch.facts.releases import releases
from agent_torch.facts.stack import CHOSEN, COMPANIONS, XLA
from agent_torch.model.choice import Build, Cause, Choice, Rejection, Requirement, Source, Unfit
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import enumerated, spelled
from agent_torch.model.versions import distance
from agent_torch.plan.choice.builds import published_builds, running_builds
from agent_torch.plan.choice.search import best_of, check_release, on_pypi, search
from agent_torch.projects import project_named
from agent_torch.projects.moves import moves_for
from agent_torch.projects.query import Lister, Query

XLA_ON_THE_CPU = "to keep torch on the GPU and run XLA on the CPU, set xla_device: cpu"

_PIN = "pin that, or pass --nearest (nearest: true)"
_EDIT_THE_TASK = (
    "put that under Execution > Installed Packages, once the task is a draft (reset or dequeue it)"
)
_EDIT_THE_PROJECT = "require that in the project, renew any lock, and run the task from the new commit"
_FORCE_THE_CPU = "pass --backend cpu (backend: cpu)"
_QUEUE_FOR_THE_CPU = "use a queue of CPU workers"
_FILL_THE_TABLE = "let the worker reach the index, or refresh the table with `agent-torch table build`"
_FILL_THE_MIRROR = "if the index is a mirror, add the missing files, as `agent-torch mirror` does"
_CHANGE_THE_PYTHON = "set the task's Python binary, or use an image that has it"
_OLDEST_PYTHON = 7

# Another Python or release changes nothing for a build that lost for one of these.
_LASTING_CAUSES = {Cause.ACCELERATOR, Cause.PLATFORM, Cause.SETTING}
# A build that lost for one of these could not even be installed.
_EARLY_CAUSES = {Cause.ACCELERATOR, Cause.PLATFORM, Cause.PYTHON, Cause.GLIBC, Cause.MACOS}
_GPU_CAUSES = {*_LASTING_CAUSES, Cause.DRIVER, Cause.KERNELS, Cause.UNKNOWN}
_TAG_CAUSES = {Cause.PYTHON, Cause.PLATFORM}


def gaps(query: Query, rejected: Sequence[Rejection]) -> list[Rejection]:
    """Find the builds that the static table or a mirror lacks, and tell whether each would have run."""
    # Then the source has a torch that runs.
    if any(rejection.would_run for rejection in rejected if rejection.build):
        return []
    unfit: list[Rejection] = []
    missing: list[Build] = []
    for version in sorted(filter(query.request.torch.allows, releases()), reverse=True):
        if missing := _unlisted_builds(query, version, unfit):
            break
    # A verdict on a wheel that is there stands, unless it is about the tags of the few that are listed.
    judged = {rejection.build for rejection in rejected if rejection.cause not in _TAG_CAUSES}
    reason = f"{query.lister} lacks its wheel for this worker"
    return [
        *(rejection for rejection in unfit if rejection.build not in judged),
        *(Rejection(build.version, build, Cause.MISSING, reason) for build in missing),
    ]


def _unlisted_builds(query: Query, version: Version, rejected: list[Rejection]) -> list[Build]:
    """List the builds of a release that would run, if the source has none that does."""
    query = attrs.evolve(query, reads_kernels=False, from_table=frozenset())
    if query.nightly or not query.may_lack(version):
        return []
    if running_builds(query, version, []):
        return []
    try:
        check_release(query, version)
    except Unfit:
        return []
    if version > query.finder.complete_through:
        return published_builds(query, version, rejected)
    return running_builds(query.with_table("torch"), version, [])


def nearest_choices(query: Query, rejected: Sequence[Rejection]) -> list[Choice]:
    """Find the nearest release that runs on each side of the target, the nearer first.

    If the target itself runs once other pins move, that is the only choice.
    """
    query = attrs.evolve(query, nightly=False, from_table=frozenset())
    known = {*query.versions("torch"), *filter(query.may_be_unlisted, releases())}
    versions = sorted((version for version in known if not version.is_prerelease), reverse=True)
    if not versions:
        return []
    target = _target_release(query, rejected) or versions[0]
    if target in versions and (same := _first_running(query, [target])):
        return [same]
    # An older release may run by its PTX, but its cuDNN and cuBLAS predate the GPU: no advice to give.
    older = _first_running(query, [version for version in versions if version < target], native=True)
    later = [version for version in reversed(versions) if version > target]
    newer = _first_running(query, later, native=True) or _first_running(query, later)
    found = filter(None, (newer, older))
    return sorted(found, key=lambda choice: distance(choice.torch.version or target, target)[:2])


def _target_release(query: Query, rejected: Sequence[Rejection]) -> Version | None:
    """Find the torch that a failed request was after: its pin, the newest that got furthest, or a bound."""
    torch = query.request.torch
    if torch.version:
        return torch.version
    if tried := [rejection.version for rejection in rejected if rejection.build]:
        return max(tried)
    if ruled_out := [rejection.version for rejection in rejected]:
        # Its companions have ruled out every release between them, so the first of them decides.
        companions = [requirement for requirement in query.beside_torch if requirement.name in COMPANIONS]
        paired = [version for version in ruled_out if companions and _can_stay(companions[0], version)]
        return max(paired or ruled_out)
    # The clauses are in no fixed order. An upper bound sorts before a lower one.
    for clause in sorted(torch.range, key=str):
        with contextlib.suppress(InvalidVersion):
            return Version(clause.version.rstrip(".*"))
    return None


def _first_running(query: Query, versions: Iterable[Version], *, native: bool = False) -> Choice | None:
    """Find the first of the releases that runs. ``native`` leaves out builds that run only by their PTX."""
    for version in versions:
        for moved in _moved_to(query, version):
            if choice := _on_index_or_pypi(moved, version, native=native):
                return choice
    return None


def _on_index_or_pypi(query: Query, version: Version, *, native: bool) -> Choice | None:
    rejected: list[Rejection] = []
    if choice := best_of(query, version, rejected, native=native):
        return choice
    if not query.may_be_unlisted(version) or query.is_on_a_page("torch", version):
        return None
    choice = on_pypi(query, version, rejected)
    if choice is None:
        return None
    return None if native and choice.fit.compiles else choice


def _moved_to(query: Query, version: Version) -> Iterator[Query]:
    """Ask for another torch: with the pins that could stay, then without those that rule builds out."""
    torch, others = query.request.torch, query.beside_torch
    query = query.with_requirements(
        attrs.evolve(torch.relaxed(), pin=version, inexact=version != torch.version)
    )
    least_moved = query.with_requirements(
        *(other.relaxed() for other in others if not _can_stay(other, version))
    )
    yield least_moved
    most_moved = least_moved.with_requirements(
        *(other.relaxed() for other in others if _rules_builds_out(other))
    )
    if most_moved.request != least_moved.request:
        yield most_moved


def _can_stay(requirement: Requirement, torch: Version) -> bool:
    return project_named(requirement.name).can_stay(requirement, torch)


def _rules_builds_out(requirement: Requirement) -> bool:
    facts = CHOSEN[requirement.name]
    return facts.required or bool(facts.cuda_on_pypi)


def ways_out(query: Query, rejected: Sequence[Rejection], nearest: Sequence[Choice]) -> list[str]:
    """Name what would run instead. ``nearest`` is what runs with this Python and all the listed packages."""
    hints = []
    if nearest:
        options = enumerated((f"{pins(query, choice)} ({choice.backend})" for choice in nearest), "or")
        edit = _EDIT_THE_PROJECT if query.request.is_declared else _EDIT_THE_TASK
        how = edit if query.settings.for_web_ui else _PIN
        hints.append(f"the nearest that runs here is {options}; {how}")
    query, causes = attrs.evolve(query, reads_kernels=False), {rejection.cause for rejection in rejected}
    if Cause.MISSING in causes or causes <= _LASTING_CAUSES:
        return hints
    if causes & {Cause.PYTHON, Cause.COMPANION, Cause.XLA}:
        for other in _on_other_pythons(query):
            if choice := search(other, []):
                return [*hints, _runs_here(query, other, choice)]
    if nearest:
        return hints + _nearer_but_unlisted(query, rejected, nearest[0].build)
    return _with_more_changes(query, rejected) or _nearer_but_unlisted(query, rejected, None)


def _runs_here(query: Query, changed: Query, choice: Choice) -> str:
    """Tell what runs, and what must change for it."""
    hint = f"{pins(changed, choice)} ({choice.backend}) runs here"
    if ended := [other.name for other in query.beside_torch if not changed.request.required(other.name)]:
        hint += f" without {enumerated(ended)}, which has no release for it"
    if changed.worker is not query.worker:
        hint += f" with Python {changed.worker.python}; {_CHANGE_THE_PYTHON}"
    return hint


def _nearer_but_unlisted(query: Query, rejected: Sequence[Rejection], nearest: Build | None) -> list[str]:
    """Name a release that the source lacks, if it is nearer than the nearest that it has."""
    target = _target_release(query, rejected)
    if target is None:
        return []
    recent = [version for version in releases() if version > query.finder.complete_through]
    if nearest:
        recent = [other for other in recent if distance(other, target) < distance(nearest.version, target)]
    torch_alone = _asking_only(query, [query.request.torch.relaxed()])
    for version in sorted(recent, key=lambda version: distance(version, target)):
        if builds := _unlisted_builds(torch_alone, version, []):
            names = enumerated((build.name for build in builds), "or")
            runs = "is nearer and would run too" if nearest else "would run"
            return [f"torch=={version} ({names}) {runs}, but {query.lister} lacks its wheel"]
    return []


def _with_more_changes(query: Query, rejected: Sequence[Rejection]) -> list[str]:
    """Move torch, and change the Python too, or give up the companions that have ended, or both."""
    ended = [companion.name for companion in query.family_beside_torch if _has_ended(companion.name)]
    variants = list(_on_other_pythons(query))
    if ended:
        requirements = query.request.requirements.values()
        without = _asking_only(query, [other for other in requirements if other.name not in ended])
        variants += [without, *_on_other_pythons(without)]
    for variant in variants:
        if choices := nearest_choices(variant, rejected):
            return [_runs_here(query, variant, choices[0])]
    return []


def _asking_only(query: Query, requirements: Sequence[Requirement]) -> Query:
    by_name = {requirement.name: requirement for requirement in requirements}
    return attrs.evolve(query, request=attrs.evolve(query.request, requirements=by_name))


def _has_ended(name: str) -> bool:
    """Whether no compiled release of a companion takes the newest torch."""
    ranges = project_named(name).known_releases().values()
    return not any(max(releases()) in torches for torches in ranges if torches)


def _on_other_pythons(query: Query) -> Iterator[Query]:
    """Put the query to the same machine with each other Python, the nearest first."""
    worker, own = query.worker, query.worker.python_release[1]
    abis = {abi for release in releases().values() for abi in release.abis if abi.startswith("cp3")}
    minors = {int(abi[3:].rstrip("mut")) for abi in abis}
    if not worker.free_threaded:
        minors.discard(own)
    for minor in sorted(minors, key=lambda minor: (abs(minor - own), -minor)):
        if minor >= _OLDEST_PYTHON:
            yield attrs.evolve(query, worker=attrs.evolve(worker, python=f"3.{minor}", free_threaded=False))


def refusal(
    query: Query, rejected: Sequence[Rejection], advice: Sequence[str] = (), *, runs_on_cpu: bool = False
) -> NoBuildError:
    """Write the error: what was asked, why the telling releases fail, and hints."""
    lines = [f"nothing that the requirements allow runs on this worker ({query.worker})"]
    for requirement in (query.request.torch, *query.beside_torch):
        if requirement.asked:
            lines.append(requirement.asked if requirement.owner else f"asked for {requirement.asked}")
    lines += reasons_for(query, rejected)
    untold = len({rejection.version for rejection in rejected}) - len(_telling_releases(query, rejected))
    if untold and not query.settings.for_web_ui:
        fail = "release fails" if untold == 1 else "releases fail"
        lines.append(f"--explain shows why {untold} more {fail}")

    causes = {rejection.cause for rejection in _to_the_point(rejected)}
    hints = _hints(query, causes, advice)
    if _may_lack_a_build(query, rejected):
        hints.insert(0, _FILL_THE_MIRROR if query.lister is Lister.INDEX else _FILL_THE_TABLE)
    if runs_on_cpu and causes & _GPU_CAUSES:
        how = _QUEUE_FOR_THE_CPU if query.settings.for_web_ui else _FORCE_THE_CPU
        hints.append(f"to run on the CPU instead, {how}")
    return NoBuildError("\n  ".join(lines), *hints, rejected=rejected)


def pins(query: Query, choice: Choice) -> str:
    """Spell the lines that would give this choice."""
    listed = [candidate for candidate in choice.candidates[1:] if candidate.name in query.request.projects]
    asked = [choice.torch, *listed]
    lines = [f"{candidate.name}=={candidate.version.public}" for candidate in asked if candidate.version]
    return " ".join([*lines, *(move.requirement for move in moves_for(query, choice))])


def reasons_for(query: Query, rejected: Sequence[Rejection]) -> list[str]:
    """Say why the releases fail that the user would ask about."""
    torch = query.request.torch
    if not rejected:
        asked = f"torch {torch.version}" if torch.pin else spelled("torch", torch.range)
        return [f"{query.lister} has no {asked}"]
    reasons = []
    for version in _telling_releases(query, rejected):
        reasons += _release_reasons(query, version, of_release(version, rejected))
    return reasons


def of_release(version: Version, rejected: Sequence[Rejection]) -> list[Rejection]:
    return [rejection for rejection in rejected if rejection.version == version]


def _to_the_point(rejected: Sequence[Rejection]) -> Sequence[Rejection]:
    """Leave out what the listed builds lack, where a build that would run is missing."""
    if any(rejection.cause is Cause.MISSING for rejection in rejected):
        return [rejection for rejection in rejected if rejection.would_run]
    return rejected


def _may_lack_a_build(query: Query, rejected: Sequence[Rejection]) -> bool:
    """Whether the source lacks a build, or may: the target has none for this kind of worker."""
    if any(rejection.cause is Cause.MISSING for rejection in rejected):
        return True
    target = _target_release(query, rejected)
    if target is None or not query.may_be_unlisted(target):
        return False
    return all(rejection.cause is Cause.ACCELERATOR for rejection in of_release(target, rejected))


def _telling_releases(query: Query, rejected: Sequence[Rejection]) -> list[Version]:
    """List the target, the newest release with a build that could be installed, and the newest gap."""
    builds = (rejection for rejection in rejected if rejection.build)
    installable = [build.version for build in builds if build.cause not in _EARLY_CAUSES]
    missing = [rejection.version for rejection in rejected if rejection.cause is Cause.MISSING]
    telling = {_target_release(query, rejected), max(installable, default=None), max(missing, default=None)}
    return sorted({rejection.version for rejection in rejected if rejection.version in telling}, reverse=True)


def _release_reasons(query: Query, version: Version, rejected: Sequence[Rejection]) -> list[str]:
    """Give one line to each reason, with the builds that it rules out."""
    # Special builds, such as cpu.cxx11.abi, fail as their ordinary ones do.
    ordinary = [rejection for rejection in rejected if rejection.build is None or not rejection.build.flavour]
    rejected = sorted(_to_the_point(ordinary) or rejected, key=lambda rejection: rejection.name)
    builds_by_reason: dict[str, list[str]] = {}
    for _, build, cause, reason in rejected:
        if cause is not Cause.ACCELERATOR:
            builds_by_reason.setdefault(reason, []).append(build.name if build else "")
    if not builds_by_reason:
        builds = [rejection.build for rejection in rejected if rejection.build]
        builds.sort(key=lambda build: build.source is not Source.WHEEL)
        found = enumerated(build.name for build in builds)
        return [f"found no {query.forced or query.kind} build of torch {version}, only {found}"]
    return [
        f"torch {version} {', '.join(filter(None, names))}".rstrip() + f": {reason}"
        for reason, names in builds_by_reason.items()
    ]


def _hints(query: Query, causes: set[Cause], advice: Sequence[str]) -> list[str]:
    hints = list(advice)
    if Cause.COMPANION in causes and query.request.prebuilt:
        names = enumerated(line.name for line in query.request.prebuilt)
        hints.append(f"name a build of {names} for this worker, or remove it from the requirements")
    if has_embedded_gpu(query.worker):
        hints.append("a Jetson runs NVIDIA's own wheels: name them by URL, or put them in find_links")
    elif Cause.DRIVER in causes:
        hints.append("a newer NVIDIA driver would run more builds")
    if Cause.KERNELS in causes and query.kind == "rocm":
        hints.append("if this GPU runs the code of a related target, say so with HSA_OVERRIDE_GFX_VERSION")
    if Cause.XLA not in causes:
        return hints

    if query.kind == "cuda" and query.settings.xla_device in ("auto", "cuda"):
        return [*hints, XLA_ON_THE_CPU]
    if hints or Cause.MISSING in causes:
        return hints
    successors = query.request.projects.intersection(XLA.need_torch) - {XLA.name}
    runtime = min(successors, default=XLA.name.replace("-", "_"))
    return [f"remove {runtime} from the requirements, or queue the task for a worker that has a build"]
