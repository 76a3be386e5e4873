"""The fleet as the server knows it: its live workers, and what it remembers of those that have gone."""

from __future__ import annotations

import collections

import attrs

from agent_torch.fleet.members import Fleet, WorkerProfile
from agent_torch.fleet.profiles import id_of, kind_tagged, kinds_remembered
from agent_torch.server.queues import Queues


def live_fleet(queues: Queues) -> Fleet:
    live = queues.live_workers()
    workers: dict[str, WorkerProfile] = {}
    members: dict[str, list[str]] = collections.defaultdict(list)
    undescribed: dict[str, list[str]] = collections.defaultdict(list)
    by_id = {queue.id: queue for queue in sorted(queues.all(), key=lambda queue: queue.name)}
    for worker in sorted(live, key=lambda worker: worker.id):
        kind = kind_tagged(worker.tags)
        for queue in filter(None, map(by_id.get, worker.queues)):
            if kind is None:
                undescribed[queue.name].append(worker.id)
                continue
            name = f"{worker.id}/{queue.name}" if kind.gpus_by_queue else worker.id
            workers[name] = kind.serving(queue.id)
            members[queue.name].append(name)

    for queue in by_id.values():
        present = {id_of(workers[name]) for name in members.get(queue.name, ())}
        for kind in kinds_remembered(queue.metadata):
            if id_of(kind.serving(queue.id)) not in present:
                name = f"{queue.name}/{id_of(kind)}"
                workers[name] = attrs.evolve(kind.serving(queue.id), is_remembered=True)
                members[queue.name].append(name)
    names = [queue.name for queue in by_id.values() if queue.name in members or queue.name in undescribed]
    return Fleet(workers, {name: tuple(members[name]) for name in names}, dict(undescribed))
