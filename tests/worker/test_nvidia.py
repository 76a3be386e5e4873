"""The NVIDIA probe, against stub libraries and replayed nvidia-smi output."""

import pytest

from agent_torch.model.errors import CheckError
from agent_torch.worker.host import Absent, parse_mask
from agent_torch.worker.nvidia import parse_kernel_version, parse_smi_banner

A100 = "10de:20b0"
NO_DRIVER = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."


def test_libcuda_tells_the_devices_and_nvml_the_driver(machine):
    machine.libcuda("120")
    machine.nvml("61 120")
    found = machine.find()
    assert (found.kind, found.devices, found.driver, found.driver_cuda) == (
        "cuda",
        ("12.0",),
        "550.90.07",
        "12.4",
    )
    assert (found.sources["devices"], found.sources["driver"]) == ("libcuda", "NVML")


def test_forward_compatibility_shows_in_driver_cuda(machine):
    machine.libcuda("80", version=13000)
    machine.nvml("80", version=12020, driver="535.183.01")
    found = machine.find()
    assert (found.driver, found.driver_cuda) == ("535.183.01", "13.0")


def test_without_nvml_the_kernel_tells_the_driver(machine):
    machine.libcuda("75")
    assert (machine.find().driver, machine.find().driver_cuda) == (None, "12.4")
    machine.write("sys/module/nvidia/version", "535.183.01\n")
    assert machine.find().driver == "535.183.01"


def test_a_working_libcuda_outweighs_a_failing_nvml(machine):
    machine.libcuda("75")
    machine.nvml(status=18)
    assert machine.find().devices == ("7.5",)


def test_wsl2_libraries_are_found_off_the_search_path(machine):
    machine.libcuda("89", folder="usr/lib/wsl/lib")
    machine.nvml("89", driver="572.83", folder="usr/lib/wsl/lib")
    assert (machine.find().devices, machine.find().driver) == (("8.9",), "572.83")


@pytest.mark.parametrize("mask", ["", " ", "-1", "none", "NoDevFiles", "0,0", "-1,0"])
def test_a_mask_that_hides_everything_gives_a_cpu_worker_even_with_a_broken_driver(machine, mask):
    machine.pci(A100)
    machine.nvml(status=18)
    assert "CUDA_VISIBLE_DEVICES" in machine.find(CUDA_VISIBLE_DEVICES=mask).reason


def test_only_none_hides_gpus_in_nvidia_visible_devices(machine):
    machine.libcuda("80")
    assert isinstance(machine.find(NVIDIA_VISIBLE_DEVICES="none"), Absent)
    for value in ("all", "void", "", "3"):
        assert machine.find(NVIDIA_VISIBLE_DEVICES=value).devices == ("8.0",)


def test_a_mask_beyond_the_last_gpu_hides_them_all(machine):
    machine.libcuda("")
    machine.nvml("80")
    assert "hides every" in machine.find(CUDA_VISIBLE_DEVICES="4").reason


@pytest.mark.parametrize(
    ("mask", "entries"),
    [
        ("1, 0", [1, 0]),
        ("0:1", [0]),
        ("1.5", [1]),
        ("0,-1,1", [0]),
        ("0,x,1", [0]),
        ("GPU-ab,1", ["GPU-ab", 1]),
    ],
)
def test_masks_are_read_as_cuda_reads_them(mask, entries):
    assert parse_mask(mask) == entries


