"""What a task needs of the GPUs, as people write it and as workers meet it."""

from pathlib import Path

import attrs
import pytest

from agent_torch.model.errors import InputError
from agent_torch.model.gpu_needs import _PROPERTIES, CAPABILITY, GPUS, MEMORY, GpuNeeds, gpu_needs_in
from agent_torch.worker.description import load_worker


@pytest.mark.parametrize(
    ("name", "spellings", "needs"),
    [
        (GPUS, ["2", " 2 ", "2.0", "2 GPUs", "2x", ">=2", "2+", '"2"'], GpuNeeds(count=2)),
        (
            MEMORY,
            ["40", "40.0", "40GB", "40 GiB", "40g", "40Gi", "40960 MiB", ">= 40"],
            GpuNeeds(memory_gb=40),
        ),
        (
            CAPABILITY,
            ["8.0", "8", "80", "sm_80", "SM80", "compute_80", "(8, 0)"],
            GpuNeeds(capability=(8, 0)),
        ),
        (CAPABILITY, ["12.0", "12", "120", "sm_120a"], GpuNeeds(capability=(12, 0))),
        (CAPABILITY, ["10", "sm_100"], GpuNeeds(capability=(10, 0))),
        (CAPABILITY, ["", "None", "0"], GpuNeeds()),
        (GPUS, ["0", "False"], GpuNeeds()),
        ("Agent-Torch GPUs", ["1"], GpuNeeds(count=1)),
        ("agent_torch_owner", ["anything"], GpuNeeds()),
    ],
)
def test_the_spellings_of_a_need(name, spellings, needs):
    assert {gpu_needs_in([(name, text)]) for text in spellings} == {needs}


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        (GPUS, "0.5", "a whole number"),
        (GPUS, "-1", "a whole number"),
        (GPUS, "0,1", "a whole number"),
        (MEMORY, "40960", "the gigabytes of one GPU"),
        (MEMORY, "nan", "the gigabytes of one GPU"),
        (CAPABILITY, "A100", "such as 8.0"),
        (CAPABILITY, "8.10", "such as 8.0"),
        ("agent_torch_as_of", "2024-08-01", "set AGENT_TORCH_AS_OF in the task's Environment"),
        ("agent_torch_backend", "cpu", "or backend in the worker's clearml.conf"),
        ("agent_torch_gpu", "1", f"did you mean {GPUS}?"),
        ("agent_torch_memory_gb", "40", f"did you mean {MEMORY}?"),
        ("agent_torch_compute_capability", "8.0", f"did you mean {CAPABILITY}?"),
    ],
)
def test_a_need_that_cannot_be_read_is_named(name, text, hint):
    with pytest.raises(InputError, match=name) as caught:
        gpu_needs_in([(name, text)])
    assert hint in caught.value.hints[0]


@pytest.mark.parametrize(
    ("needs", "worker", "changes", "said"),
    [
        (GpuNeeds(count=1, memory_gb=80, capability=(9, 0)), "h100", {}, ""),
        (GpuNeeds(capability=(9, 0)), "rtx5090", {}, ""),
        (GpuNeeds(memory_gb=100), "mi300x", {}, ""),
        (GpuNeeds(), "cpu", {}, ""),
        (GpuNeeds(count=1), "t4", {"devices": (), "memory_gb": None}, ""),
        (GpuNeeds(count=2), "h100", {}, "needs 2 GPUs, and this worker has 1 GPU"),
        (GpuNeeds(memory_gb=40), "t4", {}, "needs a GPU with 40 GB, and this worker has 16 GB"),
        (GpuNeeds(memory_gb=1), "cpu", {}, "has no GPU"),
        (GpuNeeds(count=1), "cpu", {"accelerator": "tpu", "devices": ("v4",)}, "has no GPU"),
        (GpuNeeds(capability=(8, 0)), "mi300x", {}, "has no NVIDIA GPU"),
        (GpuNeeds(capability=(8, 0)), "h100", {"devices": ("9.0", "7.5")}, "has compute capability 7.5"),
        (GpuNeeds(count=2, memory_gb=40), "h100", {"memory_gb": None}, "has 1 GPU"),
    ],
)
def test_only_a_worker_that_falls_short_refuses(needs, worker, changes, said):
    worker = attrs.evolve(load_worker(worker), **changes)
    refusal = needs.refusal_on(worker)
    assert said in refusal.message if said else (refusal, needs.doubt_on(worker)) == (None, "")


@pytest.mark.parametrize("needs", [GpuNeeds(memory_gb=40), GpuNeeds(count=2), GpuNeeds(capability=(8, 0))])
def test_what_is_not_known_of_a_worker_is_neither_a_yes_nor_a_no(needs):
    worker = attrs.evolve(load_worker("t4"), devices=(), memory_gb=None)
    assert needs.refusal_on(worker) is None
    assert "not known" in needs.doubt_on(worker)


@pytest.mark.parametrize("name", _PROPERTIES)
def test_each_property_is_heeded_named_in_a_refusal_and_documented(name):
    needs = gpu_needs_in([(name, "29")])
    two_small_gpus = attrs.evolve(load_worker("t4"), devices=("7.5", "7.5"))
    for worker in (load_worker("cpu"), two_small_gpus):
        refusal = needs.refusal_on(worker)
        assert "29" in refusal.message
        assert name in refusal.hints[0]
    assert f"| `{name}` |" in (Path(__file__).parents[2] / "docs/tasks.md").read_text(encoding="utf-8")
