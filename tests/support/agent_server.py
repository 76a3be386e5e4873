"""A stand-in for ClearML's API server: just enough for real daemons to pull tasks and report on them."""

import base64
import collections
import json
import subprocess
import time
import uuid
from pathlib import Path

from tests.support.loopback import LoopbackServer, QuietHandler

API_VERSION = "2.23"

# Runs before each task's own program.
_REPORT = """\
import importlib.metadata, json, os, re, sys
found = list(importlib.metadata.distributions())[::-1]
names = {{re.sub("[-_.]+", "-", each.metadata["Name"]).lower(): each.version for each in found}}
with open({path!r}, "w") as report:
    json.dump({{"installed": names, "environ": dict(os.environ), "python": sys.executable}}, report)
"""


class Task:
    """A queued experiment. ``installed``, ``environ`` and ``python`` are what its process saw."""

    def __init__(self, folder, requirements, program, binary, environ, repository):
        self.id = uuid.uuid4().hex
        self.status = "queued"
        self.requirements = requirements
        self.parameters = environ
        self.messages = []
        self._report = Path(folder) / f"{self.id}.json"
        self._script = {
            "binary": binary,
            "repository": "",
            "entry_point": "main.py",
            "working_dir": ".",
            "diff": _REPORT.format(path=str(self._report)) + program,
        }
        if repository is not None:
            files = {**repository, "main.py": self._script["diff"]}
            self._script.update(repository=_commit(Path(folder) / self.id, files), branch="main", diff="")

    @property
    def log(self):
        return "\n".join(self.messages)

    @property
    def record(self):
        """The pip lines that the task holds now, after any write-back."""
        lines = self.requirements["pip"]
        return lines.splitlines() if isinstance(lines, str) else list(lines)

    @property
    def installed(self):
        """Versions by normalised name."""
        return self._seen("installed")

    @property
    def environ(self):
        return self._seen("environ")

    @property
    def python(self):
        return self._seen("python")

    def _seen(self, key):
        assert self._report.exists(), f"the task did not start:\n{self.log}"
        return json.loads(self._report.read_text())[key]

    def to_json(self):
        return {
            "id": self.id,
            "name": "test",
            "status": self.status,
            "status_message": "",
            "runtime": {},
            "execution": {},
            "container": {},
            "script": {**self._script, "requirements": self.requirements},
        }


class ApiServer(LoopbackServer):
    """Also the daemons' proxy, which lets nothing through: ``refused`` lists what was tried."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tasks = {}
        self.queues = collections.defaultdict(collections.deque)
        self.refused = []

    def add_task(self, requirements="", program="", *, binary="python", environ=None, repository=None):
        """A task that is in no queue.

        requirements: the pip section as text or lines, or the whole section as a dict.
        environ: its Environment parameters, which an agent applies under ``agent.enable_task_env``.
        repository: names and texts of the files of a git repository to run it from.
        """
        if not isinstance(requirements, dict):
            requirements = {"pip": requirements} if requirements else {}
        task = Task(self.folder, requirements, program, binary, environ or {}, repository)
        self.tasks[task.id] = task
        return task

    def enqueue(self, queue, *args, **options):
        task = self.add_task(*args, **options)
        self.queues[queue].append(task)
        return task

    def answer(self, endpoint, request):
        task = self.tasks.get(request.get("task"))
        if endpoint == "auth.login":
            return {"token": _token()}
        if endpoint == "queues.get_all":
            wanted = request.get("id") or [request.get("name", "").strip("^$").replace("\\", "")]
            return {
                "queues": [{"id": name, "name": name, "tags": []} for name in self.queues if name in wanted]
            }
        if endpoint == "queues.get_next_task":
            queue = self.queues[request["queue"]]
            if not queue:
                return {}
            task = queue.popleft()
            task.taken_at = time.time()
            return {"entry": {"task": task.id}}
        if endpoint == "workers.get_runtime_properties":
            return {"runtime_properties": []}
        if endpoint == "workers.get_all":
            return {"workers": []}
        if endpoint == "tasks.get_by_id":
            return task and {"task": task.to_json()}
        if endpoint == "tasks.get_all":
            return {"tasks": [self.tasks[id].to_json() for id in request.get("id", ()) if id in self.tasks]}
        if endpoint == "tasks.get_hyper_params":
            items = self.tasks[request["tasks"][0]].parameters.items()
            parameters = [{"section": "Environment", "name": name, "value": value} for name, value in items]
            return {"params": [{"hyperparams": parameters}]}
        if endpoint == "tasks.set_requirements":
            task.requirements = request["requirements"]
            return {"updated": 1}
        if endpoint in ("tasks.started", "tasks.completed", "tasks.failed", "tasks.stopped"):
            task.status = endpoint.partition(".")[2].replace("started", "in_progress")
            return {"updated": 1}
        if endpoint == "events.add_batch":
            for event in request["events"]:
                if event.get("type") == "log":
                    self.tasks[event["task"]].messages.append(event["msg"])
            return {"added": len(request["events"]), "errors": 0}
        return {"updated": 0} if endpoint == "tasks.dequeue" else {}


class _Handler(QuietHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/"):
            self.server.refused.append(self.path)
            self.reply(403, {})
            return
        endpoint = self.path.partition("?")[0].rpartition("/")[2]
        if endpoint == "events.add_batch":
            request = {"events": [json.loads(line) for line in body.splitlines() if line]}
        else:
            request = json.loads(body or "{}") or {}
        data = self.server.answer(endpoint, request)
        status, subcode, message = (400, 101, "Invalid task id") if data is None else (200, 0, "OK")
        meta = {
            "id": "0",
            "trx": "0",
            "result_code": status,
            "result_subcode": subcode,
            "result_msg": message,
            "endpoint": {"name": endpoint, "requested_version": API_VERSION, "actual_version": API_VERSION},
        }
        self.reply(status, {"meta": meta, "data": data or {}})

    do_POST = do_HEAD = do_CONNECT = do_GET

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _token():
    """The agent reads the claims and does not check the signature."""
    claims = {"exp": int(time.time()) + 7 * 24 * 3600, "api_version": API_VERSION}
    parts = [json.dumps({"alg": "HS256", "typ": "JWT"}), json.dumps(claims), "unsigned"]
    return ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)


def _commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    git = ["git", "-C", str(folder), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["checkout", "-b", "main"], ["add", "."], ["commit", "-m", "Add the task"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return folder.as_uri()
