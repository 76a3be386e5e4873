"""The queues, tasks and workers of the stand-in server. Answers and errors follow clearml-server 2.3.0."""

import base64
import collections
import datetime
import itertools
import json
import operator
import re
import threading
import time
import uuid

API_VERSION = (2, 34)
COMPANY, USER = "c" * 32, "tester"
MAX_PAGE_SIZE = 500

# Without ``force``, a task keeps its status or moves to one of these.
_NEXT_STATUSES = {
    "created": {"queued", "in_progress"},
    "queued": {"created", "in_progress", "stopped"},
    "in_progress": {"created", "stopped", "failed", "completed"},
    "stopped": {"created", "queued", "in_progress", "failed", "completed"},
    "failed": {"created", "queued", "stopped"},
    "completed": {"created", "in_progress"},
}
_EDITABLE = {"name", "type", "comment", "parent", "project", "tags", "system_tags"}
_EDITABLE |= {"script", "container", "execution", "hyperparams", "configuration", "runtime"}
_TASK_FIELDS = _EDITABLE | {"id", "user", "company", "status", "status_message", "status_reason", "output"}
_TASK_FIELDS |= {"created", "started", "completed", "status_changed", "last_update", "last_change"}
_TASK_FIELDS |= {"enqueue_status", "last_worker", "last_iteration", "active_duration", "models"}
_QUEUE_FIELDS = {"id", "name", "display_name", "company", "created", "last_update", "entries", "metadata"}
_QUEUE_FIELDS |= {"tags", "system_tags"}
_FIRST_VERSIONS = {"queues.peek_task": (2, 15), "queues.get_num_entries": (2, 15)}


class ApiError(Exception):
    """An answer other than HTTP 200. ``subcode`` is ClearML's number for the cause."""

    def __init__(self, subcode, message, status=400):
        super().__init__(message)
        self.subcode = subcode
        self.status = status


