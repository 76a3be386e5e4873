"""A task as one kind of worker would meet it: its lists, its Python, its settings, its image."""

from __future__ import annotations

from typing import Mapping

import attrs

from agent_torch.fleet.images import names_a_vendors_torch
from agent_torch.fleet.members import Fleet, PackageManager, WorkerProfile
from agent_torch.fleet.profiles import CHOICE_SETTINGS
from agent_torch.inputs.conda_env import with_conda_list
from agent_torch.inputs.requirements_txt import read_requirements_txt
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError
from agent_torch.model.findings import abridged
from agent_torch.model.gpu_needs import gpu_needs_in
from agent_torch.model.line import Document
from agent_torch.model.python_choice import ANY_PYTHON, RecordedPython, python_for, release_of_python
from agent_torch.server.tasks import Demands
from agent_torch.settings import values
from agent_torch.settings.layers import VARIABLE_PREFIX


def document_of(demands: Demands, origin: str) -> Document:
    """Read a task's lists. Their includes lie in its repository, which is not here."""
    document = read_requirements_txt(demands.pip, origin, of_task=True, skip_steering=True)
    return with_conda_list(document, demands.conda) if demands.conda else document


def kind_for(kind: WorkerProfile, demands: Demands, *, task_settings: bool = False) -> WorkerProfile:
    """The kind with the task's needs, day, Python and settings, and with doubts about what cannot be seen.

    task_settings: whether the Environment counts on workers that do not tell.
    """
    kind = attrs.evolve(
        kind, needs=gpu_needs_in(demands.properties), day=demands.day, day_origin=demands.day_origin
    )
    kind = with_python(_with_image(kind, hide_credentials(demands.image)), demands.python)
    if task_settings if kind.takes_task_settings is None else kind.takes_task_settings:
        kind = _with_variables(kind, dict(demands.variables))
    elif demands.variables:
        names = abridged(sorted(name for name, _ in demands.variables))
        kind = _noted(kind, f"without agent.enable_task_env, this worker ignores the task's {names}")
    return attrs.evolve(kind, doubt=kind.doubt or _doubt_about(demands, kind))


def fleet_for(fleet: Fleet, demands: Demands, *, task_settings: bool = False) -> Fleet:
    return fleet.with_kinds(lambda kind: kind_for(kind, demands, task_settings=task_settings))


def with_python(kind: WorkerProfile, recorded: RecordedPython) -> WorkerProfile:
    """The kind with the Python that it would give a record."""
    own = kind.worker.python
    python = python_for(recorded, own, kind.pythons or ANY_PYTHON)
    is_own = release_of_python(python) == kind.worker.python_name and recorded.admits(own)
    if not is_own and python != own:
        kind = attrs.evolve(kind, worker=attrs.evolve(kind.worker, python=python, free_threaded=False))
        if kind.pythons is None and not kind.uses_images:
            kind = _noted(kind, f"the record asks for Python {python}, which this worker is assumed to have")
    if recorded.is_moved_by(python):
        return attrs.evolve(kind, findings=(*kind.findings, recorded.moved_to(kind.worker.python)))
    return kind


def _with_image(kind: WorkerProfile, image: str) -> WorkerProfile:
    if not image:
        return kind
    if kind.uses_images is False:
        return _noted(kind, f"this worker does not use the task's image, {image}")
    return attrs.evolve(kind, uses_images=True, image=image)


def _doubt_about(demands: Demands, kind: WorkerProfile) -> str:
    """Why the task's pip list does not tell how it would run there. Empty if it does."""
    if demands.in_repository:
        return "the task's requirements are in its repository, which is not seen from here"
    if demands.has_repository and kind.installer in (PackageManager.UV, PackageManager.POETRY):
        return (
            f"{kind.installer} installs the project of the task's repository, if it has one, and not the list"
        )
    if demands.conda and kind.installer is PackageManager.CONDA:
        return "conda installs the task's conda packages as they are"
    if demands.conda and not demands.pip:
        return "the task lists only conda packages, which an agent without conda does not install"
    if kind.uses_images and names_a_vendors_torch(demands.pip):
        return "the list names a torch that may be the image's own"
    return ""


def _with_variables(kind: WorkerProfile, variables: Mapping[str, str]) -> WorkerProfile:
    """Apply a task's settings of the choice. No others count, so no task names a host for us to ask."""
    settings = dict(kind.own_settings)
    try:
        for key in CHOICE_SETTINGS:
            if value := variables.get(VARIABLE_PREFIX + key.upper(), "").strip():
                settings[key] = values.KEYS[key](value)
        is_enabled = values.boolean(variables.get(f"{VARIABLE_PREFIX}ENABLED") or True)
    except ValueError as error:
        raise InputError(
            f"the task's Environment has a bad {VARIABLE_PREFIX}* value: {error}", "correct it"
        ) from None
    doubt = "" if is_enabled else "the task switches agent-torch off"
    return attrs.evolve(kind, own_settings=frozenset(settings.items()), doubt=doubt)


def _noted(kind: WorkerProfile, note: str) -> WorkerProfile:
    return attrs.evolve(kind, note="; ".join(filter(None, [kind.note, note])))
