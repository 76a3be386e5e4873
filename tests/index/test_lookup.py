"""Indexes that work, in each layout."""

import hashlib
import threading

import pytest
from packaging.version import Version

from agent_torch.index.repositories import index_at
from agent_torch.model.versions import backend_named
from tests.index.samples import (
    BACKENDS,
    CPU,
    CUDA,
    TABLE_CPU,
    TABLE_CUDA,
    TABLE_VISION,
    TAGS,
    VISION,
    always,
    flat,
    pages,
    paths,
    wheels_of,
    whole,
)
from tests.support.wheels import build_wheel

BOTH = ["torch", "torchvision"]


def test_the_pages_are_fetched_in_one_round(site, catalog):
    together = threading.Barrier(2, timeout=10)
    site.intercept = lambda handler: together.wait() < 0
    lookup = catalog().lookup(BOTH, backends=BACKENDS)
    assert paths(lookup.listings["torch"], site.url) == [CPU, CUDA]
    assert paths(lookup.listings["torchvision"], site.url) == [VISION]
    assert (len(site.requests), lookup.warnings, lookup.range_warnings, lookup.notes) == (2, {}, {}, ())


def test_a_wheel_has_its_hash_back_end_and_origin(site, catalog):
    wheel = catalog().lookup(["torch"]).listings["torch"].wheels(Version("2.4"))[1]
    assert wheel.sha256 == hashlib.sha256(site.files[f"/whl/{CUDA}"]).hexdigest()
    assert (str(wheel.backend), wheel.origin, wheel.has_metadata) == ("cu121", "index", True)


def test_versions_are_public_and_newest_first(site, catalog):
    site.add(f"/whl/cpu/torch-2.10.0+cpu-{TAGS}")
    listing = catalog().lookup(["torch"]).listings["torch"]
    assert [str(version) for version in listing.versions] == ["2.10.0", "2.4.0"]
    assert not listing.wheels(Version("9"))


def test_one_catalog_fetches_each_page_once(site, catalog):
    site.max_age = 0
    shared = catalog()
    for backend in BACKENDS:
        shared.lookup(BOTH, backends=[backend])
        shared.lookup(["torch"])
    assert len(site.requests) == 2


@pytest.mark.parametrize("projects", [["xformers"], ["torch", "xformers"]])
def test_a_project_that_a_working_index_lacks_is_an_answer(site, catalog, projects):
    for requests in (2, 2):
        lookup = catalog().lookup(projects, backends=BACKENDS)
        assert (lookup.listings["xformers"].versions, lookup.warnings) == ((), {})
        assert len(site.requests) == requests


def test_a_mirror_that_is_not_cached_shows_a_new_project_at_once(site, catalog):
    site.max_age = 0
    catalog().lookup(["torch", "xformers"])
    site.add(f"/whl/cu121/xformers-0.0.27-{TAGS}")
    assert catalog().lookup(["torch", "xformers"]).listings["xformers"].versions == (Version("0.0.27"),)


def test_nightlies_come_from_their_own_pages(site, catalog):
    nightly = f"nightly/cpu/torch-2.5.0.dev20240801+cpu-{TAGS}"
    site.add(f"/whl/{nightly}")
    for url in (site.url, f"{site.url}/cpu", f"{site.url}/nightly"):
        assert paths(catalog(url).lookup(["torch"], nightly=True).listings["torch"], site.url) == [nightly]


@pytest.mark.parametrize("base", ["https://download-r2.pytorch.org", "https://download.pytorch.org", ""])
def test_links_to_the_original_site_move_onto_a_mirror_under_a_path(index, catalog, base):
    index.intercept = pages({"/repo/whl/torch/": whole(f"{base}/whl/{CUDA}")})
    mirror = f"{index.origin}/repo/whl"
    assert paths(catalog(mirror).lookup(["torch"]).listings["torch"], mirror) == [CUDA]


def test_root_relative_links_of_another_kind_of_index_stay(index, catalog):
    index.intercept = pages({"/simple/torch/": whole(f"/whl/{CUDA}")})
    assert paths(catalog(index.pypi_url).lookup(["torch"]).listings["torch"], index.url) == [CUDA]


