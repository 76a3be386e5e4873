"""Real pip and uv install rewritten locks in hash mode, from an index of tiny wheels with metadata."""

import hashlib
import json
import subprocess
import sys
import sysconfig

import pytest

from agent_torch.model.errors import NoBuildError
from tests.requirements.helpers import HASH, installs, rewrite, worker
from tests.support.tools import installer_environ

ANY = "py3-none-any.whl"
ON_LINUX = "; platform_system == 'Linux'"
PYPI = {
    "torch-2.11.0": ["sympy", "cuda-toolkit[cublas]==13.9", "cuda-bindings>=13,<14", "triton==3.6.0"],
    "cuda_toolkit-13.9": ["nvidia-cublas==13.9; extra == 'cublas'"],
    "nvidia_cublas-13.9": [],
    "cuda_bindings-13.9": ["cuda-pathfinder"],
    "cuda_pathfinder-1.9": [],
    "triton-3.6.0": [],
    "sympy-1.14": [],
    "kernels-1": ["nvidia-cublas", "torch"],
}
VIA = {"nvidia_cublas-13.9": "cuda-toolkit, kernels"}
INDEX = {
    "cpu/torch-2.11.0+cpu": ["sympy"],
    "cu126/torch-2.11.0+cu126": [
        "sympy",
        f"cuda-toolkit[cublas]==12.99{ON_LINUX}",
        "cuda-bindings>=12.99,<13",
        "triton==3.6.0",
        "nvidia-absent; os_name == 'nt'",
        "absent; extra == 'optree'",
    ],
    "cu126/cuda_toolkit-12.99": ["nvidia-cublas-cu12==12.99.*; extra == 'cublas'", "absent; extra == 'nvcc'"],
    "cu126/nvidia_cublas_cu12-12.99.1": ["nvidia-brand-new"],
    "cu126/nvidia_brand_new-1": [],
    "cu126/cuda_bindings-12.99": ["cuda-pathfinder~=1.1"],
    "rocm7.2/torch-2.11.0+rocm7.2": ["sympy", "triton-rocm==3.6.0"],
    "rocm7.2/triton_rocm-3.6.0": [],
}
SHARED = {"torch", "sympy", "kernels", "nvidia_cublas"}
CUDA_12 = {
    "cuda_toolkit",
    "cuda_bindings",
    "cuda_pathfinder",
    "nvidia_cublas_cu12",
    "nvidia_brand_new",
    "triton",
}


@pytest.fixture
def replay(index, tmp_path):
    """Rewrites a lock of PyPI's build, in pip-compile's manner."""
    lock = ""
    for name, requires in PYPI.items():
        index.add(f"/simple/{name}-{ANY}", requires)
        digest = hashlib.sha256(index.files[f"/simple/{name}-{ANY}"]).hexdigest()
        lock += (
            f"{name.replace('-', '==')} \\\n    --hash=sha256:{digest}\n    # via {VIA.get(name, 'torch')}\n"
        )
    for name, requires in INDEX.items():
        index.add(f"/whl/{name}-{ANY}", requires)

    def replay(on, text=lock):
        return rewrite(text, on, offline=False, index_url=(index.url,), cache_dir=str(tmp_path / "cache"))

    return replay


def install(installer, plan, index, folder):
    file, target = folder / "requirements.txt", folder / "target"
    file.write_text(plan.text)
    python = ["--python", sys.executable] if installer == "uv" else []
    command = [*(["uv"] if installer == "uv" else []), "pip", "install", *python]
    command += ["--require-hashes"] * plan.request.hash_locked
    result = subprocess.run(
        [sys.executable, "-m", *command, "--target", str(target), "-r", str(file)],
        env=installer_environ(index),
        capture_output=True,
        text=True,
    )
    return result, dict(each.stem.split("-") for each in target.glob("*.dist-info"))


