"""Calls in daemon threads. At exit, concurrent.futures would wait for a hanging server, or for gigabytes."""

from __future__ import annotations

import collections
import threading
from typing import Callable, Generic, Iterable, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Background(Generic[_Result]):
    """One call, which starts at once."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        self._result: list[_Result] = []
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], _Result]) -> None:
        try:
            self._result.append(function())
        except BaseException as error:  # noqa: BLE001 (raised again in the thread that waits)
            self._error = error

    def finished(self, timeout: float) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def result(self) -> _Result:
        # Only a wait with a time limit can be interrupted on Windows.
        while not self.finished(0.5):
            pass
        if self._error:
            raise self._error
        return self._result[0]


def in_parallel(job: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int) -> list[_Result]:
    """Run the job for each item, and list the results in order. A failure is raised after the rest."""
    waiting = collections.deque(enumerate(items))
    if len(waiting) == 1:
        return [job(waiting[0][1])]
    results: dict[int, _Result] = {}
    errors: list[Exception] = []

    def work() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = job(item)
            except Exception as error:  # noqa: BLE001 (the calling thread raises it)
                errors.append(error)

    for worker in [Background(work) for _ in range(min(len(waiting), at_once))]:
        worker.result()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(results))]
