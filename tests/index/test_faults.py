"""An index that fails gives the expired cache or the table, soon and with the reason."""

import gzip
import socket
import subprocess
import sys
import threading
import time
import types
from email.utils import formatdate

import pytest

from agent_torch.model.settings import Settings
from agent_torch.net import lookup_client, network, outcomes
from agent_torch.plan import pipeline
from agent_torch.record.formats import read_document
from agent_torch.worker.description import load_worker
from tests.index.samples import (
    BACKENDS,
    CPU,
    CUDA,
    TABLE_CPU,
    TABLE_CUDA,
    TABLE_VISION,
    TAGS,
    TODAY,
    VISION,
    always,
    flat,
    paths,
    wheels_of,
    whole,
)

BOTH = ["torch", "torchvision"]


def short_body(handler):
    handler.close_connection = True
    return handler.reply(200, flat(CPU), {"Content-Length": 9999})


def drop(handler):
    handler.close_connection = True
    return True


FAULTS = {
    "HTTP 401, check the credentials": always(401),
    "HTTP 403": always(403),
    "HTTP 404": always(404),
    "HTTP 429": always(429),
    "HTTP 503": always(503),
    "the page is cut short": always(200, whole(CPU)[:-10]),
    "the page lists no wheel": always(200, whole("/login")),
    "the reply was cut short": short_body,
    "connection closed": drop,
    "too many redirects": always(302, headers={"Location": "/again"}),
    "a redirect to an insecure address": always(302, headers={"Location": "file:///srv/torch/"}),
    "the reply cannot be decompressed": always(200, b"plain", {"Content-Encoding": "gzip"}),
    "a malformed address": always(302, headers={"Location": "http://[/"}),
}


@pytest.fixture
def release():
    """Ends the requests that a test leaves hanging."""
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("reason", FAULTS)
def test_the_table_answers_with_the_reason(index, catalog, reason):
    index.intercept = FAULTS[reason]
    lookup = catalog().lookup(BOTH, backends=BACKENDS)
    sentence = f"cannot read {index.url} ({reason}); using the static table of {TODAY}"
    assert lookup.warnings == dict.fromkeys(BOTH, sentence)
    assert paths(lookup.listings["torch"], index.url) == [TABLE_CPU, TABLE_CUDA]
    assert {wheel.origin for wheel in wheels_of(lookup.listings["torch"])} == {"table"}


@pytest.mark.parametrize("reason", FAULTS)
def test_the_expired_cache_outlives_every_fault(site, catalog, reason):
    site.max_age = 0
    catalog().lookup(BOTH)
    site.intercept = FAULTS[reason]
    for _ in range(2):
        lookup = catalog().lookup(BOTH)
        assert f"({reason}); using the expired cache of" in lookup.warnings["torch"]
        assert paths(lookup.listings["torch"], site.url) == [CPU, CUDA]


def test_the_expired_cache_of_a_mirror_without_root_pages_serves_too(site, catalog):
    site.max_age, site.intercept = 0, lambda handler: handler.path.count("/") < 4 and handler.reply(403)
    catalog().lookup(BOTH, backends=BACKENDS)
    site.intercept = always(503)
    assert paths(catalog().lookup(BOTH, backends=BACKENDS).listings["torchvision"], site.url) == [VISION]


