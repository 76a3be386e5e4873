"""Any distribution that links torch is examined, and only what cannot work is named."""

import os
import sysconfig

import attrs
import pytest

from agent_torch.environment.site import Environment
from agent_torch.install.checks import Checker
from agent_torch.model.errors import CheckError
from agent_torch.model.settings import Settings
from agent_torch.worker.description import load_worker
from tests.doctor.examining import GONE, PRESENT, RUNPATH, add_torch, check, findings
from tests.doctor.libraries import (
    calling,
    compile_library,
    defining,
    fat_binary,
    holding,
    offload_bundle,
    versioned_library,
)

NEW_ERROR = "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringE"
OLD_ERROR = "_ZN3c105ErrorC1ENS_14SourceLocationESs"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
MODULE = f"_C{SUFFIX}"


def library(env, path, *symbols, needs=(), source=""):
    """A shared object that links torch, and calls these symbols."""
    source += calling(PRESENT, *symbols)
    return compile_library(env.site / path, source, env.site / "torch/lib/libc10.so", *needs)


def install(env, name, *files, version="1.0", requires=()):
    rows = "".join(f"{file.relative_to(env.site)},,\r\n" for file in files)
    env.write(env.add(name, version, *requires) / "RECORD", f"{name}/__init__.py,,\r\n{rows}")


def alarms(env):
    native = [finding for finding in findings(env) if finding.check in ("libraries", "symbols")]
    return [finding for finding in native if finding.status in ("warning", "failed")]


@pytest.fixture
def absent(tmp_path):
    """Makes a library to link against, which the loader then does not find."""
    return lambda name, *symbols: compile_library(tmp_path / "absent" / name, defining(*symbols))


def test_a_package_of_any_name_is_passed_or_named(env):
    add_torch(env)
    install(env, "good", library(env, f"good/{MODULE}"))
    install(env, "bad", library(env, f"bad/{MODULE}", GONE))
    bad, good = (finding for finding in findings(env) if finding.check == "symbols")
    assert (good.status, good.message) == ("ok", "good 1.0 links against torch 2.9.0+cpu (1 symbols)")
    assert bad.status == "failed"
    assert bad.message.startswith("bad 1.0 was not built for torch 2.9.0+cpu")
    assert GONE in bad.message
    assert "a build of bad for torch 2.9.0+cpu" in bad.fix


def test_only_the_stacks_own_failures_are_essential(env):
    add_torch(env)
    install(env, "other", library(env, "other/_C.so", GONE))
    install(env, "torchvision", library(env, "torchvision/_C.so", GONE))
    assert [(it.message.split()[0], it.optional) for it in alarms(env)] == [
        ("other", True),
        ("torchvision", False),
    ]


def test_an_unrelated_extension_fails_no_check_of_the_stack_alone(env):
    """As after an XLA install. A task that never imports the extension would have run."""
    add_torch(env)
    install(env, "other", library(env, "other/_C.so", GONE))
    said = []
    checker = Checker(Environment(env.python), load_worker("cpu"), Settings(), os.environ, said.append)
    checker.check(must_pass=True, computes=False)
    assert not [each for each in said if "other 1.0" in str(each)]
    with pytest.raises(CheckError, match=r"other 1\.0"):
        checker.check(must_pass=True, computes=True)


def test_what_does_not_link_this_torch_is_left_alone(env, absent):
    add_torch(env)
    plain = compile_library(env.site / "plain/_C.so", calling("torch_like"), absent("libtorchlike.so"))
    install(env, "plain", plain)
    own_torch = compile_library(env.site / "whole/libc10.so", defining(GONE))
    install(env, "whole", own_torch, library(env, "whole/_C.so", GONE))
    install(env, "stale", library(env, "stale/_C.cpython-36m-x86_64-linux-gnu.so", GONE))
    assert alarms(env) == []
    assert check(env, "symbols") is None


@pytest.mark.parametrize(
    ("exported", "used", "words"),
    [(NEW_ERROR, OLD_ERROR, "CXX11_ABI=1"), (OLD_ERROR, NEW_ERROR, "CXX11_ABI=0"), (NEW_ERROR, GONE, None)],
)
def test_the_other_abi_is_named_only_where_a_symbol_shows_it(env, exported, used, words):
    add_torch(env, exports=[PRESENT, exported])
    install(env, "ops", library(env, "ops/_C.so", used))
    (finding,) = alarms(env)
    assert ("ABIs differ" in finding.message) is bool(words)
    assert (words or "--no-build-isolation") in finding.fix


def test_a_cuda_build_beside_a_cpu_torch_fails(env, absent):
    add_torch(env)
    install(env, "ops", library(env, "ops/_C.so", GONE, needs=[absent("libc10_cuda.so", GONE)]))
    (finding,) = alarms(env)
    assert (finding.check, finding.status) == ("libraries", "failed")
    assert finding.message.startswith("ops cannot load: _C.so needs libc10_cuda.so")
    assert "another back end" in finding.fix


