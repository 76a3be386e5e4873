"""The plan: a record, rewritten for one worker. The text, the JSON and the agent's log are views of it.

``pipeline`` makes one, in three steps: ``choice`` finds the stack that runs, ``lines`` rewrites each line to
suit it, and ``binder`` holds each package to the source that its record gives it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping

import attrs

from agent_torch.model.choice import Build, Candidate, Choice, Rejection, Request, Source
from agent_torch.model.credentials import has_secrets, hide_credentials
from agent_torch.model.entry import Action, Entry, Step
from agent_torch.model.errors import InputError
from agent_torch.model.files import store_text
from agent_torch.model.findings import Code, Finding, Level, abridged, messages
from agent_torch.model.line import Document, Line
from agent_torch.model.wheel import Installed, Origin
from agent_torch.model.worker import Worker
from agent_torch.plan.lines.pip_text import PipText

PLAN_FORMAT = 1

_SOURCES = {
    Source.PYPI: "from PyPI",
    Source.OWN: "your own, kept",
    Source.INSTALLED: "installed already",
    Source.BUILD: "built from source",
}
_ORIGINS = {Origin.TABLE: "from the static table", Origin.FIND_LINKS: "from find_links"}


@attrs.frozen(kw_only=True, slots=False)
class Plan:
    """What becomes of each line of a list on one worker, and why.

    entries: in pip's order, with the lines of included files in place, and then the added ones.
    choice: None where nothing is known to need torch.
    is_resolved: whether a check has followed all that the lines need.
    cache_dir: where ``text`` keeps a rewritten constraints file.
    """

    worker: Worker
    entries: tuple[Entry, ...] = attrs.field(default=(), repr=False)
    choice: Choice | None = None
    findings: tuple[Finding, ...] = ()
    is_resolved: bool = False
    request: Request = attrs.field(factory=lambda: Request(requirements={}), eq=False, repr=False)
    document: Document = attrs.field(factory=Document, eq=False, repr=False)
    cache_dir: str = attrs.field(default="", eq=False, repr=False)

    @functools.cached_property
    def text(self) -> str:
        """The rewritten requirements."""
        return self._pip_text.write(self._store_constraints)

    @property
    def warnings(self) -> tuple[str, ...]:
        return messages(self.findings, Level.WARNING)

    @property
    def notes(self) -> tuple[str, ...]:
        return messages(self.findings, Level.NOTE)

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return self.choice.candidates if self.choice else ()

    @property
    def chosen_names(self) -> set[str]:
        return {candidate.name for candidate in self.candidates}

    @property
    def kept(self) -> Mapping[str, Installed]:
        """The installed packages of the stack that the choice keeps."""
        return {candidate.name: candidate.kept for candidate in self.candidates if candidate.kept}

    def candidate(self, name: str) -> Candidate | None:
        return self.choice.candidate(name) if self.choice else None

    @property
    def spares(self) -> tuple[Candidate, ...]:
        return self.choice.spares if self.choice else ()

    @property
    def build(self) -> Build | None:
        return self.choice.build if self.choice else None

    @property
    def lines(self) -> list[Line]:
        """What an installer is given, of the lines that apply on the worker."""
        return [entry.line for entry in self.entries if entry.line and entry.applies]

    @property
    def changes(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.action is not Action.KEPT]

    @property
    def may_hide_torch(self) -> bool:
        """Whether no torch is known of, and yet a package or a file that was not read may bring one."""
        if self.choice:
            return False
        if self.document.hides_torch:
            return True
        lists_everything = self.document.is_closed or self.request.hash_locked
        if lists_everything or self.is_resolved:
            return False
        return any(line.installs or line.values("--requirement") for line in self.lines)

    def with_findings(self, *findings: Finding) -> Plan:
        return attrs.evolve(self, findings=tuple(dict.fromkeys([*self.findings, *findings])))

    def outcome_json(self) -> dict[str, Any]:
        """Give the keys that tell what the worker gets, which ``matrix`` shows too."""
        backend = self.choice.backend if self.choice else None
        return {
            "worker": self.worker.to_json(),
            "backend": str(backend) if backend else None,
            "xla_device": self.choice.xla_device if self.choice else None,
            "packages": list(map(_candidate_json, self.candidates)),
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "findings": [finding.to_json() for finding in self.findings],
        }

    def to_json(self) -> Mapping[str, Any]:
        rejected = self.choice.rejected if self.choice else ()
        return {
            "format": PLAN_FORMAT,
            **self.outcome_json(),
            "changes": list(map(_change_json, self.changes)),
            "rejected": [
                {"build": lost.name, "cause": lost.cause.value, "reason": lost.reason} for lost in rejected
            ],
            "requirements": hide_credentials(self.text),
        }

    def text_findings(self) -> Iterator[Finding]:
        """Tell where ``text`` does less than an install would, or cannot use the cache."""
        yield from self._pip_text.findings()
        changed = (entry.original for entry in self.changes if entry.original)
        if any(line.constraint for line in changed) and not _is_writable(self._constraints_folder):
            yield Code.CACHE_UNUSABLE.note(
                f"cannot write in {self._constraints_folder}; the constraints file goes to a temporary folder"
            )

    @property
    def _pip_text(self) -> PipText:
        return PipText(self.document, self.entries, is_hashed=self.request.hash_locked)

    @property
    def _constraints_folder(self) -> Path:
        return Path(self.cache_dir).expanduser().absolute() / "constraints"

    def _store_constraints(self, text: str) -> str:
        """Save a rewritten constraints file. Returns its URL."""
        if has_secrets(text):
            raise InputError(
                "a constraints file must be rewritten, but it holds credentials, which we never store",
                "move them to netrc, or write them as ${VARIABLES}",
            )
        with contextlib.suppress(OSError):
            return store_text(self._constraints_folder, text, ".txt")
        import tempfile

        try:
            # Anyone could lay a folder of a fixed name in wait.
            return store_text(Path(tempfile.mkdtemp(prefix="agent-torch.constraints-")), text, ".txt")
        except OSError as error:
            places = f"in {self.cache_dir} or in a temporary folder"
            raise InputError(
                f"cannot store the rewritten constraints {places}: {error.strerror}",
                "set cache_dir to a folder that can be written",
            ) from None


def _is_writable(folder: Path) -> bool:
    """Whether a file could be written in a folder, which may have to be made first."""
    import shutil

    nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK):
        return False
    return shutil.disk_usage(nearest).free > 0


def _candidate_json(candidate: Candidate) -> Mapping[str, Any]:
    return {
        "name": candidate.name,
        "version": str(candidate.version) if candidate.version else None,
        "source": candidate.source.value,
        "url": hide_credentials(candidate.wheel.url) if candidate.wheel else None,
        "sha256": candidate.wheel.sha256 if candidate.wheel else None,
        "added": candidate.added,
    }


def _change_json(entry: Entry) -> Mapping[str, Any]:
    before, after = entry.original, entry.line
    return {
        "action": entry.action.value,
        "name": entry.name or None,
        "location": before.location if before else None,
        "before": hide_credentials(before.requirement) if before else None,
        "after": hide_credentials(after.requirement) if after else None,
        "reason": entry.reason,
    }


def summary(plan: Plan) -> list[str]:
    """Tell people what the worker gets, what else has changed, and the findings, warnings last."""
    lines = [f"worker: {plan.worker}", *(f"  {_described(candidate)}" for candidate in plan.candidates)]
    if not plan.candidates:
        lines.append("nothing of the torch family is listed")
    if spares := [candidate.name for candidate in plan.spares]:
        names = abridged(spares, 2)
        lines.append(f"  not for this worker's GPUs, and left out by `install` and the agent: {names}")
    others = _other_changes(plan)
    if dropped := [entry.original for entry in others if entry.original and not entry.line]:
        lines.append(f"  dropped {abridged([line.name or line.requirement for line in dropped])}")
    lines += [f"  {entry.line.requirement}: {entry.reason}" for entry in others if entry.line]
    lines += map(str, sorted(plan.findings, key=lambda finding: finding.level is Level.WARNING))
    return list(map(hide_credentials, lines))


def explanation(rejected: Iterable[Rejection]) -> list[str]:
    """Tell people why each of the other builds has lost."""
    return [hide_credentials(f"not {rejection.name}: {rejection.reason}") for rejection in rejected]


def _other_changes(plan: Plan) -> list[Entry]:
    """List the changes that neither the chosen packages nor a finding tell of."""
    chosen = plan.chosen_names
    changes = (entry for entry in plan.changes if entry.name not in chosen)
    return [entry for entry in changes if entry.stage is not Step.SPARE and not entry.is_mended]


def _described(candidate: Candidate) -> str:
    details = [_SOURCES.get(candidate.source)]
    if candidate.page:
        details.append(f"from {candidate.page}")
    if wheel := candidate.download:
        if wheel.backend and not wheel.version.local:
            details.append(str(wheel.backend))
        details.append(_ORIGINS.get(wheel.origin))
    if candidate.added:
        details.append("added")
    return f"{candidate} ({', '.join(filter(None, details))})" if any(details) else str(candidate)
