"""The checks that import nothing, on environments with tiny compiled libraries."""

import os
import subprocess

import pytest

from tests.doctor.examining import GONE, PRESENT, RPATH, RUNPATH, add_torch, check
from tests.doctor.libraries import calling, compile_library, defining, versioned_library

XLAC = "_XLAC.cpython-311-x86_64-linux-gnu.so"


def add_xla(env, symbols=(PRESENT,), *flags):
    env.add("torch_xla", "2.9.0")
    compile_library(env.site / XLAC, calling(*symbols), env.site / "torch/lib/libc10.so", *flags)


def test_an_environment_without_torch_fails(env):
    assert check(env, "torch").status == "failed"


@pytest.mark.parametrize(
    ("version", "worker", "status"),
    [("2.8.0+cu128", "h100", "ok"), ("2.8.0+cpu", "h100", "warning"), ("2.4.0+cu121", "rtx5090", "warning")],
)
def test_a_build_that_does_not_suit_the_worker_is_a_warning(env, version, worker, status):
    env.add("torch", version)
    assert check(env, "torch", worker).status == status


def test_a_matching_extension_links_whatever_else_it_leaves_undefined(env):
    add_torch(env)
    add_xla(env, [PRESENT, "PyList_New", "_ZN9torch_xla3FooEv"])
    finding = check(env, "symbols")
    assert (finding.status, "(1 symbols)" in finding.message) == ("ok", True)


@pytest.mark.parametrize("symbol", [GONE, "_ZTVN2at6TensorE", "_ZNK3c1010TensorImpl3dimEv", "aoti_torch_new"])
def test_a_symbol_that_torch_lacks_fails_without_any_import(env, symbol):
    add_torch(env)
    add_xla(env, [PRESENT, symbol])
    finding = check(env, "symbols")
    assert (finding.status, symbol in finding.message, "xla install" in finding.fix) == ("failed", True, True)


def test_different_abis_are_named(env):
    add_torch(env, exports=["_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringE"])
    add_xla(env, ["_ZN3c105ErrorC1ENS_14SourceLocationESs"])
    assert "ABIs differ" in check(env, "symbols").message


def test_the_cuda_shim_of_torch_xla_provides_symbols_too(env):
    add_torch(env)
    add_xla(env, ["_ZN3c104cuda14current_deviceEv"])
    assert check(env, "symbols").status == "failed"
    compile_library(env.site / "_XLAC_cuda_functions.cpython.so", defining("_ZN3c104cuda14current_deviceEv"))
    assert check(env, "symbols").status == "ok"


def test_a_mismatched_companion_fails_unless_it_is_only_inherited(env, tmp_path):
    add_torch(env)
    image = tmp_path / "image"
    env.write("image.pth", f"{image}\n")
    env.write(image / "torchvision-0.1.dist-info/METADATA", "Name: torchvision\nVersion: 0.1\n")
    compile_library(image / "torchvision/_C.so", calling(GONE))
    assert check(env, "symbols").status == "warning"
    env.add("torchvision", "0.2")
    compile_library(env.site / "torchvision/_C.so", calling(GONE))
    assert check(env, "symbols").status == "failed"


def test_a_cuda_companion_beside_a_cpu_torch_is_named_as_such(env, tmp_path):
    add_torch(env)
    env.add("torchvision", "0.24.0")
    compile_library(
        env.site / "torchvision/_C.so", calling(GONE), compile_library(tmp_path / "libc10_cuda.so")
    )
    assert "another back end" in check(env, "libraries").fix
    assert check(env, "symbols") is None


def test_libpython_is_missing_until_a_variable_or_a_start_up_file_supplies_it(env, tmp_path):
    add_torch(env)
    libpython = compile_library(tmp_path / "conda/libpython3.99.so.1.0")
    add_xla(env, [PRESENT], libpython)
    finding = check(env, "libraries")
    assert (finding.status, libpython.name in finding.message, "xla install" in finding.fix) == (
        "failed",
        True,
        True,
    )
    library_path = f"{os.environ.get('LD_LIBRARY_PATH', '')}:{libpython.parent}"
    assert check(env, "libraries", LD_LIBRARY_PATH=library_path).status == "ok"
    env.write("preload.pth", f"import ctypes; ctypes.CDLL({str(libpython)!r})\n")
    assert check(env, "libraries").status == "ok"


