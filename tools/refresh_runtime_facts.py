"""Read from PyPI what torch's runtime packages need, and the hashes of their wheels.

    python tools/refresh_runtime_facts.py

Needs Python 3.11 with packaging, uv and pip 25.3 or later. It starts from the releases in releases.json,
the builds in runtime_builds.json and the libtpu pins in xla.json, follows their dependencies, and
rewrites runtime_packages.json and runtime_wheels.txt. Packages that those files have are not asked again.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import tomllib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

FACTS = Path(__file__).resolve().parent.parent / "agent_torch" / "data" / "facts"
PACKAGES, WHEELS = FACTS / "runtime_packages.json", FACTS / "runtime_wheels.txt"
ABOUT = {
    "about": "Requires-Dist and Requires-Python of PyPI's torch and of all that torch's builds depend on, "
    "without the extras that nothing asks for. Written by tools/refresh_runtime_facts.py.",
    "sources": ["PyPI's wheel metadata"],
}
FIRST_TORCH = Version("1.13")
# A range is resolved for the oldest Python that can have it, so that the answer serves them all.
PYTHONS_FOR_RANGES = ("3.8", "3.9", "3.10", "3.11")
PYTHONS_FOR_PINS = ("3.11", "3.13")
PLATFORMS = (
    *(f"manylinux_2_{minor}_x86_64" for minor in range(39, 4, -1)),
    *("manylinux2014_x86_64", "manylinux2010_x86_64", "manylinux1_x86_64", "win_amd64"),
)
SERVED = re.compile(r"-(py[23.py]*|cp3\d+)-[^-]+-(any|win_amd64|manylinux[^-]*(x86_64|aarch64))\.whl")
ON_LINUX = re.compile(r'(platform_system == "Linux"|platform_machine == "x86_64")( and |$)')


def main():
    packages = json.loads(PACKAGES.read_text())["packages"] if PACKAGES.exists() else {}
    wheels = dict(line.split() for line in WHEELS.read_text().splitlines()) if WHEELS.exists() else {}
    wanted = {Requirement(line) for line in roots()}
    while missing := missing_from(packages, wanted):
        # Pins first: they satisfy most of the ranges.
        missing = [each for each in missing if is_pin(each)] or missing
        print(f"reading the metadata of {len(missing)} packages", file=sys.stderr)
        packages.update(in_batches(metadata, missing))
    rows = (f"    {json.dumps(pin)}: {json.dumps(packages[pin])}" for pin in sorted(packages, key=order))
    head = json.dumps(ABOUT, indent=2).rstrip("}\n")
    PACKAGES.write_text(head + ',\n  "packages": {\n' + ",\n".join(rows) + "\n  }\n}\n")

    hashed = {pin_of(filename) for filename in wheels}
    unhashed = [pin for pin in packages if pin not in hashed and not pin.startswith("torch==")]
    for python in PYTHONS_FOR_RANGES:
        pins = [Requirement(pin) for pin in unhashed if oldest_python(packages[pin]) == python]
        wheels.update(in_batches(functools.partial(hashes, python), pins))
    WHEELS.write_text("".join(f"{name} {wheels[name]}\n" for name in sorted(wheels)))


def roots():
    releases, builds, xla = (
        json.loads((FACTS / f"{name}.json").read_text()) for name in ("releases", "runtime_builds", "xla")
    )
    yield from (f"torch=={name}" for name in releases["releases"] if Version(name) >= FIRST_TORCH)
    for lines in (*builds["libraries"].values(), *builds["tritons"].values()):
        yield from lines
    for row in builds["builds"]:
        yield from row["needs"]
    for row in xla["releases"].values():
        pins = (row["libtpu"], *row.get("libtpu_by_python", {}).values())
        yield from (pin for pin in pins if pin.startswith("libtpu=="))
    yield f"libtpu=={xla['successor']['libtpu']}"


def missing_from(packages, wanted):
    """The requirements that no known version satisfies, among ``wanted`` and all that is known to need."""
    versions = {}
    for pin in packages:
        name, _, version = pin.partition("==")
        versions.setdefault(name, []).append(version)
    needed = wanted | {Requirement(line) for row in packages.values() for line in row["needs"]}
    bare = {Requirement(f"{canonicalize_name(each.name)}{each.specifier}") for each in needed}
    return [each for each in bare if not any(each.specifier.filter(versions.get(each.name, ())))]


def in_batches(ask, requirements):
    """An installer takes one version of a project at a time."""
    batches = []
    for requirement in sorted(requirements, key=str):
        batch = next((each for each in batches if requirement.name not in each), None)
        if batch is None:
            batches.append(batch := {})
        batch[requirement.name] = requirement
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(ask, [list(batch.values()) for batch in batches])
        return {key: value for answer in answers for key, value in answer.items()}


def metadata(requirements):
    pythons = PYTHONS_FOR_PINS if is_pin(requirements[0]) else PYTHONS_FOR_RANGES
    for python in pythons if len(requirements) == 1 else pythons[:1]:
        with tempfile.TemporaryDirectory() as target:
            result = run(
                *("pip", "--isolated", "install", "--dry-run", "--no-deps", "--quiet", "--report=-"),
                *("--use-feature=fast-deps", "--no-cache-dir", "--only-binary=:all:", f"--target={target}"),
                *(f"--python-version={python}", *(f"--platform={each}" for each in PLATFORMS)),
                *map(str, requirements),
            )
        if result.returncode == 0:
            return dict(summary(each["metadata"]) for each in json.loads(result.stdout)["install"])
    if len(requirements) == 1:
        sys.exit(result.stderr)
    half = len(requirements) // 2
    return {**metadata(requirements[:half]), **metadata(requirements[half:])}


def summary(fields):
    name = canonicalize_name(fields["name"])
    row = {"needs": []}
    for requirement in map(Requirement, fields.get("requires_dist", ())):
        marker = str(requirement.marker or "")
        extra = re.search(r'extra == "([^"]+)"', marker)
        if extra and not (name == "cuda-toolkit" and extra[1] in toolkit_extras()):
            continue
        # triton 2.0 needs torch in turn.
        if requirement.name == "torch":
            continue
        if name == "torch":
            # The index's builds for other architectures need the same, so the reader decides by platform.
            marker = ON_LINUX.sub("", marker)
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        line = f"{canonicalize_name(requirement.name)}{extras}{requirement.specifier}"
        row["needs"].append(f"{line}; {marker}" if marker else line)
    if fields.get("requires_python") not in (None, ">=3") and name != "torch":
        row["python"] = fields["requires_python"]
    return f"{name}=={fields['version']}", row


def toolkit_extras():
    lines = map(Requirement, roots())
    return {extra for line in lines if line.name == "cuda-toolkit" for extra in line.extras}


def oldest_python(row):
    return next(iter(SpecifierSet(row.get("python", "")).filter(PYTHONS_FOR_RANGES)))


def hashes(python, requirements):
    result = run(
        *("uv", "pip", "compile", "-", "--no-config", "--no-deps", "--universal", "--quiet"),
        *(f"--python-version={python}", "--format=pylock.toml"),
        text="\n".join(map(str, requirements)),
    )
    if result.returncode:
        sys.exit(result.stderr)
    files = [wheel for package in tomllib.loads(result.stdout)["packages"] for wheel in package["wheels"]]
    named = {unquote(file["url"].rpartition("/")[2]): file["hashes"]["sha256"] for file in files}
    return {name: digest for name, digest in named.items() if SERVED.search(name)}


def run(*command, text=None):
    """Without pip's configuration, whose constraints or local wheels would falsify the facts."""
    environ = {**os.environ, "PIP_CONFIG_FILE": os.devnull}
    command = (sys.executable, "-m", *command)
    return subprocess.run(command, input=text, env=environ, capture_output=True, text=True)


def is_pin(requirement):
    return any(clause.operator == "==" for clause in requirement.specifier)


def pin_of(filename):
    name, version = filename.split("-")[:2]
    return f"{canonicalize_name(name)}=={version}"


def order(pin):
    name, _, version = pin.partition("==")
    return name, Version(version)


if __name__ == "__main__":
    main()
