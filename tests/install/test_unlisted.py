import threading

import pytest

from tests.install.environments import installers
from tests.support.releases import RELEASES, add_package, add_torch, torch_downloads

pytestmark = pytest.mark.slow


def refuse_pages(handler):
    return handler.path.startswith("/whl") and handler.path.endswith(("/", ".html")) and handler.reply(503)


@pytest.mark.parametrize(
    ("needs", "worker", "expected"),
    [
        ("torch>=2.0", "cpu", "2.8.0+cpu"),
        ("torch>=2.0", "old-gpu", "2.4.0+cu118"),
        ("torch==2.4.0", "gpu", "2.4.0+cu118"),
    ],
)
def test_a_torch_that_a_package_needs_is_this_workers_build(env, index, needs, worker, expected):
    add_package(index, "trainer", needs)
    env.install("trainer\n", worker=worker)
    assert env.versions == {"trainer": "1.0", "torch": expected}
    assert len(set(torch_downloads(index))) == 1
    assert not env.leftovers


def test_companions_and_extras_follow_and_a_second_run_changes_nothing(env, index):
    add_torch(index, "/whl/cu126", "2.8.0+cu126", ['plain; extra == "fast"'])
    add_package(index, "detector", "torch[fast]>=1.8", "torchvision>=0.9")
    add_package(index, "trainer", 'detector; extra == "vision"', 'torch==1.0; extra == "other"')
    env.install("trainer[vision]\n", worker="gpu")
    assert (
        env.versions.items()
        >= {"torch": "2.8.0+cu126", "torchvision": "0.23.0+cu126", "plain": "1.0"}.items()
    )
    before = env.snapshot()
    env.install("trainer[vision]\n", worker="gpu")
    assert env.snapshot() == before
    assert not index.downloads


def test_an_unlisted_torch_gets_its_triton_and_its_caps(env, index):
    add_torch(index, "/whl/rocm5.6", "2.1.0+rocm5.6", ["pytorch-triton-rocm==2.1.0"])
    index.add("/whl/pytorch_triton_rocm-2.1.0-py3-none-any.whl")
    add_package(index, "setuptools")
    add_package(index, "trainer", "torch", "numpy")
    env.install("trainer\n", worker="amd")
    expected = {"torch": "2.1.0+rocm5.6", "pytorch-triton-rocm": "2.1.0", "numpy": "1.26.4"}
    assert env.versions.items() >= expected.items()


def test_a_cap_gives_way_to_a_package_that_needs_more(env, index):
    add_torch(index, "/whl/cpu", "2.1.0+cpu")
    add_package(index, "setuptools")
    add_package(index, "trainer", "torch<2.2", "numpy>=2")
    assert "but a package needs another numpy" in env.install("trainer\n")
    assert env.versions["numpy"] == "2.2.0"


def test_a_list_that_needs_no_torch_gets_none(env, index):
    env.install("plain\n", "--strict", worker="gpu")
    assert env.versions == {"plain": "1.0"}
    assert not torch_downloads(index)


def test_a_list_that_needs_no_torch_leaves_an_installed_one_alone(env, index):
    add_package(index, "trainer", "torch")
    env.install("trainer\n")
    env.install("plain\n", worker="gpu")
    assert env.versions["torch"] == "2.8.0+cpu"


@pytest.mark.parametrize("fault", ["error", "silence"])
def test_a_list_that_needs_no_torch_does_not_mind_an_outage(env, index, monkeypatch, fault):
    """The silent index answers only after the install, and the lookup's own time limit is far off."""
    installed = threading.Event()
    silence = lambda handler: handler.path.startswith("/whl") and installed.wait()  # noqa: E731
    index.intercept = refuse_pages if fault == "error" else silence
    monkeypatch.setenv("AGENT_TORCH_TIMEOUT", "600")
    try:
        assert "warning:" not in env.install("plain\n", "--strict", worker="gpu")
    finally:
        installed.set()
    assert env.versions == {"plain": "1.0"}


def test_a_release_newer_than_we_know_does_not_slip_through(env, index):
    add_torch(index, "/simple", "7.0.0", backend="cu150")
    add_package(index, "trainer", "torch")
    env.install("trainer\n", worker="gpu")
    assert set(torch_downloads(index)) == {"/whl/cu126 2.8.0+cu126"}


def test_a_need_that_nothing_here_meets_is_refused_with_the_cause(env, index):
    add_package(index, "trainer", "torch>=2.8")
    log = env.install("trainer\n", worker="old-gpu", status=1)
    assert "needs torch>=2.8" in log and "the nearest that runs here is torch==2.4.0" in log
    assert "torch" not in env.versions
    assert not env.leftovers


def test_a_wrong_build_that_was_there_already_is_replaced(env, index):
    add_package(index, "trainer", "torch", "torchvision")
    env.install("trainer\n")
    env.install("trainer\n", worker="old-gpu")
    assert env.versions == {"trainer": "1.0", "torch": "2.4.0+cu118", "torchvision": "0.19.0+cu118"}