@pytest.mark.parametrize(
    ("path", "root", "channel", "folder"),
    [
        ("/whl/", "/whl", None, None),
        ("/whl/cu121", "/whl", None, "cu121"),
        ("/whl/nightly/rocm6.4", "/whl", "nightly", "rocm6.4"),
        ("/whl/test/cpu", "/whl", "test", "cpu"),
        ("/whl/cu110/torch_stable.html", "/whl", None, "cu110"),
        ("/artifactory/test", "/artifactory/test", None, None),
        ("", "", None, None),
    ],
)
def test_an_index_url_may_name_a_channel_and_a_back_end(path, root, channel, folder):
    index = index_at(f"https://me:secret@cpu{path}")
    assert (index.root, index.channel, index.folder) == (f"https://cpu{root}", channel, folder)


def test_an_index_of_one_back_end_lists_only_that_one(site, catalog):
    one = catalog(f"{site.url}/cu121")
    assert paths(one.lookup(["torch"], backends=BACKENDS).listings["torch"], site.url) == [CUDA]
    assert paths(one.table("torch"), site.url) == [TABLE_CUDA]


def no_root_pages(handler):
    return handler.path.count("/") < 4 and handler.reply(404)


def test_back_end_pages_stand_in_for_root_pages(site, catalog):
    site.intercept = no_root_pages
    lookup = catalog().lookup(BOTH, backends=BACKENDS)
    assert paths(lookup.listings["torch"], site.url) == [CUDA, CPU]
    assert paths(lookup.listings["torchvision"], site.url) == [VISION]
    assert not lookup.warnings
    assert ("GET", "/whl/cu124/torchvision/") not in site.requests


def test_a_mirrors_layout_is_remembered(site, catalog):
    site.intercept, site.max_age = no_root_pages, 0
    catalog().lookup(BOTH, backends=BACKENDS)
    site.requests.clear()
    assert not catalog().lookup(BOTH, backends=BACKENDS).warnings
    assert site.requests and all(path.count("/") == 4 for _, path in site.requests)


def test_one_failing_back_end_page_is_not_taken_for_a_missing_back_end(site, catalog):
    site.intercept = lambda handler: (
        no_root_pages(handler) or ("cu121" in handler.path and handler.reply(500))
    )
    lookup = catalog().lookup(["torch"], backends=BACKENDS)
    assert "HTTP 500" in lookup.warnings["torch"]
    assert TABLE_CUDA in paths(lookup.listings["torch"], site.url)


@pytest.mark.parametrize(
    ("index_url", "page"), [("", "/"), ("", "/torch_stable.html"), ("/all.html", "/all.html")]
)
def test_a_flat_page_serves_every_project(index, catalog, index_url, page):
    index.intercept = pages({f"/whl{page}": flat(CUDA, VISION)}, 403)
    lookup = catalog(index.url + index_url).lookup([*BOTH, "xformers"], backends=BACKENDS)
    assert [paths(listing, index.url) for listing in lookup.listings.values()] == [[CUDA], [VISION], []]
    assert (lookup.warnings, lookup.range_warnings) == ({}, {})


def test_the_frozen_flat_page_does_not_pass_for_whole(index, catalog):
    index.intercept = pages({"/whl/torch_stable.html": flat(TABLE_CUDA, TABLE_VISION)}, 403)
    lookup = catalog().lookup(BOTH)
    assert not lookup.warnings
    assert all("ends before torch 2.4" in lookup.range_warnings[project] for project in BOTH)


@pytest.mark.parametrize("as_url", [True, False])
def test_a_static_mirror_in_a_folder_needs_no_server(catalog, tmp_path, as_url):
    mirror = tmp_path / "my mirror"
    (mirror / "torch").mkdir(parents=True)
    (mirror / "torch" / "index.html").write_bytes(whole(f"../{CPU}", f"/whl/{CUDA}"))
    lookup = catalog(mirror.as_uri() if as_url else str(mirror), offline=True).lookup(BOTH)
    assert sorted(paths(lookup.listings["torch"], mirror.as_uri())) == [CPU, CUDA]
    assert (lookup.listings["torchvision"].versions, lookup.warnings) == ((), {})


def test_folders_of_wheels_without_pages_are_an_index(catalog, tmp_path):
    old = "torch-0.1-cp27-none-macosx_10_6_x86_64.whl"
    for path in (CPU, CUDA, old):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    listing = catalog(tmp_path.as_uri()).lookup(["torch"], backends=BACKENDS).listings["torch"]
    assert paths(listing, tmp_path.as_uri()) == [CPU, CUDA, old]


