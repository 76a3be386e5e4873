"""What one kind of worker would make of a list: its plan or its refusal, and the judgement on that."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Mapping, Union

import attrs

from agent_torch.fleet.profiles import WorkerProfile
from agent_torch.fleet.replays import Replay
from agent_torch.fleet.verdicts import Judgement, Rank, Verdict, degrades, refused
from agent_torch.index.catalog import Catalog
from agent_torch.model.choice import Cause
from agent_torch.model.errors import AgentTorchError, CheckError, DriverError, NoBuildError
from agent_torch.model.findings import Code, Finding, Level
from agent_torch.model.gpu_needs import has_gpu
from agent_torch.model.line import Record
from agent_torch.model.python_choice import Pythons, RecordedPython, nearest_first, release_of_python
from agent_torch.model.settings import Settings
from agent_torch.model.worker import Worker
from agent_torch.plan import Plan, pipeline

if TYPE_CHECKING:
    from agent_torch.lock.check import Check

Answer = Union[Plan, AgentTorchError]

WHY_PYTHON_MOVED = (
    "no release of torch for that Python uses this worker, so `nearest` has moved the Python too"
)

_CHECK_SECONDS = 30
# No build of torch needs a newer one.
_RECENT_GLIBC = "2.39"
# Every torch since 1.4 has a build for one of these.
_LIKELY_PYTHONS = ("3.10", "3.13", "3.8")


@attrs.frozen(slots=False)
class Prediction:
    """A worker's answer to a list."""

    replay: Replay
    answer: Answer

    @functools.cached_property
    def judgement(self) -> Judgement:
        replay, answer = self.replay, self.answer
        if shortfall := replay.shortfall:
            return refused(shortfall.message)
        if replay.blindness:
            return self._blind(replay.blindness)
        if isinstance(answer, Plan):
            return self._judge_plan(answer)
        if replay.profile.uses_images and not _is_about_the_host(answer):
            return self._blind(replay.image_doubt)
        return refused(answer.message)

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict

    @property
    def is_about_torch(self) -> bool:
        """Whether a build of torch was chosen, or ruled out."""
        if isinstance(self.answer, Plan):
            return self.answer.choice is not None
        return isinstance(self.answer, NoBuildError) and bool(self.answer.rejected)

    def to_json(self) -> Mapping[str, Any]:
        """A plan or a refusal, with the same keys for both."""
        judged = {"verdict": self.verdict.value, "remarks": self.replay.remarks}
        if isinstance(self.answer, Plan):
            return {"runs": True, **judged, **self.answer.outcome_json(), "error": None}
        nothing = Plan(worker=self.replay.worker).outcome_json()
        return {"runs": False, **judged, **nothing, "error": self.answer.to_json()}

    def _blind(self, reason: str) -> Judgement:
        needs_doubt = self.replay.needs_doubt
        rank = Rank(may_fall_short=bool(needs_doubt))
        return Judgement(Verdict.UNKNOWN, _given(needs_doubt, reason), rank, is_blind=True)

    def _judge_plan(self, plan: Plan) -> Judgement:
        replay, recorded = self.replay, plan.request.recorded
        names_gpu_build = recorded is not None and recorded.kind != "cpu"
        losses = tuple(finding.message for finding in plan.findings if degrades(finding))
        rank = Rank(
            may_fall_short=bool(replay.needs_doubt),
            is_degraded=bool(losses),
            lacks_gpu=names_gpu_build and not has_gpu(replay.worker),
        )
        doubts = _given(replay.image_doubt, *_doubts(plan))
        if doubts or replay.needs_doubt:
            return Judgement(Verdict.UNKNOWN, _given(replay.needs_doubt, *losses, *doubts), rank)
        return Judgement(Verdict.DEGRADED if losses else Verdict.RUNS, losses, rank)


def _given(*reasons: str) -> tuple[str, ...]:
    return tuple(filter(None, reasons))


def _doubts(plan: Plan) -> list[str]:
    warnings = (finding for finding in plan.findings if finding.level is Level.WARNING)
    doubts = [finding.message for finding in warnings if finding.code is Code.LINE_UNCHECKED]
    if plan.may_hide_torch:
        doubts.append("the list does not name torch, and one of its packages may need it")
    if plan.choice and plan.choice.backend is None:
        doubts.append("the list has a torch of its own, which does not tell its back end")
    return doubts


