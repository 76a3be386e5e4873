import base64
import hashlib
import threading
import time

import attrs
import pytest

from agent_torch.downloads import download
from agent_torch.downloads.download import Downloader, Unavailable, for_each, plain_filename
from agent_torch.downloads.progress import Progress
from agent_torch.model.errors import InstallError
from agent_torch.model.settings import Settings
from agent_torch.model.wheel import wheel_at
from tests.downloads.server import Files, body_of, publish
from tests.support.index import Index

TORCH = "/whl/cpu/torch-2.4.0+cpu-py3-none-any.whl"


@pytest.fixture
def log():
    return []


@pytest.fixture
def fetch(index, tmp_path, log):
    """Download into ``tmp_path`` and return the bytes."""

    def run(wheel, **settings):
        downloader = Downloader(Settings(**{"index_url": (index.url,), **settings}), Progress(log.append))
        receipt = downloader.download(wheel, tmp_path / "partial", tmp_path / "wheel")
        body = (tmp_path / "wheel").read_bytes()
        assert (receipt.sha256, receipt.size) == (hashlib.sha256(body).hexdigest(), len(body))
        return body

    return run


def test_a_download_leaves_only_the_verified_file(index, fetch, tmp_path, log):
    wheel = publish(index, TORCH)
    assert fetch(wheel) == body_of(index, wheel)
    assert [path.name for path in tmp_path.iterdir()] == ["wheel"]
    assert index.requests == [("GET", "/whl/cpu/torch-2.4.0%2Bcpu-py3-none-any.whl")]
    assert log == ["downloading torch-2.4.0+cpu-py3-none-any.whl (51 kB)"]


@pytest.mark.parametrize("hashed", [True, False])
def test_a_download_that_keeps_growing_resumes_however_often_it_is_cut(index, fetch, hashed):
    wheel = publish(index, TORCH, hashed=hashed)
    files = Files(index, cuts=[5000] * 6)
    assert fetch(wheel) == body_of(index, wheel)
    assert files.starts == list(range(0, 35000, 5000))


def test_a_later_run_resumes_what_an_earlier_one_left(index, fetch, log):
    wheel = publish(index, TORCH)
    files = Files(index, cuts=[20_000, 0, 0, 0])
    with pytest.raises(Unavailable, match="cut short"):
        fetch(wheel)
    assert fetch(wheel) == body_of(index, wheel)
    assert files.starts[-1] == 20_000
    assert log[-1] == "resuming torch-2.4.0+cpu-py3-none-any.whl (51 kB) at 20 kB"


def test_a_server_without_ranges_sends_the_whole_file_again(index, fetch):
    wheel = publish(index, TORCH)
    files = Files(index, cuts=[5000], ranges=False)
    assert fetch(wheel) == body_of(index, wheel)
    assert files.starts == [0, 0]


def test_a_range_other_than_the_one_asked_for_is_not_appended(index, fetch, tmp_path):
    wheel = publish(index, TORCH)
    body = body_of(index, wheel)
    (tmp_path / "partial").write_bytes(body[:100])
    wrong = {"Content-Range": f"bytes 50-{len(body) - 1}/{len(body)}"}
    index.intercept = lambda handler: "Range" in handler.headers and handler.reply(206, body[50:], wrong)
    assert fetch(wheel) == body


@pytest.mark.parametrize("left", [b"junk" * 100, b"x" * 100_000], ids=["damaged", "too long"])
def test_a_bad_partial_file_costs_a_second_download_and_no_error(index, fetch, tmp_path, left):
    wheel = publish(index, TORCH)
    Files(index)
    (tmp_path / "partial").write_bytes(left)
    assert fetch(wheel) == body_of(index, wheel)


@pytest.mark.parametrize("etags", [True, False])
def test_pieces_of_two_nightlies_are_never_joined(index, fetch, log, etags):
    wheel = publish(index, TORCH, hashed=False)
    Files(index, cuts=[20_000] * 20, etags=etags, ranges=False)
    with pytest.raises(Unavailable):
        fetch(wheel)
    publish(index, TORCH, hashed=False, seed=1)
    Files(index, etags=etags)
    assert fetch(wheel) == body_of(index, wheel)
    assert not [line for line in log if "resum" in line]


