"""How a daemon works through a queue whose first tasks it leaves: one more page in each poll."""

from __future__ import annotations

import itertools
import time

from agent_torch.server.queues import Queue, QueueEntry, Queues
from agent_torch.server.tasks import PAGE_SIZE

# Mostly the head is taken, and reading more would be wasted.
FIRST_PAGE_SIZE = 10
# A task's properties can be edited while it waits, and an index may gain a build.
SCAN_SECONDS = 600
# The server lists entries only from the start, so a longer list is asked for less often.
_ENTRIES_A_SECOND = 200
NEVER = float("inf")


class Scan:
    """The scan of one queue. Its head is read in every poll."""

    def __init__(self, queues: Queues, queue: str) -> None:
        self._queues, self._queue = queues, queue
        self._circumstances: object = None
        # With each, the time from which it is looked at again.
        self._passed_over: dict[QueueEntry, float] = {}
        self._begun = self._rests_until = time.monotonic()

    def next_page(self) -> tuple[Queue, list[QueueEntry]]:
        """The queue as far as it is needed, and the entries to look at now."""
        now = time.monotonic()
        if now < self._rests_until:
            listing = self._queues.listing(self._queue, 1)
            return listing, listing.entries

        size = PAGE_SIZE if self._passed_over else FIRST_PAGE_SIZE
        listing = self._queues.listing(self._queue, len(self._passed_over) + size)
        entries, due = listing.entries, self._passed_over
        self._passed_over = {entry: due[entry] for entry in entries if due.get(entry, now) > now}
        unseen = (entry for entry in entries[1:] if entry not in self._passed_over)
        page = [*entries[:1], *itertools.islice(unseen, size - 1)]
        if len(page) <= 1:
            self._rests_until = now + len(entries) // _ENTRIES_A_SECOND
        # Only from the end, or a very long queue would never be searched to there.
        if len(page) < size and now - self._begun > SCAN_SECONDS:
            self._begin()
        return listing, page

    def pass_over(self, entry: QueueEntry, seconds: float = NEVER) -> None:
        self._passed_over[entry] = time.monotonic() + seconds

    def has_passed_over(self, entry: QueueEntry) -> bool:
        return entry in self._passed_over

    def assume(self, circumstances: object) -> None:
        """Begin again if what the tasks were left for has changed."""
        if circumstances != self._circumstances:
            self._circumstances = circumstances
            self._begin()

    def _begin(self) -> None:
        self._passed_over = {}
        self._begun = self._rests_until = time.monotonic()
