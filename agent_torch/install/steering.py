"""Steering an installer to the right build of a torch, or a companion, that only other packages ask for.

Steering installs nothing by itself. docs/installing.md says what works with which installer, and why.
"""

from __future__ import annotations

import html
from pathlib import Path
from typing import Callable, Sequence

import attrs
from packaging.version import Version

from agent_torch.choice.facts import releases
from agent_torch.index.catalog import Catalog
from agent_torch.inputs.line import Line
from agent_torch.inputs.reader import read_document
from agent_torch.inputs.wants import active_lines
from agent_torch.install.open_ranges import is_open
from agent_torch.install.placeholders import placeholder, standing_in_for
from agent_torch.install.reuse import is_pick
from agent_torch.install.steering_picks import STEERED_COMPANIONS, Offer, companions_of, every_release
from agent_torch.install.target import Packages, Target, store
from agent_torch.model.backend import backend_named
from agent_torch.model.errors import InputError
from agent_torch.model.names import FAMILY
from agent_torch.model.plan import Choice, Pick, Plan
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import Installed

_MARK = "  # agent-torch: steering"
# Most lists need no torch at all, so the index gets little time.
_PATIENCE_SECONDS = 1.5

Authorize = Callable[[str], str]


@attrs.frozen(kw_only=True)
class Steering:
    """picks: the builds that the installer is led to.
    constraints: the lines of a constraints file.
    on_page: whether the installer finds the picks on a page of ours.
    """

    picks: tuple[Pick, ...] = ()
    constraints: tuple[str, ...] = attrs.field(default=(), repr=False)
    on_page: bool = False

    @property
    def limits(self) -> str | None:
        """What an installer's "conflicting dependencies" may be about."""
        versions = [str(pick.version) for pick in self.picks if pick.name == "torch"]
        return f"torch was limited to the builds that run here: {', '.join(versions)}" if versions else None

    def text(self, folder: Path, authorize: Authorize) -> str:
        """The lines for a requirements file. The files that they name are written to ``folder``."""
        lines = [f"--find-links {store(folder, _page(self.picks, authorize), '.html')}"] * self.on_page
        lines += [f"--find-links {authorize(pick.page)}" for pick in self.picks if pick.page]
        if self.constraints:
            lines.append("-c " + store(folder, "".join(f"{line}\n" for line in self.constraints), ".txt"))
        return "".join(f"{line}{_MARK}\n" for line in dict.fromkeys(lines))


def steered(plan: Plan, settings: Settings, catalog: Catalog, base: Path | None = None) -> Plan:
    """The plan with the lines that steer uv, or pip with its current resolver.

    The files that those lines name lie in the cache, so their URLs carry no credentials.
    """
    text = without_steering(plan.text)
    lines = active_lines(read_document(text, "requirements", base).all_lines(), plan.worker)
    if not _can_pull_in_torch(plan, lines):
        return attrs.evolve(plan, text=text)
    if plan.choice:
        offer = _companions(plan, lines, settings, catalog)
        steering, outages = _by_constraints(offer.picks, str, {}), offer.outages
    else:
        steering, outages = _by_page(plan, settings, catalog)
    folder = Path(settings.cache_dir).expanduser().absolute() / "steering"
    try:
        added = steering.text(folder, str)
    except OSError as error:
        raise InputError(
            f"cannot store the steering files in {folder}: {error.strerror}",
            "set cache_dir to a folder that can be written",
        ) from None
    # A list that may need no torch does not fail for an outage, even under strict.
    notes = [outage for outage in outages if outage not in plan.warnings]
    if not (added or plan.choice or plan.worker.os == "macos"):
        notes.append("no torch build is known to run here, so none is steered to")
    return attrs.evolve(plan, text=added + text, notes=(*plan.notes, *notes))


def without_steering(text: str) -> str:
    return "".join(line for line in text.splitlines(keepends=True) if not line.rstrip().endswith(_MARK))


def steer(target: Target, asked: str, plan: Plan, installed: Packages) -> Steering:
    """The steering that works with this installer. It never fails for want of the index."""
    lines = target.lines(plan.text)
    if not _can_pull_in_torch(plan, lines):
        return Steering()
    choice = plan.choice
    if choice is None and target.installer.legacy:
        # This resolver lets a constraint replace a package's own specifier, so no real build can be offered.
        placeholders = (f"{name} @ {placeholder(name, target.scratch)}" for name in FAMILY)
        return Steering(constraints=tuple(placeholders))

    settings, catalog = target.settings, target.catalog
    if choice is None or choice.torch.source != "wheel":
        # Nothing needs the index yet, and files on a host that gives no page would fail the install.
        settings = attrs.evolve(settings, timeout=min(settings.timeout, _PATIENCE_SECONDS))
        catalog = Catalog(settings)
    if choice is None or is_open(target, target.lines(asked), plan):
        steering, outages = _by_page(plan, settings, catalog, installed.get("torch"))
        if not outages:
            return steering
    if choice is None:
        cause = outages[0].partition("; ")[0]
        target.report(f"note: {cause}; a torch that a package needs will be checked after the install")
        return Steering()

    kept = _kept(choice, installed)
    offer = _companions(plan, lines, settings, catalog, kept)
    picks = () if offer.outages and choice.torch.source == "installed" else offer.picks
    steering = _by_constraints(picks, catalog.authorized, installed)
    return attrs.evolve(steering, constraints=(*_holding(target, kept), *steering.constraints))


