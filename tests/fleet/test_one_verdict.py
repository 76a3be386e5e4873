"""What ``matrix`` and ``enqueue`` say of a queue, held against what its daemons' routers then do."""

import attrs
import pytest

import agent_torch
from agent_torch.fleet.profiles import PackageManager
from agent_torch.fleet.verdicts import worst
from agent_torch.model.python_choice import Pythons
from agent_torch.model.settings import Settings
from tests.support.agent_queue import FLASH, OLD_TORCH, SharedQueue, profile_like


def needing(**needs):
    names = {f"agent_torch_{name}": value for name, value in needs.items()}
    properties = {name: {"section": "properties", "name": name, "value": names[name]} for name in names}
    return {"hyperparams": {"properties": properties}}


def kinds_in(queue):
    h100 = profile_like("h100")
    pair = attrs.evolve(h100.worker, devices=h100.worker.devices * 2)
    return {
        **{name: profile_like(name) for name in ("cpu", "t4", "h100", "rtx5090")},
        "only-3.11": profile_like("t4", pythons=Pythons()),
        "failing-5090": profile_like("rtx5090", Settings(on_refusal="fail")),
        "docker-5090": profile_like("rtx5090", uses_images=True),
        "docker-t4": profile_like("t4", uses_images=True),
        "skipping": profile_like("rtx5090", installer=PackageManager.NONE),
        "unmeasured": attrs.evolve(h100, worker=attrs.evolve(h100.worker, memory_gb=None)),
        "pair": attrs.evolve(h100, worker=pair),
        "shared-pair": attrs.evolve(h100, worker=pair, gpus_by_queue=frozenset([(queue.id, 1)])),
    }


@pytest.fixture
def queue(site):
    return SharedQueue(site)


@pytest.fixture
def predict(queue):
    """The verdict on the queue, and on each of its workers."""

    def run(task):
        matrix = agent_torch.matrix(task=task, offline=True)
        workers = {name.partition("/")[0]: verdict for name, verdict in matrix.workers.items()}
        return matrix.queues[queue.name], workers

    return run


@pytest.mark.parametrize(
    ("requirements", "fields", "leaving", "taking", "verdict"),
    [
        (FLASH, {}, "t4", "h100 rtx5090", "runs"),
        (FLASH, {}, "", "t4", "degraded"),
        (f"{OLD_TORCH}+cpu", {}, "rtx5090", "t4 cpu", "runs"),
        (f"{OLD_TORCH}+cu124", {}, "cpu rtx5090", "t4", "runs"),
        (OLD_TORCH, {"binary": "python3.12"}, "only-3.11", "t4", "runs"),
        (OLD_TORCH, {}, "", "rtx5090", "refused"),
        (OLD_TORCH, {}, "", "failing-5090 t4", "refused"),
        (OLD_TORCH, {}, "docker-5090", "docker-t4 t4", "unknown"),
        (OLD_TORCH, {}, "rtx5090", "skipping t4", "unknown"),
        (OLD_TORCH, needing(gpu_memory_gb="40"), "t4 unmeasured", "h100", "runs"),
        (OLD_TORCH, needing(gpus="2"), "h100 shared-pair", "pair", "runs"),
    ],
)
def test_a_queue_gets_the_worst_verdict_of_the_workers_that_take_the_task(
    site, queue, predict, requirements, fields, leaving, taking, verdict
):
    kinds = kinds_in(queue)
    routers = {name: queue.router(name, kinds[name]) for name in f"{leaving} {taking}".split()}
    task = queue.add(requirements, **fields)
    on_the_queue, on_workers = predict(task)

    # Each polls while the others are busy.
    takers = []
    for name, router in routers.items():
        if queue.poll(router):
            takers.append(name)
            queue.add(requirements, **fields)
    assert takers == taking.split()
    assert on_the_queue == worst(on_workers[queue.named(name)] for name in takers) == verdict


def test_a_task_is_routed_as_of_the_day_that_matrix_gives_it(site, queue, predict):
    rtx, l4 = queue.router("rtx5090"), queue.router("l4")
    task = queue.add("torch")
    site.backend.backdate(task.id, "2025-02-01")
    assert predict(task) == ("runs", {queue.named("rtx5090"): "degraded", queue.named("l4"): "runs"})
    assert (queue.poll(rtx), queue.poll(l4)) == (None, task.id)


def test_a_task_is_enqueued_where_it_waits_for_a_kind_that_the_queue_remembers(site, queue, cli, predict):
    router = queue.router("rtx5090")
    queue.remember(profile_like("t4"))
    task = site.add_task(OLD_TORCH)
    result = cli("enqueue", task.id, "--queue", queue.name, "--offline")
    assert result.status == 0 and "verdict: runs\n  it waits for a kind of worker" in result.err
    assert queue.poll(router) is None
    assert list(predict(site.add_task("torch==2.8.0"))[1]) == [queue.named("rtx5090")]


def test_a_daemon_of_the_first_release_takes_what_it_runs_degraded(queue, predict):
    queue.join("h100", profile_like("h100"))
    queue.join("t4", profile_like("t4", ranks_tasks=False))
    assert predict(queue.add(FLASH))[0] == "degraded"