def test_missing_cuda_libraries_are_one_finding_and_their_packages_supply_them(env, tmp_path):
    names = ["libcudart.so.99", "libcudnn.so.99"]
    add_torch(env, "2.9.0+cu128", *(compile_library(tmp_path / name) for name in names))
    finding = check(env, "libraries")
    assert all(name in finding.message for name in names)
    assert "with its dependencies" in finding.fix
    for name in names:
        compile_library(env.site / "nvidia/cu13/lib" / name)
    assert check(env, "libraries").status == "ok"


@pytest.mark.parametrize(("flag", "loads"), [(RPATH, True), (RUNPATH, False)])
def test_search_paths_are_inherited_as_the_real_loader_inherits_them(env, flag, loads):
    env.add("torch", "2.9.0")
    inner = compile_library(env.site / "torch/lib/libinner.so")
    outer = compile_library(env.site / "torch/lib/libouter.so", "", inner)
    root = compile_library(env.site / "torch/_C.so", "", outer, flag + "$ORIGIN/lib")
    real = subprocess.run(
        [env.python, "-c", f"import ctypes; ctypes.CDLL({str(root)!r})"], capture_output=True
    )
    assert (real.returncode == 0) is loads
    assert (check(env, "libraries").status == "ok") is loads


def test_a_system_library_that_is_too_old_is_named_with_the_version(env, tmp_path):
    add_torch(env)
    new = versioned_library(tmp_path / "libstdc++.so.99", "CXX_3.4.9", "CXX_3.4.30")
    add_xla(env, ["in_CXX_3_4_9", "in_CXX_3_4_30"], new, RUNPATH + "$ORIGIN/old")
    versioned_library(env.site / "old" / new.name, "CXX_3.4")
    finding = check(env, "libraries")
    assert ("needs CXX_3.4.30" in finding.message, "newer base image" in finding.fix) == (True, True)


@pytest.mark.parametrize(("version", "status"), [("2.5.1+cu124", "failed"), ("2.6.0+cu124", "ok")])
def test_an_old_library_on_the_library_path_hides_torchs_own(env, tmp_path, version, status):
    """From 2.6 on, torch loads its own copy too."""
    name, symbol = "libnvJitLink.so.99", "__nvJitLinkComplete_12_4"
    own = compile_library(env.site / "nvidia/nvjitlink/lib" / name, defining("__nvJitLinkCreate", symbol))
    add_torch(
        env, version, compile_library(env.site / "nvidia/cusparse/lib/libsparse.so", calling(symbol), own)
    )
    old = compile_library(tmp_path / "cuda" / name, defining("__nvJitLinkCreate"))
    assert check(env, "libraries").status == "ok"
    finding = check(env, "libraries", LD_LIBRARY_PATH=str(old.parent))
    assert finding.status == status
    if status == "failed":
        assert f"{symbol}, which {old} lacks" in finding.message
        assert "out of LD_LIBRARY_PATH" in finding.fix


def test_a_truncated_library_is_named(env):
    libc10 = add_torch(env)
    libc10.write_bytes(libc10.read_bytes()[:600])
    finding = check(env, "libraries")
    assert ("libc10.so cannot be loaded" in finding.message, "reinstall" in finding.fix) == (True, True)


def test_xla_on_cuda_looks_for_cudnn(env, tmp_path):
    add_torch(env, "2.5.1+cu121", compile_library(env.site / "nvidia/cudnn/lib/libcudnn.so.99"))
    env.add("torch_xla", "2.5.1")
    assert check(env, "cudnn", "a100").status == "ok"
    assert check(env, "cudnn", "cpu") is None


@pytest.mark.parametrize(
    ("version", "oneccl", "status", "words"),
    [
        ("2.7.1", False, "warning", "no XCCL"),
        ("2.8.0", False, "warning", "not installed"),
        ("2.8.0", True, "ok", "2021.15"),
    ],
)
def test_xpu_builds_are_checked_for_xccl_and_oneccl(env, version, oneccl, status, words):
    add_torch(env, f"{version}+xpu")
    if oneccl:
        env.add("oneccl", "2021.15.2")
    finding = check(env, "xccl", "intel-max")
    assert (finding.status, words in finding.message) == (status, True)


