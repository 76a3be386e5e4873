"""One install at a time in an environment, and a trace of one that did not end.

The claim is a locked file in site-packages, which its holder removes. The system unlocks it when the holder
dies, so a file that is there and free tells of an install that was killed, and when that began.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Iterator

import attrs

from agent_torch.environment.locks import lock
from agent_torch.environment.programs import no_temporary_folder
from agent_torch.model.findings import Report

CLAIM_FILE = ".agent-torch-install"
_SCRATCH_PREFIX = "agent-torch-"


@attrs.define
class Claim:
    """One install's hold on an environment.

    since: when the environment was last known to be whole, by the clock of its file system.
    scratch: a private folder, for files that may hold credentials.
    was_killed: whether an earlier install is to be cleaned up after.
    is_whole: set it once nothing is half done. Otherwise the trace stays for the next install.
    """

    since: float
    scratch: Path
    was_killed: bool = False
    is_whole: bool = False


@contextlib.contextmanager
def claimed(site: Path, report: Report) -> Iterator[Claim]:
    """Wait until no other install is at work in ``site``, and keep the others out. Raises OSError."""
    try:
        private = tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX)
    except OSError as error:
        raise no_temporary_folder(error) from None
    with private as scratch:
        # Where we may not write, an installer changes nothing either.
        if not os.access(site, os.W_OK):
            yield Claim(os.stat(scratch).st_mtime, Path(scratch))
            return
        path, waiting = site / CLAIM_FILE, f"waiting for another install into {site}"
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
