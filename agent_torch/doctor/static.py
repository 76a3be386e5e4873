"""The checks that read files and import nothing."""

from __future__ import annotations

import os
from typing import Mapping

from agent_torch.doctor import linking, packages
from agent_torch.doctor.examined import examine
from agent_torch.doctor.result import Result
from agent_torch.model.worker import Worker

_CHECKS = (
    packages.check_build,
    packages.check_pairing,
    packages.check_tritons,
    packages.check_cuda_majors,
    packages.check_libtpu,
    linking.check_linking,
)


def static_checks(python: str, worker: Worker, environ: Mapping[str, str] | None = None) -> list[Result]:
    """Checks that do not apply to this environment give no finding."""
    environment = examine(python, worker, os.environ if environ is None else environ)
    if "torch" not in environment.distributions:
        message = f"torch is not installed for {environment.interpreter.executable}"
        fix = f"name another interpreter with --python, or run {environment.command('install FILE')}"
        return [Result("torch", "failed", message, fix)]
    return [finding for check in _CHECKS for finding in check(environment)]
