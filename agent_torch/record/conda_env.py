"""conda's ``environment.yml``, and the lists that conda, micromamba and conda-lock print."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence
from urllib.parse import unquote

import attrs
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from agent_torch.facts import conda
from agent_torch.facts.stack import FAMILY
from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code, abridged
from agent_torch.model.line import Document, Line, Provenance
from agent_torch.model.python_choice import RecordedPython
from agent_torch.model.versions import CPU, Backend, numbers, parse_versions
from agent_torch.record.project_lines import located, named_line, with_marker
from agent_torch.record.requirements_txt import read_requirements_txt
from agent_torch.record.sections import Section

_SPEC = re.compile(r"(?:(?P<channel>\S*)::)?(?P<name>[\w.-]+)\s*(?P<rest>[^\[]*)(?:\[(?P<keys>.*)\])?")
_STEM = r"(?P<name>[\w.-]+)-(?P<version>[^-/=\s]+)-(?P<build>[^-/=\s]+)"
_FILE = re.compile(rf"(?P<channel>\S*)/{_STEM}\.(?:conda|tar\.bz2)(?:#\S*)?")
# `conda list --canonical`. The digit tells it from a name with hyphens.
_CANONICAL = re.compile(rf"(?P<channel>\S+/[\w-]+)::(?=\S+-\d[^-]*-[^-]+$){_STEM}")
_KEY = re.compile(r"""(\w+)=['"]?([^'"\]]+?)['"]?(?:,\s*(?=\w+=)|$)""")
_SERIES = re.compile(r"=?((?:\d{1,9}\.)*)(\d{1,9})(?:\.?\*)?")
_MAX_LENGTH = 1000
_MAX_GAP = 20

# In pytorch's and conda-forge's build strings: py3.8_cuda10.2_cudnn7.6.5_0, py38_cu102, cuda120py311h1.
_CUDA_BUILD = re.compile(r"(?<![a-z])cu(?:da)?(\d{1,2})\.?(\d)(?!\d)")
# An option, a marker, a named URL or a checkout.
_PIPS_ALONE = re.compile(r"^-|\s--|;|\s@|^git\+")
_LOCKED_FOR_PIP = re.compile(r"# pip (\S+(?: @ |===?)\S.*)")
# A comment, a header, a rule or a blank line.
_NO_PACKAGE = re.compile(r"#.*|@EXPLICIT|Name\s+Version\s+Build(\s+Channel)?|\W*")
_SELECTORS = {
    "sel(win)": 'sys_platform == "win32"',
    "sel(unix)": 'sys_platform != "win32"',
    "sel(linux)": 'sys_platform == "linux"',
    "sel(osx)": 'sys_platform == "darwin"',
}


class Spec(NamedTuple):
    """One package of conda's. ``version`` is in conda's spelling; ``channel`` is one that it is bound to."""

    name: str
    version: str = ""
    build: str = ""
    channel: str = ""
    marker: str = ""

    @property
    def is_pips(self) -> bool:
        """Whether pip has installed it, and conda only lists it."""
        return self.build.startswith(("<pip>", "pypi"))

    @property
    def is_private(self) -> bool:
        return bool(self.channel) and not conda.is_public_channel(self.channel)

    @property
    def project(self) -> conda.Counterpart | None:
        """What pip installs in its place; None if conda alone can supply it."""
        return conda.counterpart(self.name, self.build)

    @property
    def versions(self) -> str | None:
        """Its versions in pip's spelling. None for one that pip cannot read, such as ``9d``."""
        choices = self.version.split("|")
        versions = _span(choices) or ",".join(map(self._clause, choices[-1].strip("()").split(",")))
        try:
            parse_versions(versions)
        except ValueError:
            return None
        return versions

    @property
    def release(self) -> Version | None:
        """The release that it was recorded with. ClearML writes that after ``==`` or ``~=``."""
        try:
            return Version(self.version_part(r"[=~]=(.*?)(\.\*)?"))
        except InvalidVersion:
            return None

    def version_part(self, pattern: str) -> str:
        """Return the first group of a pattern that matches its ``versions``; or nothing."""
        found = re.fullmatch(pattern, self.versions or "")
        return found[1] if found else ""

    def _clause(self, clause: str) -> str:
        bare = clause.lstrip("=")
        if bare == "*":
            return ""
        if not bare[:1].isalnum():
            return bare
        # conda's `=1.2` is a prefix. With a build or a third number, it means one release.
        names_a_build = self.build and "*" not in self.build
        is_a_prefix = not names_a_build and re.fullmatch(r"=?\d+(\.\d+)?", clause)
        return f"=={bare.rstrip('.*')}.*" if is_a_prefix or "*" in bare else f"=={bare}"


