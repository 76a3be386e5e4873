"""agent-torch and its peers, each choosing torch, torchvision and torchaudio in a whole process."""

import collections
import re

import attrs

from benchmarks.index import PROJECTS
from benchmarks.runs import SCRIPTS, cold_then_warm, median, progress
from benchmarks.workload import DRIVER
from tests.support.tools import virtual_environment

UV_VERSION, PIP_VERSION, LTT_VERSION = "0.13.15", "26.3.1", "0.8.1"
# light-the-torch patches pip's private functions, so it needs a pip that it knows.
LTT_PIP_VERSION = "23.2.1"

OURS = "agent-torch resolve"
UV_AUTO = "uv, the auto list"
UV_ONE = "uv, the right index given"
PIP = "pip, the right index given"
LTT_ONE = "light-the-torch, back end given"
LTT_AUTO = "light-the-torch, auto"

# The folders that `uv --torch-backend auto` tries for this driver, in order. That option's addresses are
# fixed, so uv gets the same list as indexes, with the strategy that the option uses.
_CUDA = (129, 128, *range(126, 119, -1), *range(118, 109, -1), 102, 101, 100, 92, 91, 90, 80)
AUTO_LIST = (*(f"cu{toolkit}" for toolkit in _CUDA), "cpu")


@attrs.frozen
class Contender:
    """It takes part in every ``stride``-th turn only, if it needs seconds for one."""

    command: list
    stride: int = 1


def uv_program():
    return virtual_environment(f"uv=={UV_VERSION}") / "bin" / "uv"


def compare(workload, index, turns):
    """Name -> the medians with a cold cache and with a warm one."""
    backend = re.search(r"/whl/(\w+)/torch-", cold_then_warm(workload.resolve(), index)[0].output)[1]
    contenders = _contenders(workload, index, backend)
    environ = {"PATH": str(_driver_folder(workload))}
    pairs = collections.defaultdict(list)
    for turn in range(turns):
        progress(f"peers: turn {turn + 1} of {turns}")
        for name, contender in contenders.items():
            if turn % contender.stride == 0:
                pairs[name].append(cold_then_warm(contender.command, index, environ))
                _check_answers(name, pairs[name][-1])
    return {name: tuple(map(median, zip(*pairs[name]))) for name in contenders}


def _contenders(workload, index, backend):
    pip_python = virtual_environment(f"pip=={PIP_VERSION}") / "bin" / "python"
    ltt_python = (
        virtual_environment(f"light-the-torch=={LTT_VERSION}", f"pip=={LTT_PIP_VERSION}") / "bin/python"
    )
    dry_run = ["install", "--dry-run", "-r", workload.requirements]
    uv = [uv_program(), "pip", *dry_run, "--python", pip_python]
    ltt = [ltt_python, SCRIPTS / "ltt.py", index.url, *dry_run]
    auto = [f"--index={index.url}/{folder}" for folder in AUTO_LIST]
    right = f"{index.url}/{backend}"
    return {
        OURS: Contender(workload.resolve()),
        UV_AUTO: Contender([*uv, *auto, "--index-strategy=unsafe-first-match"]),
        UV_ONE: Contender([*uv, f"--default-index={right}"]),
        PIP: Contender([pip_python, "-m", "pip", *dry_run, f"--index-url={right}"]),
        LTT_ONE: Contender([*ltt, f"--pytorch-computation-backend={backend}"], stride=3),
        LTT_AUTO: Contender(ltt, stride=7),
    }


def _driver_folder(workload):
    """A folder with an nvidia-smi that tells light-the-torch the worker's driver."""
    program = workload.prefix.parent / "driver" / "nvidia-smi"
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\necho {DRIVER}\n")
    program.chmod(0o755)
    return program.parent


def _check_answers(name, runs):
    for each in runs:
        if not all(re.search(rf"{project}(==|-| )[\d.]+\+cu\d", each.output) for project in PROJECTS):
            raise SystemExit(f"{name} did not choose three CUDA builds:\n{each.output}")
