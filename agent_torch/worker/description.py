"""Worker descriptions: files, the named workers that ship with us, and their fields."""

from __future__ import annotations

import json
import os
import re
from typing import Iterable, Mapping, NamedTuple, NoReturn

import attrs

from agent_torch.facts import NAMED_WORKERS
from agent_torch.model.errors import InputError
from agent_torch.model.files import read_text
from agent_torch.model.worker import WORKER_FORMAT, Worker
from agent_torch.worker import spellings

_KEYS = ("format", *attrs.fields_dict(Worker))
_MAX_DEVICES = 1024
_MAX_NAME = 100
_DETECT_HINT = "`agent-torch detect --json` on the worker prints its description"


def worker_names() -> list[str]:
    return sorted(path.stem for path in NAMED_WORKERS.glob("*.json"))


def load_worker(file_or_name: str) -> Worker:
    """Read the worker in a JSON file, or else the one of that name."""
    path = _locate(file_or_name)
    try:
        fields = json.loads(read_text(path), object_pairs_hook=lambda pairs: _by_key(pairs, path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}", _DETECT_HINT) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is not a worker description", _DETECT_HINT) from None
    return worker_from(fields, path)


def worker_from(fields: Mapping[str, object], where: str) -> Worker:
    """Make the worker with these fields. ``where`` names their origin in errors.

    Fields that do not apply, such as ``glibc`` on Windows or ``driver`` with ``cpu``, are left out.
    """
    if not isinstance(fields, Mapping):
        raise InputError(f"{where}: a worker description is an object with keys", _DETECT_HINT)
    given = _Fields(_by_key(fields.items(), where), where)
    given.check_keys()
    system = given.required("os", spellings.SYSTEM)
    python = given.required("python", spellings.PYTHON)
    worker = Worker(
        os=system,
        arch=given.required("arch", spellings.ARCH),
        python=python.rstrip("t"),
        free_threaded=given.optional("free_threaded", spellings.FLAG) == "true" or python.endswith("t"),
        glibc=_glibc(given) if system == "linux" else None,
        macos=given.required("macos", spellings.MACOS) if system == "macos" else None,
    )
    return _with_accelerator(worker, given)


def _locate(file_or_name: str) -> str:
    path = os.path.expanduser(file_or_name)
    # Not isfile: a pipe will do, as in --worker <(ssh host agent-torch detect --json).
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    name, names = re.sub(r"[\s_-]", "", file_or_name).lower(), worker_names()
    for known in names:
        if known.replace("-", "") == name:
            return str(NAMED_WORKERS / f"{known}.json")
    raise InputError(
        f"the worker {file_or_name!r} is neither a file nor a known name",
        *_suggestion(name, names),
        f"the names are {', '.join(names)}",
        _DETECT_HINT,
    )


def _by_key(pairs: Iterable[tuple[str, object]], where: str) -> dict[str, object]:
    fields: dict[str, object] = {}
    for spelled, value in pairs:
        key = re.sub(r"[ -]", "_", str(spelled).strip().lower())
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise InputError(f"{where}: the key {key!r} has two different values", "remove one of them")
    return fields


def _suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    import difflib

    return [f"did you mean {near}?" for near in difflib.get_close_matches(word[:80], list(known), 1, cutoff)]


def _glibc(given: _Fields) -> str | None:
    if "glibc" not in given.values:
        given.fail(
            "a Linux worker needs `glibc`",
            'add "glibc": "2.35", with the version that `ldd --version` prints, or null for musl',
        )
    if str(given.values["glibc"]).strip().lower() == "musl":
        return None
    return given.optional("glibc", spellings.GLIBC)


def _with_accelerator(worker: Worker, given: _Fields) -> Worker:
    accelerator = given.optional("accelerator", spellings.ACCELERATOR)
    if accelerator is None and any(map(given.values.get, ("devices", "driver", "driver_cuda"))):
        given.fail("`accelerator` is missing", f"it takes {spellings.ACCELERATOR.expected}")
    if accelerator is None or accelerator == "cpu":
        return worker
    systems = ("linux",) if accelerator == "tpu" else ("linux", "windows")
    if worker.os not in systems:
        given.fail(f"there is no {accelerator} on {worker.os}", 'write "accelerator": "cpu"')
    devices = _devices(given, accelerator)
    memory_gb = None if accelerator == "tpu" else _memory_gb(given)
    worker = attrs.evolve(worker, accelerator=accelerator, devices=devices, memory_gb=memory_gb)
    if accelerator != "cuda":
        return worker
    driver = given.optional("driver", spellings.DRIVER)
    driver_cuda = given.optional("driver_cuda", spellings.DRIVER_CUDA)
    if not driver and not driver_cuda:
        given.fail("a cuda worker needs `driver`", f"it takes {spellings.DRIVER.expected}")
    names = _device_names(given, devices)
    return attrs.evolve(worker, driver=driver, driver_cuda=driver_cuda, device_names=names)


