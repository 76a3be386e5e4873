"""The AMD, Intel and TPU probes against sysfs trees, and the choice between vendors."""

import pytest

from agent_torch.model.errors import CheckError, InputError
from agent_torch.worker.host import Absent

MI250, MI300X, RX7900, RX6700, RAPHAEL, STRIX_HALO, RX580 = (
    90010,
    90402,
    110000,
    100301,
    100306,
    110501,
    80003,
)
ROCMINFO = """\
Agent 1
  Name:                    AMD Ryzen 9 7950X 16-Core Processor
  Uuid:                    CPU-XX
Agent 2
  Name:                    gfx1100
  Uuid:                    GPU-8f3c2b1a00000000
  ISA Info:
      Name:                    amdgcn-amd-amdhsa--gfx1100
"""
PNPUTIL = r"""Microsoft-PnP-Hilfsprogramm

Instanz-ID:                 PCI\VEN_8086&DEV_A780&SUBSYS_88821043&REV_04\3&11583659&0&10
Instanz-ID:                 PCI\VEN_8086&DEV_E20B&SUBSYS_11008086&REV_00\6&1f3c&0&00080008
"""


def intel(machine, device, render=128):
    machine.pci(f"8086:{device}", driver="xe", render=render)
    machine.write(f"dev/dri/renderD{render}")


def test_a_machine_with_ordinary_devices_has_no_accelerator(machine):
    machine.pci("1a03:2000")  # A server's console.
    machine.pci("1ae0:0042", kind="020000")  # Google's network card.
    machine.pci("8086:56a0", kind="040300")
    intel(machine, "9a49")  # Iris Xe.
    machine.kfd()
    assert machine.find() == Absent()


@pytest.mark.parametrize(
    ("versions", "devices"),
    [
        ([MI250, MI300X], ("gfx90a", "gfx942")),
        ([RAPHAEL, RX7900], ("gfx1100",)),
        ([STRIX_HALO], ("gfx1151",)),
        ([110003], ("gfx1103",)),
        ([STRIX_HALO, RX7900], ("gfx1100",)),
    ],
)
def test_amd_targets_come_from_kfd_and_a_card_displaces_integrated_graphics(machine, versions, devices):
    machine.kfd(*versions)
    assert (machine.find().kind, machine.find().devices) == ("rocm", devices)


@pytest.mark.parametrize("version", [RAPHAEL, 90012, RX580])
def test_an_amd_display_chip_is_no_accelerator(machine, version):
    machine.kfd(version)
    assert "display chip" in machine.find().reason


@pytest.mark.parametrize(
    ("version", "override", "target"),
    [(RX6700, "10.3.0", "gfx1030"), (RAPHAEL, " 10.3.0", "gfx1030"), (MI300X, "9.0.10", "gfx90a")],
)
def test_the_hsa_override_is_the_users_word_on_the_target(machine, version, override, target):
    machine.kfd(version)
    assert machine.find(HSA_OVERRIDE_GFX_VERSION=override).devices == (target,)


def test_a_malformed_override_is_bad_input_only_where_it_matters(machine):
    assert machine.find(HSA_OVERRIDE_GFX_VERSION="gfx1030") == Absent()
    machine.kfd(RX6700)
    with pytest.raises(InputError, match=r"10\.3\.0"):
        machine.find(HSA_OVERRIDE_GFX_VERSION="gfx1030")


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, ("gfx1100",)),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ("gfx942",)),
        ({"CUDA_VISIBLE_DEVICES": "none", "HIP_VISIBLE_DEVICES": "0"}, ("gfx90a",)),
        ({"ROCR_VISIBLE_DEVICES": "GPU-ABC0000000000002"}, ("gfx942",)),
        ({"CUDA_VISIBLE_DEVICES": "none"}, None),
        ({"HIP_VISIBLE_DEVICES": "3"}, None),
        ({"HIP_VISIBLE_DEVICES": "0,0"}, ("gfx90a",)),
        ({"ROCR_VISIBLE_DEVICES": "1,1"}, ("gfx942",)),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "1"}, None),
        ({"HIP_VISIBLE_DEVICES": "1,0.5"}, ("gfx942",)),
        ({"CUDA_VISIBLE_DEVICES": "0:1"}, None),
    ],
)
def test_amd_masks_apply_in_turn(machine, variables, devices):
    machine.kfd(MI250, MI300X, RX7900)
    assert getattr(machine.find(**variables), "devices", None) == devices


def test_kfd_nodes_are_in_numeric_order(machine):
    machine.kfd(*[MI250] * 9, MI300X)
    assert machine.find(HIP_VISIBLE_DEVICES="9").devices == ("gfx942",)


def test_a_container_has_only_the_amd_gpus_that_it_was_given(machine):
    machine.kfd(MI250, MI300X)
    machine.pci("1002:74a1", kind="120000", driver="amdgpu")
    machine.write(".dockerenv")
    assert "given none" in machine.find().reason
    machine.write("dev/kfd")
    machine.write("dev/dri/renderD129")
    assert machine.find().devices == ("gfx942",)


