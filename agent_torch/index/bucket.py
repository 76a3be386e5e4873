"""Google's buckets: where the XLA wheels lie, and the XML listing that names them."""

from __future__ import annotations

from typing import Callable, Sequence
from urllib.parse import quote

from agent_torch.facts.stack import Publisher, published_by
from agent_torch.index.listing import Page, PageError
from agent_torch.model.versions import Backend

XLA_BUCKET = "pytorch-xla-releases"
XLA_PROJECTS = published_by(Publisher.XLA_BUCKET)
LIBTPU = published_by(Publisher.LIBTPU_PAGES)
LIBTPU_PAGES = ("libtpu-releases/index.html", "libtpu-wheels/index.html")
MAX_LISTING_PAGES = 50

# A closed set: torch_xla has dropped CUDA. Each folder is listed by itself, in parallel, because the whole
# of wheels/cuda/ is thousands of nightlies that come one page after another.
_CUDA_FOLDERS = ("11.2", "11.7", "11.8", "12.0", "12.1", "12.4", "12.6")


class NotAListing(PageError):
    """The server has answered with something else, as a static mirror does."""


def listing_urls(storage: str, backends: Sequence[Backend]) -> list[str]:
    """Name the listings that hold torch_xla and its CUDA plugin for these back ends, or for any."""
    cuda = not backends or any(backend.kind == "cuda" for backend in backends)
    folders = ["tpuvm", *(f"cuda/{toolkit}" for toolkit in _CUDA_FOLDERS if cuda)]
    return [f"{storage}/{XLA_BUCKET}?prefix=wheels/{folder}/torch_xla" for folder in folders]


def read_listing(url: str, get: Callable[[str], bytes]) -> Page:
    """Follow a listing through its pages. Raises PageError, and what ``get`` raises."""
    from furl import furl

    from agent_torch.index.pages import PageBuilder

    builder = PageBuilder(url.partition("?")[0] + "/")
    following = url
    for _ in range(MAX_LISTING_PAGES):
        keys, marker = parse_listing(get(following))
        for key in keys:
            if ".." not in key.split("/"):
                builder.add("./" + quote(key))
        if marker is None:
            return builder.page()
        following = furl(url).add(args={"marker": marker}).url
    raise PageError(f"the listing has more than the limit of {MAX_LISTING_PAGES} pages")


def parse_listing(data: bytes) -> tuple[list[str], str | None]:
    """Read the keys on one page of a listing, and the marker of the next page if there is one.

    <ListBucketResult><IsTruncated>true</IsTruncated><NextMarker>a.whl</NextMarker>
    <Contents><Key>a.whl</Key><Size>1</Size></Contents></ListBucketResult>
    """
    from xml.etree import ElementTree

    # Entities are the way to make a small document a huge one, and a listing declares none.
    if b"<ListBucketResult" not in data[:1024] or b"<!DOCTYPE" in data:
        raise NotAListing("the reply is not a bucket listing")
    try:
        root = ElementTree.fromstring(data.decode(errors="replace"))
    except ElementTree.ParseError:
        raise PageError("the listing is cut short or damaged") from None
    keys = [key.text for key in root.iterfind("{*}Contents/{*}Key") if key.text]
    if root.findtext("{*}IsTruncated", "").strip().lower() != "true":
        return keys, None
    # S3 and its imitations name the marker only when asked for folders; it is the last key then.
    marker = root.findtext("{*}NextMarker") or (keys[-1] if keys else None)
    if not marker:
        raise PageError("the listing is cut short or damaged")
    return keys, marker
