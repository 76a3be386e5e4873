"""The ClearML API server that the tests' daemons talk to: a stand-in, or a proxy in front of a real one.

Either way it keeps the tasks' consoles, lists the requests, and fails those that a test asks it to.
"""

import collections
import contextlib
import json
import random
import re
import time
from pathlib import Path

import attrs
import requests

from agent_torch.server.client import log_in
from tests.support import tools
from tests.support.agent_backend import API_VERSION, ApiError, Backend
from tests.support.agent_task import Task
from tests.support.loopback import LoopbackServer, QuietHandler

PLUGIN = "agent-torch/"
_FORWARDED = ("authorization", "content-type", "user-agent", "x-")


@attrs.frozen
class Call:
    """A request that came over HTTP, with the status and the bytes of its answer."""

    endpoint: str
    request: dict
    user_agent: str
    status: int
    size: int


@attrs.define
class Fault:
    """Which requests get HTTP 500. ``hits`` lists the endpoints of those that did.

    endpoints: none means all.
    share: of the requests that match, drawn from a seeded sequence.
    user_agent: how the client's name starts, such as PLUGIN.
    times: the most requests to fail.
    late: whether the server acts on the request first, so that only its answer is lost.
    """

    endpoints: tuple = ()
    share: float = 1
    user_agent: str = ""
    times: float = float("inf")
    late: bool = False
    hits: list = attrs.Factory(list)
    _draws: random.Random = attrs.Factory(lambda: random.Random(0))

    def strikes(self, endpoint, user_agent):
        if self.endpoints and endpoint not in self.endpoints:
            return False
        if not user_agent.startswith(self.user_agent) or len(self.hits) >= self.times:
            return False
        if self._draws.random() >= self.share:
            return False
        self.hits.append(endpoint)
        return True


class RealServer:
    """A server that someone else runs. ``clean_up`` deletes what ``answer`` has created on it."""

    def __init__(self, url, keys):
        self.url = url.rstrip("/")
        self.keys = keys
        self._token = None
        self._created = []
        self._workers = set()

    @classmethod
    def from_environ(cls):
        """The one that CLEARML_API_HOST named when the tests started, or None."""
        environ = tools.REGISTRY_ENVIRON
        if not environ.get("CLEARML_API_HOST"):
            return None
        keys = (environ["CLEARML_API_ACCESS_KEY"], environ["CLEARML_API_SECRET_KEY"])
        return cls(environ["CLEARML_API_HOST"], keys)

    def send(self, method, path, **options):
        with requests.Session() as session:
            # An entry in netrc would replace the credentials.
            session.trust_env = False
            return session.request(method, self.url + path, timeout=60, allow_redirects=False, **options)

    def answer(self, endpoint, request):
        self._token = self._token or self._data("auth.login", auth=self.keys)["token"]
        data = self._data(endpoint, json=request, headers={"Authorization": f"Bearer {self._token}"})
        service, _, action = endpoint.partition(".")
        if action in ("create", "clone"):
            self._created.append((service, data["id"]))
        elif service == "workers" and "worker" in request:
            self._workers.add(request["worker"])
        return data

    def clean_up(self, workers):
        for worker in {*workers, *self._workers}:
            self.answer("workers.unregister", {"worker": worker})
        for service, created in reversed(self._created):
            # A test may have deleted it.
            with contextlib.suppress(ApiError):
                self.answer(f"{service}.delete", {service[:-1]: created, "force": True})

    def _data(self, endpoint, **options):
        reply = self.send("POST", f"/{endpoint}", **options)
        meta = reply.json()["meta"]
        if reply.status_code != 200:
            raise ApiError(meta["result_subcode"], meta["result_msg"], reply.status_code)
        return reply.json()["data"]


