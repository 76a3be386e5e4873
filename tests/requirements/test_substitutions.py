"""What happens to the lines around torch."""

import pytest

from agent_torch.model.errors import CheckError, NoBuildError
from agent_torch.model.versions import backend_named
from tests.requirements.helpers import INDEX, build, code, installs, options, rewrite, warned, worker

FREEZE = [
    "nvidia-cublas-cu12==12.4.5.8",
    "nvidia-cuda-runtime-cu12==12.4.127",
    "nvidia-cusparselt-cu12==0.6.2",
    "nvidia-nccl-cu12==2.21.5",
    "torch==2.6.0",
    "triton==3.2.0",
]
CUBLAS, RUNTIME, SPARSE, NCCL, _, TRITON = FREEZE


def others(plan):
    """The lines that stay, but for torch's own."""
    return [line for line in code(plan.text) if " @ https://download" not in line]


def test_a_freeze_keeps_its_runtime_on_the_build_that_its_pins_identify():
    plan = rewrite(FREEZE, "h100")
    assert build(plan) == "2.6.0 cu124"
    assert others(plan) == [CUBLAS, RUNTIME, SPARSE, NCCL, TRITON]


@pytest.mark.parametrize("on", ["cpu", "old", "mi300x", "mac", "windows", "graviton"])
def test_runtime_pins_become_comments_when_the_build_changes(on):
    plan = rewrite(FREEZE, on)
    assert others(plan) == []
    assert f"# {NCCL}  # agent-torch: torch 2.6.0" in plan.text
    assert plan.warnings == ()


def test_pins_of_another_back_end_go_though_the_build_stays():
    plan = rewrite([*FREEZE, "nvidia-nccl-cu11==2.21.5", "intel-sycl-rt==2025.0.2"], "a100")
    assert others(plan) == [CUBLAS, RUNTIME, SPARSE, NCCL, TRITON]


def test_lookalikes_stay():
    lines = ["nvidia-ml-py==12.5", "nvidia-dali-cuda120==1.4", "nvidia-cuda-nvcc-cu12==12.4", "mkl==2024.2.1"]
    lines += ["oneccl-devel==2021.13.1", "cuda-bindings==12.9.4", "tritonclient==2.5", "nvidia-cudnn-cu12"]
    assert others(rewrite(["torch==2.6.0", *lines])) == lines


def test_intels_runtime_goes_with_an_xpu_build():
    lines = ["torch==2.8.0+xpu", "intel-sycl-rt==2025.1.1", "mkl==2025.1.0", "pytorch-triton-xpu==3.4.0"]
    assert others(rewrite(lines)) == []
    assert others(rewrite(lines, "intel-max")) == lines[1:3]


@pytest.mark.parametrize(
    ("lines", "stay"),
    [
        (["jax[cuda12]==0.4.30 ; os_name == 'nt'"], []),
        (["xgboost"], [NCCL]),
        (["jax", "tensorflow"], []),
    ],
)
def test_a_pin_that_a_known_user_needs_stays(lines, stay):
    assert others(rewrite([*FREEZE, *lines])) == [*stay, *lines]


@pytest.mark.parametrize("name", ["jax[cuda12]", "tensorflow[and-cuda]"])
def test_a_framework_that_turns_to_the_cpu_needs_no_pin(name):
    assert others(rewrite([*FREEZE, name])) == [name.partition("[")[0]]


@pytest.mark.parametrize("on", ["mac", "windows"])
def test_a_pin_without_a_wheel_for_the_system_goes_whoever_needs_it(on):
    assert others(rewrite([*FREEZE, "xgboost"], on)) == ["xgboost"]


def test_via_comments_keep_a_pin_and_what_it_needs_in_turn():
    text = """\
nvidia-cublas-cu12==12.4.5.8
    # via
    #   nvidia-cusolver-cu12
    #   torch
nvidia-cusolver-cu12==11.6.1.9  # via solver, torch
nvidia-nccl-cu12==2.21.5
    # via torch
torch==2.6.0
triton==3.2.0
    # via
    #   torch
    #   xgrammar
"""
    assert others(rewrite(text)) == [CUBLAS, "nvidia-cusolver-cu12==11.6.1.9", TRITON]


