"""A torch that needs ROCm as packages: installed, locked and mirrored, with this worker's kernels alone."""

import hashlib
import json
import re

import pytest

import agent_torch
from agent_torch.cli.main import main
from tests.install.environments import WORKERS, installers
from tests.support.builds import SDK_TARGETS, add_build, add_sdk
from tests.support.index import Index
from tests.support.releases import add_package

pytestmark = pytest.mark.slow

TEXT = "torch==2.14.1\nplain\n"
SDK = dict.fromkeys(("rocm", "rocm-sdk-core", "rocm-sdk-libraries", "rocm-sdk-device-gfx90a"), "7.14.0")
INSTALLED = {"torch": "2.14.1+rocm7.14", "triton-rocm": "3.8.0", "plain": "1.0", **SDK}
# pip 20.1.1 runs on a Python that has no such torch.
each_installer = pytest.mark.parametrize("env", ["local-pip", *installers(but="pip-20.1.1")], indirect=True)


@pytest.fixture(autouse=True)
def published(new_environment, index):
    triton = "triton-rocm==3.8.0"
    add_build(index, "2.14.1+rocm7.14", "", ["rocm[device-all,libraries]==7.14.*", triton], "py3-none-any")
    add_build(index, "2.14.1+rocm7.2", "", [triton], "py3-none-any")
    index.add("/whl/triton_rocm-3.8.0-py3-none-any.whl")
    index.add("/simple/rocm-0.1.0-py3-none-any.whl")
    add_sdk(index)


def device_downloads(index):
    return {target for path in index.downloads for target in re.findall(r"device_(gfx\w+?)-7.14.0-", path)}


def resolve(index, text, worker="mi300x"):
    return agent_torch.resolve(text, worker=worker, index_url=index.url)


@each_installer
@pytest.mark.parametrize("text", [TEXT, "trainer\nplain\n"], ids=["listed", "unlisted"])
def test_only_this_workers_kernels_are_installed(env, index, text):
    add_package(index, "trainer", "torch>=2.14")
    env.install(text, "--strict", worker="amd")
    assert {name: version for name, version in env.versions.items() if name != "trainer"} == INSTALLED
    assert device_downloads(index) == {"gfx90a"}
    before = env.snapshot()
    env.install(text, worker="amd")
    assert env.snapshot() == before


@each_installer
def test_the_rewritten_text_installs_by_itself(env, index):
    (env.folder / "r.txt").write_text(TEXT)
    env.command("resolve", env.folder / "r.txt", "-o", env.folder / "out.txt", worker="amd")
    result = env.run_installer("-r", "out.txt")
    assert result.returncode == 0, result.stderr
    assert INSTALLED.items() <= env.versions.items()


@each_installer
def test_a_locked_file_gets_the_sdks_hashes(env, index):
    plain = hashlib.sha256(index.files["/simple/plain-1.0-py3-none-any.whl"]).hexdigest()
    text = f"torch==2.14.1 --hash=sha256:{'0' * 64}\nplain==1.0 --hash=sha256:{plain}\n"
    assert all("--hash=" in line for line in resolve(index, text).text.splitlines())
    env.install(text, worker="amd")
    assert env.versions == INSTALLED


@each_installer
@pytest.mark.parametrize("way", ["install", "resolve"])
def test_a_mirror_has_the_fleets_kernels_and_serves_any_installer(env, index, way):
    (env.folder / "r.txt").write_text(TEXT)
    (env.folder / "fleet.conf").write_text(json.dumps({"workers": {"amd": WORKERS["amd"]}}))
    options = ["--fleet", str(env.folder / "fleet.conf"), "--dest", str(env.folder / "mirror")]
    assert main(["mirror", str(env.folder / "r.txt"), *options, "--index-url", index.url]) == 0
    assert device_downloads(index) == {"gfx90a"}
    with Index() as mirror:
        for path in filter(lambda each: each.is_file(), (env.folder / "mirror").rglob("*")):
            mirror.files[f"/{path.relative_to(env.folder / 'mirror')}"] = path.read_bytes()
        mirror.page = lambda path: mirror.files.get(f"{path}index.html")
        more = ["-o", env.folder / "out.txt"] * (way == "resolve")
        env.command(way, env.folder / "r.txt", *more, "--index-url", mirror.url, worker="amd", mirror=False)
        assert way == "install" or env.run_installer("-r", "out.txt").returncode == 0
        with pytest.raises(
            agent_torch.NoBuildError, match=r"needs rocm-sdk-device-gfx942==7\.14\.0, which the index lacks"
        ):
            resolve(mirror, TEXT)
    assert INSTALLED.items() <= env.versions.items()
    assert not [path for path in index.downloads if path.startswith("/whl")]


def test_a_mirror_gives_up_a_stand_in_once_it_has_the_real_package(index, tmp_path):
    (tmp_path / "r.txt").write_text(TEXT)
    for worker in (WORKERS["amd"], "mi300x"):
        (tmp_path / "fleet.conf").write_text(json.dumps({"workers": {"amd": worker}}))
        options = ["--fleet", str(tmp_path / "fleet.conf"), "--dest", str(tmp_path / "mirror")]
        assert main(["mirror", str(tmp_path / "r.txt"), *options, "--index-url", index.url]) == 0
    pages = {
        target: (tmp_path / f"mirror/whl/rocm7.14/rocm-sdk-device-{target}/index.html")
        for target in SDK_TARGETS
    }
    assert [target for target, page in pages.items() if "standin" in page.read_text()] == [
        "gfx1100",
        "gfx1999",
    ]


def test_the_sdk_goes_with_its_torch(uv_env):
    uv_env.install(TEXT, worker="amd")
    uv_env.install("torch==2.8.0\n")
    assert uv_env.versions == {"torch": "2.8.0+cpu", "plain": "1.0"}


def test_without_the_sdk_the_build_that_needs_none_is_taken(index):
    del index.files["/whl/rocm7.14/rocm-7.14.0.tar.gz"]
    plan = resolve(index, TEXT)
    assert str(plan.choice.backend) == "rocm7.2"
    assert "it needs rocm[device-all,libraries]==7.14.*, which the index lacks" in str(
        plan.to_json()["rejected"]
    )


def test_a_freeze_gets_a_source_for_each_of_the_sdks_pins_or_loses_them(index):
    pins = [
        "rocm==7.14.0",
        "rocm-sdk-core==7.14.0",
        "rocm-sdk-device-gfx1100==7.14.0",
        "rocm-sdk-devel==7.14.0",
    ]
    text = resolve(index, "\n".join(["torch==2.14.1+rocm7.14", *pins])).text
    assert [line for line in text.splitlines() if not line.startswith("#") and " @ " not in line] == []
    assert resolve(index, text).text == text


def test_a_refreshed_table_has_the_sdk(index, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_TORCH_STORAGE_URL", index.storage_url)
    index.has_ranges = True
    assert main(["table", "build", "-o", str(tmp_path / "wheels.txt"), "--index-url", index.url]) == 0
    options = {"worker": "mi300x", "index_url": index.url, "table": tmp_path / "wheels.txt"}
    offline = agent_torch.resolve(TEXT, offline=True, **options)
    assert offline.text == agent_torch.resolve(TEXT, **options).text
    assert "rocm_sdk_device_gfx942" in offline.text