class Backend:
    """The method ``queues_create`` answers the endpoint ``queues.create``, and so on."""

    def __init__(self):
        self._lock = threading.Lock()
        self._tasks, self._queues, self._projects, self._workers = {}, {}, {}, {}
        # For each queue, when each of its tasks was added, head first.
        self._entries = {}
        self._worker_properties = None
        self.api_version = API_VERSION

    def keep_worker_properties(self):
        """As the enterprise server does. Dynamic GPUs need it."""
        self._worker_properties = collections.defaultdict(dict)

    def answer(self, endpoint, request, version=API_VERSION):
        method = getattr(self, endpoint.replace(".", "_"), None) if re.match(r"[a-z]+\.", endpoint) else None
        if method is None or version < _FIRST_VERSIONS.get(endpoint, ()):
            raise ApiError(0, f"Unable to find endpoint for name {endpoint}", status=404)
        with self._lock:
            data = _copy(method(_Request(_copy(request))) or {})
        if endpoint.startswith("queues.") and version <= (2, 16):
            for queue in data.get("queues", [data.get("queue", {})]):
                if "metadata" in queue:
                    queue["metadata"] = []
        return data

    def auth_login(self, request):
        """The agent reads the claims and does not check the signature."""
        claims = {"exp": int(time.time()) + 7 * 24 * 3600, "api_version": "{}.{}".format(*self.api_version)}
        parts = [json.dumps({"alg": "HS256", "typ": "JWT"}), json.dumps(claims), "unsigned"]
        encoded = [base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts]
        return {"token": ".".join(encoded)}

    def events_add_batch(self, request):
        return {"added": len(request["lines"]), "errors": 0}

    def projects_create(self, request):
        project = {"id": uuid.uuid4().hex, "name": request["name"]}
        self._projects[project["id"]] = project
        return {"id": project["id"]}

    def projects_get_all(self, request):
        return {"projects": [_only(project, request) for project in _search(self._projects, request)]}

    def projects_delete(self, request):
        return {"deleted": int(self._projects.pop(request["project"], None) is not None)}

    def workers_register(self, request):
        for queue in request.get("queues") or ():
            self._queue(queue)
        self._workers[request["worker"]] = {
            "id": request["worker"],
            "key": f"worker_{COMPANY}_{USER}_{request['worker']}",
            "ip": "127.0.0.1",
            "user": {"id": USER, "name": USER},
            "company": {"id": COMPANY, "name": "clearml"},
            "queues": request.get("queues") or [],
            "tags": request.get("tags") or [],
            "system_tags": [],
            "register_time": _now(),
            "register_timeout": request.get("timeout") or 600,
            "last_activity_time": _now(),
        }

    def workers_unregister(self, request):
        self._workers.pop(request["worker"], None)

    def workers_status_report(self, request):
        request.require("timestamp")
        if request["worker"] not in self._workers:
            self.workers_register({"worker": request["worker"]})
        worker = self._workers[request["worker"]]
        # A report without tags clears them, but one without queues keeps them.
        worker.update(tags=request.get("tags") or [], queues=request.get("queues") or worker["queues"])
        worker.update(queue=request.get("queue"), task=request.get("task"))
        worker.update(last_activity_time=_now(), last_report_time=_now())
        if worker["task"]:
            self._task(request).update(last_worker=worker["id"], last_update=_now())

    def workers_get_runtime_properties(self, request):
        return {"runtime_properties": list(self._properties_of(request).values())}

    def workers_set_runtime_properties(self, request):
        self._properties_of(request).update({item["key"]: item for item in request["runtime_properties"]})

    def workers_get_all(self, request):
        last_seen = request.get("last_seen", 3600) or 3600
        return {
            "workers": [
                self._described(worker)
                for worker in self._workers.values()
                if worker["last_activity_time"] >= _now(ago=min(last_seen, worker["register_timeout"]))
            ]
        }

    def queues_create(self, request):
        name = request["name"].strip()
        if len(name) < 3:
            raise ApiError(800, "Data validation error: name=String value is too short")
        if any(queue["name"] == name for queue in self._queues.values()):
            raise ApiError(801, f"Value combination already exists: name={name}")
        queue = {"id": uuid.uuid4().hex, "name": name, "company": COMPANY, "metadata": {}}
        queue.update(created=_now(), last_update=_now())
        queue.update({key: request.get(key) or [] for key in ("tags", "system_tags")})
        self._queues[queue["id"]] = queue
        self._entries[queue["id"]] = collections.OrderedDict()
        return {"id": queue["id"]}

    def queues_delete(self, request):
        entries = self._waiting(request)
        if entries and not request.get("force"):
            raise ApiError(702, "Queue is not empty (use force=true to delete)")
        for task in list(entries):
            self.tasks_dequeue({"task": task})
        del self._queues[request["queue"]], self._entries[request["queue"]]
        return {"deleted": 1}

    def queues_get_all(self, request):
        queues = _search(self._queues, request, _QUEUE_FIELDS)
        if "entries" in (request.get("only_fields") or ["entries"]):
            queues = [self._with_entries(queue, request) for queue in queues]
        return {"queues": [_only(queue, request) for queue in queues]}

    def queues_get_by_id(self, request):
        return {"queue": self._with_entries(self._queue(request["queue"]), request)}

    def queues_get_num_entries(self, request):
        return {"num": len(self._waiting(request))}

    def queues_peek_task(self, request):
        return {"task": next(iter(self._waiting(request)), None)}

    def queues_get_next_task(self, request):
        """The schema has ``task`` from API 2.21, but the server obeys it whatever version the URL names."""
        head = self.queues_peek_task(request)["task"]
        if head is None or head != (request.get("task") or head):
            return {}
        data = {"entry": {"task": head, "added": self._waiting(request).pop(head)}}
        if self._tasks[head]["status"] == "stopped":
            self._tasks[head]["status"] = "queued"
        if request.get("get_task_info"):
            data["task_info"] = {"company": COMPANY, "user": USER}
        return data

    def queues_remove_task(self, request):
        del self._entries_with(request)[request["task"]]
        return {"removed": 1}

    def queues_move_task_to_front(self, request):
        self._entries_with(request).move_to_end(request["task"], last=False)
        return {"position": 0}

    def queues_move_task_forward(self, request):
        entries = self._entries_with(request)
        order = list(entries)
        old = order.index(request["task"])
        new = max(0, old - request.get("count", 1))
        order.insert(new, order.pop(old))
        self._entries[request["queue"]] = collections.OrderedDict((task, entries[task]) for task in order)
        return {"position": new}

    def queues_add_or_update_metadata(self, request):
        items = request["metadata"]
        texts = [item.get(key) for item in items for key in ("key", "type", "value")]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise ApiError(12, "Validation error (error for field 'metadata')")
        metadata = self._queue(request["queue"])["metadata"]
        if request.get("replace_metadata"):
            metadata.clear()
        metadata.update({item["key"]: item for item in items})
        return {"updated": 1}

    def queues_delete_metadata(self, request):
        for key in request["keys"]:
            self._queue(request["queue"])["metadata"].pop(key, None)
        return {"updated": 1}

    def tasks_create(self, request):
        request.require("name", "type")
        task = {"id": uuid.uuid4().hex, "user": USER, "company": COMPANY, "status": "created"}
        task.update(created=_now(), last_update=_now(), tags=[], system_tags=[], runtime={})
        task.update(container={}, execution={}, hyperparams={})
        task["script"] = {"binary": "python", "entry_point": "", "repository": "", "requirements": {}}
        self._tasks[task["id"]] = task
        self.tasks_edit({**request, "task": task["id"]})
        return {"id": task["id"]}

    def tasks_clone(self, request):
        fields = _copy(self._task(request))
        fields["execution"].pop("queue", None)
        fields.update(runtime={}, name=request.get("new_task_name") or fields["name"])
        fields["parent"] = request.get("new_task_parent") or fields.get("parent") or request["task"]
        return self.tasks_create(_Request(fields))

    def backdate(self, task_id, day):
        """No call can do this."""
        self._tasks[task_id]["created"] = f"{day}T12:00:00+00:00"

    def tasks_delete(self, request):
        self._leave_queues(self._task(request))
        del self._tasks[request["task"]]
        return {"deleted": True}

    def tasks_get_by_id(self, request):
        return {"task": self._task(request)}

    def tasks_get_all(self, request):
        return {"tasks": [_only(task, request) for task in _search(self._tasks, request, _TASK_FIELDS)]}

    def tasks_get_hyper_params(self, request):
        found = []
        for task in request["tasks"]:
            sections = self._task({"task": task})["hyperparams"]
            parameters = [each for name in sorted(sections) for each in sections[name].values()]
            found.append({"task": task, "hyperparams": parameters})
        return {"params": found}

    def tasks_edit(self, request):
        task = self._task(request)
        if task["status"] != "created" and not request.get("force"):
            raise ApiError(110, f"Invalid task status: expected=created, status={task['status']}")
        fields = {key: request[key] for key in _EDITABLE if request.get(key) is not None}
        # Only these two are merged. ``runtime`` is replaced whole.
        for key in fields.keys() & {"script", "execution"}:
            fields[key] = {**task[key], **fields[key]}
        task.update(fields, last_update=_now())
        return {"updated": 1, "fields": fields}

    def tasks_edit_runtime(self, request):
        task = self._task(request)
        if task["status"] not in ("created", "queued", "in_progress"):
            raise ApiError(110, f"Invalid task status: status={task['status']}")
        runtime = {**task["runtime"], **request.get("add_or_update", {})}
        task["runtime"] = {key: runtime[key] for key in runtime if key not in request.get("remove", ())}
        return {"updated": 1}

    def tasks_update_batch(self, request):
        for task, change in [(self._task(change), change) for change in request["lines"]]:
            task["status_message"] = change["status_message"]
        return {"updated": len(request["lines"])}

    def tasks_set_requirements(self, request):
        self._task(request)["script"]["requirements"] = request["requirements"]
        return {"updated": 1}

    def tasks_update_tags(self, request):
        added, removed = (set(request.get(key) or ()) for key in ("add_tags", "remove_tags"))
        for task in [self._task({"task": each}) for each in request["ids"]]:
            task["tags"] = sorted((added | set(task["tags"])) - removed)
        return {"updated": len(request["ids"]) * (bool(added) + bool(removed))}

    def tasks_ping(self, request):
        self._task(request)["last_update"] = _now()

    def tasks_started(self, request):
        return {**self._move(request, "in_progress", started=_now()), "started": 1}

    def tasks_stopped(self, request):
        return self._move(request, "stopped", completed=_now())

    def tasks_failed(self, request):
        return self._move(request, "failed", completed=_now())

    def tasks_completed(self, request):
        return self._move(request, "completed", completed=_now())

    def tasks_enqueue(self, request):
        task = self._task(request)
        queue = self._named(request["queue_name"]) if request.get("queue_name") else request["queue"]
        before = task["status"]
        # The status that tasks.dequeue goes back to.
        origin = task.get("enqueue_status") if before == "queued" else before
        moved = self._move(request, "queued", enqueue_status=origin)
        try:
            if task["id"] in self._waiting({"queue": queue}):
                raise ApiError(706, "Failed adding task to queue since task is already queued")
        except ApiError:
            task.update(status=before, status_reason="failed enqueueing", status_message="")
            task.pop("enqueue_status", None)
            raise
        self._leave_queues(task)
        self._entries[queue][task["id"]] = _now()
        task["execution"]["queue"] = queue
        return {**moved, "queued": 1}

    def tasks_dequeue(self, request):
        task = self._task(request)
        if task["status"] not in ("queued", "in_progress"):
            return {"dequeued": 1, "updated": 0, "fields": {}}
        if task["status"] == "queued":
            self._leave_queues(task)
        status = request.get("new_status") or task.get("enqueue_status") or "created"
        return {**self._move({**request, "force": True}, status, enqueue_status=None), "dequeued": 1}

    def tasks_reset(self, request):
        task = self._task(request)
        self._leave_queues(task)
        task["execution"].pop("queue", None)
        for key in ("started", "completed", "last_worker", "enqueue_status"):
            task.pop(key, None)
        reasons = {"status_reason": "reset", "status_message": "reset"}
        return self._move({**request, **reasons}, "created", runtime={})

    def _move(self, request, status, **fields):
        task = self._task(request)
        old = task["status"]
        if status not in {old, *_NEXT_STATUSES[old]} and not request.get("force"):
            raise ApiError(110, f"Invalid task status: current_status={old}, new_status={status}")
        if old == status == "in_progress" and "started" in task:
            fields.pop("started", None)
        fields.update({key: request.get(key) or "" for key in ("status_reason", "status_message")})
        fields.update(status=status, status_changed=_now(), last_update=_now())
        task.update(fields)
        for key in [key for key in fields if fields[key] is None]:
            del task[key]
        return {"updated": 1, "fields": fields}

    def _properties_of(self, request):
        if self._worker_properties is None:
            raise ApiError(0, "Unable to find endpoint for name workers.get_runtime_properties", status=404)
        return self._worker_properties[request["worker"]]

    def _task(self, request):
        if request["task"] not in self._tasks:
            raise ApiError(101, f"Invalid task id: ids=({request['task']})")
        return self._tasks[request["task"]]

    def _queue(self, queue):
        if queue not in self._queues:
            raise ApiError(701, f"Invalid queue id: id={queue}")
        return self._queues[queue]

    def _named(self, name):
        """The ID of that queue, which is created if there is none."""
        for queue in self._queues.values():
            if queue["name"] == name:
                return queue["id"]
        return self.queues_create({"name": name})["id"]

    def _waiting(self, request):
        return self._entries[self._queue(request["queue"])["id"]]

    def _entries_with(self, request):
        if request["task"] not in self._entries.get(request["queue"], ()):
            raise ApiError(703, f"Invalid queue id or task not in queue: task={request['task']}")
        return self._entries[request["queue"]]

    def _leave_queues(self, task):
        for entries in self._entries.values():
            entries.pop(task["id"], None)

    def _with_entries(self, queue, request):
        entries = itertools.islice(
            self._entries[queue["id"]].items(), request.get("max_task_entries") or None
        )
        return {**queue, "entries": [{"task": task, "added": added} for task, added in entries]}

    def _described(self, worker):
        found = {key: value for key, value in worker.items() if value is not None}
        found["queues"] = [self._queue_summary(queue) for queue in worker["queues"]]
        if "queue" in found:
            found["queue"] = self._queue_summary(worker["queue"])
        if "task" in found:
            found["task"] = self._task_summary(worker["task"])
        return found

    def _queue_summary(self, queue):
        if queue not in self._queues:
            return {"id": queue}
        entries = self._entries[queue]
        summary = {"id": queue, "name": self._queues[queue]["name"], "num_tasks": len(entries)}
        if entries:
            summary["next_task"] = self._task_summary(next(iter(entries)))
        return summary

    def _task_summary(self, task):
        return {"id": task, "name": self._tasks.get(task, {}).get("name")}