@pytest.mark.parametrize(
    ("origin", "named"),
    [("index", "the index page"), ("cache", "cached index page"), ("table", "static table")],
)
def test_another_hash_is_an_error_that_says_where_each_came_from(index, fetch, tmp_path, origin, named):
    real = publish(index, TORCH)
    with pytest.raises(InstallError) as raised:
        fetch(attrs.evolve(real, sha256="0" * 64, origin=origin))
    assert not isinstance(raised.value, Unavailable)
    _, expected, received, _ = str(raised.value).splitlines()
    assert "0" * 64 in expected and named in expected
    assert real.sha256 in received and real.url in received
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("hashed", [True, False])
def test_a_sign_in_page_is_not_taken_for_the_wheel(index, fetch, hashed):
    wheel = publish(index, TORCH, hashed=hashed)
    index.files[TORCH] = b"<html>Sign in</html>"
    with pytest.raises(InstallError, match="sign-in page"):
        fetch(wheel)


def test_without_a_hash_the_checksums_of_the_archive_decide(index, fetch):
    wheel = publish(index, TORCH, hashed=False)
    body = index.files[TORCH]
    index.files[TORCH] = body[:9000] + bytes(10) + body[9010:]
    with pytest.raises(InstallError, match="not a sound wheel"):
        fetch(wheel)


@pytest.mark.parametrize(("status", "requests"), [(403, 1), (404, 1), (429, 3), (503, 3)])
def test_only_passing_failures_are_retried(index, fetch, status, requests):
    wheel = publish(index, TORCH)
    index.intercept = lambda handler: handler.reply(status)
    with pytest.raises(Unavailable, match=f"HTTP {status}"):
        fetch(wheel)
    assert len(index.requests) == requests


@pytest.mark.parametrize(("asked", "pause"), [(7, 7), (86400, 30)])
def test_retry_after_is_honoured_up_to_half_a_minute(index, fetch, monkeypatch, asked, pause):
    wheel = publish(index, TORCH)
    index.intercept = lambda handler: (
        len(index.requests) == 1 and handler.reply(429, b"", {"Retry-After": asked})
    )
    pauses = []
    monkeypatch.setattr(download.time, "sleep", pauses.append)
    assert fetch(wheel) == body_of(index, wheel)
    assert pauses == [pause]


def test_a_silent_server_is_given_up(index, fetch):
    wheel = publish(index, TORCH)
    done = threading.Event()
    index.intercept = lambda handler: done.wait(30)
    with pytest.raises(Unavailable, match="timed out"):
        fetch(wheel, timeout=0.03)
    done.set()


def test_a_trickle_is_given_up(index, fetch):
    def trickle(handler):
        handler.reply(200, b"", {"Content-Length": 10**6})
        while True:
            handler.wfile.write(b" ")
            time.sleep(0.01)

    index.intercept = trickle
    with pytest.raises(Unavailable, match="slower than"):
        fetch(publish(index, TORCH), timeout=0.2)


def test_a_file_past_the_limit_is_refused_before_it_is_read(index, fetch, tmp_path):
    index.intercept = lambda handler: handler.reply(200, b"", {"Content-Length": 10**12})
    with pytest.raises(Unavailable, match=r"limit of 32\.0 GB"):
        fetch(publish(index, TORCH))
    assert list(tmp_path.iterdir()) == []