def test_another_cuda_major_fails_though_other_packages_hold_its_runtime(env):
    runtimes = env.site / "nvidia/cuda_runtime/lib"
    add_torch(env, "2.9.0+cu130", compile_library(runtimes / "libcudart.so.99"))
    install(env, "other", compile_library(env.site / "other/libcudart.so.98"))
    install(env, "ops", library(env, "ops/_C.so", needs=[compile_library(runtimes / "libcudart.so.98")]))
    (finding,) = alarms(env)
    assert (finding.status, "needs libcudart.so.98" in finding.message) == ("failed", True)


def test_a_symbol_version_that_this_machine_lacks_is_named(env, tmp_path):
    add_torch(env)
    newer = versioned_library(tmp_path / "libc.so.6", "GLIBC_2.99")
    install(env, "ops", library(env, "ops/_C.so", "in_GLIBC_2_99", needs=[newer]))
    (finding,) = alarms(env)
    assert (finding.status, "needs GLIBC_2.99" in finding.message) == ("failed", True)
    assert "build it from source" in finding.fix


def test_siblings_and_other_packages_supply_libraries_and_symbols(env):
    add_torch(env)
    first = compile_library(env.site / "ops/lib/libfirst.so", defining(GONE))
    helper = compile_library(env.site / "ops/lib/libhelper.so.1").rename(
        env.site / "ops/lib/libhelper.so.1.2"
    )
    runtime = compile_library(env.site / "runtime/libruntime.so")
    install(env, "runtime", runtime)
    install(env, "ops", first, helper, library(env, "ops/_C.so", GONE, needs=[helper, runtime]))
    assert alarms(env) == []
    assert check(env, "symbols").status == "ok"


def test_a_listed_library_is_loaded_before_the_module_that_needs_it(env):
    add_torch(env)
    first = library(env, "torchaudio/lib/libtorchaudio.so")
    install(env, "torchaudio", first, library(env, "torchaudio/_torchaudio.so", needs=[first]))
    assert alarms(env) == []


def test_one_extension_does_not_vouch_for_another(env):
    add_torch(env)
    install(env, "a", library(env, "a/_C.so", source=defining(GONE)))
    install(env, "b", library(env, "b/_C.so", GONE))
    assert [finding.message.split()[0] for finding in alarms(env)] == ["b"]


@pytest.mark.parametrize(
    ("fitting", "other", "status"),
    [
        ("libops_torch29-cpu.so", "libops_torch28-cuda.so", "warning"),
        ("libops_cuda130.so", "libops_rocm64.so", "failed"),
        ("sm90a/ops.so", "sm100/ops.so", "failed"),
    ],
)
def test_one_of_several_numbered_builds_is_enough(env, fitting, other, status):
    add_torch(env)
    files = library(env, f"ops/{fitting}"), library(env, f"ops/{other}", GONE)
    install(env, "ops", *files)
    assert alarms(env) == []
    library(env, f"ops/{fitting}", GONE)
    assert [finding.status for finding in alarms(env)] == [status]


def test_a_plugin_without_its_system_library_is_no_alarm_unless_it_is_all_there_is(env, absent):
    add_torch(env)
    plugin = library(env, "ops/video.so", GONE, needs=[absent("libcurlish.so.4", GONE)])
    install(env, "ops", library(env, "ops/core.so"), plugin)
    assert alarms(env) == []
    assert check(env, "symbols").message.endswith("apart from video.so")
    install(env, "ops", plugin)
    (finding,) = alarms(env)
    assert (finding.status, "system package" in finding.fix) == ("failed", True)


def test_a_gpu_part_beside_a_cpu_part_is_a_warning(env, absent):
    add_torch(env)
    for_gpu = library(env, "ops/_ops_cuda.so", needs=[absent("libc10_cuda.so")])
    install(env, "ops", library(env, "ops/_ops_cpu.so"), for_gpu)
    (finding,) = alarms(env)
    assert (finding.status, finding.message.startswith("a part of ops cannot load")) == ("warning", True)


def test_one_file_that_lacks_symbols_fails_however_many_load(env):
    add_torch(env)
    files = library(env, "ops/a.so"), library(env, "ops/b_cpu.so"), library(env, "ops/b_cuda.so", GONE)
    install(env, "ops", *files)
    assert [finding.status for finding in alarms(env)] == ["failed"]


@pytest.mark.parametrize(
    ("name", "version", "status"),
    [
        ("torchao", "0.14.0", "warning"),
        ("torchcodec", "0.8.1", "warning"),
        ("torchcodec", "0.7.0", "failed"),
        ("fbgemm_gpu_cpu", "1.5.0", "failed"),
    ],
)
def test_pypis_build_may_stand_in_unless_its_release_is_for_another_torch(env, name, version, status):
    add_torch(env)
    install(env, name, library(env, f"{name}/_C.so", GONE), version=version)
    assert [finding.status for finding in alarms(env)] == [status]