def test_torch_wins_exactly_the_pins_that_its_build_contradicts():
    plan = rewrite([*FREEZE, "jax[cuda12]"], "h100", backend=backend_named("cu126"))
    assert others(plan) == [NCCL, "jax[cuda12]"]
    assert warned(plan, CUBLAS, "jax[cuda12]", "torch wins")
    assert not warned(plan, NCCL)


def test_a_conflict_through_cuda_toolkit_is_seen():
    lines = [
        "torch==2.11.0+cu130",
        "nvidia-cufft-cu12==11.3.3.83",
        "nvidia-cublas-cu12==12.6.4.1",
        "jax[cuda12]",
    ]
    plan = rewrite(lines, "v100")
    assert build(plan) == "2.11.0 cu126"
    assert others(plan) == lines[2:]


def test_a_pin_that_contradicts_the_recorded_build_gives_way_with_a_warning():
    plan = rewrite(["torch==2.6.0+cu124", CUBLAS, "nvidia-nccl-cu12==2.26.2"], "a100")
    assert others(plan) == [CUBLAS]
    assert warned(plan, "2.26.2", "torch wins")


def test_strict_turns_a_substitutions_warning_into_a_failure():
    with pytest.raises(CheckError, match="numpy"):
        rewrite(["torch==2.2.2", "numpy==2.1.3"], strict=True)


@pytest.mark.parametrize(
    ("on", "flavour"), [("mi300x", "pytorch-triton-rocm"), ("intel-max", "pytorch-triton-xpu")]
)
def test_one_triton_flavour_remains(on, flavour):
    lines = ["torch==2.8.0", "triton==3.4.0", "pytorch-triton==3.4.0+git1", "pytorch-triton-rocm==3.3.1"]
    plan = rewrite(lines, on)
    assert [name for name in installs(plan) if "triton" in name] == [flavour]
    assert f"{flavour.replace('-', '_')}-3.4.0-cp311" in installs(plan)[flavour]


@pytest.mark.parametrize(
    ("line", "on", "stays"),
    [
        ("triton", "cpu", True),
        ("triton", "mac", False),
        ("triton>=3", "a100", True),
        ("triton<3", "a100", False),
        ("triton==3.1.0", "a100", False),
        ("triton==3.2.0+git35c6c7c6", "a100", False),
        ("triton @ file:///croot/triton_1/work", "a100", False),
        ("triton @ git+https://git.example/triton", "a100", True),
        ("triton @ https://a.example/triton-3.2.0+x-cp311-cp311-linux_x86_64.whl", "a100", True),
        ("triton @ https://a.example/triton-3.2.0+x-cp312-cp312-linux_x86_64.whl", "a100", False),
        ("triton-windows==3.2.0", "windows", True),
    ],
)
def test_a_triton_stays_where_it_can_be_installed_beside_torch(line, on, stays):
    assert others(rewrite(["torch==2.6.0", line], on)) == [line] * stays


def test_libtpu_goes_where_nothing_drives_a_tpu():
    lines = ["torch==2.8.0", "torch_xla==2.8.0", "libtpu==0.0.17"]
    assert others(rewrite(lines, "tpu-v5e")) == lines[1:]
    assert others(rewrite(lines)) == lines[1:2]
    assert "libtpu" in installs(rewrite([*lines, "jax"]))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], ["numpy<2"]),
        (["numpy"], ["numpy<2"]),
        (["numpy>=1.20 ; os_name == 'posix'"], ["numpy>=1.20,<2 ; os_name == 'posix'"]),
        (["numpy==1.26.4"], ["numpy==1.26.4"]),
        (["numpy<1.25"], ["numpy<1.25"]),
    ],
)
def test_an_undeclared_cap_is_added_on_one_line(lines, expected):
    plan = rewrite(["torch==2.2.2", *lines])
    assert (others(plan), plan.warnings) == (expected, ())


@pytest.mark.parametrize("line", ["numpy==2.1.3", "numpy>=2"])
def test_a_cap_against_the_users_own_line_is_a_warning(line):
    plan = rewrite(["torch==2.2.2", line])
    assert others(plan) == [line]
    assert warned(plan, line, "numpy<2")


