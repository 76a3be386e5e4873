"""Hash-locked files, completed from the facts that ship."""

import re

import pytest
from packaging.version import Version

from agent_torch.facts import read_facts
from agent_torch.facts.dependencies import known_wheels
from agent_torch.facts.releases import releases
from agent_torch.model.choice import Build, Candidate, Choice, Request, Requirement, Source
from agent_torch.model.errors import NoBuildError
from agent_torch.model.versions import backend_named
from agent_torch.plan.lines.locked import locked_closure_of
from agent_torch.plan.pipeline import query_for, rewrite_context
from tests.requirements.helpers import (
    CATALOG,
    HASH,
    INDEX,
    OFFLINE,
    build,
    code,
    installs,
    options,
    rewrite,
    warned,
    worker,
)

# In the manner of pip-compile: PyPI's torch 2.11.0, and a package that needs two of its libraries.
LOCK = f"""\
cuda-bindings==13.3.1 \\
    {HASH}
    # via torch
cuda-pathfinder==1.6.0 \\
    {HASH}
    # via cuda-bindings
cuda-toolkit==13.0.2 \\
    {HASH}
    # via torch
nvidia-cublas==13.1.0.3 \\
    {HASH}
    # via cuda-toolkit
nvidia-cuda-nvrtc==13.0.88 \\
    {HASH}
    # via
    #   cuda-toolkit
    #   kernels
torch==2.11.0 \\
    {HASH}
triton==3.6.0 \\
    {HASH}
    # via torch
"""


def pins(plan):
    """Project -> version, for the lines that are no URLs."""
    lines = installs(plan).items()
    return {name: found[1] for name, line in lines if (found := re.search(r"==(\S+)", line))}


def locked(*lines):
    return [f"{line} {HASH}" for line in lines]


def assert_locked(plan):
    assert all(" --hash=sha256:" in line for line in installs(plan).values())
    assert rewrite(plan.text, plan.worker).text == plan.text


@pytest.mark.parametrize("on", ["cpu", "graviton", "windows"])
def test_a_cpu_build_gets_its_own_hash_and_needs_no_runtime(on):
    plan = rewrite(LOCK, on)
    assert installs(plan)["torch"].endswith(f" --hash=sha256:{plan.choice.torch.wheel.sha256}")
    assert HASH not in installs(plan)["torch"]
    assert pins(plan) == {"nvidia-cuda-nvrtc": "13.0.88"}
    assert_locked(plan)


def test_another_cuda_gets_its_runtime_through_the_toolkits_extras():
    plan = rewrite(LOCK, "v100")
    assert build(plan) == "2.11.0 cu126"
    assert pins(plan).items() >= {
        ("cuda-toolkit", "12.6.3"),
        ("cuda-bindings", "12.9.4"),
        ("nvidia-cublas-cu12", "12.6.4.1"),
        ("nvidia-cudnn-cu12", "9.10.2.21"),
        ("nvidia-nccl-cu12", "2.28.9"),
    }
    assert installs(plan)["nvidia-cublas-cu12"].endswith(
        "--hash=sha256:08ed2686e9875d01b58e3cb379c6896df8e76c75e0d4a7f7dace3d7b6d9ef8eb"
    )
    assert installs(plan)["cuda-toolkit"].startswith("cuda-toolkit[cublas,cudart,")
    assert "nvidia-cublas" not in installs(plan)
    assert plan.warnings == ()
    assert_locked(plan)


def test_a_line_that_satisfies_the_new_build_stays_with_its_hashes():
    text = rewrite(LOCK, "v100").text
    assert f"triton==3.6.0 \\\n    {HASH}\n" in text
    assert f"cuda-pathfinder==1.6.0 \\\n    {HASH}\n" in text


def test_a_pin_that_another_package_needs_stays():
    assert f"nvidia-cuda-nvrtc==13.0.88 \\\n    {HASH}\n" in rewrite(LOCK, "v100").text


def test_torch_wins_against_another_packages_pin_with_a_warning():
    plan = rewrite(LOCK.replace("# via torch", "# via cuda-python, torch", 1), "v100")
    assert pins(plan)["cuda-bindings"] == "12.9.4"
    assert warned(plan, "cuda-bindings==13.3.1", "cuda-python", "torch wins")


def test_a_known_user_keeps_triton_in_a_lock_without_via_comments():
    lines = locked("torch==2.6.0", "triton==3.2.0")
    assert "triton" not in installs(rewrite(lines))
    assert "triton" in installs(rewrite([*lines, *locked("openai-whisper==20240930")]))


