"""The stack comes from the store: fetched once, unpacked once, and whole whatever a task did to it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_torch.downloads import unpacked
from agent_torch.environment import uv
from agent_torch.environment.uv import UvError
from agent_torch.install.indexes import indexes_of
from agent_torch.install.installer import Uv, pip_flags
from agent_torch.net.trust import configured_trust, sharing_trust
from tests.downloads.server import Files
from tests.install.environments import WITH_STORE, WORKERS, Environment, installers
from tests.install.test_interruptions import finish
from tests.support.index import Index
from tests.support.interruptions import flaws_in, imported_version
from tests.support.releases import add_torch

TEXT = "torch==2.8.0\ntorchvision\n"
CUBLAS = "nvidia_cublas_cu12-12.6.4.1-py3-none-any.whl"
STACK = ["torch", "torchvision", "nvidia_cublas_cu12", "nvidia_nvjitlink_cu12"]
each_installer = pytest.mark.parametrize("env", ["local-pip", *installers(*WITH_STORE)], indirect=True)


@pytest.fixture(autouse=True)
def published(new_environment, index):
    add_torch(index, "/whl/cu126", "2.8.0+cu126", ["plain", "nvidia-cublas-cu12==12.6.4.1"])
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


def is_linked(env, name):
    return any(env.site.glob(f"{name}-*.dist-info/agent-torch-link.json"))


def inodes(env):
    return {name: (env.site / name / "__init__.py").stat().st_ino for name in STACK}


@each_installer
def test_nothing_is_fetched_or_unpacked_twice(env, another, index):
    log = install(env, TEXT, "--strict")
    assert stack_downloads(index) == sorted(STACK)
    assert log.count("unpacking ") == len(STACK) and "cache-unusable" not in log
    second = another(env.installer)
    assert "unpacking" not in install(second)
    assert stack_downloads(index) == []
    assert inodes(second) == inodes(env)
    assert second.versions == env.versions and second.versions["nvidia-cublas-cu12"] == "12.6.4.1"
    assert flaws_in(second.site, STACK) == []
    assert not is_linked(second, "plain")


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


def test_the_first_import_compiles_nothing(uv_env):
    install(uv_env)
    program = "import torch.version; print(torch.version.cuda)"
    done = subprocess.run([uv_env.python, "-v", "-c", program], capture_output=True, text=True)
    assert done.stdout == "12.6\n"
    assert done.stderr.count(f"code object from '{uv_env.site}/torch/__pycache__/") == 2


def test_another_python_shares_the_files_and_gets_its_own_bytecode(uv_env, another, index):
    install(uv_env)
    other = another("pip")
    assert "unpacking" not in install(other)
    assert inodes(other) == inodes(uv_env)
    assert [path.name for path in other.site.glob("torch/__pycache__/version*")] == [
        "version.cpython-312.pyc"
    ]


def test_the_installer_is_not_started_when_the_store_has_all_that_is_missing(uv_env, monkeypatch):
    install(uv_env)
    install(uv_env, "torch==2.4.0\n")
    monkeypatch.setattr("agent_torch.install.installer.Uv.install", None)
    install(uv_env)
    assert imported_version(uv_env.python) == "2.8.0+cu126"


def test_a_linked_wheel_tells_its_origin_and_a_library_stays_a_pin(uv_env, index):
    install(uv_env)
    (origin,) = uv_env.site.glob("torch-*/direct_url.json")
    assert json.loads(origin.read_text())["url"] == f"{index.url}/cu126/torch-2.8.0%2Bcu126-py3-none-any.whl"
    assert not list(uv_env.site.glob("nvidia*/direct_url.json"))


@pytest.mark.parametrize("file", ["torch/__init__.py", "torch/__pycache__/version.*.pyc"])
def test_a_write_through_a_link_does_not_reach_the_next_environment(uv_env, another, index, file):
    install(uv_env)
    (path,) = uv_env.site.glob(file)
    sound = path.read_bytes()
    path.write_bytes(b"#" * len(sound))
    second = another()
    assert "a task has changed the unpacked torch-2.8.0" in install(second)
    assert stack_downloads(index) == []
    assert imported_version(second.python) == "2.8.0+cu126"
    assert b"####" not in next(second.site.glob(file)).read_bytes()


def test_nor_does_one_that_comes_while_the_installer_runs(uv_env, another, monkeypatch):
    install(uv_env)
    path, installer = uv_env.site / "torch" / "__init__.py", Uv.install

    def edit_and_install(*arguments):
        path.write_bytes(b"#" * path.stat().st_size)
        installer(*arguments)

    second = another()
    monkeypatch.setattr(Uv, "install", edit_and_install)
    assert "a task has changed the unpacked torch-2.8.0" in install(second)
    assert imported_version(second.python) == "2.8.0+cu126"


def test_the_copy_of_an_older_uv_goes_after_a_day(uv_env, another, store, monkeypatch):
    install(uv_env)
    monkeypatch.setattr(unpacked, "uv_version", lambda: "uv 99")
    install(another())
    seals = sorted(store.glob("*/unpacked-*/seal.json"), key=os.path.getmtime)
    assert len(seals) == 2 * len(STACK)
    for seal in seals:
        os.utime(seal, (0, 0))
    assert "unpacking" not in install(another())
    assert set(store.glob("*/unpacked-*/seal.json")) == set(seals[len(STACK) :])


def test_an_edit_outranks_the_stores_bytecode_and_the_command_keeps_it(uv_env):
    install(uv_env)
    (uv_env.site / "torch" / "__init__.py").write_text("__version__ = 'edited'\n")
    install(uv_env)
    assert imported_version(uv_env.python) == "edited"


def test_the_store_may_be_deleted_under_an_environment(uv_env, store):
    install(uv_env)
    shutil.rmtree(store)
    assert imported_version(uv_env.python) == "2.8.0+cu126"
    assert "installed already: torch" in install(uv_env)


def test_on_another_file_system_the_files_are_copied(another, store, tmp_path, monkeypatch):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == store.parent.stat().st_dev:
        pytest.skip("needs a second file system")
    install(another())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
        env = another(place=place)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        assert "unpacking" not in install(env)
        assert flaws_in(env.site, STACK) == [] and list(env.site.glob("torch/__pycache__/*.pyc"))
        assert (env.site / "torch" / "__init__.py").stat().st_nlink == 1


def test_uv_link_mode_copy_keeps_each_environment_apart(uv_env, monkeypatch):
    monkeypatch.setenv("UV_LINK_MODE", "copy")
    install(uv_env)
    assert {path.stat().st_nlink for path in (uv_env.site / "torch").rglob("*.py*")} == {1}


def test_the_wheels_of_the_first_release_are_unpacked_where_they_lie(uv_env, another, store, index):
    install(uv_env)
    for path in [*store.glob("*/verified"), *store.glob("*/unpacked-*")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    second = another()
    install(second)
    assert stack_downloads(index) == [] and is_linked(second, "torch")


def test_six_installs_at_once_share_each_download_and_each_unpacking(another, index, tmp_path):
    (tmp_path / "r.txt").write_text(TEXT)
    (tmp_path / "w.json").write_text(json.dumps(WORKERS["gpu"]))
    envs = [another() for _ in range(6)]
    command = [sys.executable, "-m", "agent_torch", "install", "r.txt", "--worker=w.json", "--index-url"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, index.url, "--python", env.python], **options) for env in envs]
    log = "".join(finish(process, 0) for process in processes)
    assert stack_downloads(index) == sorted(STACK)
    assert log.count("unpacking ") == len(STACK)
    assert all(inodes(env) == inodes(envs[0]) for env in envs)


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
        assert is_linked(env, "nvidia_cublas_cu12") and "s3cret" not in log
        assert not [path for path in store.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

    def test_a_page_without_hashes_costs_no_second_download(self, uv_env, another, index):
        index.files[f"/flat/{CUBLAS}"] = index.files.pop(f"/simple/{CUBLAS}")
        index.files["/flat/links.html"] = f'<a href="{CUBLAS}">{CUBLAS}</a>'.encode()
        Files(index)
        text = f"--find-links {index.origin}/flat/links.html\n{TEXT}"
        install(uv_env, text)
        assert stack_downloads(index) == sorted(STACK)
        second = another()
        install(second, text)
        assert stack_downloads(index) == [] and inodes(second) == inodes(uv_env)

    def test_flags_with_relative_paths_and_pips_other_words_for_true(self, tmp_path, monkeypatch):
        (tmp_path / "wheels").mkdir()
        monkeypatch.setenv("PIP_PRE", "y")
        monkeypatch.setenv("PIP_NO_DEPS", "n")
        flags = [*pip_flags(str(tmp_path)), "-f", "wheels", "-f", "absent", "--pre=x"]
        indexes = indexes_of(SimpleNamespace(flags=flags, is_uv=False, folder=tmp_path), [])
        assert (indexes.switches, indexes.unusual) == (["--prerelease=allow"], None)
        assert [each.value for each in indexes._options() if "://" in each.value][-1] == (
            tmp_path / "wheels"
        ).as_uri()

    def test_a_proxy_and_a_trusted_host_among_the_flags_count_for_us_too(self, tmp_path):
        flags = ["--proxy", "proxy.example:3128", "--trusted-host=mirror.example"]
        with sharing_trust(str(tmp_path), tmp_path, flags, with_uv=False):
            trust = configured_trust(os.environ)
        assert (trust.proxy, trust.insecure_hosts) == ("http://proxy.example:3128", ("mirror.example",))

    def test_pip_is_not_led_by_uvs_settings(self, new_environment, monkeypatch):
        env = new_environment("local-pip")
        with Index() as uvs:
            monkeypatch.setenv("UV_DEFAULT_INDEX", uvs.pypi_url)
            install(env)
            assert not uvs.requests and is_linked(env, "nvidia_cublas_cu12")

    def test_a_constraint_holds_for_a_library(self, uv_env, index):
        index.add("/simple/nvidia_nvjitlink_cu12-12.9.86-py3-none-any.whl")
        constrained = uv_env.folder / "pins.txt"
        constrained.write_text("nvidia-nvjitlink-cu12<12.7\n")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("UV_CONSTRAINT", str(constrained))
            install(uv_env)
        assert uv_env.versions["nvidia-nvjitlink-cu12"] == "12.6.85" and is_linked(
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
        install(uv_env, text, status=0 if is_right else 3)
        assert (is_linked(uv_env, "torch"), is_linked(uv_env, "nvidia_cublas_cu12")) == (is_right, is_right)

    def test_a_flag_that_only_pip_can_honour_leaves_the_stack_to_it(self, new_environment, monkeypatch):
        env = new_environment("local-pip")
        monkeypatch.setenv("PIP_NO_DEPS", "1")
        assert "nothing is linked from the store, as the installer is set to use --no-deps" in install(env)
        assert set(env.versions) == {"torch", "torchvision"}


class TestFallingBack:
    @pytest.mark.parametrize(
        ("step", "note"),
        [
            ("compile", "the installer will fetch nvidia-cublas-cu12 itself"),
            ("--target", "cannot unpack torch-2.8.0+cu126-py3-none-any.whl in the store"),
            ("torchvision==", "cannot link torchvision-0.23.0+cu126-py3-none-any.whl from the store"),
        ],
    )
    def test_a_failure_of_uv_costs_a_note(self, uv_env, monkeypatch, step, note):
        def run_uv(arguments, *others, **options):
            words = " ".join(map(str, arguments))
            if step in words and (step == "--target" or "--target" not in words):
                raise UvError("uv says: no")
            return uv.run_uv(arguments, *others, **options)

        install(uv_env, "torch==2.4.0\ntorchvision\n")
        monkeypatch.setattr(unpacked, "run_uv", run_uv)
        monkeypatch.setattr("agent_torch.install.indexes.run_uv", run_uv)
        assert note in install(uv_env, TEXT, "--strict")
        assert imported_version(uv_env.python) == "2.8.0+cu126"
        assert flaws_in(uv_env.site, STACK) == []

    def test_a_dependency_that_cannot_be_had_keeps_the_old_stack(self, uv_env, index):
        install(uv_env, "torch==2.4.0\n")
        del index.files["/simple/plain-1.0-py3-none-any.whl"]
        install(uv_env, status=3)
        assert imported_version(uv_env.python) == "2.4.0+cu118"
        assert flaws_in(uv_env.site, ["torch"]) == []

    def test_what_would_exceed_the_limit_is_not_unpacked(self, uv_env, store, monkeypatch):
        monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", "1.5e-6")
        assert "more would exceed wheel_cache_gb; the installer will do it" in install(uv_env)
        assert imported_version(uv_env.python) == "2.8.0+cu126"
        assert not list(store.glob("*/unpacked-*"))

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
    for path in store.rglob("*"):
        os.utime(path, (0, 0))
    size = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    monkeypatch.setenv("AGENT_TORCH_WHEEL_CACHE_GB", str(size / 4 / 1e9))
    second = another()
    install(second, "torch==2.4.0\n")
    assert is_linked(second, "torch")
    assert not list(store.glob("*/*/torch-2.8.0*")) and len(list(store.glob("*/unpacked-*"))) < len(STACK)
