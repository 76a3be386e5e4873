"""Holding each package to the source that its record gives it, where only that source's pages can tell."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import attrs

from agent_torch.compat.tags import best_or_none, fitting
from agent_torch.facts.stack import EXTENSIONS, NEEDING_TORCH
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code
from agent_torch.model.line import Document, Line, Option, option_line, requirement_line
from agent_torch.model.requires import applies
from agent_torch.model.settings import Settings
from agent_torch.model.versions import has_usual_suffix
from agent_torch.model.wheel import Wheel
from agent_torch.model.worker import Worker
from agent_torch.plan.lines.pip_text import PipText, demands_hashes
from agent_torch.record.bindings import may_be_private, respelled, with_known_sources, with_lines
from agent_torch.record.locations import on_index, on_pytorch_host, relocated, source_options

if TYPE_CHECKING:
    from agent_torch.index.record_indexes import IndexAnswer, RecordIndex

# An index that has this project is a mirror or a proxy of PyPI.
_ON_EVERY_MIRROR = "pip"
# An extension's suffix names the torch that it is for, and has rules of its own.
_SUFFIX_NAMES_A_BUILD = set(NEEDING_TORCH).difference(EXTENSIONS)


class Binder:
    """Binds a record's lines to their sources.

    may_ask: whether the hosts that only the record names may be contacted. A verdict contacts none.
    """

    def __init__(self, worker: Worker, settings: Settings, *, may_ask: bool = True) -> None:
        self._worker, self._settings, self._may_ask = worker, settings, may_ask

    def bound(self, document: Document) -> Document:
        """Give each line its ``index``, or its file, if its record has a source for it."""
        if document.is_bound:
            return document
        document = with_known_sources(document, self._settings)
        if self._may_ask:
            document = self._with_first_indexes(document)
        return attrs.evolve(self._with_own_builds(document), is_bound=True)

    def for_pip(self, document: Document) -> Document:
        """Spell the bound lines so that pip, which cannot bind a name to an index, takes no namesake."""
        bound = [line for line in self._active(document) if line.index]
        if not bound:
            return document
        pip = PipText(document, is_hashed=demands_hashes(document))
        spelled = {line: self._spelled(line, document, pip) for line in bound}
        named = {option.value.rstrip("/") for option in _sources(document)}
        indexes = dict.fromkeys(line.index for line in spelled.values() if line.index)
        options = [_option_for(url, document) for url in indexes if url.rstrip("/") not in named]
        document = with_lines(document, lambda line: spelled.get(line, line))
        return attrs.evolve(document, lines=(*options, *document.lines))

    def holds_private_packages(self, option: Option, lines: Sequence[Line]) -> bool:
        """Whether a mirror of PyTorch's index may supply a listed package that is not PyTorch's."""
        listed = (line.name for line in _by_name(lines) if line.installs)
        names = [name for name in listed if may_be_private(name, option.value)]
        if not names:
            return False
        answers = self._index(option.value, is_flat=option.name == "--find-links").offers(names)
        return any(map(_may_have, answers.values()))

    def _with_first_indexes(self, document: Document) -> Document:
        """Take each listed package from the first index that has it, as uv and Poetry do."""
        for url in document.first_indexes:
            free, is_pytorchs = self._unbound(document), on_index(url, self._settings)
            if is_pytorchs:
                free = [line for line in free if may_be_private(line.name, url)]
            answers = self._index(url).offers([_ON_EVERY_MIRROR, *(line.name for line in free)])
            trouble = next((answer.trouble for answer in answers.values() if answer.trouble), "")
            may_have_all = trouble or answers[_ON_EVERY_MIRROR].is_listed
            if may_have_all and not is_pytorchs:
                return _in_the_place_of_pypi(document, url, trouble)
            document = _bound(document, {line for line in free if _may_have(answers[line.name])}, url)
        return document

    def _with_own_builds(self, document: Document) -> Document:
        """Bind each pin such as ``torch==2.8.0+acme`` to the record's index that has that build."""
        lines = (line for line in self._unbound(document) if line.name in _SUFFIX_NAMES_A_BUILD)
        special = [line for line in lines if line.pin and not has_usual_suffix(line.pin)]
        if not special:
            return document
        for option in _sources(document):
            url, is_flat = option.value, option.name == "--find-links"
            if on_index(url, self._settings) or on_pytorch_host(url):
                continue
            if is_flat:
                document = attrs.evolve(document, flat_indexes=(*document.flat_indexes, url))
            held = {line for line in special if self._may_have_build(line, url, is_flat=is_flat)}
            document = _bound(document, held, url)
            special = [line for line in special if line not in held]
        return document

    def _may_have_build(self, line: Line, url: str, *, is_flat: bool) -> bool:
        """Whether an index has the pinned build, or cannot be asked. Then no other build may stand in."""
        if not self._may_ask:
            return True
        answer = self._index(url, is_flat=is_flat).offers([line.name])[line.name]
        if answer.trouble:
            return True
        return any(wheel.version == line.pin for wheel in fitting(answer.wheels, self._worker))

    def _spelled(self, line: Line, document: Document, pip: PipText) -> Line:
        """Name the file, unless the line as it is can mean no other."""
        if line.obstacle:
            return line
        is_safe = not pip.is_loose(line)
        # An index that gets an option of its own would supply other packages too, but for their hashes.
        affects_no_other = pip.is_hashed or any(option.value == line.index for option in _sources(document))
        if is_safe and affects_no_other:
            return line
        name, index = line.name, self._index(line.index, is_flat=line.index in document.flat_indexes)
        answer = index.offers([name])[name]
        if wheel := self._best(line, answer.wheels):
            url = index.address_of(wheel) + (f"#sha256={wheel.sha256}" if wheel.sha256 else "")
            return respelled(line, requirement_line(name, url=url, extras=line.extras, marker=line.marker))
        if is_safe:
            return line
        lack = f"cannot be read ({answer.trouble})" if answer.trouble else "has no such wheel for this worker"
        raise NoBuildError(
            f"{line.cited} must come from {line.index}, which {lack}; by its name, pip could take a namesake",
            "install the record with `agent-torch install`, or give that package the URL of its file",
        )

    def _best(self, line: Line, wheels: Sequence[Wheel]) -> Wheel | None:
        """Find the newest wheel that the line allows; for a lock, the very file."""
        if line.file:
            wheel = next((wheel for wheel in wheels if wheel.filename == line.file.place), None)
            return attrs.evolve(wheel, sha256=line.file.sha256) if wheel else None
        wheels = fitting(wheels, self._worker)
        newest = max(line.dependency.versions.filter(wheel.version for wheel in wheels), default=None)
        return best_or_none([wheel for wheel in wheels if wheel.version == newest], self._worker)

    def _active(self, document: Document) -> list[Line]:
        return [line for line in document.flattened() if applies(line.marker, self._worker) is not False]

    def _unbound(self, document: Document) -> list[Line]:
        return [line for line in _by_name(self._active(document)) if not line.index]

    def _index(self, url: str, *, is_flat: bool = False) -> RecordIndex:
        # Most records name no index of their own.
        from agent_torch.index.record_indexes import RecordIndex

        return RecordIndex(url, self._settings, is_flat=is_flat)


