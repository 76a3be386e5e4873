"""The reader of GPU kernels."""

import re
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_torch.compat.elf import ElfError
from agent_torch.compat.fatbin import parse_kernels, read_kernels
from agent_torch.model.contents import Kernels
from tests.doctor.libraries import compile_library, fat_binary, holding, offload_bundle, sample_kernels


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return sample_kernels(tmp_path_factory.mktemp("kernels"))


def test_the_targets_of_all_source_files_are_gathered(sample):
    assert read_kernels(sample, "cuda") == Kernels(code=("8.0", "9.0a", "10.0f"), ptx=("8.0",))
    assert read_kernels(sample, "rocm") == Kernels(code=("gfx90a", "gfx942", "gfx1100"))


def test_a_library_without_gpu_code_has_no_targets(tmp_path):
    assert read_kernels(compile_library(tmp_path / "libplain.so"), "cuda") == Kernels(())


@pytest.mark.parametrize(
    ("kind", "content", "words"),
    [
        ("cuda", fat_binary("sm_80") + b"something else entirely", "unknown"),
        ("cuda", fat_binary("sm_80", "sm_90")[:-60], "cut short"),
        ("cuda", struct.pack("<IHHQ", 0xBA55ED50, 1, 0, 0), "unknown"),
        ("cuda", struct.pack("<IHHQ64x", 0xBA55ED50, 1, 16, 64), "unknown"),
        ("rocm", offload_bundle("gfx942") + b"CCOB\x02\x00\x01\x00", "compressed"),
        ("rocm", offload_bundle("gfx942", "gfx11-generic"), "generic"),
        ("rocm", b"__CLANG_OFFLOAD_BUNDLE__" + b"\xff" * 8, "cut short"),
    ],
    ids=["foreign", "short", "endless", "endless-entry", "compressed", "generic", "countless"],
)
def test_a_partial_list_is_never_given_for_the_whole(tmp_path, kind, content, words):
    source = holding(".nv_fatbin" if kind == "cuda" else ".hip_fatbin", content)
    with pytest.raises(ElfError, match=words):
        read_kernels(compile_library(tmp_path / "libodd.so", source), kind)


def test_kernels_that_were_moved_out_of_the_file_are_unknown(tmp_path):
    source = r'__asm__(".section .hip_fatbin, \"aw\", %nobits\n.zero 64\n.text");'
    with pytest.raises(ElfError, match="another file"):
        read_kernels(compile_library(tmp_path / "libsplit.so", source), "rocm")


@given(st.lists(st.tuples(st.integers(0, 3000), st.binary(min_size=1, max_size=8)), min_size=1, max_size=8))
def test_a_damaged_file_is_read_or_refused_with_our_error(sample, damage):
    data = bytearray(sample.read_bytes())
    for position, junk in damage:
        data[position : position + len(junk)] = junk
    for kind, target in (("cuda", r"\d\d?\.\d[af]?"), ("rocm", r"gfx\w+")):
        try:
            code, ptx = parse_kernels(bytes(data), kind)
            assert all(re.fullmatch(target, each) for each in (*code, *ptx))
        except ElfError as error:
            assert str(error).startswith("it")
