"""Laws of the rewrite, on generated files."""

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_torch.model.errors import NoBuildError
from tests.requirements.helpers import HASH, INDEX, code, rewrite

WORKERS = ["cpu", "old", "a100", "v100", "h100", "gh200", "mi300x", "intel-max", "tpu-v5e", "mac", "windows"]
TORCHES = [
    "torch==2.2.2",
    "torch==2.6.0+cu124",
    "torch==2.7.1",
    "torch==2.8.0+xpu",
    "torch==2.11.0",
    "pytorch==2.5.1",
]
RELATED = [
    "torchvision",
    "torchaudio",
    "torch>=2",
    "triton==3.2.0",
    "triton==3.6.0",
    "pytorch-triton-rocm==3.2.0",
    "nvidia-cublas-cu12==12.4.5.8",
    "nvidia-cusolver-cu12==11.6.1.9",
    "nvidia-nccl-cu12==2.21.5",
    "nvidia-cublas==13.1.0.3",
    "cuda-toolkit==13.0.2",
    "cuda-bindings==13.3.1",
    "cuda-pathfinder==1.6.0",
    "mkl==2025.1.0",
    "intel-sycl-rt==2025.1.1",
    "libtpu==0.0.17",
    "numpy>=1.20",
    "torch-scatter==2.1.2+pt26cu124",
]
OPTIONS = [
    f"-i {INDEX}/cu124",
    f"--extra-index-url {INDEX}/cpu",
    "-f https://data.pyg.org/whl/torch-2.6.0+cu124.html",
]
UNRELATED = [
    "",
    "# torch==1.0",
    "  Flask [async] >= 2  # ünï",
    "scipy==1.1 \\\n    ; os_name == 'posix'",
    "xgboost==2.1",
    "jax",
    "torchmetrics==1.0",
    "-e git+https://git.example/a#egg=a",
    "--trusted-host a.example",
    "old==1.0-my-build",
]
ENDINGS = [
    "",
    "  # why",
    " ; os_name == 'nt'",
    "\n    # via torch",
    "\n    # via kernels",
    "  # via cuda-toolkit",
]


@st.composite
def files(draw):
    """The text, and the unrelated lines in it."""
    ending = st.sampled_from(ENDINGS)
    named = [draw(st.sampled_from(TORCHES)), *draw(st.lists(st.sampled_from(RELATED), max_size=8))]
    hashed = f" {HASH}" * draw(st.booleans())
    lines = [line + (end + hashed if ";" in (end := draw(ending)) else hashed + end) for line in named]
    lines += draw(st.lists(st.sampled_from(OPTIONS + UNRELATED), max_size=6, unique=True))
    lines = draw(st.permutations(lines))
    return "".join(f"{line}\n" for line in lines), [line for line in lines if line in UNRELATED]


def rewritten(text, on):
    try:
        return rewrite(text, on)
    except NoBuildError:
        return None


@settings(max_examples=200)
@given(files(), st.sampled_from(WORKERS))
def test_untouched_lines_survive_in_order_and_a_second_rewrite_changes_nothing(file, on):
    text, unrelated = file
    plan = rewritten(text, on)
    if plan is None:
        return
    rest = f"\n{plan.text}"
    for line in unrelated:
        rest = rest[rest.index(f"\n{line}\n") + len(line) + 1 :]
    assert rewrite(plan.text, on).text == plan.text


@given(files(), st.sampled_from(WORKERS))
def test_a_locked_file_stays_locked_and_gains_no_line_without_a_hash(file, on):
    text, _ = file
    plan = rewritten(text, on)
    if plan and HASH in text:
        new = [line for line in code(plan.text) if line not in code(text) and not line.startswith("-")]
        assert all(" --hash=sha256:" in line for line in new)
        assert rewrite(plan.text, on).request.hash_locked