def test_a_lock_from_a_mac_gains_what_linux_needs():
    plan = rewrite(locked("filelock==3.18.0", "torch==2.5.1"), "a100")
    assert len([name for name in pins(plan) if name.startswith("nvidia-")]) == 12
    assert (pins(plan)["triton"], pins(plan)["filelock"]) == ("3.1.0", "3.18.0")
    assert_locked(plan)


def test_what_an_added_package_needs_is_added_too():
    plan = rewrite(locked("torch==2.7.1"), "old")
    assert pins(plan).keys() >= {"triton", "setuptools", "nvidia-cudnn-cu11"}


def test_rocm_gets_its_triton_with_a_hash():
    plan = rewrite(locked("torch==2.8.0", "triton==3.4.0", "setuptools==80.9.0"), "mi300x")
    assert list(installs(plan)) == ["torch", "setuptools", "pytorch-triton-rocm"]
    assert_locked(plan)


def test_xpu_gets_intels_runtime_for_its_system():
    on_linux = rewrite(locked("torch==2.8.0"), "intel-max")
    on_windows = rewrite(locked("torch==2.8.0"), worker("intel-max", os="windows", glibc=None))
    assert pins(on_linux)["intel-sycl-rt"] == pins(on_windows)["intel-sycl-rt"] == "2025.1.1"
    assert set(pins(on_linux)) - set(pins(on_windows)) == {"impi-rt", "oneccl", "oneccl-devel"}
    assert_locked(on_linux)


def test_a_tpu_gets_libtpu_with_a_hash_and_torch_xla_keeps_its_own():
    plan = rewrite(locked("torch==2.8.0", "torch_xla==2.8.0"), "tpu-v5e")
    assert f"torch_xla==2.8.0 {HASH}" in code(plan.text)
    assert pins(plan)["libtpu"] == "0.0.17"
    assert_locked(plan)


def test_another_release_brings_the_shared_dependencies_up_to_date():
    lines = locked("torch==2.6.0", "sympy==1.13.1", "mpmath==1.3.0", "jinja2==3.1.4", "markupsafe==3.0.2")
    plan = rewrite(lines, "rtx5090", nearest=True)
    assert build(plan) == "2.7.0 cu128"
    assert (pins(plan)["sympy"], pins(plan)["jinja2"]) == ("1.13.3", "3.1.4")
    assert warned(plan, "sympy==1.13.1")
    assert_locked(plan)


def test_no_cap_is_added_without_a_hash():
    assert list(installs(rewrite(locked("torch==2.2.2")))) == ["torch"]


def test_the_index_option_follows_the_build_as_the_hashes_may_be_its_files():
    plan = rewrite([f"--extra-index-url {INDEX}/cu124", *locked("torch==2.6.0+cu124")], "old")
    assert options(plan) == [f"--extra-index-url {INDEX}/cu118"]


def test_inferred_facts_come_with_a_warning():
    assert warned(rewrite(locked("torch==2.10.0+cu129"), "h100"), "inferred")


@pytest.mark.parametrize(
    ("lines", "on", "lacking"),
    [
        (["torch==2.11.0"], "mi300x", "triton_rocm-3.6.0"),
        (["torch==2.5.1", "torch_xla==2.5.1"], "tpu-v5e", "libtpu"),
        (["torch==2.6.0"], worker("a100", glibc="2.12"), "triton==3.2.0"),
    ],
)
def test_a_hash_that_cannot_be_had_is_a_refusal(lines, on, lacking):
    with pytest.raises(NoBuildError, match=rf"locked with hashes.*{lacking}"):
        rewrite(locked(*lines), on)


def test_a_lock_of_a_release_newer_than_the_facts_stays_as_it_is():
    lines = locked("torch==2.99.0", "cuda-toolkit==13.9", "nvidia-nccl-cu14==3", "triton==9")
    assert code(rewrite(lines, "h100").text) == lines


def known_builds():
    listed = [name for row in read_facts("runtime_builds")["builds"] for name in row["builds"]]
    newer = (version for version in releases() if version >= Version("2.0"))
    return [*listed, *(f"{version}+{releases()[version].pypi_backend()}" for version in newer)]


@pytest.mark.parametrize("name", known_builds())
def test_the_facts_complete_a_lock_for_every_build_that_they_list(name):
    version, on = Version(name), worker("a100")
    request = Request(requirements={"torch": Requirement(name="torch")}, hash_locked=True)
    query = query_for(request, on, OFFLINE, CATALOG)
    build = Build(version=Version(version.public), backend=backend_named(version.local))
    choice = Choice(candidates=(Candidate(name="torch", version=version, source=Source.WHEEL),), build=build)
    closure = locked_closure_of(rewrite_context(query, choice, CATALOG), choice)
    assert closure.pins.keys() == closure.ranges.keys() > {"sympy", "mpmath"}
    assert all(line.hashes and known_wheels(line.name, line.pin) for line in closure.pins.values())
