"""Fuzz the page parser: ``python -m tests.fuzz.pages -max_total_time=600``. Needs atheris."""

import re
import sys
import tempfile
from pathlib import Path

PAGE_URL = "https://mirror.example/repository/whl/torch/"
PLAIN_URL = re.compile(r"https://[\w.:\[\]-]+/[\w%+:=&,~.?!/-]+", re.ASCII)
SEEDS = (
    b'<!DOCTYPE html>\n<html><meta name="pypi:repository-version" content="1.1"><body>'
    b'<a href="/whl/cu121/torch-2.4.0%2Bcu121-cp311-cp311-linux_x86_64.whl#sha256='
    + b"ab" * 32
    + b'" data-core-metadata="true" data-requires-python=">=3.8">x</a><br/></body></html>',
    b"<a href='../cpu/torch_xla-2.0-1-py2.py3-none-any.whl?a=1&amp;token=2'>x</a><br>"
    b"<a href=cu118/ data-yanked>",
    b'<base href="http://u:p@[::1]:80/a/"><!-- <a> --><script>"<a>"</script><A HREF="t-1!2.dev3-a-b-c.whl">',
    b'<a href="http://download-r2.pytorch.org/whl/a b/torch-1.0-py3-none-any.whl">'
    b'<a href="file:///a-1-b-c-d.whl">',
    b'{"meta": {"api-version": "1.1"}, "files": [{"filename": "t-1+cu.12.8.torch.2.9-py3-none-any.whl", '
    b'"url": "../t-1%2Bcu.12.8.torch.2.9-py3-none-any.whl", "hashes": {"sha256": "ab"}, "yanked": "why", '
    b'"requires-python": ">=3.8", "core-metadata": {"sha256": "ab"}}]}',
)


def check(data):
    from agent_torch.index.listing import PageError
    from agent_torch.index.pages import parse_page

    try:
        page = parse_page(data, PAGE_URL)
    except PageError:
        return
    check_links(page)


def check_links(page):
    """Each link makes exactly one requirement, on HTTPS and without credentials."""
    from packaging.requirements import Requirement

    from agent_torch.index.listing import MergedListing, Rows
    from agent_torch.model.credentials import hide_credentials
    from agent_torch.model.labels import label_of

    for project, releases in page.projects.items():
        listing = MergedListing([Rows(releases, str, "index")])
        for version in listing.versions:
            for wheel in listing.wheels(version):
                assert wheel.name == project
                assert label_of(wheel).kind in ("", "cpu", "cuda", "rocm")
                assert PLAIN_URL.fullmatch(wheel.url), wheel.url
                assert hide_credentials(wheel.url) == wheel.url
                assert Requirement(f"torch @ {wheel.hashed_url}").url == wheel.hashed_url


def fuzz(target, seeds):
    import atheris

    with atheris.instrument_imports(include=["agent_torch"]):
        target(seeds[0])
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-timeout=10", corpus], target)
        atheris.Fuzz()


if __name__ == "__main__":
    fuzz(check, SEEDS)