class ApiServer(LoopbackServer):
    """Also the daemons' proxy, which lets nothing through: ``refused`` lists what was tried.

    real: a RealServer that answers in place of the stand-in.
    """

    def __init__(self, folder, real=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.real = real
        self.backend = real or Backend()
        self.keys = real.keys if real else ("test", "test")
        self.queues = {}
        self.consoles = collections.defaultdict(list)
        self.taken_at = {}
        self.calls = []
        self.faults = []
        self.refused = []

    def __exit__(self, *exception):
        super().__exit__(*exception)
        if self.real:
            reports = [call for call in self.calls if call.endpoint.startswith("workers.")]
            self.real.clean_up({call.request.get("worker") for call in reports} - {None})

    def call(self, endpoint, **request):
        """The data of the answer, or an ApiError. No fault strikes it, and ``calls`` does not list it."""
        return self.backend.answer(endpoint, request)

    @contextlib.contextmanager
    def failing(self, *endpoints, **options):
        """Answer HTTP 500 within a ``with`` block. See Fault for the options."""
        fault = Fault(endpoints, **options)
        self.faults.append(fault)
        try:
            yield fault
        finally:
            self.faults.remove(fault)

    def client(self):
        """The plugin's own client, logged in."""
        credentials = dict(zip(("access_key", "secret_key"), self.keys))
        return log_in({"api": {"api_server": self.url, "credentials": credentials}})

    def queue_id(self, name):
        """The queue is created when it is first named."""
        if name not in self.queues:
            self.queues[name] = self.call("queues.create", name=name)["id"]
        return self.queues[name]

    def waiting(self, queue):
        """The IDs of the tasks in the queue, head first."""
        entries = self.call("queues.get_by_id", queue=self.queue_id(queue))["queue"]["entries"]
        return [entry["task"] for entry in entries]

    def add_task(
        self, requirements="", program="", *, binary="python", environ=None, repository=None, **fields
    ):
        """A task that is in no queue.

        requirements: the pip section as text or lines, or the whole section as a dict.
        environ: its Environment parameters, which an agent applies under ``agent.enable_task_env``.
        repository: names and texts of the files of a git repository to run it from.
        fields: more for ``tasks.create``, such as ``container`` or ``project``.
        """
        if not isinstance(requirements, dict):
            requirements = {"pip": requirements} if requirements else {}
        return Task(self, requirements, program, binary, environ or {}, repository, fields)

    def enqueue(self, queue, *args, **options):
        task = self.add_task(*args, **options)
        self.call("tasks.enqueue", task=task.id, queue=self.queue_id(queue))
        return task

    def observe(self, endpoint, request, data):
        if endpoint == "events.add_batch":
            for event in request["lines"]:
                if event.get("type") == "log":
                    self.consoles[event["task"]].append(event["msg"])
        elif endpoint == "queues.get_next_task" and data.get("entry"):
            self.taken_at[data["entry"]["task"]] = time.time()
        elif endpoint == "queues.remove_task" and data.get("removed"):
            self.taken_at[request["task"]] = time.time()


class _Handler(QuietHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/"):
            self.server.refused.append(self.path)
            self._reply(403, b"{}")
            return
        endpoint = self.path.partition("?")[0].rpartition("/")[2]
        if endpoint.endswith("_batch"):
            request = {"lines": [json.loads(line) for line in body.splitlines() if line]}
        else:
            request = json.loads(body or "{}") or {}
        user_agent = self.headers.get("User-Agent", "")
        fault = next(
            (fault for fault in list(self.server.faults) if fault.strikes(endpoint, user_agent)), None
        )
        if fault is None or fault.late:
            status, value = self._forward(body) if self.server.real else self._answer(endpoint, request)
            self.server.observe(endpoint, request, value.get("data") or {})
        if fault:
            status, value = 500, _envelope(endpoint, {}, 500, 0, "Injected fault")
        content = json.dumps(value).encode()
        self.server.calls.append(Call(endpoint, request, user_agent, status, len(content)))
        self._reply(status, content)

    do_POST = do_PUT = do_HEAD = do_CONNECT = do_GET

    def _answer(self, endpoint, request):
        named = re.match(r"/v(\d+)\.(\d+)/", self.path)
        version = tuple(map(int, named.groups())) if named else API_VERSION
        try:
            return 200, _envelope(endpoint, self.server.backend.answer(endpoint, request, version))
        except ApiError as error:
            return error.status, _envelope(endpoint, {}, error.status, error.subcode, str(error))

    def _forward(self, body):
        headers = {name: value for name, value in self.headers.items() if name.lower().startswith(_FORWARDED)}
        reply = self.server.real.send(self.command, self.path, data=body, headers=headers)
        return reply.status_code, reply.json()

    def _reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def _envelope(endpoint, data, status=200, subcode=0, message="OK"):
    version = "{}.{}".format(*API_VERSION)
    meta = {
        "id": "0",
        "trx": "0",
        "result_code": status,
        "result_subcode": subcode,
        "result_msg": message,
        "endpoint": {"name": endpoint, "requested_version": version, "actual_version": version},
    }
    return {"meta": meta, "data": data}
