import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_torch.index import pages
from agent_torch.index.listing import MergedListing, PageError, Rows
from agent_torch.index.pages import parse_page
from tests.fuzz import pages as fuzzer
from tests.index.samples import DIGEST, flat, wheels_of, whole

URL = "https://mirror.example/whl/torch/"
NAME = "torch-2.4.0-py3-none-any.whl"


def wheels(data, url=URL):
    return wheels_of(MergedListing([Rows(parse_page(data, url).projects.get("torch", {}), str, "index")]))


def urls(data, url=URL):
    return [wheel.url for wheel in wheels(data, url)]


@pytest.mark.parametrize(
    ("href", "expected"),
    [
        (NAME, URL + NAME),
        (f"../cpu/{NAME}", f"https://mirror.example/whl/cpu/{NAME}"),
        (f"/files/{NAME}", f"https://mirror.example/files/{NAME}"),
        (f"//files.example/{NAME}", f"https://files.example/{NAME}"),
        (f"../../+f/3a5/{NAME}", f"https://mirror.example/+f/3a5/{NAME}"),
        (f" {NAME}?a=1&amp;b=2 ", URL + NAME),
        (f"https://me:secret@files.example/{NAME}", f"https://files.example/{NAME}"),
        (f"http://mirror.example:8081/{NAME}", f"https://mirror.example/{NAME}"),
        ("torch-2.4.0+cpu-py3-none-any.whl", f"{URL}torch-2.4.0%2Bcpu-py3-none-any.whl"),
        ("torch-2.4.0%2bcpu-py3-none-any.whl", f"{URL}torch-2.4.0%2Bcpu-py3-none-any.whl"),
        ("Torch-2.4.0-1-py3-none-any.whl", f"{URL}Torch-2.4.0-1-py3-none-any.whl"),
        (f"a --pre;b/{NAME}", f"{URL}a%20--pre%3Bb/{NAME}"),
        (f"${{TOKEN}}/{NAME}", f"{URL}%24%7BTOKEN%7D/{NAME}"),
    ],
)
def test_a_link_becomes_a_plain_absolute_url(href, expected):
    assert urls(whole(href)) == [expected]


@pytest.mark.parametrize(
    "href",
    [
        f"http://files.example/{NAME}",
        f"file:///srv/{NAME}",
        f"ftp://mirror.example/{NAME}",
        f"https://bad host/{NAME}",
        f"https://[/{NAME}",
        f"https://download.pytorch.org/whl/%2e%2e/{NAME}",
        f"..%2F{NAME}",
        f"{NAME}%0A--pre",
        f"{'a' * 600}/{NAME}",
        f"{NAME}.metadata",
        "torch-2.4.0.tar.gz",
        "torch-nightly+20230422-cp38-cp38-linux_x86_64.whl",
        "torch-2.9.0-cp312-cp312-win_amd64-cuda12.8.whl",
        "torch-1-" + "-".join([".".join("a" * 30)] * 3) + ".whl",
        "#top",
        "",
    ],
)
def test_links_that_are_unsafe_or_no_wheels_are_left_out(href):
    assert parse_page(whole(href), URL).projects == {}


@pytest.mark.parametrize(
    "anchor",
    [
        f"<A HREF='{NAME}'>",
        f"<a href={NAME}>",
        f'<a\n  data-href="x" href = "{NAME}"\n>',
        f'<a data-requires-python=">=3.8" href="{NAME}">',
        f'<a title=it\'s href="{NAME}">',
    ],
)
def test_every_spelling_of_an_anchor_is_read(anchor):
    assert urls(anchor.encode()) == [URL + NAME]


def test_comments_scripts_and_yanked_files_are_no_links():
    hidden = flat("torch-1.0-py3-none-any.whl")
    yanked = b'<a href="torch-1.1-py3-none-any.whl" data-yanked="">x</a>'
    body = b"<!--%s--><SCRIPT>%s'<html>'</SCRIPT>%s" % (hidden, hidden, yanked)
    assert urls(whole(NAME) + body) == [URL + NAME]


def test_base_moves_relative_links():
    assert urls(b'<base href="/files/">' + flat(NAME)) == [f"https://mirror.example/files/{NAME}"]


@pytest.mark.parametrize(
    ("rest", "sha256", "has_metadata"),
    [
        (f'#sha256={DIGEST.upper()}"', DIGEST, False),
        (f'" data-core-metadata="sha256={DIGEST}"', None, True),
        ('#md5=abcd" data-dist-info-metadata="true"', None, True),
        (f'#egg=torch&amp;sha256={DIGEST}" DATA-CORE-METADATA', DIGEST, True),
        ('" data-dist-info-metadata="true" data-core-metadata="false"', None, False),
        ('?no-metadata&data-yanked" data-metadata-size="1"', None, False),
        (f'#sha256={DIGEST} --pre" data-core-metadata="false"', None, False),
    ],
)
def test_only_the_fragment_gives_the_hash(rest, sha256, has_metadata):
    [wheel] = wheels(f'<a href="{NAME}{rest}>'.encode())
    assert (wheel.sha256, wheel.has_metadata) == (sha256, has_metadata)


