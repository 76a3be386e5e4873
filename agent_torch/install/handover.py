"""From a plan to the text that this installer must be given, in an environment made ready for it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Mapping, Sequence

import attrs
from packaging.version import Version

from agent_torch.downloads.download import Downloader, Unavailable
from agent_torch.downloads.progress import Progress
from agent_torch.downloads.wheel_cache import cached_wheels
from agent_torch.inputs.line import Line
from agent_torch.inputs.locations import path_at
from agent_torch.inputs.origins import on_pytorch_host
from agent_torch.install import reuse
from agent_torch.install.installer import MODERN_PIP
from agent_torch.install.placeholders import placeholder
from agent_torch.install.relative_paths import beside_the_file, with_absolute_paths
from agent_torch.install.target import Packages, Target
from agent_torch.install.unasked_lines import without_unasked
from agent_torch.model.backend import dotted
from agent_torch.model.errors import NoBuildError
from agent_torch.model.names import XLA_RUNTIME
from agent_torch.model.plan import Pick, Plan
from agent_torch.model.settings import DEFAULT_INDEX_URL
from agent_torch.model.wheel import Installed, Wheel
from agent_torch.requirements.edit import Edit, replace, requirement

# The last pip that the agent allows on any Python before 3.12.
_NEWER_PIP = f"pip>={dotted(MODERN_PIP)},<22.3"
_NEW_PLATFORM_TAG = re.compile(r"manylinux_\d|macosx_(1[1-9]|[2-9]\d)_")
_FIRST_ON_MANYLINUX_2_28 = Version("2.6")
_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links", "--no-index", "--trusted-host")


@attrs.frozen(kw_only=True)
class Handover:
    """text: for the installer; it may hold credentials.
    missing: the picks that the environment lacks.
    afterwards: a second text, if the first could not say everything.
    """

    plan: Plan
    text: str = attrs.field(repr=False)
    missing: tuple[Pick, ...] = ()
    afterwards: str = attrs.field(default="", repr=False)


@attrs.frozen
class _Survey:
    """right: the picks that are installed already. cached: the others that the wheel cache holds."""

    right: frozenset[str] = frozenset()
    cached: Mapping[Wheel, Path] = attrs.field(factory=dict)


def hand_over(target: Target, text: str, plan: Plan, keep: Packages) -> Handover:
    """``plan`` is the rewrite of ``text``. Nothing is uninstalled until its replacement is settled.

    A runtime that nobody asked for stays in the plan, but is left to ``add_unasked_runtime``.
    """
    if plan.choice is None:
        return Handover(plan=plan, text=_edited(target, plan, _Survey(), {}))
    installed = target.installed()
    whole, plan = plan, without_unasked(target, plan)
    survey = _survey(target, plan, installed, keep)
    if on_pypi := _from_pypi(target, text, plan, survey, keep):
        whole, plan = on_pypi, without_unasked(target, on_pypi)
        survey = _survey(target, plan, installed, keep)
    choice = plan.choice
    assert choice

    outdated = reuse.outdated(choice, survey.right, installed, target.worker)
    survey = attrs.evolve(survey, right=survey.right - outdated)
    wanted = [pick for pick in choice.picks if pick.source != "installed"]
    missing = tuple(pick for pick in wanted if pick.name not in survey.right)
    _upgrade_pip_for(target, missing, plan, installed)
    if present := [str(pick) for pick in wanted if pick not in missing]:
        target.report(f"installed already: {', '.join(present)}")
    if outdated:
        listed = ", ".join(f"{name} {installed[name].version}" for name in sorted(outdated))
        target.report(f"removing what does not go with {choice.torch}: {listed}")
        target.uninstall(outdated)
    _hide_inherited(target, missing)
    return Handover(
        plan=whole,
        text=_edited(target, plan, survey, installed),
        missing=missing,
        afterwards=_lost_extras(target, plan, missing),
    )


def _survey(target: Target, plan: Plan, installed: Packages, keep: Packages) -> _Survey:
    picks = plan.choice.picks if plan.choice else ()
    sources = {line.name: line for line in target.lines(plan.text) if line.url and not line.constraint}
    right = set()
    for pick in picks:
        package = installed.get(pick.name)
        if package is None:
            continue
        if pick.source == "installed":
            is_right = package == keep.get(pick.name)
        elif pick.source == "own":
            is_right = pick.name not in sources or _is_from(target, package, sources[pick.name])
        else:
            is_right = reuse.is_pick(package, pick)
        if is_right:
            right.add(pick.name)

    wanted = [
        pick.wheel for pick in picks if pick.source == "wheel" and pick.wheel and pick.name not in right
    ]
    cached = cached_wheels(wanted, target.settings, target.report)
    for wheel, path in cached.items():
        if wheel.name in installed and reuse.is_same_url(installed[wheel.name].url or "", path.as_uri()):
            right.add(wheel.name)
    return _Survey(frozenset(right), cached)


def _is_from(target: Target, package: Installed, line: Line) -> bool:
    """Whether the package came from the user's own source. An installer tells one commit from another."""
    url = line.url or ""
    if path := path_at(url):
        url = Path(os.path.abspath(beside_the_file(path, target.base) or path)).as_uri()
    is_wheel = ".whl" in url or ".whl" in (package.url or "")
    return package.url is not None and (reuse.is_same_url(package.url, url) or not is_wheel)