def _sources(document: Document) -> list[Option]:
    return source_options(relocated(line) for line in document.flattened() if line.is_options)


def _by_name(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if line.name and not line.url]


def _may_have(answer: IndexAnswer) -> bool:
    return answer.is_listed or bool(answer.trouble)


def _bound(document: Document, lines: set[Line], index: str) -> Document:
    return with_lines(document, lambda line: attrs.evolve(line, index=index) if line in lines else line)


def _option_for(url: str, document: Document) -> Line:
    line = option_line(Option("--find-links" if url in document.flat_indexes else "--extra-index-url", url))
    return attrs.evolve(line, text=line.code, location=document.origin)


def _in_the_place_of_pypi(document: Document, url: str, trouble: str) -> Document:
    """Make an index the main one: it has every package, or nothing tells which it lacks."""
    extra = _option_for(url, document)
    main = respelled(extra, option_line(Option("--index-url", url)))
    lines = (main if line == extra else line for line in document.lines if not line.values("--index-url"))
    findings = list(document.findings)
    if trouble:
        message = f"cannot read {url} ({trouble}), so it takes the place of PyPI for every package"
        findings.append(Code.INDEX_FALLBACK.warning(message))
    return attrs.evolve(document, lines=tuple(lines), findings=tuple(findings))
