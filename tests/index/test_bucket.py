from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_torch.index.bucket import parse_listing
from agent_torch.index.listing import PageError
from agent_torch.model.versions import CPU as CPU_BACKEND
from tests.fuzz import bucket as fuzzer
from tests.index.samples import (
    TABLE_XLA,
    TAGS,
    always,
    flat,
    pages,
    paths,
    wheels_of,
    whole,
)

XLA = ["torch-xla", "torch-xla-cuda-plugin"]
FOR_CUDA = f"wheels/cuda/12.1/torch_xla-2.5.1-{TAGS}"
FOR_TPU = f"wheels/tpuvm/torch_xla-2.5.1-{TAGS}"
CXX11 = f"wheels/tpuvm/torch_xla-2.6.0+cxx11-{TAGS}"
PLUGIN = "wheels/cuda/12.1/torch_xla_cuda_plugin-2.5.1-py3-none-any.whl"
UNUSABLE = [
    f"wheels/cuda/12.1/torch-2.5.1-{TAGS}",
    f"wheels/tpuvm/torch_xla-2.6.0.dev20241028.cxx11-{TAGS}",
    f"wheels/tpuvm/torch_xla-nightly+20230422-{TAGS}",
    f"wheels/tpuvm/torch_xla-nightly-{TAGS}",
]


def listing(keys, more=False):
    contents = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
    return (
        "<?xml version='1.0' encoding='UTF-8'?><ListBucketResult xmlns='http://doc.s3.amazonaws.com/2006-03-01'>"
        f"<IsTruncated>{str(more).lower()}</IsTruncated>{contents}</ListBucketResult>"
    ).encode()


def bucket(handler):
    """One key on each page."""
    query = parse_qs(urlsplit(handler.path).query)
    keys = sorted([FOR_CUDA, FOR_TPU, CXX11, PLUGIN, *UNUSABLE])
    keys = [key for key in keys if key.startswith(query["prefix"][0]) and key > query.get("marker", [""])[0]]
    return handler.reply(200, listing(keys[:1], more=len(keys) > 1))


def test_the_listing_is_followed_through_its_pages_and_odd_names_are_skipped(index, catalog):
    index.intercept = bucket
    lookup = catalog().lookup(XLA)
    base = f"{index.storage_url}/pytorch-xla-releases"
    assert [paths(each, base) for each in lookup.listings.values()] == [[CXX11, FOR_TPU, FOR_CUDA], [PLUGIN]]
    assert [str(wheel.backend) for wheel in wheels_of(lookup.listings["torch-xla"])] == [
        "None",
        "None",
        "cu121",
    ]
    index.requests.clear()
    assert not catalog().lookup(XLA).warnings
    assert not index.requests


def test_cuda_folders_are_listed_only_for_cuda(index, catalog):
    index.intercept = bucket
    catalog().lookup(XLA, backends=[CPU_BACKEND])
    assert index.requests and not any("cuda" in path for _, path in index.requests)


@pytest.mark.parametrize("unlisted", [always(404), always(400), always(200, whole("wheels/"))])
def test_a_static_mirrors_page_stands_in_for_the_listing(index, catalog, unlisted):
    page = pages({"/storage/pytorch-xla-releases/index.html": whole(FOR_CUDA)})
    index.intercept = lambda handler: page(handler) or unlisted(handler)
    lookup = catalog().lookup(XLA)
    assert paths(lookup.listings["torch-xla"], f"{index.storage_url}/pytorch-xla-releases") == [FOR_CUDA]
    assert not lookup.warnings


def test_the_buckets_may_be_a_folder(catalog, tmp_path):
    folder = tmp_path / "pytorch-xla-releases"
    folder.mkdir()
    (folder / "index.html").write_bytes(whole(FOR_CUDA))
    lookup = catalog(storage_url=tmp_path.as_uri()).lookup(XLA)
    assert paths(lookup.listings["torch-xla"], folder.as_uri()) == [FOR_CUDA]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (always(403), "HTTP 403"),
        (always(200, listing([FOR_CUDA])[:-5]), "cut short"),
        (always(200, listing([FOR_CUDA], more=True)), "limit of 5 pages"),
        (lambda handler: handler.reply(403) if "marker" in handler.path else bucket(handler), "HTTP 403"),
    ],
)
def test_without_a_whole_listing_the_table_answers(index, catalog, fault, reason, monkeypatch):
    monkeypatch.setattr("agent_torch.index.bucket.MAX_LISTING_PAGES", 5)
    index.intercept = fault
    lookup = catalog().lookup(XLA)
    assert reason in lookup.warnings["torch-xla"]
    assert paths(lookup.listings["torch-xla"], index.storage_url) == [TABLE_XLA]


@pytest.mark.parametrize("truncated", ["true", "True"])
def test_googles_own_marker_leads_to_the_next_page(truncated):
    page = (
        "<?xml version='1.0' encoding='UTF-8'?><ListBucketResult xmlns='http://doc.s3.amazonaws.com/2006-03-01'>"
        f"<Name>b</Name><Prefix>a</Prefix><Marker/><NextMarker>a2</NextMarker><IsTruncated>{truncated}"
        "</IsTruncated><Contents><Key>a1</Key><Generation>1</Generation><Size>1</Size></Contents>"
        "</ListBucketResult>"
    )
    assert parse_listing(page.encode()) == (["a1"], "a2")


def test_entities_are_not_expanded():
    with pytest.raises(PageError):
        parse_listing(b'<!DOCTYPE a [<!ENTITY b "c">]><ListBucketResult>&b;</ListBucketResult>')


def test_libtpu_links_into_other_buckets_move_onto_the_storage_url(index, catalog):
    nightly = "cloud-tpu-tpuvm-artifacts/wheels/libtpu_nightly-0.1.dev20240916+nightly-py3-none-any.whl"
    stable = "libtpu-lts-releases/wheels/libtpu/libtpu-0.0.17-py3-none-manylinux_2_31_x86_64.whl"
    index.files["/storage/libtpu-releases/index.html"] = flat(
        *[f"https://storage.googleapis.com/{nightly}"] * 2
    )
    index.files["/storage/libtpu-wheels/index.html"] = flat(f"../{stable}")
    lookup = catalog().lookup(["libtpu", "libtpu-nightly"])
    assert [paths(each, index.storage_url) for each in lookup.listings.values()] == [[stable], [nightly]]
    assert (lookup.warnings, len(index.requests)) == ({}, 2)
    assert catalog().page_url("libtpu", None, False) == f"{index.storage_url}/libtpu-releases/index.html"


@given(st.sampled_from(fuzzer.SEEDS), st.integers(0, 300), st.binary(max_size=8))
def test_a_damaged_listing_gives_safe_links_or_our_own_error(seed, position, noise):
    fuzzer.check(seed[:position] + noise + seed[position:])