@pytest.mark.parametrize(
    ("line", "left"),
    [
        (f"--extra-index-url {INDEX}/cu121", []),
        (f"-i{INDEX}/cu121/", []),
        (f"--extra-index={INDEX}/nightly/cu121 ; sys_platform == 'linux'", []),
        (f"-f {INDEX}/cu121/torch_stable.html", []),
        (f"--pre -i {INDEX}/cu121 --trusted-host a.example", ["--pre --trusted-host a.example"]),
        (f"-i {INDEX}/cu121 -f 'https://a.example/a;b'", ["-f 'https://a.example/a;b'"]),
        (f"--extra-index-url {INDEX}/cpu", [f"--extra-index-url {INDEX}/cpu"]),
        ("--extra-index-url https://a.example/cu121", ["--extra-index-url https://a.example/cu121"]),
    ],
)
def test_index_options_for_another_back_end_are_dropped(line, left):
    assert options(rewrite([line, "torch==2.5.1"])) == left


def test_an_index_that_another_line_needs_is_repointed():
    plan = rewrite([f"--extra-index-url {INDEX}/cu121", "torch==2.5.1", "torch-tensorrt"])
    assert options(plan) == [f"--extra-index-url {INDEX}/cpu"]


def test_an_index_option_does_not_shut_out_what_comes_from_pypi():
    plan = rewrite([f"--index-url {INDEX}/cpu", "torch==2.8.0"], "tpu-v5e")
    assert "torch-xla" in installs(plan)
    assert options(plan) == []


@pytest.mark.parametrize(
    ("torch", "line", "on", "expected"),
    [
        ("2.4.0", "xformers==0.0.27.post2", "old", "0.0.27.post2 cu118"),
        ("2.7.1", "torchcodec==0.5+cu128", "v100", "0.5 cu126"),
        ("2.7.1", "torchao==0.11.0+cu128", "old", "0.11.0 cu118"),
    ],
)
def test_a_compiled_companion_follows_the_build(torch, line, on, expected):
    plan = rewrite([f"torch=={torch}", line], on)
    assert build(plan, line.partition("=")[0]) == expected


def test_a_publishers_page_stays_only_for_the_build_that_it_is_for():
    page = "-f https://data.pyg.org/whl/torch-2.5.0%2Bcu121.html"
    assert others(rewrite(["torch==2.5.1", page], "a100")) == [page]
    assert others(rewrite(["torch==2.5.1", page], "old")) == []


@pytest.mark.parametrize(
    "line",
    [
        "intel-extension-for-pytorch==2.5.0",
        "https://a.example/natten-0.17.4%2Bcu124-cp311-cp311-linux_x86_64.whl",
        "mystery==1.0+cu124",
    ],
)
def test_what_is_built_for_one_torch_gets_a_warning_when_the_build_changes(line):
    lines = ["torch==2.5.1+cu124", line]
    assert rewrite(lines, "a100").warnings == ()
    changed = rewrite(lines, "old")
    assert others(changed) == [line]
    assert warned(changed, "built for one torch")


@pytest.mark.parametrize(
    ("torch", "name", "version"), [("1.8.1", "torchcsprng", "0.2.1"), ("2.4.0", "torchdata", "0.8.0")]
)
def test_the_rarer_companions_follow_too(index, tmp_path, torch, name, version):
    for backend in ("cpu", "cu111"):
        index.add(f"/whl/{backend}/torch-{torch}+{backend}-py3-none-any.whl")
        index.add(f"/whl/{backend}/{name}-{version}+{backend}-py3-none-any.whl")
    lines = [f"torch=={torch}+cu111", f"{name}=={version}+cu111"]
    plan = rewrite(lines, offline=False, index_url=(index.url,), cache_dir=str(tmp_path))
    assert build(plan, name) == f"{version} cpu"


@pytest.mark.parametrize(("option", "warns"), [("", True), ("--find-links https://a.example/wheels", False)])
def test_a_page_on_tritons_own_line_may_supply_it_for_an_own_torch(option, warns):
    torch = "https://a.example/torch-2.5.1%2Brocm6.2-cp311-cp311-linux_x86_64.whl"
    amd = worker("cpu", python="3.11", accelerator="rocm", devices=("gfx942",))
    plan = rewrite([torch, f"pytorch-triton-rocm {option}"], amd)
    assert bool(warned(plan, "a triton of its own make")) is warns


@pytest.mark.parametrize("glibc", [None, ""])
def test_a_linux_without_glibc_is_named_so(glibc):
    with pytest.raises(NoBuildError, match="no wheel for linux without glibc"):
        rewrite(["torch==2.8.0"], worker("cpu", glibc=glibc))