class _Request(dict):
    def __missing__(self, key):
        raise ApiError(12, f"Validation error (error for field '{key}'. field is required!)")

    def require(self, *keys):
        for key in keys:
            if key not in self:
                self.__missing__(key)


def _search(documents, request, known_fields=None):
    """One page of a ``get_all``. An empty list is no filter, and a list of IDs does not set the order."""
    for path in request.get("only_fields") or ():
        if known_fields and path.partition(".")[0] not in known_fields:
            raise ApiError(14, f'Lookup error: err=Cannot resolve field "{path}"')
    ids = sorted(set(_listed(request.get("id"))))
    found = [documents[each] for each in ids if each in documents] if ids else list(documents.values())
    for key in ("project", "parent", "status", "user", "tags"):
        wanted = set(_listed(request.get(key)))
        if wanted:
            found = [each for each in found if wanted.intersection(_listed(each.get(key)))]
    excluded = {tag[1:] for tag in _listed(request.get("system_tags")) if tag.startswith("-")}
    found = [each for each in found if not excluded.intersection(each.get("system_tags") or ())]
    for bound in _listed(request.get("status_changed")):
        compare = operator.ge if bound.startswith(">=") else operator.le
        found = [each for each in found if compare(each.get("status_changed", ""), bound[2:])]
    for field in request.get("_all_", {}).get("fields", ()):
        found = [each for each in found if re.search(request["_all_"]["pattern"], each.get(field, ""))]
    if request.get("name"):
        found = [each for each in found if re.search(request["name"], each["name"])]
    for order in reversed(_listed(request.get("order_by"))):
        found.sort(key=operator.methodcaller("get", order.lstrip("-"), ""), reverse=order.startswith("-"))
    size = min(request.get("page_size") or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    start = (request.get("page") or 0) * size
    return found[start : start + size]


def _only(document, request):
    """The fields that ``only_fields`` names. Not even the ID comes unasked."""
    if not request.get("only_fields"):
        return document
    found = {}
    for path in request["only_fields"]:
        *parents, last = path.split(".")
        source, target = document, found
        for key in parents:
            source, target = source.get(key) or {}, target.setdefault(key, {})
        if last in source:
            target[last] = source[last]
    return found


def _listed(value):
    return [value] if isinstance(value, str) else value or []


def _copy(value):
    return json.loads(json.dumps(value))


def _now(ago=0):
    moment = datetime.datetime.fromtimestamp(time.time() - ago, datetime.timezone.utc)
    return moment.isoformat(timespec="microseconds")
