"""An environment to install into: what it holds, what is wrong with that, and one install at a time.

An install's claim is a locked file in site-packages, which its holder removes. The system unlocks it when the
holder dies, so a file that is there and free tells of an install that was killed, and when that began.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Collection, Iterator, Mapping

import attrs

from agent_torch.environment import damage
from agent_torch.environment.distributions import Distribution, all_distributions, metadata_folders
from agent_torch.environment.interpreter import Interpreter, inspect_interpreter
from agent_torch.environment.locks import lock
from agent_torch.environment.programs import no_temporary_folder
from agent_torch.facts.stack import in_stack
from agent_torch.model.errors import cannot_write
from agent_torch.model.findings import Report
from agent_torch.model.requires import Dependency
from agent_torch.model.versions import has_usual_suffix
from agent_torch.model.wheel import Installed

Packages = Mapping[str, Installed]

_CLAIM_FILE = ".agent-torch-install"
_SCRATCH_PREFIX = "agent-torch-"
# An install sets the network's variables, and that is no reason to ask the interpreter again.
_LEFT_OUT = re.compile(r"PYTHONPATH|(PIP|UV|SSL)_.*|.*_(CA_BUNDLE|PROXY|proxy)")


def is_met(dependency: Dependency, installed: Packages) -> bool:
    """Whether the project is installed in a version that the dependency admits."""
    return dependency.name in installed and dependency.admits(installed[dependency.name].version)


def interpreter_at(python: str) -> Interpreter:
    """Inspect it without PYTHONPATH, as the agent's pip runs. No installer changes what lies there."""
    environ = {name: value for name, value in os.environ.items() if not _LEFT_OUT.fullmatch(name)}
    return inspect_interpreter(python, environ)


@attrs.define
class Claim:
    """One install's hold on an environment.

    since: when the environment was last known to be whole, by the clock of its file system.
    scratch: a private folder, for files that may hold credentials.
    was_killed: whether an earlier install is to be cleaned up after.
    is_whole: set it once nothing is half done. Otherwise the trace stays for the next install.
    """

    since: float = 0
    scratch: Path = Path()
    was_killed: bool = False
    is_whole: bool = False


@contextlib.contextmanager
def _claimed(site: Path, report: Report) -> Iterator[Claim]:
    """Wait until no other install is at work in ``site``, and keep the others out. Raises OSError."""
    try:
        private = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX)
    except OSError as error:
        raise no_temporary_folder(error) from None
    with private as scratch:
        # Where we may not write, an installer changes nothing either.
        if not os.access(site, os.W_OK):
            yield Claim(os.stat(scratch).st_mtime, Path(scratch), is_whole=True)
            return
        path, waiting = site / _CLAIM_FILE, f"waiting for another install into {site}"
        with lock(path, lambda: report(waiting)) as file:
            # An installer that outlives us then keeps the next install waiting.
            os.set_inheritable(file.fileno(), True)
            # Whoever may install here must be able to wait for it.
            with contextlib.suppress(OSError):
                path.chmod(site.stat().st_mode & 0o666)
            earlier = os.fsdecode(file.read(1 << 16)).splitlines()
            if not earlier:
                os.utime(path)
            before = path.stat()
            claim = Claim(before.st_mtime, Path(scratch), was_killed=bool(earlier))
            for folder in earlier:
                if re.fullmatch(rf"{_SCRATCH_PREFIX}\w{{8}}", os.path.basename(folder)):
                    shutil.rmtree(folder, ignore_errors=True)
            # On a full disk, cleaning up after the last install is what makes room.
            with contextlib.suppress(OSError):
                file.write(os.fsencode(f"{scratch}\n"))
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            try:
                yield claim
            finally:
                if claim.is_whole and os.name != "nt":
                    path.unlink(missing_ok=True)
                elif claim.is_whole:
                    # Windows removes no open file.
                    file.truncate(0)