@pytest.mark.parametrize(
    ("gpus", "variables", "devices"),
    [
        ("80 80 80", {"CUDA_VISIBLE_DEVICES": "2,0"}, ("8.0", "8.0")),
        ("80 80", {"CUDA_VISIBLE_DEVICES": "1:0"}, ("8.0",)),
        ("80 80", {"CUDA_VISIBLE_DEVICES": "0,7,1"}, ("8.0",)),
        ("80 80", {"CUDA_VISIBLE_DEVICES": "MIG-5c89852c-d268"}, ("8.0",)),
        ("80 -4", {}, ("8.0",)),
        ("60 90", {"CUDA_VISIBLE_DEVICES": "1"}, ("6.0", "9.0")),
        ("60 90", {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ("9.0",)),
        ("60 90", {"CUDA_VISIBLE_DEVICES": "GPU-19"}, ("9.0",)),
        ("60 90", {"CUDA_VISIBLE_DEVICES": "MIG-GPU-190ab/1/0"}, ("9.0",)),
        ("60 90", {"CUDA_VISIBLE_DEVICES": " all"}, ("6.0", "9.0")),
    ],
)
def test_without_libcuda_the_mask_is_applied_to_nvml_and_doubt_keeps_every_gpu(
    machine, gpus, variables, devices
):
    machine.nvml(gpus)
    assert machine.find(**variables).devices == devices


def test_nvml_alone_tells_the_drivers_cuda_and_needs_no_uuid(machine):
    machine.nvml("87", version=12020)
    found = machine.find(STUB_NVML_NO_UUID="1")
    assert (found.devices, found.driver_cuda) == (("8.7",), "12.2")


@pytest.mark.parametrize("status", [17, 28])
def test_a_job_that_nvml_may_see_no_gpu_in_is_a_cpu_worker(machine, status):
    machine.pci(A100, driver="nvidia")
    machine.nvml(status=status)
    assert "given none" in machine.find(SLURM_JOB_ID="7").reason


def test_a_slow_libcuda_gives_way_to_nvml(machine):
    machine.libcuda(status=-1)
    machine.nvml("90")
    found = machine.find(time_limit=2)
    assert (found.devices, found.sources["devices"]) == (("9.0",), "NVML")


@pytest.mark.parametrize(
    ("libcuda", "nvml", "words"),
    [
        ({"status": 803}, {"status": 18}, "differ in version.*\n.*reboot"),
        ({"status": 804}, {"gpus": "86"}, "forward compatibility.*\n.*cuda-compat"),
        ({"status": 802}, {"gpus": "90"}, "fabricmanager"),
        ({"status": 34}, {"gpus": "80"}, "stubs folder"),
        ({"status": 999}, {"gpus": "80"}, "nvidia_uvm"),
        ({"status": 7}, {"gpus": "80"}, "error 7"),
        ({"status": -2}, {"gpus": "80"}, "libcuda: it crashed"),
        ({}, {"gpus": "80"}, "MIG"),
        ({"status": 805}, {"gpus": "80"}, "MPS daemon"),
        ({}, {"gpus": "-8"}, "power cables"),
        ({}, {"status": 16}, "needs a reset"),
        ({}, {"gpus": "-15"}, "off the bus"),
    ],
)
def test_a_broken_driver_is_an_error_with_its_fix_and_the_way_out(machine, libcuda, nvml, words):
    machine.libcuda(**libcuda)
    machine.nvml(**nvml)
    with pytest.raises(CheckError, match=words) as caught:
        machine.find()
    assert "--backend cpu" in str(caught.value)


def test_a_hanging_driver_is_an_error_at_the_time_limit(machine):
    machine.nvml(status=-1)
    with pytest.raises(CheckError, match="NVML: it gave no answer within 2 s"):
        machine.find(time_limit=2)


def test_an_unloaded_driver_is_an_error_only_where_there_is_a_gpu(machine):
    machine.libcuda(status=100)
    machine.nvml(status=9)
    machine.program("nvidia-smi", ("*", NO_DRIVER, 9))
    machine.pci("10de:22a3", kind="068000")  # An NVSwitch.
    machine.pci(A100, driver="vfio-pci")
    assert machine.find() == Absent()
    machine.pci(A100, kind="030200")
    with pytest.raises(CheckError, match="not loaded"):
        machine.find()


def test_a_gpu_without_any_driver_is_an_error(machine):
    machine.pci(A100, driver="nouveau")
    with pytest.raises(CheckError, match="not installed"):
        machine.find()


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (".dockerenv", ""),
        ("run/.containerenv", ""),
        ("proc/1/cgroup", "0::/kubepods/burstable/pod1"),
        ("proc/mounts", "overlay / overlay rw,lowerdir=/a 0 0\n"),
    ],
)
def test_a_container_that_was_given_no_gpu_is_a_cpu_worker(machine, path, text):
    machine.pci(A100, driver="nvidia")
    machine.write("sys/module/nvidia/version", "550.90.07")
    machine.write(path, text)
    machine.libcuda(status=34)
    assert "given none" in machine.find(NVIDIA_VISIBLE_DEVICES="all").reason


def test_a_container_with_the_device_but_not_the_libraries_is_an_error(machine):
    machine.write(".dockerenv")
    machine.write("dev/nvidia0")
    with pytest.raises(CheckError, match="--gpus"):
        machine.find()