def _from_pypi(target: Target, text: str, plan: Plan, survey: _Survey, keep: Packages) -> Plan | None:
    """The plan for a machine that reaches PyPI but not PyTorch's hosts, if this is one."""
    settings = target.settings
    wheels = [
        pick.wheel
        for pick in (plan.choice.picks if plan.choice else ())
        if pick.source == "wheel" and pick.wheel and on_pytorch_host(pick.wheel.url)
        if pick.name not in survey.right and pick.wheel not in survey.cached
    ]
    if not wheels or settings.offline or settings.index_url != (DEFAULT_INDEX_URL,):
        return None
    try:
        Downloader(settings, Progress(target.report)).look_at(wheels[0], patient=False)
    except Unavailable as error:
        cause = error.message
    else:
        return None
    try:
        plan = target.rewrite(text, keep, from_pypi=True)
    except NoBuildError as refusal:
        # The installer may have a proxy of its own.
        target.warn(f"{cause}; the installer will try too, as PyPI is no way out: {refusal.message}")
        return None
    warning = f"{cause}; using PyPI's own build"
    target.check_strict(warning)
    return attrs.evolve(plan, warnings=(*plan.warnings, warning))


def _upgrade_pip_for(target: Target, picks: Sequence[Pick], plan: Plan, installed: Packages) -> None:
    pip = installed.get("pip")
    if target.installer.kind != "pip" or pip is None or pip.version.release >= MODERN_PIP:
        return
    if pick := next(filter(_has_only_new_tags, picks), None):
        target.report(f"pip {pip.version} is too old for the wheel of {pick}; installing {_NEWER_PIP}")
        target.installer.install(with_indexes(target, plan, [_NEWER_PIP]))


def _has_only_new_tags(pick: Pick) -> bool:
    if pick.wheel:
        return all(_NEW_PLATFORM_TAG.match(tag.platform) for tag in pick.wheel.tags)
    if pick.source != "pypi" or pick.version is None:
        return False
    return pick.name in XLA_RUNTIME or (pick.name == "torch" and pick.version >= _FIRST_ON_MANYLINUX_2_28)


def _hide_inherited(target: Target, picks: Sequence[Pick]) -> None:
    """pip takes the system's package for the chosen one if their versions agree, and it cannot be removed."""
    if target.installer.kind != "pip":
        return
    twins = [
        pick.name
        for pick in picks
        if (package := target.inherited.get(pick.name)) and pick.version
        if str(pick.version) in (str(package.version), package.version.public)
    ]
    if twins:
        target.installer.install("".join(f"{placeholder(name, target.scratch)}\n" for name in twins))


def _edited(target: Target, plan: Plan, survey: _Survey, installed: Packages) -> str:
    def edit(line: Line) -> Edit | None:
        pick = plan.choice.pick(line.name) if plan.choice and line.name and not line.constraint else None
        code = _code(target, line, pick, survey, installed) if pick and line.url else None
        code = code or with_absolute_paths(line, target.base, is_included=line.location not in top)
        return replace(code, "") if code != line.code else None

    top = {line.location for line in target.read(plan.text).lines}
    return target.edited(plan.text, edit)


def _code(target: Target, line: Line, pick: Pick, survey: _Survey, installed: Packages) -> str | None:
    """What stands in for the URL line of a pick, if anything does."""
    wheel, url = pick.wheel, line.url or ""
    hashes = "".join(f" --hash={each}" for each in line.values("--hash"))
    if pick.name in survey.right:
        # pip would download the file again. A pin also brings back any dependency that is missing.
        if target.is_unseen(installed[pick.name]) or (pick.source == "own" and _may_change(target, url)):
            return None
        return requirement(pick.name, line.extras, f"=={installed[pick.name].version}") + hashes
    if wheel and wheel in survey.cached:
        url = survey.cached[wheel].as_uri() + (f"#sha256={wheel.sha256}" if wheel.sha256 else "")
    if _needs_bare_url(target, line):
        return url + hashes
    return requirement(pick.name, line.extras, f" @ {url}") + hashes if url != line.url else None


def _needs_bare_url(target: Target, line: Line) -> bool:
    """Given a name, the legacy resolver keeps the system's package whatever the URL is."""
    url = line.url or ""
    return target.installer.legacy and line.name in target.inherited and ".whl" in url and "://" in url


def _lost_extras(target: Target, plan: Plan, missing: Sequence[Pick]) -> str:
    """A bare URL cannot have extras. A locked file lists what they would bring."""
    if plan.hash_locked or not target.installer.legacy:
        return ""
    lines = [
        requirement(pick.name, line.extras, "")
        for line in target.lines(plan.text)
        if line.extras and _needs_bare_url(target, line)
        for pick in missing
        if pick.name == line.name
    ]
    return with_indexes(target, plan, lines) if lines else ""


def with_indexes(target: Target, plan: Plan, requirements: Sequence[str]) -> str:
    """A list of its own, which looks for packages where the plan does."""
    options = [line for line in target.lines(plan.text) if not (line.name or line.url)]
    indexes = [each.text for line in options for each in line.options if each.name in _INDEX_OPTIONS]
    return "\n".join([*indexes, *requirements, ""])


def _may_change(target: Target, url: str) -> bool:
    """Whether the user's source is a checkout, or a local file that may have been built again."""
    path = path_at(url)
    return ".whl" not in url or (path is not None and target.scratch not in path.parents)
