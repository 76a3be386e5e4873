"""A queue with workers that are only their reports, and a clock that the test moves."""

import uuid

import attrs

from agent_torch.fleet.members import Kind
from agent_torch.fleet.profiles import TAG_PREFIX, own_settings, profile_of
from agent_torch.fleet.routing import Router
from agent_torch.model.settings import Settings
from agent_torch.server.tasks import Tasks
from agent_torch.worker.description import load_worker

# A T4 runs both. An RTX 5090 has no build of the first.
OLD_TORCH, NEW_TORCH = "torch==2.6.0", "torch==2.8.0"


class Clock:
    """Stands in for the module ``time``."""

    def __init__(self):
        self.now = 1000.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def kind_of(name, settings=None, **fields):
    settings = settings or Settings()
    switches = {"takes_task_settings": False, "uses_images": False, "leaves_tasks": settings.leaves_tasks}
    return Kind(worker=load_worker(name), own_settings=own_settings(settings), **{**switches, **fields})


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
        tags = [*tags, *([TAG_PREFIX + profile_of(kind)] if kind else [])]
        self.server.call(
            "workers.status_report", worker=self.named(name), queues=[self.id], tags=tags, timestamp=1
        )

    def leave(self, name):
        self.server.call("workers.unregister", worker=self.named(name))

    def router(self, name, kind=None, **settings):
        """The router of a worker that joins. By default its name tells its kind."""
        settings = attrs.evolve(self.settings, **settings)
        kind = kind or kind_of(name, settings)
        self.join(name, kind)
        return Router(Tasks(self.server.client()), self.named(name), kind, settings, self.news.append)

    def add(self, requirements=OLD_TORCH, **options):
        return self.server.enqueue(self.name, requirements, **options)

    def add_hidden(self):
        """A task whose requirements are in its repository."""
        task = self.server.add_task()
        self.server.call("tasks.edit", task=task.id, script={"repository": "file:///repository"})
        self.server.call("tasks.enqueue", task=task.id, queue=self.id)
        return task

    def poll(self, router):
        """Take a task and start it, as a daemon does. Its ID, or None."""
        answer = router.next_task(self.id) if router.transit.settle() else {}
        task = answer.get("entry", {}).get("task")
        if task:
            self.server.call("tasks.started", task=task, force=True)
        return task

    def refuse(self, router, task, **options):
        """Whether the router hands back a task that it has taken."""
        return router.hand_back(Tasks(self.server.client()).named(task.id), self.id, **options)

    def holds(self, *tasks):
        """Whether exactly these wait in it, in this order."""
        is_queued = all(task.status == "queued" for task in tasks)
        return is_queued and self.server.waiting(self.name) == [task.id for task in tasks]
