"""The requests in one daemon's polls among 1,000 live workers and 10,000 queued tasks, against 10 and 100.

    python benchmarks/routing.py [--workers N] [--tasks N]

The daemon is an RTX 5090, and the other workers are of four kinds. It cannot run torch 2.6.0, which they can.
In each case a new router with the static table polls the stand-in server until it has a task. Exits with 1 if
a poll makes more than 6 requests, or if the router takes the wrong task.

Then it polls 200 freezes that all differ, none of which it can run. Exits with 1 if that takes 2 s of CPU.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple, Optional

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from agent_torch.fleet import scan
from tests.support.agent_queue import NEW_TORCH, OLD_TORCH, TIMED_MODULES, Clock, SharedQueue, profile_like
from tests.support.agent_server import ApiServer

OWN_KIND, OTHER_KINDS = "rtx5090", ("t4", "l4", "a100", "h100")
SMALL = (10, 100)
MAX_REQUESTS = 6
IDLE_POLLS = 20
FREEZES, FREEZE_LINES, MAX_CPU_SECONDS = 200, 150, 2
RELEASES = ("2.2.2", "2.3.1", "2.4.0", "2.5.1", "2.6.0")
# The agent's pause between polls. It is simulated, so that no figure depends on the machine.
POLL_SECONDS = 5


class Poll(NamedTuple):
    """``size``: the bytes of its answers. ``task``: the ID of the one that it took, if any."""

    requests: int
    size: int
    task: Optional[str]


class Fleet:
    def __init__(self, server, workers):
        self.queue = SharedQueue(server)
        self._workers = workers
        self._clock = Clock()
        for module in TIMED_MODULES:
            module.time = self._clock

    def router(self):
        """A router that knows nothing yet. Every worker reports first, so that none is too old to count."""
        kinds = itertools.cycle(map(profile_like, OTHER_KINDS))
        for number in range(self._workers - 1):
            self.queue.join(f"worker{number}", next(kinds))
        return self.queue.router(OWN_KIND)

    def poll(self, router):
        calls = self.queue.server.calls
        calls.clear()
        self._clock.sleep(POLL_SECONDS)
        task = self.queue.poll(router)
        return Poll(len(calls), sum(call.size for call in calls), task)

    def search(self, router, wanted, limit):
        """The polls up to the one that takes a task."""
        polls = [self.poll(router)]
        while len(polls) < limit and not polls[-1].task:
            polls.append(self.poll(router))
        if polls[-1].task != wanted.id:
            raise SystemExit(f"after {len(polls)} polls the router took {polls[-1].task}, not {wanted.id}")
        return polls


def measure(fleet, tasks):
    """The polls of each case."""
    queue, router = fleet.queue, fleet.router()
    empty = [fleet.poll(router) for _ in range(IDLE_POLLS)]
    head = queue.add(NEW_TORCH)
    for _ in range(tasks - 2):
        queue.add(OLD_TORCH)
    tail = queue.add(NEW_TORCH)
    at_head = fleet.search(fleet.router(), head, limit=1)
    router = fleet.router()
    at_tail = fleet.search(router, tail, limit=tasks)
    none = [fleet.poll(router) for _ in range(IDLE_POLLS)]
    return {"empty queue": empty, "runnable head": at_head, "runnable tail": at_tail, "none runnable": none}


def freeze(number):
    """One of five releases of torch, one of ten of numpy, and other pins that no other freeze has."""
    others = [f"package{line}==1.{number}.{line}" for line in range(FREEZE_LINES - 2)]
    torch, numpy = RELEASES[number % len(RELEASES)], f"1.2{5 + number // 5 % 2}.{number // 10 % 5}"
    return "\n".join([f"numpy=={numpy}", *others, f"torch=={torch}"])


def cpu_seconds(fleet):
    """Of the router's thread, in a poll of new freezes, and in one that reads them all again."""
    for number in range(FREEZES):
        fleet.queue.add(freeze(number))
    # A first poll would look at only the first few.
    scan.FIRST_PAGE_SIZE = FREEZES
    router, seconds = fleet.router(), []
    for _ in range(2):
        begun = time.thread_time()
        if fleet.poll(router).task:
            raise SystemExit("the router has taken a task that it cannot run")
        seconds.append(time.thread_time() - begun)
        router.become(router.profile)
    return seconds


def report(case, workers, tasks, polls):
    """Print a row. Returns whether every poll kept to the limit."""
    requests = max(poll.requests for poll in polls)
    kilobytes = sum(poll.size for poll in polls) / len(polls) / 1000
    print(f"{case:<13} {workers:>7} {tasks:>5} {len(polls):>5} {requests:>8} {kilobytes:>6.1f}")
    return requests <= MAX_REQUESTS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, default=1000, help="in the large fleet (default: 1000)")
    parser.add_argument("--tasks", type=int, default=10_000, help="in its queue (default: 10000)")
    args = parser.parse_args()
    if min(args.workers, args.tasks) < 2:
        parser.error("--workers and --tasks must be at least 2")

    sizes, results = (SMALL, (args.workers, args.tasks)), []
    for workers, tasks in sizes:
        with tempfile.TemporaryDirectory() as folder, ApiServer(folder) as server:
            results.append(measure(Fleet(server, workers), tasks))
    print("requests: the most in one poll; kB: the mean of what a poll receives")
    print("case          workers tasks polls requests     kB")
    kept = [report(case, *size, cases[case]) for case in results[0] for size, cases in zip(sizes, results)]

    with tempfile.TemporaryDirectory() as folder, ApiServer(folder) as server:
        first, again = cpu_seconds(Fleet(server, SMALL[0]))
    print(f"a poll of {FREEZES} distinct freezes: {first:.2f} s of CPU, and {again:.2f} s to read them again")
    return int(not all(kept) or first >= MAX_CPU_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
