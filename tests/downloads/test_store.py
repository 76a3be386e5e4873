import contextlib
import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import attrs
import pytest

from agent_torch.downloads import store
from agent_torch.downloads.store import Store
from agent_torch.downloads.store_folder import FOLDER, GRACE_SECONDS
from agent_torch.environment.locks import try_lock
from agent_torch.model.errors import InstallError
from agent_torch.model.settings import Settings
from tests.downloads.server import Files, body_of, publish
from tests.support.index import Index

ROOT = Path(__file__).parents[2]
TORCH = "/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl"


@pytest.fixture
def log():
    return []


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def get(index, cache, log):
    def run(*wheels, **changes):
        settings = Settings(index_url=(index.url,), cache_dir=str(cache), wheel_cache_gb=1)
        log.clear()
        fetched = Store(attrs.evolve(settings, **changes), log.append).fetch(wheels)
        return {wheel: each.path for wheel, each in fetched.items()}

    return run


@pytest.fixture
def tasks(cache):
    """Start processes that are ready to ask the cache for these wheels."""
    with contextlib.ExitStack() as stack:

        def start(count, *wheels):
            command = [sys.executable, "-m", "tests.downloads.task", cache, *(w.hashed_url for w in wheels)]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            started = [subprocess.Popen(command, cwd=ROOT, text=True, **pipes) for _ in range(count)]
            for process in started:
                stack.enter_context(process)
                stack.callback(process.kill)
            assert [process.stdout.readline() for process in started] == ["ready\n"] * count
            return started

        yield start


def go(process):
    process.stdin.write("\n")
    process.stdin.flush()


def notes(log):
    return [line.message for line in log if getattr(line, "code", None) == "cache-unusable"]


def stored(cache):
    return sorted(path.name.split("-")[1] for path in cache.rglob("*.whl"))


def age(path, seconds):
    for file in (path, *Path(path).parents[1].glob("verified")):
        os.utime(file, (time.time() - seconds,) * 2)


def releases(index, count):
    return [publish(index, f"/whl/cpu/torch-2.{minor}-py3-none-any.whl") for minor in range(count)]


def left_by_a_finished_task(tasks, *wheels):
    [task] = tasks(1, *wheels)
    return [Path(line) for line in task.communicate("\n")[0].splitlines()]


def test_a_size_of_zero_switches_it_off(index, get, cache):
    assert get(publish(index, TORCH), wheel_cache_gb=0) == {}
    assert not cache.exists() and not index.requests


def test_the_second_use_asks_nothing(index, get, log):
    wheel = publish(index, TORCH)
    path = get(wheel)[wheel]
    assert path.read_bytes() == body_of(index, wheel)
    assert path.parts[-2:] == ("cpu", wheel.filename)
    assert get(wheel) == {wheel: path}
    assert len(index.requests) == 1
    assert log == []


def test_one_name_with_other_bytes_is_another_entry(index, get):
    wheels = [publish(index, f"/whl/{name}/torch-2.5.1-py3-none-any.whl") for name in ("cpu", "cu124")]
    assert [path.read_bytes() for path in get(*wheels).values()] == [body_of(index, w) for w in wheels]


def test_a_mirrors_copy_is_the_same_entry(index, get):
    wheel = publish(index, TORCH)
    with Index() as mirror:
        copy = publish(mirror, TORCH)
        assert get(wheel)[wheel] == get(copy)[copy]
        assert not mirror.requests


def test_a_damaged_entry_costs_a_note(index, get, log):
    wheel = publish(index, TORCH)
    path = get(wheel)[wheel]
    path.write_bytes(bytes(path.stat().st_size))
    assert get(wheel)[wheel].read_bytes() == body_of(index, wheel)
    assert notes(log) == [f"the stored {wheel.filename} is damaged; downloading it again"]


def test_another_hash_fails_and_stores_nothing(index, get, cache):
    with pytest.raises(InstallError, match="sha256 differs"):
        get(attrs.evolve(publish(index, TORCH), sha256="0" * 64))
    assert stored(cache) == []


def test_a_wheel_that_is_not_to_be_had_is_left_to_the_installer(index, get, cache, log):
    present, absent = releases(index, 2)
    del index.files["/whl/cpu/torch-2.1-py3-none-any.whl"]
    assert list(get(present, absent)) == [present]
    assert "HTTP 403; the installer will fetch torch itself" in notes(log)[0]
    assert len(list(cache.glob("*/*.lock"))) == 1


