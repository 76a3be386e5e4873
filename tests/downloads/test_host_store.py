"""The store that a host shares with its containers. Two cache folders stand for the two sides."""

import hashlib
import io
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import attrs
import pytest

from agent_torch.downloads.intake import Intake
from agent_torch.downloads.store import Store, stored_file
from agent_torch.downloads.store_folder import FOLDER, OUTBOX_LINK, STORE_LINK, UsedWheel
from agent_torch.environment.interpreter import inspect_interpreter
from agent_torch.environment.locks import remove_unless_held
from agent_torch.environment.trees import place, room_for
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import wheel_at
from tests.support.wheels import build_wheel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="containers are Linux's")

NAME = "large-1.0-py3-none-any.whl"
FILES = {"large/__init__.py": "", "large/liblarge.so": "x" * 2**20, "large/bin/tool": "x" * 2**20}


@pytest.fixture
def log():
    return []


@pytest.fixture
def intake(tmp_path, log):
    intake = Intake(Settings(cache_dir=str(tmp_path / "host")), tmp_path / "host" / "containers", log.append)
    intake.outbox.mkdir(parents=True)
    (tmp_path / "host" / FOLDER).mkdir()
    return intake


@pytest.fixture
def container(intake, tmp_path):
    """Makes the settings of a new container."""

    def make():
        cache = Path(tempfile.mkdtemp(dir=tmp_path))
        (cache / STORE_LINK).symlink_to(tmp_path / "host" / FOLDER)
        (cache / OUTBOX_LINK).symlink_to(intake.outbox)
        return Settings(cache_dir=str(cache))

    return make


@pytest.fixture
def wheel(index):
    index.add(f"/simple/{NAME}", files=FILES)
    digest = hashlib.sha256(index.files[f"/simple/{NAME}"]).hexdigest()
    return wheel_at(f"{index.origin}/simple/{NAME}", sha256=digest)


def fetch(settings, wheel):
    with Store(settings, print, inspect_interpreter()) as store:
        stored = store.fetch([wheel])[wheel]
        return stored, store.receipt_for(stored, "")


def offer(intake, name, content, sha256=None, python="3.8.0"):
    path = intake.outbox / UsedWheel(python, sha256 or hashlib.sha256(content).hexdigest(), "any", name).name
    path.write_bytes(content)
    return path


def test_the_next_container_links_to_the_libraries_of_the_first_and_keeps_them_there(
    container, intake, wheel, index, tmp_path, log
):
    first, receipt = fetch(container(), wheel)
    assert not first.tree.is_borrowed
    intake.take_in()
    second, _ = fetch(container(), wheel)
    assert second.path == stored_file(wheel, container()) == tmp_path / "host" / FOLDER / receipt.wheel
    assert (len(index.downloads), log) == (1, [])

    site = tmp_path / "site-packages"
    site.mkdir()
    place(second.tree, attrs.evolve(inspect_interpreter(), site_packages=str(site)), receipt)
    assert [name for name in FILES if (site / name).is_symlink()] == ["large/liblarge.so"]
    assert (site / "large/liblarge.so").stat().st_size == 2**20
    assert 2**20 < room_for(second.tree, site) < 2**21
    assert not remove_unless_held(second.path)


def test_a_wheel_without_a_hash_is_downloaded_each_time_and_unpacked_once(container, intake, wheel, index):
    wheel = attrs.evolve(wheel, sha256=None)
    _, receipt = fetch(container(), wheel)
    intake.take_in()
    assert fetch(container(), wheel)[0].tree.is_borrowed
    assert len(index.downloads) == 2
    with Store(container(), print, inspect_interpreter()) as store:
        assert store.reopen(receipt).is_borrowed


def test_other_bytes_under_a_wheels_name_reach_no_other_container(container, intake, wheel, log):
    forged = build_wheel(NAME, files={"large/__init__.py": "forged"})
    offer(intake, NAME, forged, wheel.sha256)
    offer(intake, NAME, forged)
    intake.take_in()
    assert ["its sha256 differs" in str(note) for note in log] == [True]
    stored, _ = fetch(container(), wheel)
    assert (stored.tree.site / "large/__init__.py").read_text() == ""


def test_the_host_reads_only_plain_files_and_gets_past_the_rest(intake, tmp_path, log):
    secret = tmp_path / "secret"
    secret.write_bytes(build_wheel(NAME))
    link = offer(intake, NAME, secret.read_bytes())
    link.unlink()
    link.symlink_to(secret)
    os.mkfifo(intake.outbox / UsedWheel("3.8.0", "0" * 64, "any", NAME).name)
    offer(intake, NAME, b"no archive")
    offer(intake, "nameless.whl", b"no wheel")
    offer(intake, NAME, b"", "1" * 64)
    assert intake.take_in() == {"3.8.0": []}
    assert not intake.has_offers()
    assert len(log) == 2
    assert not any(path.read_bytes() == secret.read_bytes() for path in tmp_path.glob("host/*/*/*/*.whl"))


def test_the_host_unpacks_for_a_python_and_a_glibc_that_it_lacks(intake, log):
    name = f"new-1.0-cp39-cp39-manylinux_2_39_{os.uname().machine}.whl"
    offer(intake, name, build_wheel(name), python="3.9.1")
    (tree,) = intake.take_in()["3.9.1"]
    assert (tree.package.name, tree.bytecode.name, log) == ("new", "cpython-3.9.zip", [])


def test_a_changed_tree_is_not_borrowed_and_the_host_mends_it(container, intake, wheel):
    fetch(container(), wheel)
    ((tree,),) = intake.take_in().values()
    (tree.site / "large/__init__.py").write_text("changed")
    assert fetch(container(), wheel)[0].tree is None
    intake.take_in()
    assert (fetch(container(), wheel)[0].tree.site / "large/__init__.py").read_text() == ""


def test_a_wheel_that_is_too_large_to_unpack_evicts_nothing(
    container, intake, wheel, tmp_path, log, monkeypatch
):
    fetch(container(), wheel)
    ((tree,),) = intake.take_in().values()
    monkeypatch.setattr("agent_torch.downloads.store_folder.GRACE_SECONDS", 0)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as huge:
        huge.writestr("zeros", bytes(2 * 10**7))
    offer(intake, "huge-1.0-py3-none-any.whl", archive.getvalue())
    small = Settings(cache_dir=str(tmp_path / "host"), wheel_cache_gb=0.01)
    Intake(small, intake.outbox.parent, log.append).take_in()
    assert ["would exceed wheel_cache_gb" in str(note) for note in log] == [True]
    assert tree.info.exists()


def test_an_archive_with_an_unreadable_name_costs_only_a_note(intake, log):
    content = build_wheel(NAME, files={"\u00e9.py": ""}).replace("\u00e9.py".encode(), b"\xff\xff.py")
    offer(intake, NAME, content)
    assert intake.take_in() == {"3.8.0": []}
    assert ["cannot unpack" in str(note) for note in log] == [True]


def test_what_an_earlier_intake_has_left_blocks_no_wheel(container, intake, wheel):
    (intake.outbox.parent / "taken" / NAME).mkdir(parents=True)
    fetch(container(), wheel)
    intake.take_in()
    assert fetch(container(), wheel)[0].tree.is_borrowed