def test_a_refused_connection_is_named(catalog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        lookup = catalog(f"http://127.0.0.1:{closed.getsockname()[1]}/whl").lookup(["torch"])
    assert "(connection refused)" in lookup.warnings["torch"]


def test_a_server_without_tls_is_a_tls_error(index, catalog):
    assert "(TLS error: " in catalog(index.url.replace("http", "https")).lookup(["torch"]).warnings["torch"]


def test_a_cached_page_does_not_make_a_blocked_one_absent(site, catalog):
    catalog().lookup(["torch"])
    site.intercept = always(403)
    lookup = catalog().lookup(BOTH)
    assert list(lookup.warnings) == ["torchvision"]
    assert paths(lookup.listings["torchvision"], site.url) == [TABLE_VISION]


def test_an_only_index_without_torch_has_failed(index, catalog):
    index.add(f"/whl/{VISION}")
    assert "HTTP 403" in catalog().lookup(BOTH).warnings["torch"]


def test_a_passing_fault_is_retried_without_a_warning(site, catalog):
    site.intercept = lambda handler: len(site.requests) < 3 and handler.reply(502)
    assert not catalog().lookup(["torch"]).warnings


def test_a_lasting_fault_gets_three_requests_and_no_other_layout(index, catalog):
    index.intercept = always(503)
    catalog().lookup(BOTH, backends=BACKENDS)
    assert len(index.requests) == 6


def test_a_short_retry_after_is_waited_for(site, catalog, monkeypatch):
    pauses = []
    monkeypatch.setattr(lookup_client, "time", types.SimpleNamespace(sleep=pauses.append))
    site.intercept = lambda handler: not pauses and handler.reply(429, headers={"Retry-After": "2"})
    assert not catalog().lookup(["torch"]).warnings
    assert pauses == [2]


@pytest.mark.parametrize(
    "until", ["3600", formatdate(time.time() + 36000, usegmt=True)], ids=["seconds", "date"]
)
def test_a_retry_after_past_the_deadline_ends_the_asking(index, catalog, until):
    index.intercept = always(429, headers={"Retry-After": until})
    assert "HTTP 429" in catalog().lookup(["torch"]).warnings["torch"]
    assert "HTTP 429, a moment ago" in catalog().lookup(["torch"]).warnings["torch"]
    assert len(index.requests) == 1


def test_a_silent_server_is_waited_for_once(site, catalog, release):
    site.intercept = lambda handler: not release.wait(30)
    assert "(no answer in 0.3 s)" in catalog(timeout=0.3).lookup(["torch"]).warnings["torch"]
    release.set()
    later = catalog(timeout=0.3)
    assert "a moment ago" in later.lookup(["torchvision"]).warnings["torchvision"]
    assert ("GET", "/whl/torchvision/") not in site.requests
    assert not catalog().lookup(["torchvision"]).warnings, "a longer timeout tries again"


def hang(release, when=lambda path: True):
    return lambda handler: when(handler.path) and not release.wait(30)


def test_where_nothing_answers_a_later_server_gets_a_short_try_and_the_next_task_none(
    index, other, catalog, release
):
    index.intercept = other.intercept = hang(release)
    for ending in (")", ", a moment ago)"):
        found = catalog(timeout=1, storage_url=other.storage_url)
        assert f"(no answer in 1 s{ending}" in found.lookup(["torch"]).warnings["torch"]
        assert f"(no answer in 0.2 s{ending}" in found.lookup(["libtpu"]).warnings["libtpu"]


def test_silent_find_links_do_not_shorten_the_time_of_the_index(index, other, catalog, release):
    index.intercept = other.intercept = hang(release)
    found = catalog(timeout=0.5, find_links=(other.url,))
    found.local("torch")
    assert f"{index.url} (no answer in 0.5 s)" in found.lookup(["torch"]).warnings["torch"]


def test_a_rewrite_asks_remote_find_links_and_the_index_at_once(site, other, tmp_path):
    """Each answers only when the other has been asked."""
    both = threading.Barrier(2, timeout=10)
    other.intercept = lambda handler: both.wait() + 1 and handler.reply(200, flat(VISION))
    site.intercept = lambda handler: len(site.requests) == 1 and both.wait() < 0
    settings = Settings(index_url=(site.url,), find_links=(other.url,), cache_dir=str(tmp_path), timeout=30)
    assert not pipeline.rewrite(read_document("torch<2.5\n"), load_worker("cpu"), settings).warnings
    assert not both.broken


def test_a_server_that_has_trickled_once_gets_a_short_try_for_other_pages(index, catalog, release):
    index.intercept = trickle(release)
    found = catalog(timeout=1)
    assert "incomplete after 1 s" in found.lookup(["torch"]).warnings["torch"]
    assert " 0.2 s)" in found.lookup(["torchvision"]).warnings["torchvision"]


def test_the_extra_index_is_asked_while_the_index_is_still_silent(index, other, catalog, release):
    """The index answers only after the extra one has been asked."""
    other.add(f"/simple/{CPU.partition('/')[2]}")
    other.intercept = lambda handler: release.set()
    index.intercept = lambda handler: release.wait(30) and handler.reply(401)
    warning = catalog(timeout=4, extra_index_url=(other.pypi_url,)).lookup(["torch"]).warnings["torch"]
    assert warning.endswith(f"(HTTP 401, check the credentials); using {other.pypi_url}")
    assert len(other.requests) == 1


def test_files_that_hang_are_waited_for_once_and_leave_the_pages_alone(site, catalog, release):
    site.max_age, site.intercept = 0, hang(release, lambda path: ".whl" in path)
    for _ in range(2):
        found = catalog(timeout=2)
        lookup = found.lookup(["torch"])
        assert not lookup.warnings
        assert [found.requires(wheel) for wheel in wheels_of(lookup.listings["torch"])] == [None, None]
        assert not found.confirm(wheels_of(found.table("torch")))
    assert sum(".whl" in path for _, path in site.requests) == 1


def test_an_outage_is_forgotten(site, catalog, monkeypatch):
    monkeypatch.setattr(network, "OUTAGE_SECONDS", 0)
    site.intercept = always(429, headers={"Retry-After": "3600"})
    assert catalog().lookup(["torch"]).warnings
    site.intercept = None
    assert not catalog().lookup(["torch"]).warnings


def trickle(release):
    def intercept(handler):
        handler.reply(200, headers={"Content-Length": 99999})
        while not release.wait(0.05):
            handler.wfile.write(b" ")
        return drop(handler)

    return intercept


def test_a_trickle_ends_at_the_deadline_and_does_not_hold_up_the_exit(index, release, tmp_path):
    index.intercept = trickle(release)
    script = (
        "import sys; from agent_torch.index.catalog import Catalog, Settings\n"
        "settings = Settings(index_url=(sys.argv[1],), cache_dir=sys.argv[2], timeout=1)\n"
        "print(Catalog(settings).lookup(['torch']).warnings)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, index.url, tmp_path], capture_output=True, timeout=60
    )
    assert b"still incomplete after 1 s); using the static table" in result.stdout
    assert not result.stderr


def test_a_page_that_arrives_steadily_may_run_over_the_timeout(index, catalog):
    def slow(handler):
        piece = b" " * 300_000
        handler.reply(200, flat(CPU), {"Content-Length": len(flat(CPU)) + 8 * len(piece)})
        for _ in range(8):
            time.sleep(0.2)
            handler.wfile.write(piece)
        return True

    index.intercept = slow
    assert not catalog(timeout=1.5).lookup(["torch"]).warnings


def test_progress_renews_the_deadline_up_to_three_times_the_timeout(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(outcomes, "time", clock)
    deadline, left = outcomes.Deadline(5), []
    for now in (0, 4, 8, 12, 15):
        clock.monotonic = lambda now=now: now
        deadline.renew()
        left.append(deadline.left())
    assert left == [5, 5, 5, 3, 0]


def test_the_size_limit_holds_after_decompression(index, catalog):
    index.intercept = always(200, gzip.compress(b" " * (33 << 20), 1), {"Content-Encoding": "gzip"})
    assert "larger than the limit of 32 MB" in catalog().lookup(["torch"]).warnings["torch"]


def test_in_an_outage_table_rows_need_no_confirming(index, catalog):
    index.intercept = always(503)
    found = catalog()
    found.lookup(["torch"])
    rows = wheels_of(found.table("torch"))
    assert found.confirm(rows) == set(rows)


def test_a_missing_nightly_channel_leaves_the_stable_one_in_good_standing(site, catalog):
    found = catalog()
    lookup = found.lookup(["torch"], nightly=True)
    assert lookup.warnings["torch"].endswith("/whl/nightly (HTTP 403); no nightly build is known")
    assert not lookup.listings["torch"].versions
    assert not found.confirm(wheels_of(found.table("torch")))


def test_a_second_index_stands_in_for_a_failed_one(site, other, catalog):
    other.intercept = always(503)
    found = catalog(other.url, site.url)
    lookup = found.lookup(["torch"])
    assert paths(lookup.listings["torch"], site.url) == [CPU, CUDA]
    assert lookup.warnings["torch"] == f"cannot read {other.url} (HTTP 503); using {site.url}"
    assert paths(found.table("torch"), site.url) == [TABLE_CPU, TABLE_CUDA]


def test_a_cpu_index_does_not_stand_in_for_a_cuda_one(site, catalog):
    site.intercept = lambda handler: "cu121" in handler.path and handler.reply(403)
    lookup = catalog(f"{site.url}/cu121", f"{site.url}/cpu").lookup(["torch"])
    assert paths(lookup.listings["torch"], site.url) == [CPU, TABLE_CUDA]


def test_the_agents_extra_index_is_used_only_in_an_outage_and_only_for_indexed_builds(site, other, catalog):
    own = f"torch-2.4.0+cu118-{TAGS}"
    for name in (own, f"torch-2.5.0-{TAGS}", f"torchvision-0.20.0-{TAGS}"):
        other.add(f"/simple/{name}")
    site.max_age = 0
    catalog(extra_index_url=(other.pypi_url,)).lookup(["torch"])
    assert not other.requests
    site.intercept = always(403)
    lookup = catalog(extra_index_url=(other.pypi_url,)).lookup(BOTH)
    assert paths(lookup.listings["torch"], other.pypi_url) == [own]
    assert lookup.warnings["torch"].endswith(f"(HTTP 403); using {other.pypi_url}")
    assert paths(lookup.listings["torchvision"], site.url) == [TABLE_VISION]


def test_offline_uses_any_cache_then_the_table_and_asks_nothing(site, catalog):
    site.max_age = 0
    catalog().lookup(["torch"])
    offline = catalog(offline=True)
    lookup = offline.lookup(BOTH)
    assert [paths(each, site.url) for each in lookup.listings.values()] == [[CPU, CUDA], [TABLE_VISION]]
    assert len(offline.confirm(wheels_of(offline.table("torch")))) == 2
    assert offline.requires(wheels_of(lookup.listings["torch"])[0]) is None
    assert (lookup.warnings, lookup.notes, len(site.requests)) == ({}, (), 1)
