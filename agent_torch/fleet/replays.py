"""A task as one kind of worker would meet it: its lists, its Python, its settings, its image."""

from __future__ import annotations

import re
from datetime import date
from typing import TYPE_CHECKING, Any, Mapping

import attrs

from agent_torch.fleet.profiles import CHOICE_SETTINGS, PackageManager, WorkerProfile
from agent_torch.model.credentials import hide_credentials
from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.findings import Finding, abridged
from agent_torch.model.gpu_needs import GpuNeeds, gpu_needs_in
from agent_torch.model.line import Document
from agent_torch.model.python_choice import RecordedPython, python_for, release_of_python
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.record.conda_env import with_conda_list, with_condas_pins
from agent_torch.record.requirements_txt import read_requirements_txt
from agent_torch.settings import values
from agent_torch.settings.layers import VARIABLE_PREFIX

if TYPE_CHECKING:
    from agent_torch.server.tasks import Demands

_WITHOUT_THE_LIST = {
    PackageManager.SCRIPT: "this worker's custom_build_script installs what it likes",
    PackageManager.NONE: "this worker installs nothing (CLEARML_AGENT_SKIP_PYTHON_ENV_INSTALL)",
}
# A pre-release, a vendor's suffix or a path, as the freeze of NVIDIA's or AMD's image has.
_VENDORS_TORCH = re.compile(
    r"^\s*torch\s*(@\s*file:|==\s*[\d.]+(a|b|rc|dev|\+(?!(cpu|xpu|cu\d+|rocm[\d.]+)(\s|$))))",
    re.MULTILINE | re.IGNORECASE,
)


@attrs.frozen(cache_hash=True)
class Replay:
    """One kind of worker, set up for one task.

    profile: the worker's, with the Python and the settings that the task would get.
    needs: what the task needs of the GPUs.
    day: that of its list, for a worker whose ``as_of`` is ``auto``.
    image: its own, if this worker uses it.
    findings: how it would differ from its record here, whatever its list.
    doubt: why the answer to its list may not hold.
    notes: anything else that has shaped the answer.
    """

    profile: WorkerProfile
    needs: GpuNeeds = attrs.field(factory=GpuNeeds)
    day: date | None = None
    day_origin: str = attrs.field(default="", eq=False)
    image: str = ""
    findings: tuple[Finding, ...] = ()
    doubt: str = ""
    notes: tuple[str, ...] = ()

    @property
    def worker(self) -> Worker:
        return self.profile.worker

    @property
    def remarks(self) -> list[str]:
        absence = "no such worker is live; its queue remembers it" if self.profile.is_remembered else ""
        remarks = [self.blindness, self.needs_doubt, self.image_doubt, absence, "; ".join(self.notes)]
        return list(filter(None, remarks))

    @property
    def blindness(self) -> str:
        """Why the answer to a list tells nothing of this worker. Empty if it does."""
        return _WITHOUT_THE_LIST.get(self.profile.installer, self.doubt)

    @property
    def needs_doubt(self) -> str:
        return "" if self.shortfall else self.needs.doubt_on(self.worker)

    @property
    def image_doubt(self) -> str:
        if not self.profile.uses_images:
            return ""
        image = f"the image {self.image}" if self.image else "this worker's default image"
        return f"{image} is not seen from here, and has its own Python, and maybe its own torch"

    @property
    def shortfall(self) -> NoBuildError | None:
        """The refusal, if its GPUs are known not to meet the task's needs."""
        return self.needs.refusal_on(self.worker)

    def settings(self, shared: Settings) -> Settings:
        settings = self.profile.settings(shared)
        if self.day and settings.as_of == "auto":
            return settings.dated(self.day, self.day_origin)
        return settings

    def with_python(self, recorded: RecordedPython) -> Replay:
        """Give the worker the Python that it would take for a record."""
        replay, own = self, self.worker.python
        python = python_for(recorded, own, self.profile.available_pythons)
        keeps_its_own = release_of_python(python) == self.worker.python_name and recorded.admits(own)
        if not keeps_its_own and python != own:
            replay = self.with_profile(worker=attrs.evolve(self.worker, python=python, free_threaded=False))
            if self.profile.pythons is None and not self.profile.uses_images:
                replay = replay.noted(
                    f"the record asks for Python {python}, which this worker is assumed to have"
                )
        if recorded.is_moved_by(python, free_threaded=replay.worker.free_threaded):
            return replay.with_findings(recorded.moved_to(replay.worker.python))
        return replay

    def with_profile(self, **changes: Any) -> Replay:
        return attrs.evolve(self, profile=attrs.evolve(self.profile, **changes))

    def with_findings(self, *findings: Finding) -> Replay:
        return attrs.evolve(self, findings=(*self.findings, *findings))

    def noted(self, note: str) -> Replay:
        return attrs.evolve(self, notes=(*self.notes, note))


def document_of(demands: Demands, origin: str) -> Document:
    """Read a task's lists. Their includes lie in its repository, which is not here."""
    document = read_requirements_txt(demands.pip, origin, of_task=True, skip_steering=True)
    return with_conda_list(document, demands.conda) if demands.conda else document


def pip_document_of(demands: Demands, origin: str) -> Document:
    """Read what an agent without conda installs. The conda list only tells which pins are conda's."""
    return with_condas_pins(document_of(attrs.evolve(demands, conda=""), origin), demands.conda)


def replay_of(demands: Demands, profile: WorkerProfile, *, task_settings: bool = False) -> Replay:
    """Set a worker up for a task, with doubts about what cannot be seen.

    task_settings: whether the Environment counts on workers that do not tell.
    """
    replay = Replay(profile, gpu_needs_in(demands.properties), demands.day, demands.day_origin)
    replay = _with_image(replay, hide_credentials(demands.image)).with_python(demands.python)
    if profile.takes_task_settings is not None:
        task_settings = profile.takes_task_settings
    if task_settings:
        replay = _with_variables(replay, dict(demands.variables))
    elif demands.variables:
        names = abridged(sorted(name for name, _ in demands.variables))
        replay = replay.noted(f"without agent.enable_task_env, this worker ignores the task's {names}")
    return attrs.evolve(replay, doubt=replay.doubt or _doubt_about(demands, replay.profile))


def _with_image(replay: Replay, image: str) -> Replay:
    if not image:
        return replay
    if replay.profile.uses_images is False:
        return replay.noted(f"this worker does not use the task's image, {image}")
    return attrs.evolve(replay.with_profile(uses_images=True), image=image)


def _doubt_about(demands: Demands, profile: WorkerProfile) -> str:
    """Why the task's pip list does not tell how it would run there. Empty if it does."""
    if demands.in_repository:
        return "the task's requirements are in its repository, which is not seen from here"
    if demands.has_repository and profile.installer in (PackageManager.UV, PackageManager.POETRY):
        tool = profile.installer
        return f"{tool} installs the project of the task's repository, if it has one, and not the list"
    if demands.conda and profile.installer is PackageManager.CONDA:
        return "conda installs the task's conda packages as they are"
    if demands.conda and not demands.pip:
        return "the task lists only conda packages, which an agent without conda does not install"
    if profile.uses_images and _VENDORS_TORCH.search(demands.pip):
        return "the list names a torch that may be the image's own"
    return ""


def _with_variables(replay: Replay, variables: Mapping[str, str]) -> Replay:
    """Apply a task's settings of the choice. No others count, so no task names a host for us to ask."""
    settings = dict(replay.profile.own_settings)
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
    return attrs.evolve(replay.with_profile(own_settings=frozenset(settings.items())), doubt=doubt)
