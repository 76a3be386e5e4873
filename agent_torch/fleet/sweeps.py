"""What one trial's build has shown holds for the others of its sweep, which need not each be cloned."""

from __future__ import annotations

import time

from agent_torch.fleet.marks import Marks
from agent_torch.server.tasks import Demands, Script, ServerTask

COMMIT_SECONDS = 24 * 3600
# A branch may move, and an index may gain a package.
BRANCH_SECONDS = 600


class Sweeps:
    """The marks of recent tasks, by their repository, commit and demands."""

    def __init__(self) -> None:
        self._known: dict[tuple[Script, Demands], tuple[Marks, float]] = {}

    def marks_for(self, task: ServerTask) -> Marks:
        marks, expiry = self._known.get((task.source, task.demands), (Marks(), 0))
        return marks if time.monotonic() < expiry else Marks()

    def learn(self, task: ServerTask, marks: Marks) -> None:
        now = time.monotonic()
        self._known = {key: known for key, known in self._known.items() if now < known[1]}
        lifetime = COMMIT_SECONDS if task.source.commit else BRANCH_SECONDS
        self._known[task.source, task.demands] = marks.of_kinds(), now + lifetime

    def forget(self, task: ServerTask) -> None:
        self._known.pop((task.source, task.demands), None)
