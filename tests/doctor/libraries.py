"""Tiny shared objects, compiled for the tests."""

import shutil
import struct
import subprocess

_COMPACT = "-Wl,-z,noseparate-code,-z,max-page-size=256,-z,norelro,-s"


def compile_library(path, source="", *flags):
    """Compiles C source to ``path``, whose name is also its soname. Every library in ``flags`` is needed."""
    compiler = shutil.which("cc")
    if not compiler:
        import pytest  # The fuzzer uses this module without pytest.

        pytest.skip("needs a C compiler")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{path.name}", "-Wl,--no-as-needed"]
    command += ["-o", path, "-x", "c", "-", "-x", "none", *flags]
    subprocess.run(list(map(str, command)), input=source.encode(), check=True)
    return path


def defining(*symbols):
    return "".join(f"int {symbol}(void) {{ return 0; }}\n" for symbol in symbols)


def calling(*symbols):
    declarations = "".join(f"int {symbol}(void);\n" for symbol in symbols)
    return declarations + f"int entry(void) {{ return 0 {''.join(f'+ {name}()' for name in symbols)}; }}\n"


def versioned_library(path, *versions):
    """A library with a function ``in_V`` for each symbol version V, its dots written as underscores."""
    names = {version: f"in_{version.replace('.', '_')}" for version in versions}
    path.parent.mkdir(parents=True, exist_ok=True)
    script = path.with_suffix(".map")
    script.write_text("".join(f"{version} {{ global: {name}; }};\n" for version, name in names.items()))
    return compile_library(path, defining(*names.values()), f"-Wl,--version-script={script}")


def sample_libraries(folder):
    """A provider and its user, which between them have every table that the reader reads."""
    provider = versioned_library(folder / "libprovider.so.1", "V_1.0", "V_2.0")
    source = calling("in_V_2_0", "elsewhere") + (
        "int optional(void) __attribute__((weak)); int (*use)(void) = optional;\n"
        "__attribute__((weak)) int overridable(void) { return 1; }\n"
        '__attribute__((visibility("hidden"))) int private(void) { return 2; }\n'
    )
    user = compile_library(
        folder / "libuser.so", source, provider, _COMPACT, "-Wl,--enable-new-dtags,-rpath,$ORIGIN:/opt/lib"
    )
    return provider, user


def holding(section, content):
    """C source that puts these bytes into a section."""
    listed = ",".join(map(str, content))
    return f'__attribute__((section("{section}"))) const char {section[1:]}[] = {{{listed}}};\n'


def fat_binary(*targets):
    """One source file's kernels as nvcc lays them out, for targets such as ``sm_90a`` and ``compute_80``."""
    entries = b""
    for target in targets:
        form, _, number = target.partition("_")
        flags = {"a": 0x100011, "f": 0x200011}.get(number[-1], 0x11)
        fields = 2 if form == "sm" else 1, 0x101, 64, 8, int(number.rstrip("af")), flags
        entries += struct.pack("<HHIQ12xI8xQ16x", *fields) + b"the code"
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries


def offload_bundle(*targets):
    """One source file's kernels as hipcc lays them out, for targets such as ``gfx90a:xnack-``."""
    names = ["host-x86_64-unknown-linux-gnu-", *(f"hipv4-amdgcn-amd-amdhsa--{target}" for target in targets)]
    code_at = 32 + sum(24 + len(name) for name in names)
    entries = b"".join(struct.pack("<QQQ", code_at, 8, len(name)) + name.encode() for name in names)
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + entries + b"the code"


def sample_kernels(folder):
    """A library with two source files' kernels for each vendor."""
    nvidia = fat_binary("sm_100f", "sm_80", "compute_80") + bytes(8) + fat_binary("sm_80", "sm_90a")
    amd = offload_bundle("gfx1100", "gfx90a:xnack-") + bytes(40) + offload_bundle("gfx942")
    source = holding(".nv_fatbin", nvidia) + holding(".hip_fatbin", amd)
    return compile_library(folder / "libkernels.so", source, _COMPACT)