def test_no_device_is_an_answer_in_a_batch_job_and_a_fault_elsewhere(machine):
    machine.write("dev/nvidia0")
    machine.program("nvidia-smi", ("*", "No devices were found", 6))
    assert "given none" in machine.find(SLURM_JOB_ID="7").reason
    with pytest.raises(CheckError, match="finds no device"):
        machine.find()


def test_nvidia_smi_serves_where_no_library_loads(machine):
    rows = "WARNING: infoROM is corrupted\r\nGPU-aa, 580.173.02, 6.1\r\nGPU-bb, 580.173.02, 12.1"
    machine.program("nvidia-smi", ("*", rows, 14))
    found = machine.find()
    assert (found.devices, found.driver, found.sources["driver"]) == (
        ("6.1", "12.1"),
        "580.173.02",
        "nvidia-smi",
    )
    assert machine.find(CUDA_VISIBLE_DEVICES="GPU-bb").devices == ("12.1",)


def test_the_tool_of_driver_470_gives_the_driver_and_leaves_the_devices_unknown(machine):
    refusal = 'Field "compute_cap" is not a valid field to query.'
    machine.program("nvidia-smi", ("*compute_cap*", refusal, 2), ("*", "GPU-aa, 470.256.02", 0))
    found = machine.find()
    assert (found.kind, found.driver, found.devices) == ("cuda", "470.256.02", ())


def test_a_mismatch_reported_by_nvidia_smi_is_an_error(machine):
    machine.program("nvidia-smi", ("*", "Failed to initialize NVML: Driver/library version mismatch", 255))
    with pytest.raises(CheckError, match="reboot"):
        machine.find()


def test_jetson_is_known_by_its_device_tree_and_the_banner(machine):
    banner = "| NVIDIA-SMI 540.2.0    Driver Version: N/A      CUDA Version: 12.2 |"
    machine.program("nvidia-smi", ("--query*", "[N/A], [N/A], [N/A]", 0), ("*", banner, 0))
    machine.write("proc/device-tree/compatible", "nvidia,p3737-0000\0nvidia,tegra234\0")
    found = machine.find()
    assert (found.devices, found.driver, found.driver_cuda) == (("8.7",), None, "12.2")


@pytest.mark.parametrize(
    ("banner", "versions"),
    [
        ("| NVIDIA-SMI 396.24       Driver Version: 396.24    |", ("396.24", None)),
        (
            "| NVIDIA-SMI 470.256.02   Driver Version: 580.95.05    CUDA Version: 13.0 |",
            ("580.95.05", "13.0"),
        ),
        (
            "| NVIDIA-SMI 610.43.02    KMD Version: 610.43.02   CUDA UMD Version: 13.3 |",
            ("610.43.02", "13.3"),
        ),
    ],
)
def test_banners_of_every_age_give_the_drivers_version_not_the_tools(banner, versions):
    assert parse_smi_banner(banner) == versions


@pytest.mark.parametrize(
    ("text", "driver"),
    [
        ("NVRM version: NVIDIA UNIX x86_64 Kernel Module  375.74  Wed Jun 14 01:39:39 PDT 2017", "375.74"),
        ("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.144.03  Release Build", "550.144.03"),
        ("", None),
    ],
)
def test_the_kernel_modules_version_is_found_in_both_layouts(text, driver):
    assert parse_kernel_version(text) == driver


@pytest.mark.parametrize("status", [-1, -2], ids=["hangs", "crashes"])
def test_nvml_does_not_take_a_working_libcuda_down(machine, status):
    machine.nvml(status=status)
    machine.libcuda("80")
    assert machine.find().devices == ("8.0",)


def test_nvidia_smi_serves_where_nvml_crashes(machine):
    machine.nvml(status=-2)
    machine.program("nvidia-smi", ("*", "GPU-aa, 580.173.02, 8.0", 0))
    assert machine.find().devices == ("8.0",)


@pytest.mark.parametrize("printed", ["", "junk \x1b[2J"])
def test_a_container_with_the_device_and_an_nvidia_smi_that_says_nothing_is_an_error(machine, printed):
    machine.write(".dockerenv")
    machine.write("dev/nvidia0")
    machine.program("nvidia-smi", ("*", printed, 0))
    with pytest.raises(CheckError, match="nvidia-smi: it lists no GPU"):
        machine.find()


def test_the_gpus_names_are_told(machine):
    machine.libcuda(gpus="80 90")
    assert machine.find(STUB_CUDA_NAME="GPU ").device_names == {"8.0": "GPU 80", "9.0": "GPU 90"}