def test_offline_uses_what_is_there_and_asks_nothing(index, get, log):
    known, unknown = releases(index, 2)
    nightly = publish(index, TORCH, hashed=False)
    get(known, nightly)
    index.requests.clear()
    assert list(get(known, unknown, nightly, offline=True)) == [known, nightly]
    assert not index.requests and not notes(log)


def test_nothing_is_written_outside_the_cache(index, get, tmp_path, log):
    wheel = publish(index, TORCH)
    index.intercept = lambda handler: handler.reply(200, body_of(index, wheel))
    assert get(attrs.evolve(wheel, url=f"{index.url}/{'..%2F' * 4}{wheel.filename}")) == {}
    assert "refusing to store" in notes(log)[0]
    assert list(tmp_path.iterdir()) == []


def test_no_credential_is_stored(index, get, cache):
    wheel = publish(index, TORCH, hashed=False)
    signed = attrs.evolve(wheel, url=f"{wheel.url}?token=s3cret")
    assert get(signed, index_url=(index.url.replace("://", "://me:s3cret@"),))
    for path in cache.rglob("*"):
        assert "s3cret" not in str(path) and (path.is_dir() or b"s3cret" not in path.read_bytes())


class TestWheelsWithoutAHash:
    def test_an_unchanged_one_costs_one_head_request(self, index, get):
        wheel = publish(index, TORCH, hashed=False)
        Files(index)
        assert get(wheel) == get(wheel)
        assert [method for method, _ in index.requests] == ["GET", "HEAD"]

    @pytest.mark.parametrize("etags", [True, False])
    def test_an_overwritten_one_is_downloaded_again(self, index, get, etags):
        wheel = publish(index, TORCH, hashed=False)
        Files(index, etags=etags)
        get(wheel)
        publish(index, TORCH, hashed=False, seed=1)
        assert get(wheel)[wheel].read_bytes() == body_of(index, wheel)

    def test_the_copy_outlives_an_outage(self, index, get, log):
        wheel = publish(index, TORCH, hashed=False)
        paths = get(wheel)
        index.intercept = lambda handler: handler.reply(503)
        assert get(wheel) == paths
        assert "HTTP 503; the stored copy may be out of date" in notes(log)[0]

    @pytest.mark.parametrize(
        "junk", [b"", b"[]", b'{"sha256": 1}', b'{"sha256": 1, "size": 1, "revision": 1}']
    )
    def test_a_damaged_receipt_costs_a_download(self, index, get, cache, junk):
        wheel = publish(index, TORCH, hashed=False)
        Files(index)
        get(wheel)
        next(cache.rglob("receipt.json")).write_bytes(junk)
        assert get(wheel)[wheel].read_bytes() == body_of(index, wheel)
        assert len(index.downloads) == 2


class TestTheSizeLimit:
    """Each wheel has 51 kB."""

    def test_the_wheels_unused_for_longest_go_first(self, index, get, cache, tasks):
        *old, new = releases(index, 4)
        for path, hours in zip(left_by_a_finished_task(tasks, *old), (1, 3, 2)):
            age(path, hours * 3600)
        get(new, wheel_cache_gb=110e-6)
        assert stored(cache) == ["2.0", "2.3"]
        assert len(list(cache.glob("*/*"))) == 4

    def test_a_wheel_just_handed_out_stays_though_its_task_has_gone(self, index, get, cache, tasks):
        old, new = releases(index, 2)
        [path] = left_by_a_finished_task(tasks, old)
        age(path, 10**6)
        left_by_a_finished_task(tasks, old)
        get(new, wheel_cache_gb=60e-6)
        assert stored(cache) == ["2.0", "2.1"]

    def test_a_wheel_stays_for_as_long_as_its_task_lives(self, index, get, cache, tasks):
        old, new = releases(index, 2)
        [task] = tasks(1, old)
        go(task)
        age(task.stdout.readline().strip(), 100 * GRACE_SECONDS)
        get(new, wheel_cache_gb=60e-6)
        assert stored(cache) == ["2.0", "2.1"]
        task.kill()
        task.wait()
        get(new, wheel_cache_gb=60e-6)
        assert stored(cache) == ["2.1"]

    def test_an_abandoned_download_is_evicted_and_a_foreign_file_is_not(self, index, get, cache):
        abandoned, new = releases(index, 2)
        Files(index, cuts=[40_000, 0, 0, 0])
        get(abandoned)
        foreign = cache / FOLDER / "mine" / "notes"
        foreign.parent.mkdir()
        foreign.write_bytes(bytes(100_000))
        for path in (foreign, *cache.rglob("partial*")):
            age(path, 10**6)
        get(new, wheel_cache_gb=60e-6)
        assert foreign.exists() and not list(cache.rglob("partial*"))

    def test_a_wheel_larger_than_the_cache_is_left_to_the_installer(self, index, get, log):
        assert get(publish(index, TORCH), wheel_cache_gb=10e-6) == {}
        assert "has 51 kB, more than wheel_cache_gb allows" in notes(log)[0]


