"""Where ``nearest`` finds no torch for a record's Python, it looks among the worker's other Pythons."""

from __future__ import annotations

import attrs

from agent_torch import pipeline
from agent_torch.index.catalog import Catalog
from agent_torch.model.errors import NoBuildError
from agent_torch.model.findings import Code
from agent_torch.model.line import Record
from agent_torch.model.python_choice import Pythons, nearest_first, release_of_python
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker

WHY = "no release of torch for that Python uses this worker, so `nearest` has moved the Python too"


def with_nearest_python(
    record: Record, worker: Worker, pythons: Pythons, settings: Settings, catalog: Catalog
) -> Worker:
    """Give the worker the nearest Python on which the record runs and uses the accelerator.

    It is returned as it is without ``nearest``, if its own Python serves, and if no other does.
    """
    # What these forbid is found again by whoever plans for the result.
    settings = attrs.evolve(settings, strict=False, fail_on=())

    def serves(candidate: Worker) -> bool:
        try:
            plan = pipeline.predict(record, candidate, settings, catalog, advises=False)
        except NoBuildError:
            return False
        return all(finding.code is not Code.IDLE_ACCELERATOR for finding in plan.findings)

    if not settings.nearest or serves(worker):
        return worker
    tried = {release_of_python(worker.python)}
    for python in nearest_first(pythons.offered(worker.python), worker.python):
        candidate = attrs.evolve(worker, python=python, free_threaded=False)
        if release_of_python(python) not in tried and serves(candidate):
            return candidate
        tried.add(release_of_python(python))
    return worker
