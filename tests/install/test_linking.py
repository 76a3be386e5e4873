"""Packages come from the store: fetched once, unpacked once, and whole whatever a task did to it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from agent_torch.downloads import store as store_module
from agent_torch.environment.installer import Installer, pip_flags
from agent_torch.environment.uv import UvError
from agent_torch.lock.indexes import indexes_of
from agent_torch.net.trust import configured_trust, sharing_trust
from tests.install.environments import WORKERS, Environment, with_each_installer
from tests.install.test_interruptions import finish
from tests.support.index import Index
from tests.support.interruptions import flaws_in, imported_version
from tests.support.releases import add_torch

pytestmark = pytest.mark.slow

TEXT = "torch==2.8.0\ntorchvision\n"
CUBLAS = "nvidia_cublas_cu12-12.6.4.1-py3-none-any.whl"
STACK = ["torch", "torchvision", "nvidia_cublas_cu12", "nvidia_nvjitlink_cu12"]
LIBRARY = "torch/lib/libtorch.so"


@pytest.fixture(autouse=True)
def published(new_environment, index):
    needs, files = ["plain", "nvidia-cublas-cu12==12.6.4.1"], {LIBRARY: bytes(1 << 20)}
    add_torch(index, "/whl/cu126", "2.8.0+cu126", needs, files=files)
    index.add(f"/simple/{CUBLAS}", ["nvidia-nvjitlink-cu12"])
    index.add("/simple/nvidia_cublas_cu12-12.9.0.0-py3-none-any.whl")
    index.add("/simple/nvidia_nvjitlink_cu12-12.6.85-py3-none-any.whl")


@pytest.fixture
def store():
    return Path(os.environ["AGENT_TORCH_CACHE_DIR"], "wheels-1")


@pytest.fixture
def another(tmp_path, index, monkeypatch, capfd):
    """Makes one more environment on the same machine."""
    return lambda installer="uv", place=tmp_path: Environment(
        Path(tempfile.mkdtemp(dir=place)), installer, index, monkeypatch, capfd
    )


def install(env, text=TEXT, *options, **keywords):
    return env.install(text, *options, worker="gpu", **keywords)


def stack_downloads(index):
    return sorted(name for path in index.downloads if (name := Path(path).name.split("-")[0]) in STACK)


def is_from_the_store(env, name):
    return any(json.loads(path.read_text())["wheel"] for path in env.site.glob(f"{name}-*/agent-torch.json"))


def unpacked(store):
    """Changes whenever a wheel is unpacked."""
    return {seal: seal.stat().st_ino for seal in store.glob("*/unpacked-*/seal.json")}


def await_bytecode(store, python="*"):
    deadline = time.monotonic() + 120
    while not all(any(seal.parent.glob(f"{python}.zip")) for seal in unpacked(store)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@with_each_installer
def test_nothing_is_fetched_or_unpacked_twice(env, another, index, store):
    assert "cache-unusable" not in install(env, TEXT, "--strict")
    assert stack_downloads(index) == sorted(STACK)
    before, second = unpacked(store), another(env.installer)
    install(second)
    assert (index.downloads, unpacked(store)) == ([], before)
    assert second.versions == env.versions and second.versions["nvidia-cublas-cu12"] == "12.6.4.1"
    assert flaws_in(second.site, [*STACK, "plain"]) == []


@with_each_installer
@pytest.mark.parametrize("is_fresh", [True, False], ids=["the same day", "days later"])
def test_a_pinned_list_installs_with_every_index_down(env, another, index, store, is_fresh):
    text, index.max_age = "torch==2.8.0\nnumpy==2.2.0\n", 0
    install(env, text)
    for mark in () if is_fresh else store.parent.glob("uv-*/agent-torch/*"):
        os.utime(mark, (0, 0))
    index.intercept = lambda handler: handler.reply(503)
    second = another(env.installer)
    install(second, text)
    assert second.versions == env.versions
    assert is_fresh == (not [path for _, path in index.requests if path.startswith("/simple")])


def test_a_script_runs_in_the_environment_that_it_was_linked_into(uv_env, another, index):
    files = {
        "torch/run.py": "import sys\ndef main(): print(sys.prefix)\n",
        "torch-2.8.0+cpu.dist-info/entry_points.txt": "[console_scripts]\ntorchrun = torch.run:main\n",
    }
    index.add("/whl/cpu/torch-2.8.0+cpu-py3-none-any.whl", files=files)
    for env in (uv_env, another()):
        env.install("torch==2.8.0\n")
        assert (
            subprocess.check_output([env.folder / "venv/bin/torchrun"], text=True) == f"{env.folder}/venv\n"
        )


def test_the_next_environment_compiles_nothing(uv_env, another, store):
    install(uv_env)
    await_bytecode(store)
    second = another()
    install(second)
    program = "import torch.version; print(torch.version.cuda)"
    done = subprocess.run([second.python, "-v", "-c", program], capture_output=True, text=True)
    assert done.stdout == "12.6\n"
    assert done.stderr.count(f"code object from '{second.site}/torch/__pycache__/") == 2


def test_another_python_shares_the_files_and_gets_its_own_bytecode(uv_env, another, store):
    install(uv_env)
    before = unpacked(store)
    install(another("pip"))
    await_bytecode(store, "*-3.12")
    other = another("pip")
    install(other)
    assert unpacked(store) == before
    compiled = [path.name for path in other.site.glob("torch/__pycache__/version*")]
    assert compiled == ["version.cpython-312.pyc"]


def test_a_linked_wheel_tells_its_origin_and_a_library_stays_a_pin(uv_env, index):
    install(uv_env)
    (origin,) = uv_env.site.glob("torch-*/direct_url.json")
    assert json.loads(origin.read_text())["url"] == f"{index.url}/cu126/torch-2.8.0%2Bcu126-py3-none-any.whl"
    assert not list(uv_env.site.glob("nvidia*/direct_url.json"))


def test_an_edit_of_code_stays_in_its_environment(uv_env, another, store):
    second = another()
    install(second)
    await_bytecode(store)
    install(uv_env)
    (uv_env.site / "torch" / "__init__.py").write_text("__version__ = 'edited'\n")
    install(uv_env)
    third = another()
    assert "unpacking it again" not in install(third)
    versions = [imported_version(env.python) for env in (uv_env, second, third)]
    assert versions == ["edited", "2.8.0+cu126", "2.8.0+cu126"]


@pytest.mark.parametrize("damage", ["written", "deleted"])
def test_a_damaged_copy_in_the_store_does_not_reach_the_next_environment(
    uv_env, another, index, store, damage
):
    install(uv_env)
    (library,) = store.glob(f"*/unpacked-*/files/**/{LIBRARY}")
    if damage == "written":
        library.chmod(0o644)
        library.write_bytes(b"#" * (1 << 20))
    else:
        (library.parents[1] / "version.py").unlink()
    second = another()
    assert "something has changed the unpacked torch-2.8.0" in install(second)
    assert index.downloads == []
    assert flaws_in(second.site, STACK) == []


def test_the_store_may_be_deleted_under_an_environment(uv_env, store):
    install(uv_env)
    await_bytecode(store)
    shutil.rmtree(store)
    assert imported_version(uv_env.python) == "2.8.0+cu126"
    assert "(installed already)" in install(uv_env)


def test_on_another_file_system_the_files_are_copied(another, store, tmp_path, monkeypatch):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == store.parent.stat().st_dev:
        pytest.skip("needs a second file system")
    install(another())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        env = another(place=place)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        install(env)
        assert flaws_in(env.site, STACK) == []
        assert (env.site / LIBRARY).stat().st_nlink == 1


def test_uv_link_mode_copy_keeps_each_environment_apart(uv_env, monkeypatch):
    monkeypatch.setenv("UV_LINK_MODE", "copy")
    install(uv_env)
    assert (uv_env.site / LIBRARY).stat().st_nlink == 1


def test_the_wheels_of_the_first_release_are_unpacked_where_they_lie(uv_env, another, store, index):
    install(uv_env)
    await_bytecode(store)
    for path in [*store.glob("*/verified"), *store.glob("*/unpacked-*")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    second = another()
    install(second)
    assert stack_downloads(index) == [] and is_from_the_store(second, "torch")


def test_three_installs_at_once_share_each_download(another, index, tmp_path):
    (tmp_path / "r.txt").write_text(TEXT)
    (tmp_path / "w.json").write_text(json.dumps(WORKERS["gpu"]))
    envs = [another() for _ in range(3)]
    command = [sys.executable, "-m", "agent_torch", "install", "r.txt", "--worker=w.json", "--index-url"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, index.url, "--python", env.python], **options) for env in envs]
    log = "".join(finish(process, 0) for process in processes)
    assert stack_downloads(index) == sorted(STACK)
    assert "cache-unusable" not in log
    assert [flaws_in(env.site, STACK) for env in envs] == [[]] * 3


class TestTheInstallersSettings:
    @pytest.fixture
    def private(self, index):
        """An index behind a password, which alone has the library."""
        with Index() as private:
            private.files[f"/simple/{CUBLAS}"] = index.files.pop(f"/simple/{CUBLAS}")
            private.intercept = lambda handler: not handler.headers["Authorization"] and handler.reply(401)
            yield private.pypi_url.replace("://", "://me:s3cret@")

    @pytest.mark.parametrize("way", ["variable", "pip.conf", "line"])
    def test_pips_extra_index_and_its_password(self, new_environment, private, store, monkeypatch, way):
        env = new_environment("local-pip")
        if way == "variable":
            monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private)
        elif way == "pip.conf":
            monkeypatch.setenv("PIP_CONFIG_FILE", str(env.folder / "pip.conf"))
            (env.folder / "pip.conf").write_text(f"[global]\nextra-index-url =\n  {private}\n")
        monkeypatch.setenv("PRIVATE", private)
        log = install(env, "--extra-index-url ${PRIVATE}\n" * (way == "line") + TEXT)
        assert is_from_the_store(env, "nvidia_cublas_cu12") and "s3cret" not in log
        assert not [path for path in store.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

    def test_a_page_without_hashes_costs_no_download_the_second_time(self, uv_env, another, index):
        index.files[f"/flat/{CUBLAS}"] = index.files.pop(f"/simple/{CUBLAS}")
        index.files["/flat/links.html"] = f'<a href="{CUBLAS}">{CUBLAS}</a>'.encode()
        text = f"--find-links {index.origin}/flat/links.html\n{TEXT}"
        install(uv_env, text)
        second = another()
        install(second, text)
        assert stack_downloads(index) == []

    def test_flags_with_relative_paths_and_pips_other_words_for_true(self, tmp_path, monkeypatch):
        (tmp_path / "wheels").mkdir()
        monkeypatch.setenv("PIP_PRE", "y")
        monkeypatch.setenv("PIP_NO_DEPS", "n")
        flags = [*pip_flags(str(tmp_path)), "-f", "wheels", "-f", "absent", "--pre=x"]
        indexes = indexes_of(Installer(python="python", configured=flags, folder=tmp_path), [])
        assert (indexes.switches, indexes.unusual) == (
            ["--prerelease=allow", "--index-strategy=unsafe-best-match"],
            None,
        )
        assert [each.value for each in indexes._options() if "://" in each.value][-1] == (
            tmp_path / "wheels"
        ).as_uri()

    def test_a_proxy_and_a_trusted_host_among_the_flags_count_for_us_too(self, tmp_path):
        flags = ["--proxy", "proxy.example:3128", "--trusted-host=mirror.example"]
        with sharing_trust(str(tmp_path), tmp_path, flags):
            trust = configured_trust(os.environ)
        assert (trust.proxy, trust.insecure_hosts) == ("http://proxy.example:3128", ("mirror.example",))

    def test_pip_is_not_led_by_uvs_settings(self, new_environment, monkeypatch):
        env = new_environment("local-pip")
        with Index() as uvs:
            monkeypatch.setenv("UV_DEFAULT_INDEX", uvs.pypi_url)
            install(env)
            assert not uvs.requests and is_from_the_store(env, "nvidia_cublas_cu12")

    def test_a_constraint_holds_for_a_library(self, uv_env, index):
        index.add("/simple/nvidia_nvjitlink_cu12-12.9.86-py3-none-any.whl")
        constrained = uv_env.folder / "pins.txt"
        constrained.write_text("nvidia-nvjitlink-cu12<12.7\n")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("UV_CONSTRAINT", str(constrained))
            install(uv_env)
        assert uv_env.versions["nvidia-nvjitlink-cu12"] == "12.6.85" and is_from_the_store(
            uv_env, "nvidia_nvjitlink_cu12"
        )

    @pytest.mark.parametrize("is_right", [True, False])
    def test_a_locked_files_hashes_hold(self, uv_env, index, is_right):
        def locked(name):
            digest = hashlib.sha256(index.files[f"/simple/{name}-py3-none-any.whl"] * is_right).hexdigest()
            return f"{name.replace('-', '==')} --hash=sha256:{digest}\n"

        torch = hashlib.sha256(index.files["/whl/cu126/torch-2.8.0+cu126-py3-none-any.whl"]).hexdigest()
        libraries = locked("nvidia_cublas_cu12-12.6.4.1") + locked("nvidia_nvjitlink_cu12-12.6.85")
        plain = hashlib.sha256(index.files["/simple/plain-1.0-py3-none-any.whl"]).hexdigest()
        text = f"torch==2.8.0+cu126 --hash=sha256:{torch}\nplain==1.0 --hash=sha256:{plain}\n{libraries}"
        install(uv_env, text, status=0 if is_right else 1)
        assert (is_from_the_store(uv_env, "torch"), is_from_the_store(uv_env, "nvidia_cublas_cu12")) == (
            is_right,
            is_right,
        )

    def test_no_deps_holds_for_the_stack_too(self, new_environment, monkeypatch):
        env = new_environment("local-pip")
        monkeypatch.setenv("PIP_NO_DEPS", "1")
        install(env)
        assert set(env.versions) == {"torch", "torchvision"}

    def test_a_flag_that_only_pip_can_honour_leaves_it_the_list(self, new_environment, monkeypatch):
        env = new_environment("local-pip")
        monkeypatch.setenv("PIP_PREFER_BINARY", "1")
        assert "the task's installer takes the list: it is set to use --prefer-binary" in install(env)
        assert is_from_the_store(env, "torch")
        assert flaws_in(env.site, [*STACK, "plain"]) == []

    def test_pip_goes_on_without_an_extra_index_that_is_dead(self, new_environment, monkeypatch):
        env = new_environment("local-pip")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "http://127.0.0.1:1/simple")
        assert "127.0.0.1:1/simple is left out" in install(env)
        assert is_from_the_store(env, "plain")


class TestFallingBack:
    def test_a_wheel_that_the_store_cannot_unpack_costs_a_note(self, uv_env, monkeypatch):
        def run_uv(*arguments):
            raise UvError("uv says: no")

        monkeypatch.setattr(store_module, "run_uv", run_uv)
        assert "cannot unpack torch-2.8.0+cu126-py3-none-any.whl in the store" in install(
            uv_env, TEXT, "--strict"
        )
        assert flaws_in(uv_env.site, STACK) == []

    def test_pip_takes_the_list_that_uv_does_not_resolve_in_time(self, new_environment, monkeypatch):
        env = new_environment("local-pip")
        monkeypatch.setattr("agent_torch.lock.locker._RESOLVE_SECONDS", 0)
        assert "the task's installer takes the list" in install(env)
        assert env.versions["torch"] == "2.8.0+cu126"
        assert flaws_in(env.site, [*STACK, "plain"]) == []

    def test_a_dependency_that_cannot_be_had_keeps_the_old_stack(self, uv_env, index):
        install(uv_env, "torch==2.4.0\n")
        del index.files["/simple/plain-1.0-py3-none-any.whl"]
        install(uv_env, status=1)
        assert imported_version(uv_env.python) == "2.4.0+cu118"
        assert flaws_in(uv_env.site, ["torch"]) == []

    def test_what_would_exceed_the_limit_is_not_unpacked(self, uv_env, store, monkeypatch):
        monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", "1.5e-6")
        assert "more would exceed wheel_cache_gb" in install(uv_env)
        assert imported_version(uv_env.python) == "2.8.0+cu126"
        assert not list(store.glob("*/unpacked-*"))

    def test_a_disk_without_room_keeps_the_old_stack(self, uv_env, monkeypatch):
        install(uv_env, "torch==2.4.0\n")
        usage = shutil.disk_usage(uv_env.folder)._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        assert "for the new packages" in install(uv_env, status=3)
        assert imported_version(uv_env.python) == "2.4.0+cu118"

    def test_the_last_gigabytes_of_the_disk_are_left_free(self, uv_env, store, monkeypatch):
        usage = shutil.disk_usage(uv_env.folder)._replace(total=10**12, free=4 * 10**9)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        assert "no room on the disk" in install(uv_env)
        assert imported_version(uv_env.python) == "2.8.0+cu126"
        assert not list(store.rglob("*.whl"))


def test_an_unpacked_stack_that_nobody_uses_is_evicted_whole(uv_env, another, store, index, monkeypatch):
    (uv_env.folder / "r.txt").write_text(TEXT)
    command = [sys.executable, "-m", "agent_torch", "install", uv_env.folder / "r.txt", "--worker=a100"]
    subprocess.run([*command, "--python", uv_env.python, "--index-url", index.url], check=True)
    await_bytecode(store)
    for path in store.rglob("*"):
        os.utime(path, (0, 0))
    size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", str(size / 4 / 1e9))
    second = another()
    install(second, "torch==2.4.0\n")
    assert is_from_the_store(second, "torch")
    assert not list(store.glob("*/*/torch-2.8.0*")) and len(list(store.glob("*/unpacked-*"))) < len(STACK)