def test_an_images_wrong_build_is_hidden_when_a_package_needs_torch(env, index):
    env.inherit(add_torch(index, "/image", "2.8.0+cpu"))
    add_package(index, "trainer", "torch")
    env.install("trainer\n", worker="gpu")
    assert env.versions["torch"] == "2.8.0+cu126"


def test_pypis_build_with_the_same_version_as_ours_is_caught(env, index):
    """As on aarch64. PyPI's tag is the closer one, so that installers prefer it to the page's."""
    add_torch(index, "/whl/cu126", "2.9.0")
    add_torch(index, "/simple", "2.9.0", tag="py3-none-manylinux2014_x86_64", backend="cpu")
    add_package(index, "trainer", "torch")
    env.install("trainer\n", worker="gpu")
    assert "12.6" in (env.site / "torch" / "version.py").read_text()


def test_a_companion_pulled_in_beside_a_listed_torch_goes_with_it(env, index):
    add_package(index, "detector", "torchvision")
    env.install("torch==2.4.0\ndetector\n", worker="old-gpu")
    assert env.versions == {"detector": "1.0", "torch": "2.4.0+cu118", "torchvision": "0.19.0+cu118"}
    assert [path for path in index.downloads if path.startswith("/simple/torch")] == []
    before = env.snapshot()
    env.install("torch==2.4.0\ndetector\n", worker="old-gpu")
    assert env.snapshot() == before
    assert not index.downloads


def test_the_users_constraint_on_an_unlisted_torch_holds(env, index, tmp_path):
    add_package(index, "trainer", "torch")
    (tmp_path / "pins.txt").write_text("torch==2.4.0\n")
    env.install("-c pins.txt\ntrainer\n")
    assert env.versions["torch"] == "2.4.0+cpu"


def test_the_legacy_resolver_follows_the_first_of_two_demands_that_conflict(new_environment, index):
    env = new_environment("local-pip-legacy")
    add_package(index, "older", "torch<2.5")
    add_package(index, "newer", "torch>=2.8")
    assert "warning: pip takes newer" in env.install("older\nnewer\n")
    assert env.versions["torch"] == "2.4.0+cpu"
    assert len(set(torch_downloads(index))) == 1


@pytest.mark.parametrize("installer", installers("uv", "pip"))
@pytest.mark.parametrize("listed", ["", "torch==2.4.0\n"])
def test_resolve_can_steer_an_installer_that_the_user_runs(
    new_environment, index, tmp_path, installer, listed
):
    env = new_environment(installer)
    add_package(index, "detector", "torch", "torchvision")
    (tmp_path / "in.txt").write_text(f"{listed}detector\n")
    env.command("resolve", tmp_path / "in.txt", "--steer", "-o", tmp_path / "out.txt", worker="old-gpu")
    assert env.run_installer("-r", "out.txt").returncode == 0
    assert env.versions == {"detector": "1.0", "torch": "2.4.0+cu118", "torchvision": "0.19.0+cu118"}

    env.command("resolve", tmp_path / "out.txt", "--steer", worker="old-gpu")
    assert env.output == (tmp_path / "out.txt").read_text()


def test_steering_for_another_worker_replaces_the_old_lines(uv_env, index, tmp_path):
    add_package(index, "trainer", "torch")
    (tmp_path / "r.txt").write_text("trainer\n")
    for worker in ("old-gpu", "cpu"):
        uv_env.command("resolve", tmp_path / "r.txt", "--steer", "-o", tmp_path / "r.txt", worker=worker)
    assert uv_env.run_installer("-r", "r.txt").returncode == 0
    assert uv_env.versions["torch"] == "2.8.0+cpu"


@pytest.mark.parametrize("installer", installers("uv", "pip"))
@pytest.mark.parametrize(
    ("needs", "release"), [("torch<2.5", "2.4.0"), ("torchvision<0.20", "2.4.0"), ("torch", "2.8.0")]
)
def test_a_listed_range_gives_way_to_what_a_package_needs(new_environment, index, installer, needs, release):
    env = new_environment(installer)
    add_package(index, "trainer", needs)
    text = "torch>=2.1\ntorchvision\ntrainer\n"
    env.install(text)
    assert env.versions == {
        "trainer": "1.0",
        "torch": f"{release}+cpu",
        "torchvision": f"{RELEASES[release].vision}+cpu",
    }
    (download,) = set(torch_downloads(index))
    assert not download.startswith("/simple")
    before = env.snapshot()
    env.install(text)
    assert env.snapshot() == before
    assert not index.downloads


def test_a_listed_range_is_still_a_limit(uv_env, index):
    add_package(index, "trainer", "torch<2.5")
    uv_env.install("torch>=2.6\ntrainer\n", status=1)
    assert uv_env.versions == {}