def read_spec(text: str, origin: str) -> Spec:
    """Read ``numpy``, ``numpy>=1.2``, ``numpy=1.26=py311_0``, ``numpy 1.26.* py311_0`` and their like."""
    if len(text) > _MAX_LENGTH:
        raise _unreadable(text, origin)
    if file := _FILE.fullmatch(unquote(text)) or _CANONICAL.fullmatch(text):
        return Spec(canonicalize_name(file["name"]), file["version"], file["build"], file["channel"])
    found = _SPEC.fullmatch(text)
    if not found:
        raise _unreadable(text, origin)
    prefix, name, rest, in_brackets = found.groups("")
    rest = re.sub(r"([<>=!~,|])\s+|\s+(?=[,|])", r"\1", rest.strip())
    # Only a table has the channel, in a fourth column.
    version, build, channel, *more = [*re.sub(r"(?<=[\w*])=", " ", rest, count=1).split(), "", "", ""]
    if any(more) or not re.fullmatch(r"([<>=!~(*\d][\w.*+!<>=~,|()]*|[\w.]*\d[\w.]*)?", version):
        raise _unreadable(text, origin)
    keys = dict(_KEY.findall(in_brackets))
    return Spec(
        name=canonicalize_name(name),
        version=keys.get("version", version).replace(" ", ""),
        build=keys.get("build", build),
        channel=keys.get("channel", prefix or channel),
    )


def _span(choices: Sequence[str]) -> str | None:
    """Spell ``2.1|2.3`` as ``>=2.1,<2.4,!=2.2.*``. pip has no "or", so of other choices the last counts."""
    series = list(filter(None, map(_SERIES.fullmatch, choices)))
    if len(choices) < 2 or len(series) < len(choices):
        return None
    stem, *other_stems = {found[1] for found in series}
    ends = {int(found[2]) for found in series}
    first, last = min(ends), max(ends)
    if other_stems or last - first > _MAX_GAP:
        return None
    gaps = [f"!={stem}{number}.*" for number in range(first, last) if number not in ends]
    return ",".join([f">={stem}{first}", f"<{stem}{last + 1}", *gaps])


def _unreadable(text: str, origin: str) -> InputError:
    return InputError(
        f"{origin}: cannot read the conda package `{excerpt(text)}`", "write it like `numpy=1.26`"
    )


def read_environment(table: Section, folder: Path | None, _: object) -> Document:
    """Read an ``environment.yml``, which has no extras or groups to select."""
    specs, pip = [], []
    for item in table.items("dependencies"):
        if isinstance(item, str):
            specs += [read_spec(item, table.origin)] if item else []
            continue
        if not set(item) <= {"pip", *_SELECTORS}:
            raise table.error("dependencies", "may hold only packages and a `pip` list")
        pip += item.texts("pip")
        for selector, marker in _SELECTORS.items():
            specs += [read_spec(text, table.origin)._replace(marker=marker) for text in item.texts(selector)]
    return _document(specs, pip, table.origin, folder, table.texts("channels"))