def test_an_endless_reply_stops_at_the_limit(index, fetch, monkeypatch):
    def endless(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            handler.wfile.write(bytes(10_000))

    monkeypatch.setattr(download, "MAX_WHEEL_BYTES", 100_000)
    index.intercept = endless
    with pytest.raises(Unavailable, match="limit"):
        fetch(publish(index, TORCH))


class TestPyTorchsTwoHosts:
    """Two names of the loopback server stand in for them."""

    @pytest.fixture(autouse=True)
    def first_host_is_down(self, index, monkeypatch):
        monkeypatch.setattr(download, "PYTORCH_HOSTS", ("127.0.0.1", "localhost"))
        index.intercept = lambda handler: handler.headers["Host"].startswith("127.") and handler.reply(503)

    def test_the_other_is_tried_at_once(self, index, fetch, log):
        wheel = publish(index, TORCH)
        assert fetch(wheel) == body_of(index, wheel)
        assert len(index.requests) == 2
        assert log[0] == "127.0.0.1 failed (HTTP 503); trying localhost"

    def test_the_other_is_left_alone_when_a_mirror_is_set(self, index, fetch, tmp_path):
        with pytest.raises(Unavailable) as raised:
            fetch(publish(index, TORCH), index_url=(tmp_path.as_uri(), index.url))
        assert "localhost" not in str(raised.value)

    def test_the_error_names_both_when_both_are_down(self, index, fetch):
        index.intercept = lambda handler: handler.reply(403)
        with pytest.raises(Unavailable, match=r"127\.0\.0\.1.*HTTP 403; .*localhost.*HTTP 403"):
            fetch(publish(index, TORCH))


def test_credentials_go_to_their_index_and_not_where_it_redirects(index, fetch, log):
    seen = {}
    with Index() as storage:
        wheel = attrs.evolve(publish(storage, TORCH), url=index.add(TORCH))

        def redirect(handler):
            seen["index"] = handler.headers["Authorization"]
            return handler.reply(302, b"", {"Location": storage.origin + handler.path})

        index.intercept = redirect
        storage.intercept = lambda handler: seen.update(storage=handler.headers["Authorization"])
        assert fetch(wheel, index_url=(index.url.replace("://", "://me:s3cret@"),)) == storage.files[TORCH]
    assert seen == {"index": "Basic " + base64.b64encode(b"me:s3cret").decode(), "storage": None}
    assert "s3cret" not in "".join(log)


def test_a_signed_link_stays_out_of_errors(index, fetch):
    with pytest.raises(Unavailable) as raised:
        fetch(wheel_at(f"{index.url}/cpu/torch-2.4.0-py3-none-any.whl?token=s3cret"))
    assert "s3cret" not in str(raised.value)


def test_a_redirect_cannot_reach_a_local_file(index, fetch, tmp_path):
    wheel = publish(index, TORCH)
    (tmp_path / "local.whl").write_bytes(body_of(index, wheel))
    index.intercept = lambda handler: handler.reply(302, b"", {"Location": (tmp_path / "local.whl").as_uri()})
    with pytest.raises(Unavailable, match="insecure"):
        fetch(wheel)
    assert len(index.requests) == 1


def test_a_folder_is_a_source_like_any_other(index, fetch, tmp_path):
    remote = publish(index, TORCH)
    source = tmp_path / "shared folder" / remote.filename
    wheel = attrs.evolve(remote, url=source.as_uri())
    with pytest.raises(Unavailable, match="no such file"):
        fetch(wheel)
    source.parent.mkdir()
    source.write_bytes(index.files[TORCH])
    (tmp_path / "partial").write_bytes(index.files[TORCH][:1000])
    assert fetch(wheel) == index.files[TORCH]


def test_the_size_is_learned_where_head_is_refused(index):
    wheel = publish(index, TORCH)
    index.intercept = lambda handler: handler.command == "HEAD" and handler.reply(405)
    size, _ = Downloader(Settings(index_url=(index.url,)), Progress(print)).look_at(wheel)
    assert size == len(index.files[TORCH])


@pytest.mark.parametrize(
    "name",
    [
        "..%2F..%2Ftorch-1-py3-none-any.whl",
        "torch-1-py3-none-a%5C..%5C..%5Cb.whl",
        "torch-1-py3-none-a:b.whl",
    ],
)
def test_a_name_that_could_leave_its_folder_is_refused(index, name):
    wheel = attrs.evolve(publish(index, TORCH), url=f"{index.url}/cpu/{name}")
    with pytest.raises(Unavailable, match="refusing to store"):
        plain_filename(wheel)


def test_jobs_run_side_by_side_and_a_failure_lets_the_others_finish(index):
    wheels = [publish(index, f"/whl/cpu/torch-2.{minor}-py3-none-any.whl", 1) for minor in range(4)]
    together, finished = threading.Barrier(4, timeout=30), []

    def job(wheel):
        together.wait()
        if wheel == wheels[0]:
            raise InstallError("failed")
        finished.append(wheel)

    with pytest.raises(InstallError, match="failed"):
        for_each(wheels, job)
    assert set(finished) == set(wheels[1:])