class Environment:
    """The packages that one Python has. Call ``read`` after a change.

    installed: what imports, without the damaged.
    inherited: the system's packages, even those that the environment's own hide.
    damaged: the projects that ``find_damage`` has found, for as long as they are not replaced.
    claim: an empty one, unless ``claimed`` has made this.
    """

    def __init__(self, python: str) -> None:
        self.python = python
        self.damaged: set[str] = set()
        self.has_lost_packages = False
        self.claim = Claim()
        self.read()

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, python: str, report: Report) -> Iterator[Environment]:
        """Wait for any other install, and clean up after one that was killed."""
        with _claimed(interpreter_at(python).target, report) as claim:
            environment = cls(python)
            environment.claim = claim
            environment.repair(claim.since if claim.was_killed else None, report)
            yield environment

    def read(self) -> None:
        # An editable package may have added a folder to the path.
        self.interpreter = interpreter_at(self.python)
        self._dists = list(all_distributions(self.interpreter))
        self._take_stock()

    def _take_stock(self) -> None:
        packages = [dist.installed for dist in reversed(self._dists) if not dist.is_stand_in]
        self.inherited: Packages = {package.name: package for package in packages if package.inherited}
        whole = [package for package in packages if package.inherited or package.name not in self.damaged]
        self.installed: Packages = {package.name: package for package in whole}

    def own(self, names: Collection[str]) -> list[Distribution]:
        """List the distributions of these projects that are the environment's to change."""
        return [dist for dist in self._writable() if dist.installed.name in names and not dist.is_stand_in]

    def _writable(self) -> list[Distribution]:
        sites = (self.interpreter.target, Path(self.interpreter.platform_packages))
        writable = [site for site in sites if os.access(site, os.W_OK)]
        return [dist for dist in self._dists if dist.folder in writable]

    def find_damage(self, names: Collection[str] | None = None, *, counts_edits: bool = False) -> None:
        """Find the projects that are there twice or edited, and those of the stack that lack files."""
        own = self.own(self.installed if names is None else names)
        copies = collections.Counter(dist.installed.name for dist in own if not dist.is_egg)
        self.damaged |= {name for name, count in copies.items() if count > 1}
        self.damaged |= {dist.installed.name for dist in own if self._is_damaged(dist, counts_edits)}
        self._take_stock()

    def _is_damaged(self, dist: Distribution, counts_edits: bool) -> bool:
        package = dist.installed
        if package.receipt and counts_edits:
            return damage.is_edited(dist.info)
        # An image's torch is the image's business, and no index has a build of the user's own.
        is_replaceable = self.interpreter.is_virtual and has_usual_suffix(package.version)
        if not (is_replaceable and in_stack(package.name)):
            return False
        return damage.lacks_last_files(dist.info) or damage.lacks_files(dist.info)

    def repair(self, since: float | None, report: Report) -> None:
        """Remove what is half installed. ``since`` is when an install began that has failed, if one has."""
        interpreter, site = self.interpreter, self.interpreter.target
        if not os.access(site, os.W_OK):
            return
        halves = [info for info in metadata_folders(site) if damage.is_unfinished(info, interpreter, since)]
        # Stand-ins keep Poetry off the stack, and outlast an install that is killed.
        leftovers = sorted({*halves, *(dist.info for dist in self._writable() if dist.is_stand_in)})
        with self.changing():
            damage.remove_distributions(leftovers, interpreter.prefix)
            if since is not None:
                damage.remove_stashes(site, since)
        self.claim.is_whole = True
        if halves:
            self.has_lost_packages = True
            names = ", ".join(info.stem.replace("-", " ", 1) for info in halves)
            report(f"removed what an install has left half done: {names}")
        if leftovers or since is not None:
            self.read()

    def remove(self, names: Collection[str]) -> None:
        """Delete the environment's own distributions of these projects."""
        infos = [dist.info for dist in self.own(names) if not dist.is_egg]
        with self.changing():
            damage.remove_distributions(infos, self.interpreter.prefix)
        self.has_lost_packages |= bool(infos)
        self.damaged.difference_update(names)
        self._dists = [dist for dist in self._dists if dist.info not in infos]
        self._take_stock()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Leave a trace of a change that does not end, and name the disk if that is to blame."""
        was_whole, self.claim.is_whole = self.claim.is_whole, False
        try:
            yield
        except OSError as error:
            raise cannot_write(error, self.interpreter.site_packages) from None
        self.claim.is_whole = was_whole