def predict_all(
    record: Record,
    replays: Mapping[WorkerProfile, Replay],
    settings: Settings,
    catalog: Catalog,
    *,
    check: bool,
) -> dict[WorkerProfile, Prediction]:
    """Plan the list for each kind of worker. With ``check`` the whole list is resolved too."""
    predictions = {}
    for profile, replay in replays.items():
        with_python = replay.with_python(record.recorded_python)
        predictions[profile] = Prediction(with_python, answer_for(record, with_python, settings, catalog))
    if not check or settings.offline:
        return predictions
    from agent_torch.lock.check import Check

    with Check(catalog, _CHECK_SECONDS) as checker:
        return {profile: _checked(predictions[profile], checker, settings) for profile in predictions}


def _checked(prediction: Prediction, checker: Check, settings: Settings) -> Prediction:
    """Lock a plan. One that cannot be locked in time stays as it is, with a doubt."""
    from agent_torch.environment.uv import UvError

    replay, plan = prediction.replay, prediction.answer
    if not isinstance(plan, Plan) or replay.blindness:
        return prediction
    try:
        answer = _unless_broken(replay, checker.lock(plan, replay.settings(settings)).plan)
    except (NoBuildError, CheckError) as refusal:
        answer = refusal
    except UvError as fault:
        doubt = Code.LINE_UNCHECKED.warning(f"the list could not be checked: {fault.message}")
        answer = plan.with_findings(doubt)
    return Prediction(replay, answer)


def answer_for(
    record: Record, replay: Replay, settings: Settings, catalog: Catalog, *, advises: bool = True
) -> Answer:
    """Plan the list for one kind of worker. Raises InputError: an unreadable line is no worker's fault.

    advises: whether a refusal names the releases that would run, which takes most of its time.
    """
    if shortfall := replay.shortfall:
        return shortfall
    own = replay.settings(settings)

    def predict(worker: Worker, *findings: Finding) -> Answer:
        try:
            plan = pipeline.predict(record, worker, own, catalog, advises=advises)
            own.enforce(findings)
        except (NoBuildError, CheckError) as refusal:
            return refusal
        return _unless_broken(replay, plan.with_findings(*findings))

    if not replay.profile.uses_images:
        worker = with_nearest_python(record, replay.worker, replay.profile.available_pythons, own, catalog)
        if worker == replay.worker:
            return predict(worker, *replay.findings)
        recorded = RecordedPython(replay.worker.python_name)
        return predict(worker, recorded.moved_to(worker.python, WHY_PYTHON_MOVED))
    refusals: list[AgentTorchError] = []
    for image in images_on(replay.worker):
        answer = predict(image)
        if isinstance(answer, Plan) or _holds_for_any_python(answer):
            return answer
        refusals.append(answer)
    return next(filter(_is_about_the_host, refusals), refusals[0])


def _unless_broken(replay: Replay, plan: Plan) -> Answer:
    if replay.profile.broken and plan.choice:
        return DriverError(replay.profile.broken, "mend that worker's driver")
    return plan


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


def images_on(host: Worker) -> list[Worker]:
    """List the workers that an unseen image could make of a host, the one with its Python first."""
    others = [python for python in _LIKELY_PYTHONS if python != release_of_python(host.python)]
    image = attrs.evolve(host, os="linux", macos=None, glibc=_RECENT_GLIBC, free_threaded=False)
    return [attrs.evolve(image, python=python) for python in (host.python, *others)]


def _is_about_the_host(refusal: AgentTorchError) -> bool:
    """Whether a refusal has a cause that no image takes away."""
    if not isinstance(refusal, NoBuildError):
        return isinstance(refusal, DriverError)
    causes = {rejection.cause for rejection in refusal.rejected}
    if not causes or any(rejection.would_run for rejection in refusal.rejected):
        return False
    return bool(causes & {Cause.KERNELS, Cause.DRIVER}) or causes <= {Cause.ACCELERATOR, Cause.PLATFORM}


def _holds_for_any_python(refusal: AgentTorchError) -> bool:
    """Whether the host rules out the one release that the list allows."""
    rejected = refusal.rejected if isinstance(refusal, NoBuildError) else ()
    return _is_about_the_host(refusal) and len({rejection.version for rejection in rejected}) <= 1