def test_two_tritons_are_a_warning_that_names_the_one_to_keep(env):
    env.add("torch", "2.8.0+rocm6.4", 'pytorch-triton-rocm==3.4.0; platform_system == "Linux"')
    env.add("pytorch-triton-rocm", "3.4.0")
    assert check(env, "triton").status == "ok"
    env.add("triton", "3.4.0")
    assert "install pytorch-triton-rocm==3.4.0" in check(env, "triton").fix


@pytest.mark.parametrize(
    ("name", "version", "status"),
    [
        ("nvidia-cudnn-cu12", "9.1", "ok"),
        ("nvidia-ml-py", "13.5", "ok"),
        ("nvidia-cudnn-cu11", "9.1", "warning"),
        ("nvidia-cuda-runtime", "13.0.96", "warning"),
        ("torchvision", "0.24.0+cu130", "warning"),
    ],
)
def test_a_second_cuda_major_is_a_warning(env, name, version, status):
    env.add("torch", "2.9.0+cu128")
    env.add(name, version)
    finding = check(env, "cuda")
    assert (finding.status, name in (finding.fix or "")) == (status, status == "warning")


@pytest.mark.parametrize(
    ("torch", "declared", "warns"),
    [
        ("2.9.0+cpu", "torch (==2.9.0)", False),
        ("1.10.0", "torch==1.10.0+cu102", False),
        ("2.9.0a0+abc", "torch>=2.9", False),
        ("2.9.0", "torch==2.8.0", True),
    ],
)
def test_a_companions_declared_torch_is_compared(env, torch, declared, warns):
    env.add("torch", torch)
    env.add("torchvision", "0.1", "not a requirement!", declared)
    assert bool(check(env, "pairing")) is warns


PIN = 'libtpu==0.0.21; extra == "tpu"'
NIGHTLY = 'libtpu-nightly==0.1.dev20240916; extra == "tpu"'
BY_URL = "libtpu-nightly @ file:///libtpu_nightly-0.1.dev20230213-py3-none-any.whl ; extra == 'tpuvm'"


@pytest.mark.parametrize(
    ("pins", "installed", "status"),
    [
        ([PIN], {"libtpu": "0.0.21"}, "ok"),
        ([PIN], {"libtpu": "0.0.21.1"}, "ok"),
        ([PIN], {"libtpu": "0.0.23"}, "failed"),
        ([PIN], {"libtpu": "0.0.23", "jax": "0.7.1"}, "warning"),
        ([PIN], {}, "failed"),
        ([NIGHTLY, PIN], {"libtpu": "0.0.21"}, "ok"),
        ([NIGHTLY], {"libtpu-nightly": "0.1.dev20240916+nightly"}, "ok"),
        ([NIGHTLY], {"libtpu-nightly": "0.1.dev20240612"}, "failed"),
        ([BY_URL], {"libtpu-nightly": "0.1.dev20230213"}, "ok"),
        ([], {"libtpu": "0.0.23"}, "skipped"),
    ],
)
def test_libtpu_must_be_the_pinned_one_on_a_tpu(env, pins, installed, status):
    env.add("torch", "2.9.0+cpu")
    env.add("torch_xla", "2.9.0", *pins)
    for name, version in installed.items():
        env.add(name, version)
    assert check(env, "libtpu", "tpu-v5e").status == status
    assert check(env, "libtpu", "tpu-v5e", PJRT_DEVICE="CPU") is None


def test_libtpu_is_sought_in_torch_xlas_order(env):
    env.add("torch", "2.9.0+cpu")
    assert "no runtime" in check(env, "libtpu", "tpu-v4").message
    env.add("torch_xla", "2.9.0", PIN)
    env.write("torch_xla/lib/libtpu.so")
    assert "its own" in check(env, "libtpu", "tpu-v4").message
    assert check(env, "libtpu", "tpu-v4", TPU_LIBRARY_PATH="/no/libtpu.so").status == "failed"
    assert "is empty" in check(env, "libtpu", "tpu-v4", TPU_LIBRARY_PATH="").message
    assert check(env, "libtpu", "tpu-v4", TPU_LIBRARY_PATH=str(env.write("other.so"))).status == "warning"
    env.add("libtpu", "0.0.21")
    assert check(env, "libtpu", "tpu-v4", TPU_LIBRARY_PATH=str(env.write("libtpu/libtpu.so"))).status == "ok"
