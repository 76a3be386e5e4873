"""The speed targets that can be counted. benchmarks/ times the others."""

import subprocess
import sys
import threading

import pytest

RELEASES = {"torch": "2.9.1", "torchvision": "0.24.1", "torchaudio": "2.9.1"}
UNPINNED = "".join(f"{name}\n" for name in RELEASES)
FREEZE = "".join(f"{name}=={version}\n" for name, version in RELEASES.items()) + "nvidia-nccl-cu12==2.27.5\n"
PROGRAM = """
import sys
from agent_torch.cli.main import main
status = main()
print(*sys.modules, file=sys.stderr)
sys.exit(status)
"""


@pytest.fixture(autouse=True)
def published(index):
    for name, version in RELEASES.items():
        for folder in ("cpu", "cu126", "cu128"):
            index.add(f"/whl/{folder}/{name}-{version}+{folder}-cp311-cp311-manylinux_2_28_x86_64.whl")


def resolve(index, text, worker="a100"):
    """The result of a whole process, and the modules that it loaded."""
    command = [sys.executable, "-c", PROGRAM, "resolve", "-", "--worker", worker, "--strict"]
    done = subprocess.run([*command, "--index-url", index.url], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, set(done.stderr.splitlines()[-1].split())


@pytest.mark.parametrize(("text", "worker"), [(UNPINNED, "a100"), (FREEZE, "a100"), (FREEZE, "cpu")])
def test_a_cold_resolve_makes_one_round_of_requests(index, text, worker):
    all_have_arrived = threading.Barrier(len(RELEASES), timeout=4)

    def hold_back(handler):
        all_have_arrived.wait()

    index.intercept = hold_back
    result, _ = resolve(index, text, worker)
    assert result.count(index.url) == len(RELEASES)
    assert sorted(index.requests) == [("GET", f"/whl/{name}/") for name in sorted(RELEASES)]


@pytest.mark.parametrize("text", [UNPINNED, FREEZE], ids=["unpinned", "freeze"])
def test_a_warm_resolve_makes_no_request_and_loads_no_heavy_library(index, text):
    cold, loaded = resolve(index, text)
    assert "requests" in loaded
    index.requests.clear()
    warm, loaded = resolve(index, text)
    assert (warm, index.requests) == (cold, [])
    assert not loaded & {"requests", "pyhocon", "furl", "ssl", "hashlib", "email", "difflib"}


def test_plain_lines_need_no_requirement_parser(index):
    assert not resolve(index, UNPINNED)[1] & {"packaging.requirements", "packaging.markers"}