def _memory_gb(given: _Fields) -> float | None:
    value = given.values.get("memory_gb")
    if value is None:
        return None
    number = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?) *(?:G|GB|GiB)?", str(value).strip(), re.IGNORECASE)
    if not number or not float(number[1]):
        given.reject("memory_gb", value, "it takes the smallest GPU's gigabytes, such as 24")
    gigabytes = float(number[1])
    return int(gigabytes) if gigabytes.is_integer() else gigabytes


def _device_names(given: _Fields, devices: Iterable[str]) -> dict[str, str]:
    names = given.values.get("device_names") or {}
    if not (isinstance(names, Mapping) and all(isinstance(name, str) for name in names.values())):
        given.reject("device_names", names, 'write it like {"8.9": "NVIDIA L4"}, or leave it out')
    return {device: " ".join(names[device].split())[:_MAX_NAME] for device in devices if device in names}


def _devices(given: _Fields, accelerator: str) -> tuple[str, ...]:
    spelling = spellings.DEVICES[accelerator]
    devices = given.values.get("devices")
    if devices is None:
        given.fail(
            f"a {accelerator} worker needs `devices`",
            f"list {spelling.expected} for each device, or write [] if they are not known",
        )
    if isinstance(devices, str):
        devices = devices.split(",")
    if not isinstance(devices, (list, tuple)):
        devices = [devices]
    if len(devices) > _MAX_DEVICES:
        given.fail(f"`devices` has more than the limit of {_MAX_DEVICES} entries")
    return tuple(given.read("devices", device, spelling) for device in devices)


class _Fields(NamedTuple):
    values: Mapping[str, object]
    where: str

    def fail(self, problem: str, *hints: str) -> NoReturn:
        raise InputError(f"{self.where}: {problem}", *hints)

    def reject(self, key: str, value: object, *hints: str) -> NoReturn:
        self.fail(f"`{key}` cannot be {_shown(value)}", *hints)

    def check_keys(self) -> None:
        stored = self.values.get("format")
        if stored is not None and str(stored).strip() not in (f"{WORKER_FORMAT}", f"{WORKER_FORMAT}.0"):
            self.fail(
                f"the description has format {_shown(stored)}, and this version reads {WORKER_FORMAT}",
                "if a later release wrote it, upgrade clearml-agent-torch; otherwise remove the key",
            )
        absent = [key for key in _KEYS if key not in self.values]
        for key in (key for key in self.values if key not in _KEYS):
            # A later release may store more optional fields under the same format. A slip is still a slip.
            if stored is None or _suggestion(key, absent, cutoff=0.8):
                hints = [*_suggestion(key, _KEYS), f"the keys are {', '.join(_KEYS)}"]
                self.fail(f"unknown key {_shown(key)}", *hints)

    def required(self, key: str, spelling: spellings.Spelling) -> str:
        value = self.optional(key, spelling)
        if value is None:
            self.fail(f"`{key}` is missing", f"it takes {spelling.expected}", _DETECT_HINT)
        return value

    def optional(self, key: str, spelling: spellings.Spelling) -> str | None:
        value = self.values.get(key)
        return None if value is None else self.read(key, value, spelling)

    def read(self, key: str, value: object, spelling: spellings.Spelling) -> str:
        if isinstance(value, float) and not spelling.survives_as_number:
            self.fail(
                f"`{key}` is the number {value}, and a number loses its trailing zeros (3.10 becomes 3.1)",
                f"put it in quotes: it takes {spelling.expected}",
            )
        usual = spelling.usual(value)
        if usual is None:
            suggestion = _suggestion(str(value).lower(), spelling.words)
            self.reject(key, value, *suggestion, f"it takes {spelling.expected}")
        return usual


def _shown(value: object) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
