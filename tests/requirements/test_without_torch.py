"""Lists that name nothing of the torch family, though a package may bring it."""

import pytest

from agent_torch.model.errors import InputError
from tests.requirements.helpers import HASH, INDEX, code, installs, options, rewrite


@pytest.mark.parametrize(
    ("folder", "on", "stays"),
    [
        ("cu126", "cpu", False),
        ("cu126", "mi300x", False),
        ("cu126", "old", False),
        ("cpu", "a100", False),
        ("cu126", "a100", True),
        ("cpu", "mac", True),
        ("rocm6.4", "mi300x", True),
    ],
)
def test_an_index_option_stays_only_if_its_builds_run_here(folder, on, stays):
    option = f"--extra-index-url {INDEX}/{folder}"
    assert options(rewrite([option, "ultralytics"], on)) == ([option] if stays else [])


def test_an_option_that_suits_moves_to_the_mirror():
    plan = rewrite(
        [f"--extra-index-url {INDEX}/cu126", "timm"], "a100", index_url=("https://mirror.test/whl",)
    )
    assert options(plan) == ["--extra-index-url https://mirror.test/whl/cu126"]


@pytest.mark.parametrize(
    ("on", "left"),
    [("mac", []), ("cpu", ["triton"]), ("a100", ["nvidia-cublas-cu12", "triton"])],
)
def test_another_machines_libraries_go(on, left):
    plan = rewrite(["ultralytics", "nvidia-cublas-cu12==12.4.5.8", "triton==3.1.0", "libtpu==0.0.17"], on)
    assert list(installs(plan)) == ["ultralytics", *left]
    assert rewrite(plan.text, on).text == plan.text


def test_a_library_that_another_framework_needs_stays():
    assert "nvidia-nccl-cu12" in installs(rewrite(["xgboost==2.1.0", "nvidia-nccl-cu12==2.21.5"]))


def test_a_lock_without_torch_stays_whole():
    lines = [f"--extra-index-url {INDEX}/cu126", f"speech==1 {HASH}", f"nvidia-cudnn-cu12==9.1.0.70 {HASH}"]
    assert code(rewrite(lines).text) == lines


@pytest.mark.parametrize(
    ("marker", "applies"),
    [
        ('python_full_version >= "3.11.1"', True),
        ('python_full_version < "3.11.1"', False),
        ('python_full_version < "3.12"', True),
    ],
)
def test_a_described_python_is_a_late_patch_release_for_markers_as_for_wheels(marker, applies):
    assert (rewrite([f"torch==2.5.1 ; {marker}"]).choice is not None) is applies


@pytest.mark.parametrize("fragment", ["subdirectory=torchax", "subdirectory=a/b&x=1"])
def test_a_folder_of_a_known_repository_is_another_project(fragment):
    plan = rewrite(["torch==2.8.0", f"git+https://github.com/pytorch/xla.git#{fragment}"], "tpu-v5e")
    assert [(candidate.name, candidate.source) for candidate in plan.candidates[1:]] == [
        ("torch-xla", "pypi"),
        ("libtpu", "pypi"),
    ]


@pytest.mark.parametrize(
    "text", ['version = 1\n[[package]]\nname = "torch"', '[project]\nname = "a"', '{\n"default": {}}']
)
def test_a_project_or_lock_file_is_not_taken_for_a_list_without_torch(text):
    with pytest.raises(InputError, match=r"project or lock file|JSON"):
        rewrite(text)