def _can_pull_in_torch(plan: Plan, lines: Sequence[Line]) -> bool:
    # A locked file lists all that it installs, and uv takes no unpinned constraint beside hashes.
    if plan.hash_locked or (plan.choice and plan.choice.torch.source == "own"):
        return False
    picked = {pick.name for pick in plan.choice.picks} if plan.choice else set()
    picked.update(cap.name for cap in (plan.choice.caps if plan.choice else ()))
    return any((line.name or line.url) and line.name not in picked and not line.constraint for line in lines)


def _by_page(
    plan: Plan, settings: Settings, catalog: Catalog, present: Installed | None = None
) -> tuple[Steering, tuple[str, ...]]:
    # PyPI's macOS wheels are the only builds there are.
    if plan.worker.os == "macos":
        return Steering(), ()
    offer = every_release(plan.worker, settings, catalog, plan.choice)
    allowed = {Version(pick.version.public) for pick in offer.picks if pick.name == "torch" and pick.version}
    if not allowed:
        return Steering(), offer.outages
    if present:
        # It may be an image's. Whether it can stay is judged after the install, if anything needs it.
        allowed.add(Version(present.version.public))
    # The bounds keep out the releases that we have not heard of.
    oldest, newest = min(allowed), max(allowed)
    known = {*releases(), *offer.releases}
    barred = [f"!={version}" for version in sorted(known - allowed) if oldest < version < newest]
    constraint = "torch" + ",".join([f">={oldest}", f"<={newest}", *barred])
    return Steering(picks=offer.picks, constraints=(constraint,), on_page=True), offer.outages


def _companions(
    plan: Plan, lines: Sequence[Line], settings: Settings, catalog: Catalog, kept: Sequence[Installed] = ()
) -> Offer:
    """The builds of the companions that the list does not name, for its torch."""
    choice = plan.choice
    assert choice
    version = choice.torch.version
    is_plain = version and not (version.is_prerelease or version.local)
    is_published = is_plain or (version and backend_named(version.local or ""))
    # The legacy resolver takes no constraint for a name that has a line already.
    taken = {*(line.name for line in lines), *(package.name for package in kept)}
    names = [name for name in STEERED_COMPANIONS if name not in taken and not choice.pick(name)]
    if not names or (choice.torch.source == "installed" and not is_published):
        return Offer((), ())
    return companions_of(choice, names, plan.worker, settings, catalog)


def _by_constraints(picks: Sequence[Pick], authorize: Authorize, installed: Packages) -> Steering:
    constraints = []
    for pick in picks:
        present = installed.get(pick.name)
        if present and not present.inherited and is_pick(present, pick):
            # pip would download the file again.
            constraints.append(f"{pick.name}=={present.version}")
        elif pick.wheel:
            constraints.append(f"{pick.name} @ {authorize(pick.wheel.hashed_url)}")
        else:
            constraints.append(f"{pick.name}=={pick.version}")
    return Steering(picks=tuple(picks), constraints=tuple(constraints))


def _kept(choice: Choice, installed: Packages) -> list[Installed]:
    """A torch that stays without a line, and the companions that came with it."""
    if choice.torch.source != "installed":
        return []
    replaced = {pick.name for pick in choice.picks if pick.source != "installed"}
    return [installed[name] for name in FAMILY if name in installed and name not in replaced]


def _holding(target: Target, kept: Sequence[Installed]) -> list[str]:
    """Constraints that stop the installer from putting PyPI's builds over the kept ones."""
    if target.installer.legacy:
        return [f"{package.name}=={package.version}" for package in kept]
    return [standing_in_for(package, target.scratch) for package in kept if target.is_unseen(package)]


def _page(picks: Sequence[Pick], authorize: Authorize) -> str:
    links = []
    for wheel in filter(None, (pick.wheel for pick in picks)):
        url = authorize(wheel.hashed_url)
        # With it, a resolver that backtracks need not download the wheels that it rejects.
        metadata = ' data-core-metadata="true"' if wheel.has_metadata and "?" not in url else ""
        links.append(f'<a href="{html.escape(url)}"{metadata}>{html.escape(wheel.filename)}</a><br/>\n')
    return f"<!DOCTYPE html>\n<html>\n<body>\n{''.join(links)}</body>\n</html>\n"
