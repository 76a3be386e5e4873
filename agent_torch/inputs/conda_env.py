"""conda's ``environment.yml`` and its list exports."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence
from urllib.parse import unquote

import attrs
from packaging.utils import canonicalize_name

from agent_torch.facts.conda import Counterpart, counterpart
from agent_torch.inputs.project_lines import named_line
from agent_torch.inputs.requirements_txt import read_requirements_txt
from agent_torch.inputs.sections import Section
from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError
from agent_torch.model.findings import Code
from agent_torch.model.line import Document
from agent_torch.model.versions import CPU, Backend, parse_versions

_SPEC = re.compile(r"(?:\S*::)?(?P<name>[\w.-]+)\s*(?P<rest>[^\[]*)(?:\[(?P<keys>.*)\])?")
_FILE = re.compile(
    r"\S*/(?P<name>[\w.-]+)-(?P<version>[^-/]+)-(?P<build>[^-/]+)\.(?:conda|tar\.bz2)(?:#\S*)?"
)
# In pytorch's and conda-forge's build strings: py3.8_cuda10.2_cudnn7.6.5_0, py38_cu102, cuda120py311h1.
_CUDA_BUILD = re.compile(r"(?<![a-z])cu(?:da)?(\d{1,2})\.?(\d)(?!\d)")
# An option, a marker, a named URL or a checkout.
_PIPS_ALONE = re.compile(r"^-|\s--|;|\s@|^git\+")
_TOOLKITS = ("pytorch-cuda", "cudatoolkit", "cuda-version")
_BY_PIP = "pypi"


class _Spec(NamedTuple):
    """``versions`` is in pip's spelling."""

    name: str
    versions: str = ""
    build: str = ""


def read_environment(table: Section, folder: Path | None) -> Document:
    specs, pip = [], []
    for item in table.items("dependencies"):
        if isinstance(item, str):
            specs.append(item)
            continue
        if set(item) != {"pip"}:
            raise table.error("dependencies", "may hold only packages and a `pip` list")
        pip += item.texts("pip")
    return _document([_spec(text, table.origin) for text in specs if text], pip, table.origin, folder)


def read_export(text: str, origin: str, folder: Path | None) -> Document:
    """Read what ``conda list`` prints: plain, with ``--export``, or with ``--explicit``."""
    specs = []
    for line in (each.strip() for each in text.splitlines()):
        if not line or line.startswith(("#", "@")):
            continue
        code = line.partition(" #")[0]
        if _PIPS_ALONE.search(code):
            raise InputError(
                f"{origin} is a list of conda's, but this line is pip's: {excerpt(code)}",
                "keep to one format, or put pip's lines in the `pip` list of an environment.yml",
            )
        # The plain list has the channel in a fourth column.
        specs.append(_spec(" ".join(code.split()[:3]), origin))
    pip = [spec.name + spec.versions for spec in specs if spec.build.startswith(_BY_PIP)]
    return _document([spec for spec in specs if not spec.build.startswith(_BY_PIP)], pip, origin, folder)


def with_conda_list(document: Document, text: str) -> Document:
    """Add a task's conda packages to its pip requirements."""
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return _joined([_spec(line, document.origin) for line in lines if line], document, document.origin)


def _document(specs: Sequence[_Spec], pip: Sequence[str], origin: str, folder: Path | None) -> Document:
    return _joined(specs, read_requirements_txt("\n".join(pip), f"{origin} (pip)", folder), origin)


def _joined(specs: Sequence[_Spec], by_pip: Document, origin: str) -> Document:
    # pip ran last, so its version is the one that was imported.
    taken = {line.name for line in by_pip.flattened() if line.installs}
    lines, left_out = [], []
    for spec in specs:
        project = counterpart(spec.name, spec.build)
        if project is None:
            left_out.append(spec.name)
        elif project.name not in taken:
            taken.add(project.name)
            line = named_line(project.name, _versions_on_pypi(spec, project), origin)
            lines.append(attrs.evolve(line, text=line.code, location=origin))

    findings = list(by_pip.findings)
    if names := [name.lstrip("-") for name in left_out if name != "pip"]:
        findings.append(
            Code.LINE_UNCHECKED.note(f"left out, as only conda can supply them: {', '.join(names)}")
        )
    return attrs.evolve(
        by_pip,
        lines=(*lines, *by_pip.lines),
        origin=origin,
        findings=tuple(findings),
        recorded=next(_backends(specs), None),
    )


def _spec(text: str, origin: str) -> _Spec:
    """Read ``numpy``, ``numpy>=1.2``, ``numpy=1.26=py311_0``, ``numpy 1.26.* py311_0`` and their like."""
    if file := _FILE.fullmatch(unquote(text)):
        text = f"{file['name']}={file['version']}={file['build']}"
    found = _SPEC.fullmatch(text)
    if not found:
        raise InputError(
            f"{origin}: cannot read the conda package `{excerpt(text)}`", "write it like `numpy=1.26`"
        )
    rest = re.sub(r"([<>=!~,|])\s+|\s+(?=[,|])", r"\1", found["rest"].strip())
    version, _, build = re.sub(r"(?<=[\w*])=", " ", rest, count=1).partition(" ")
    keys = dict(re.findall(r"""(\w+)=['"]?([^'"\]]+?)['"]?(?:,\s*(?=\w+=)|$)""", found["keys"] or ""))
    version, build = keys.get("version", version), keys.get("build", build)
    return _Spec(canonicalize_name(found["name"]), _pep440(version, build), build)


def _pep440(version: str, build: str) -> str:
    """Respell a version. One that pip cannot read, such as ``9d`` or ``1.2|1.3``, admits any."""
    bare = version.lstrip("=")
    if bare[:1].isdigit() and not re.search("[,<>]", bare):
        # conda's `=1.2` is a prefix. With a build or a third number, it means one release.
        is_exact = version.startswith("==") or (build and "*" not in build) or bare.count(".") > 1
        version = f"=={bare}" if is_exact and "*" not in bare else f"=={bare.rstrip('.*')}.*"
    try:
        parse_versions(version)
    except ValueError:
        return ""
    return version


def _versions_on_pypi(spec: _Spec, project: Counterpart) -> str:
    if project.numbering == "longer":
        return re.sub(r"^(==[\d.]*\d)$", r"\1.*", spec.versions)
    return spec.versions if project.numbering == "same" else ""


def _backends(specs: Sequence[_Spec]) -> Iterator[Backend]:
    """What tells the recorded build, the surest first."""
    for build in (spec.build for spec in specs if spec.name in ("pytorch", "torchvision")):
        if cuda := _CUDA_BUILD.search(build):
            yield Backend("cuda", (int(cuda[1]), int(cuda[2])))
        elif "cpu" in build:
            yield CPU
    versions = {spec.name: spec.versions for spec in specs}
    if "cpuonly" in versions or "pytorch-cpu" in versions:
        yield CPU
    for name in _TOOLKITS:
        if toolkit := re.match(r"==(\d{1,2})\.(\d)\b", versions.get(name, "")):
            yield Backend("cuda", (int(toolkit[1]), int(toolkit[2])))
