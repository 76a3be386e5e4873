"""Programs that take turns in simulated time, and a network to the stand-in server that fails by a seed."""

import heapq
import itertools
import json
import threading

from agent_torch.model.errors import InstallError
from agent_torch.server.client import TIMEOUT
from tests.support.agent_backend import ApiError

_EPOCH = 1_800_000_000


class Killed(BaseException):
    pass


class Scheduler:
    """Stands in for the module ``time``. Each program has a thread, and only one runs at any moment."""

    def __init__(self):
        self.now = 0.0
        self._waiting, self._order = [], itertools.count()
        self._local = threading.local()
        self._errors, self._threads = [], []
        self._turn = self._local.turn = threading.Semaphore(0)
        self._local.program = None

    def monotonic(self):
        return self.now

    def time(self):
        return _EPOCH + self.now

    @property
    def program(self):
        """The one that is running. It dies at its next pause once it ``is_killed``."""
        return self._local.program

    def start(self, program, action):
        turn = threading.Semaphore(0)

        def run():
            self._local.turn, self._local.program = turn, program
            turn.acquire()
            try:
                action()
            except Killed:
                pass
            except Exception as error:  # noqa: BLE001 (raised in the test's own thread)
                self._errors.append(error)
            self._pass_on()

        heapq.heappush(self._waiting, (self.now, next(self._order), turn))
        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()

    def sleep(self, seconds):
        heapq.heappush(self._waiting, (self.now + seconds, next(self._order), self._local.turn))
        self._pass_on()
        self._local.turn.acquire()
        if self.program is None and self._errors:
            raise self._errors[0]
        if self.program is not None and self.program.is_killed:
            raise Killed

    def join(self):
        """Let the programs end, all of which have been killed."""
        while self._waiting:
            self.sleep(60)
        for thread in self._threads:
            thread.join()

    def _pass_on(self):
        self.now, _, turn = heapq.heappop(self._waiting)
        turn.release()


class Network:
    """Carries calls to a Backend.

    share: of the calls that fail before the server acts, and again of those whose answer is lost.
    outages: rows of a start, an end, and a test of the endpoint and the caller.
    on_call: is told of each call that the server has carried out, with its answer.
    """

    def __init__(self, backend, scheduler, draws, on_call):
        self._backend, self._scheduler, self._draws, self._on_call = backend, scheduler, draws, on_call
        self.share, self.outages = 0, []

    def post(self, endpoint, body, content_type):
        """In the place of the client's HTTP."""
        is_batch = content_type == "application/json-lines"
        request = {"lines": list(map(json.loads, body.splitlines()))} if is_batch else json.loads(body)
        try:
            return 200, {"data": self.call(endpoint, request)}
        except ApiError as error:
            return error.status, {"meta": {"result_msg": str(error), "result_subcode": error.subcode}}

    def call(self, endpoint, request):
        self._delay()
        if self._is_down(endpoint) or self._draws.random() < self.share:
            self._fail()
        data = self._backend.answer(endpoint, request)
        self._on_call(endpoint, request, data)
        self._delay()
        if self._draws.random() < self.share:
            self._fail()
        return data

    def _is_down(self, endpoint):
        now, caller = self._scheduler.now, self._scheduler.program
        return any(start <= now < end and hits(endpoint, caller) for start, end, hits in self.outages)

    def _delay(self):
        is_slow = self._draws.random() < self.share / 4
        self._scheduler.sleep(self._draws.uniform(0.001, TIMEOUT / 2 if is_slow else 0.05))

    def _fail(self):
        if self._draws.random() < 0.3:
            raise InstallError("cannot reach the server")
        raise ApiError(0, "Injected fault", 503)