def read_export(text: str, origin: str, folder: Path | None) -> Document:
    """Read a list that has one package on each line: a table, specs, or the addresses of files."""
    specs, pip = [], []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if locked := _LOCKED_FOR_PIP.fullmatch(line):
            pip.append(locked[1])
        if _NO_PACKAGE.fullmatch(line):
            continue
        code = line.partition(" #")[0]
        if _PIPS_ALONE.search(code):
            raise InputError(
                f"{origin} is a list of conda's, but this line is pip's: {excerpt(code)}",
                "keep to one format, or put pip's lines in the `pip` list of an environment.yml",
            )
        specs.append(read_spec(code, f"{origin}:{number}"))
    return _document(specs, pip, origin, folder)


def read_rows(rows: Sequence[Section], origin: str, folder: Path | None) -> Document:
    """Read what ``conda list --json`` prints."""
    specs = [
        Spec(row.name, row.text("version"), row.text("build_string"), row.first_text("base_url", "channel"))
        for row in rows
    ]
    return _document(specs, [], origin, folder)


def with_conda_list(document: Document, text: str) -> Document:
    """Add a task's conda packages to its pip requirements, but for those that only its worker can judge."""
    specs = [read_spec(line, document.origin) for line in _without_comments(text)]
    specs = [spec for spec in specs if spec.versions is not None and not spec.is_private]
    return _joined(specs, document, document.origin)


def with_condas_pins(document: Document, text: str) -> Document:
    """Mark the pins that a task's conda list repeats. An agent without conda installs no more of that."""
    specs = []
    for line in _without_comments(text):
        # Such an agent never reads the line, so it is no reason to fail.
        with contextlib.suppress(InputError):
            specs.append(read_spec(line, document.origin))
    specs = [spec for spec in specs if not (spec.is_pips or spec.is_private)]
    return attrs.evolve(document, lines=tuple(_with_condas_marked(document.lines, specs)))


def _without_comments(text: str) -> Iterator[str]:
    return filter(None, (line.partition("#")[0].strip() for line in text.splitlines()))


def _document(
    specs: Sequence[Spec], pip: Sequence[str], origin: str, folder: Path | None, channels: Sequence[str] = ()
) -> Document:
    pip = [*pip, *(f"{spec.name}=={spec.version.lstrip('=')}" for spec in specs if spec.is_pips)]
    by_pip = read_requirements_txt("\n".join(map(conda.as_pip_names_it, pip)), f"{origin} (pip)", folder)
    return _joined([spec for spec in specs if not spec.is_pips], by_pip, origin, channels)


def _joined(specs: Sequence[Spec], by_pip: Document, origin: str, channels: Sequence[str] = ()) -> Document:
    """Put the lines for conda's packages before those of the pip list."""
    # pip ran last, so its version is the one that was imported.
    taken = _counterparts(specs, without={line.name for line in by_pip.flattened() if line.installs})
    _check_channels(taken, channels, origin)
    lines = dict.fromkeys(_line(spec, project, origin) for spec, project in taken.items())

    # A range names no release.
    pythons = (spec.version_part(r"==(3\.\d{1,2})(\.[\w.*]+)?") for spec in specs if spec.name == "python")
    release = next(pythons, "")
    # A task's own interpreter comes first.
    keeps_python = by_pip.recorded_python.names_a_release or not release

    findings, supplied = list(by_pip.findings), ("pip", "python") if release else ("pip",)
    left_out = [spec.name for spec in specs if spec.project is None]
    if names := [name.lstrip("-") for name in left_out if name not in supplied]:
        findings.append(
            Code.LINE_UNCHECKED.note(f"left out, as only conda can supply them: {', '.join(names)}")
        )
    return attrs.evolve(
        by_pip,
        lines=(*lines, *_with_condas_marked(by_pip.lines, specs)),
        origin=origin,
        findings=tuple(findings),
        recorded=next(_backends(specs), None),
        recorded_python=by_pip.recorded_python if keeps_python else RecordedPython(release),
    )


def _counterparts(specs: Sequence[Spec], without: Collection[str]) -> dict[Spec, conda.Counterpart]:
    """Find the project on PyPI for each package that has one."""
    projects = {spec: project for spec in specs if (project := spec.project)}
    for_gpu = dict(_gpu_counterparts(projects))
    taken = {}
    # Several of conda's packages may be parts of one project, as numpy and numpy-base are.
    first_parts: dict[str, str] = {}
    for spec, plain in projects.items():
        project = for_gpu.get(plain.name, plain)
        if project.name not in without and first_parts.setdefault(project.name, spec.name) == spec.name:
            taken[spec] = project
    return taken


