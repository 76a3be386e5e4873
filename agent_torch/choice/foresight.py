"""What a choice will probably look at, so that it can all be fetched in one round."""

from __future__ import annotations

from agent_torch.choice.facts import base, distance, releases
from agent_torch.choice.triton import triton_name
from agent_torch.choice.unfit import Unfit
from agent_torch.compat.cuda import check_driver
from agent_torch.compat.hardware import kind_for
from agent_torch.model.backend import CPU, Backend, backend_named
from agent_torch.model.names import COMPANIONS, FOLLOWERS
from agent_torch.model.request import Request, Want
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker


def likely_projects(request: Request, worker: Worker, settings: Settings) -> tuple[str, ...]:
    kind = settings.backend.kind if settings.backend else kind_for(worker)
    wants = filter(None, map(request.listed, (*COMPANIONS, *FOLLOWERS)))
    projects = ["torch", *(want.name for want in wants if not want.own)]
    if triton := triton_name(kind, request.torch.version or max(releases()), worker.os):
        projects.append(triton)
    if kind == "cuda" and settings.xla_device in ("auto", "cuda") and request.listed("torch-xla"):
        projects += ["torch-xla", "torch-xla-cuda-plugin"]
    return tuple(projects)


def likely_backends(request: Request, worker: Worker, settings: Settings) -> tuple[Backend, ...]:
    """The folders to try on a mirror that has no root pages, the likeliest first."""
    if settings.backend:
        return (settings.backend,)
    kind = kind_for(worker)
    if kind in ("cpu", "xpu"):
        found = {Backend(kind)}
    else:
        # If none of the wanted releases can run, the refusal needs the folders of those that can.
        wanted = request.torch
        found = _runnable(wanted, request, worker) or _runnable(wanted.relaxed(), request, worker)
    return (*sorted(found, reverse=True), *([CPU] if request.recorded == CPU and CPU not in found else []))


def _runnable(want: Want, request: Request, worker: Worker) -> set[Backend]:
    known = filter(None, (*_known_backends(want, worker), request.recorded))
    return {each for each in known if each.kind == kind_for(worker) and _may_run(each, worker)}


def _known_backends(want: Want, worker: Worker) -> set[Backend | None]:
    if want.version:
        # Its neighbours too, since the facts do not know every build.
        pin = base(want.version)
        likely = sorted(releases().values(), key=lambda release: distance(release.version, pin))[:3]
    else:
        python = "cp{}{}".format(*worker.python_release)
        allowed = [release for release in releases().values() if want.allows(release.version)]
        likely = [each for each in allowed if {python, f"{python}m"} & set(each.abis)]
        likely = likely or [releases()[max(releases())]]
    return {backend_named(name) for release in likely for name in release.backends}


def _may_run(backend: Backend, worker: Worker) -> bool:
    try:
        if backend.kind == "cuda":
            check_driver(backend.toolkit, worker)
    except Unfit:
        return False
    return True
