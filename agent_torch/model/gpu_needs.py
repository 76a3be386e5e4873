"""The least that a task needs of a worker's GPUs, as its user properties say."""

from __future__ import annotations

import re
from typing import Callable, Iterable, NamedTuple

import attrs

from agent_torch.model.credentials import excerpt
from agent_torch.model.errors import InputError, NoBuildError
from agent_torch.model.findings import enumerated
from agent_torch.model.settings import Settings
from agent_torch.model.versions import dotted, numbers
from agent_torch.model.worker import Worker

GPUS = "agent_torch_gpus"
MEMORY = "agent_torch_gpu_memory_gb"
CAPABILITY = "agent_torch_capability"

_PREFIX = "agent_torch_"
_GPU_ACCELERATORS = ("cuda", "rocm", "xpu")
# The SDK stores None and False as these words.
_UNSET = ("", "none", "null", "false")
# Each property is a lower bound anyway, and people write it as one.
_AT_LEAST = re.compile(r"^(>=|≥)\s*|\s*\+$")
# More than any GPU has, so the number is probably in megabytes.
_MAX_GB = 1000


def has_gpu(worker: Worker) -> bool:
    return worker.accelerator in _GPU_ACCELERATORS


@attrs.frozen
class GpuNeeds:
    """``memory_gb`` and ``capability`` hold for each GPU, and either implies one."""

    count: int = 0
    memory_gb: float = 0
    capability: tuple[int, ...] = ()

    def refusal_on(self, worker: Worker) -> NoBuildError | None:
        """The refusal of a worker that is known to fall short."""
        lacks = self._lacks_of(worker)
        if not lacks:
            return None
        return NoBuildError(
            f"the task needs {self}, and this worker has {enumerated(lacks.values())}",
            f"use a worker that has that, or change {enumerated(lacks)} in the task's User Properties",
            causes=["needs"],
        )

    def doubt_on(self, worker: Worker) -> str:
        """Why it cannot be told whether a worker with GPUs meets the needs. Empty if it can."""
        if self.memory_gb and worker.memory_gb is None:
            return f"the task needs {self}, and this worker's GPU memory is not known"
        if not worker.devices and (self.count > 1 or self.capability):
            return f"the task needs {self}, and this worker's GPUs are not known"
        return ""

    def __str__(self) -> str:
        gpus = f"{self.count} GPUs" if self.count > 1 else "a GPU"
        traits = []
        if self.memory_gb:
            traits.append(f"{self.memory_gb:g} GB")
        if self.capability:
            traits.append(f"compute capability {dotted(self.capability)}")
        return f"{gpus} with {enumerated(traits)}" if traits else gpus

    def _lacks_of(self, worker: Worker) -> dict[str, str]:
        """For each property that the worker does not meet, what it has instead."""
        if not has_gpu(worker):
            names = [name for name, known in _PROPERTIES.items() if getattr(self, known.field)]
            return {enumerated(names): "no GPU"} if names else {}

        lacks = {}
        count = len(worker.devices)
        if 0 < count < self.count:
            lacks[GPUS] = "1 GPU" if count == 1 else f"{count} GPUs"
        if worker.memory_gb is not None and worker.memory_gb < self.memory_gb:
            lacks[MEMORY] = f"{worker.memory_gb:g} GB"
        if self.capability and worker.accelerator != "cuda":
            lacks[CAPABILITY] = "no NVIDIA GPU"
        elif self.capability and worker.devices:
            lowest = min(map(numbers, worker.devices))
            if lowest < self.capability:
                lacks[CAPABILITY] = f"compute capability {dotted(lowest)}"
        return lacks


def is_ours(name: str) -> bool:
    """Whether a user property is meant for us."""
    return _usual(name).startswith(_PREFIX)


def gpu_needs_in(properties: Iterable[tuple[str, str]]) -> GpuNeeds:
    """Read a task's user properties. Raises InputError for a bad value, or a misspelt name."""
    found = {}
    for spelled, value in sorted(properties):
        name, text = _usual(spelled), value.strip().strip("'\"").lower()
        if name not in _PROPERTIES:
            _check_spelling(spelled)
        elif text not in _UNSET:
            found[_PROPERTIES[name].field] = _read(name, text)
    return GpuNeeds(**found)  # type: ignore[arg-type]


def _usual(name: str) -> str:
    return re.sub(r"[ -]", "_", name.strip().lower())


def _check_spelling(name: str) -> None:
    """Raise InputError for a slip or a setting. Another name may be a later release's, or the user's own."""
    import difflib

    if not is_ours(name):
        return
    ending = _usual(name)[len(_PREFIX) :][:80]
    if ending in attrs.fields_dict(Settings):
        raise InputError(
            f"the task's user property {excerpt(name, 80)!r} has no effect, as {ending} is a setting",
            f"remove it, and set {_usual(name).upper()} in the task's Environment, which needs "
            f"agent.enable_task_env, or {ending} in the worker's clearml.conf",
        )
    endings = [known[len(_PREFIX) :] for known in _PROPERTIES]
    for near in difflib.get_close_matches(ending, endings, n=1):
        raise InputError(
            f"the task's user property {excerpt(name, 80)!r} is not known", f"did you mean {_PREFIX}{near}?"
        )


def _read(name: str, text: str) -> object:
    value = _PROPERTIES[name].reader(_AT_LEAST.sub("", text[:80]))
    if value is None:
        raise InputError(
            f"the task's user property {name} cannot be {excerpt(text, 40)!r}",
            f"give {_PROPERTIES[name].expected}, or remove it",
        )
    return value


def _count(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,4})(\.0*)?\s*(x|gpus?)?", text)
    return int(match[1]) if match else None


def _gigabytes(text: str) -> float | None:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?)\s*(?:([gm])i?b?)?", text)
    if not match:
        return None
    size = float(match[1]) / (1024 if match[2] == "m" else 1)
    return size if size < _MAX_GB else None


def _capability(text: str) -> tuple[int, ...] | None:
    """Read 8.0, 8, (8, 0), sm_80 or 80. Without a prefix, 10 to 29 are majors, as in 12 for 12.0."""
    if match := re.fullmatch(r"[(\[]?([12]?[0-9])(?:(?:\.|,\s*)([0-9]))?[a)\]]?", text):
        return (int(match[1]), int(match[2] or 0)) if match[1] != "0" else ()
    if match := re.fullmatch(r"(?:(?:sm|compute)[ _-]?)?([3-9]|[12][0-9])([0-9])[af]?", text):
        return int(match[1]), int(match[2])
    return None


class _Property(NamedTuple):
    field: str
    reader: Callable[[str], object]
    expected: str


_PROPERTIES = {
    GPUS: _Property("count", _count, "a whole number, such as 2"),
    MEMORY: _Property("memory_gb", _gigabytes, "the gigabytes of one GPU, such as 40"),
    CAPABILITY: _Property("capability", _capability, "an NVIDIA compute capability, such as 8.0 or sm_80"),
}
