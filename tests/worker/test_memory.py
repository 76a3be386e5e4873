"""A GPU's memory is that of the smallest visible one, as it is sold."""

import pytest

from agent_torch.model.errors import InputError
from agent_torch.worker.description import load_worker, worker_from, worker_names
from agent_torch.worker.host import smallest_gb

MIB = 2**20


@pytest.mark.parametrize(
    ("offered", "sold"),
    [
        (14913, 16),
        (22563, 24),
        (40337, 40),
        (45458, 48),
        (81079, 80),
        (143156, 141),
        (196608, 192),
        (33280, 33),
    ],
)
def test_what_a_card_offers_counts_as_what_it_is_sold_with(offered, sold):
    assert smallest_gb([offered * MIB, 300_000 * MIB]) == sold


def test_one_gpu_of_unknown_size_may_be_the_smallest():
    assert smallest_gb([81079 * MIB, 0]) is None


def test_libcuda_tells_it(machine):
    machine.libcuda("75")
    assert machine.find().memory_gb is None
    assert machine.find(STUB_MIB="14913").memory_gb == 16


def test_nvml_tells_it_but_not_that_of_an_instance(machine):
    machine.nvml("80")
    assert machine.find(STUB_MIB="81920").memory_gb == 80
    assert machine.find(STUB_MIB="81920", CUDA_VISIBLE_DEVICES="MIG-abc").memory_gb is None


def test_only_the_visible_gpus_of_nvidia_smi_count(machine):
    rows = "GPU-aa, 550.90.07, 8.0, 40960 MiB\nGPU-bb, 550.90.07, 8.0, 81920 MiB"
    machine.program("nvidia-smi", ("*memory.total*", rows, 0))
    assert (machine.find().memory_gb, machine.find(CUDA_VISIBLE_DEVICES="1").memory_gb) == (40, 80)


def test_the_display_chip_beside_a_radeon_does_not_count(machine):
    machine.kfd(110000, 100306)
    for node, size in ((1, 25753026560), (2, 512 * MIB)):
        bank = f"sys/class/kfd/kfd/topology/nodes/{node}/mem_banks/0/properties"
        machine.write(bank, f"heap_type 1\nsize_in_bytes {size}\n")
    assert machine.find().memory_gb == 24


@pytest.mark.parametrize(("written", "read"), [(24, 24), ("24 GB", 24), ("7.5", 7.5), (None, None)])
def test_a_description_may_give_it(written, read):
    assert worker_from({**load_worker("t4").to_json(), "memory_gb": written}, "here").memory_gb == read


@pytest.mark.parametrize("written", [0, -1, True, "much", 24576, [24]])
def test_a_description_with_another_value_is_told_the_unit(written):
    with pytest.raises(InputError, match="gigabytes"):
        worker_from({**load_worker("t4").to_json(), "memory_gb": written}, "here")


def test_each_built_in_gpu_has_it():
    workers = map(load_worker, worker_names())
    assert all(bool(worker.memory_gb) == (worker.backend_kind != "cpu") for worker in workers)