class TestABadDisk:
    def test_a_cache_that_cannot_be_made_costs_a_note(self, index, get, cache, log):
        cache.write_text("a file in the way")
        assert get(publish(index, TORCH)) == {}
        assert len(notes(log)) == 1 and "cannot use the store" in notes(log)[0]

    def test_a_read_only_cache_serves_what_it_has(self, index, get, log, monkeypatch):
        def refuse(*arguments, **options):
            raise OSError(errno.EROFS, "Read-only file system")

        known, unknown = releases(index, 2)
        paths = get(known)
        # Permissions do not stop root, so the calls that would write fail instead.
        real_open = os.open
        monkeypatch.setattr(
            os, "open", lambda path, flags, *mode: (refuse if mode else real_open)(path, flags)
        )
        monkeypatch.setattr(os, "utime", refuse)
        assert get(known, unknown) == paths
        assert len(notes(log)) == 1 and "Read-only file system" in notes(log)[0]
        assert get(known, wheel_cache_gb=10e-6) == paths
        assert len(notes(log)) == 1 and "stays over its limit" in notes(log)[0]

    def test_a_wheel_that_would_fill_the_disk_is_not_started(self, index, get, cache, log, monkeypatch):
        usage = shutil.disk_usage(ROOT)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        assert get(publish(index, TORCH)) == {}
        assert "no room on the disk" in notes(log)[0]
        assert list(cache.glob("*/*")) == []

    def test_a_write_that_fails_midway_gives_the_room_back(self, index, get, cache, log):
        resource = pytest.importorskip("resource")
        wheel = publish(index, TORCH, 3_000_000)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
        try:
            assert get(wheel) == {}
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "File too large" in notes(log)[0]
        assert not list(cache.rglob("partial"))


def test_a_task_that_is_stuck_is_not_waited_for_for_ever(index, get, cache, log, monkeypatch):
    wheel = publish(index, TORCH)
    get(wheel)[wheel].unlink()
    monkeypatch.setattr(store, "_PATIENCE_SECONDS", 0.3)
    with try_lock(next(cache.glob("*/*.lock"))) as locked:
        assert locked and get(wheel) == {}
    assert log[0].startswith("waiting for another task") and "has stopped moving" in log[1].message


@pytest.mark.slow
def test_32_tasks_share_one_download_while_those_that_write_are_killed(index, cache, tasks):
    """Six are killed, each in the middle of a write. The rest go on from where those stopped."""
    wheels = [publish(index, TORCH, 1_000_000), publish(index, TORCH.replace("cpu", "cu126"), 1_000_000)]
    files = Files(index, delay=0.02)
    processes = tasks(32, *wheels)
    victims, survivors = processes[:6], processes[6:]

    def written():
        return [path.stat().st_size for path in sorted(cache.rglob("partial"))]

    for victim in victims:
        before = written() or [0, 0]
        go(victim)
        while len(now := written()) < 2 or not all(new > old for new, old in zip(now, before)):
            assert victim.poll() is None and not stored(cache)
            time.sleep(0.002)
        if victim is victims[-1]:
            for survivor in survivors:
                go(survivor)
        victim.kill()
        victim.wait()

    for survivor in survivors:
        output, errors = survivor.communicate(timeout=120)
        assert survivor.returncode == 0 and "note:" not in errors, errors
        assert [Path(line).read_bytes() for line in output.splitlines()] == [
            body_of(index, w) for w in wheels
        ]
    assert len(files.starts) <= 2 * (len(victims) + 1)
    assert files.starts.count(0) == 2
    assert not list(cache.rglob("partial*"))