def _gpu_counterparts(projects: Mapping[Spec, conda.Counterpart]) -> Iterator[tuple[str, conda.Counterpart]]:
    """Find the projects whose GPU build has a name of its own on PyPI, and was the recorded one."""
    for spec, project in projects.items():
        if spec.name.endswith("-gpu") or re.search("gpu|cuda", spec.build):
            versions = (part.versions for part, whole in projects.items() if whole == project)
            if for_gpu := conda.gpu_counterpart(project.name, next(filter(None, versions), "")):
                yield project.name, for_gpu


def _with_condas_marked(lines: Sequence[Line], specs: Sequence[Spec]) -> Iterator[Line]:
    """Mark the pins of the pip list that only repeat conda's, as older exports have them."""
    pinned = (spec for spec in specs if spec.release)
    pins = {(spec.project.name if spec.project else spec.name, spec.release) for spec in pinned}
    for line in lines:
        is_repeated = (line.name, line.pin) in pins
        yield attrs.evolve(line, provenance=Provenance.CONDA_PYTHON) if is_repeated else line


def _check_channels(taken: Mapping[Spec, conda.Counterpart], channels: Sequence[str], origin: str) -> None:
    """Raise InputError where a package of the same name on PyPI may be a stranger's."""
    into_pips = "list it under `pip`, with the index or the URL that has it"
    if bound := [spec for spec in taken if spec.is_private]:
        raise InputError(
            f"{origin} takes {abridged([spec.name for spec in bound])} from the channel "
            f"{_shown(bound[0].channel)}, for which PyPI cannot stand in",
            into_pips,
        )
    private = [channel for channel in channels if not conda.is_public_channel(channel)]
    free = [spec.name for spec, project in taken.items() if not spec.channel and project.name not in FAMILY]
    if private and free:
        raise InputError(
            f"{origin} may take {abridged(free)} from the channel {_shown(private[0])}, "
            "for which PyPI cannot stand in",
            f"if a package is from there, {into_pips}",
            "then remove that channel, or bind the others to theirs, as in conda-forge::numpy",
        )


def _shown(channel: str) -> str:
    """Hide the token that conda keeps in a channel's path."""
    return excerpt(re.sub(r"/t/[^/]+", "/t/****", channel))


def _line(spec: Spec, project: conda.Counterpart, origin: str) -> Line:
    versions = "" if project.numbering == "other" else spec.versions
    if versions is None:
        raise InputError(
            f"{origin}: pip has no such version as `{excerpt(spec.version)}` of {spec.name}",
            "write it as PyPI does, or leave the version out",
        )
    if project.numbering == "longer":
        versions = re.sub(r"^(==[\d.]*\d)$", r"\1.*", versions)
    line = with_marker(named_line(project.name, versions, origin, extras=project.extras), spec.marker)
    is_python = "py" in spec.build or conda.is_known_to_be_python(spec.name)
    provenance = Provenance.CONDA_PYTHON if is_python else Provenance.CONDA
    return located(line, origin, provenance=provenance)


def _backends(specs: Sequence[Spec]) -> Iterator[Backend]:
    """Yield each back end that the packages point to, by the surest sign first."""
    signs = conda.build_signs()
    for build in (spec.build for spec in specs if spec.name in signs.by_build_string):
        if cuda := _CUDA_BUILD.search(build):
            yield Backend("cuda", (int(cuda[1]), int(cuda[2])))
        elif "cpu" in build:
            yield CPU
    by_name = {spec.name: spec for spec in specs}
    if any(name in by_name for name in signs.of_cpu):
        yield CPU
    for spec in (by_name[name] for name in signs.toolkits if name in by_name):
        if toolkit := spec.version_part(r"==(\d{1,2}\.\d)\b.*"):
            yield Backend("cuda", numbers(toolkit))
