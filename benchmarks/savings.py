"""The bytes that a worker without an NVIDIA GPU no longer downloads for a GPU freeze."""

import re
import subprocess
import tempfile

import attrs

import agent_torch
from benchmarks.index import ROOT
from benchmarks.peers import uv_program
from tests.support import tools

FREEZE = ROOT / "examples" / "gpu-freeze.txt"
WORKERS = ("cpu", "tpu-v5e")


@attrs.frozen
class Saving:
    """Each field maps projects to the sizes of their wheels on PyPI.

    replaced: PyPI's builds of what now comes from PyTorch's index, whose sizes PyPI does not know.
    """

    recorded: dict
    dropped: dict
    replaced: dict
    added: dict


def compare():
    """Worker -> its saving."""
    recorded = sizes_on_pypi(FREEZE.read_text())
    savings = {}
    for worker in WORKERS:
        with tempfile.TemporaryDirectory() as cache:
            plan = agent_torch.resolve(FREEZE, worker=worker, offline=True, cache_dir=cache)

        def changed(action, plan=plan):
            return [change for change in plan.changes if change.action.value == action]

        savings[worker] = Saving(
            recorded=recorded,
            dropped={change.name: recorded[change.name] for change in changed("dropped")},
            replaced={change.name: recorded[change.name] for change in changed("replaced")},
            added=sizes_on_pypi("".join(f"{change.line.requirement}\n" for change in changed("added"))),
        )
    return savings


def sizes_on_pypi(requirements):
    """Of the wheels for the workers' platform. uv reads them from the index, and downloads none."""
    target = ["--python-version=3.11", "--python-platform=x86_64-manylinux_2_35"]
    lock = subprocess.run(
        [uv_program(), "pip", "compile", "-", "--quiet", "--no-deps", "--format=pylock.toml", *target],
        input=requirements,
        env=tools.REGISTRY_ENVIRON,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    sizes = {}
    for package in lock.split("[[packages]]")[1:]:
        name = re.search(r'name = "(.+)"', package)[1]
        listed = re.findall(r'\.whl",.*? size = (\d+)', package)
        if not listed:
            raise SystemExit(f"the package index that uv is set to use lists no size for {name}")
        sizes[name] = min(map(int, listed))
    return sizes
