"""A queue with workers that are only their reports, and a clock that the test moves."""

import datetime
import time
import uuid

import attrs

from agent_torch.fleet import judge, marks, rivals, routing, scan, transit
from agent_torch.fleet.profiles import (
    METADATA_PREFIX,
    WorkerProfile,
    id_of,
    own_settings,
    remembered,
    tag_of,
)
from agent_torch.fleet.routing import Router
from agent_torch.model.settings import Settings
from agent_torch.server import client
from agent_torch.server.queues import Queues
from agent_torch.server.tasks import Tasks
from agent_torch.worker.description import load_worker

# A T4 runs both. An RTX 5090 has no build of the first.
OLD_TORCH, NEW_TORCH = "torch==2.6.0", "torch==2.8.0"
# A T4 drops the second line, and an H100 does not.
FLASH = "torch==2.8.0\nflash-attn==2.8.3"
TIMED_MODULES = (client, judge, rivals, routing, scan, marks, transit)


class Clock:
    """Stands in for the module ``time``."""

    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        return self.now

    def time(self):
        return time.time() + self.now - 1000

    def sleep(self, seconds):
        self.now += seconds


def profile_like(name, settings=None, **fields):
    settings = settings or Settings()
    switches = {"takes_task_settings": False, "uses_images": False, "leaves_tasks": settings.leaves_tasks}
    switches["ranks_tasks"] = True
    return WorkerProfile(
        worker=load_worker(name), own_settings=own_settings(settings), **{**switches, **fields}
    )


class SharedQueue:
    """Its workers have short names here, and unique ones on the server. ``news``: what its routers said."""

    def __init__(self, server):
        self.server = server
        self._suffix = uuid.uuid4().hex[:8]
        self.name = self.named("shared")
        self.id = server.queue_id(self.name)
        self.settings = Settings(offline=True, cache_dir=str(server.folder))
        self.news = []

    def named(self, name):
        return f"{name}-{self._suffix}"

    def join(self, name, kind=None, tags=()):
        """Report as a live worker. Without a kind, it is one that lacks the plugin."""
        tags = [*tags, *([tag_of(kind)] if kind else [])]
        self.server.call(
            "workers.status_report", worker=self.named(name), queues=[self.id], tags=tags, timestamp=1
        )

    def remember(self, kind):
        """As the daemon of such a worker does, which need not live any more."""
        value = remembered(kind, datetime.date.today())
        Queues(self.server.client()).set_metadata(self.id, METADATA_PREFIX + id_of(kind), value)

    def leave(self, name):
        self.server.call("workers.unregister", worker=self.named(name))

    def router(self, name, kind=None, **settings):
        """The router of a worker that joins. By default its name tells its kind."""
        settings = attrs.evolve(self.settings, **settings)
        kind = kind or profile_like(name, settings)
        self.join(name, kind)
        return Router(Tasks(self.server.client()), self.named(name), kind, settings, self.news.append)

    def add(self, requirements=OLD_TORCH, **options):
        return self.server.enqueue(self.name, requirements, **options)

    def add_hidden(self, repository=None, **script):
        """A task whose requirements are in its repository, which by default no other task has."""
        task = self.server.add_task()
        script["repository"] = f"file:///{repository or task.id}"
        self.server.call("tasks.edit", task=task.id, script=script)
        self.server.call("tasks.enqueue", task=task.id, queue=self.id)
        return task

    def poll(self, router):
        """The ID of the task that it takes, or None."""
        return router.next_task(self.id).get("entry", {}).get("task")

    def refuse(self, router, task, *, is_local=False):
        """Whether the router hands back a task that it has taken."""
        record = Tasks(self.server.client()).named(task.id)
        return bool(router.hand_back(record, "no build", is_local=is_local, is_deferred=False))

    def holds(self, *tasks):
        """Whether exactly these wait in it, in this order."""
        is_queued = all(task.status == "queued" for task in tasks)
        return is_queued and self.server.waiting(self.name) == [task.id for task in tasks]