def test_rocminfo_serves_under_wsl2(machine):
    machine.write("dev/dxg")
    assert machine.find() == Absent()
    machine.program("rocminfo", ("*", ROCMINFO, 0), folder="opt/rocm/bin")
    assert machine.find().devices == ("gfx1100",)


def test_rocminfo_serves_where_the_kernel_names_no_target(machine):
    machine.kfd(0)
    assert "too old" in machine.find().reason
    machine.program("rocminfo", ("*", ROCMINFO, 0))
    assert machine.find().devices == ("gfx1100",)


@pytest.mark.parametrize(
    ("ids", "kind", "module"), [("1002:74a1", "120000", "amdgpu"), ("8086:0bd5", "038000", "i915")]
)
def test_a_card_without_its_driver_is_an_error_but_not_in_a_container(machine, ids, kind, module):
    machine.pci(ids, kind=kind)
    with pytest.raises(CheckError, match=module):
        machine.find()
    assert isinstance(machine.find(container="podman"), Absent)


@pytest.mark.parametrize(("device", "family"), [("0bd5", "pvc"), ("56a0", "dg2"), ("e20b", "bmg")])
def test_intel_cards_are_known_by_their_ids(machine, device, family):
    intel(machine, "7d55")
    intel(machine, device, render=129)
    assert (machine.find().kind, machine.find().devices) == ("xpu", (family,))


def test_integrated_arc_counts_once_its_compute_driver_is_installed(machine):
    intel(machine, "64a0")
    assert "Level Zero" in machine.find().reason
    machine.write("usr/lib/x86_64-linux-gnu/libze_intel_gpu.so.1")
    assert machine.find().devices == ("lnl",)


@pytest.mark.parametrize(
    ("cards", "mask", "devices"),
    [
        (["56a0", "e20b"], "1", ("bmg",)),
        (["56a0", "e20b"], "", ("dg2", "bmg")),
        (["56a0"], "1", None),
        (["0bd5"], "1", ("pvc",)),
        (["0bd5", "0bd5"], "0.0, 0.1", ("pvc",)),
    ],
)
def test_the_affinity_mask_limits_intel_devices(machine, cards, mask, devices):
    for position, card in enumerate(cards):
        intel(machine, card, render=128 + position)
    assert getattr(machine.find(ZE_AFFINITY_MASK=mask), "devices", None) == devices


def test_windows_adapters_come_from_pnputil_in_any_language(machine):
    machine.program("pnputil", ("*", PNPUTIL, 0))
    assert machine.find("windows").devices == ("bmg",)


@pytest.mark.parametrize(
    ("device", "subsystem", "generation"),
    [
        ("0027", "004e", "v2"),
        ("0027", "004f", "v3"),
        ("005e", "0000", "v4"),
        ("0063", "0000", "v5e"),
        ("0062", "0000", "v5p"),
        ("006f", "0000", "v6e"),
    ],
)
def test_tpus_are_known_by_their_ids_whatever_hides_gpus(machine, device, subsystem, generation):
    for _ in range(4):
        machine.pci(f"1ae0:{device}", kind="ff0000", subsystem=subsystem, driver="vfio-pci")
    found = machine.find(CUDA_VISIBLE_DEVICES="none")
    assert (found.kind, found.devices) == ("tpu", (generation,) * 4)
    assert machine.find(TPU_VISIBLE_CHIPS="2,3").devices == (generation,) * 2


def test_the_functions_of_one_tpu_chip_count_once(machine):
    for address in ("0000:00:04.0", "0000:00:04.1"):
        machine.pci("1ae0:0076", kind="ff0000", address=address)
    assert machine.find().devices == ("7x",)


@pytest.mark.parametrize(("device", "generation"), [("0083", "v8i"), ("007c", "v8t")])
def test_a_tpu_that_no_runtime_is_known_for_is_a_tpu_all_the_same(machine, device, generation):
    machine.pci(f"1ae0:{device}", kind="ff0000")
    assert machine.find().devices == (generation,)


def test_a_container_has_a_tpu_only_with_its_device_file(machine):
    machine.pci("1ae0:0063", kind="ff0000")
    machine.write(".dockerenv")
    machine.write("dev/vfio/vfio")
    assert "given none" in machine.find().reason
    machine.write("dev/vfio/0")
    assert machine.find().devices == ("v5e",)


def test_a_working_card_outweighs_a_broken_one_and_the_source_says_so(machine):
    machine.pci("10de:128b", driver="nouveau")
    machine.kfd(MI300X)
    found = machine.find()
    assert found.kind == "rocm"
    assert "NVIDIA driver does not work" in found.sources["accelerator"]


def test_integrated_graphics_neither_excuse_a_broken_card_nor_displace_a_working_one(machine):
    machine.kfd(STRIX_HALO)
    machine.pci("10de:2684")
    with pytest.raises(CheckError, match="NVIDIA"):
        machine.find()
    intel(machine, "e20b")
    assert machine.find().kind == "xpu"