def test_several_indexes_are_merged_and_the_earlier_wins(site, other, catalog):
    other.add(f"/whl/{CUDA}")
    lookup = catalog(other.url, site.url).lookup(BOTH)
    assert paths(lookup.listings["torch"], site.url) == [f"{other.url}/{CUDA}", CPU]
    assert paths(lookup.listings["torchvision"], site.url) == [VISION]
    assert not lookup.warnings


@pytest.mark.parametrize("projects", [["torch"], BOTH])
def test_an_index_for_companions_need_not_have_torch(site, other, catalog, projects):
    other.add(f"/whl/{VISION}")
    other.intercept = pages({"/whl/": whole("torchvision/")})
    assert not catalog(other.url, site.url).lookup(projects).warnings


def test_find_links_come_first(site, catalog, tmp_path):
    own = tmp_path / CUDA.partition("/")[2]
    own.write_bytes(build_wheel(own.name, ["numpy<2"]))
    for link in (tmp_path, own):
        found = catalog(find_links=(str(link),))
        first, second = wheels_of(found.lookup(["torch"]).listings["torch"])
        assert (first.url, first.origin, str(second.backend)) == (own.as_uri(), "find-links", "cpu")
        assert wheels_of(found.local("torch")) == [first]
        assert found.requires(first) == ("numpy<2",)


def test_a_find_links_page_keeps_its_trailing_slash(site, catalog):
    site.intercept = pages({"/own/": flat(TABLE_CUDA)})
    assert paths(catalog(find_links=(f"{site.origin}/own/",)).local("torch"), f"{site.origin}/own") == [
        TABLE_CUDA
    ]


def test_a_missing_find_links_folder_is_a_warning(site, catalog, tmp_path):
    lookup = catalog(find_links=(str(tmp_path / "gone"),)).lookup(["torch"])
    assert lookup.warnings["torch"].endswith("gone (no such file or folder); going on without it")
    assert paths(lookup.listings["torch"], site.url) == [CPU, CUDA]


def test_a_table_row_counts_once_the_index_confirms_it(site, catalog):
    site.add(f"/whl/{TABLE_CPU}")
    for _ in range(2):
        found = catalog()
        there, _missing = rows = wheels_of(found.table("torch"))
        assert found.confirm(rows) == {there}
    assert [method for method, _ in site.requests] == ["HEAD", "HEAD"]


def test_a_sign_in_page_confirms_no_file_and_is_no_metadata(site, catalog):
    found = catalog()
    [wheel, _] = wheels_of(found.lookup(["torch"]).listings["torch"])
    site.intercept = always(200, whole("/login"), {"Content-Type": "text/html"})
    assert (found.confirm([wheel]), found.requires(wheel)) == (frozenset(), None)


def test_metadata_is_fetched_once_for_all_tasks(index, catalog):
    requires = ("triton==3.0.0; platform_system == 'Linux'", "sympy")
    index.add(f"/whl/{CUDA}", requires)
    for _ in range(2):
        found = catalog()
        assert found.requires(*wheels_of(found.lookup(["torch"]).listings["torch"])) == requires
    assert len(index.requests) == 2


def test_metadata_that_the_page_does_not_offer_is_not_asked_for(site, catalog):
    found = catalog()
    assert found.requires(wheels_of(found.table("torch"))[0]) is None
    assert not site.requests


def test_a_find_links_line_gets_a_page_that_exists(site, catalog):
    found, rocm = catalog(), backend_named("rocm6.4")
    assert found.page_url("triton-rocm", rocm, True) == f"{site.url}/nightly/rocm6.4/triton-rocm/"
    found.lookup(["torch"])
    assert found.page_url("torch", rocm, False) == f"{site.url}/torch/"


def test_a_table_row_in_a_folder_counts_only_if_the_file_is_there(catalog, tmp_path):
    (tmp_path / "cpu").mkdir()
    (tmp_path / TABLE_CPU).write_text("not a zip file")
    found = catalog(tmp_path.as_uri(), offline=True)
    there, _missing = rows = wheels_of(found.table("torch"))
    assert (found.confirm(rows), found.requires(there)) == ({there}, None)


def test_metadata_that_is_offered_but_missing_is_not_asked_for_again(site, catalog):
    del site.files[f"/whl/{CPU}.metadata"]
    site.intercept = pages({"/whl/torch/": f'<a href="/whl/{CPU}" data-core-metadata="true">'.encode()})
    for _ in range(2):
        found = catalog()
        assert found.requires(*wheels_of(found.lookup(["torch"]).listings["torch"])) is None
    assert len(site.requests) == 2
