"""The ELF reader."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_torch.compat.elf import ElfError, parse_linkage, parse_symbols, read_linkage, read_symbols
from tests.doctor.libraries import compile_library, sample_libraries


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return sample_libraries(tmp_path_factory.mktemp("samples"))


def test_linkage_is_what_the_linker_wrote(samples):
    provider, user = map(read_linkage, samples)
    assert (user.soname, user.needed) == ("libuser.so", ("libprovider.so.1",))
    assert (user.rpath, user.runpath) == ((), ("$ORIGIN", "/opt/lib"))
    assert user.versions_needed == {"libprovider.so.1": {"V_2.0"}}
    assert provider.versions_defined == {"libprovider.so.1", "V_1.0", "V_2.0"}


def test_weak_references_are_not_required_and_hidden_symbols_not_exported(samples):
    symbols = read_symbols(samples[1])
    assert symbols.required == {"in_V_2_0", "elsewhere"}
    assert {"entry", "overridable"} <= symbols.exported
    assert not {"private", "optional"} & symbols.exported


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"INPUT(libx.so)", "not a 64-bit"),
        (b"\x7fELF\x02\x01", "cut short"),
        (None, "cannot be read"),
    ],
)
def test_what_is_no_library_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "libx.so").write_bytes(content)
    with pytest.raises(ElfError, match=words):
        read_linkage(tmp_path / "libx.so")


def test_a_download_that_was_cut_short_is_noticed(tmp_path):
    data = compile_library(tmp_path / "libbig.so", "char data[100000] = {1};").read_bytes()
    with pytest.raises(ElfError, match="cut short"):
        parse_linkage(data[:50000])


def test_entries_that_share_one_long_string_cannot_cost_quadratic_time():
    entries = struct.pack("<qQ", 1, 0) * 5000
    strings_at = 64 + 2 * 56 + len(entries) + 16
    size = strings_at + 100_001
    data = b"".join(
        [
            struct.pack("<32sQ16xH6x", b"\x7fELF\x02\x01", 64, 2),
            struct.pack("<I4xQQ8xQ16x", 1, 0, 0, size),
            struct.pack("<I4xQQ8xQ16x", 2, 176, 176, len(entries) + 16),
            entries + struct.pack("<qQ", 5, strings_at),
            b"x" * 100_000 + b"\0",
        ]
    )
    with pytest.raises(ElfError, match="overlap"):
        parse_linkage(data)


@given(st.lists(st.tuples(st.integers(0, 2000), st.binary(min_size=1, max_size=8)), min_size=1, max_size=8))
def test_a_damaged_file_is_read_or_refused_with_our_error(samples, damage):
    data = bytearray(samples[1].read_bytes())
    for position, junk in damage:
        data[position : position + len(junk)] = junk
    for parse, field in ((parse_linkage, "needed"), (parse_symbols, "required")):
        try:
            assert all(isinstance(name, str) for name in getattr(parse(bytes(data)), field))
        except ElfError as error:
            assert str(error).startswith("it ")
