"""Tiny shared objects, compiled for the tests."""

import shutil
import subprocess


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
    compact = "-Wl,-z,noseparate-code,-z,max-page-size=256,-z,norelro,-s"
    user = compile_library(
        folder / "libuser.so", source, provider, compact, "-Wl,--enable-new-dtags,-rpath,$ORIGIN:/opt/lib"
    )
    return provider, user