@pytest.mark.parametrize(
    ("attributes", "pythons"),
    [
        ('data-requires-python="&gt;=3.10, &lt;3.14"', ">=3.10,<3.14"),
        ('data-core-metadata="true" data-requires-python="!=3.14.1"', "!=3.14.1"),
        ('data-requires-python="m"', ""),
        ('data-requires-python=""', ""),
    ],
)
def test_a_wheel_keeps_the_pythons_that_its_link_names(attributes, pythons):
    [wheel] = wheels(f'<a href="{NAME}" {attributes}>'.encode())
    assert (wheel.requires_python, wheel.has_metadata) == (pythons, "metadata" in attributes)


def test_a_later_major_version_of_the_index_api_is_refused():
    meta = b'<meta name="pypi:repository-version" content="%s">'
    assert urls(meta % b"1.4" + flat(NAME)) == [URL + NAME]
    with pytest.raises(PageError, match="version 2 of the index API"):
        parse_page(meta % b"2.0" + flat(NAME), URL)


def test_a_page_cut_anywhere_is_never_a_shorter_page():
    page = whole(NAME, "torch-2.5.0-py3-none-any.whl").rstrip()
    for length in range(page.index(b"<html") + 5, len(page)):
        with pytest.raises(PageError, match="cut short"):
            parse_page(page[:length], URL)


def test_a_flat_page_cut_inside_a_link_is_cut_short():
    with pytest.raises(PageError, match="cut short"):
        parse_page(flat(NAME) + b'<a href="torch-2.5', URL)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_page_reads_the_same_however_it_was_saved(encoding):
    text = whole(NAME).decode().replace("link", "é").replace("\n", "\r\n")
    assert urls(text.encode(encoding)) == [URL + NAME]


def test_too_many_links_are_refused(monkeypatch):
    monkeypatch.setattr(pages, "MAX_LINKS", 2)
    with pytest.raises(PageError, match="limit of 2 links"):
        parse_page(flat(NAME, NAME, NAME), URL)


@pytest.mark.parametrize(
    "piece", [b"<a ", b'<a b="', b"<a b='>", b"<!--", b"<script>", b"<a =", b" href", b"= "]
)
def test_unclosed_markup_is_read_in_one_pass(piece):
    """With a pass for each opening, this would run for hours."""
    with pytest.raises(PageError, match="cut short"):
        parse_page(b"<html><a " + piece * 100_000, URL)


@given(
    st.permutations(
        [f"{folder}/torch-{v}-py3-none-any.whl" for folder in "ab" for v in ("2.0", "2.0.0", "2.10")]
    )
)
def test_the_order_of_links_changes_nothing(hrefs):
    assert urls(flat(*hrefs)) == urls(flat(*sorted(hrefs)))
    assert len(urls(flat(*hrefs, *hrefs))) == 6


@given(st.sampled_from(fuzzer.SEEDS), st.integers(0, 200), st.binary(max_size=8))
def test_a_damaged_page_gives_safe_links_or_our_own_error(seed, position, noise):
    fuzzer.check(seed[:position] + noise + seed[position:])


METADATA = f' data-dist-info-metadata="sha256={DIGEST}" data-core-metadata="sha256={DIGEST}"'
ANCHORS = st.builds(
    '<a href="{}{}{}"{}{}>text</a><br/>\n'.format,
    st.sampled_from(
        ["/whl/cpu/", "https://files.example/whl/", "http://files.example/", "../", "/a/../", ""]
    ),
    st.sampled_from(
        [NAME, "Torch-2.4.0%2Bcu121-1-cp311-cp311-win_amd64.whl", "torch-x-a-b-c.whl", "a.tar.gz"]
    ),
    st.sampled_from([f"#sha256={DIGEST}", f"#sha256={DIGEST.upper()}", "", "?token=secret"]),
    st.sampled_from(["", METADATA, f"{METADATA} data-yanked", ' data-requires-python="&gt;=3.9"']),
    st.sampled_from(["", ' data-upload-time="2026-05-12T23:44:26Z"']),
)


@given(
    st.lists(st.one_of(ANCHORS, ANCHORS, st.sampled_from(["<!--", "-->", '<base href="/b/">'])), min_size=12)
)
def test_links_in_pytorchs_own_markup_are_read_like_any_others(pieces):
    """They take a faster way, which a second space in the tag rules out."""
    text = "".join(pieces)
    assert parse_page(text.encode(), URL) == parse_page(text.replace("<a ", "<a  ").encode(), URL)


def test_links_in_pytorchs_own_markup_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(pages, "MAX_LINKS", 2)
    with pytest.raises(PageError, match="limit of 2 links"):
        parse_page(f'<a href="/whl/{NAME}">text</a><br/>\n'.encode() * 3, URL)