@pytest.mark.skipif("linux" not in sysconfig.get_platform(), reason="the markers are for Linux")
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize(
    ("on", "build", "runtime"),
    [("cpu", "cpu", set()), ("v100", "cu126", CUDA_12), ("mi300x", "rocm7.2", {"triton_rocm"})],
)
def test_a_rewritten_lock_installs_under_require_hashes(
    replay, index, tmp_path, installer, on, build, runtime
):
    plan = replay(on)
    result, installed = install(installer, plan, index, tmp_path)
    assert result.returncode == 0, result.stderr
    assert installed["torch"] == f"2.11.0+{build}"
    assert set(installed) == SHARED | runtime
    assert replay(on, plan.text).text == plan.text


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("name", ["cu126/torch-2.11.0+cu126", "cu126/nvidia_brand_new-1"])
def test_a_file_that_changes_after_the_rewrite_is_not_installed(replay, index, tmp_path, installer, name):
    plan = replay("v100")
    index.add(f"/whl/{name}-{ANY}", INDEX[name], {"other.py": ""})
    result, installed = install(installer, plan, index, tmp_path)
    assert "hash" in result.stderr.lower()
    assert (result.returncode > 0, installed) == (True, {})


def test_a_need_that_no_page_has_is_a_refusal_that_names_it(replay, index):
    del index.files[f"/whl/cu126/nvidia_brand_new-1-{ANY}"]
    with pytest.raises(NoBuildError, match=r"locked with hashes.*nvidia-brand-new"):
        replay("v100")


def test_a_link_to_another_host_becomes_a_pin_and_is_not_followed(replay, index):
    page = f'<a href="https://nvidia.example/nvidia_brand_new-1-{ANY}#sha256={"1" * 64}">x</a>'.encode()
    index.intercept = lambda handler: "nvidia-brand-new" in handler.path and handler.reply(200, page)
    assert installs(replay("v100"))["nvidia-brand-new"] == f"nvidia-brand-new==1 --hash=sha256:{'1' * 64}"


def test_metadata_cannot_add_an_option_or_a_url(replay, index):
    requires = ["nvidia-brand-new @ https://evil.example/a.whl", "nvidia-x --index-url https://evil.example"]
    index.add(f"/whl/cu126/torch-2.11.0+cu126-{ANY}", requires)
    assert "evil" not in json.dumps(replay("v100").to_json())


def test_a_file_without_hashes_costs_no_request_for_metadata(replay, index):
    replay(worker("v100"), "torch==2.11.0\nnvidia-cublas==13.9\n")
    assert [path for _, path in index.requests if "metadata" in path or "nvidia" in path] == []


def test_a_build_whose_needs_are_unknown_is_refused_unless_it_is_the_record(replay, index):
    path = f"/whl/cu125/torch-2.10.0+cu125-{ANY}"
    index.add(path)
    del index.files[f"{path}.metadata"]
    with pytest.raises(NoBuildError, match=r"nothing tells what torch 2\.10\.0\+cu125 depends on"):
        replay("v100", f"torch==2.10.0 {HASH}\n")
    recorded = f"torch==2.10.0+cu125 --hash=sha256:{hashlib.sha256(index.files[path]).hexdigest()}"
    assert "nvidia-cufft" in installs(replay("v100", f"{recorded}\nnvidia-cufft==1 {HASH}\n"))


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_without_hash_mode_the_fragment_still_guards_the_wheel(replay, index, tmp_path, installer):
    plan = replay("cpu", "torch==2.11.0+cu130  # recorded\nnvidia-cublas==13.9\n")
    result, installed = install(installer, plan, index, tmp_path)
    assert installed == {"torch": "2.11.0+cpu", "sympy": "1.14"}, result.stderr
    index.add(f"/whl/cpu/torch-2.11.0+cpu-{ANY}", ["sympy"], {"other.py": ""})
    (tmp_path / "again").mkdir()
    result, installed = install(installer, plan, index, tmp_path / "again")
    assert "hash" in result.stderr.lower()
    assert installed == {}