@pytest.mark.parametrize("way", ["egg-info", "folder", "finder"])
def test_a_users_own_extension_is_found_in_its_source_tree(env, tmp_path, way):
    add_torch(env)
    tree = tmp_path / "src"
    library(env, tree / "mine/ops" / MODULE, GONE)
    library(env, tree / f"single{SUFFIX}", "aoti_torch_new")
    library(env, tree / "build" / MODULE, "aoti_torch_stale")
    if way == "egg-info":
        env.write("easy-install.pth", f"{tree}\n")
        env.write(tree / "mine.egg-info/PKG-INFO", "Name: mine\nVersion: 1.0\n")
        env.write(tree / "mine.egg-info/top_level.txt", "mine\nsingle\n")
    elif way == "folder":
        install(env, "mine", env.write("__editable__.mine-1.0.pth", f"{tree}\n"))
        env.write("mine-1.0.dist-info/top_level.txt", "mine\nsingle\n")
    else:
        mapping = {name: str(tree / name) for name in ("mine", "single")}
        finder = env.write("__editable___mine_1_0_finder.py", f"MAPPING: dict[str, str] = {mapping}\n")
        install(env, "mine", finder)
    (finding,) = alarms(env)
    assert finding.message.startswith("mine 1.0 was not built for torch 2.9.0+cpu, which lacks 2 of")


def test_a_truncated_extension_is_named_and_other_odd_files_are_not(env):
    add_torch(env)
    short = library(env, "ops/_C.so")
    short.write_bytes(short.read_bytes()[:600])
    install(env, "ops", short, requires=["torch"])
    odd = env.write("odd/script.so", "INPUT(libx.so)"), env.write("odd/empty.so"), env.site / "odd/gone.so"
    install(env, "odd", *odd, env.write("__editable___odd.py", "MAPPING = {1, 2}"), requires=["torch"])
    env.write(env.add("garbled", "1.0") / "RECORD", b'\xff\0.so,"\n' + b"x" * 200_000 + b".so")
    (finding,) = alarms(env)
    assert (finding.message.startswith("ops cannot load"), "reinstall" in finding.fix) == (True, True)


def test_a_library_is_found_by_the_extensions_own_search_path(env):
    add_torch(env)
    bundled = compile_library(env.site / "ops.libs/libcudart-1234.so.98")
    install(env, "ops", library(env, "ops/_C.so", needs=[bundled, RUNPATH + "$ORIGIN/../ops.libs"]))
    assert alarms(env) == []


def install_kernels(env, *target_lists):
    sources = [holding(".nv_fatbin", fat_binary(*targets.split())) for targets in target_lists]
    install(env, "ops", *(library(env, f"ops/{name}.so", source=text) for name, text in zip("ab", sources)))


@pytest.mark.parametrize(
    ("targets", "worker", "status"),
    [
        ("sm_80 sm_90", "t4", "failed"),
        ("sm_80 sm_90", "rtx4090", "ok"),
        ("sm_86", "a100", "failed"),
        ("sm_80 sm_90", "b200", "failed"),
        ("sm_80 compute_80", "b200", "ok"),
        ("sm_90a compute_90a", "b200", "failed"),
        ("compute_90a", "h100", "ok"),
        ("compute_90", "a100", "failed"),
    ],
)
def test_kernels_are_judged_by_nvidias_rules(env, targets, worker, status):
    add_torch(env, "2.9.0+cu128")
    install_kernels(env, targets)
    assert check(env, "kernels", worker).status == status


def test_missing_kernels_are_named_with_those_that_exist(env):
    add_torch(env, "2.9.0+cu128")
    install_kernels(env, "sm_80", "sm_90 compute_90")
    finding = check(env, "kernels", "t4")
    assert finding.message == (
        "ops 1.0 has no kernels for compute capability 7.5, "
        "only machine code for 8.0 and 9.0, and PTX for 9.0"
    )
    assert ('TORCH_CUDA_ARCH_LIST="7.5"' in finding.fix, finding.optional) == (True, True)
    assert check(env, "kernels", "a100").status == "ok"
    assert check(env, "kernels", "cpu") is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"devices": ("9.0", "7.5")}, "capability 7.5"), ({"driver": "535.0", "driver_cuda": "12.2"}, "driver")],
)
def test_one_gpu_of_two_or_ptx_on_an_old_driver_is_a_warning(env, changes, words):
    add_torch(env, "2.9.0+cu128")
    install_kernels(env, "sm_80 compute_80")
    finding = check(env, "kernels", attrs.evolve(load_worker("h100"), **changes))
    assert (finding.status, words in finding.message) == ("warning", True)


@pytest.mark.parametrize(
    ("content", "status"),
    [(offload_bundle("gfx942:xnack-"), "ok"), (offload_bundle("gfx90a"), "failed"), (b"CCOB\x02", "skipped")],
    ids=["same", "other", "compressed"],
)
def test_amd_kernels_must_be_for_the_very_target(env, content, status):
    add_torch(env, "2.9.0+rocm6.4")
    install(env, "ops", library(env, "ops/_C.so", source=holding(".hip_fatbin", content)))
    assert check(env, "kernels", "mi300x").status == status
